"""The two C libraries, through ctypes, which releases the GIL for the length of each call."""

import ctypes
import functools
import math
import os
import threading
from collections.abc import Generator, Sequence
from ctypes import POINTER, c_bool, c_char, c_char_p, c_int, c_int64, c_size_t, c_uint64, c_void_p
from typing import Any

from .errors import Error

MAX_RANK = 8
TICKET_SIZE = 16
FOREVER = -1
_NO_LIMIT = 2**64 - 1
_Interrupted = ctypes.CFUNCTYPE(c_bool, c_void_p)


class Shape(ctypes.Structure):
    _fields_ = [("rank", c_int), ("dims", c_int64 * MAX_RANK)]

    @classmethod
    def of(cls, dims: Sequence[int]) -> "Shape":
        if len(dims) > MAX_RANK:
            raise Error(f"a tensor has at most {MAX_RANK} axes, not {len(dims)}", "unsupported")
        if any(abs(size) >> 63 for size in map(int, dims)):
            raise Error(f"{tuple(dims)} does not fit in 64 bits")
        return cls(len(dims), tuple(dims))

    def to_tuple(self) -> tuple[int, ...]:
        return tuple(self.dims[: self.rank])


class Fault(ctypes.Structure):
    _fields_ = [("code", c_int), ("message", c_char * 1020)]


class ConnectOptions(ctypes.Structure):
    _fields_ = [
        ("size", c_size_t),
        ("socket", c_char_p),
        ("instance", c_char_p),
        ("label", c_char_p),
        ("priority", c_int),
        ("timeout_ms", c_uint64),
        ("interrupted", _Interrupted),
        ("context", c_void_p),
    ]


class Constant(ctypes.Structure):
    _fields_ = [("name", c_char_p), ("dtype", c_int), ("shape", Shape), ("data", c_void_p)]


class Port(ctypes.Structure):
    _fields_ = [
        ("name", c_char_p),
        ("dtype", c_int),
        ("shape", Shape),
        ("symbols", c_char_p * MAX_RANK),
        ("sets_shape", c_bool),
        ("sized_by_job", c_bool),
    ]


class JobOptions(ctypes.Structure):
    _fields_ = [
        ("size", c_size_t),
        ("deadline_ms", c_uint64),
        ("seed", POINTER(c_uint64)),
        ("state", c_void_p),
    ]


class Pair(ctypes.Structure):
    _fields_ = [("input", c_char_p), ("output", c_char_p)]


class Capacity(ctypes.Structure):
    _fields_ = [("dimension", c_char_p), ("size", c_int64)]


class RequestOptions(ctypes.Structure):
    _fields_ = [
        ("size", c_size_t),
        ("fields", c_char_p),
        ("fields_size", c_size_t),
        ("workload", c_void_p),
        ("inputs", c_void_p),
        ("descriptor", c_void_p),
        ("progress", c_void_p),
        ("context", c_void_p),
        ("timeout_ms", c_uint64),
    ]


class Part(ctypes.Structure):
    _fields_ = [("tensor", c_void_p), ("offset", c_int64), ("dtype", c_int), ("shape", Shape)]


class Array(ctypes.Structure):
    _fields_ = [("dtype", c_int), ("shape", Shape), ("data", c_void_p), ("size", c_size_t)]


_P, _SHAPE, _SIZE, _FAULT = c_void_p, POINTER(Shape), POINTER(c_size_t), POINTER(Fault)

# Each function's result, then its parameters.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "code_name": (c_char_p, c_int),
    "connect": (_P, POINTER(ConnectOptions), _FAULT),
    "reconnect": (c_bool, _P, _FAULT),
    "disconnect": (None, _P),
    "sync": (c_bool, _P, _FAULT),
    "request": (_P, _P, c_char_p, POINTER(RequestOptions), _SIZE, _FAULT),
    "workload_load": (_P, _P, _P, c_size_t, _P, c_size_t, _FAULT),
    "workload_open": (_P, _P, c_char_p, _FAULT),
    "workload_publish": (c_bool, _P, c_char_p, _FAULT),
    "workload_unpublish": (c_bool, _P, c_char_p, _FAULT),
    "workload_free": (None, _P),
    "workload_input_count": (c_size_t, _P),
    "workload_output_count": (c_size_t, _P),
    "workload_input": (POINTER(Port), _P, c_size_t),
    "workload_output": (POINTER(Port), _P, c_size_t),
    "workload_output_shapes": (c_bool, _P, _P, _P, _FAULT),
    "tensor_shared": (_P, _P, c_int, _SHAPE, _FAULT),
    "tensor_resident": (_P, _P, c_int, _SHAPE, _FAULT),
    "tensor_view": (_P, _P, c_int, c_int64, _SHAPE, _P, _FAULT),
    "tensor_free": (None, _P),
    "tensor_dtype": (c_int, _P),
    "tensor_shape": (_SHAPE, _P),
    "tensor_data": (_P, _P),
    "tensor_offer": (c_bool, _P, _P, _FAULT),
    "tensor_accept": (_P, _P, _P, _FAULT),
    "submit": (_P, _P, _P, _P, POINTER(JobOptions), _FAULT),
    "submit_parts": (_P, _P, c_char_p, POINTER(JobOptions), _FAULT),
    "copy": (_P, _P, _P, _FAULT),
    "fill": (_P, _P, _P, _FAULT),
    "job_wait": (c_bool, _P, c_int, _FAULT),
    "job_output": (_P, _P, c_size_t, _FAULT),
    "job_descriptor": (c_int, _P, _FAULT),
    "job_peek": (c_bool, _P, c_int, _FAULT),
    "job_watch": (c_int, _P, _FAULT),
    "job_next_ended": (_P, _P),
    "job_cancel": (c_bool, _P, _FAULT),
    "job_free": (None, _P),
    "state_new": (_P, _P, _P, c_size_t, _P, c_size_t, _FAULT),
    "state_copy": (_P, _P, _FAULT),
    "state_free": (None, _P),
    "state_has_input": (c_bool, _P, c_size_t),
    "state_has_output": (c_bool, _P, c_size_t),
    "state_read": (_P, _P, c_char_p, _FAULT),
    "state_set": (_P, _P, c_char_p, _P, _FAULT),
    "state_cut": (_P, _P, c_char_p, c_int64, _FAULT),
    "import_file": (_P, c_char_p, _FAULT),
    "import_memory": (_P, c_int, _P, c_size_t, c_char_p, _FAULT),
    "import_free": (None, _P),
    "import_set_precision": (c_bool, _P, c_char_p, _FAULT),
    "import_workload": (_P, _P, _SIZE),
    "import_constant_count": (c_size_t, _P),
    "import_constant_name": (c_char_p, _P, c_size_t),
    "import_constant": (POINTER(Array), _P, c_size_t),
}


