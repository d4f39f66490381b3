"""Between PyTorch's values and those that a model takes and gives, with no copy."""

from typing import Any

import numpy as np
import torch
from torch.utils.dlpack import to_dlpack

from .translation import Port


class _Offer:
    """A tensor's own `__dlpack__` is slow, and its `numpy` forbids resizing it ever after."""

    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor

    def __dlpack__(self, **_: Any) -> Any:
        return to_dlpack(self._tensor)


def to_operand(value: Any, port: Port) -> Any:
    if isinstance(value, int):
        return np.empty((value, 0), np.int64) if port.shape else np.array(value, np.int64)
    return _Offer((value.permute(port.order) if port.order else value).resolve_neg())


def to_tensor(array: Any, order: list[int] | None) -> Any:
    if array.dtype.kind == "V":  # bf16, which is not one of NumPy's own types
        tensor = torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    else:
        tensor = torch.from_numpy(array)
    return tensor.permute(order) if order else tensor
