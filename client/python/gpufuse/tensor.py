"""Tensors that the daemon can reach: shared with this process, or resident on the device."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import DTypeLike

from . import _dlpack, _dtypes, _native
from ._dtypes import Array
from ._flights import Flight, bounds_of
from ._link import Link, settled
from .errors import Error
from .job import Job, start

_BASIC_INDEX = (int, np.integer, slice, type(None), type(...))
_MOST_COPIED_TO_PRINT = 16 << 20  # bytes
_DLPACK_CPU = 1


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
        self,
        connection: Link,
        pointer: int,
        strides: Sequence[int] | None = None,
        whole: Tensor | None = None,
    ) -> None:
        self._handle = _native.Handle(pointer, "tensor")
        self._address: int | None = _native.function("tensor_data")(pointer)
        self._whole = whole  # of which this is a view
        self.connection: Any = connection  # a Connection
        self.dtype = _dtypes.BY_NUMBER[_native.function("tensor_dtype")(pointer)]
        self.shape: tuple[int, ...] = _native.function("tensor_shape")(pointer)[0].to_tuple()
        dense = tuple(math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape)))
        self.strides = dense if strides is None else tuple(strides)  # in elements
        self._is_dense = self.strides == dense
        self._is_offered = False
        if whole is None and self.is_shared:
            connection._shared[pointer] = self

    def __repr__(self) -> str:
        kind = "shared" if self.is_shared else "resident"
        try:
            elements = str(self)
        except Error as error:
            elements = f"({error})"
        gap = "\n" if "\n" in elements else " "
        name = f"{_dtypes.NAMES[self.dtype]}{list(self.shape)}"
        return f"<gpufuse.Tensor {kind} {name}{gap}{elements}>"

    def __str__(self) -> str:
        """As NumPy prints it. Of a large resident tensor, only what is shown is copied."""
        options = np.get_printoptions()
        if self.is_shared:
            return str(self.array)
        if self._bytes <= _MOST_COPIED_TO_PRINT or math.prod(self.shape) <= options["threshold"]:
            return str(self.numpy())
        return np.array2string(self._corners(options["edgeitems"]), threshold=0)

    def _corners(self, edge: int) -> Array:
        """Each long axis is cut to its ends, with one element between them to be elided."""
        for axis, size in enumerate(self.shape):
            if size > 2 * edge + 1:
                ends = slice(edge + 1), slice(size - edge, size)
                parts = [self[(slice(None),) * axis + (end,)]._corners(edge) for end in ends]
                return np.concatenate(parts, axis)
        return self.numpy()

    def __eq__(self, other: object) -> Any:
        """Element by element, on the host."""
        return np.asarray(self) == (np.asarray(other) if isinstance(other, Tensor) else other)

    def __ne__(self, other: object) -> Any:
        return np.logical_not(self == other)

    __hash__ = object.__hash__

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
        copy: Array = self._start_download().wait()["copy"]
        return copy

    def _start_download(self) -> Job:
        lease, offset = self.connection._outputs.take(self._bytes)
        staged = lease.array(offset, self.dtype, self.shape)
        flight = Flight(self.connection._ledger, [lease], {"copy": None}, [("copy", staged)])
        return self._start_copy(flight, lease.view(offset, staged), self._handle)

    @property
    def _bytes(self) -> int:
        return int(math.prod(self.shape) * self.dtype.itemsize)

    def copy_from(self, source: Any) -> None:
        """Copies a tensor or an array of the same type and shape, and waits."""
        link = self.connection
        if not isinstance(source, Tensor):
            source = settled(source, self.dtype)
        if tensor := tensor_of(link, source):
            self._start_copy(Flight(link._ledger), self._handle, tensor._handle).wait()
            return
        source = readable(link, source)
        lease, offset = link._inputs.take(source.nbytes)
        staged = lease.array(offset, _dtypes.resolve(source.dtype), source.shape)
        staged[...] = source
        flight = Flight(link._ledger, [lease])
        self._start_copy(flight, self._handle, lease.view(offset, staged)).wait()

    def _start_copy(self, flight: Flight, to: _native.Handle, source: _native.Handle) -> Job:
        flight.ledger.start(flight, "copy", to.pointer, source.pointer)
        return Job(self.connection, flight)

    def fill(self, value: float) -> Job:
        element = _dtypes.to_array(_dtypes.to_array(value).item(), self.dtype)
        return start(self.connection, "fill", self._handle.pointer, element.tobytes())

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
        return Tensor(self.connection, pointer, strides, self._whole or self)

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
        (self._whole or self)._is_offered = True
        return ticket.raw

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        array = self.array if self.is_shared or copy is False else self.numpy()
        return np.array(array, dtype) if copy else np.asarray(array, dtype)

    def __dlpack__(self, **options: Any) -> Any:
        copies = options.get("copy") and not self.is_shared
        return _dlpack.give(self.numpy() if copies else self.array, **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CPU, 0


def shared_under(link: Link, array: Array) -> Tensor | None:
    """The shared tensor of this connection in which `array` lies, if there is one."""
    base: Any = array
    while isinstance(base, np.ndarray):
        if base.base is None:
            return None
        base = base.base
    if isinstance(base, _Mapping):
        return base.tensor if base.tensor.connection is link else None
    # It came by way of another library, so only its address tells.
    low, high = bounds_of(array)
    for reference in link._shared.valuerefs():
        tensor: Tensor | None = reference()
        if (
            tensor
            and tensor._address
            and 0 <= low - tensor._address <= tensor._bytes - (high - low)
        ):
            return tensor
    return None


def tensor_of(link: Link, value: Any) -> Tensor | None:
    """`value` as a tensor that can be bound with no copy, if it is one."""
    if not isinstance(value, np.ndarray):
        return value if isinstance(value, Tensor) else None
    tensor = shared_under(link, value)
    if tensor is None or not value.dtype.isnative:
        return None
    if any(step % value.itemsize for step in (_address(value), *value.strides)):
        return None
    return tensor._view_like(value, tensor._address or 0, value.dtype)


def readable(link: Link, value: Any) -> Array:
    """`value` as an array to copy now, so as the connection's earlier jobs leave it."""
    if isinstance(value, Tensor):
        return value.numpy()
    array = settled(value)
    if shared_under(link, array):
        link._request("sync", {})
    return array
