"""A connection to the daemon, from which models and tensors come."""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from numpy.typing import DTypeLike

from . import _dtypes, _loading, _native
from ._flights import writers
from ._link import Link, settled
from ._starting import Starter
from .errors import Error
from .model import Model
from .tensor import Tensor, readable

_PRIORITIES = ("normal", "low", "high")  # in the order of enum gpufuse_priority
_USUAL_TIMEOUT = 20.0


def connect(
    socket: str | os.PathLike[str] | None = None,
    *,
    instance: str | None = None,
    label: str | None = None,
    priority: Literal["low", "normal", "high"] = "normal",
    timeout: float | None = _USUAL_TIMEOUT,
    start: bool = False,
) -> Connection:
    """Connects to `socket`, else to $GPUFUSE_SOCKET, else to the instance's daemon.

    The daemon has `timeout` seconds to answer, now and when reconnecting. With `start`, the user's
    daemon is started if none answers, unless it is $GPUFUSE_SOCKET that says where to look.
    """
    if priority not in _PRIORITIES:
        raise Error(f"the priority is low, normal or high, not {priority!r}")
    path = None if socket is None else os.fspath(socket)
    interrupter = _native.interrupter()
    options = _native.ConnectOptions(
        ctypes.sizeof(_native.ConnectOptions),
        _native.text(path),
        _native.text(instance),
        _native.text(label),
        _PRIORITIES.index(priority),
        _native.milliseconds(timeout),
        interrupter,
    )
    if not start or (path is None and os.environ.get("GPUFUSE_SOCKET")):
        return Connection(_native.call("connect", options), interrupter)
    starter = Starter(path, instance, timeout)
    connection = Connection(starter.reach(lambda: _native.call("connect", options)), interrupter)
    connection._starter = starter
    return connection


class Connection(Link):
    """Threads may share one. It does not survive a fork: the child connects for itself."""

    _starter: Starter | None = None

    def __enter__(self) -> Connection:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Abandons unfinished jobs. The arrays of shared tensors stay readable."""
        self._ledger.land_ended()
        self._handle.close()
        self._abandon_jobs()

    def _abandon_jobs(self) -> None:
        """A daemon that lives on may yet write their slabs."""
        self._inputs.clear()
        self._outputs.clear()
        self._ledger.land_ended()

    def reconnect(self) -> None:
        """After a restart of the daemon. Shared tensors stay; models must be loaded again."""
        self._ledger.land_ended()
        self._inputs.clear()
        self._outputs.clear()
        again = functools.partial(_native.call, "reconnect", self._handle.pointer)
        try:
            if self._starter:
                self._starter.reach(again)
            else:
                again()
        finally:
            self._generation += 1
            self._abandon_jobs()

    def load(
        self,
        source: _loading.Source,
        constants: Mapping[str, Any] | None = None,
        *,
        precision: Literal["tf32", "f16"] | None = None,
    ) -> Model:
        """Loads a .onnx, .json or .msgpack file, a dict, a ModelProto or its bytes, or "@name".

        `constants` has an array for each constant that the workload declares without data.
        """
        if not (isinstance(source, str) and source.startswith("@")):
            arrays = {name: readable(self, value) for name, value in (constants or {}).items()}
            return Model(self, *_loading.load(self._handle, source, arrays, precision))
        if constants or precision:
            raise Error("a published workload has its constants and its precision already")
        name = _native.text(source[1:])
        return Model(self, _native.call("workload_open", self._handle.pointer, name))

    def unpublish(self, name: str) -> None:
        _native.call("workload_unpublish", self._handle.pointer, _native.text(name))

    def shared(self, shape: Sequence[int], dtype: DTypeLike = "f32") -> Tensor:
        """Zeros, in memory that this process and the daemon both map."""
        return self._zeros("tensor_shared", shape, dtype)

    def resident(self, shape: Sequence[int], dtype: DTypeLike = "f32") -> Tensor:
        """Zeros, on the device."""
        return self._zeros("tensor_resident", shape, dtype)

    def _zeros(self, function: str, shape: Sequence[int], dtype: DTypeLike) -> Tensor:
        arguments = _dtypes.NUMBERS[_dtypes.resolve(dtype)], _native.Shape.of(shape)
        return Tensor(self, _native.call(function, self._handle.pointer, *arguments))

    def share(self, value: Any) -> Tensor:
        """A shared tensor that holds a copy of an array."""
        array = readable(self, value)
        tensor = self.shared(array.shape, array.dtype)
        tensor.array[...] = array
        return tensor

    def upload(self, value: Any) -> Tensor:
        """A resident tensor that holds a copy of an array."""
        source = value if isinstance(value, Tensor) else settled(value)
        tensor = self.resident(source.shape, source.dtype)
        tensor.copy_from(source)
        return tensor

    def accept(self, ticket: bytes) -> Tensor:
        """The resident tensor whose offer() returned this ticket."""
        if len(ticket) != _native.TICKET_SIZE:
            raise Error(f"a ticket has {_native.TICKET_SIZE} bytes, not {len(ticket)}")
        return Tensor(self, _native.call("tensor_accept", self._handle.pointer, bytes(ticket)))

    def sync(self) -> None:
        """Waits for all jobs, and raises the failure of one whose Job was dropped."""
        self._ledger.land_all()
        writers.forgive(self._ledger)
        _native.call("sync", self._handle.pointer)

    def status(self, timeout: float | None = _USUAL_TIMEOUT) -> dict[str, Any]:
        """What `gpufusectl status --json` prints."""
        return self._request("status", {}, timeout=timeout)
