"""What a function computes with under `fuse`: values that are the workload's own tensors."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from .. import _dtypes
from .._dtypes import Array
from ..errors import Error
from .trace import Trace, active, elementwise

# NumPy's functions that mean the same as one of our operators.
_UFUNCS = {
    np.add: "Add", np.subtract: "Sub", np.multiply: "Mul", np.divide: "Div", np.power: "Pow",
    np.matmul: "MatMul", np.maximum: "Max", np.minimum: "Min", np.negative: "Neg",
    np.absolute: "Abs", np.sign: "Sign", np.sqrt: "Sqrt", np.exp: "Exp", np.log: "Log",
    np.sin: "Sin", np.cos: "Cos", np.tan: "Tan", np.tanh: "Tanh", np.floor: "Floor",
    np.ceil: "Ceil", np.rint: "Round", np.isnan: "IsNaN", np.isinf: "IsInf", np.equal: "Equal",
    np.less: "Less", np.less_equal: "LessOrEqual", np.greater: "Greater",
    np.greater_equal: "GreaterOrEqual",
}  # fmt: skip


def apply(op: str, /, *operands: Any, results: int = 1, **attributes: Any) -> Any:
    """Records an operator. Returns its result, or a list of them if `results` is more than one."""
    traced = [operand for operand in operands if isinstance(operand, Expression)]
    if traced:
        made = record(traced[0].trace, op, operands, attributes, results)
    elif recording := active.get():
        made = recording.apply_operator(op, operands, attributes, results)
    else:
        raise Error(f"{op} needs an operand that comes from a traced function's arguments")
    return made[0] if results == 1 else made


def record(
    trace: Trace, op: str, operands: Sequence[Any], attributes: Mapping[str, Any], results: int = 1
) -> list[Expression]:
    entries = [_entry(trace, operand) for operand in operands]
    return [Expression(trace, name) for name in trace.add(op, entries, attributes, results)]


def _entry(trace: Trace, value: Any) -> Any:
    if isinstance(value, Expression):
        if value.trace is not trace:
            raise Error("an expression was kept from another traced call")
        return value.name
    if not isinstance(value, np.ndarray):
        return value
    array = elementwise(value)
    return trace.constant(array) if array.ndim > 0 else array.item()


def _binary(op: str, reflected: bool = False) -> Callable[[Expression, Any], Expression]:
    def method(self: Expression, other: Any) -> Expression:
        return self._apply(op, *((other, self) if reflected else (self, other)))

    return method


def _reduction(op: str) -> Callable[..., Expression]:
    def method(
        self: Expression, axis: int | Sequence[int] | None = None, keepdims: bool = False
    ) -> Expression:
        axes = None if axis is None else np.atleast_1d(axis).tolist()
        options = {"keepdims": int(keepdims), "noop_with_empty_axes": int(axes == [])}
        return self._apply(op, self, axes, **options)

    return method


class Expression:
    """Arithmetic is the workload's: types must agree, and `/` truncates integers."""

    def __init__(self, trace: Trace, name: str) -> None:
        self.trace = trace
        self.name = name

    def _apply(self, op: str, *operands: Any, **attributes: Any) -> Expression:
        return record(self.trace, op, operands, attributes)[0]

    __add__, __radd__ = _binary("Add"), _binary("Add", reflected=True)
    __sub__, __rsub__ = _binary("Sub"), _binary("Sub", reflected=True)
    __mul__, __rmul__ = _binary("Mul"), _binary("Mul", reflected=True)
    __truediv__, __rtruediv__ = _binary("Div"), _binary("Div", reflected=True)
    __pow__, __rpow__ = _binary("Pow"), _binary("Pow", reflected=True)
    __matmul__ = _binary("MatMul")
    __lt__, __le__ = _binary("Less"), _binary("LessOrEqual")
    __gt__, __ge__ = _binary("Greater"), _binary("GreaterOrEqual")
    __and__, __or__, __xor__ = _binary("And"), _binary("Or"), _binary("Xor")
    sum, mean = _reduction("ReduceSum"), _reduction("ReduceMean")
    max, min = _reduction("ReduceMax"), _reduction("ReduceMin")

    def __eq__(self, other: object) -> Expression:  # type: ignore[override]
        return self._apply("Equal", self, other)

    def __ne__(self, other: object) -> Expression:  # type: ignore[override]
        return ~(self == other)

    def __neg__(self) -> Expression:
        return self._apply("Neg", self)

    def __abs__(self) -> Expression:
        return self._apply("Abs", self)

    def __invert__(self) -> Expression:
        return self._apply("Not", self)

    def __bool__(self) -> bool:
        raise TypeError("a traced value has no truth yet; choose with gpufuse.ops.where")

    def __array__(self, *_: Any, **__: Any) -> Array:
        raise TypeError("a traced value has no elements yet; use gpufuse.ops in place of NumPy")

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        if method != "__call__" or options or ufunc not in _UFUNCS:
            return NotImplemented
        return self._apply(_UFUNCS[ufunc], *operands)

    def astype(self, dtype: DTypeLike) -> Expression:
        return self._apply("Cast", self, to=_dtypes.NAMES[_dtypes.resolve(dtype)])

    def reshape(self, shape: Sequence[int]) -> Expression:
        return self._apply("Reshape", self, list(shape), allowzero=1)

    def transpose(self, *axes: int) -> Expression:
        return self._apply("Transpose", self, **({"perm": axes} if axes else {}))

    @property
    def T(self) -> Expression:
        return self.transpose()
