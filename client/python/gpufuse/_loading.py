"""Takes a workload from a file, a dict or ONNX bytes, through libgpufuse-import, to the daemon."""

import ctypes
import math
import os
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol, TypeAlias

import msgpack
import numpy as np

from . import _dtypes, _native
from ._flights import writers


class _ModelProto(Protocol):
    @property
    def opset_import(self) -> Any: ...
    def SerializeToString(self) -> bytes: ...


Source: TypeAlias = str | os.PathLike[str] | bytes | Mapping[str, Any] | _ModelProto
_FORMAT_MSGPACK, _FORMAT_ONNX = 1, 2
_MOST_KEPT_BYTES = 4 << 20


def _encode_other(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray):
        writers.settle(value)
        array = _dtypes.to_dense(value)
        return {"dtype": _dtypes.NAMES[array.dtype], "shape": array.shape, "data": array.tobytes()}
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"a workload cannot hold a {type(value).__name__}")


def encode(value: Any) -> bytes:
    """In msgpack. An array becomes an inline tensor."""
    return bytes(msgpack.packb(value, default=_encode_other))


def _import(source: Source) -> _native.Handle:
    if isinstance(source, bytes):
        pointer = _native.call("import_memory", _FORMAT_ONNX, source, len(source), None)
    elif isinstance(source, Mapping):
        encoded = encode(source)
        pointer = _native.call("import_memory", _FORMAT_MSGPACK, encoded, len(encoded), b".")
    elif isinstance(source, str | os.PathLike):
        pointer = _native.call("import_file", _native.text(os.fspath(source)))
    elif hasattr(source, "opset_import"):
        return _import(source.SerializeToString())
    else:
        raise TypeError(f"load takes a path, dict, ModelProto or bytes, not {type(source)}")
    return _native.Handle(pointer, "import")


def _imported_constants(imported: _native.Handle) -> dict[str, _native.Constant]:
    constants = {}
    for index in range(_native.function("import_constant_count")(imported.pointer)):
        name = _native.function("import_constant_name")(imported.pointer, index)
        array = _native.function("import_constant")(imported.pointer, index)[0]
        constants[os.fsdecode(name)] = _native.Constant(name, array.dtype, array.shape, array.data)
    return constants


class Kept(NamedTuple):
    """A small workload as it was loaded, so that a jitted function can take it into its own."""

    encoded: bytes
    arrays: dict[str, _dtypes.Array]

    def workload(self) -> dict[str, Any]:
        return dict(msgpack.unpackb(self.encoded))


def _keep(encoded: int, size: int, constants: dict[str, _native.Constant]) -> Kept | None:
    arrays = {}
    room = _MOST_KEPT_BYTES - size
    for name, constant in constants.items():
        shape, dtype = constant.shape.to_tuple(), _dtypes.BY_NUMBER.get(constant.dtype)
        if dtype is None or (room := room - math.prod(shape) * dtype.itemsize) < 0:
            return None
        data = ctypes.string_at(constant.data, math.prod(shape) * dtype.itemsize)
        arrays[name] = np.frombuffer(data, dtype).reshape(shape)
    return Kept(ctypes.string_at(encoded, size), arrays) if room >= 0 else None


def load(
    connection: _native.Handle, source: Source, given: Mapping[str, Any], precision: str | None
) -> tuple[int, Kept | None]:
    imported = _import(source)
    if precision is not None:
        _native.call("import_set_precision", imported.pointer, _native.text(precision))
    size = ctypes.c_size_t()
    encoded = _native.function("import_workload")(imported.pointer, size)

    constants = _imported_constants(imported)
    arrays = {name: _dtypes.to_dense(value) for name, value in given.items()}
    for name, array in arrays.items():
        dtype, shape = _dtypes.NUMBERS[array.dtype], _native.Shape.of(array.shape)
        constants[name] = _native.Constant(_native.text(name), dtype, shape, array.ctypes.data)
    table = (_native.Constant * len(constants))(*constants.values())
    pointer = _native.call("workload_load", connection.pointer, encoded, size, table, len(table))
    return pointer, _keep(encoded, size.value, constants)
