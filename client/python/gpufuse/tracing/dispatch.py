"""Chooses what serves a call of NumPy in a jitted function.

NumPy itself does, if nothing in the call is traced. Next comes an implementation of ours, of which
there is one for each function that NumPy writes in C. Most of the rest are Python, and are traced
like the user's own code, so their rules and their errors are NumPy's by construction.
"""

from __future__ import annotations

import inspect
import types
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from ..tensor import Tensor
from .memory import Stored
from .recording import current, refusal
from .symbols import Symbol, leaves, mapped, pinned

_Function = TypeVar("_Function", bound=Callable[..., Any])
IMPLEMENTATIONS: dict[Any, Callable[..., Any]] = {}
_ALIASING: set[Any] = set()


def source_of(function: Any) -> Any:
    """What is behind NumPy's dispatcher. Its own code may call that directly."""
    return getattr(function, "_implementation", function)


def implements(*functions: Any, aliases: bool = False) -> Callable[[_Function], _Function]:
    """One that `aliases` also serves arrays on the host, so that their views are known."""

    def register(implementation: _Function) -> _Function:
        for function in functions:
            IMPLEMENTATIONS[function] = IMPLEMENTATIONS[source_of(function)] = implementation
        _ALIASING.update(functions if aliases else ())
        return implementation

    return register


def is_traced(item: Any) -> bool:
    return type(item) is Tensor or (isinstance(item, Stored) and item.host is None)


def on_host(tree: Any) -> Any:
    return mapped(lambda item: item.host if isinstance(item, Stored) else item, pinned(tree))


def dispatch(function: Any, /, *positional: Any, **named: Any) -> Any:
    calls = current().calls
    calls.append(_name_of(function))
    try:
        return _serve(function, positional, named)
    finally:
        calls.pop()


def _name_of(function: Any) -> str:
    owner = getattr(function, "__self__", None)
    if isinstance(owner, np.ufunc):
        return f"np.{owner.__name__}.{function.__name__}".removesuffix(".__call__")
    module = getattr(function, "__module__", None) or ""
    prefix = module.replace("numpy", "np", 1) + "." if module.startswith("numpy") else ""
    return prefix + str(function.__name__)


def _serve(function: Any, positional: tuple[Any, ...], named: dict[str, Any]) -> Any:
    named.pop("like", None)
    items = leaves((positional, named))
    has_traced = any(map(is_traced, items))
    source = source_of(function)
    has_source = isinstance(source, types.FunctionType)
    owner = getattr(function, "__self__", None)
    is_ufunc = isinstance(owner, np.ufunc)
    ours = IMPLEMENTATIONS.get(getattr(np.ufunc, function.__name__) if is_ufunc else function)

    is_symbolic = Symbol in map(type, items) and (ours or has_source)
    if not (has_traced or is_symbolic or function in _ALIASING):
        result = function(*on_host(positional), **on_host(named))
        try:
            return _adopted(result, items)
        except _UnknownViewError:
            pass
    if ours:
        positional = (owner, *positional) if is_ufunc else positional
        try:
            return ours(*positional, **named)
        except TypeError:
            _check_arguments(ours, positional, named)
            raise
    if has_source:
        try:
            return current().scope.rebound(source)(*positional, **named)
        except AttributeError as error:
            raise refusal(f"gpufuse cannot trace {_name_of(function)}") from error
    raise refusal(f"gpufuse cannot trace {_name_of(function)}")


def _check_arguments(function: Any, positional: Any, named: Any) -> None:
    try:
        inspect.signature(function).bind(*positional, **named)
    except TypeError as error:
        raise refusal(f"gpufuse cannot trace it with these arguments ({error})") from None


class _UnknownViewError(Exception):
    pass


def _adopted(result: Any, given: list[Any]) -> Any:
    """NumPy's result, as arrays to which something traced may yet be written."""
    operands = [item for item in given if isinstance(item, Stored)]
    others = [item for item in given if type(item) is np.ndarray]

    def adopt(item: Any) -> Any:
        if type(item) is not np.ndarray or item.dtype.kind not in "biufc":
            return item
        for operand in operands:
            if item is operand.host:
                return operand
        if any(np.may_share_memory(item, operand.host) for operand in operands):
            raise _UnknownViewError
        if any(np.may_share_memory(item, other) for other in others):
            return current().scope.adopt(item)
        return current().scope.array(item)

    return mapped(adopt, result)
