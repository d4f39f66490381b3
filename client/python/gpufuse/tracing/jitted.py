"""`jit`: finds or makes the trace that serves a call, and runs it."""

from __future__ import annotations

import functools
import os
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from ..connection import Connection, connect
from ..errors import Error
from ..model import Model
from ..tensor import Tensor
from . import arguments, boundary
from .program import Launch, Program, Shortcut, SurpriseError
from .recording import Call
from .trace import active

_MOST_TRACES = 64
_MOST_LAUNCHES = 1024


@functools.cache
def _default_connection(_process: int) -> Connection:
    return connect(start=True)


def _outline(positional: Any, named: Any) -> tuple[Any, list[Tensor]]:
    """A quick key for a call of whole, distinct tensors and plain numbers; None for any other."""
    marks: list[Any] = [*named]
    tensors: list[Tensor] = []
    for item in (*positional, *named.values()) if named else positional:
        kind = type(item)
        if kind is Tensor and item._whole is None:
            link = item.connection
            marks.append((item.dtype, item.shape, item._address is None, link, link._generation))
            tensors.append(item)
        elif kind is float or kind is int or kind is bool or kind is str or item is None:
            marks.append((repr(item),))
        else:
            return None, tensors
    is_distinct = len(tensors) < 2 or len(set(map(id, tensors))) == len(tensors)
    return tuple(marks) if is_distinct else None, tensors


class Jitted:
    def __init__(self, function: Callable[..., Any], connection: Connection | None) -> None:
        if np.lib.NumpyVersion(np.__version__) < "2.0.0":
            raise Error(f"jit follows NumPy 2, and this is {np.__version__}", "unsupported")
        functools.update_wrapper(self, function)
        arguments.claim(function)
        self._bound: tuple[Any, ...] = ()
        if isinstance(function, types.MethodType):  # its object is an argument like any other
            self._bound, function = (function.__self__,), function.__func__
        self._function = function
        self._connection = connection
        self._programs: list[tuple[Any, Program]] = []  # the latest first
        self._launches: dict[Any, Launch] = {}
        self._shortcuts: dict[Any, Shortcut] = {}

    def __get__(self, instance: Any, _: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, /, *positional: Any, **named: Any) -> Any:
        positional = self._bound + positional
        if recording := active.get():
            return recording.scope.rebound(self._function)(*positional, **named)
        outline, tensors = _outline(positional, named)
        shortcut = self._shortcuts.get(outline)
        if shortcut and shortcut.holds():
            try:
                return shortcut.run(tensors)
            except Error:
                self._shortcuts.pop(outline, None)  # the long way meets it again, and explains it
        call, key = self._describe(positional, named)
        try:
            return self._serve(call, key, outline, positional, named)
        except Error as error:
            if error.code == "connection":  # so that the next call finds a restarted daemon
                _default_connection.cache_clear()
            raise

    def model(self, /, *positional: Any, **named: Any) -> tuple[Model, dict[str, Any]]:
        """The model that runs for these arguments, and its inputs, to explain or tune it."""
        positional = self._bound + positional
        call, key = self._describe(positional, named)
        part = self._program(call, key, positional, named).part
        return part.model(call.connection), part.inputs(call)

    def _describe(self, positional: Any, named: Any) -> tuple[Call, Any]:
        call, describe = Call(), arguments.describe
        seen: dict[int, int] = {}
        key = [describe(item, call, seen) for item in positional]
        if named:
            key.append(tuple((name, describe(item, call, seen)) for name, item in named.items()))
        connection = self._connection
        if connection is None:
            for array in call.arrays:
                if type(array) is Tensor:
                    connection = array.connection
                    break
            else:
                connection = _default_connection(os.getpid())
        call.connection = connection
        return call, (connection, connection._generation, *key)

    def _serve(self, call: Call, key: Any, outline: Any, positional: Any, named: Any) -> Any:
        shapes = key, *[array.shape for array in call.arrays]
        launch = self._launches.get(shapes)
        if not (launch and launch.numbers == repr(call.numbers) and launch.program.captures.hold()):
            launch = Launch(self._program(call, key, positional, named), call)
            if call.is_repeatable:
                if len(self._launches) >= _MOST_LAUNCHES:
                    self._launches.clear()
                self._launches[shapes] = launch
        try:
            returned = launch.run(call)
            if outline and (shortcut := launch.shortcut(call)):
                if len(self._shortcuts) >= _MOST_LAUNCHES:
                    self._shortcuts.clear()
                self._shortcuts[outline] = shortcut
            return returned
        except SurpriseError:
            call.is_careful = True
        try:
            return Launch(self._program(call, key, positional, named), call).run(call)
        except SurpriseError as surprise:
            failure = surprise.__cause__ or surprise
        call.seeks_fault = True
        boundary.record(self._function, call, positional, named, is_symbolic=False)
        raise failure

    def _program(self, call: Call, key: Any, positional: Any, named: Any) -> Program:
        for known, program in self._programs:
            if known == key and program.captures.hold():
                call.begin([call])
                if program.formulas.evaluate(call.values):
                    return program
        program = self._trace(call, positional, named)
        self._programs = [(key, program), *self._programs[: _MOST_TRACES - 1]]
        return program

    def _trace(self, call: Call, positional: Any, named: Any) -> Program:
        """What fails with symbols or assumptions may work without; if not, its error is plainer."""
        try:
            return boundary.record(self._function, call, positional, named, is_symbolic=True)
        except Exception:
            call.is_careful = True
        return boundary.record(self._function, call, positional, named, is_symbolic=False)
