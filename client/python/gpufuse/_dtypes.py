"""Element types: between gpufuse's names and numbers, and NumPy's types."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

from . import _dlpack
from .errors import Error

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]

# In the order of enum gpufuse_dtype.
_BY_NAME: dict[str, DType] = {
    "bool": np.dtype(np.bool_),
    "u8": np.dtype(np.uint8),
    "i8": np.dtype(np.int8),
    "u16": np.dtype(np.uint16),
    "i16": np.dtype(np.int16),
    "u32": np.dtype(np.uint32),
    "i32": np.dtype(np.int32),
    "u64": np.dtype(np.uint64),
    "i64": np.dtype(np.int64),
    "f16": np.dtype(np.float16),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "f32": np.dtype(np.float32),
    "f64": np.dtype(np.float64),
}
BY_NUMBER = list(_BY_NAME.values())
NUMBERS = {dtype: number for number, dtype in enumerate(BY_NUMBER)}
NAMES = {dtype: name for name, dtype in _BY_NAME.items()}


def resolve(dtype: DTypeLike) -> DType:
    """Our names come first, so "i8" and "u8" are one byte wide, not NumPy's eight."""
    if isinstance(dtype, str) and dtype in _BY_NAME:
        return _BY_NAME[dtype]
    resolved = np.dtype(dtype)
    if not resolved.isnative:
        resolved = resolved.newbyteorder("=")
    if resolved not in NUMBERS:
        raise Error(f"gpufuse has no type for {resolved}", "unsupported")
    return resolved


def arrays_within(items: Sequence[Any]) -> Iterator[Array]:
    """The arrays in nested lists."""
    if not {int, float, bool}.issuperset(map(type, items)):
        for item in items:
            if isinstance(item, np.ndarray):
                yield item
            elif isinstance(item, list | tuple):
                yield from arrays_within(item)


def _check_meaning(array: Array) -> None:
    """Refuses a subclass whose elements are not all that it means."""
    kind = type(array)
    if kind is np.ndarray:
        return
    if np.ma.is_masked(array):
        raise Error("a masked array would lose its mask; pass its .filled(value)", "unsupported")
    if kind.__array_ufunc__ is not np.ndarray.__array_ufunc__:
        advice = "pass np.asarray() of it if its bare elements are meant"
        raise Error(f"a {kind.__name__} has arithmetic of its own; {advice}", "unsupported")


def to_array(value: Any, dtype: DType | None = None) -> Array:
    """An array keeps its own type; Python's numbers and lists take `dtype` if they fit it."""
    for array in arrays_within(value if isinstance(value, list | tuple) else [value]):
        _check_meaning(array)
    if isinstance(value, np.ndarray | np.generic):
        return np.asarray(value)
    if hasattr(value, "__dlpack__"):
        return _dlpack.take(value)
    if dtype is None or hasattr(value, "__array__"):
        return np.asarray(value)
    converted = np.asarray(value, dtype)
    if dtype.kind in "biu" and not np.array_equal(converted, value):
        raise Error(f"{NAMES[dtype]} cannot hold the values that were given")
    return converted


def to_dense(value: Any) -> Array:
    array = to_array(value)
    return np.asarray(array, resolve(array.dtype), order="C")
