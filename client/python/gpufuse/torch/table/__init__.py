"""From ATen's operators to ours.

A row takes a Writer and the operator's own arguments, in which each tensor is a Value, and returns
the name of its result, or several. It raises Unsupported for a case that it leaves to PyTorch.
"""

from . import complex_numbers, experts, indexing, pointwise, products, reductions, sampling, shapes
from .rows import COMPLEX_TABLE, TABLE

__all__ = [
    "COMPLEX_TABLE",
    "TABLE",
    "complex_numbers",
    "experts",
    "indexing",
    "pointwise",
    "products",
    "reductions",
    "sampling",
    "shapes",
]
