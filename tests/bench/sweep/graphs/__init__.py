"""A module for each family of graphs."""

from sweep.graphs import (
    attention,
    convolution,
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
    "movement",
    "ordering",
    "pointwise",
    "product",
    "reduction",
    "signal",
    "window",
]
