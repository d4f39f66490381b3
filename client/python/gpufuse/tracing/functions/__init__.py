"""Our implementations of the functions that NumPy writes in C. Importing one registers it."""

from . import (
    arranging,
    counting,
    creation,
    fourier,
    indexing,
    products,
    reductions,
    sorting,
    ufuncs,
)

__all__ = [
    "arranging", "counting", "creation", "fourier", "indexing", "products", "reductions", "sorting",
    "ufuncs",
]  # fmt: skip
