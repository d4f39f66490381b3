"""What a jitted function calls beside NumPy's arithmetic: operators, models and random numbers."""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..errors import Error
from ..model import Model
from .array import Traced, array_of, value_of
from .dispatch import dispatch, is_traced, on_host
from .expression import Expression
from .memory import layout_of
from .recording import Call, Part, current, refusal, user_line
from .symbols import Symbol, leaves, mapped, pinned
from .values import Value, check_type


def shaped(name: str, dtype: Any, shape: Symbol) -> Value:
    """A tensor whose shape a formula gives."""
    recording = current()
    rank = recording.formulas.apply(len, shape).pin()
    sizes = [recording.formulas.apply(operator.getitem, shape, axis) for axis in range(rank)]
    recording.axes.update({size.slot: (name, axis) for axis, size in enumerate(sizes)})
    return Value(name, dtype, sizes)


def fed(array: Symbol) -> Traced:
    """An array that the host makes anew for each call."""
    dtype, recording = array.at_hand.dtype, current()
    check_type(dtype)
    name = recording.feed(array, dtype, array.at_hand.ndim)
    value = shaped(name, dtype, recording.formulas.apply(np.shape, array))
    return Traced(value, layout_of(array.at_hand))


def _shapes(call: Call, part: Part) -> list[Any]:
    return list(part.model(call.connection).output_shapes(part.inputs(call)).values())


def _inferred(names: Sequence[str]) -> list[Traced]:
    """Only the daemon knows what its operators give."""
    recording = current()
    part = Part(recording, names)
    recording.may_fail = True
    try:
        shapes = recording.formulas.apply(_shapes, recording.formulas.call, part)
    except Error as error:
        raise Error(f"{error}\n{user_line()}", error.code) from None
    ports = part.model(recording.call.connection).outputs
    each = (recording.formulas.apply(operator.getitem, shapes, at) for at in range(len(names)))
    return [Traced(shaped(port.name, port.dtype, shape)) for port, shape in zip(ports, each)]


def _name(array: Any) -> str:
    value = value_of(array)
    if type(value) is not Value:
        raise refusal("operators and models take no complex numbers")
    return value.name


def apply_operator(
    op: str, operands: Sequence[Any], attributes: Mapping[str, Any], results: int
) -> list[Traced]:
    entries = [
        _name(o) if type(o) in (Traced, np.ndarray) or is_traced(o) else pinned(o) for o in operands
    ]
    return _inferred(current().add(op, entries, on_host(dict(attributes)), results))


def apply_fused(function: Any, positional: Any, named: Any) -> Any:
    def expression(item: Any) -> Any:
        is_array = type(item) in (Traced, np.ndarray) or is_traced(item)
        return Expression(current(), _name(item)) if is_array else pinned(item)

    returned = function(*mapped(expression, positional), **mapped(expression, named))
    names = [current().add("Identity", [each.name], {})[0] for each in leaves(returned)]
    arrays = _inferred(names)
    return tuple(arrays) if isinstance(returned, tuple | list) else arrays[0]


def _run_model(call: Call, model: Model, part: Part, names: list[str]) -> list[Any]:
    return list(model.run(dict(zip(names, part.run(call)))).values())


