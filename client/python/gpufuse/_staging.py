"""Shared memory through which ordinary arrays pass.

Making a shared tensor costs a round trip and, on a GPU, page-locking, so a connection keeps the
blocks that it has used. A block comes back only after its job has succeeded: until then it may
still be the daemon's, and after a failure the daemon holds its contents invalid.
"""

from __future__ import annotations

import math
import os
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from . import _dtypes, _native
from ._dtypes import Array, DType
from .tensor import Tensor

if TYPE_CHECKING:
    from .connection import Connection

SMALLEST_BLOCK = 1 << 16
MOST_IDLE_BYTES = 1 << 28
MOST_IDLE_BLOCKS = 32


@dataclass
class Lease:
    tensor: Tensor
    block: Tensor
    pool: Pool

    def give_back(self) -> None:
        self.pool.keep(self.block)


class Pool:
    """It takes no lock: a block is handed out by one list operation, which is atomic."""

    def __init__(self, connection: Connection) -> None:
        # A block refers to its connection weakly too, so that a dropped connection ends at once.
        self._connection: Connection = weakref.proxy(connection)
        self._idle: list[Tensor] = []
        self._process = os.getpid()

    def take(self, dtype: DType, shape: Sequence[int]) -> Lease:
        size = max(math.prod(shape) * dtype.itemsize, SMALLEST_BLOCK)
        if size <= MOST_IDLE_BYTES:
            size = 1 << (size - 1).bit_length()
        block = self._take_idle(size)
        if block is None:
            arguments = _dtypes.NUMBERS[np.dtype(np.uint8)], _native.Shape.of([size])
            pointer = _native.call("tensor_shared", self._connection._handle.pointer, *arguments)
            block = Tensor(self._connection, pointer)
        return Lease(block.view(shape, dtype=dtype), block, self)

    def take_copy(self, array: Array) -> Lease:
        lease = self.take(_dtypes.resolve(array.dtype), array.shape)
        np.copyto(lease.tensor.array, array, casting="equiv")
        return lease

    def _take_idle(self, size: int) -> Tensor | None:
        if os.getpid() != self._process:
            return None  # after a fork, the blocks are still the parent's to write
        for block in self._idle[::-1]:
            if block.shape == (size,) and self._remove(block):
                return block
        return None

    def _remove(self, block: Tensor) -> bool:
        try:
            self._idle.remove(block)
        except ValueError:  # another thread was first
            return False
        return True

    def keep(self, block: Tensor) -> None:
        self._idle.append(block)
        held = 0
        for count, idle in enumerate(self._idle[::-1]):
            held += idle.shape[0]
            if held > MOST_IDLE_BYTES or count >= MOST_IDLE_BLOCKS:
                self._remove(idle)

    def clear(self) -> None:
        self._idle.clear()
