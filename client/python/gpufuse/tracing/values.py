"""Immutable tensors of known type and shape, and the operators on them that all else is made of.

Arithmetic here is the workload's, between equal types. A complex value is a Pair of real ones.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from .._dtypes import Array, DType
from .._native import MAX_RANK
from .recording import current, refusal, user_line
from .symbols import Slot, Symbol, at_hand
from .trace import type_name

Shape: TypeAlias = tuple[Any, ...]  # of integers and symbols
BOOL, INDEX, F32, F64 = (np.dtype(code) for code in ("?", "i8", "f4", "f8"))
_TESTS = ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsNaN", "IsInf")


def kind_of(dtype: DType) -> str:
    return "f" if dtype.name == "bfloat16" else dtype.kind


def working(dtype: DType) -> DType:
    """NumPy computes halves in f32, and rounds after each call."""
    return F32 if kind_of(dtype) == "f" and dtype.itemsize == 2 else dtype


def part_type(dtype: DType) -> DType:
    return np.dtype(f"f{dtype.itemsize // 2}")


def check_type(dtype: DType) -> None:
    if kind_of(dtype) not in "biufc" or dtype.itemsize > (16 if dtype.kind == "c" else 8):
        raise refusal(f"gpufuse has no type for {dtype}")


def _operator(op: str, for_bool: str = "", reflected: bool = False) -> Any:
    def method(self: Value, *others: Any) -> Any:
        name = for_bool if for_bool and self.dtype == BOOL else op
        return apply(name, *others, self) if reflected else apply(name, self, *others)

    return method


class Value:
    __slots__ = ("dtype", "name", "number", "recording", "shape", "sorting")
    __array_ufunc__ = None

    def __init__(self, name: str, dtype: DType, shape: Sequence[Any]) -> None:
        if len(shape) > MAX_RANK:
            raise refusal(f"this needs {len(shape)} axes, and a tensor has at most {MAX_RANK}")
        self.name, self.dtype, self.shape = name, dtype, tuple(shape)
        self.number: Any = None  # if it is a literal
        self.sorting: Any = None  # if it is a result of `top`: its operands, and which
        self.recording = current()
        if dtype == F64 and name not in self.recording.uses_of_f64:
            self.recording.uses_of_f64[name] = user_line()

    __add__, __radd__ = _operator("Add", "Or"), _operator("Add", "Or", True)
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", reflected=True)
    __mul__, __rmul__ = _operator("Mul", "And"), _operator("Mul", "And", True)
    __truediv__, __rtruediv__ = _operator("Div"), _operator("Div", reflected=True)
    __and__, __or__ = _operator("BitwiseAnd", "And"), _operator("BitwiseOr", "Or")
    __xor__, __invert__ = _operator("BitwiseXor", "Xor"), _operator("BitwiseNot", "Not")
    __lt__, __le__ = _operator("Less"), _operator("LessOrEqual")
    __gt__, __ge__ = _operator("Greater"), _operator("GreaterOrEqual")
    __neg__, __abs__ = _operator("Neg"), _operator("Abs")
    __eq__ = _operator("Equal")

    def __ne__(self, other: Any) -> Any:
        return ~(self == other)


class Pair:
    def __init__(self, real: Any, imag: Any) -> None:
        self.shape = broadcast_shapes(real.shape, imag.shape)
        self.real, self.imag = expand(real, self.shape), expand(imag, self.shape)
        self.dtype = np.dtype(f"c{2 * real.dtype.itemsize}")


def partwise(function: Callable[..., Any]) -> Callable[..., Any]:
    """Extends to pairs a function that treats both parts alike."""

    @functools.wraps(function)
    def extended(*operands: Any, **options: Any) -> Any:
        if not any(type(operand) is Pair for operand in operands):
            return function(*operands, **options)
        real = function(*(o.real if type(o) is Pair else o for o in operands), **options)
        imag = function(*(o.imag if type(o) is Pair else o for o in operands), **options)
        return Pair(real, imag)

    return extended


def emit(op: str, dtype: DType, shape: Sequence[Any], *operands: Any, **attributes: Any) -> Value:
    """A tuple among the operands is a list of sizes."""
    return Value(names_of(op, *operands, **attributes)[0], dtype, shape)


def names_of(op: str, *operands: Any, **attributes: Any) -> list[str]:
    recording = current()
    if any(type(o) is Value and o.recording is not recording for o in operands):
        raise refusal("a traced array was kept from another call")
    entries = [
        o.name if type(o) is Value else recording.sizes(o) if type(o) is tuple else o
        for o in operands
    ]
    return recording.emit(op, *entries, **attributes)


def constant(array: Array) -> Any:
    check_type(array.dtype)
    if array.dtype.kind == "c":
        return Pair(constant(array.real), constant(array.imag))
    array = np.asarray(array, array.dtype.newbyteorder("="))
    bits = array.view(f"u{array.itemsize}")
    if array.size and (bits != bits.flat[0]).any():
        return Value(current().constant(array), array.dtype, array.shape)
    first = array.flat[0] if array.size else array.dtype.type(0)
    written = {"dtype": type_name(array.dtype), "shape": [], "data": first.tobytes()}
    value = emit("Identity", array.dtype, (), written)
    value.number = first
    return expand(value, array.shape)


def _converted(number: Any, dtype: DType) -> Array:
    return np.array(number, dtype)


def scalar(number: Any, dtype: DType) -> Any:
    """A symbol is converted by the host, so a Python float needs no f64 on the device."""
    if type(number) is not Symbol:
        return constant(_converted(number, dtype))
    recording = current()
    if dtype.kind == "c":
        parts = (recording.formulas.apply(part, number) for part in (np.real, np.imag))
        return Pair(*(scalar(part, part_type(dtype)) for part in parts))
    array = recording.formulas.apply(_converted, number, dtype)
    if recording.is_of_shapes(Slot(number.slot)):
        return cast(size_value(number), dtype)
    return Value(recording.feed(array, dtype, 0), dtype, ())


def size_value(size: Any) -> Any:
    if type(size) is not Symbol:
        return scalar(size, INDEX)
    return emit("Reshape", INDEX, (), (size,), ())


def same(a: Any, b: Any) -> bool:
    """Whether two sizes are equal in every call, which needs no guard."""
    if type(a) is Symbol or type(b) is Symbol:
        return type(a) is type(b) and a.slot == b.slot
    return bool(a == b)


def same_shape(a: Shape, b: Shape) -> bool:
    return len(a) == len(b) and all(map(same, a, b))


def broadcast_shapes(*shapes: Shape) -> Shape:
    result: list[Any] = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if same(size, 1) or same(size, result[axis]):
                continue
            if same(result[axis], 1) or (size != result[axis] and result[axis] == 1):
                result[axis] = size
            elif size != result[axis] and size != 1:
                listed = " ".join(str(at_hand(shape)) for shape in shapes)
                raise ValueError(f"operands could not be broadcast together with shapes {listed}")
    return tuple(result)


def _alike(operands: Sequence[Any]) -> list[Any]:
    dtype = next(o.dtype for o in operands if type(o) in (Value, Pair))
    return [o if type(o) in (Value, Pair) else scalar(o, dtype) for o in operands]


def apply(op: str, *operands: Any, **attributes: Any) -> Any:
    """A pointwise operator. Numbers take the type of the values beside them."""
    values = _alike(operands)
    shape = broadcast_shapes(*(value.shape for value in values))
    return emit(op, BOOL if op in _TESTS else values[0].dtype, shape, *values, **attributes)


def where(condition: Value, a: Any, b: Any) -> Any:
    return _select(condition, *_alike((a, b)))


@partwise
def _select(condition: Value, a: Value, b: Value) -> Value:
    shape = broadcast_shapes(condition.shape, a.shape, b.shape)
    return emit("Where", a.dtype, shape, condition, a, b)


def cast(x: Any, dtype: DType) -> Any:
    if x.dtype == dtype:
        return x
    check_type(dtype)
    if dtype.kind == "c":
        part = part_type(dtype)
        real, imag = (x.real, x.imag) if type(x) is Pair else (x, scalar(0, part))
        return Pair(cast(real, part), cast(imag, part))
    if type(x) is Pair:
        return cast(x.real, dtype) | cast(x.imag, dtype) if dtype == BOOL else cast(x.real, dtype)
    if kind_of(x.dtype) == "f" and dtype.kind in "iu":  # NumPy wraps where Cast would saturate
        if dtype == np.uint64:
            return where(x < 0, cast(cast(x, INDEX), dtype), _cast(x, dtype))
        x = _cast(x, INDEX if dtype in (INDEX, np.uint32) else np.dtype(np.int32))
    return x if x.dtype == dtype else _cast(x, dtype)


def _cast(x: Value, dtype: DType) -> Value:
    return emit("Cast", dtype, x.shape, x, to=type_name(dtype))


def count(shape: Shape) -> Any:
    return math.prod(shape)


@partwise
def reshape(x: Value, shape: Shape) -> Value:
    if same_shape(x.shape, shape):
        return x
    return emit("Reshape", x.dtype, shape, x, tuple(shape), allowzero=1)


@partwise
def expand(x: Value, shape: Shape) -> Value:
    return x if same_shape(x.shape, shape) else emit("Expand", x.dtype, shape, x, tuple(shape))


@partwise
def transpose(x: Value, order: Sequence[int]) -> Value:
    if list(order) == sorted(order):
        return x
    return emit("Transpose", x.dtype, [x.shape[axis] for axis in order], x, perm=list(order))


def move_axis(x: Any, source: int, destination: int) -> Any:
    order = list(range(len(x.shape)))
    order.insert(destination % len(order), order.pop(source))
    return transpose(x, order)


def replaced(shape: Shape, axis: int, *sizes: Any) -> Shape:
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


@partwise
def cut(x: Value, axis: int, start: Any, length: Any, step: int = 1) -> Value:
    """`length` elements, all of which exist."""
    if step == 1 and same(length, x.shape[axis]):
        return x
    if x.sorting and x.sorting[1] == axis and step == 1 and same(start, 0):
        source, _, largest, which = x.sorting
        return top(source, length, axis, largest)[which]  # the first few need no whole sort
    end = start + length * step
    if step < 0 and end < 0:
        end = -(2**62)
    shape = replaced(x.shape, axis, length)
    return emit("Slice", x.dtype, shape, x, (start,), (end,), (axis,), (step,))


@partwise
def concatenate(*parts: Value, axis: int) -> Value:
    shape = replaced(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
    return emit("Concat", parts[0].dtype, shape, *parts, axis=axis)


@partwise
def pad(x: Value, before: Sequence[Any], after: Sequence[Any], mode: str = "constant") -> Value:
    shape = [size + low + high for size, low, high in zip(x.shape, before, after)]
    return emit("Pad", x.dtype, shape, x, (*before, *after), mode=mode)


@partwise
def gather(x: Value, indices: Value, axis: int) -> Value:
    return emit("Gather", x.dtype, replaced(x.shape, axis, *indices.shape), x, indices, axis=axis)


def stacked(x: Pair) -> Any:
    """The parts, along a last axis."""
    parts = (reshape(part, (*x.shape, 1)) for part in (x.real, x.imag))
    return concatenate(*parts, axis=len(x.shape))


def unstacked(x: Value) -> Pair:
    return Pair(*(reshape(cut(x, len(x.shape) - 1, at, 1), x.shape[:-1]) for at in (0, 1)))


def positions(length: Any) -> Value:
    return emit("Range", INDEX, (length,), size_value(0), size_value(length), size_value(1))


def along(x: Value, axis: int, rank: int) -> Any:
    """A vector, laid along one axis."""
    return reshape(x, replaced((1,) * rank, axis, *x.shape))


def reduce(op: str, x: Value, axes: Sequence[int] | None = None) -> Value:
    axes = range(len(x.shape)) if axes is None else axes
    shape = [size for axis, size in enumerate(x.shape) if axis not in axes]
    return emit(op, x.dtype, shape, x, tuple(axes), keepdims=0) if axes else x


def top(x: Value, length: Any, axis: int, largest: bool = False) -> tuple[Value, Value]:
    """The first elements in sorted order, and their places."""
    names = names_of("TopK", x, (length,), results=2, axis=axis, largest=int(largest))
    shape = replaced(x.shape, axis, length)
    results = Value(names[0], x.dtype, shape), Value(names[1], INDEX, shape)
    for which, result in enumerate(results):
        result.sorting = x, axis, largest, which
    return results


def measure(x: Value, likely: Any = None) -> Any:
    return current().measure(cast(x, INDEX).name, likely)


def forbid(wrong: Value, error: Exception) -> None:
    """Raises as NumPy would, in any call where an element is true."""
    if measure(reduce("ReduceMax", wrong), likely=0) != 0:
        raise error
