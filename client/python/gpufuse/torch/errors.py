"""How the back end says that something is left to PyTorch."""

import warnings


class Unsupported(Exception):
    """An operator cannot be translated. The text says why."""


class FallbackWarning(UserWarning):
    """Some of a compiled function runs in PyTorch, on the CPU."""


def warn_of_fallback(what_and_why: str) -> None:
    warnings.warn(f"gpufuse leaves to PyTorch {what_and_why}", FallbackWarning, stacklevel=2)
