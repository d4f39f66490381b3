"""Pointwise operators. PyTorch promotes operands where a workload wants them of one type."""

import math
from functools import partial
from typing import Any

import torch

from ..sizes import SYMBOLIC
from ..writer import Value, Writer, type_name, working_type
from .rows import Row, row


def _is_other_scalar(operand: Any, dtype: Any) -> bool:
    if isinstance(operand, Value):
        return not operand.ndim and operand.dtype != dtype
    return isinstance(operand, SYMBOLIC)


def _plain(operator: str, w: Writer, *operands: Any, **attributes: Any) -> Any:
    """Booleans are computed as bytes, and no scalar is rounded to a half type."""
    dtype = w.result.dtype
    if dtype == torch.bool:
        operands = tuple(Value(w.cast(operand), torch.bool) for operand in operands)
    if dtype == torch.bool or any(_is_other_scalar(operand, dtype) for operand in operands):
        dtype = working_type(dtype)
    return w.finish(w.one(operator, *(w.beside(x, dtype) for x in operands), **attributes), dtype)


_ALIKE = "abs acos acosh asin asinh atan atanh cos cosh erf exp log mish neg reciprocal relu"
for _name in f"{_ALIKE} expm1 log1p sigmoid sin sinh sqrt tan tanh".split():
    row(_name)(partial(_plain, _name.capitalize()))
for _names, _operator in {
    "silu": "Swish",
    "hardswish": "HardSwish",
    "mul.Tensor mul.Scalar": "Mul",
    "div.Tensor div.Scalar true_divide.Tensor": "Div",
    "maximum": "Max",
    "minimum": "Min",
    "pow.Tensor_Tensor pow.Tensor_Scalar": "Pow",
}.items():
    row(_names)(partial(_plain, _operator))
row("hardsigmoid")(partial(_plain, "HardSigmoid", alpha=1 / 6, beta=0.5))
row("gelu")(partial(_plain, "Gelu"))


def _remainder(fmod: int, w: Writer, a: Any, b: Any) -> str:
    """Here PyTorch does round a number to a half type."""
    return w.Mod(w.cast(a), w.cast(b), fmod=fmod)


row("remainder.Tensor remainder.Scalar remainder.Scalar_Tensor")(partial(_remainder, 0))
row("fmod.Tensor fmod.Scalar")(partial(_remainder, 1))


def _sum(operator: str, w: Writer, a: Any, b: Any, alpha: Any = 1) -> Any:
    if not isinstance(alpha, int | float) or alpha != 1:
        b = Value(w.cast(b), w.result.dtype)
        b = Value(_plain("Mul", w, b, alpha), w.result.dtype)
    return _plain(operator, w, a, b)


row("add.Tensor add.Scalar")(partial(_sum, "Add"))
row("sub.Tensor sub.Scalar")(partial(_sum, "Sub"))


def _truncated(w: Writer, x: Any) -> str:
    return w.Where(w.Less(x, 0), w.Ceil(x), w.Floor(x))


def _rounding(operator: str | None, w: Writer, x: Value) -> str:
    if not x.dtype.is_floating_point:
        return x.name
    return w.one(operator, x) if operator else _truncated(w, x)


for _name in ("floor", "ceil", "round"):
    row(_name)(partial(_rounding, _name.capitalize()))
row("trunc")(partial(_rounding, None))


@row("div.Tensor_mode div.Scalar_mode")
def _divide(w: Writer, a: Any, b: Any, rounding_mode: str | None = None) -> Any:
    is_float, dtype = w.result.dtype.is_floating_point, working_type(w.result.dtype)
    if rounding_mode != "floor":
        quotient = _plain("Div", w, a, b)
        if rounding_mode and is_float:  # a half quotient is rounded first
            return _truncated(w, w.Cast(quotient, to=type_name(w.result.dtype)))
        return quotient
    a, b = w.cast(a, dtype), w.cast(b, dtype)
    rest = w.Mod(a, b, fmod=1)
    whole = w.Div(w.Sub(a, rest), b)
    floor = w.Where(w.Equal(rest, w.Mod(a, b)), whole, w.Sub(whole, 1))
    return w.finish(
        w.Where(w.Equal(b, 0), w.Div(a, b), w.Round(floor)) if is_float else floor, dtype
    )


@row("rsqrt")
def _reciprocal_root(w: Writer, x: Value) -> str:
    return w.Reciprocal(w.Sqrt(w.cast(x)))


row("log2")(lambda w, x: w.Div(w.Log(w.cast(x)), math.log(2)))
row("log10")(lambda w, x: w.Div(w.Log(w.cast(x)), math.log(10)))
row("pow.Scalar")(lambda w, base, x: w.Pow(w.cast(base), w.cast(x)))
row("exp2")(lambda w, x: w.Pow(w.cast(2), w.cast(x)))


def _is_negative(w: Writer, x: Any) -> str:
    """-0 is."""
    return w.Or(w.Less(x, 0), w.Less(w.Reciprocal(x), 0))


