"""Reductions and running totals."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from .. import values
from ..array import array_of, result, value_of
from ..dispatch import implements, source_of
from ..recording import refusal
from ..values import BOOL, INDEX, Value, cast
from .ufuncs import compute

_UNSET: Any = np._NoValue
_OPERATORS: dict[Any, str] = {
    np.add: "ReduceSum",
    np.multiply: "ReduceProd",
    np.maximum: "ReduceMax",
    np.minimum: "ReduceMin",
    np.logical_or: "ReduceMax",
    np.logical_and: "ReduceMin",
}
_ON_BOOL: dict[Any, Any] = {
    np.add: np.logical_or,
    np.bitwise_or: np.logical_or,
    np.multiply: np.logical_and,
    np.bitwise_and: np.logical_and,
}


def axes_of(axis: Any, rank: int) -> tuple[int, ...]:
    if axis is None or (rank == 0 and axis in (0, -1)):
        return tuple(range(rank))
    return tuple(sorted(normalize_axis_tuple(axis, rank)))


def kept(x: Any, shape: values.Shape, axes: Any, keepdims: Any) -> Any:
    if keepdims is _UNSET or not keepdims:
        return x
    return values.reshape(x, tuple(1 if axis in axes else n for axis, n in enumerate(shape)))


def _loop_type(ufunc: Any, a: Any, dtype: Any, out: Any) -> Any:
    given = None if out is None else out.dtype, a.dtype, None
    signature = None if dtype is None else np.dtype(dtype), None, None
    return ufunc.resolve_dtypes(given, signature=signature, casting="unsafe", reduction=True)[0]


def _only(out: Any) -> Any:
    return out[0] if type(out) is tuple else None if out is ... else out


def _halved(ufunc: Any, x: Any, axis: int) -> Any:
    """Any other reduction, in as many passes as the length has bits."""
    length = 1
    while length < x.shape[axis]:
        length *= 2
    identity = values.constant(np.array(ufunc.identity).astype(x.dtype))
    filler = values.expand(identity, values.replaced(x.shape, axis, length - x.shape[axis]))
    x = values.concatenate(x, filler, axis=axis)
    while length := length // 2:
        x = compute(ufunc.__name__, *(values.cut(x, axis, start, length) for start in (0, length)))
    return values.reshape(x, values.replaced(x.shape, axis))


def _reduced(ufunc: Any, x: Any, axes: tuple[int, ...]) -> Any:
    ufunc = _ON_BOOL.get(ufunc, ufunc) if x.dtype == BOOL else ufunc
    if ufunc in _OPERATORS and (type(x) is Value or ufunc is np.add):
        return values.partwise(values.reduce)(_OPERATORS[ufunc], x, axes)
    if ufunc in (np.fmax, np.fmin) and type(x) is Value:
        plain, far = (np.maximum, -math.inf) if ufunc is np.fmax else (np.minimum, math.inf)
        if x.dtype.kind != "f":
            return _reduced(plain, x, axes)
        best = _reduced(plain, values.where(x == x, x, far), axes)
        return values.where(values.reduce("ReduceMax", x == x, axes), best, math.nan)
    if ufunc is np.logaddexp:
        return values.reduce("ReduceLogSumExp", x, axes)
    if ufunc is np.logical_xor:
        return cast(values.reduce("ReduceSum", cast(x, INDEX), axes) & 1, BOOL)
    if ufunc.__name__ in _ASSOCIATIVE and ufunc.identity is not None:
        for axis in reversed(axes):
            x = _halved(ufunc, x, axis)
        return x
    raise refusal(f"gpufuse cannot reduce {x.dtype} with {ufunc.__name__}")


@implements(np.ufunc.reduce)
def reduce(
    ufunc: Any,
    a: Any,
    axis: Any = 0,
    dtype: Any = None,
    out: Any = None,
    keepdims: Any = False,
    initial: Any = _UNSET,
    where: Any = True,
) -> Any:
    a, out = array_of(a), _only(out)
    axes, dtype = axes_of(axis, a.ndim), _loop_type(ufunc, a, dtype, out)
    wide = values.working(dtype)
    x = cast(cast(a.value, dtype), wide)
    first = None if initial is _UNSET or initial is None else cast(value_of(initial, dtype), wide)
    is_masked = where is not True and where is not _UNSET
    if ufunc.identity is None and first is None:
        if is_masked:
            raise ValueError(f"{ufunc.__name__} has no identity, so `where` needs `initial`")
        if any(a.shape[axis] == 0 for axis in axes):
            name = ufunc.__name__
            raise ValueError(f"zero-size array to reduction operation {name} which has no identity")
    if is_masked:
        mask = value_of(np.broadcast_to(array_of(where, BOOL), a.shape))
        x = values.where(mask, x, first if ufunc.identity is None else ufunc.identity)
    x = _reduced(ufunc, x, axes)
    x = x if first is None else compute(ufunc.__name__, first, x)
    return result(kept(cast(x, dtype), a.shape, axes, keepdims), a, out=out, casting="unsafe")


def _total(ufunc: Any, a: Any, axis: Any = None, *more: Any, **options: Any) -> Any:
    return reduce(ufunc, a, axis, *more, **options)


def _untyped(ufunc: Any, dtype: Any, a: Any, axis: Any = None, *more: Any, **options: Any) -> Any:
    return reduce(ufunc, a, axis, dtype, *more, **options)


implements(np.sum)(functools.partial(_total, np.add))
implements(np.prod)(functools.partial(_total, np.multiply))
implements(np.max, np.amax)(functools.partial(_untyped, np.maximum, None))
implements(np.min, np.amin)(functools.partial(_untyped, np.minimum, None))
implements(np.any)(functools.partial(_untyped, np.logical_or, BOOL))
implements(np.all)(functools.partial(_untyped, np.logical_and, BOOL))


def _terms(a: Any, axis: Any, keepdims: Any, where: Any) -> Any:
    if where is True or where is _UNSET:
        return values.count(tuple(a.shape[each] for each in axes_of(axis, a.ndim)))
    return reduce(np.add, np.broadcast_to(array_of(where), a.shape), axis, INDEX, None, keepdims)


def _quotient(total: Any, terms: Any) -> Any:
    if total.dtype.kind in "iu":
        return (total / terms).astype(total.dtype)
    return total / (
        terms.astype(total.real.dtype) if isinstance(terms, np.ndarray | np.generic) else terms
    )


def _mean_type(a: Any, dtype: Any) -> Any:
    return np.dtype(dtype if dtype is not None else float if a.dtype.kind in "biu" else a.dtype)


@implements(np.mean)
def mean(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: Any = False,
    *,
    where: Any = True,
) -> Any:
    a = array_of(a)
    dtype = _mean_type(a, dtype)
    total = reduce(np.add, a, axis, values.working(dtype), None, keepdims, where=where)
    average = _quotient(total, _terms(a, axis, keepdims, where))
    return result(cast(average.value, dtype), a, out=out, casting="unsafe")


@implements(np.var)
def variance(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: Any = 0,
    keepdims: Any = False,
    *,
    where: Any = True,
    mean: Any = _UNSET,
    correction: Any = _UNSET,
) -> Any:
    a = array_of(a)
    ddof = ddof if correction is _UNSET else correction
    if mean is _UNSET or mean is None:
        mean = np.mean(a, axis, dtype, keepdims=True, where=where)
    apart = a - mean
    squares = apart.real**2 + apart.imag**2 if apart.dtype.kind == "c" else apart * apart
    total = reduce(np.add, squares, axis, dtype, None, keepdims, where=where)
    terms = _terms(a, axis, keepdims, where) - ddof
    terms = np.maximum(terms, 0) if isinstance(terms, np.ndarray | np.generic) else max(terms, 0)
    spread = _quotient(total.astype(values.working(total.dtype)), terms)
    return result(cast(spread.value, total.dtype), a, out=out, casting="unsafe")


@implements(np.std)
def deviation(
    a: Any, axis: Any = None, dtype: Any = None, out: Any = None, *more: Any, **options: Any
) -> Any:
    return _root(variance(a, axis, dtype, None, *more, **options), out)


def _root(spread: Any, out: Any) -> Any:
    return result(cast(np.sqrt(spread).value, spread.dtype), spread, out=out)


@implements(source_of(np.nanmean).__globals__.get("_divide_by_count"))
def _divide_by_count(a: Any, b: Any, out: Any = None) -> Any:
    """For nanmean and nanvar, whose own helper makes a NumPy scalar."""
    return result(cast((a / b).value, a.dtype), a, out=out, casting="unsafe")


@implements(np.nanstd)
def deviation_of_numbers(
    a: Any, axis: Any = None, dtype: Any = None, out: Any = None, *more: Any, **options: Any
) -> Any:
    return _root(np.nanvar(array_of(a), axis, dtype, None, *more, **options), out)


@implements(np.count_nonzero)
def count_nonzero(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return reduce(np.add, array_of(a, BOOL), axis, INDEX, None, keepdims)


def flat_or_along(a: Any, axis: Any) -> tuple[Any, int]:
    a = array_of(a)
    if axis is None or a.ndim == 0:
        a, axis = a.reshape(-1), axis or 0
    return a, normalize_axis_index(operator.index(axis), a.ndim)


def ordered(a: Any) -> Value:
    """For the operators that compare."""
    if a.dtype.kind == "c":
        raise refusal("gpufuse does not order complex numbers")
    value: Value = cast(a.value, np.dtype(np.uint8)) if a.dtype == BOOL else a.value
    return value


def _place(op: str, a: Any, axis: Any = None, out: Any = None, *, keepdims: Any = False) -> Any:
    whole = array_of(a)
    a, along = flat_or_along(whole, axis)
    if a.shape[along] == 0:
        raise ValueError(f"attempt to get {op.lower()} of an empty sequence")
    x = values.emit(op, INDEX, values.replaced(a.shape, along), ordered(a), axis=along, keepdims=0)
    return result(kept(x, whole.shape, axes_of(axis, whole.ndim), keepdims), out=out)


implements(np.argmax)(functools.partial(_place, "ArgMax"))
implements(np.argmin)(functools.partial(_place, "ArgMin"))


@values.partwise
def _running(op: str, x: Value, axis: int) -> Value:
    return values.emit(op, x.dtype, x.shape, x, axis)


def _doubled(ufunc: Any, x: Any, axis: int) -> Any:
    """Any associative scan, in as many passes as the length has bits."""
    length, reach = x.shape[axis], 1
    while reach < length:
        earlier, later = (values.cut(x, axis, start, length - reach) for start in (0, reach))
        joined = compute(ufunc.__name__, earlier, later)
        x, reach = values.concatenate(values.cut(x, axis, 0, reach), joined, axis=axis), 2 * reach
    return x


_ASSOCIATIVE = {
    "add", "multiply", "maximum", "minimum", "fmax", "fmin", "logaddexp", "logaddexp2",
    "logical_and", "logical_or", "logical_xor", "bitwise_and", "bitwise_or", "bitwise_xor",
}  # fmt: skip


@implements(np.ufunc.accumulate)
def accumulate(ufunc: Any, a: Any, axis: Any = 0, dtype: Any = None, out: Any = None) -> Any:
    (a, axis), out = flat_or_along(a, axis), _only(out)
    dtype = _loop_type(ufunc, a, dtype, out)
    x = cast(cast(a.value, dtype), values.working(dtype))
    if ufunc is np.add and dtype != BOOL:
        x = _running("CumSum", x, axis)
    elif ufunc is np.multiply and dtype.kind not in "bc":
        x = _running("CumProd", x, axis)
    elif ufunc.__name__ in _ASSOCIATIVE:
        x = _doubled(ufunc, x, axis)
    else:
        raise refusal(f"gpufuse cannot accumulate with {ufunc.__name__}")
    return result(cast(x, dtype), a, out=out, casting="unsafe")


def _cumulative(ufunc: Any, a: Any, axis: Any = None, dtype: Any = None, out: Any = None) -> Any:
    return accumulate(ufunc, a, axis, dtype, out)


implements(np.cumsum)(functools.partial(_cumulative, np.add))
implements(np.cumprod)(functools.partial(_cumulative, np.multiply))
