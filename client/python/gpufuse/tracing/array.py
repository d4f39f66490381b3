"""What a function computes with under `jit`: arrays with NumPy's methods and operators."""

from __future__ import annotations

import operator
import sys
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..tensor import Tensor
from . import values
from .dispatch import dispatch, is_traced, on_host
from .memory import Layout, Stored
from .recording import current, refusal
from .symbols import Symbol, at_hand, leaves
from .trace import elementwise

_BRANCH = (
    "Python cannot branch on a traced array, whose elements are not known yet; choose with "
    "np.where(condition, a, b), or return the condition and branch outside"
)
_NO_ELEMENTS = (
    "a traced array has no elements yet, so {}. Keep to NumPy's functions, or return the array. "
    "An array from elsewhere is indexed by np.take(table, indices), and can be written once "
    "np.array() has copied it"
)


def _forward(ufunc: Any) -> Any:
    return lambda *operands: dispatch(ufunc.__call__, *operands)


def _operators(ufunc: Any) -> tuple[Any, Any, Any]:
    def in_place(self: Traced, other: Any) -> Any:
        return dispatch(ufunc.__call__, self, other, **({} if self.is_scalar else {"out": (self,)}))

    return _forward(ufunc), lambda self, other: dispatch(ufunc.__call__, other, self), in_place


def _method(function: Any) -> Any:
    return lambda self, *more, **options: dispatch(function, self, *more, **options)


def _needing_elements(function: Any, reason: str) -> Any:
    def method(self: Traced, *more: Any, **options: Any) -> Any:
        if self.host is None:
            raise refusal(reason)
        return function(self.host, *more, **options)

    return method


def _number(function: Any) -> Any:
    return _needing_elements(function, _NO_ELEMENTS.format("it cannot become a Python number"))


def _is_numpy_asking() -> bool:
    return bool(sys._getframe(2).f_globals.get("__name__", "").startswith("numpy."))


def _lent(array: Any, dtype: Any = None, copy: bool | None = None) -> Any:
    view = array.view()
    view.flags.writeable = False
    return np.array(view, dtype, copy=copy)


