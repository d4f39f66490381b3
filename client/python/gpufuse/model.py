"""Loaded workloads, and the binding of arrays and tensors to their inputs and outputs."""

from __future__ import annotations

import ctypes
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import methodcaller
from typing import Any

import numpy as np

from . import _dtypes, _native
from ._dtypes import DType
from ._flights import Flight
from ._link import Link
from ._loading import Kept
from ._operands import UNBOUND, Named, Operands
from ._shapes import OutputShapes, Shape
from .errors import Error
from .job import Job, start
from .state import State, create
from .tensor import Tensor, tensor_of

_CODES_OF_WRONG_GUESSES = "invalid", "limit", "memory"


@dataclass(frozen=True)
class Port:
    """An input or an output. A string in a shape is a dimension that each job sets."""

    name: str
    dtype: DType
    shape: tuple[int | str, ...] | None  # None for an output: see Model.output_shapes
    sets_shape: bool = False
    sized_by_job: bool = False  # an output whose shape only running the job tells


def _ports(workload: _native.Handle, side: str) -> Iterator[Port]:
    for index in range(_native.function(f"workload_{side}_count")(workload.pointer)):
        port = _native.function(f"workload_{side}")(workload.pointer, index)[0]
        axes = zip(port.shape.to_tuple(), port.symbols)
        shape = tuple(size if symbol is None else symbol.decode() for size, symbol in axes)
        dtype = _dtypes.BY_NUMBER[port.dtype]
        flags = port.sets_shape, port.sized_by_job
        yield Port(port.name.decode(), dtype, shape if side == "input" else None, *flags)


def _check_names(
    values: Mapping[str, Any], ports: Sequence[Named], side: str, complete: bool
) -> None:
    names = [port.name for port in ports]
    if unknown := values.keys() - set(names):
        raise Error(f'there is no {side} "{min(unknown)}"; the {side}s are {", ".join(names)}')
    if complete and (missing := [name for name in names if name not in values]):
        raise Error(f"nothing was given for the {side} {', '.join(missing)}")


def _pointers(tensors: Sequence[Tensor]) -> Any:
    return _native.pointers([tensor._handle for tensor in tensors])


def _job_options(
    deadline: float | None, seed: int | None, state: State | None = None
) -> _native.JobOptions | None:
    if deadline is None and seed is None and state is None:
        return None
    options = _native.JobOptions(ctypes.sizeof(_native.JobOptions))
    if deadline is not None:
        options.deadline_ms = _native.milliseconds(deadline)
    if seed is not None:
        if not isinstance(seed, int | np.integer) or not 0 <= seed < 2**64:
            raise Error(f"a seed is a whole number from 0 to 2**64 - 1, not {seed!r}")
        options.seed = ctypes.pointer(ctypes.c_uint64(int(seed)))
    if state is not None:
        options.state = state._handle.pointer
    return options


class _JobWithUnboundOutputs(Job):
    """The daemon keeps them until someone waits. Then they are copied."""

    def __init__(self, connection: Link, flight: Flight, ports: Sequence[Port]) -> None:
        super().__init__(connection, flight)
        self._ports = ports
        self._made: dict[str, Tensor] = {}
        self._fetching = threading.RLock()

    def wait(self, timeout: float | None = None) -> dict[str, Any]:
        outputs = super().wait(timeout)
        with self._fetching:
            for index, name in enumerate(port.name for port in self._ports):
                if name in outputs and outputs[name] is None and name not in self._made:
                    pointer = _native.call("job_output", self._handle.pointer, index)
                    self._made[name] = Tensor(self._connection, pointer)
            copies = [tensor._start_download() for tensor in self._made.values()]
            for name, copy in zip(self._made, copies):
                outputs[name] = copy.wait()["copy"]
            self._made.clear()
        return outputs


