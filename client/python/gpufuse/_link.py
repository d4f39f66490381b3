"""The part of a connection that its jobs, tensors and models use."""

import ctypes
import os
import weakref
from collections.abc import Mapping
from typing import Any

import msgpack
import numpy as np

from . import _dtypes, _loading, _native
from ._dtypes import Array, DType
from ._flights import Ledger, writers
from ._staging import Pool
from ._waking import Waker


class Link:
    def __init__(self, pointer: int, interrupter: object = None) -> None:
        self._handle = _native.Handle(pointer, "connection", free="disconnect")
        self._interrupter = interrupter  # the library calls it until it is disconnected
        self._generation = 0  # counts reconnections
        self._shared: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._waker = Waker()
        self._forget_jobs()
        _links.add(self)

    def _forget_jobs(self) -> None:
        self._ledger = Ledger()
        # Apart, since the daemon holds the outputs of a failed job invalid.
        self._inputs, self._outputs = Pool(self._handle), Pool(self._handle)

    def _request(
        self,
        kind: str,
        fields: Mapping[str, Any],
        workload: Any = None,
        inputs: Any = None,
        timeout: float | None = None,
    ) -> dict[str, Any]:
        self._ledger.land_ended()
        encoded = _loading.encode({key: value for key, value in fields.items() if value})
        options = _native.RequestOptions(
            size=ctypes.sizeof(_native.RequestOptions),
            fields=encoded,
            fields_size=len(encoded),
            workload=workload,
            inputs=ctypes.cast(inputs, ctypes.c_void_p),
            timeout_ms=_native.milliseconds(timeout),
        )
        size = ctypes.c_size_t()
        reply = _native.call("request", self._handle.pointer, kind.encode(), options, size)
        report = dict(
            msgpack.unpackb(_native.take_bytes(reply, size.value), unicode_errors="replace")
        )
        report.pop("id", None)
        return report


def settled(value: Any, dtype: DType | None = None) -> Array:
    """`value` as an array, which holds what earlier jobs were to write in it."""
    if isinstance(value, list | tuple) and (writers.flights or writers.failures):
        for inner in _dtypes.arrays_within(value):
            writers.settle(inner)
    array = value if type(value) is np.ndarray else _dtypes.to_array(value, dtype)
    if writers.flights or writers.failures:
        writers.settle(array)
    return array


def _leave_to_parent() -> None:
    """After a fork, the slabs and the jobs are still the parent's."""
    for link in _links:
        link._forget_jobs()


_links: weakref.WeakSet[Link] = weakref.WeakSet()
os.register_at_fork(after_in_child=_leave_to_parent)
