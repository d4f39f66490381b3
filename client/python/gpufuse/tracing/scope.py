"""The names that a function sees while it is traced, and whether they still mean the same.

`np.zeros(n)` and `table[indices]` ask no traced array for its opinion, so NumPy's protocols cannot
reach them. The function therefore runs as a copy whose globals and closure are looked up here:
NumPy is a stand-in that dispatches every call, and so on into the helpers that it names. Nothing
outside is patched. What was looked up is remembered, and a trace lasts while that is unchanged.
"""

from __future__ import annotations

import builtins
import contextlib
import dis
import functools
import inspect
import math
import sys
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from ..model import Model
from ..tensor import Tensor
from . import foreign
from .arguments import fingerprint, is_generator, is_own
from .array import Traced, array_of
from .dispatch import dispatch, is_traced, on_host
from .symbols import Symbol, is_number
from .values import broadcast_shapes

_MISSING = object()


class _Module:
    """Stands in for a module. That of NumPy is also the array API's namespace."""

    def __init__(self, name: str, look: Callable[[str], Any]) -> None:
        self.__name__, self._look = name, look

    def __getattr__(self, name: str) -> Any:
        item = self._look(name)
        if type(item) is type and issubclass(item, np.generic) and _is_called(sys._getframe(1)):
            return functools.partial(_convert, item)
        return item


def _is_called(frame: types.FrameType) -> bool:
    """Tells `np.float32(x)` from `np.float32`, which must remain the type itself."""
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
    return _recorded(kind, *given)


class _Globals(dict[str, Any]):
    def __init__(self, look: Callable[[str], Any], original: dict[str, Any]) -> None:
        super().__init__({key: item for key, item in original.items() if key.startswith("__")})
        self._look = look

    def __missing__(self, name: str) -> Any:
        return self._look(name)


class _Converter:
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


def _broadcast(*items: Any) -> Any:
    if not any(map(is_traced, items)):
        return np.broadcast(*on_host(items))
    shape = broadcast_shapes(*(array_of(item).shape for item in items))
    return types.SimpleNamespace(shape=shape, ndim=len(shape), size=math.prod(shape))


class _Indexed:
    """np.r_, np.mgrid and their like."""

    def __init__(self, get: Callable[[Any], Any]) -> None:
        self._get = get

    def __getitem__(self, index: Any) -> Any:
        return self._get(index)


def _length(item: Any) -> Any:
    return item.length() if type(item) is Traced else len(item)


def _recorded(function: Any, *operands: Any, **options: Any) -> Any:
    symbols = [operand for operand in operands if type(operand) is Symbol]
    if symbols and not options and all(map(is_number, operands)):
        return symbols[0].formulas.apply(function, *operands)
    return function(*operands, **options)


def _assigned(code: types.CodeType) -> set[str]:
    """The globals and the variables of closures that the code, or any within it, assigns."""
    stores = ("STORE_GLOBAL", "STORE_DEREF")
    names = {each.argval for each in dis.get_instructions(code) if each.opname in stores}
    inner = (_assigned(item) for item in code.co_consts if isinstance(item, types.CodeType))
    return names.union(*inner)


def _content(cell: types.CellType) -> Any:
    with contextlib.suppress(ValueError):
        return cell.cell_contents
    return _MISSING


class Captures:
    """What a trace took from outside its arguments."""

    def __init__(self, looks: list[Callable[[], Any]]) -> None:
        found = [(look, look()) for look in looks]
        self._fixed = [(look, item) for look, item in found if fingerprint(item) is item]
        self._mutable = [
            (look, mark) for look, item in found if (mark := fingerprint(item)) is not item
        ]
        self.arrays = [item for _, item in found if isinstance(item, np.ndarray | Tensor)]

    def hold(self) -> bool:
        for look, item in self._fixed:
            if look() is not item:
                return False
        return not self._mutable or all(fingerprint(look()) == mark for look, mark in self._mutable)


