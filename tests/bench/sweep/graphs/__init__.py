"""A module for each family of graphs."""

from sweep.graphs import attention, convolution, movement, pointwise, product, reduction, window

__all__ = ["attention", "convolution", "movement", "pointwise", "product", "reduction", "window"]
