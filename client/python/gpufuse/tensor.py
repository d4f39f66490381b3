"""Tensors that the daemon can reach: shared with this process, or resident on the device."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import DTypeLike

from . import _dtypes, _native
from ._dtypes import Array
from .errors import Error
from .job import Job

if TYPE_CHECKING:
    from .connection import Connection

_BASIC_INDEX = (int, np.integer, slice, type(None), type(...))


def _address(array: Array) -> int:
    return int(array.__array_interface__["data"][0])


class _Mapping:
    """The base of a shared tensor's arrays: it keeps their memory mapped, and leads back to it."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor._address, False),
            "typestr": f"<u{tensor.dtype.itemsize}",  # the interface has no name for bf16
            "shape": tensor.shape,
            "strides": tuple(stride * tensor.dtype.itemsize for stride in tensor.strides),
        }


class Tensor:
    """Made by a Connection. Its memory is freed with its last view, array or job."""

    def __init__(
        self, connection: Connection, pointer: int, strides: Sequence[int] | None = None
    ) -> None:
        self._handle = _native.Handle(pointer, "tensor")
        self._address: int | None = _native.function("tensor_data")(pointer)
        self.connection = connection
        self.dtype = _dtypes.BY_NUMBER[_native.function("tensor_dtype")(pointer)]
        self.shape: tuple[int, ...] = _native.function("tensor_shape")(pointer)[0].to_tuple()
        if strides is None:
            strides = [math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape))]
        self.strides = tuple(strides)  # in elements

    def __repr__(self) -> str:
        kind = "shared" if self.is_shared else "resident"
        return f"<gpufuse.Tensor {kind} {_dtypes.NAMES[self.dtype]}{list(self.shape)}>"

    @property
    def is_shared(self) -> bool:
        return self._address is not None

    @property
    def array(self) -> Array:
        """A shared tensor's own memory. Jobs take this array, or any view of it, with no copy."""
        if not self.is_shared:
            raise Error("a resident tensor has no memory on the host; numpy() makes a copy")
        array: Array = np.asarray(_Mapping(self)).view(self.dtype)
        return array

    def numpy(self) -> Array:
        """A copy of the elements, as the connection's earlier jobs leave them."""
        staging = self.connection._staging.take(self.dtype, self.shape)
        staging.tensor._copy(self).wait()
        result = staging.tensor.array.copy()
        staging.give_back()
        return result

    def copy_from(self, source: Any) -> None:
        """Copies a tensor or an array of the same type and shape, and waits."""
        if not isinstance(source, Tensor):
            source = _dtypes.to_array(source, self.dtype)
        if tensor := self.connection._find(source):
            self._copy(tensor).wait()
            return
        staging = self.connection._staging.take_copy(source)
        self._copy(staging.tensor).wait()
        staging.give_back()

    def _copy(self, source: Tensor) -> Job:
        return Job(_native.call("copy", self._handle.pointer, source._handle.pointer))

    def fill(self, value: float) -> Job:
        element = _dtypes.to_array(np.asarray(value).item(), self.dtype)
        return Job(_native.call("fill", self._handle.pointer, element.tobytes()))

    def view(
        self,
        shape: Sequence[int],
        strides: Sequence[int] | None = None,
        offset: int = 0,
        dtype: DTypeLike | None = None,
    ) -> Tensor:
        """The same memory from `offset` bytes on. Strides are in elements, and default to dense."""
        if strides is not None and len(strides) != len(shape):
            raise Error(f"{len(shape)} axes need as many strides, not {len(strides)}")
        pointer = _native.call(
            "tensor_view",
            self._handle.pointer,
            _dtypes.NUMBERS[self.dtype if dtype is None else _dtypes.resolve(dtype)],
            _native.Shape.of([offset]).dims[0],
            _native.Shape.of(shape),
            None if strides is None else _native.Shape.of(strides).dims,
        )
        return Tensor(self.connection, pointer, strides)

    def __getitem__(self, index: Any) -> Tensor:
        """A view, by NumPy's basic indexing: integers, slices, None and the ellipsis."""
        parts = index if isinstance(index, tuple) else (index,)
        if any(isinstance(part, bool) or not isinstance(part, _BASIC_INDEX) for part in parts):
            raise IndexError("a view is indexed by integers, slices, None and ...")
        # NumPy does the arithmetic, on an array of this layout whose elements are never read.
        strides = [stride * self.dtype.itemsize for stride in self.strides]
        layout = as_strided(np.empty(1, f"u{self.dtype.itemsize}"), self.shape, strides)
        part = layout[parts if ... in parts else (*parts, ...)]
        return self._view_like(part, _address(layout), self.dtype)

    def transpose(self, *axes: int) -> Tensor:
        """A view with its axes in the given order; by default, reversed."""
        rank = len(self.shape)
        order = axes or range(rank)[::-1]
        if sorted(order) != list(range(rank)):
            raise Error(f"{axes} is not an order of {rank} axes")
        return self.view([self.shape[a] for a in order], [self.strides[a] for a in order])

    def _view_like(self, array: Array, origin: int, dtype: DTypeLike) -> Tensor:
        strides = [stride // array.itemsize for stride in array.strides]
        offset = _address(array) - origin if array.size else 0
        return self.view(array.shape, None if array.flags.c_contiguous else strides, offset, dtype)

    def offer(self) -> bytes:
        """Gives a resident tensor up. Another process of this user can accept the ticket."""
        ticket = ctypes.create_string_buffer(_native.TICKET_SIZE)
        _native.call("tensor_offer", self._handle.pointer, ticket)
        return ticket.raw

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        array = self.array if self.is_shared or copy is False else self.numpy()
        return np.array(array, dtype) if copy else np.asarray(array, dtype)

    def __dlpack__(self, **options: Any) -> Any:
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.array.__dlpack_device__()


def tensor_under(array: Array) -> Tensor | None:
    """The view of a shared tensor that `array` is, if it is one that a job can bind."""
    base: Any = array
    while base is not None and not isinstance(base, _Mapping):
        base = getattr(base, "base", None)
    if base is None or not array.dtype.isnative:
        return None
    if any(step % array.itemsize for step in (_address(array), *array.strides)):
        return None
    tensor: Tensor = base.tensor
    return tensor._view_like(array, tensor._address or 0, array.dtype)
