"""DLPack with bf16, which NumPy neither gives nor takes: to NumPy, such elements pass as u16.

A capsule holds a description that was made for that one exchange, so its type can be rewritten.
"""

import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray

_UNSIGNED, _BFLOAT = 1, 4  # DLDataTypeCode
_TENSOR_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}  # of the DLTensor, by capsule name
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Tensor(ctypes.Structure):
    """The start of a DLTensor."""

    _fields_ = [
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
    ]


def _retype(capsule: Any, old: int, new: int) -> bool:
    """Changes a type of 16 bits with the code `old`, and says whether it was one."""
    name = _capsule_name(capsule)
    if name not in _TENSOR_OFFSETS:
        return False
    tensor = _Tensor.from_address(_capsule_pointer(capsule, name) + _TENSOR_OFFSETS[name])
    if (tensor.code, tensor.bits) != (old, 16):
        return False
    tensor.code = new
    return True


def give(array: NDArray[Any], **options: Any) -> Any:
    if array.dtype.name != "bfloat16":
        return array.__dlpack__(**options)
    capsule = array.view(np.uint16).__dlpack__(**options)
    _retype(capsule, _UNSIGNED, _BFLOAT)
    return capsule


class _Disguise:
    def __init__(self, source: Any) -> None:
        self._source = source
        self.is_bf16 = False

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._source.__dlpack__(**options)
        self.is_bf16 = _retype(capsule, _BFLOAT, _UNSIGNED)
        return capsule


def take(source: Any) -> NDArray[Any]:
    disguise = _Disguise(source)
    array: NDArray[Any] = np.from_dlpack(disguise)
    if disguise.is_bf16:
        import ml_dtypes  # slow to import

        array = array.view(ml_dtypes.bfloat16)
    return array
