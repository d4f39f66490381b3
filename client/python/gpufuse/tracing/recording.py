"""The trace of one call of a jitted function, with what the host must do before its job.

Where a size depends on data, as a mask's count does, it is *measured*: a job of its own computes
it, and from there on it is a symbol like any other. Where one answer is likely, it is assumed
instead, and the main job also returns the true one. If that differs, the call starts again
with care.
"""

from __future__ import annotations

import linecache
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..errors import Error
from .symbols import Formulas, Slot, Symbol, filled
from .trace import Trace, active

_LIBRARIES = ("gpufuse", "numpy", "scipy")
_SIZE_OPERATORS: dict[Any, str] = {
    operator.add: "Add",
    operator.sub: "Sub",
    operator.mul: "Mul",
    operator.floordiv: "Div",
    operator.mod: "Mod",
}


class Call:
    """One call of a jitted function, through all attempts to serve it."""

    __slots__ = (
        "arrays", "assumed", "connection", "containers", "drawn", "generators", "is_careful",
        "is_repeatable", "numbers", "seeks_fault", "values",
    )  # fmt: skip

    def __init__(self) -> None:
        self.arrays: list[Any] = []
        self.numbers: list[Any] = []
        self.containers: list[Any] = []
        self.generators: list[Any] = []
        self.drawn: list[Any] = []  # random numbers, which no second attempt may draw again
        self.is_careful = False  # it assumes nothing
        self.seeks_fault = False  # its job failed, so every index is checked at its own line
        self.connection: Any
        self.values: list[Any]  # of the formulas
        self.assumed: dict[str, int]
        self.is_repeatable: bool  # the formulas depend on nothing but shapes and numbers

    def begin(self, values: list[Any]) -> None:
        self.values, self.assumed, self.is_repeatable = values, {}, True


class Part:
    """Some of a trace's tensors, as a model that is loaded when it is first needed."""

    def __init__(self, recording: Recording, outputs: Sequence[str]) -> None:
        self._trace: Any = recording.part(outputs)
        self._model: Any = None
        self.outputs = list(outputs)
        self.sources = {p["name"]: recording.sources[p["name"]] for p in self._trace.inputs}
        wide = (line for name, line in recording.uses_of_f64.items() if self._has(name))
        self._first_f64 = next(wide, None)

    def _has(self, name: str) -> bool:
        return name in self.sources or any(name in op["out"] for op in self._trace.ops)

    def model(self, connection: Any) -> Any:
        if self._model is None:
            workload = self._trace.workload(self.outputs)
            self._model = connection.load(workload, self._trace.constants)
            self._trace = None
        return self._model

    def inputs(self, call: Call) -> dict[str, Any]:
        return {
            name: call.values[source.place] if type(source) is Slot else call.arrays[source]
            for name, source in self.sources.items()
        }

    def run(self, call: Call) -> list[Any]:
        call.is_repeatable = False
        try:
            return list(self.model(call.connection).run(self.inputs(call)).values())
        except Error as error:
            raise self.explained(error) from None

    def explained(self, error: Error) -> Error:
        if "has no f64" not in str(error):
            return error
        advice = "give the arrays, and what is made beside them, the type float32"
        return Error(f"{error}, which NumPy uses here; {advice}\n{self._first_f64}", error.code)


