"""Operators that send elements to places that the data names, or that their order decides."""

import numpy as np

from .values import Value, epsilon, moved, summed, working_type

COMBINE = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def scatter(x, places, updates, reduction):
    """`places` has a position in the flat data for each element of the updates."""
    both = moved(lambda *parts: np.concatenate([part.ravel() for part in parts]), x, updates)
    places, size = places.ravel(), x.data.size

    def combined(data, function=None):
        result = data[:size].copy()
        (function or COMBINE[reduction]).at(result, places, data[size:])
        return result.reshape(x.shape)

    if reduction == "none":
        last = combined(np.arange(both.data.size), np.maximum)
        return moved(lambda data: data[last], both)
    terms = 1 + np.bincount(places, minlength=1).max()
    if reduction == "mean":
        counts = combined(np.ones(both.shape, int), np.add)
        if x.is_float:
            return summed(lambda data: combined(data, np.add) / counts, both, terms + 2)
        means = combined(both.data.astype(object), np.add) // counts.astype(object)
        return Value.exactly(means, x.dtype, combined(both.unknown, np.logical_or))
    if reduction == "add" and x.is_float:
        return summed(combined, both, terms)
    unknown = combined(both.unknown, np.logical_or)
    if not x.is_float:
        return Value.exactly(combined(both.data), x.dtype, unknown)
    if reduction != "mul":
        return Value.between(x.dtype, *map(combined, (both.data, both.low, both.high)), unknown)
    data, most = combined(both.data), combined(both.size)
    radius = most - np.abs(data) + terms * epsilon(working_type(x.dtype)) * most
    too_far = combined(np.abs(np.log2(both.size + (both.size == 0))), np.add) > 100
    return Value.around(x.dtype, data, radius, unknown | too_far)


def integers(indices):
    return np.array(indices.tolist(), int).reshape(indices.shape)


def scatter_elements(x, indices, updates, axis=0, reduction="none"):
    places = list(np.indices(indices.shape))
    places[axis] = integers(indices)
    positions = np.arange(x.data.size).reshape(x.shape)
    return scatter(x, positions[tuple(places)], updates, reduction)


def scatter_slices(x, indices, updates, reduction="none"):
    positions = np.arange(x.data.size).reshape(x.shape)[(*np.moveaxis(integers(indices), -1, 0),)]
    return scatter(x, np.broadcast_to(positions, updates.shape), updates, reduction)


def unpool(x, indices, shape=None, kernel_shape=(), strides=1, pads=None):
    cut = np.reshape(pads, (2, -1)).sum(0) if pads else 0
    lengths = (np.array(x.shape[2:]) - 1) * strides + kernel_shape - cut
    zeros = np.zeros(shape.tolist() if shape else [*x.shape[:2], *lengths])
    return scatter(Value.exactly(zeros, x.dtype), integers(indices), x, "none")


def fold(x, picture, block, strides=1, dilations=1, pads=None):
    picture, block = np.array(picture.tolist()), np.array(block.tolist())
    before, after = np.reshape(pads or [0, 0] * len(block), (2, -1))
    padded = picture + before + after
    steps = (padded - (block - 1) * dilations - 1) // strides + 1
    taps, starts = (np.indices(lengths).reshape(len(block), -1).T for lengths in (block, steps))
    pixels = np.moveaxis(taps[:, None] * dilations + starts * strides, -1, 0)
    zeros = np.zeros([x.shape[0], x.shape[1] // block.prod(), *padded])
    places = np.arange(zeros.size).reshape(zeros.shape)[(..., *pixels)]
    sums = scatter(Value.exactly(zeros, x.dtype), places, x, "add")
    return moved(lambda data: data[(..., *map(slice, before, before + picture))], sums)


def top(x, k, axis=-1, largest=1, sorted=1):
    def order(data):
        ranks = np.unique(data, return_inverse=True)[1].reshape(data.shape)
        ordered = np.argsort(-ranks if largest else ranks, axis, kind="stable")
        return ordered.take(range(k.data.item()), axis)

    def chosen(data):
        return np.take_along_axis(data, order(data), axis)

    places = order(x.data)
    unknown = np.broadcast_to(x.unknown.any(axis, keepdims=True), places.shape)
    if not x.is_float:
        return Value.exactly(chosen(x.data), x.dtype, unknown), Value.exactly(
            places, "i64", unknown
        )
    values = Value.between(x.dtype, *map(chosen, (x.data, x.low, x.high)), unknown)
    low, high = (np.sort(np.moveaxis(bound, axis, 0), 0) for bound in (x.low, x.high))
    overlaps = (high[:-1] >= low[1:]) & (low[:-1] != high[1:])  # but for exact ties
    close = np.expand_dims(overlaps.any(0), axis)
    return values, Value.exactly(places, "i64", unknown | close)


OPERATORS = {
    "ScatterElements": scatter_elements,
    "ScatterND": scatter_slices,
    "MaxUnpool": unpool,
    "Col2Im": fold,
    "TopK": top,
}
