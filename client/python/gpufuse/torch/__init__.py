"""The back end of `torch.compile(model, backend="gpufuse")`.

PyTorch traces a function, removes its mutations and decomposes it into core ATen operators
(`decompositions`). `partition` cuts that graph into the pieces that the `table` covers, and leaves
the rest in PyTorch. Each piece is written as a workload (`translation`, `writer`) and called as one
job (`piece`), with its parameters as constants for as long as they stay the same (`roles`).
"""

from .compiler import backend
from .errors import FallbackWarning

__all__ = ["FallbackWarning", "backend"]
