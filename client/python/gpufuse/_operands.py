"""A job's inputs and outputs as the C library takes them, with ordinary arrays staged."""

import math
import struct
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from . import _dlpack, _dtypes, _native
from ._dtypes import NUMBERS, Array, DType
from ._flights import Flight, writers
from ._link import Link, settled
from ._shapes import Shape
from ._staging import ALIGNMENT, Lease
from .errors import Error
from .tensor import Tensor, readable, shared_under, tensor_of

# struct gpufuse_part, for each rank.
_PARTS = [
    struct.Struct(f"@Pqi0qi0q{rank}q{8 * (_native.MAX_RANK - rank)}x").pack
    for rank in range(_native.MAX_RANK + 1)
]
_WHOLE = -1
UNBOUND = _PARTS[0](0, 0, 0, -2)


class Named(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def dtype(self) -> DType: ...


class Operands:
    """Takes the inputs, and then the outputs. It holds their memory until a flight does."""

    __slots__ = ("_inputs", "_leases", "_link", "_tensors", "is_ordered", "parts", "sizes")

    def __init__(self, link: Link, ports: Sequence[Named], given: Mapping[str, Any]) -> None:
        self._link = link
        self._leases: list[Lease] = []
        self._tensors: list[Tensor] = []
        self.parts: list[bytes] = []
        self.is_ordered = True  # the daemon or the ledger orders all that the job writes
        sizes: Shape = ()
        values: list[Any] = []
        size = 0
        shares_nothing = not link._shared
        for port in ports:
            value = given[port.name]
            is_plain = type(value) is np.ndarray and (value.base is None or shares_nothing)
            if not is_plain or writers.flights or writers.failures:
                value = self._readable(value, port.dtype)
            if type(value) is not Tensor:
                size += value.nbytes + ALIGNMENT
            sizes += value.shape
            values.append(value)
        self.sizes = sizes

        if size:
            lease, offset = link._inputs.take(size)
            self._leases.append(lease)
        for value in values:
            if type(value) is Tensor:
                self._add_tensor(value)
            else:
                self._add_staged(lease, offset, value.dtype, value.shape)[...] = value
                offset += (value.nbytes + ALIGNMENT - 1) & -ALIGNMENT
        self._inputs = len(values)

    def _readable(self, value: Any, dtype: DType) -> Tensor | Array:
        if isinstance(value, Tensor):
            return value
        array = settled(value, dtype)
        return tensor_of(self._link, array) or readable(self._link, array)

    def _add_tensor(self, tensor: Tensor) -> None:
        self._tensors.append(tensor)
        self.parts.append(_PARTS[0](tensor._handle.pointer.value, 0, 0, _WHOLE))

    def _add_staged(self, lease: Lease, offset: int, dtype: DType, shape: Shape) -> Array:
        number, rank = NUMBERS.get(dtype), len(shape)
        if number is None or rank > _native.MAX_RANK:
            _native.Shape.of(shape)
            dtype = _dtypes.resolve(dtype)
            number = NUMBERS[dtype]
        self.parts.append(_PARTS[rank](lease.slab.pointer, offset, number, rank, *shape))
        return np.ndarray(shape, dtype, lease.slab.memory, offset)

    def with_outputs(
        self, ports: Sequence[Named], given: Mapping[str, Any], shapes: Sequence[Shape] | None
    ) -> Flight:
        """`shapes` are for the outputs that are not given. Without them, those are left unbound."""
        del self.parts[self._inputs :]
        outputs: dict[str, Any] = {}
        layouts: list[Any] = []
        writes: list[Array] = []
        target: str | Array
        size = 0
        for index, port in enumerate(ports):
            value = outputs[port.name] = given.get(port.name)
            if value is None:
                if shapes is None:
                    layouts.append(None)
                    continue
                target, dtype, shape = port.name, port.dtype, shapes[index]
            elif isinstance(value, Tensor):
                layouts.append(value)
                continue
            else:
                if not isinstance(value, np.ndarray):
                    value = outputs[port.name] = _dlpack.take(value)
                array = _writable(port.name, value, writes)
                if tensor := tensor_of(self._link, array):
                    layouts.append(tensor)
                    continue
                self.is_ordered &= not shared_under(self._link, array)
                writes.append(array)
                target, dtype, shape = array, array.dtype, array.shape
            extent = (math.prod(shape) * dtype.itemsize + ALIGNMENT) & -ALIGNMENT
            layouts.append((target, dtype, shape, size))
            size += extent

        leases, staged = self._leases, []
        if size:
            lease, start = self._link._outputs.take(size)
            leases.append(lease)
        for layout in layouts:
            if type(layout) is Tensor:
                self._add_tensor(layout)
            elif layout is None:
                self.parts.append(UNBOUND)
            else:
                target, dtype, shape, offset = layout
                staged.append((target, self._add_staged(lease, start + offset, dtype, shape)))
        flight = Flight(self._link._ledger, leases, outputs, staged)
        flight.writes = writes
        return flight

    def input_handles(self) -> list[_native.Handle]:
        """For the calls that take tensors. They are good for as long as `self` is."""
        handles = []
        for encoded in self.parts[: self._inputs]:
            part = _native.Part.from_buffer_copy(encoded)
            if part.shape.rank == _WHOLE:
                handles.append(_native.Handle(part.tensor, "tensor", owned=False))
                continue
            view = part.tensor, part.dtype, part.offset, part.shape, None
            handles.append(_native.Handle(_native.call("tensor_view", *view), "tensor"))
        return handles


def _writable(name: str, value: Array, others: Sequence[Array]) -> Array:
    if type(value) is not np.ndarray and isinstance(value, np.ma.MaskedArray):  # a slow import
        raise Error(f'the output "{name}" is a masked array, whose mask no job writes')
    array = _dtypes.to_array(value)
    if not array.flags.writeable:
        raise Error(f'the output "{name}" is read-only')
    if any(np.shares_memory(array, other) for other in others):
        raise Error(f'the output "{name}" overlaps another')
    return array.view()  # whose shape and flags the caller cannot change meanwhile
