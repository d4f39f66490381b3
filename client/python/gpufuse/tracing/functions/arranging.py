"""Functions that move elements: views first, then those that copy."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.lib.stride_tricks import as_strided, sliding_window_view

from .. import values
from ..array import Traced, array_of, result, value_of
from ..dispatch import implements, source_of
from ..memory import Layout, View
from ..recording import current, refusal
from ..symbols import at_hand, is_number
from .creation import shape_of, size_of
from .reductions import flat_or_along


def _resolved(shape: values.Shape, size: Any) -> values.Shape:
    free = [axis for axis, each in enumerate(shape) if each < 0]
    fixed = values.count(tuple(each for axis, each in enumerate(shape) if axis not in free))
    if len(free) == 1 and fixed != 0 and size % fixed == 0:
        return values.replaced(shape, free[0], size // fixed)
    if free or fixed != size:
        raise ValueError(f"cannot reshape array of size {size} into shape {at_hand(shape)}")
    return shape


def _without_ones(shape: values.Shape) -> values.Shape:
    return tuple(size for size in shape if not values.same(size, 1))


@implements(np.reshape, aliases=True)
def reshape(a: Any, shape: Any, order: Any = "C", *, copy: bool | None = None) -> Any:
    a = array_of(a)
    shape, before = _resolved(shape_of(shape), a.size), a.shape
    if order == "F":
        return reshape(a.T, shape[::-1], copy=copy).T
    if order not in ("C", None) and a.ndim > 1 and not a.layout:
        raise refusal(f"order {order!r} depends on a layout that is not known here")
    if a.is_scalar and not shape:
        return a
    a = a.copy() if copy else a
    is_sure = a.layout is Layout.DENSE or a.ndim < 2
    is_sure = is_sure or values.same_shape(_without_ones(before), _without_ones(shape))
    view = View(
        np.reshape,
        (shape,),
        lambda x: values.reshape(x, shape),
        lambda _, new: values.reshape(new, before),
        is_sure,
    )
    return a.viewed(view, a.layout)


@implements(np.ravel, aliases=True)
def ravel(a: Any, order: Any = "C") -> Any:
    """Unlike a reshape, it copies whatever is not contiguous."""
    a = array_of(a)
    if a.host is not None and not a.host.flags.c_contiguous and order == "C":
        return Traced(a.host.flatten())
    flat = reshape(a, -1, order)
    if a.layout is not Layout.DENSE and flat.views:
        flat.doubt()
    return flat


@implements(np.squeeze, aliases=True)
def squeeze(a: Any, axis: Any = None) -> Any:
    a = array_of(a)
    ones = (place for place, size in enumerate(a.shape) if size == 1)
    axes = tuple(ones) if axis is None else normalize_axis_tuple(axis, a.ndim)
    if any(a.shape[each] != 1 for each in axes):
        raise ValueError("cannot select an axis to squeeze out which has size not equal to one")
    if not axes:
        return a
    made = a[(*(0 if each in axes else slice(None) for each in range(a.ndim)), ...)]
    made.layout = a.layout
    return made


@implements(np.transpose, aliases=True)
def transpose(a: Any, axes: Any = None) -> Any:
    a = array_of(a)
    order = tuple(range(a.ndim))[::-1] if axes is None else normalize_axis_tuple(axes, a.ndim)
    if len(order) != a.ndim:
        raise ValueError("axes don't match array")
    if a.is_scalar:
        return a
    back = [order.index(axis) for axis in range(a.ndim)]
    view = View(
        np.transpose,
        (order,),
        lambda x: values.transpose(x, order),
        lambda _, new: values.transpose(new, back),
    )
    return a.viewed(view, a.layout if list(order) == sorted(order) else Layout.UNKNOWN)


@implements(np.swapaxes, aliases=True)
def swap_axes(a: Any, axis1: int, axis2: int) -> Any:
    order = list(range(array_of(a).ndim))
    first, second = (normalize_axis_index(axis, len(order)) for axis in (axis1, axis2))
    order[first], order[second] = second, first
    return transpose(a, order)


@implements(np.broadcast_to, aliases=True)
def broadcast_to(array: Any, shape: Any, subok: bool = False) -> Any:
    a, shape = array_of(array), shape_of(shape)
    if values.broadcast_shapes(shape, a.shape) != shape:
        raise ValueError(f"cannot broadcast {at_hand(a.shape)} to {at_hand(shape)}")
    view = View(np.broadcast_to, (shape,), lambda x: values.expand(x, shape), None)
    return a.viewed(view, Layout.UNKNOWN)


@implements(np.broadcast_arrays, aliases=True)
def broadcast_arrays(*items: Any, subok: bool = False) -> Any:
    arrays = [array_of(item) for item in items]
    shape = values.broadcast_shapes(*(a.shape for a in arrays))
    return tuple(a if values.same_shape(a.shape, shape) else broadcast_to(a, shape) for a in arrays)


@implements(np.broadcast_shapes)
def broadcast_shapes(*shapes: Any) -> Any:
    return values.broadcast_shapes(*map(shape_of, shapes))


@implements(sliding_window_view, aliases=True)
def windows(x: Any, window_shape: Any, axis: Any = None, *, subok: bool = False) -> Any:
    a, sizes = array_of(x), shape_of(window_shape)
    axes = tuple(range(a.ndim)) if axis is None else normalize_axis_tuple(axis, a.ndim, "", True)
    if len(axes) != len(sizes):
        raise ValueError("window_shape must have one entry for each axis")

    def get(value: Any) -> Any:
        for along, size in zip(axes, sizes):
            if not 0 <= size <= value.shape[along]:
                raise ValueError("window shape cannot be larger than input array shape")
            starts = values.along(values.positions(value.shape[along] - size + 1), 0, 2)
            value = values.gather(value, starts + values.positions(size), along)
            value = values.move_axis(value, along + 1, -1)
        return value

    return a.viewed(View(sliding_window_view, (sizes, axes), get, None), Layout.UNKNOWN)


@implements(as_strided, aliases=True)
def strided(x: Any, shape: Any, strides: Any, subok: bool = False, writeable: bool = True) -> Any:
    """For reading only, within an array that is dense."""
    a, shape, strides = array_of(x), shape_of(shape), shape_of(strides)
    reach = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    is_within = all(s >= 0 and s % a.itemsize == 0 for s in strides) and reach < a.nbytes
    if a.layout is not Layout.DENSE or not is_within:
        raise refusal("the array must be contiguous, and the strides must stay within it")

    def get(value: Any) -> Any:
        places = values.scalar(0, values.INDEX)
        for axis, (size, stride) in enumerate(zip(shape, strides)):
            places += values.along(values.positions(size), axis, len(shape)) * (
                stride // a.itemsize
            )
        return values.gather(values.reshape(value, (a.size,)), places, 0)

    return a.viewed(View(as_strided, (shape, strides), get, None), Layout.UNKNOWN)


@implements(np.diagonal, aliases=True)
def diagonal(a: Any, offset: Any = 0, axis1: int = 0, axis2: int = 1) -> Any:
    a, offset = array_of(a), operator.index(offset)
    first, second = normalize_axis_tuple((axis1, axis2), a.ndim)
    rows, columns = a.shape[first], a.shape[second]
    length = max(min(rows - max(-offset, 0), columns - max(offset, 0)), 0)
    others = [axis for axis in range(a.ndim) if axis not in (first, second)]

    def get(x: Any) -> Any:
        x = values.transpose(x, [*others, first, second])
        x = values.reshape(x, (*x.shape[:-2], rows * columns))
        places = values.positions(length) * (columns + 1) + (
            offset if offset >= 0 else -offset * columns
        )
        return values.gather(x, places, len(others))

    return a.viewed(View(np.diagonal, (offset, first, second), get, None), Layout.UNKNOWN)


@implements(np.trace)
def trace(
    a: Any, offset: Any = 0, axis1: int = 0, axis2: int = 1, *more: Any, **options: Any
) -> Any:
    return diagonal(a, offset, axis1, axis2).sum(-1, *more, **options)


@implements(np.diag)
def diag(v: Any, k: int = 0) -> Any:
    a = array_of(v)
    if a.ndim != 1:
        return diagonal(a, k)
    column = pad(a, (max(-k, 0), max(k, 0)))[:, None]
    is_on = np.arange(k, k + column.shape[0], like=a)[:, None] == np.arange(column.shape[0], like=a)
    return np.where(is_on, column, np.zeros((), a.dtype))


@implements(np.concatenate)
def concatenate(
    arrays: Any, axis: Any = 0, out: Any = None, *, dtype: Any = None, casting: Any = "same_kind"
) -> Any:
    parts = [array_of(part) for part in arrays]
    if axis is None:
        parts, axis = [part.reshape(-1) for part in parts], 0
    axis = normalize_axis_index(axis, parts[0].ndim)
    rest = values.replaced(parts[0].shape, axis)
    if any(
        part.ndim != parts[0].ndim or values.replaced(part.shape, axis) != rest for part in parts
    ):
        shapes = [at_hand(part.shape) for part in parts]
        raise ValueError(f"the shapes {shapes} must match, except for the concatenation axis")
    if dtype is None:
        dtype = np.result_type(*(part.dtype for part in parts)) if out is None else out.dtype
    cast = (part.astype(dtype, casting=casting, copy=False).value for part in parts)
    return result(values.concatenate(*cast, axis=axis), *parts, out=out)


@implements(np.repeat)
def repeat(a: Any, repeats: Any, axis: Any = None) -> Any:
    a, axis = flat_or_along(a, axis)
    length = a.shape[axis]
    if not is_number(repeats):
        counts = broadcast_to(repeats, (length,))
        if counts.host is not None:
            return a.take(np.repeat(np.arange(len(counts)), counts.host), axis)
        values.forbid(counts.value < 0, ValueError("repeats may not contain negative values."))
        places = Traced(values.positions(size_of(counts.sum())))
        return a.take(np.searchsorted(counts.cumsum(), places, "right"), axis)
    times = size_of(repeats)
    if times < 0:
        raise ValueError("negative dimensions are not allowed")
    x = values.reshape(a.value, values.replaced(a.shape, axis, length, 1))
    x = values.expand(x, values.replaced(a.shape, axis, length, times))
    return result(values.reshape(x, values.replaced(a.shape, axis, length * times)))


@implements(np.roll)
def roll(a: Any, shift: Any, axis: Any = None) -> Any:
    a = array_of(a)
    if axis is None:
        return roll(a.reshape(-1), shift, 0).reshape(a.shape)
    shifts, axes, x = shape_of(shift), normalize_axis_tuple(axis, a.ndim, "", True), a.value
    for which, place in np.broadcast(np.arange(len(shifts)), axes):
        along = int(place)
        length = a.shape[along]
        if length != 0:
            by = shifts[which]
            head = by if 0 <= by <= length else length + by if -length <= by < 0 else by % length
            tail = values.cut(x, along, length - head, head)
            x = values.concatenate(tail, values.cut(x, along, 0, length - head), axis=along)
    return result(x, a)


def _pairs(given: Any, rank: int) -> list[tuple[Any, Any]]:
    """One for each axis, from whatever broadcasts to that."""
    given = given.tolist() if type(given) in (Traced, np.ndarray) and given.ndim else given
    rows = given if np.ndim(at_hand(given)) == 2 else [given]
    rows = [row if type(row) in (tuple, list) else [row] for row in rows]
    np.broadcast_to(np.empty((len(rows), len(rows[0]))), (rank, 2))
    return [(row[0], row[-1]) for row in rows] * (rank // len(rows))


def _mirrored(x: Any, axis: int, before: Any, after: Any) -> Any:
    length = x.shape[axis]
    places = values.apply("Mod", values.positions(length + before + after) - before, 2 * length)
    return values.gather(x, values.apply("Min", places, 2 * length - 1 - places), axis)


@implements(np.pad)
def pad(array: Any, pad_width: Any, mode: Any = "constant", **options: Any) -> Any:
    a = array_of(array)
    is_usual = mode in ("constant", "edge", "reflect", "wrap", "symmetric")
    has_more = options.keys() - ({"constant_values"} if mode == "constant" else set())
    if has_more or not is_usual or type(pad_width) is dict:
        return current().scope.rebound(source_of(np.pad))(a, pad_width, mode, **options)
    fill = options.get("constant_values", 0)
    before, after = (tuple(map(size_of, side)) for side in zip(*_pairs(pad_width, max(a.ndim, 1))))
    if any(width < 0 for width in before + after):
        raise ValueError("index can't contain negative values")
    if mode != "constant" and any(n == 0 and b + c > 0 for n, b, c in zip(a.shape, before, after)):
        raise ValueError("can't extend an empty axis using modes other than 'constant'")
    x = a.value
    if a.ndim == 0:
        return Traced(x)
    if mode == "symmetric":
        for axis in range(a.ndim):
            x = _mirrored(x, axis, before[axis], after[axis])
    elif type(fill) is int and fill == 0:
        x = values.pad(x, before, after, mode)
    else:
        for axis, ends in enumerate(_pairs(fill, a.ndim)):
            low, high = (
                values.expand(value_of(end, a.dtype), values.replaced(x.shape, axis, width[axis]))
                for end, width in zip(ends, (before, after))
            )
            x = values.concatenate(low, x, high, axis=axis)
    return result(x, a)