def _with_sign(w: Writer, size: Any, other: Any) -> str:
    return w.Where(_is_negative(w, other), w.Neg(size), size)


def _tangent(w: Writer, rise: str, run: str) -> str:
    """Of two magnitudes, which may both be zero or infinite."""
    return w.Where(w.Equal(rise, run), w.Sign(rise), w.Div(rise, run))


def angle(w: Writer, y: Any, x: Any) -> str:
    acute = w.Atan(_tangent(w, w.Abs(y), w.Abs(x)))
    return _with_sign(w, w.Where(_is_negative(w, x), w.Sub(math.pi, acute), acute), y)


def hypotenuse(w: Writer, a: Any, b: Any) -> str:
    """No square overflows."""
    short, long = w.Min(w.Abs(a), w.Abs(b)), w.Max(w.Abs(a), w.Abs(b))
    ratio = _tangent(w, short, long)
    return w.Mul(long, w.Sqrt(w.Add(w.Mul(ratio, ratio), 1)))


def _widely(formula: Row, w: Writer, *operands: Any) -> Any:
    dtype = working_type(w.result.dtype)
    return w.finish(formula(w, *(w.cast(operand, dtype) for operand in operands)), dtype)


row("atan2")(partial(_widely, angle))
row("hypot")(partial(_widely, hypotenuse))
row("copysign.Tensor copysign.Scalar")(partial(_widely, lambda w, a, b: _with_sign(w, w.Abs(a), b)))
row("signbit")(lambda w, x: _is_negative(w, w.cast(x, torch.promote_types(x.dtype, torch.float32))))


@row("sign")
def _sign(w: Writer, x: Value) -> Any:
    sign = _plain("Sign", w, x)
    return w.Where(w.IsNaN(x), w.cast(0), sign) if x.dtype.is_floating_point else sign


@row("leaky_relu")
def _leaky_relu(w: Writer, x: Value, negative_slope: Any = 0.01) -> str:
    return w.PRelu(x, w.beside(negative_slope))


@row("clamp clamp.Tensor")
def _clamp(w: Writer, x: Value, low: Any = None, high: Any = None) -> Any:
    for operator, bound in ("Max", low), ("Min", high):
        if bound is not None:
            x = Value(_plain(operator, w, x, bound), w.result.dtype)
    return x.name


row("hardtanh")(lambda w, x, low=-1, high=1: _clamp(w, x, low, high))


@row("where.self")
def _where(w: Writer, condition: Value, a: Any, b: Any) -> str:
    return w.Where(w.cast(condition, torch.bool), w.cast(a), w.cast(b))


def _common_type(*operands: Any) -> Any:
    def example(x: Any) -> Any:
        if isinstance(x, Value):
            return torch.empty([1] * x.ndim, dtype=x.dtype, device="meta")
        return x.node.pytype(1) if hasattr(x, "node") else x

    return torch.result_type(*map(example, operands))


def _compare(operator: str, w: Writer, a: Any, b: Any) -> str:
    dtype = _common_type(a, b)
    dtype = torch.uint8 if dtype == torch.bool else dtype
    return w.one(operator, w.cast(a, dtype), w.cast(b, dtype))


for _name, _operator in {
    "eq": "Equal",
    "lt": "Less",
    "le": "LessOrEqual",
    "gt": "Greater",
    "ge": "GreaterOrEqual",
}.items():
    row(f"{_name}.Tensor {_name}.Scalar")(partial(_compare, _operator))
row("ne.Tensor ne.Scalar")(lambda w, a, b: w.Not(_compare("Equal", w, a, b)))


def _logical(operator: str, w: Writer, *operands: Any) -> str:
    return w.one(operator, *(w.cast(operand, torch.bool) for operand in operands))


def _bitwise(operator: str, w: Writer, *operands: Any) -> str:
    prefix = "" if w.result.dtype == torch.bool else "Bitwise"
    return w.one(prefix + operator, *map(w.cast, operands))


for _name in ("and", "or", "xor"):
    row(f"logical_{_name}")(partial(_logical, _name.capitalize()))
    row(f"bitwise_{_name}.Tensor bitwise_{_name}.Scalar")(partial(_bitwise, _name.capitalize()))
row("logical_not")(partial(_logical, "Not"))
row("bitwise_not")(partial(_bitwise, "Not"))


def _shift(direction: str, w: Writer, x: Any, count: Any) -> str:
    return w.BitShift(w.cast(x), w.cast(count), direction=direction)


for _side in ("left", "right"):
    for _name in (
        f"bitwise_{_side}_shift.Tensor",
        f"__{_side[0]}shift__.Tensor",
        f"__{_side[0]}shift__.Scalar",
    ):
        row(_name)(partial(_shift, _side.upper()))


def _classify(operator: str, w: Writer, x: Value) -> str:
    return w.one(operator, x) if x.dtype.is_floating_point else w.expand(w.cast(False))


row("isnan")(partial(_classify, "IsNaN"))
row("isinf")(partial(_classify, "IsInf"))