class Recording(Trace):
    apply_operator: Callable[..., Any]
    apply_fused: Callable[..., Any]
    scope: Any

    def __init__(self, call: Call) -> None:
        super().__init__()
        self.call = call
        self.formulas = Formulas(call)
        call.begin(self.formulas.values)
        self.sources: dict[str, Any] = {}  # of each input: an argument's place, or a Slot
        self.axes: dict[int, tuple[str, int]] = {}  # a tensor's axis that a slot is the length of
        self.uses_of_f64: dict[str, str] = {}
        self.assumptions: list[str] = []
        self.calls: list[str] = []  # the NumPy functions that are under way, outermost first
        self.draws = 0
        self.may_fail = False  # it has indices that only the job can check
        self._emitted: dict[str, list[str]] = {}
        self._measured: dict[str, Any] = {}

    def emit(self, op: str, *operands: Any, results: int = 1, **attributes: Any) -> list[str]:
        """The same work gets the same names."""
        key = repr((op, operands, attributes))
        if key not in self._emitted:
            self._emitted[key] = self.add(op, operands, attributes, results)
            self.ops[-1]["name"] = "{}:{}".format(*_user_frame())[-200:]
        return self._emitted[key]

    def feed(self, symbol: Symbol, dtype: Any, rank: int) -> str:
        """An input whose array a formula gives."""
        name = f"formula.{symbol.slot}"
        if name not in self.sources:
            self.sources[self.input(name, dtype, rank)] = Slot(symbol.slot)
        return name

    def sizes(self, sizes: Sequence[Any]) -> Any:
        """A list of integers as an operand."""
        if all(type(size) is not Symbol for size in sizes):
            return [int(size) for size in sizes]
        parts = [self._size(size) for size in sizes]
        return parts[0] if len(parts) == 1 else self.emit("Concat", *parts, axis=0)[0]

    def is_of_shapes(self, operand: Any) -> bool:
        """Whether the daemon can work a number out for itself."""
        if type(operand) is not Slot:
            return type(operand) is int and abs(operand) < 2**31
        function, operands = self.formulas.steps[operand.place]
        is_sum = function in (operator.add, operator.sub, operator.neg)
        return operand.place in self.axes or (is_sum and all(map(self.is_of_shapes, operands)))

    def _size(self, size: Any) -> Any:
        """As arithmetic on shapes, where it can be, so that the daemon sees which sizes agree."""
        if type(size) is not Symbol:
            return {"dtype": "i64", "shape": [1], "data": [int(size)]}
        if size.slot not in self.axes:
            function, stored = self.formulas.steps[size.slot]
            values = self.formulas.values
            operands = [
                Symbol(self.formulas, o.place, values[o.place]) if type(o) is Slot else o
                for o in stored
            ]
            if function is operator.neg:
                function, operands = operator.sub, [0, *operands]
            op = _SIZE_OPERATORS.get(function)
            is_whole = op and all(type(value) is int for value in filled(stored, values))
            if op and is_whole and (op != "Div" or (operands[0] >= 0 and operands[1] > 0)):
                return self.emit(op, *map(self._size, operands))[0]
            if size < 0:
                return self.emit("Neg", self._size(abs(size)))[0]
            carrier = self.feed(self.formulas.apply(_carrier, size), np.uint8, 2)
            self.axes[size.slot] = carrier, 0
        name, axis = self.axes[size.slot]
        return self.emit("Shape", name, start=axis, end=axis + 1)[0]

    def measure(self, name: str, likely: Any = None) -> Any:
        """The value of an i64 scalar, as a symbol."""
        if name not in self._measured:
            output = self.emit("Identity", name)[0]
            if likely is not None:
                self.assumptions.append(output)
            step = _measure, self.formulas.call, Part(self, [output]), likely
            self._measured[name] = self.formulas.apply(*step)
        return self._measured[name]


def _carrier(size: int) -> Any:
    """Brings a size to the daemon, and no bytes."""
    return np.empty((size, 0), np.uint8)


def _measure(call: Call, part: Part, likely: int | None) -> int:
    if likely is None or call.is_careful:
        return int(part.run(call)[0])
    call.assumed[part.outputs[0]] = likely
    return int(likely)


def current() -> Recording:
    recording: Recording | None = active.get()
    if recording is None:
        raise Error("a traced array was kept after its jitted function returned")
    return recording


def _user_frame() -> tuple[str, int]:
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def user_line() -> str:
    file, line = _user_frame()
    return f"  at {file}:{line}: {linecache.getline(file, line).strip()}"


def refusal(reason: str) -> Error:
    """For what NumPy would do, and we cannot."""
    recording = active.get()
    call = f"{recording.calls[0]}: " if recording and recording.calls else ""
    return Error(f"{call}{reason}\n{user_line()}", "unsupported")
