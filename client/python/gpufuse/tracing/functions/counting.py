"""Histograms and group sums."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from .. import values
from ..array import Traced, array_of
from ..dispatch import implements, is_traced
from ..recording import refusal
from ..symbols import is_number, pinned
from ..values import F32, F64, INDEX, Value, cast, where
from .arithmetic import is_inf, is_nan, log, power_of_two, rint
from .creation import arange, size_of
from .sorting import looked_up, search_sorted

_LIMB = 2.0**30  # 2^31 terms of this size add up within an i64


def _tally(places: Value, terms: Value, bins: Any, reduction: str = "add") -> Value:
    zeros = values.expand(values.scalar(0, terms.dtype), (bins,))
    operands = zeros, places, values.expand(terms, places.shape)
    return values.emit("ScatterElements", terms.dtype, (bins,), *operands, reduction=reduction)


def _wide_sums(places: Value, terms: Value, bins: Any) -> Any:
    """Sums of f32 in f64, as two integers for each bin: those need no sort, as f64 would.

    In a bin that has an infinity, they count the positive ones and the negative ones."""
    greatest = cast(_tally(places, abs(terms), bins, "max"), F64)
    unit = power_of_two(rint(log(greatest + 2.0**-200) / math.log(2))) / _LIMB
    scale = values.gather(where(greatest < math.inf, 1 / unit, 0), places, 0)
    scaled = cast(terms, F64) * scale
    high = where(scale == 0, cast(terms == math.inf, F64), rint(scaled))
    low = where(scale == 0, cast(terms == -math.inf, F64), rint((scaled - rint(scaled)) * _LIMB))
    high, low = (cast(_tally(places, cast(limb, INDEX), bins), F64) for limb in (high, low))
    infinite = where(high > 0, greatest, 0) - where(low > 0, greatest, 0)
    finite = where(is_nan(greatest), greatest, (high + low / _LIMB) * unit)
    return where(is_inf(greatest), infinite, finite)


def _totals(given: Any, weights: Any, length: Any) -> Any:
    """Counts, or sums in f64. Places outside the bins go to a spare one."""
    places = where((given.value >= 0) & (given.value < length), given.value, length)
    if weights is None:
        totals = _tally(places, values.scalar(1, INDEX), length + 1)
    elif np.can_cast(weights.dtype, F32):
        totals = _wide_sums(places, cast(weights.value, F32), length + 1)
    else:
        totals = _tally(places, weights.astype(F64, casting="safe").value, length + 1)
    return Traced(values.cut(totals, 0, 0, length))


@implements(np.bincount)
def bincount(x: Any, weights: Any = None, minlength: Any = 0) -> Any:
    x, least = array_of(x).astype(INDEX, casting="same_kind"), size_of(minlength)
    weights = None if weights is None else array_of(weights)
    if x.ndim != 1 or least < 0 or (weights is not None and weights.shape != x.shape):
        raise ValueError("bincount takes one axis, as many weights, and a minlength of 0 or more")
    # One number tells of both mishaps, in one pass.
    reach = np.where(x < 0, 2**62, x + 1).max(initial=least)
    length = values.measure(reach.value, least if least > 0 else None)
    if length >= 2**62:
        raise ValueError("'list' argument must have no negative elements")
    return _totals(x, weights, length)


@implements(np.histogram)
def histogram(
    a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> Any:
    a = array_of(a)
    if isinstance(bins, str):
        raise refusal("gpufuse takes a number of bins, or their edges")
    if weights is not None and array_of(weights).shape != a.shape:
        raise ValueError("weights should have the same shape as a.")
    a = a.reshape(-1).astype(np.uint8 if a.dtype == bool else a.dtype)
    if is_number(bins):
        edges, places = _even_bins(a, size_of(bins), range)
    else:
        edges = array_of(bins)
        falls = array_of(edges[:-1] > edges[1:])
        values.forbid(falls.value, ValueError("`bins` must increase monotonically"))
        places = search_sorted(edges, a, "right") - 1 - (a == edges[-1])
    weights = None if weights is None else array_of(weights).reshape(-1)
    counts = _totals(places, weights, edges.size - 1)
    counts = counts if weights is None else counts.astype(weights.dtype)
    return counts / np.diff(edges).astype(float) / counts.sum() if density else counts, edges


def _even_bins(a: Any, bins: Any, span: Any) -> tuple[Any, Any]:
    """A guess by arithmetic, which the edges then correct."""
    if span is None and a.size == 0:
        span = 0, 1
    if span is None or any(map(is_traced, span)):
        low, high = (a.min(), a.max()) if span is None else map(array_of, span)
        is_sound = np.isfinite(low) & np.isfinite(high) & (low <= high)
        values.forbid(~is_sound.value, ValueError("the range is not finite, or is reversed"))
        dtype = np.result_type(low, high, a, 1.0)
        margin = (low == high).astype(dtype) * 0.5
        edges = arange(bins + 1, dtype=dtype) * ((high + margin - (low - margin)) / bins) + (
            low - margin
        )
        edges[-1] = high + margin
    else:
        edges = Traced(np.histogram_bin_edges(np.zeros(0, a.dtype), int(bins), pinned(tuple(span))))
    a = a.astype(edges.dtype)
    is_inside = (a >= edges[0]) & (a <= edges[-1])
    near = np.where(is_inside, (a - edges[0]) / (edges[-1] - edges[0]) * bins, 0).astype(INDEX)
    near = np.minimum(near, bins - 1)
    near = near - (a < looked_up(edges, near))
    near = near + ((a >= looked_up(edges, near + 1)) & (near != bins - 1))
    return edges, np.where(is_inside, near, -1)
