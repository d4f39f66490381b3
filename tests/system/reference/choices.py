"""Operators whose results have a size that the data decides. What decides it must be certain."""

import numpy as np

from .values import Value, moved


def certain(value):
    assert np.array_equal(value.low, value.high, equal_nan=True), "a choice must be certain"
    assert not value.unknown.any(), "a choice must be certain"
    return value.data


def nonzero(x):
    return Value.exactly(np.argwhere(certain(x) != 0).T, "i64")


def compress(x, condition, axis=None):
    return moved(lambda data: np.compress(certain(condition), data, axis), x)


def unique(x, axis=None, sorted=1):
    data = certain(x) if axis is not None else certain(x).ravel()
    _, firsts, inverse, counts = np.unique(data, True, True, True, axis)
    order = np.arange(len(firsts)) if sorted else np.argsort(firsts)
    lists = firsts[order], np.argsort(order)[inverse.ravel()], counts[order]
    values = Value.exactly(data.take(lists[0], axis or 0), x.dtype)
    return values, *(Value.exactly(each, "i64") for each in lists)


def suppress(boxes, scores, most=None, overlap=None, least=None, center_point_box=0):
    most, overlap, least = (
        otherwise if given is None else certain(given).item()
        for given, otherwise in [(most, 0), (overlap, 0), (least, -np.inf)]
    )
    a, b = np.split(certain(boxes).astype("f4"), 2, -1)
    low, high = (a - b / 2, a + b / 2) if center_point_box else (np.minimum(a, b), np.maximum(a, b))
    areas, chosen = (high - low).prod(-1), []
    for batch, kind in np.ndindex(scores.shape[:2]):
        row = certain(scores)[batch, kind]
        left = np.argsort(-row, kind="stable")[: (row > least).sum()]
        for _ in range(min(most, len(left))):
            if len(left):
                best, left = left[0], left[1:]
                chosen.append([batch, kind, best])
                ends = np.minimum(high[batch, left], high[batch, best])
                sides = ends - np.maximum(low[batch, left], low[batch, best])
                common = sides.clip(0).prod(-1)
                left = left[
                    ~(common / (areas[batch, best] + areas[batch, left] - common) > overlap)
                ]
    return Value.exactly(np.reshape(chosen, (-1, 3)), "i64")


OPERATORS = {
    "NonZero": nonzero,
    "Compress": compress,
    "Unique": unique,
    "NonMaxSuppression": suppress,
}
