"""Calls of ufuncs, and their kin. NumPy itself says which loop a call gets, and so its types."""

from __future__ import annotations

from typing import Any

import numpy as np

from .. import values
from ..array import Traced, array_of, result, value_of
from ..dispatch import IMPLEMENTATIONS, implements
from ..memory import Layout, View
from ..recording import refusal
from ..symbols import at_hand, is_number, mapped
from ..values import BOOL, Pair, cast
from .arithmetic import LOOPS, UNWIDENED

_COMPARISONS = np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal


def is_weak(operand: Any) -> bool:
    """Python's numbers take the type of what is beside them."""
    return is_number(operand) and type(at_hand(operand)) in (int, float, complex)


def operand_of(item: Any) -> Any:
    return item if is_weak(item) else array_of(item)


def typed(operand: Any, dtype: Any) -> Any:
    return values.scalar(operand, dtype) if is_weak(operand) else cast(operand.value, dtype)


def loop_types(ufunc: Any, operands: Any, outs: Any, dtype: Any, casting: str) -> Any:
    given = [type(at_hand(o)) if is_weak(o) else o.dtype for o in operands]
    given += [None if out is None else out.dtype for out in outs]
    options = {} if dtype is None else {"signature": (None,) * ufunc.nin + (dtype,) * ufunc.nout}
    return ufunc.resolve_dtypes(tuple(given), casting=casting, **options)


def compute(name: str, *operands: Any) -> Any:
    loop = LOOPS[values.kind_of(operands[0].dtype)].get(name)
    if loop is None:
        raise refusal(f"gpufuse has no {name} for {operands[0].dtype}")
    if name in UNWIDENED:
        return loop(*operands)
    return loop(*(cast(operand, values.working(operand.dtype)) for operand in operands))


def _beyond_range(operands: Any) -> Any:
    """An integer that the array beside it cannot hold compares with all of it as with 0."""
    for place, (number, array) in enumerate([operands, operands[::-1]]):
        if (
            is_weak(number)
            and isinstance(number, int)
            and not is_weak(array)
            and array.dtype.kind in "iu"
        ):
            info = np.iinfo(array.dtype)
            if not info.min <= number <= info.max:
                pair = [1 if number > 0 else -1, np.zeros_like(array, np.int8)]
                return pair[::-1] if place else pair
    return operands


@implements(np.ufunc.__call__)
def call(
    ufunc: Any,
    *given: Any,
    out: Any = None,
    where: Any = True,
    dtype: Any = None,
    casting: str = "same_kind",
    order: str = "K",
    subok: bool = True,
    **options: Any,
) -> Any:
    outs = given[ufunc.nin :] or (out if type(out) is tuple else (None if out is ... else out,))
    outs = (*outs, *[None] * ufunc.nout)[: ufunc.nout]
    operands = [operand_of(item) for item in given[: ufunc.nin]]
    if ufunc in IMPLEMENTATIONS:
        types = loop_types(ufunc, operands, outs, dtype, casting)
        made = IMPLEMENTATIONS[ufunc](*map(array_of, operands, types), **options)
        return result(made, *operands, out=outs[0], casting=casting)
    if options or getattr(np, ufunc.__name__, None) is not ufunc:
        if ufunc.__name__ in _SPECIAL and not options and type(operands[0]) is Traced:
            return _special(ufunc, operands[0], outs[0])
        raise refusal(f"gpufuse cannot trace {', '.join(options) or 'this ufunc'}")
    if ufunc in _COMPARISONS:
        operands = _beyond_range(operands)
    types = loop_types(ufunc, operands, outs, dtype, casting)
    made = compute(ufunc.__name__, *map(typed, operands, types))
    results = []
    for value, out_type, target in zip(
        made if ufunc.nout > 1 else [made], types[ufunc.nin :], outs
    ):
        value = cast(value, out_type)
        if where is not True:
            old = values.scalar(0, out_type) if target is None else value_of(target)
            value = values.where(value_of(where, BOOL), cast(value, old.dtype), old)
        results.append(result(value, *operands, out=target, casting=casting))
        if target is None and order == "F":
            results[-1].layout = Layout.UNKNOWN
    return tuple(results) if ufunc.nout > 1 else results[0]


