"""Reading and writing by index.

An index is split in two. Its slices and new axes make a view. Its arrays, with masks turned into
the places of their true elements, then gather from that view, or scatter into it.
"""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

import numpy as np

from .. import values
from ..array import Traced, array_of, result, target, value_of
from ..dispatch import implements, is_traced, on_host
from ..memory import Layout, View
from ..recording import current, refusal
from ..symbols import Symbol, at_hand, is_number, leaves
from ..values import BOOL, INDEX, Value, cast
from .creation import size_of
from .reductions import flat_or_along
from .ufuncs import loop_types, operand_of

_ALL = slice(None)
_SCATTERS: dict[Any, str] = {
    np.add: "add",
    np.multiply: "mul",
    np.maximum: "max",
    np.minimum: "min",
}


class _Run(NamedTuple):
    start: Any
    length: Any
    step: int


def _run(part: slice, size: Any) -> _Run:
    step = 1 if part.step is None else operator.index(part.step)
    if step == 0:
        raise ValueError("slice step cannot be zero")
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def bound(given: Any, default: Any) -> Any:
        if given is None:
            return default
        given = size_of(given)
        return max(given + size, low) if given < 0 else min(given, high)

    first, last = (low, high) if step > 0 else (high, low)
    start, stop = bound(part.start, first), bound(part.stop, last)
    span = stop - start if step > 0 else start - stop
    if part.start is None and part.stop is None and abs(step) == 1:
        return _Run(start, size, step)
    return _Run(start, (span + (abs(step) - 1)) // abs(step), step) if span > 0 else _Run(0, 0, 1)


def _out_of_bounds(index: Any, axis: int, size: Any) -> IndexError:
    return IndexError(f"index {index} is out of bounds for axis {axis} with size {at_hand(size)}")


def _entry(item: Any) -> Any:
    """None, the ellipsis, a slice, a size, or an array of integers or of bool."""
    if item is None or item is ... or type(item) is slice:
        return item
    if is_number(item) and not isinstance(item, bool | np.bool_):
        if not isinstance(item, int | np.integer):
            raise IndexError("only integers, slices, ..., None and arrays are valid indices")
        return size_of(item)
    array = array_of(item, INDEX if type(item) is list and not item else None)
    if array.dtype.kind not in "biu":
        raise IndexError("arrays used as indices must be of integer (or boolean) type")
    return array


def _is_mask(entry: Any) -> bool:
    return type(entry) is Traced and entry.dtype == BOOL


def _entries(index: Any, rank: int) -> list[Any]:
    """The ellipsis is spelt out, but stays as a mark."""
    entries = [_entry(item) for item in (index if type(index) is tuple else (index,))]
    gaps = [place for place, entry in enumerate(entries) if entry is ...]
    used = sum(e.ndim if _is_mask(e) else e is not None and e is not ... for e in entries)
    if len(gaps) > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    if used > rank:
        raise IndexError(f"too many indices: array is {rank}-dimensional, but {used} were indexed")
    place = gaps[0] if gaps else len(entries)
    return entries[:place] + [_ALL] * (rank - used) + entries[place:]


def _sliced(a: Any, entries: list[Any]) -> Any:
    entries = [entry for entry in entries if entry is not ...]
    runs: list[_Run] = []
    shape, index = [], []
    for entry in entries:
        size = None if entry is None else a.shape[len(runs)]
        if entry is None:
            shape.append(1)
        elif type(entry) is slice:
            run = _run(entry, size)
            runs.append(run)
            shape.append(run.length)
            end = run.start + run.length * run.step
            entry = slice(run.start, None if run.step < 0 and end < 0 else end, run.step)
        elif -size <= entry < size:  # type: ignore[operator]
            runs.append(_Run(entry + size if entry < 0 else entry, 1, 1))
        else:
            raise _out_of_bounds(at_hand(entry), len(runs), size)
        index.append(entry)

    def get(x: Any) -> Any:
        for axis, run in enumerate(runs):
            x = values.cut(x, axis, *run)
        return values.reshape(x, tuple(shape))

    def put(old: Any, new: Any) -> Any:
        return _inserted(old, values.reshape(new, tuple(run.length for run in runs)), runs)

    is_whole = [r.step == 1 and values.same(r.length, n) for r, n in zip(runs, a.shape)]
    partial = [run for run, whole in zip(runs, is_whole) if not whole]
    is_block = is_whole == sorted(is_whole) and all(run.step == 1 for run in partial)
    is_block = is_block and all(values.same(run.length, 1) for run in partial[:-1])
    layout = a.layout if is_block else min(a.layout, Layout.ORDERED)
    return a.viewed(View(operator.getitem, ((*index, ...),), get, put), layout)


def _inserted(old: Any, new: Any, runs: list[_Run]) -> Any:
    """As a choice for each element, so that it joins the kernels around it."""
    if any(run.length == 0 for run in runs):
        return old
    inside, rank = None, len(runs)
    before, after = [0] * rank, [0] * rank
    for axis, ((start, length, step), size) in enumerate(zip(runs, old.shape)):
        if step == 1 and values.same(length, size):
            continue
        distance = values.positions(size) - start
        place = distance if step == 1 else distance / step
        is_hit = (place >= 0) & (place < length)
        if step == 1:
            before[axis], after[axis] = start, size - length - start
        else:
            is_hit &= place * step == distance
            new = values.gather(new, values.where(is_hit, place, 0), axis)
        is_hit = values.along(is_hit, axis, rank)
        inside = is_hit if inside is None else inside & is_hit
    return new if inside is None else values.where(inside, values.pad(new, before, after), old)


def checked(indices: Any, axis: int, size: Any) -> Value:
    """The job checks traced indices, but cannot say whose they were."""
    recording = current()
    if indices.host is not None and indices.size:
        for index in int(indices.host.min()), int(indices.host.max()):
            if not -size <= index < size:
                raise _out_of_bounds(index, axis, size)
    places: Value = cast(indices.value, INDEX)
    if indices.host is None:
        recording.may_fail = True
        if recording.call.seeks_fault:
            wrong = (places < -size) | (places >= size)
            index = values.measure(
                values.reduce("ReduceMax", values.where(wrong, places, -(2**63)))
            )
            values.forbid(wrong, _out_of_bounds(at_hand(index), axis, size))
    return places


class _Selection:
    """`view` has the axes that are gathered first. The result has theirs from `place` on."""

    def __init__(self, a: Any, entries: list[Any]) -> None:
        basic: list[Any] = []
        picks: dict[int, Any] = {}  # by the axis of the view
        is_array = [e is not None and e is not ... and type(e) is not slice for e in entries]
        for entry, is_pick in zip(entries, is_array):
            axis = sum(each is not None for each in basic)
            if not is_pick:
                basic += [] if entry is ... else [entry]
            elif not _is_mask(entry):
                picks[len(basic)] = checked(array_of(entry), axis, a.shape[axis])
                basic.append(_ALL)
            else:
                _check_mask(a, entry, axis)
                for places in nonzero(entry if entry.ndim else entry[None]):
                    picks[len(basic)] = places.value
                    basic.append(_ALL if entry.ndim else None)
        view = _sliced(a, basic)
        self.view = view.transpose([*picks, *(n for n in range(view.ndim) if n not in picks)])
        try:
            self.picked = values.broadcast_shapes(*(pick.shape for pick in picks.values()))
        except ValueError as error:
            raise IndexError(f"shape mismatch: indexing arrays: {error}") from None
        self.indices = [values.expand(pick, self.picked) for pick in picks.values()]
        first = is_array.index(True)
        self.place = min(picks) if all(is_array[first : first + sum(is_array)]) else 0
        rank, rest = len(self.picked), self.view.shape[len(picks) :]
        self.gathered = self.picked + rest
        others = list(range(rank, rank + len(rest)))
        self.order = [*others[: self.place], *range(rank), *others[self.place :]]
        self.shape = tuple(self.gathered[axis] for axis in self.order)

    def _tuples(self) -> Any:
        columns = (values.reshape(each, (*self.picked, 1)) for each in self.indices)
        return values.concatenate(*columns, axis=len(self.picked))

    def read(self) -> Any:
        if len(self.indices) == 1:
            x = values.gather(self.view.value, self.indices[0], 0)
        else:
            x = _gather_tuples(self.view.value, self._tuples(), self.gathered)
        return values.transpose(x, self.order)

    def write(self, new: Any, reduction: str = "none") -> None:
        back = [self.order.index(axis) for axis in range(len(self.order))]
        updates = values.transpose(values.expand(_fitted(new, self.shape), self.shape), back)
        self.view.write(_scatter(self.view.value, self._tuples(), updates, reduction))


@values.partwise
def _gather_tuples(x: Value, tuples: Value, shape: values.Shape) -> Value:
    return values.emit("GatherND", x.dtype, shape, x, tuples)


@values.partwise
def _scatter(x: Value, tuples: Value, updates: Value, reduction: str) -> Value:
    return values.emit("ScatterND", x.dtype, x.shape, x, tuples, updates, reduction=reduction)


def _check_mask(a: Any, mask: Any, axis: int) -> None:
    if mask.shape != a.shape[axis : axis + mask.ndim]:
        shapes = at_hand(mask.shape), at_hand(a.shape), axis
        raise IndexError("boolean index {} did not match array {} along axis {}".format(*shapes))


def _fitted(x: Any, shape: values.Shape) -> Any:
    """What is assigned may have extra axes of 1 in front."""
    extra = max(len(x.shape) - len(shape), 0)
    if (
        any(n != 1 for n in x.shape[:extra])
        or values.broadcast_shapes(shape, x.shape[extra:]) != shape
    ):
        raise ValueError(f"could not broadcast from shape {at_hand(x.shape)} into {at_hand(shape)}")
    return values.reshape(x, x.shape[extra:])


def _has_arrays(entries: list[Any]) -> bool:
    return Traced in map(type, entries)


@implements(operator.getitem, aliases=True)
def get_item(a: Any, index: Any) -> Any:
    entries = _entries(index, a.ndim)
    is_element = all(is_number(entry) for entry in entries)
    is_known = not any(type(item) is Symbol or is_traced(item) for item in leaves(index))
    if a.host is not None and is_known and (is_element or _has_arrays(entries)):
        made = a.host[on_host(index)]
        return Traced(made) if type(made) is np.ndarray else made
    if _has_arrays(entries):
        selection = _Selection(a, entries)
        made = result(selection.read(), a, *entries)
        made.layout = Layout.UNKNOWN if selection.place else made.layout
        return made
    view = _sliced(a, entries)
    return result(view.value) if is_element else view


@implements(operator.setitem)
def set_item(a: Any, index: Any, given: Any) -> None:
    a = target(a)
    entries, new = _entries(index, a.ndim), value_of(given, a.dtype)
    arrays = [place for place, entry in enumerate(entries) if type(entry) is Traced]
    if not arrays:
        view = _sliced(a, entries)
        view.write(_fitted(new, view.shape))
    elif len(arrays) == 1 and _is_mask(entries[arrays[0]]) and not new.shape:
        _fill_masked(a, entries, arrays[0], new)
    else:
        _Selection(a, entries).write(new)


def _fill_masked(a: Any, entries: list[Any], place: int, new: Any) -> None:
    """This needs no count of the mask."""
    mask, before, after = entries[place], entries[:place], entries[place + 1 :]
    _check_mask(a, mask, sum(entry is not None and entry is not ... for entry in before))
    view = _sliced(a, [*before, *[_ALL] * mask.ndim, *after])
    ones = (1,) * sum(entry is None or type(entry) is slice for entry in after)
    view.write(values.where(values.reshape(mask.value, mask.shape + ones), new, view.value))


@implements(np.ufunc.at)
def at(ufunc: Any, a: Any, index: Any, b: Any = None) -> None:
    a = target(a)
    entries = _entries(index, a.ndim)
    if not _has_arrays(entries):
        view = _sliced(a, entries)
        ufunc(view, *([] if b is None else [b]), out=view, casting="unsafe")
        return
    if ufunc is np.subtract:
        ufunc, b = np.add, -array_of(b, np.result_type(a, b))
    if ufunc not in _SCATTERS or (a.dtype.kind == "c" and ufunc is not np.add):
        raise refusal(f"gpufuse cannot scatter {a.dtype} with {ufunc.__name__}")
    dtype = loop_types(ufunc, [a, operand_of(b)], [None], None, "unsafe")[0]
    if not np.can_cast(dtype, a.dtype, "same_kind"):
        raise refusal(f"each step would be cast from {dtype} to {a.dtype}; cast the operand first")
    _Selection(a, entries).write(value_of(b, a.dtype), _SCATTERS[ufunc])


@implements(np.nonzero)
def nonzero(a: Any) -> Any:
    mask = array_of(a, BOOL)
    if mask.ndim == 0:
        raise ValueError("Calling nonzero on 0d arrays is not allowed.")
    if mask.host is not None:
        return tuple(Traced(places.copy()) for places in mask.host.nonzero())
    flat = values.reshape(mask.value, (mask.size,))
    found = values.measure(values.reduce("ReduceSum", cast(flat, INDEX)))
    places = values.reshape(values.emit("NonZero", INDEX, (1, found), flat), (found,))
    return unravel(Traced(places), mask.shape)


@implements(np.unravel_index)
def unravel_index(indices: Any, shape: Any) -> Any:
    indices = array_of(indices, INDEX)
    wrong = (indices < 0) | (indices >= values.count(shape))
    values.forbid(wrong.value, ValueError("index is out of bounds for the shape"))
    return unravel(indices, shape)


@implements(np.ravel_multi_index)
def ravel_index(multi_index: Any, dims: Any) -> Any:
    flat: Any = 0
    for places, size in zip(multi_index, dims, strict=True):
        places = array_of(places).astype(INDEX, casting="same_kind")
        wrong = value_of((places < 0) | (places >= size))
        values.forbid(wrong, ValueError("invalid entry in coordinates array"))
        flat = flat * size + places
    return flat


@implements(np.put)
def put(a: Any, ind: Any, v: Any) -> None:
    flat, places = target(a).flatten(), array_of(ind).reshape(-1)
    flat[places] = np.resize(array_of(v), places.shape)
    a[...] = flat.reshape(a.shape)


@implements(np.putmask)
def put_masked(a: Any, mask: Any, given: Any) -> None:
    new = np.resize(array_of(given), a.shape) if np.ndim(given) else given
    np.copyto(target(a), new, "safe", array_of(mask, BOOL).reshape(a.shape))


def unravel(flat: Any, shape: values.Shape) -> Any:
    places, coordinates = flat.value, []
    for size in shape[:0:-1]:
        coordinates.append(values.apply("Mod", places, size))
        places = places / size
    return tuple(result(each) for each in [places, *coordinates[::-1]])


@implements(np.take)
def take(a: Any, indices: Any, axis: Any = None, out: Any = None, mode: str = "raise") -> Any:
    a, axis = flat_or_along(a, axis)
    size, indices = a.shape[axis], array_of(indices)
    indices = indices.astype(INDEX, casting="same_kind", copy=False)
    if mode != "raise":
        indices = {"wrap": indices % size, "clip": np.clip(indices, 0, size - 1)}[mode]
    return result(values.gather(a.value, checked(indices, axis, size), axis), out=out)


@implements(np.choose)
def choose(a: Any, choices: Any, out: Any = None, mode: str = "raise") -> Any:
    a, choices = array_of(a, INDEX), list(choices)
    if mode == "raise":
        values.forbid(
            ((a < 0) | (a >= len(choices))).value, ValueError("invalid entry in choice array")
        )
    a = a % len(choices) if mode == "wrap" else a
    chosen = choices[0]
    for place, choice in enumerate(choices):
        chosen = np.where(a >= place, choice, chosen)
    return result(chosen.value, chosen, out=out)


@implements(np.fill_diagonal)
def fill_diagonal(a: Any, val: Any) -> None:
    if a.ndim != 2:
        raise refusal("gpufuse fills the diagonals of matrices only")
    rows, columns = (Traced(values.positions(size)) for size in a.shape)
    if np.ndim(val):
        places = rows[: min(a.shape)]
        set_item(a, (places, places), val)
    else:
        set_item(a, rows[:, None] == columns, val)
