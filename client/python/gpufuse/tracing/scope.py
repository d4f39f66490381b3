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
from . import foreign, stand_ins
from .arguments import fingerprint, is_generator, is_own
from .array import Traced, array_of
from .dispatch import dispatch

_MISSING = object()


class _Globals(dict[str, Any]):
    def __init__(self, look: Callable[[str], Any], original: dict[str, Any]) -> None:
        super().__init__({key: item for key, item in original.items() if key.startswith("__")})
        self._look = look

    def __missing__(self, name: str) -> Any:
        return self._look(name)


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
        self.namespace = stand_ins.Module(
            "gpufuse.array_api", lambda name: self.adopt(getattr(np, name))
        )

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
            return stand_ins.Indexed(functools.partial(dispatch, kind.__getitem__, item))
        if item is np.broadcast:
            return stand_ins.broadcast
        if not callable(item) or kind is np.ufunc:
            return item
        if item is len:
            return stand_ins.length
        owner = getattr(item, "__self__", None)
        if owner is math or item is min or item is max:
            return functools.partial(stand_ins.recorded, item)
        if is_generator(owner):
            return getattr(foreign.Draws(owner), item.__name__)
        if kind is types.MethodType and is_own(item):
            self._looks[id(item), ""] = lambda: owner
            return self.rebound(item)
        if isinstance(item, type):
            return stand_ins.Converter if item.__name__ == "_array_converter" else item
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
            return stand_ins.Module(module.__name__, lambda name: self.adopt(getattr(module, name)))
        if not is_own(module):
            return module

        def look(name: str) -> Any:
            self._looks[id(module), name] = functools.partial(vars(module).get, name, _MISSING)
            return self.adopt(getattr(module, name))

        return stand_ins.Module(module.__name__, look)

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