def library_path(name: str) -> str:
    directory = os.environ.get("GPUFUSE_LIBRARY_DIR") or os.path.dirname(__file__)
    return os.path.join(directory, f"libgpufuse-{name}.so")


@functools.cache
def _library(name: str) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(library_path(name))
    except OSError as cause:
        advice = "install the package with pip, or set GPUFUSE_LIBRARY_DIR to a build's lib folder"
        raise Error(f"{cause}; {advice}", "system") from None


@functools.cache
def function(name: str) -> Any:
    """The C function gpufuse_NAME."""
    library = _library("import" if name.startswith("import_") else "client")
    found = getattr(library, f"gpufuse_{name}")
    found.restype, *found.argtypes = _SIGNATURES[name]
    return found


_raised: dict[int, BaseException] = {}  # by a signal's handler during a call, for each thread


def _watch_signals() -> Generator[bool, Any, None]:
    """Python runs signal handlers when the library calls back. A function would meet their
    exception before its first line, where ctypes drops it; a generator resumes inside its `try`."""
    interrupted = False
    while True:
        try:
            while True:
                yield interrupted
                interrupted = False
        except GeneratorExit:
            return
        except BaseException as raised:
            _raised[threading.get_ident()] = raised
            interrupted = True


def interrupter() -> Any:
    """A connection's `interrupted`: it ends a wait when a signal's handler raises, as on Ctrl-C."""
    watcher = _watch_signals()
    next(watcher)
    return _Interrupted(watcher.send)


def _error(fault: Fault) -> Error:
    if _raised and threading.get_ident() in _raised:
        raise _raised.pop(threading.get_ident())
    code = function("code_name")(fault.code).decode()
    return Error(fault.message.decode(errors="replace"), code)


def call(name: str, *arguments: Any) -> Any:
    """Calls a function whose last parameter is an error, and raises that if it fails."""
    fault = Fault()
    result = function(name)(*arguments, fault)
    if result == -1 or (not result and fault.code):
        raise _error(fault)
    return result


def attempt(name: str, *arguments: Any) -> Error | None:
    """The same for a function that only succeeds or fails, with its error returned."""
    fault = Fault()
    return None if function(name)(*arguments, fault) else _error(fault)


def milliseconds(seconds: float | None) -> int:
    """For an option struct, where 0 would mean the default."""
    if seconds is None or seconds * 1000 >= _NO_LIMIT:
        return _NO_LIMIT
    return max(1, math.ceil(seconds * 1000))


def text(value: str | None) -> bytes | None:
    if value is not None and "\0" in value:
        raise Error(f"{value!r} holds a NUL character")
    return None if value is None else os.fsencode(value)


def take_bytes(pointer: int, size: int) -> bytes:
    """Copies and frees memory that the library allocated."""
    try:
        return ctypes.string_at(pointer, size)
    finally:
        ctypes.CDLL(None).free(c_void_p(pointer))


class Handle:
    """Owns a C object until it is closed or collected."""

    __slots__ = ("_free", "_kind", "_pointer")

    def __init__(
        self, pointer: int, kind: str, free: str | None = None, owned: bool = True
    ) -> None:
        self._pointer: c_void_p | None = c_void_p(pointer)
        self._kind = kind
        self._free = function(free or f"{kind}_free") if owned else id

    @property
    def pointer(self) -> c_void_p:
        if self._pointer is None:
            raise Error(f"the {self._kind} is closed", "stale")
        return self._pointer

    def close(self) -> None:
        pointer, self._pointer = self._pointer, None
        self._free(pointer)

    __del__ = close

    def __reduce__(self) -> Any:
        raise TypeError(f"a gpufuse {self._kind} belongs to its process, and cannot be copied")


def pointers(handles: Sequence[Handle]) -> Any:
    return (c_void_p * len(handles))(*[handle.pointer for handle in handles])
