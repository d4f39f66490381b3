"""New arrays, where a size or an element is traced."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import numpy as np

from .. import values
from ..array import Traced, array_of, target, value_of
from ..dispatch import implements, is_traced
from ..memory import Layout
from ..recording import refusal
from ..symbols import Symbol, at_hand, leaves
from .ufuncs import is_weak, typed


def size_of(item: Any) -> Any:
    """A traced integer is measured."""
    if type(item) is Symbol and type(item.at_hand) is int:
        return item
    if type(item) is Symbol:
        return item.formulas.apply(operator.index, item)
    if type(item) is Traced and item.host is None and item.ndim == 0 and item.dtype.kind in "iu":
        return values.measure(item.value)
    return operator.index(item)


def shape_of(shape: Any) -> values.Shape:
    is_one = np.ndim(at_hand(shape)) == 0 if type(shape) not in (tuple, list) else False
    return tuple(map(size_of, [shape] if is_one else shape))


@implements(np.full)
def full(
    shape: Any, fill_value: Any, dtype: Any = None, order: str = "C", device: Any = None
) -> Any:
    shape = shape_of(shape)
    if any(size < 0 for size in shape):
        raise ValueError("negative dimensions are not allowed")
    fill: Any = array_of(fill_value, dtype)
    fill = np.broadcast_to(fill, shape) if fill.ndim else fill
    return Traced(
        values.expand(value_of(fill), shape), Layout.UNKNOWN if order == "F" else Layout.DENSE
    )


def _filled(number: int, shape: Any, dtype: Any = None, *more: Any, **options: Any) -> Any:
    return full(shape, number, np.dtype(dtype), *more, **options)


@implements(np.full_like)
def full_like(
    a: Any,
    fill_value: Any,
    dtype: Any = None,
    order: str = "K",
    subok: bool = True,
    shape: Any = None,
    *,
    device: Any = None,
) -> Any:
    a = array_of(a)
    order = "F" if order in "KA" and a.ndim > 1 and not a.layout else order
    dtype = a.dtype if dtype is None else dtype
    return full(a.shape if shape is None else shape, fill_value, dtype, order)


def _filled_like(number: int, a: Any, *more: Any, **options: Any) -> Any:
    return full_like(a, number, *more, **options)


implements(np.zeros, np.empty)(functools.partial(_filled, 0))
implements(np.ones)(functools.partial(_filled, 1))
implements(np.zeros_like, np.empty_like)(functools.partial(_filled_like, 0))
implements(np.ones_like)(functools.partial(_filled_like, 1))


@implements(np.array)
def array(
    item: Any,
    dtype: Any = None,
    *,
    copy: bool | None = True,
    order: str | None = "K",
    subok: bool = False,
    ndmin: int = 0,
    device: Any = None,
) -> Any:
    given = array_of(item, dtype if type(item) is not Traced else None)
    dtype = given.dtype if dtype is None else dtype
    made = given.astype(dtype, order or "K", copy=bool(copy) or given.is_scalar)
    if copy is False and made is not item:
        raise ValueError("Unable to avoid copy while creating an array as requested.")
    made.is_scalar = False
    return made.reshape((1,) * (ndmin - made.ndim) + made.shape) if ndmin > made.ndim else made


@implements(np.asarray, np.asanyarray)
def as_array(a: Any, dtype: Any = None, order: Any = None, **options: Any) -> Any:
    return array(a, dtype, order=order, copy=options.pop("copy", None), **options)


@implements(np.ascontiguousarray)
def as_contiguous(a: Any, dtype: Any = None) -> Any:
    return array(a, dtype, order="C", copy=None, ndmin=1)


@implements(np.astype)
def as_type(x: Any, dtype: Any, /, *, copy: bool = True, device: Any = None) -> Any:
    return array_of(x).astype(dtype, copy=copy)


@implements(np.copyto)
def copy_to(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    dst = target(dst)
    source = src if is_weak(src) else array_of(src)
    dtype = np.result_type(dst.dtype, at_hand(src)) if is_weak(src) else source.dtype
    if not np.can_cast(dtype, dst.dtype, casting):
        raise TypeError(f"Cannot cast from {dtype!r} to {dst.dtype!r} by the rule {casting!r}")
    value = typed(source, dst.dtype)
    if where is not True:
        value = values.where(array_of(where, bool).value, value, dst.value)
    dst.write(value)


def _range_length(start: Any, stop: Any, step: Any) -> Any:
    if all(isinstance(each, int) for each in (start, stop, step)) and step > 0:
        return max((stop - start + (step - 1)) // step, 0)
    return max(math.ceil((stop - start) / step), 0)


@implements(np.arange)
def arange(
    start: Any = 0, stop: Any = None, step: Any = None, dtype: Any = None, *, device: Any = None
) -> Any:
    start, stop = (0, start) if stop is None else (start, stop)
    ends = [size_of(o) if is_traced(o) else o for o in (start, stop, 1 if step is None else step)]
    if dtype is None:
        dtype = np.result_type(np.intp, *(np.asarray(end) for end in at_hand(ends)))
    dtype = np.dtype(dtype)
    if dtype.kind not in "iuf" or Traced in map(type, leaves(ends)):
        raise refusal("arange takes plain numbers and sizes")
    start, stop, step = ends
    first, second = (values.scalar(end, dtype) for end in (start, start + step))
    wide = values.working(dtype)
    first, second = values.cast(first, wide), values.cast(second, wide)
    places = values.cast(values.positions(_range_length(start, stop, step)), wide)
    is_plain = values.same(start, 0) and values.same(step, 1)
    return Traced(values.cast(places if is_plain else first + places * (second - first), dtype))


@implements(np.eye)
def eye(N: Any, M: Any = None, k: Any = 0, dtype: Any = float, *, device: Any = None) -> Any:
    return (arange(N)[:, None] + k == arange(N if M is None else M)).astype(dtype or float)
