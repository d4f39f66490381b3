"""NumPy's aliasing, over immutable values.

An array either owns a value, which a write replaces, or is a view: it reads by applying a function
to its parent's value, and writes by giving the parent a new one. Until something traced is written
to it, an array that depends on no argument is a real one on the host, and NumPy itself serves it.
"""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._dtypes import Array
from . import values
from .recording import refusal
from .symbols import Symbol, at_hand, leaves

_UNSURE = "whether this reshaped array is a view depends on how NumPy lays it out; .copy() it"


class Layout(enum.IntEnum):
    """What is sure of an array's strides, which decide whether a reshape copies."""

    UNKNOWN = 0
    ORDERED = 1  # they descend, so NumPy's results from it are dense
    DENSE = 2


class View(NamedTuple):
    function: Callable[..., Any]  # with `arguments`, makes the same view of a real array
    arguments: tuple[Any, ...]
    get: Callable[[Any], Any]
    put: Callable[[Any, Any], Any] | None  # from the parent's old value and the view's new one
    is_sure: bool = True


def layout_of(array: Array) -> Layout:
    return Layout.DENSE if array.flags.c_contiguous else Layout.UNKNOWN


class Stored:
    """An array without its methods."""

    def __init__(self, content: Any, layout: Layout = Layout.DENSE, is_scalar: bool = False):
        on_host = type(content) is np.ndarray
        self._host: Any = content if on_host else None
        self._value: Any = None if on_host else content
        self._parent: Stored | None = None
        self._view: Any = None
        self._writes = 0  # of an owner; of a view, those that its owner had had when it was made
        self._shape: values.Shape = content.shape
        self._dtype = content.dtype
        self.layout = layout_of(content) if on_host else layout
        self.is_scalar = is_scalar
        self.is_writable: bool = content.flags.writeable if on_host else True

    @property
    def shape(self) -> values.Shape:
        return self._shape

    @property
    def dtype(self) -> Any:
        return self._dtype

    @property
    def ndim(self) -> int:
        return len(self._shape)

    @property
    def owner(self) -> Stored:
        return self if self._parent is None else self._parent.owner

    @property
    def views(self) -> list[View]:
        """What leads from the owner to this array."""
        return [] if self._parent is None else [*self._parent.views, self._view]

    @property
    def is_written(self) -> bool:
        return self.owner._writes > 0

    @property
    def host(self) -> Any:
        """The real array, if there is one."""
        return None if self.is_written else self._host

    @property
    def value(self) -> Any:
        if self.host is not None:
            return values.constant(self.host)
        if self._parent is None:
            return self._value
        if not self._view.is_sure and self._writes != self.owner._writes:
            raise refusal(_UNSURE)
        return self._view.get(self._parent.value)

    def write(self, value: Any) -> None:
        """The value has this array's type, and broadcasts to its shape."""
        if not self.is_writable:
            raise ValueError(
                "assignment destination is read-only (under jit, so is an array that is captured)"
            )
        if values.broadcast_shapes(self.shape, value.shape) != self.shape:
            shapes = at_hand(value.shape), at_hand(self.shape)
            raise ValueError("could not broadcast from shape {} into shape {}".format(*shapes))
        value = values.expand(value, self.shape)
        if self._parent is None:
            self._value = value
            self._writes += 1
        elif not self._view.is_sure:
            raise refusal(_UNSURE)
        elif type(value) is values.Pair or value.name != self.value.name:  # as after `x[i] += y`
            self._parent.write(self._view.put(self._parent.value, value))

    def doubt(self) -> None:
        """This view may be a copy."""
        self._view = self._view._replace(is_sure=False)

    def viewed(self, view: View, layout: Layout) -> Any:
        if self.is_scalar:
            return type(self)(view.get(self.value))
        if self.host is not None and Symbol not in map(type, leaves(view.arguments)):
            child = type(self)(view.function(self.host, *view.arguments))
            if not np.may_share_memory(child.host, self.host):
                return child
            view = view._replace(is_sure=True)
        else:
            child = type(self)(view.get(self.value), layout)
        child._parent, child._view, child._writes = self, view, self.owner._writes
        child.is_writable = self.is_writable and view.put is not None
        return child