class Binding:
    """A model with a tensor on every port: the cheapest way to submit one job many times."""

    def __init__(self, model: Model, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        self._model = model
        self._tensors = inputs, outputs
        self._pointers = _pointers(inputs), _pointers(outputs)

    def submit(self, deadline: float | None = None, *, seed: int | None = None) -> Job:
        """The job fails if it has not started `deadline` seconds from now."""
        arguments = self._model._handle.pointer, *self._pointers, _job_options(deadline, seed)
        return start(self._model.connection, "submit", *arguments)

    def run(self, *, seed: int | None = None) -> None:
        self.submit(seed=seed).wait()


class Model:
    """A workload that the daemon has loaded.

    An input or output may be a Tensor or a shared tensor's array, which are bound as they are, or
    any other array, which is copied.
    """

    def __init__(self, connection: Link, pointer: int, source: Kept | None = None) -> None:
        self._handle = _native.Handle(pointer, "workload")
        self._source = source
        self._shapes = OutputShapes()
        self._shapes_with_state: dict[Shape, OutputShapes] = defaultdict(OutputShapes)  # by ports
        self.connection: Any = connection  # a Connection
        self.inputs = tuple(_ports(self._handle, "input"))
        self.outputs = tuple(_ports(self._handle, "output"))
        self._input_names = dict.fromkeys(port.name for port in self.inputs).keys()
        self._has_stages = any(port.sized_by_job for port in self.outputs)
        self._reads_shapes = self._has_stages or any(port.sets_shape for port in self.inputs)

    def __call__(self, /, *positional: Any, **named: Any) -> Any:
        """Runs one job. Returns the only output as an array, or several in a dict."""
        if positional:
            inputs = dict(zip(self._input_names, positional))
            if len(inputs) < len(positional):
                raise Error(f"{len(positional)} inputs were given, for {len(self.inputs)}")
            if named and (repeated := inputs.keys() & named.keys()):
                raise Error(f'the input "{min(repeated)}" was given twice')
            named |= inputs
        outputs = self.run(named)
        return outputs[self.outputs[0].name] if len(outputs) == 1 else outputs

    def run(
        self,
        inputs: Mapping[str, Any],
        outputs: Mapping[str, Any] | None = None,
        *,
        seed: int | None = None,
        state: State | None = None,
        _wait: Callable[[Job], dict[str, Any]] = methodcaller("wait"),
    ) -> dict[str, Any]:
        """Submits, and waits."""
        if outputs or self._reads_shapes:
            return _wait(self.submit(inputs, outputs, seed=seed, state=state))
        if state is not None:
            return self._run_with_state(state, inputs, seed)
        operands = self._stage(inputs)
        known = self._shapes.known.get(operands.sizes)
        if known is None and (guessed := self._shapes.guess(operands.sizes)):
            try:
                return _wait(self._start(operands, {}, guessed, seed=seed))
            except Error as error:
                if error.code not in _CODES_OF_WRONG_GUESSES:
                    raise
                if (known := self._ask_shapes(operands)) == guessed:
                    raise
        return _wait(self._start(operands, {}, known or self._ask_shapes(operands), seed=seed))

    def submit(
        self,
        inputs: Mapping[str, Any],
        outputs: Mapping[str, Any] | None = None,
        deadline: float | None = None,
        *,
        seed: int | None = None,
        state: State | None = None,
    ) -> Job:
        """Starts a job. Its wait() returns every output: those given here, and new arrays.

        The inputs and outputs that `state` carries are neither given nor returned.
        """
        given = outputs or {}
        if state is not None:
            operands, options = self._stage_for(state, inputs), _job_options(deadline, seed, state)
            _check_names(given, state._outputs, "output", complete=False)
            return self._start_with_state(state, operands, given, None, options)
        if given:
            _check_names(given, self.outputs, "output", complete=False)
        operands = self._stage(inputs)
        shapes: list[Shape] | None = None
        if not self._has_stages and any(given.get(port.name) is None for port in self.outputs):
            shapes = self._shapes.known.get(operands.sizes) or self._ask_shapes(operands)
        return self._start(operands, given, shapes, deadline, seed=seed)

    def state(
        self, pairs: Mapping[str, str] | None = None, capacity: Mapping[str, int] | None = None
    ) -> State:
        """Carries outputs of each job that is given it to inputs of the next.

        `pairs` maps inputs to outputs; by default, those with the exporters' usual names.
        `capacity` has the most that a dimension may grow to.
        """
        return create(self, pairs or {}, capacity or {})

    def _stage_for(self, state: State, inputs: Mapping[str, Any]) -> Operands:
        if state._model is not self:
            raise Error("the state was made for another model")
        if inputs.keys() != state._input_names:
            if carried := inputs.keys() & state:
                raise Error(f'the input "{min(carried)}" comes from the state')
            _check_names(inputs, state._inputs, "input", complete=True)
        if self.connection._ledger.flights:
            self.connection._ledger.land_ended()
        return Operands(self.connection, state._inputs, inputs)

    def _start_with_state(
        self,
        state: State,
        operands: Operands,
        given: Mapping[str, Any],
        shapes: list[Shape] | None,
        options: _native.JobOptions | None,
    ) -> Job:
        flight = operands.with_outputs(state._outputs, given, shapes)
        self._launch(operands, flight, state._spread(operands.parts), options)
        if shapes is None and UNBOUND in operands.parts:
            return _JobWithUnboundOutputs(self.connection, flight, self.outputs)
        return Job(self.connection, flight)

    def _run_with_state(
        self, state: State, inputs: Mapping[str, Any], seed: int | None
    ) -> dict[str, Any]:
        """Only the daemon knows the state's shapes, so those of the outputs are guessed, or else
        they are left unbound and fetched. A job that is refused has not changed the state."""
        operands, options = self._stage_for(state, inputs), _job_options(None, seed, state)
        shapes = self._shapes_with_state[state._left]
        if guessed := shapes.guess(operands.sizes):
            try:
                return self._start_with_state(state, operands, {}, guessed, options).wait()
            except Error as error:
                if error.code not in _CODES_OF_WRONG_GUESSES:
                    raise
        outputs = self._start_with_state(state, operands, {}, None, options).wait()
        shapes.learn(operands.sizes, [output.shape for output in outputs.values()])
        return outputs

    def _launch(
        self,
        operands: Operands,
        flight: Flight,
        parts: Sequence[bytes],
        options: _native.JobOptions | None,
    ) -> None:
        flight.ledger.start(flight, "submit_parts", self._handle.pointer, b"".join(parts), options)
        if not operands.is_ordered:
            flight.ledger.land_through(flight)

    def _stage(self, inputs: Mapping[str, Any]) -> Operands:
        if inputs.keys() != self._input_names:
            _check_names(inputs, self.inputs, "input", complete=True)
        if self.connection._ledger.flights:  # whose Jobs may have been dropped
            self.connection._ledger.land_ended()
        return Operands(self.connection, self.inputs, inputs)

    def _start(
        self,
        operands: Operands,
        given: Mapping[str, Any],
        shapes: list[Shape] | None,
        deadline: float | None = None,
        *,
        seed: int | None = None,
    ) -> Job:
        flight = operands.with_outputs(self.outputs, given, shapes)
        self._launch(operands, flight, operands.parts, _job_options(deadline, seed))
        if shapes is None and self._has_stages:
            return _JobWithUnboundOutputs(self.connection, flight, self.outputs)
        return Job(self.connection, flight)

    def _ask_shapes(self, operands: Operands) -> list[Shape]:
        found = (_native.Shape * len(self.outputs))()
        inputs = operands.input_handles()
        _native.call(
            "workload_output_shapes", self._handle.pointer, _native.pointers(inputs), found
        )
        shapes = [shape.to_tuple() for shape in found]
        if not self._reads_shapes:
            self._shapes.learn(operands.sizes, shapes)
        return shapes

    def output_shapes(self, inputs: Mapping[str, Any]) -> dict[str, Shape]:
        shapes = self._ask_shapes(self._stage(inputs))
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
        if isinstance(value, np.ndarray):
            value = _dtypes.to_array(value)
        if tensor := tensor_of(self.connection, value):
            return tensor
        raise Error(f'"{name}" must be one of this connection\'s tensors, or an array of one')

    def explain(
        self,
        dimensions: Mapping[str, int] | None = None,
        *,
        inputs: Mapping[str, Any] | None = None,
        source: bool = False,
        times: bool = False,
        state: State | None = None,
    ) -> dict[str, Any]:
        """The plan for these dimensions, or these inputs: its "kernels", and more.

        With a state, it is that of a job with one like it, whose sizes must be given too.
        """
        recipe = None if state is None else state._recipe
        fields = {"dimensions": dimensions, "source": source, "times": times, "with_state": recipe}
        return dict(self._request("explain", inputs, **fields)["plan"])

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
        operands = None if inputs is None else self._stage(inputs)
        tensors = operands.input_handles() if operands else []
        pointers = _native.pointers(tensors) if operands else None
        return self.connection._request(kind, fields, self._handle.pointer, pointers)

    def publish(self, name: str, ranges: Mapping[str, tuple[int, int]] | None = None) -> None:
        """Lets this user's processes load it as "@name", with neither the file nor an upload.

        `ranges` has the least and greatest size of every dimension. Their plans are made first.
        """
        if ranges:
            self._request("publish", None, name=name, ranges=dict(ranges))
        else:
            _native.call("workload_publish", self._handle.pointer, _native.text(name))

    def close(self) -> None:
        """Releases the workload and its weights now, and not when the object is collected."""
        self._handle.close()
