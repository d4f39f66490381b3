"""A connection to the daemon, from which models and tensors come."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import msgpack
import numpy as np
from numpy.typing import DTypeLike

from . import _dtypes, _loading, _native
from ._staging import Pool
from .errors import Error
from .model import Model
from .tensor import Tensor, tensor_under

_PRIORITIES = ("normal", "low", "high")  # in the order of enum gpufuse_priority


def connect(
    socket: str | os.PathLike[str] | None = None,
    *,
    instance: str | None = None,
    label: str | None = None,
    priority: Literal["low", "normal", "high"] = "normal",
) -> Connection:
    """Connects to `socket`, else to $GPUFUSE_SOCKET, else to the instance's daemon."""
    if priority not in _PRIORITIES:
        raise Error(f"the priority is low, normal or high, not {priority!r}")
    options = _native.ConnectOptions(
        ctypes.sizeof(_native.ConnectOptions),
        _native.text(None if socket is None else os.fspath(socket)),
        _native.text(instance),
        _native.text(label),
        _PRIORITIES.index(priority),
    )
    return Connection(_native.call("connect", options))


class Connection:
    """Threads may share one. It does not survive a fork: the child connects for itself."""

    def __init__(self, pointer: int) -> None:
        self._handle = _native.Handle(pointer, "connection", free="disconnect")
        self._staging = Pool(self)

    def __enter__(self) -> Connection:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Abandons unfinished jobs. The arrays of shared tensors stay readable."""
        self._handle.close()
        self._staging.clear()

    def reconnect(self) -> None:
        """After a restart of the daemon. Shared tensors stay; models must be loaded again."""
        _native.call("reconnect", self._handle.pointer)

    def load(
        self,
        source: _loading.Source,
        constants: Mapping[str, Any] | None = None,
        *,
        precision: Literal["tf32", "f16"] | None = None,
    ) -> Model:
        """Loads a .onnx, .json or .msgpack file, a workload's dict, ONNX bytes, or "@name".

        `constants` has an array for each constant that the workload declares without data.
        """
        if not (isinstance(source, str) and source.startswith("@")):
            return Model(self, _loading.load(self._handle, source, constants or {}, precision))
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
        array = _dtypes.to_array(value)
        tensor = self.shared(array.shape, array.dtype)
        tensor.array[...] = array
        return tensor

    def upload(self, value: Any) -> Tensor:
        """A resident tensor that holds a copy of an array."""
        source = value if isinstance(value, Tensor) else _dtypes.to_array(value)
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
        _native.call("sync", self._handle.pointer)

    def status(self) -> dict[str, Any]:
        """What `gpufusectl status --json` prints."""
        return self._request("status", {})

    def _request(
        self, kind: str, fields: Mapping[str, Any], workload: Any = None, inputs: Any = None
    ) -> dict[str, Any]:
        encoded = _loading.encode({key: value for key, value in fields.items() if value})
        options = _native.RequestOptions(
            ctypes.sizeof(_native.RequestOptions),
            encoded,
            len(encoded),
            workload,
            ctypes.cast(inputs, ctypes.c_void_p),
        )
        size = ctypes.c_size_t()
        reply = _native.call("request", self._handle.pointer, kind.encode(), options, size)
        report = dict(msgpack.unpackb(_native.take_bytes(reply, size.value)))
        report.pop("id", None)
        return report

    def _find(self, value: Any) -> Tensor | None:
        """`value` as a tensor that can be bound with no copy, if it is one."""
        if isinstance(value, Tensor):
            return value
        tensor = tensor_under(value) if isinstance(value, np.ndarray) else None
        return tensor if tensor and tensor.connection is self else None
