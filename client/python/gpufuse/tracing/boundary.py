"""Runs the function once: its arguments go in as traced arrays, and its results make a Program."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ..tensor import Tensor
from . import arguments, foreign, functions, values  # noqa: F401 (functions register themselves)
from .array import Traced
from .memory import Layout, View, layout_of
from .program import Builder, Output, Program, complex_of
from .recording import Call, Part, Recording, refusal
from .scope import Scope, random_state
from .symbols import Symbol, filled, pinned, slotted
from .trace import active


def _size(call: Call, place: int, axis: int) -> int:
    return int(call.arrays[place].shape[axis])


def _number(call: Call, place: int) -> Any:
    return call.numbers[place]


def _generator(call: Call, place: int) -> Any:
    return call.generators[place]


def _pairs(call: Call, place: int) -> Any:
    call.is_repeatable = False
    return np.stack([call.arrays[place].real, call.arrays[place].imag], -1)


class _Entry:
    """Follows `arguments.describe` step by step."""

    def __init__(self, recording: Recording, is_symbolic: bool) -> None:
        self._recording, self._is_symbolic = recording, is_symbolic
        self._seen: dict[int, Any] = {}
        self._counts: dict[Any, int] = {}
        self.arrays: list[Traced] = []
        self.containers: list[tuple[Any, dict[Any, Any]]] = []  # with what each held at first

    def _formula(self, function: Any, *operands: Any) -> Any:
        formulas = self._recording.formulas
        return formulas.apply(function, formulas.call, *operands)

    def _next(self, function: Any) -> Any:
        place = self._counts[function] = self._counts.get(function, -1) + 1
        return self._formula(function, place)

    def _symbol(self, symbol: Symbol) -> Any:
        return symbol if self._is_symbolic else symbol.pin()

    def enter(self, item: Any) -> Any:
        if id(item) in self._seen:
            return self._seen[id(item)]
        if arguments.is_input_number(item):
            return self._symbol(self._next(_number))
        if arguments.is_array(item):
            self.arrays.append(self._array(len(self.arrays)))
            return self._seen.setdefault(id(item), self.arrays[-1])
        if arguments.is_generator(item):
            return foreign.Draws(self._next(_generator))
        held = None if arguments.is_long_list(item) else arguments.children(item)
        if held is None:
            return self._recording.scope.adopt(item)
        if not arguments.is_mutable(type(item)):
            return arguments.rebuilt(type(item), {k: self.enter(o) for k, o in held.items()})
        twin = self._seen[id(item)] = arguments.rebuilt(self._recording.scope.twin(type(item)), {})
        entered: dict[Any, Any] = {}
        self.containers.append((twin, entered))
        entered.update({key: self.enter(child) for key, child in held.items()})
        arguments.refill(twin, entered)
        return twin

    def _array(self, place: int) -> Traced:
        recording, array = self._recording, self._recording.call.arrays[place]
        dtype, rank = (
            array.dtype.newbyteorder("=") if not array.dtype.isnative else array.dtype,
            len(array.shape),
        )
        values.check_type(dtype)
        sizes = [self._formula(_size, place, axis) for axis in range(rank)]
        shape = tuple(map(self._symbol, sizes))
        value: Any
        if dtype.kind == "c":
            part = values.part_type(dtype)
            name = recording.feed(self._formula(_pairs, place), part, rank + 1)
            value = values.unstacked(values.Value(name, part, (*shape, 2)))
        else:
            name = recording.input(f"argument.{place}", dtype, rank)
            recording.sources[name] = place
            value = values.Value(name, dtype, shape)
        recording.axes.update({size.slot: (name, axis) for axis, size in enumerate(sizes)})
        if type(array) is Tensor:
            return Traced(value, Layout.DENSE if array._is_dense else Layout.UNKNOWN)
        traced = Traced(value, layout_of(array))
        traced.is_writable = array.flags.writeable
        return traced


class _Exit:
    """Its builders hold nothing of the trace."""

    def __init__(self, recording: Recording, entry: _Entry) -> None:
        self._recording, self._entry = recording, entry
        self.names: list[str] = []
        self.outputs: list[Output] = []
        self._owners: dict[int, Builder] = {}
        self.sharers: dict[int, int] = {}  # how many results each owner has
        for place, array in enumerate(entry.arrays):
            self._owners[id(array)] = _argument(place)
            if array.is_written:
                self._output(array, place)

    def _output(self, array: Any, argument: int | None = None) -> Builder:
        value, place, is_scalar = array.value, len(self.outputs), array.is_scalar
        is_complex = type(value) is values.Pair
        value = values.stacked(value) if is_complex else value
        self.names += self._recording.add("Identity", [value.name], {})
        shape = slotted(value.shape)
        self.outputs.append(Output(value.dtype, shape, is_complex or is_scalar, argument))

        def build(_: Call, results: list[Any]) -> Any:
            made = complex_of(results[place]) if is_complex else results[place]
            return made[()] if is_scalar else made

        return build

    def builder(self, item: Any) -> Builder:
        if type(item) is Symbol:
            slot = item.slot
            return lambda call, _: call.values[slot]
        if type(item) is Traced:
            return self._array(item)
        for place, (twin, _) in enumerate(self._entry.containers):
            if item is twin:
                return lambda call, _, place=place: call.containers[place]  # type: ignore[misc]
        held = arguments.children(item)
        if held is None:
            is_array = isinstance(item, np.ndarray)
            return lambda *_: copy.copy(item) if is_array else item
        kind, build = self._recording.scope.original(type(item)), self.builders(held)
        return lambda call, results: arguments.rebuilt(kind, build(call, results))

    def builders(self, held: dict[Any, Any]) -> Builder:
        each = [(pinned(key), self.builder(child)) for key, child in held.items()]
        return lambda call, results: {key: build(call, results) for key, build in each}

    def _array(self, array: Traced) -> Builder:
        """A view of an argument, or of another result, is made from that after the job."""
        owner = array.owner
        if id(owner) not in self._owners:
            if self.sharers.get(id(owner), 0) < 2 or not owner.is_writable:
                return self._output(array)
            self._owners[id(owner)] = self._output(owner)
        build = self._owners[id(owner)]
        for view in array.views:
            build = _viewer(build, view)
        return build


def _argument(place: int) -> Builder:
    return lambda call, _: call.arrays[place]


def _viewer(build: Builder, view: View) -> Builder:
    function, stored = view.function, slotted(view.arguments)

    def build_view(call: Call, results: list[Any]) -> Any:
        array, given = build(call, results), filled(stored, call.values)
        if type(array) is not Tensor:
            return function(array, *given)
        size = array.dtype.itemsize
        layout = as_strided(np.empty(1, f"u{size}"), array.shape, [s * size for s in array.strides])
        if function is np.reshape and not array._is_dense:  # which may copy
            return array.connection.upload(array).view(*given)
        return array._view_like(function(layout, *given), layout.ctypes.data, array.dtype)

    return build_view


def _count_sharers(item: Any, counts: dict[int, int], seen: set[int]) -> None:
    if type(item) is Traced:
        counts[id(item.owner)] = counts.get(id(item.owner), 0) + 1
    elif id(item) not in seen:
        seen.add(id(item))
        for child in (arguments.children(item) or {}).values():
            _count_sharers(child, counts, seen)


def record(function: Any, call: Call, positional: Any, named: Any, is_symbolic: bool) -> Program:
    """Without `is_symbolic`, the function sees plain sizes and floats."""
    recording = Recording(call)
    recording.scope = Scope()
    recording.apply_operator, recording.apply_fused = foreign.apply_operator, foreign.apply_fused
    token = active.set(recording)
    try:
        entry, state = _Entry(recording, is_symbolic), random_state()
        positional = [entry.enter(item) for item in positional]
        named = {name: entry.enter(item) for name, item in named.items()}
        returned = recording.scope.rebound(function)(*positional, **named)
        if not recording.draws and state and state != random_state():
            raise refusal("it draws from np.random in code that is out of reach; pass a Generator")
        return _finish(recording, entry, returned)
    finally:
        active.reset(token)


def _finish(recording: Recording, entry: _Entry, returned: Any) -> Program:
    changed = {
        place: now
        for place, (twin, before) in enumerate(entry.containers)
        if (now := arguments.children(twin) or {}).keys() != before.keys()
        or any(now[key] is not child for key, child in before.items())
    }
    way_out = _Exit(recording, entry)
    _count_sharers((returned, changed), way_out.sharers, set())
    build = way_out.builder(returned)
    if changed:
        build = _updating(build, {place: way_out.builders(now) for place, now in changed.items()})
    part = Part(recording, way_out.names + recording.assumptions)
    may_fail = recording.may_fail or bool(recording.assumptions)
    recording.formulas.finish()
    captures = recording.scope.captures()
    return Program(recording.formulas, captures, part, way_out.outputs, build, may_fail, {})


def _updating(build: Builder, updates: dict[int, Builder]) -> Builder:
    """For lists, dicts and objects among the arguments that the function changed."""

    def build_and_update(call: Call, results: list[Any]) -> Any:
        for place, held in updates.items():
            arguments.refill(call.containers[place], held(call, results))
        return build(call, results)

    return build_and_update
