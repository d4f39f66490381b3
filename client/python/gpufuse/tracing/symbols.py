"""Numbers that differ from call to call: sizes, float arguments, and what Python makes of them.

Arithmetic on a Symbol is recorded as a step, which the host repeats for each new call. Where Python
looks at one (a comparison, `range`, `math.sqrt`) it sees the value at hand, and that leaves a
guard. A trace serves every call that passes its guards.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Slot(NamedTuple):
    """Stands for a step's result, where no Symbol may be kept."""

    place: int


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    """Applies a function to everything in nested tuples, lists, dicts and slices."""
    kind = type(tree)
    if kind is tuple or kind is list:
        return kind([mapped(function, item) for item in tree])
    if kind is dict:
        return {key: mapped(function, item) for key, item in tree.items()}
    if kind is slice:
        return slice(*mapped(function, (tree.start, tree.stop, tree.step)))
    return function(tree)


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    mapped(found.append, tree)
    return found


def slotted(tree: Any) -> Any:
    return mapped(lambda item: Slot(item.slot) if type(item) is Symbol else item, tree)


def filled(tree: Any, values: list[Any]) -> Any:
    return mapped(lambda item: values[item.place] if type(item) is Slot else item, tree)


def pinned(tree: Any) -> Any:
    """Plain numbers in place of symbols, at the price of a trace for each value."""
    return mapped(lambda item: item.pin() if type(item) is Symbol else item, tree)


def at_hand(tree: Any) -> Any:
    """For messages, and for what does not depend on the value."""
    return mapped(lambda item: item.at_hand if type(item) is Symbol else item, tree)


def is_number(value: Any) -> bool:
    return type(value) is Symbol or issubclass(type(value), int | float | complex | np.generic)


class Formulas:
    """The steps of one trace. The first slot holds the call itself."""

    def __init__(self, call: Any) -> None:
        self.steps: list[tuple[Any, tuple[Any, ...]]] = [(None, ())]
        self.values: list[Any] = [call]
        self.call = Symbol(self, 0, call)
        self._types: list[type] = [type(call)]
        self._guards: dict[int, str] = {}  # by text, which tells -0.0 from 0.0, and NaN is NaN
        self._known: dict[Any, Symbol] = {}

    def apply(self, function: Callable[..., Any], *operands: Any) -> Any:
        stored = slotted(operands)
        key = function, *(repr(o) if is_number(o) or type(o) is Slot else id(o) for o in stored)
        if key not in self._known:
            value = function(*filled(stored, self.values))
            self._known[key] = Symbol(self, len(self.steps), value)
            self.steps.append((function, stored))
            self.values.append(value)
            self._types.append(type(value))
        return self._known[key]

    def guard(self, symbol: Symbol) -> None:
        self._guards[symbol.slot] = repr(symbol.at_hand)

    def finish(self) -> None:
        """Lets go of the call that was traced."""
        self.values = []
        self.call.at_hand = None
        self._known.clear()

    def evaluate(self, values: list[Any]) -> bool:
        """Extends `values`, which holds a call. False if the trace does not serve that call."""
        for slot, (function, operands) in enumerate(self.steps[1:], 1):
            try:
                value = function(*filled(operands, values))
            except (ArithmeticError, ValueError):
                return False  # a new trace meets it again, at the user's line
            if type(value) is not self._types[slot]:
                return False
            if slot in self._guards and self._guards[slot] != repr(value):
                return False
            values.append(value)
        return True


def _arithmetic(function: Any, reflected: bool = False) -> Any:
    def method(self: Symbol, other: Any) -> Any:
        if type(other) is np.ndarray:
            return function(other, self.pin()) if reflected else function(self.pin(), other)
        if not is_number(other):
            return NotImplemented
        if type(other) is int and type(self.at_hand) is int:
            if function is operator.add or (function is operator.sub and not reflected):
                return self._shifted(function(0, other))
            if other == 1 and (
                function is operator.mul or (function is operator.floordiv and not reflected)
            ):
                return self
        return self.formulas.apply(function, *((other, self) if reflected else (self, other)))

    return method


def _both(function: Any) -> tuple[Any, Any]:
    return _arithmetic(function), _arithmetic(function, reflected=True)


def _comparison(function: Any) -> Any:
    def method(self: Symbol, other: Any) -> Any:
        return pinned(_arithmetic(function)(self, other))

    return method


def _recorded(function: Any) -> Any:
    return lambda self, *more: self.formulas.apply(function, self, *more)


def _looking(function: Any) -> Any:
    return lambda self, *more, **options: function(self.pin(), *more, **options)


class Symbol:
    """It passes for the number that it stands for, with `isinstance` too."""

    __slots__ = ("at_hand", "formulas", "slot")

    def __init__(self, formulas: Formulas, slot: int, value: Any) -> None:
        self.formulas, self.slot, self.at_hand = formulas, slot, value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.at_hand)

    def pin(self) -> Any:
        self.formulas.guard(self)
        return self.at_hand

    def _shifted(self, offset: int) -> Any:
        """One form for a size plus a number, so that equal lengths are mostly the same symbol."""
        function, operands = self.formulas.steps[self.slot]
        base = self
        if function is operator.add and type(operands[1]) is int:
            place = operands[0].place
            base = Symbol(self.formulas, place, self.formulas.values[place])
            offset += operands[1]
        return self.formulas.apply(operator.add, base, offset) if offset else base

    __add__, __radd__ = _both(operator.add)
    __sub__, __rsub__ = _both(operator.sub)
    __mul__, __rmul__ = _both(operator.mul)
    __truediv__, __rtruediv__ = _both(operator.truediv)
    __floordiv__, __rfloordiv__ = _both(operator.floordiv)
    __mod__, __rmod__ = _both(operator.mod)
    __pow__, __rpow__ = _both(operator.pow)
    __lshift__, __rlshift__ = _both(operator.lshift)
    __rshift__, __rrshift__ = _both(operator.rshift)
    __and__, __rand__ = _both(operator.and_)
    __or__, __ror__ = _both(operator.or_)
    __xor__, __rxor__ = _both(operator.xor)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __neg__, __pos__, __invert__ = map(_recorded, (operator.neg, operator.pos, operator.invert))
    __abs__, __round__ = _recorded(abs), _recorded(round)
    __floor__, __ceil__, __trunc__ = map(_recorded, (math.floor, math.ceil, math.trunc))
    __index__, __int__, __float__ = map(_looking, (operator.index, int, float))
    __complex__, __hash__, __array__ = map(_looking, (complex, hash, np.array))
    __repr__, __str__, __format__ = map(_looking, (repr, str, format))

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    def __bool__(self) -> bool:
        return bool(self.formulas.apply(bool, self).pin())

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        found = getattr(self.at_hand, name)
        if name not in ("dtype", "ndim", "shape", "size"):
            self.pin()
        return found

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        if (
            method == "__call__"
            and ufunc.nout == 1
            and not options
            and all(map(is_number, operands))
        ):
            return self.formulas.apply(ufunc, *operands)
        given = operands + options.get("out", ())
        if all(is_number(each) or type(each) in (np.ndarray, list, tuple) for each in given):
            return getattr(ufunc, method)(*pinned(operands), **pinned(options))
        return NotImplemented  # a traced array will take it
