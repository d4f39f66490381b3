"""What the daemon carries from the outputs of a model's job to the inputs of its next."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

from . import _native
from ._dtypes import Array
from ._link import settled
from ._operands import UNBOUND, Named
from .job import start
from .tensor import Tensor, tensor_of


class _Model(Protocol):
    _handle: _native.Handle
    connection: Any

    @property
    def inputs(self) -> Sequence[Named]: ...
    @property
    def outputs(self) -> Sequence[Named]: ...


def _whole(number: int) -> int:
    return int(_native.Shape.of([operator.index(number)]).dims[0])


def create(model: _Model, pairs: Mapping[str, str], capacity: Mapping[str, int]) -> State:
    names = [_native.Pair(*map(_native.text, pair)) for pair in pairs.items()]
    sizes = [_native.Capacity(_native.text(name), _whole(size)) for name, size in capacity.items()]
    pointer = _native.call(
        "state_new",
        model._handle.pointer,
        (_native.Pair * len(names))(*names),
        len(names),
        (_native.Capacity * len(sizes))(*sizes),
        len(sizes),
    )
    return State(
        model,
        pointer,
        {"pairs": dict(pairs), "capacity": {name: _whole(size) for name, size in capacity.items()}},
    )


class State:
    """Made by Model.state. It is indexed by the names of the inputs that it stands in for."""

    def __init__(self, model: _Model, pointer: int, recipe: dict[str, Any]) -> None:
        self._recipe = recipe
        self._handle = _native.Handle(pointer, "state")
        self._model = model
        has_input, has_output = map(_native.function, ("state_has_input", "state_has_output"))
        inputs = [(port, has_input(pointer, at)) for at, port in enumerate(model.inputs)]
        outputs = [(port, has_output(pointer, at)) for at, port in enumerate(model.outputs)]
        carries = [is_carried for _, is_carried in inputs + outputs]
        self._unbound = [UNBOUND] * len(carries)
        self._left = tuple(at for at, is_carried in enumerate(carries) if not is_carried)
        self._types = {port.name: port.dtype for port, is_carried in inputs if is_carried}
        # What is left for a job's caller.
        self._inputs = [port for port, is_carried in inputs if not is_carried]
        self._input_names = dict.fromkeys(port.name for port in self._inputs).keys()
        self._outputs = [port for port, is_carried in outputs if not is_carried]

    def __iter__(self) -> Iterator[str]:
        return iter(self._types)

    def __getitem__(self, name: str) -> Array:
        """A copy, as the connection's earlier jobs leave it."""
        pointer = _native.call("state_read", self._handle.pointer, _native.text(name))
        return Tensor(self._model.connection, pointer).numpy()

    def __setitem__(self, name: str, value: Any) -> None:
        """Copies an array or a tensor, and waits."""
        link = self._model.connection
        if not isinstance(value, Tensor):
            value = settled(value, self._types.get(name))
        source = tensor_of(link, value) or link.upload(value)
        arguments = self._handle.pointer, _native.text(name), source._handle.pointer
        start(link, "state_set", *arguments).wait()

    def cut(self, length: int, dimension: str | None = None) -> None:
        """Keeps the first `length` of a dimension that grows. The only one needs no name."""
        arguments = self._handle.pointer, _native.text(dimension), _whole(length)
        start(self._model.connection, "state_cut", *arguments).wait()

    def copy(self) -> State:
        """One that goes on from here by itself. It takes no device memory until either does."""
        return State(self._model, _native.call("state_copy", self._handle.pointer), self._recipe)

    __copy__ = copy

    def close(self) -> None:
        """Releases its memory now, and not when the object is collected."""
        self._handle.close()

    def _spread(self, parts: Sequence[bytes]) -> list[bytes]:
        """The parts of all the model's ports, from those of the ports that are left."""
        spread = self._unbound.copy()
        for at, part in zip(self._left, parts):
            spread[at] = part
        return spread
