"""Loaded workloads, and the binding of arrays and tensors to their inputs and outputs."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from . import _dtypes, _native
from ._dtypes import DType
from ._staging import Lease
from .errors import Error
from .job import Job
from .tensor import Tensor

if TYPE_CHECKING:
    from .connection import Connection

Shape = tuple[int, ...]
_REMEMBERED_SHAPES = 256


@dataclass(frozen=True)
class Port:
    """An input or an output. A string in a shape is a dimension that each job sets."""

    name: str
    dtype: DType
    shape: tuple[int | str, ...] | None  # None for an output: see Model.output_shapes
    sets_shape: bool = False


def _ports(workload: _native.Handle, side: str) -> Iterator[Port]:
    for index in range(_native.function(f"workload_{side}_count")(workload.pointer)):
        port = _native.function(f"workload_{side}")(workload.pointer, index)[0]
        axes = zip(port.shape.to_tuple(), port.symbols)
        shape = tuple(size if symbol is None else symbol.decode() for size, symbol in axes)
        dtype = _dtypes.BY_NUMBER[port.dtype]
        yield Port(port.name.decode(), dtype, shape if side == "input" else None, port.sets_shape)


def _check_names(
    values: Mapping[str, Any], ports: Sequence[Port], side: str, complete: bool
) -> None:
    names = [port.name for port in ports]
    if unknown := values.keys() - set(names):
        raise Error(f'there is no {side} "{min(unknown)}"; the {side}s are {", ".join(names)}')
    if complete and (missing := [name for name in names if name not in values]):
        raise Error(f"nothing was given for the {side} {', '.join(missing)}")


def _pointers(tensors: Sequence[Tensor]) -> Any:
    return _native.pointers([tensor._handle for tensor in tensors])


class Binding:
    """A model with a tensor on every port: the cheapest way to submit one job many times."""

    def __init__(self, model: Model, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        self._model = model
        self._tensors = inputs, outputs
        self._pointers = _pointers(inputs), _pointers(outputs)

    def submit(self, deadline: float | None = None) -> Job:
        """The job fails if it has not started `deadline` seconds from now."""
        return Job(self._submit(deadline))

    def run(self) -> None:
        self.submit().wait()

    def _submit(self, deadline: float | None) -> int:
        options = None
        if deadline is not None:
            milliseconds = max(1, math.ceil(deadline * 1000))
            options = _native.JobOptions(ctypes.sizeof(_native.JobOptions), milliseconds)
        return int(_native.call("submit", self._model._handle.pointer, *self._pointers, options))


class Model:
    """A workload that the daemon has loaded.

    An input or output may be a Tensor or a shared tensor's array, which are bound as they are, or
    any other array, which is copied.
    """

    def __init__(self, connection: Connection, pointer: int) -> None:
        self._handle = _native.Handle(pointer, "workload")
        self._shapes: dict[tuple[Any, ...], list[Shape]] = {}
        self.connection = connection
        self.inputs = tuple(_ports(self._handle, "input"))
        self.outputs = tuple(_ports(self._handle, "output"))

    def __call__(self, /, *positional: Any, **named: Any) -> Any:
        """Runs one job. Returns the only output as an array, or several in a dict."""
        inputs = dict(zip((port.name for port in self.inputs), positional))
        if len(inputs) < len(positional):
            raise Error(f"{len(positional)} inputs were given, for {len(self.inputs)}")
        if repeated := inputs.keys() & named.keys():
            raise Error(f'the input "{min(repeated)}" was given twice')
        outputs = self.run(inputs | named)
        return outputs[self.outputs[0].name] if len(outputs) == 1 else outputs

    def run(
        self, inputs: Mapping[str, Any], outputs: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        """Submits, and waits."""
        return self.submit(inputs, outputs).wait()

    def submit(
        self,
        inputs: Mapping[str, Any],
        outputs: Mapping[str, Any] | None = None,
        deadline: float | None = None,
    ) -> Job:
        """Starts a job. Its wait() returns every output: those given here, and new arrays."""
        results = dict(outputs or {})
        _check_names(results, self.outputs, "output", complete=False)
        sources, leases = self._stage_inputs(inputs)
        targets, staged = self._stage_outputs(sources, results)

        def collect() -> dict[str, Any]:
            for name, lease in staged.items():
                results[name][...] = lease.tensor.array
            for lease in (*leases, *staged.values()):
                lease.give_back()
            return {port.name: results[port.name] for port in self.outputs}

        return Job(Binding(self, sources, targets)._submit(deadline), collect)

    def _stage_inputs(self, inputs: Mapping[str, Any]) -> tuple[list[Tensor], list[Lease]]:
        _check_names(inputs, self.inputs, "input", complete=True)
        tensors, leases = [], []
        for port in self.inputs:
            value = inputs[port.name]
            if not isinstance(value, Tensor):
                value = _dtypes.to_array(value, port.dtype)
            tensor = self.connection._find(value)
            if tensor is None:
                leases.append(self.connection._staging.take_copy(value))
                tensor = leases[-1].tensor
            tensors.append(tensor)
        return tensors, leases

    def _stage_outputs(
        self, sources: list[Tensor], results: dict[str, Any]
    ) -> tuple[list[Tensor], dict[str, Lease]]:
        """Adds a new array to `results` for each output that it lacks."""
        tensors, staged = [], {}
        if len(results) < len(self.outputs):
            for port, shape in zip(self.outputs, self._output_shapes(sources)):
                if port.name not in results:
                    results[port.name] = np.empty(shape, port.dtype)
        for port in self.outputs:
            value = results[port.name]
            if not isinstance(value, Tensor | np.ndarray):
                value = results[port.name] = np.from_dlpack(value)
            tensor = self.connection._find(value)
            if tensor is None:
                dtype = _dtypes.resolve(value.dtype)
                staged[port.name] = self.connection._staging.take(dtype, value.shape)
                tensor = staged[port.name].tensor
            tensors.append(tensor)
        return tensors, staged

    def _output_shapes(self, sources: list[Tensor]) -> list[Shape]:
        key = tuple((tensor.dtype, tensor.shape) for tensor in sources)
        if (known := self._shapes.get(key)) is not None:
            return known
        found = (_native.Shape * len(self.outputs))()
        _native.call("workload_output_shapes", self._handle.pointer, _pointers(sources), found)
        shapes = [shape.to_tuple() for shape in found]
        if len(self._shapes) >= _REMEMBERED_SHAPES:
            self._shapes.clear()
        if not any(port.sets_shape for port in self.inputs):
            self._shapes[key] = shapes
        return shapes

    def output_shapes(self, inputs: Mapping[str, Any]) -> dict[str, Shape]:
        shapes = self._output_shapes(self._stage_inputs(inputs)[0])
        return {port.name: shape for port, shape in zip(self.outputs, shapes)}

    def bind(self, inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> Binding:
        """Every value must be a Tensor, or a shared tensor's array."""
        _check_names(inputs, self.inputs, "input", complete=True)
        _check_names(outputs, self.outputs, "output", complete=True)
        return Binding(
            self,
            [self._require_tensor(port.name, inputs[port.name]) for port in self.inputs],
            [self._require_tensor(port.name, outputs[port.name]) for port in self.outputs],
        )

    def _require_tensor(self, name: str, value: Any) -> Tensor:
        if tensor := self.connection._find(value):
            return tensor
        raise Error(f'"{name}" must be one of this connection\'s tensors, or an array of one')

    def explain(
        self,
        dimensions: Mapping[str, int] | None = None,
        *,
        inputs: Mapping[str, Any] | None = None,
        source: bool = False,
    ) -> dict[str, Any]:
        """The plan for these dimensions, or these inputs: its "kernels", and more."""
        return dict(self._request("explain", inputs, dimensions=dimensions, source=source)["plan"])

    def tune(
        self,
        dimensions: Mapping[str, int] | None = None,
        *,
        inputs: Mapping[str, Any] | None = None,
        level: str | None = None,
    ) -> list[dict[str, Any]]:
        """Tunes now, and returns each kernel's schedule and its time before and after."""
        return list(self._request("tune", inputs, dimensions=dimensions, level=level)["kernels"])

    def _request(self, kind: str, inputs: Mapping[str, Any] | None, **fields: Any) -> Any:
        tensors = None if inputs is None else self._stage_inputs(inputs)[0]
        pointers = None if tensors is None else _pointers(tensors)
        return self.connection._request(kind, fields, self._handle.pointer, pointers)

    def publish(self, name: str) -> None:
        """Lets this user's processes load it as "@name", with neither the file nor an upload."""
        _native.call("workload_publish", self._handle.pointer, _native.text(name))

    def close(self) -> None:
        """Releases the workload and its weights now, and not when the object is collected."""
        self._handle.close()
