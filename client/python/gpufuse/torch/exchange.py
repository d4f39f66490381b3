"""Between PyTorch's values and those that a model takes and gives, with no copy."""

from typing import Any

import numpy as np
import torch
from torch.utils.dlpack import to_dlpack

from .translation import Port, Result


class _Offer:
    """A tensor's own `__dlpack__` is slow, and its `numpy` forbids resizing it ever after."""

    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor

    def __dlpack__(self, **_: Any) -> Any:
        return to_dlpack(self._tensor)


def to_operand(value: Any, port: Port) -> Any:
    if isinstance(value, int):
        return np.empty((value, 0), np.int64) if port.shape else np.array(value, np.int64)
    if port.order:
        value = value.permute(port.order)
    if port.is_complex:
        value = torch.view_as_real(value.resolve_conj())
    offer = _Offer(value.resolve_neg() if value.is_neg() else value)
    return offer if port.dtype == "bf16" else np.from_dlpack(offer)


def to_tensor(array: Any, result: Result) -> Any:
    if array.dtype.kind == "V":  # bf16, which is not one of NumPy's own types
        tensor = torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    else:
        tensor = torch.from_numpy(array)
    if result.is_complex:
        tensor = (
            torch.view_as_complex(tensor)
            if array.size
            else tensor.new_empty(array.shape[:-1], dtype=tensor.dtype.to_complex())
        )
    return tensor.permute(result.order) if result.order else tensor