class Scope:
    array = Traced

    def __init__(self) -> None:
        self._looks: dict[tuple[int, str], Callable[[], Any]] = {}
        self._adopted: dict[int, tuple[Any, Any]] = {}
        self._rebound: dict[Any, Any] = {}
        self._twins: dict[type, type] = {}
        self.namespace = _Module("gpufuse.array_api", lambda name: self.adopt(getattr(np, name)))

    def captures(self) -> Captures:
        return Captures(list(self._looks.values()))

    def adopt(self, item: Any) -> Any:
        """What the function sees in place of something from outside."""
        if id(item) not in self._adopted:
            self._adopted[id(item)] = item, self._stand_in(item)
        return self._adopted[id(item)][1]

    def _stand_in(self, item: Any) -> Any:
        kind = type(item)
        if kind is Tensor or (kind is np.ndarray and item.dtype.kind in "biufc"):
            return array_of(item)
        if kind is Model:
            return foreign.TracedModel(item)
        if is_generator(item):
            return foreign.Draws(item)
        if kind is types.ModuleType:
            return self._module(item)
        if any(item is each for each in (np.r_, np.c_, np.mgrid, np.ogrid)):
            return _Indexed(functools.partial(dispatch, kind.__getitem__, item))
        if item is np.broadcast:
            return _broadcast
        if not callable(item) or kind is np.ufunc:
            return item
        if item is len:
            return _length
        owner = getattr(item, "__self__", None)
        if owner is math or item is min or item is max:
            return functools.partial(_recorded, item)
        if is_generator(owner):
            return getattr(foreign.Draws(owner), item.__name__)
        if kind is types.MethodType and is_own(item):
            self._looks[id(item), ""] = lambda: owner
            return self.rebound(item)
        if isinstance(item, type):
            return _Converter if item.__name__ == "_array_converter" else item
        home = getattr(item, "__module__", None) or ""
        if home.startswith("numpy.random"):
            is_maker = item.__name__ == "default_rng"
            return (
                foreign.default_rng
                if is_maker
                else getattr(foreign.Draws(np.random), item.__name__)
            )
        if home.partition(".")[0] == "numpy" and hasattr(item, "__name__"):
            return functools.partial(dispatch, item)
        return self.rebound(item) if kind is types.FunctionType and is_own(item) else item

    def _module(self, module: types.ModuleType) -> Any:
        if module.__name__.partition(".")[0] in ("math", "numpy", "random"):
            return _Module(module.__name__, lambda name: self.adopt(getattr(module, name)))
        if not is_own(module):
            return module

        def look(name: str) -> Any:
            self._looks[id(module), name] = functools.partial(vars(module).get, name, _MISSING)
            return self.adopt(getattr(module, name))

        return _Module(module.__name__, look)

    def twin(self, kind: type) -> type:
        """For the copy of an argument: a subclass whose methods are rebound."""
        if kind.__module__ in ("builtins", "collections", "types"):
            return kind
        members: dict[str, Any] = {"__slots__": (), "__module__": kind.__module__}
        for name in dir(kind):
            member = inspect.getattr_static(kind, name)
            if type(member) is types.FunctionType and is_own(member):
                members[name] = self.rebound(member)
            elif not name.startswith("_") and not hasattr(member, "__get__"):
                self._looks[id(kind), name] = functools.partial(getattr, kind, name, _MISSING)
        twin: type = type(kind)(kind.__name__, (kind,), members)
        self._twins[twin] = kind
        return twin

    def original(self, kind: type) -> type:
        return self._twins.get(kind, kind)

    def rebound(self, function: Any) -> Any:
        if isinstance(function, types.MethodType):
            return types.MethodType(self.rebound(function.__func__), function.__self__)
        if not isinstance(function, types.FunctionType):
            return function
        if function not in self._rebound:
            self._rebind(function)
        return self._rebound[function]

    def _rebind(self, function: types.FunctionType) -> None:
        original, code = function.__globals__, function.__code__
        is_watched = not original.get("__name__", "").startswith("numpy.")
        assigned = _assigned(code) if is_watched else set()

        def look(name: str) -> Any:
            if name not in original:
                return self.adopt(vars(builtins)[name])
            if is_watched:
                self._looks[id(original), name] = functools.partial(original.get, name, _MISSING)
            return self.adopt(original[name])

        cells = dict(zip(code.co_freevars, function.__closure__ or ()))
        copies = {name: types.CellType() for name in cells if name not in assigned}
        sets_globals = not assigned.isdisjoint(code.co_names)
        for name in original.keys() & code.co_names if sets_globals else ():
            look(name)
        if is_watched and (function.__defaults__ or function.__kwdefaults__):
            self._looks[id(function), ""] = lambda: (function.__defaults__, function.__kwdefaults__)
        copy = self._rebound[function] = types.FunctionType(
            code,
            original if sets_globals else _Globals(look, original),
            function.__name__,
            function.__defaults__,
            tuple((cells | copies).values()),
        )
        copy.__kwdefaults__ = function.__kwdefaults__
        vars(copy).update(vars(function))
        for name, cell in copies.items():
            self._looks[id(cells[name]), name] = functools.partial(_content, cells[name])
            if (content := _content(cells[name])) is not _MISSING:
                cell.cell_contents = self.adopt(content)


def random_state() -> Any:
    """Changes if something that no scope reaches draws from NumPy's global generator."""
    if "numpy.random" not in sys.modules:
        return None
    return fingerprint(np.random.get_state())
