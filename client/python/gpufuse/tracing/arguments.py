"""Takes apart the nested things that go into a jitted function, and come out of it."""

from __future__ import annotations

import collections
import os
import sys
import types
from collections.abc import Hashable
from typing import Any

import numpy as np

from .._flights import writers
from ..errors import Error
from ..tensor import Tensor
from .recording import Call
from .trace import elementwise

MOST_NUMBERS_AS_INPUTS = 64  # in one list; a longer one is fixed in the trace
_PLAIN = frozenset([int, bool, str, bytes, type(None), type(...), range])
_MAPPINGS = dict, collections.OrderedDict
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_own_packages = {"__main__"}  # with the packages of jitted functions, wherever they are installed


def claim(function: Any) -> None:
    _own_packages.add((getattr(function, "__module__", None) or "").partition(".")[0])


def is_own(item: Any) -> bool:
    """Whether a module, class or function is the user's, and not a library's."""
    name = item.__name__ if isinstance(item, types.ModuleType) else item.__module__ or ""
    package = name.partition(".")[0]
    if package in ("gpufuse", "numpy"):
        return False
    if package in _own_packages or name not in sys.modules:
        return True
    file = getattr(sys.modules[name], "__file__", None)
    return bool(file and "-packages" not in file and not file.startswith(_STANDARD_LIBRARY))


def is_generator(item: Any) -> bool:
    kind = type(item)
    return kind.__name__ in ("Generator", "RandomState", "Random") and "random" in kind.__module__


def _is_record(kind: type) -> bool:
    bases = (base for base in kind.__mro__[:-1] if base.__name__ not in ("ABC", "Generic"))
    return kind is types.SimpleNamespace or (kind is not object and all(map(is_own, bases)))


def children(item: Any) -> dict[Any, Any] | None:
    """What a container or an object of the user's holds; None for anything else."""
    kind = type(item)
    if kind is list or kind is tuple or (issubclass(kind, tuple) and hasattr(kind, "_make")):
        return dict(enumerate(item))
    if kind in _MAPPINGS:
        return dict(item)
    if kind in _PLAIN or not _is_record(kind):
        return None
    state: Any = object.__getstate__(item)
    return (state[0] or {}) | state[1] if type(state) is tuple else dict(state or {})


def is_mutable(kind: type) -> bool:
    return not issubclass(kind, tuple)


def rebuilt(kind: Any, held: dict[Any, Any]) -> Any:
    if not is_mutable(kind):
        return getattr(kind, "_make", tuple)(held.values())
    item = kind.__new__(kind)
    refill(item, held)
    return item


def refill(item: Any, held: dict[Any, Any]) -> None:
    if type(item) is list:
        item[:] = held.values()
    elif type(item) in _MAPPINGS:
        item.clear()
        item.update(held)
    else:
        for name in (children(item) or {}).keys() - held.keys():
            object.__delattr__(item, name)
        for name, child in held.items():
            object.__setattr__(item, name, child)


def is_input_number(item: Any) -> bool:
    return type(item) is float or type(item) is complex or isinstance(item, np.inexact)


def is_array(item: Any) -> bool:
    return isinstance(item, Tensor) or hasattr(type(item), "__dlpack__")


def is_long_list(item: Any) -> bool:
    is_long = type(item) in (list, tuple) and len(item) > MOST_NUMBERS_AS_INPUTS
    return is_long and {int, float, bool}.issuperset(map(type, item))


def _fixed(item: Any) -> Any:
    """Numbers go by their text, since 1 == 1.0 == True and 0.0 == -0.0."""
    by_text = isinstance(item, float | complex | np.generic) or not isinstance(item, Hashable)
    return type(item), repr(item) if by_text or is_long_list(item) else item


def describe(item: Any, call: Call, seen: dict[int, int]) -> Any:
    """What a trace may rely on. All that may vary is added to `call`."""
    kind = type(item)
    if kind is float:
        call.numbers.append(item)
        return kind
    if kind in _PLAIN:
        return kind, item
    if id(item) in seen:
        return seen[id(item)]
    if kind is Tensor:
        seen[id(item)] = len(seen)
        call.arrays.append(item)
        return item.dtype, len(item.shape), item._is_dense, item._address is None
    if is_input_number(item):
        call.numbers.append(item)
        return kind
    if is_array(item):
        seen[id(item)] = len(seen)
        array = elementwise(item)
        call.arrays.append(array)
        return kind, array.dtype, array.ndim, array.flags.c_contiguous, array.flags.writeable
    if is_generator(item):
        call.generators.append(item)
        return kind
    held = None if is_long_list(item) else children(item)
    if held is None:
        if hasattr(kind, "__array__") and not isinstance(item, np.generic):
            raise Error(f"a {kind.__name__} is no ndarray; pass np.asarray() of it", "unsupported")
        return _fixed(item)
    if is_mutable(kind):
        seen[id(item)] = len(seen)
        call.containers.append(item)
    return kind, *[(key, describe(child, call, seen)) for key, child in held.items()]


def fingerprint(item: Any, within: tuple[int, ...] = ()) -> Any:
    """Equal for as long as the item means the same. One that cannot change is its own."""
    if isinstance(item, np.ndarray):
        writers.settle(item)
        return item.dtype, item.shape, item.tobytes()
    if is_input_number(item):
        return _fixed(item)
    held = None if id(item) in within or is_long_list(item) else children(item)
    if held is not None:
        inner = (*within, id(item))
        return type(item), *[(key, _mark(child, inner)) for key, child in held.items()]
    return item if isinstance(item, Hashable) else _fixed(item)


def _mark(item: Any, within: tuple[int, ...]) -> Any:
    if id(item) in within:
        return within.index(id(item))
    mark = fingerprint(item, within)
    return mark if mark is not item or type(item) in _PLAIN else _Identity(item)


class _Identity:
    def __init__(self, item: Any) -> None:
        self.item = item

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.item is self.item