_SPECIAL = {"erf": "Erf", "expit": "Sigmoid"}  # SciPy's


def _special(ufunc: Any, x: Traced, out: Any) -> Any:
    dtype = ufunc(np.zeros(0, x.dtype)).dtype
    if dtype.kind != "f":
        raise refusal(f"gpufuse has no {ufunc.__name__} for {dtype}")
    return result(values.apply(_SPECIAL[ufunc.__name__], cast(x.value, dtype)), x, out=out)


@implements(np.ufunc.outer)
def outer(ufunc: Any, a: Any, b: Any, **options: Any) -> Any:
    a, b = array_of(a), array_of(b)
    return call(ufunc, a.reshape(a.shape + (1,) * b.ndim), b, **options)


def _stand_in(item: Any) -> Any:
    return np.empty(0, item.dtype) if type(item) is Traced else at_hand(item)


@implements(np.result_type)
def result_type(*items: Any) -> Any:
    return np.result_type(*mapped(_stand_in, items))


@implements(np.can_cast)
def can_cast(*items: Any, **options: Any) -> Any:
    return np.can_cast(*mapped(_stand_in, items), **options)


@implements(np.where)
def select(condition: Any, *choices: Any) -> Any:
    if not choices:
        return np.nonzero(array_of(condition))
    a, b = map(operand_of, choices)
    dtype = result_type(a, b)
    # NumPy's versions differ on an integer that the type cannot hold: they wrap it, or refuse it.
    held = (
        array_of(np.where(True, o, np.zeros((), dtype))) if type(o) is int else o for o in (a, b)
    )
    parts = (typed(array_of(o) if dtype.kind in "iu" else o, dtype) for o in held)
    made = result(values.where(value_of(condition, BOOL), *parts), condition, a, b)
    made.is_scalar = False
    return made


@implements(np.clip)
def clip(a: Any, a_min: Any = None, a_max: Any = None, out: Any = None, **bounds: Any) -> Any:
    a, low, high = array_of(a), bounds.pop("min", a_min), bounds.pop("max", a_max)
    if a.dtype.kind in "iu":
        info = np.iinfo(a.dtype)
        low = None if is_weak(low) and isinstance(low, int) and low <= info.min else low
        high = None if is_weak(high) and isinstance(high, int) and high >= info.max else high
    steps = [
        (f, operand_of(o)) for f, o in ((np.maximum, low), (np.minimum, high)) if o is not None
    ]
    a = a.astype(result_type(a, *(bound for _, bound in steps)))
    for ufunc, bound in steps:
        a = call(ufunc, a, bound, **bounds)
    return result(a.value, a, out=out)


@implements(np.round, np.around)
def round_(a: Any, decimals: int = 0, out: Any = None) -> Any:
    a = array_of(a)
    dtype, scale = np.round(np.zeros(0, a.dtype), decimals).dtype, 10.0 ** abs(decimals)
    if a.dtype.kind == "c":
        return result(
            Pair(*(round_(part, decimals).value for part in (a.real, a.imag))), a, out=out
        )
    if decimals < 0:
        a = np.rint(a / scale) * scale
    elif a.dtype.kind not in "iu":
        a = np.rint(a * scale) / scale if decimals else np.rint(a)
    return result(cast(a.value, dtype), a, out=out)


@implements(np.real, aliases=True)
def real(val: Any) -> Any:
    a = array_of(val)
    if a.dtype.kind != "c":
        return a
    return _part(a, View(np.real, (), lambda x: x.real, lambda old, new: Pair(new, old.imag)))


@implements(np.imag, aliases=True)
def imag(val: Any) -> Any:
    a = array_of(val)
    if a.dtype.kind != "c":
        return result(values.expand(values.scalar(0, a.dtype), a.shape))
    return _part(a, View(np.imag, (), lambda x: x.imag, lambda old, new: Pair(old.real, new)))


def _part(a: Any, view: View) -> Any:
    return (
        result(view.get(a.value)) if a.is_scalar else a.viewed(view, min(a.layout, Layout.ORDERED))
    )
