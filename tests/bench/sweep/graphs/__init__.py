"""A module for each family of graphs."""

from sweep.graphs import (
    attention,
    convolution,
    landmark,
    movement,
    ordering,
    pointwise,
    product,
    reduction,
    signal,
    window,
)

__all__ = [
    "attention",
    "convolution",
    "landmark",
    "movement",
    "ordering",
    "pointwise",
    "product",
    "reduction",
    "signal",
    "window",
]
