"""A finished trace: the job that it runs, and how the job's outputs become the call's results."""

from __future__ import annotations

import struct
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._dtypes import DType
from ..errors import Error
from ..job import start
from ..tensor import Tensor
from .recording import Call, Part
from .scope import Captures
from .symbols import Formulas, Slot, filled

_SPARES = 3  # for each resident result: a loop holds the last one, and perhaps the one before
_UNHELD = 3  # references to a spare: its list's, the loop's and getrefcount's
Builder = Callable[[Call, list[Any]], Any]  # from the job's outputs


class SurpriseError(Exception):
    """The job contradicted an assumption, or failed on its data."""


class Output(NamedTuple):
    dtype: DType
    shape: tuple[Any, ...]  # of numbers and slots
    is_for_host: bool
    argument: int | None  # the array that it is written to


class Program(NamedTuple):
    formulas: Formulas
    captures: Captures
    part: Part
    outputs: list[Output]  # the part's first; its others are the assumptions
    build: Builder
    may_fail: bool  # so the arguments are written only after the job
    spares: dict[int, list[Tensor]]


def complex_of(array: Any) -> Any:
    return array.view(f"c{2 * array.itemsize}")[..., 0]


def _resident(connection: Any, spares: list[Tensor], shape: Any, dtype: DType) -> Tensor:
    """A new tensor costs a request, so one that nobody holds any more is used again."""
    for spare in spares:
        if sys.getrefcount(spare) == _UNHELD and spare.shape == shape and not spare._is_offered:
            return spare
    tensor: Tensor = connection.resident(shape, dtype)
    spares[:] = [tensor, *(each for each in spares if each.shape == shape)][:_SPARES]
    return tensor


class Shortcut:
    """A launch whose inputs and outputs are all tensors, with the least work for each call."""

    def __init__(self, program: Program, call: Call, shapes: list[Any]) -> None:
        self.holds, self._build = program.captures.hold, program.build
        self._connection, self._values = call.connection, call.values
        self._model = program.part.model(call.connection)
        self._sources: list[tuple[Any, Any]] = [
            (None, call.values[source.place]) if type(source) is Slot else (source, None)
            for source in program.part.sources.values()
        ]
        self._outputs = [
            (output.argument, program.spares.setdefault(place, []), shape, output.dtype)
            for place, (output, shape) in enumerate(zip(program.outputs, shapes))
        ]
        self._pack_inputs = struct.Struct(f"{len(self._sources)}P").pack
        self._pack_outputs = struct.Struct(f"{len(self._outputs)}P").pack

    def run(self, tensors: list[Tensor]) -> Any:
        connection, inputs, outputs, results = self._connection, [], [], []
        for place, fixed in self._sources:
            inputs.append((fixed if place is None else tensors[place])._handle.pointer.value)
        for place, spares, shape, dtype in self._outputs:
            made = _resident(connection, spares, shape, dtype) if place is None else tensors[place]
            results.append(made)
            outputs.append(made._handle.pointer.value)
        bound = self._pack_inputs(*inputs), self._pack_outputs(*outputs)
        start(connection, "submit", self._model._handle.pointer, *bound, None).wait()
        call = Call.__new__(Call)
        call.arrays, call.values = tensors, self._values
        return self._build(call, results)


class Launch:
    """A program with its formulas evaluated, for calls of the same shapes and numbers."""

    def __init__(self, program: Program, call: Call) -> None:
        self.program = program
        self.numbers = repr(call.numbers)
        self._values = [None, *call.values[1:]]
        self._assumed = call.assumed
        self._connection = call.connection
        self._shapes = [filled(output.shape, call.values) for output in program.outputs]
        self._written = [o.argument for o in program.outputs if o.argument is not None]
        self._is_resident = any(type(a) is Tensor and not a.is_shared for a in call.arrays)
        self._runs = 0

    def run(self, call: Call) -> Any:
        program = self.program
        call.values = self._values
        if not program.part.outputs:
            return program.build(call, [])
        if self._written:
            self._check_overlaps(call)
        if self._runs == 1 and self._is_resident:
            self._upload_numbers()
        self._runs += 1
        results = [self._destination(call, place) for place in range(len(self._shapes))]
        try:
            self._run_job(call, results)
        except Error as error:
            if program.may_fail and error.code not in ("connection", "stale", "unsupported"):
                raise SurpriseError from error
            raise program.part.explained(error) from None
        if self._written:
            self._write_arguments(call, results)
        return program.build(call, results)

    def _upload_numbers(self) -> None:
        """They have come twice, so they may well come often."""
        for source in self.program.part.sources.values():
            if type(source) is Slot and type(self._values[source.place]) is not Tensor:
                self._values[source.place] = self._connection.upload(self._values[source.place])

    def _run_job(self, call: Call, results: list[Any]) -> None:
        part = self.program.part
        model, inputs = part.model(self._connection), part.inputs(call)
        outputs = model.run(inputs, dict(zip(part.outputs, results)))
        if any(outputs[name] != likely for name, likely in self._assumed.items()):
            raise SurpriseError

    def _destination(self, call: Call, place: int) -> Any:
        output, shape = self.program.outputs[place], self._shapes[place]
        if output.argument is not None and not self.program.may_fail:
            array = call.arrays[output.argument]
            if array.dtype.kind != "c":
                return array
        if output.is_for_host or not self._is_resident:
            return np.empty(shape, output.dtype)
        spares = self.program.spares.setdefault(place, [])
        return _resident(self._connection, spares, shape, output.dtype)

    def shortcut(self, call: Call) -> Shortcut | None:
        """For a job that has settled, and involves the host in nothing."""
        program = self.program
        if self._runs < 2 or not self._is_resident or not program.outputs or call.containers:
            return None
        if self._assumed or any(output.is_for_host for output in program.outputs):
            return None
        if self._written and (program.may_fail or program.captures.arrays):
            return None
        return Shortcut(program, call, self._shapes)

    def _write_arguments(self, call: Call, results: list[Any]) -> None:
        for output, written in zip(self.program.outputs, results):
            array = written if output.argument is None else call.arrays[output.argument]
            if array is written:
                continue
            if type(array) is Tensor:
                array.copy_from(written)
            else:
                array[...] = complex_of(written) if array.dtype.kind == "c" else written

    def _check_overlaps(self, call: Call) -> None:
        for place in self._written:
            others = call.arrays[:place] + call.arrays[place + 1 :] + self.program.captures.arrays
            if any(_overlap(call.arrays[place], other) for other in others):
                raise Error(
                    "an argument that the function writes overlaps another array of the call; "
                    "pass the whole array once, and take its views inside",
                    "unsupported",
                )


def _overlap(a: Any, b: Any) -> bool:
    a, b = (each.array if type(each) is Tensor and each.is_shared else each for each in (a, b))
    if type(a) is not Tensor and type(b) is not Tensor:
        return bool(np.shares_memory(a, b))
    return type(a) is type(b) and (a._whole or a) is (b._whole or b)