class Traced(Stored):
    """It passes for an ndarray or a NumPy scalar, with `isinstance` too."""

    device = "cpu"
    __hash__ = None  # type: ignore[assignment]

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self.dtype.type if self.is_scalar else np.ndarray

    __add__, __radd__, __iadd__ = _operators(np.add)
    __sub__, __rsub__, __isub__ = _operators(np.subtract)
    __mul__, __rmul__, __imul__ = _operators(np.multiply)
    __truediv__, __rtruediv__, __itruediv__ = _operators(np.divide)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators(np.floor_divide)
    __mod__, __rmod__, __imod__ = _operators(np.remainder)
    __divmod__, __rdivmod__ = _operators(np.divmod)[:2]
    _power, __rpow__, __ipow__ = _operators(np.power)
    __matmul__, __rmatmul__, __imatmul__ = _operators(np.matmul)
    __lshift__, __rlshift__, __ilshift__ = _operators(np.left_shift)
    __rshift__, __rrshift__, __irshift__ = _operators(np.right_shift)
    __and__, __rand__, __iand__ = _operators(np.bitwise_and)
    __or__, __ror__, __ior__ = _operators(np.bitwise_or)
    __xor__, __rxor__, __ixor__ = _operators(np.bitwise_xor)
    __lt__, __le__, __eq__ = map(_forward, (np.less, np.less_equal, np.equal))
    __gt__, __ge__, __ne__ = map(_forward, (np.greater, np.greater_equal, np.not_equal))
    __neg__, __pos__ = map(_forward, (np.negative, np.positive))
    __abs__, __invert__ = map(_forward, (np.absolute, np.invert))
    __getitem__, __setitem__ = _method(operator.getitem), _method(operator.setitem)

    def __pow__(self, exponent: Any) -> Any:
        is_square = type(exponent) is int and exponent == 2 and not self.is_scalar
        return np.square(self) if is_square else self._power(exponent)

    def __bool__(self) -> bool:
        """NumPy's own code branches on data to raise and warn, which it seldom has to."""
        if self.host is not None:
            return bool(self.host)
        if not _is_numpy_asking() or self.size != 1:
            raise refusal(_BRANCH)
        return bool(values.measure(values.reshape(value_of(self, bool), ()), likely=0))

    __int__, __float__, __complex__, __index__ = map(_number, (int, float, complex, operator.index))
    __contains__ = _number(operator.contains)
    item, tolist = _number(np.ndarray.item), _number(np.ndarray.tolist)
    __array__ = _needing_elements(_lent, _NO_ELEMENTS.format("it cannot become an ndarray"))

    sum, prod, mean, var, std = map(_method, (np.sum, np.prod, np.mean, np.var, np.std))
    max, min, argmax, argmin = map(_method, (np.max, np.min, np.argmax, np.argmin))
    any, all, cumsum, cumprod = map(_method, (np.any, np.all, np.cumsum, np.cumprod))
    round, dot, trace, diagonal = map(_method, (np.round, np.dot, np.trace, np.diagonal))
    take, repeat, nonzero, choose = map(_method, (np.take, np.repeat, np.nonzero, np.choose))
    argsort, argpartition = _method(np.argsort), _method(np.argpartition)
    searchsorted, clip = _method(np.searchsorted), _method(np.clip)
    ravel, squeeze, swapaxes = map(_method, (np.ravel, np.squeeze, np.swapaxes))
    T, mT = property(_method(np.transpose)), property(_method(np.matrix_transpose))
    real = property(_method(np.real), lambda self, new: self.real.__setitem__(..., new))
    imag = property(_method(np.imag), lambda self, new: self.imag.__setitem__(..., new))

    @property
    def shape(self) -> values.Shape:
        return self._shape

    @shape.setter
    def shape(self, shape: Any) -> None:
        if not _is_numpy_asking():  # which does it only to arrays that it has just made
            raise refusal("gpufuse cannot set an array's shape; use reshape")
        before = Traced.__new__(Traced)
        vars(before).update(vars(self))
        vars(self).update(vars(before.reshape(shape)))

    @property
    def flags(self) -> Any:
        if not _is_numpy_asking():  # which only chooses a layout by them
            raise refusal("gpufuse cannot trace ndarray.flags")
        is_dense, may_be_fortran = self.layout is Layout.DENSE, self.ndim > 1 and not self.layout
        return types.SimpleNamespace(
            contiguous=is_dense,
            c_contiguous=is_dense,
            f_contiguous=may_be_fortran,
            fnc=may_be_fortran,
            writeable=self.is_writable,
        )

    @property
    def size(self) -> Any:
        return values.count(self.shape)

    @property
    def itemsize(self) -> Any:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> Any:
        return self.size * self.itemsize

    @property
    def strides(self) -> Any:
        if self.layout is not Layout.DENSE or self.size == 0:
            raise refusal("the strides of this array are not known; .copy() it")
        return tuple(values.count(self.shape[n + 1 :]) * self.itemsize for n in range(self.ndim))

    def __round__(self, digits: int | None = None) -> Any:
        return _number(round)(self) if digits is None else np.round(self, digits)

    def length(self) -> Any:
        if not self.shape:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    def __len__(self) -> int:
        return int(self.length())

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        return f"<traced {self.dtype}{list(at_hand(self.shape))}>"

    def reshape(self, *shape: Any, **options: Any) -> Any:
        return dispatch(np.reshape, self, shape[0] if len(shape) == 1 else shape, **options)

    def transpose(self, *axes: Any) -> Any:
        is_list = len(axes) == 1 and not isinstance(axes[0], int)
        return dispatch(np.transpose, self, axes[0] if is_list else axes or None)

    def astype(
        self,
        dtype: Any,
        order: str = "K",
        casting: Any = "unsafe",
        subok: bool = True,
        copy: Any = True,
    ) -> Any:
        dtype = np.dtype(dtype)
        if not np.can_cast(self.dtype, dtype, casting):
            raise TypeError(f"Cannot cast from {self.dtype!r} to {dtype!r} by the rule {casting!r}")
        if not copy and dtype == self.dtype and (order in "KA" or self._is_laid_out(order)):
            return self
        if self.host is not None:
            return Traced(self.host.astype(dtype, order))
        is_dense = order == "C" or self.ndim < 2 or (order != "F" and self.layout)
        layout = Layout.DENSE if is_dense else Layout.UNKNOWN
        return Traced(values.cast(self.value, dtype), layout, self.is_scalar)

    def _is_laid_out(self, order: str) -> bool:
        return self.layout is Layout.DENSE and (order == "C" or self.ndim < 2)

    def copy(self, order: str = "C") -> Any:
        return self.astype(self.dtype, order)

    def __copy__(self, _: Any = None) -> Any:
        return self.copy("K")

    __deepcopy__ = __copy__

    def flatten(self, order: str = "C") -> Any:
        return self.ravel(order).copy()

    def conj(self) -> Any:
        return np.conjugate(self) if self.dtype.kind == "c" else self

    conjugate = conj

    def compress(self, condition: Any, axis: Any = None, out: Any = None) -> Any:
        return self.take(dispatch(np.nonzero, condition)[0], axis, out)

    def fill(self, number: Any) -> None:
        self[...] = number

    def sort(self, axis: int = -1, *more: Any, **options: Any) -> None:
        self[...] = np.sort(self, axis, *more, **options)

    def partition(self, kth: Any, axis: int = -1, *more: Any, **options: Any) -> None:
        self[...] = np.partition(self, kth, axis, *more, **options)

    def to_device(self, device: Any, /, *, stream: Any = None) -> Any:
        return self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"'numpy.ndarray' object has no attribute {name!r}")
        if self.host is None:
            raise refusal(f"gpufuse cannot trace ndarray.{name}")
        return getattr(_lent(self.host), name)

    def __array_namespace__(self, *, api_version: str | None = None) -> Any:
        return current().scope.namespace

    def __array_function__(self, function: Any, _: Any, positional: Any, named: Any) -> Any:
        return dispatch(function, *positional, **named)

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        return dispatch(getattr(ufunc, method), *operands, **options)


