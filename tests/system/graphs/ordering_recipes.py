"""Recipes for scatters and sorts: see recipes.py."""

import numpy as np

from .growth import require


def reduction(g, x):
    return g.options(
        reduction=["add", "add", "mul", "max", "min"] + ["mean"] * (g.dtype(x) != "bool")
    )


def scatter_elements(g, x):
    axis, shape = g.axis(x), list(g.shape(x))
    length = shape[axis]
    require(length)
    shape = [n if g.chance(0.8) else n // 2 + n % 2 for n in shape]
    shape[axis] = g.length()
    updates = g.operand(g.dtype(x), shape)
    indices = np.asarray(g.generator.integers(-length, length, shape, g.choose(["i4", "i8"])))
    g.ScatterElements(x, g.given(indices), updates, axis=axis, **reduction(g, x))


def scatter_slices(g, x):
    shape = g.shape(x)
    require(shape and all(shape))
    lengths = np.array(shape[: g.between(1, len(shape))])
    tuples = [g.length() for _ in range(g.between(0, 2))]
    require(len(tuples) + len(shape) - len(lengths) <= 8)
    updates = g.operand(g.dtype(x), [*tuples, *shape[len(lengths) :]])
    indices = g.given(g.generator.integers(-lengths, lengths, [*tuples, len(lengths)]))
    g.ScatterND(x, indices, updates, **reduction(g, x))


def top(g, x):
    axis = g.axis(x)
    length = g.shape(x)[axis]
    k = g.choose([length, min(length, 1), g.between(0, length)])
    g.TopK(x, [k], axis=axis, results=g.between(1, 2), **g.options(largest=[0, 1]))


def unpool(g, x):
    require(len(g.shape(x)) >= 3 and all(g.shape(x)))
    window = dict.fromkeys(["kernel_shape", "strides"], [2] + [1] * (len(g.shape(x)) - 3))
    indices = g.generator.integers(0, 2 * g.values[x].data.size, g.shape(x))
    g.MaxUnpool(x, g.given(np.asarray(indices)), **window)


def fold(g, x):
    shape = g.shape(x)
    require(len(shape) == 3 and all(shape))
    taps, stride = g.choose([n for n in (1, 2, 3, 4) if shape[1] % n == 0]), g.between(1, 3)
    length = (shape[2] - 1) * stride + taps
    pad = g.between(0, min(length - 1, 2))
    g.Col2Im(x, [length - pad], [taps], strides=[stride], pads=[pad, 0])
