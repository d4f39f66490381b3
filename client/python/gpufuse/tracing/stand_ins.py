"""What a traced function sees in place of modules, and of the callables that ask no protocol."""

from __future__ import annotations

import dis
import functools
import math
import sys
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from .array import Traced, array_of
from .dispatch import dispatch, is_traced, on_host
from .symbols import Symbol, is_number
from .values import broadcast_shapes


class Module:
    """Stands in for a module. That of NumPy is also the array API's namespace."""

    def __init__(self, name: str, look: Callable[[str], Any]) -> None:
        self.__name__, self._look = name, look

    def __getattr__(self, name: str) -> Any:
        item = self._look(name)
        is_type = type(item) is type and issubclass(item, np.generic)
        if (is_type or type(item) is np.ufunc) and _is_called(sys._getframe(1)):
            return functools.partial(_convert, item) if is_type else _Ufunc(item)
        return item


class _Ufunc:
    """NumPy would not find the traced arrays in a list."""

    def __init__(self, ufunc: Any) -> None:
        self._ufunc = ufunc

    def __call__(self, *operands: Any, **options: Any) -> Any:
        if all(map(is_number, operands)) and not options:
            return self._ufunc(*operands)
        return dispatch(self._ufunc.__call__, *operands, **options)

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._ufunc, name)
        is_operation = name in ("reduce", "accumulate", "reduceat", "outer", "at")
        return functools.partial(dispatch, member) if is_operation else member


def _is_called(frame: types.FrameType) -> bool:
    """Tells `np.float32(x)` from `np.float32`, which must remain the thing itself."""
    starts = _starts(frame.f_code)
    start = starts.get(frame.f_lasti, ("", None))[1]
    return bool(start and None not in start and ("CALL", start) in starts.values())


@functools.lru_cache
def _starts(code: types.CodeType) -> dict[int, tuple[str, Any]]:
    """Each instruction, and where its expression begins."""
    found = dis.get_instructions(code)
    return {o.offset: (o.opname, o.positions and (o.positions[0], o.positions[2])) for o in found}


def _convert(kind: Any, *given: Any) -> Any:
    if given and (is_traced(given[0]) or type(given[0]) is Traced):
        array = array_of(given[0]).astype(kind)
        return array if array.ndim else array[()]
    return recorded(kind, *given)


class Converter:
    """NumPy's own `_array_converter`, for arrays that are no subclass."""

    def __init__(self, *items: Any) -> None:
        self._items = items
        self.scalar_input = tuple(map(is_number, items))

    def __getitem__(self, index: int) -> Any:
        return array_of(self._items[index])

    def as_arrays(self, subok: bool = True, pyscalars: str = "convert_if_no_array") -> Any:
        keeps = pyscalars == "preserve" or (pyscalars != "convert" and not all(self.scalar_input))
        return tuple(o if keeps and is_number(o) else array_of(o) for o in self._items)

    def result_type(self, extra_dtype: Any = None, ensure_inexact: bool = False) -> Any:
        more = [extra_dtype] * (extra_dtype is not None) + [0.0] * ensure_inexact
        return dispatch(np.result_type, *self.as_arrays(pyscalars="preserve"), *more)

    def wrap(self, array: Any, to_scalar: bool | None = None) -> Any:
        return array[()] if array.ndim == 0 and to_scalar is not False else array


def broadcast(*items: Any) -> Any:
    if not any(map(is_traced, items)):
        return np.broadcast(*on_host(items))
    shape = broadcast_shapes(*(array_of(item).shape for item in items))
    return types.SimpleNamespace(shape=shape, ndim=len(shape), size=math.prod(shape))


class Indexed:
    """np.r_, np.mgrid and their like."""

    def __init__(self, get: Callable[[Any], Any]) -> None:
        self._get = get

    def __getitem__(self, index: Any) -> Any:
        return self._get(index)


def length(item: Any) -> Any:
    return item.length() if type(item) is Traced else len(item)


def recorded(function: Any, *operands: Any, **options: Any) -> Any:
    symbols = [operand for operand in operands if type(operand) is Symbol]
    if symbols and not options and all(map(is_number, operands)):
        return symbols[0].formulas.apply(function, *operands)
    return function(*operands, **options)
