"""Shared memory through which ordinary arrays pass.

Making a shared tensor costs a round trip, a descriptor and, on a GPU, page-locking. So a connection
keeps a few large slabs, and each job takes the next free bytes of one, whatever its shapes. A slab
starts again from its beginning once no job holds a lease on it.
"""

import ctypes
import threading
import weakref
from collections.abc import Sequence

import numpy as np

from . import _dtypes, _native
from ._dtypes import Array, DType
from .errors import Error

SMALLEST_SLAB = 1 << 20
MOST_KEPT_BYTES = 1 << 28
ALIGNMENT = 256
_BYTE = _dtypes.NUMBERS[np.dtype(np.uint8)]


def padded(size: int) -> int:
    return (size + ALIGNMENT - 1) & -ALIGNMENT


class Slab:
    def __init__(self, connection: _native.Handle, size: int) -> None:
        pointer = _native.call("tensor_shared", connection.pointer, _BYTE, _native.Shape.of([size]))
        self.handle = _native.Handle(pointer, "tensor")
        self.pointer: int = pointer
        address = _native.function("tensor_data")(pointer)
        self.memory = memoryview((ctypes.c_char * size).from_address(address))
        self.size = size
        self.used = 0
        self.lease: weakref.ref[Lease] | None = None


class Lease:
    """All of a slab's users share one. Their bytes stay theirs for as long as they refer to it."""

    __slots__ = ("__weakref__", "slab")

    def __init__(self, slab: Slab) -> None:
        self.slab = slab

    def array(self, offset: int, dtype: DType, shape: Sequence[int]) -> Array:
        """It is good only while the lease is held."""
        return np.ndarray(shape, dtype, self.slab.memory, offset)

    def view(self, offset: int, like: Array) -> _native.Handle:
        layout = _dtypes.NUMBERS[like.dtype], offset, _native.Shape.of(like.shape), None
        return _native.Handle(_native.call("tensor_view", self.slab.pointer, *layout), "tensor")


class Pool:
    def __init__(self, connection: _native.Handle) -> None:
        self._connection = connection
        self._slabs: list[Slab] = []
        self._lock = threading.RLock()

    def take(self, size: int) -> tuple[Lease, int]:
        """A lease on `size` bytes, and their offset."""
        with self._lock:
            for slab in self._slabs:
                lease = slab.lease() if slab.lease else None
                offset = slab.used if lease else 0
                if offset + size <= slab.size:
                    return self._lend(slab, lease, offset, size)
        slab = self._make(size)
        with self._lock:
            self._keep(slab)
            return self._lend(slab, None, 0, size)

    @staticmethod
    def _lend(slab: Slab, lease: Lease | None, offset: int, size: int) -> tuple[Lease, int]:
        if lease is None:
            lease = Lease(slab)
            slab.lease = weakref.ref(lease)
        slab.used = offset + padded(size)
        return lease, offset

    def _make(self, size: int) -> Slab:
        """Slabs double, so that a long queue of jobs needs few."""
        kept = sum(slab.size for slab in self._slabs)
        wanted = max(size, SMALLEST_SLAB, min(kept, MOST_KEPT_BYTES // 4))
        if wanted <= MOST_KEPT_BYTES:
            try:
                return Slab(self._connection, 1 << (wanted - 1).bit_length())
            except Error as error:
                if error.code != "limit":
                    raise
            self.clear()  # a tight quota leaves no room for spare bytes
        return Slab(self._connection, max(size, 1))

    def _keep(self, new: Slab) -> None:
        """Idle slabs were too small, and go. A slab that is not kept lasts as long as its lease."""
        if new.size > MOST_KEPT_BYTES:
            return
        busy = [slab for slab in self._slabs if slab.lease and slab.lease()]
        while sum(slab.size for slab in busy) + new.size > MOST_KEPT_BYTES:
            del busy[0]
        self._slabs = [*busy, new]

    def clear(self) -> None:
        self._slabs = []
