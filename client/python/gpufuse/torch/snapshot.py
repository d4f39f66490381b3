"""Notices that parameters have changed, in a fraction of a microsecond for each.

An address tells one tensor from another, and PyTorch counts the writes to each. It does not count
those made through `.data` or NumPy, or to a tensor from inference mode, so a few bytes from the
middle of each tensor are compared too.
"""

import ctypes
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

_SAMPLE_BYTES = 64
_version = operator.attrgetter("_version")


def addresses(tensors: Sequence[Any]) -> tuple[int, ...]:
    return tuple(map(torch.Tensor.data_ptr, tensors))


def _window(tensor: Any) -> Any:
    """Onto the tensor's memory, which it does not keep alive."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    extent = (last + 1) * tensor.itemsize if tensor.numel() else 0
    size = min(extent, _SAMPLE_BYTES)
    return (ctypes.c_char * size).from_address(tensor.data_ptr() + (extent - size) // 2)


class Snapshot:
    """It may be shown only tensors that have the same `addresses` as those it was taken of."""

    def __init__(self, tensors: Sequence[Any], on_free: Callable[[Any], object]) -> None:
        self.addresses = addresses(tensors)
        self._windows = [memoryview(_window(tensor)) for tensor in tensors]
        self._samples = [bytes(window) for window in self._windows]
        self._joined = b"".join(self._samples)
        self._versions = self._versions_of(tensors)
        self._watches = [weakref.ref(tensor.untyped_storage(), on_free) for tensor in tensors]

    @staticmethod
    def _versions_of(tensors: Sequence[Any]) -> list[int]:
        try:
            return list(map(_version, tensors))
        except RuntimeError:
            return [0 if tensor.is_inference() else tensor._version for tensor in tensors]

    def freed(self) -> list[int]:
        return [at for at, watch in enumerate(self._watches) if watch() is None]

    def changed(self, tensors: Sequence[Any]) -> list[int]:
        """The places of those that are not as they were."""
        versions = self._versions_of(tensors)
        if versions == self._versions and b"".join(self._windows) == self._joined:
            return []
        then = zip(self._versions, self._samples)
        now = zip(versions, map(bytes, self._windows))
        return [at for at, (old, new) in enumerate(zip(then, now)) if old != new]