class TracedModel:
    """A small model joins the trace. Any other is a job of its own, between two of ours."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self.inputs, self.outputs = model.inputs, model.outputs
        self._input_names = dict.fromkeys(port.name for port in model.inputs).keys()

    __call__ = Model.__call__

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        recording = current()
        types = {port.name: port.dtype for port in self.inputs}
        arrays = {
            name: array_of(item, None if isinstance(item, np.ndarray) else types.get(name))
            for name, item in inputs.items()
        }
        names = [recording.add("Identity", [_name(array)], {})[0] for array in arrays.values()]
        if self._can_join(arrays):
            results = self._join(dict(zip(arrays, names)))
        else:
            formulas = recording.formulas
            job = _run_model, formulas.call, self._model, Part(recording, names), list(arrays)
            outputs = formulas.apply(*job)
            places = range(len(self.outputs))
            results = [fed(formulas.apply(operator.getitem, outputs, at)) for at in places]
        return {port.name: array for port, array in zip(self.outputs, results)}

    def _can_join(self, arrays: dict[str, Any]) -> bool:
        """Arguments that do not fit are left to the model, which says why."""
        if not self._model._source or self._model._has_stages or arrays.keys() != self._input_names:
            return False
        dimensions: dict[str, Any] = {}
        for port in self.inputs:
            array, shape = arrays[port.name], port.shape or ()
            if port.sets_shape or (array.dtype, array.ndim) != (port.dtype, len(shape)):
                return False
            for wanted, size in zip(shape, array.shape):
                if size != (dimensions.setdefault(wanted, size) if type(wanted) is str else wanted):
                    return False
        workload = self._model._source.workload()
        attributes = (a for op in workload["ops"] for a in op.get("attrs", {}).values())
        has_subgraphs = any(isinstance(each, dict) and "ops" in each for each in attributes)
        is_plain = workload.get("precision", "f32") == "f32" and not workload.get("reproducible")
        return is_plain and not has_subgraphs

    def _join(self, names: dict[str, Any]) -> list[Traced]:
        recording, source = current(), self._model._source
        assert source is not None
        workload = source.workload()
        for constant in workload.get("constants", []):
            name = constant.pop("name")
            names[name] = (
                constant if "data" in constant else recording.constant(source.arrays[name])
            )
        for op in workload["ops"]:
            entries = [names[entry] if isinstance(entry, str) else entry for entry in op["in"]]
            made = recording.add(op["op"], entries, op.get("attrs", {}), len(op["out"]))
            made[:] = [new if old else None for old, new in zip(op["out"], made)]  # type: ignore[misc]
            names.update(zip(op["out"], made))
        return _inferred([recording.add("Identity", [names[p.name]], {})[0] for p in self.outputs])

    def __getattr__(self, name: str) -> Any:
        raise refusal(f"a jitted function can call or run a model, but not use its {name}")


def _draw(call: Call, place: int, generator: Any, name: str, positional: Any, named: Any) -> Any:
    call.is_repeatable = False
    if place == len(call.drawn):
        call.drawn.append(getattr(generator, name)(*positional, **named))
    return call.drawn[place]


class Draws:
    """A generator that outlives the call. It draws on the host, so the numbers are NumPy's own."""

    def __init__(self, generator: Any) -> None:
        self._generator = generator

    def __getattr__(self, name: str) -> Any:
        return functools.partial(self._draw, name)

    def _draw(self, name: str, /, *positional: Any, **named: Any) -> Any:
        if (
            name in ("shuffle", "spawn")
            or "out" in named
            or any(map(is_traced, leaves((positional, named))))
        ):
            raise refusal(
                f"{name} cannot be traced here; draw plain numbers or indices, and use those"
            )
        recording = current()
        given = mapped(lambda o: o.host.copy() if type(o) is Traced else o, (positional, named))
        formulas, place = recording.formulas, recording.draws
        recording.draws += 1
        drawn = formulas.apply(_draw, formulas.call, place, self._generator, name, *given)
        if type(drawn.at_hand) is np.ndarray:
            return fed(drawn)
        return drawn if isinstance(drawn.at_hand, int | float | np.number) else drawn.pin()


class _Seeded:
    """A generator that the function seeds draws the same numbers in every call: constants."""

    def __init__(self, generator: Any) -> None:
        self._generator = generator

    def __getattr__(self, name: str) -> Any:
        return functools.partial(dispatch, getattr(self._generator, name))


def default_rng(seed: Any = None) -> Any:
    if isinstance(seed, Draws | _Seeded):
        return seed
    generator = np.random.default_rng(on_host(seed))
    return Draws(generator) if seed is None else _Seeded(generator)
