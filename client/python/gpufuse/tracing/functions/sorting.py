"""Sorting and searching. Every sort is stable, whatever kind is asked for."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from .. import values
from ..array import Traced, array_of, result, value_of
from ..dispatch import implements, is_traced
from ..recording import refusal
from ..symbols import at_hand, is_number
from ..values import INDEX, Value, cast
from .creation import full, shape_of
from .reductions import flat_or_along, ordered


def _sorted(a: Any, axis: Any, descending: bool) -> tuple[Value, Value]:
    a, axis = flat_or_along(a, axis)
    elements, places = values.top(ordered(a), a.shape[axis], axis, descending)
    return cast(elements, a.dtype), places


@implements(np.sort)
def sort(
    a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None, descending: bool = False
) -> Any:
    if axis is not None:
        np.lib.array_utils.normalize_axis_index(axis, array_of(a).ndim)
    return result(_sorted(a, axis, descending)[0], a)


@implements(np.argsort)
def argsort(
    a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None, descending: bool = False
) -> Any:
    return result(_sorted(a, axis, descending)[1])


@implements(np.lexsort)
def sort_by_keys(keys: Any, axis: int = -1) -> Any:
    first, *later = map(array_of, keys)
    order = argsort(first, axis)
    for key in later:
        order = np.take_along_axis(order, argsort(np.take_along_axis(key, order, axis), axis), axis)
    return order


def _check_places(a: Any, kth: Any, axis: Any) -> None:
    a, axis = flat_or_along(a, axis)
    if any(not -a.shape[axis] <= place < a.shape[axis] for place in shape_of(kth)):
        raise ValueError(f"kth({at_hand(kth)}) out of bounds ({at_hand(a.shape[axis])})")


@implements(np.partition)
def partition(a: Any, kth: Any, axis: Any = -1, kind: Any = None) -> Any:
    _check_places(a, kth, axis)
    return sort(a, axis)


@implements(np.argpartition)
def argpartition(a: Any, kth: Any, axis: Any = -1, kind: Any = None) -> Any:
    _check_places(a, kth, axis)
    return argsort(a, axis)


@implements(np.median)
def median(
    a: Any, axis: Any = None, out: Any = None, overwrite_input: bool = False, keepdims: bool = False
) -> Any:
    rows, shape = _rows(a, axis, keepdims)
    middle = rows[..., (rows.shape[-1] - 1) // 2 : rows.shape[-1] // 2 + 1].mean(-1)
    return result(_unless_nan(rows, middle).reshape(shape).value, out=out)


@implements(np.quantile)
def quantile(
    a: Any, q: Any, axis: Any = None, *, method: str = "linear", keepdims: bool = False
) -> Any:
    if method != "linear" or is_traced(q):
        raise refusal("gpufuse has the linear method only, for quantiles that are plain numbers")
    rows, shape = _rows(a, axis, keepdims)
    dtype, last = np.quantile(np.zeros(1, rows.dtype), at_hand(q)).dtype, rows.shape[-1] - 1
    found = []
    for share in [q] if is_number(q) else np.asarray(q).ravel().tolist():
        if not 0 <= share <= 1:
            raise ValueError("Quantiles must be in the range [0, 1]")
        below = math.floor(share * last)
        low, high = rows[..., below], rows[..., min(below + 1, last)]
        part = array_of(share * last - below, dtype)
        between = np.where(part >= 0.5, high - (high - low) * (1 - part), low + (high - low) * part)
        found.append(_unless_nan(rows, between.astype(dtype)))
    return result(value_of(np.stack(found).reshape(np.shape(at_hand(q)) + shape)))


@implements(np.percentile)
def percentile(a: Any, q: Any, *more: Any, **options: Any) -> Any:
    return quantile(a, q / 100 if is_number(q) else array_of(q) / 100, *more, **options)


def _rows(a: Any, axis: Any, keepdims: bool) -> tuple[Any, values.Shape]:
    """Sorted along a last axis, into which `axis` is merged; and the shape of a pick from each."""
    a = array_of(a)
    axes = range(a.ndim) if axis is None else np.lib.array_utils.normalize_axis_tuple(axis, a.ndim)
    others = [each for each in range(a.ndim) if each not in axes]
    outer, length = tuple(a.shape[n] for n in others), values.count(tuple(a.shape[n] for n in axes))
    kept = tuple(1 if each in axes else size for each, size in enumerate(a.shape))
    return sort(a.transpose([*others, *axes]).reshape(*outer, length)), kept if keepdims else outer


def _unless_nan(rows: Any, picked: Any) -> Any:
    if rows.dtype.kind != "f" or rows.shape[-1] == 0:
        return picked
    return np.where(np.isnan(rows[..., -1]), np.nan, picked)


@implements(np.searchsorted)
def search_sorted(a: Any, v: Any, side: str = "left", sorter: Any = None) -> Any:
    a, v = array_of(a), array_of(v)
    if a.ndim != 1 or side not in ("left", "right"):
        raise ValueError("searchsorted takes one axis, and the side 'left' or 'right'")
    a, dtype = a if sorter is None else a[sorter], np.result_type(a.dtype, v.dtype)
    table, keys = ordered(a.astype(dtype, copy=False)), ordered(v.astype(dtype, copy=False))
    length, stride = a.shape[0], 1
    while stride <= length:
        stride *= 2
    passed = values.expand(values.scalar(0, INDEX), v.shape)
    while stride := stride // 2:
        probe = passed + stride
        met = values.gather(table, values.apply("Min", probe, length) - 1, 0)
        is_before = _is_less(met, keys) if side == "left" else ~_is_less(keys, met)
        passed = values.where(is_before & (probe <= length), probe, passed)
    return result(passed)


def _is_less(a: Value, b: Value) -> Any:
    return (a < b) | ((b != b) & (a == a))  # NaN is greatest


@implements(np.digitize)
def digitize(x: Any, bins: Any, right: bool = False) -> Any:
    bins, side = array_of(bins), "left" if right else "right"
    rises, falls = np.any(bins[1:] > bins[:-1]), np.any(bins[1:] < bins[:-1])
    values.forbid(array_of(rises & falls).value, ValueError("bins must be monotonic"))
    backwards = bins.size - search_sorted(bins[::-1], x, side)
    return result(array_of(np.where(falls, backwards, search_sorted(bins, x, side))).value)


@implements(np.interp)
def interpolate(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    x, xp = array_of(x, float), array_of(xp, float)
    fp = array_of(fp, np.result_type(array_of(fp).dtype, float))
    if xp.shape != fp.shape or xp.size == 0:
        raise ValueError("fp and xp are empty, or not of the same length.")
    below = np.clip(search_sorted(xp, x, "right") - 1, 0, xp.size - 1)
    above = np.minimum(below + 1, xp.size - 1)
    slope = (fp[above] - fp[below]) / (xp[above] - xp[below])
    inside = np.where(x == xp[below], fp[below], slope * (x - xp[below]) + fp[below])
    inside = np.where(x < xp[0], fp[0] if left is None else left, inside)
    return result(np.where(x > xp[-1], fp[-1] if right is None else right, inside).value)


def looked_up(table: Any, places: Any) -> Any:
    return Traced(values.gather(table.value, places.value, 0))


@implements(np.unique)
def unique(
    ar: Any,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    *,
    equal_nan: bool = True,
    sorted: bool = True,
) -> Any:
    a = array_of(ar)
    elements, order = sort(a, None), argsort(a, None)
    differs = elements[1:] != elements[:-1]
    if equal_nan:
        differs &= elements[:-1] == elements[:-1]
    is_first = np.concatenate([full(min(a.size, 1), True), differs])
    (starts,) = is_first.nonzero()
    found = [elements[starts]]
    if return_index:
        found.append(order[starts])
    if return_inverse:
        found.append((is_first.cumsum() - 1)[argsort(order)].reshape(a.shape))
    if return_counts:
        found.append(np.concatenate([starts[1:], full(min(a.size, 1), a.size)]) - starts)
    return tuple(found) if len(found) > 1 else found[0]


@implements(np.isin)
def is_in(
    element: Any, test_elements: Any, assume_unique: bool = False, invert: bool = False
) -> Any:
    element, table = array_of(element), array_of(test_elements).reshape(-1)
    if table.size == 0:
        return full(element.shape, invert)
    table = sort(table)
    found = looked_up(table, np.minimum(search_sorted(table, element), table.size - 1)) == element
    return ~found if invert else found