def _tensor_itself(tensor: Tensor) -> Tensor:
    return tensor


def array_of(item: Any, dtype: Any = None) -> Any:
    """What np.asarray makes of an operand."""
    if type(item) is Symbol:
        dtype = np.asarray(item.at_hand, dtype).dtype
        return Traced(values.scalar(item, dtype), is_scalar=True)
    if type(item) is Tensor:
        recording = current()
        name = recording.feed(
            recording.formulas.apply(_tensor_itself, item), item.dtype, len(item.shape)
        )
        item = Traced(values.Value(name, item.dtype, item.shape))
        item.is_writable = False
    elif type(item) in (list, tuple) and any(
        type(o) is Symbol or is_traced(o) for o in leaves(item)
    ):
        item = np.stack([array_of(part, dtype) for part in item])
    elif type(item) is np.ndarray:
        item = Traced(_lent(elementwise(item)))  # others may hold it, and would miss a write
    elif type(item) is not Traced:
        elementwise(on_host(item))
        item = Traced(np.array(on_host(item), dtype))
    return item if dtype is None else item.astype(dtype, copy=False)


def value_of(item: Any, dtype: Any = None) -> Any:
    return array_of(item, dtype).value


def result(value: Any, *operands: Any, out: Any = None, casting: Any = "same_kind") -> Any:
    """A new array, or a scalar, as NumPy's functions return; or `out`, written."""
    if out is None:
        is_dense = len(value.shape) < 2 or all(
            o.layout or o.ndim < 2 for o in operands if type(o) is Traced
        )
        return Traced(value, Layout.DENSE if is_dense else Layout.UNKNOWN, not value.shape)
    if not np.can_cast(value.dtype, out.dtype, casting):
        raise TypeError(f"Cannot cast from {value.dtype!r} to {out.dtype!r} by {casting!r}")
    target(out).write(values.cast(value, out.dtype))
    return out


def target(array: Any) -> Any:
    if type(array) is np.ndarray:
        raise refusal("a traced value cannot go into an array from elsewhere; np.array() copies it")
    if type(array) is not Traced or array.is_scalar:
        raise TypeError(f"a {array.__class__.__name__} cannot be written to")
    return array
