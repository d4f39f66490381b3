"""Operators that move elements, or make them from shapes."""

import math
from functools import partial
from itertools import pairwise

import numpy as np

from .values import Value, mapped, moved, reshaped, sum_error


def reshape(x, shape, allowzero=0):
    sizes = shape.tolist()
    return reshaped(x, [x.shape[i] if n == 0 and not allowzero else n for i, n in enumerate(sizes)])


def flatten(x, axis=1):
    return reshaped(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


def slice_(x, starts, ends, axes=None, steps=None):
    axes = axes.tolist() if axes else range(starts.data.size)
    steps = steps.tolist() if steps else [1] * len(axes)
    window = [slice(None)] * x.rank
    for axis, start, end, stride in zip(axes, starts.tolist(), ends.tolist(), steps):
        window[axis] = slice(max(start, -x.shape[axis]), end, stride)
    return moved(lambda data: data[tuple(window)], x)


def split(x, sizes=None, axis=0, num_outputs=None):
    length = x.shape[axis]
    sizes = sizes.tolist() if sizes else [-(-length // num_outputs)] * num_outputs
    edges = np.minimum(np.cumsum([0, *sizes]), length)
    pieces = [np.arange(start, end) for start, end in pairwise(edges)]
    return tuple(moved(partial(np.take, indices=piece, axis=axis), x) for piece in pieces)


def expand(x, shape):
    return moved(partial(np.broadcast_to, shape=np.broadcast_shapes(x.shape, shape.tolist())), x)


def pad(x, pads, value=None, axes=None, mode="constant"):
    widths = np.zeros((x.rank, 2), int)
    widths[axes.tolist() if axes else slice(None)] = np.reshape(pads.tolist(), (2, -1)).T
    kept = tuple(slice(max(-a, 0), n - max(-b, 0)) for n, (a, b) in zip(x.shape, widths))

    def padded(data, fill):
        options = {"constant_values": fill.reshape(())} if mode == "constant" else {}
        return np.pad(data[kept], np.maximum(widths, 0), mode, **options)

    return moved(padded, x, value or Value.exactly(0, x.dtype))


def gather(x, indices, axis=0):
    indices = np.array(indices.tolist(), int).reshape(indices.shape)
    return moved(lambda data: data.take(indices, axis), x)


def gather_elements(x, indices, axis=0):
    places = list(np.indices(indices.shape))
    places[axis] = np.array(indices.tolist(), int).reshape(indices.shape)
    return moved(lambda data: data[tuple(places)], x)


def gather_slices(x, indices, batch_dims=0):
    tuples = np.moveaxis(np.array(indices.tolist(), int).reshape(indices.shape), -1, 0)
    return moved(lambda data: data[(*np.indices(tuples.shape[1:])[:batch_dims], *tuples)], x)


def trilu(x, k=None, upper=1):
    return moved(partial(np.triu if upper else np.tril, k=k.data.item() if k else 0), x)


def depth_to_space(x, blocksize, mode="DCR"):
    (n, c, h, w), b = x.shape, blocksize
    c //= b * b
    parts, order = {
        "DCR": ((n, b, b, c, h, w), (0, 3, 4, 1, 5, 2)),
        "CRD": ((n, c, b, b, h, w), (0, 1, 4, 2, 5, 3)),
    }[mode]
    return moved(lambda data: data.reshape(parts).transpose(order).reshape(n, c, h * b, w * b), x)


def space_to_depth(x, blocksize, mode="DCR"):
    (n, c, h, w), b = x.shape, blocksize
    blocks = reshaped(x, (n, c, h // b, b, w // b, b))
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    turned = moved(lambda data: data.transpose(order), blocks)
    return reshaped(turned, (n, c * b * b, h // b, w // b))


def fill(x, value, starts=None, ends=None):
    window = tuple(map(slice, starts or [0] * x.rank, ends or x.shape))

    def filled(data, value):
        data = np.array(data)
        data[window] = value.reshape(())
        return data

    return moved(filled, x, value)


def range_(start, limit, delta):
    first, last, stride = (value.data.item() for value in (start, limit, delta))
    count = max(math.ceil((last - first) / stride), 0)
    result = Value.exactly(first + stride * np.arange(count), start.dtype)
    if not start.is_float:
        return result
    return result.widened(sum_error(start.dtype, count) * (abs(first) + abs(last)))


def constant(**attribute):
    ((name, value),) = attribute.items()
    return value if name == "value" else Value.exactly(value, "f32" if "float" in name else "i64")


def constant_of_shape(shape, value=None):
    value = reshaped(value, ()) if value else Value.exactly(0, "f32")
    return expand(value, shape)


def axes_of(axes):
    return tuple(np.ravel(axes.tolist()).astype(int)) if axes else None


OPERATORS = {
    "Identity": partial(mapped, np.asarray),
    "Reshape": reshape,
    "Flatten": flatten,
    "Squeeze": lambda x, axes=None: moved(partial(np.squeeze, axis=axes_of(axes)), x),
    "Unsqueeze": lambda x, axes: moved(partial(np.expand_dims, axis=axes_of(axes)), x),
    "Transpose": lambda x, perm=None: moved(partial(np.transpose, axes=perm), x),
    "Slice": slice_,
    "Split": split,
    "Concat": lambda *parts, axis: moved(lambda *data: np.concatenate(data, axis), *parts),
    "Expand": expand,
    "Tile": lambda x, repeats: moved(partial(np.tile, reps=repeats.tolist()), x),
    "Pad": pad,
    "Gather": gather,
    "GatherElements": gather_elements,
    "GatherND": gather_slices,
    "Trilu": trilu,
    "DepthToSpace": depth_to_space,
    "SpaceToDepth": space_to_depth,
    "Fill": fill,
    "Shape": lambda x, start=0, end=None: Value.exactly(x.shape[start:end], "i64"),
    "Size": lambda x: Value.exactly(x.data.size, "i64"),
    "Range": range_,
    "Constant": constant,
    "ConstantOfShape": constant_of_shape,
}
