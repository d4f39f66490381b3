"""Element types: between gpufuse's names and numbers, and NumPy's types."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from . import _dlpack
from .errors import Error

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")

# In the order of enum gpufuse_dtype.
_NUMPY_NAMES = {
    "bool": "bool",
    "u8": "uint8",
    "i8": "int8",
    "u16": "uint16",
    "i16": "int16",
    "u32": "uint32",
    "i32": "int32",
    "u64": "uint64",
    "i64": "int64",
    "f16": "float16",
    "bf16": "bfloat16",
    "f32": "float32",
    "f64": "float64",
}


class _Table(dict[_Key, _Value]):
    """It gains bf16 when first indexed by it, since ml_dtypes can take 0.4 s to import."""

    def __missing__(self, key: _Key) -> _Value:
        _learn_bf16()
        if key not in self:
            raise KeyError(key)
        return self[key]


_BY_NAME = _Table[str, DType]()
BY_NUMBER = _Table[int, DType]()
NUMBERS = _Table[DType, int]()
NAMES = _Table[DType, str]()


def _learn(name: str) -> None:
    dtype, number = np.dtype(_NUMPY_NAMES[name]), list(_NUMPY_NAMES).index(name)
    _BY_NAME[name], BY_NUMBER[number], NUMBERS[dtype], NAMES[dtype] = dtype, dtype, number, name


def _learn_bf16() -> None:
    import ml_dtypes  # noqa: F401 (it teaches NumPy the name)

    _learn("bf16")


for _name in _NUMPY_NAMES.keys() - {"bf16"}:
    _learn(_name)


def resolve(dtype: DTypeLike) -> DType:
    """Our names come first, so "i8" and "u8" are one byte wide, not NumPy's eight."""
    if isinstance(dtype, str) and dtype in _NUMPY_NAMES:
        return _BY_NAME[dtype]
    if isinstance(dtype, str) and dtype == "bfloat16":
        return _BY_NAME["bf16"]
    resolved = np.dtype(dtype)
    if not resolved.isnative:
        resolved = resolved.newbyteorder("=")
    if resolved not in NUMBERS and resolved.name == "bfloat16":
        _learn_bf16()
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
