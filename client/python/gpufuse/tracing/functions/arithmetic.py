"""Each ufunc's loop in the workload's operators, by the ufunc's name.

The operands have the loop's types already, with halves widened but for those in UNWIDENED.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from .. import values
from ..values import BOOL, INDEX, Pair, Value, apply, cast, where

UNWIDENED = "nextafter", "spacing"
_I32 = np.dtype(np.int32)


def _op(name: str, **attributes: Any) -> Any:
    return functools.partial(apply, name, **attributes)


is_nan, is_inf, floor, rint, sqrt = map(_op, ("IsNaN", "IsInf", "Floor", "Round", "Sqrt"))
exp, log, log1p, sin, cos = map(_op, ("Exp", "Log", "Log1p", "Sin", "Cos"))
sinh, cosh = _op("Sinh"), _op("Cosh")
maximum, minimum, fmod = _op("Max"), _op("Min"), _op("Mod", fmod=1)


def _itself(a: Value) -> Value:
    return a


def _never(a: Value) -> Any:
    return values.expand(values.scalar(False, BOOL), a.shape)


def _is_finite(a: Value) -> Any:
    return abs(a) < math.inf


def _sign_bit(a: Value) -> Any:
    return (a < 0) | (1 / a < 0)


def _copy_sign(a: Value, b: Value) -> Any:
    return where(_sign_bit(b), -abs(a), abs(a))


def _rounds_down(remainder: Value, b: Value) -> Any:
    return (remainder != 0) & ((remainder < 0) ^ (b < 0))


def _remainder(a: Value, b: Value) -> Any:
    left = fmod(a, b)
    zero = where(_sign_bit(b), values.scalar(-0.0, b.dtype), 0.0)
    return where(left == 0, zero, where(_rounds_down(left, b), left + b, left))


def _floor_divide(a: Value, b: Value) -> Any:
    left = fmod(a, b)
    near = (a - left) / b - cast(_rounds_down(left, b), a.dtype)
    whole = floor(near)
    whole = where(near - whole > 0.5, whole + 1, whole)
    return where(b == 0, a / b, where(near == 0, _copy_sign(near, a / b), whole))


def _whole_floor_divide(a: Value, b: Value) -> Any:
    return a / b if a.dtype.kind == "u" else a / b - cast(_rounds_down(fmod(a, b), b), a.dtype)


def _truncate(a: Value) -> Any:
    return where(a < 0, apply("Ceil", a), floor(a))


def _power(a: Value, b: Value) -> Any:
    """NumPy has the same short cuts, and they differ from pow at -0 and -inf."""
    if b.number in (2, 0.5, -1, 1):
        return {2: a * a, 0.5: sqrt(a), -1: 1 / a, 1: a}[float(b.number)]
    return apply("Pow", a, b)


def _whole_power(a: Value, b: Value) -> Any:
    if b.dtype.kind == "i" and (b.number is None or b.number < 0):
        values.forbid(b < 0, ValueError("Integers to negative integer powers are not allowed."))
    return apply("Pow", a, b)


def power_of_two(exponent: Value) -> Any:
    """Exact, as a device's pow need not be. The exponent is clamped to the type's range."""
    info = np.finfo(exponent.dtype)
    low, high = info.minexp - info.nmant, info.maxexp - 1
    powers = np.ldexp(1.0, np.arange(low, high + 1)).astype(exponent.dtype)
    places = apply("Clip", values.emit("Cast", _I32, exponent.shape, exponent, to="i32"), low, high)
    return values.gather(values.constant(powers), places - low, 0)


def _logarithm(base: int, a: Value) -> Any:
    """That of a whole power is whole, since programs take its floor."""
    near = log(a) * (1 / math.log(base))
    is_whole = abs(near - rint(near)) <= abs(near) * (1.5 * float(np.finfo(a.dtype).eps))
    return where(is_whole, rint(near), near)


def _exp2(a: Value) -> Any:
    is_whole = (a == rint(a)) & (abs(a) < 127)
    return where(is_whole, power_of_two(a), apply("Pow", 2.0, a))


def _load_exponent(a: Value, exponent: Value) -> Any:
    """In steps that are all exact, but for the last."""
    limit = np.finfo(a.dtype).maxexp - 2
    left = apply("Clip", cast(exponent, a.dtype), -3 * limit, 3 * limit)
    big = apply("Clip", left, -limit, limit)
    middle = apply("Clip", left - big, -limit, limit)
    for step in left - big - middle, middle, big:
        a = a * power_of_two(step)
    return a


def _split_exponent(a: Value) -> Any:
    near = rint(log(abs(a)) * (1 / math.log(2)))
    scaled = _load_exponent(a, -near)
    is_high, is_usual = abs(scaled) >= 1, _is_finite(a) & (a != 0)
    exponent = where(is_usual, near + cast(is_high, a.dtype), 0)
    return where(is_usual, where(is_high, scaled * 0.5, scaled), a), cast(exponent, _I32)


def _next_after(a: Value, b: Value) -> Any:
    info, wide = np.finfo(a.dtype), values.working(a.dtype)
    a, b = cast(a, wide), cast(b, wide)
    fraction, exponent = _split_exponent(a)
    shrinks = (a != 0) & ((a > 0) ^ (b > a))
    unit = cast(exponent, wide) - cast(shrinks & (abs(fraction) == 0.5), wide) - (info.nmant + 1)
    least = float(info.smallest_subnormal)
    step = where(a == 0, least, maximum(power_of_two(unit), least))
    size = where(is_inf(a), float(info.max), where(shrinks, abs(a) - step, abs(a) + step))
    moved = _copy_sign(size, where(a == 0, b, a))
    zero = np.zeros((), info.dtype)
    tie = b if np.signbit(np.nextafter(zero, -zero)) else a  # NumPy's versions differ for halves
    return where(a == b, tie, where(is_nan(b), b, moved))


def _spacing(a: Value) -> Any:
    """Away from zero, but for halves, which NumPy takes upwards."""
    far = values.scalar(math.inf, a.dtype)
    after = _next_after(a, far if a.dtype.itemsize == 2 else where(a < 0, -far, far))
    gap = cast(cast(after, a.dtype), after.dtype) - cast(a, after.dtype)
    return where(is_inf(a), math.nan, gap)


def _cube_root(a: Value) -> Any:
    near = apply("Pow", abs(a), 1 / 3)
    root = near + (abs(a) / (near * near) - near) / 3
    return where(_is_finite(a) & (a != 0), where(a < 0, -root, root), a)


def _hypotenuse(a: Value, b: Value) -> Any:
    large, most = 2.0 ** (np.finfo(a.dtype).maxexp * 3 // 8), maximum(abs(a), abs(b))
    one = values.scalar(1, a.dtype)
    scale = where(most > large, large**-2, where(most < 1 / large, large**2, one))
    back = where(most > large, large**2, where(most < 1 / large, large**-2, one))
    x, y = a * scale, b * scale
    return where(is_inf(a) | is_inf(b), math.inf, sqrt(x * x + y * y) * back)


def _angle(y: Value, x: Value) -> Any:
    diagonal = where(x == 0, 0.0, values.scalar(math.pi / 4, x.dtype))
    first = where(abs(y) == abs(x), diagonal, apply("Atan", abs(y) / abs(x)))
    return _copy_sign(where(_sign_bit(x), math.pi - first, first), y)


def _log_add_exp(base: float, a: Value, b: Value) -> Any:
    gap = where(a == b, 0.0, abs(a - b))
    return maximum(a, b) + log1p(exp(gap * -math.log(base))) / math.log(base)


def _greatest_divisor(a: Value, b: Value) -> Any:
    dtype, unsigned = a.dtype, np.dtype(f"u{a.dtype.itemsize}")
    a, b = cast(abs(a), unsigned), cast(abs(b), unsigned)
    for _ in range(6 * dtype.itemsize + 1):  # Euclid needs 1.44 steps for each bit
        a = where(b == 0, a, fmod(a, b))
        b = where(a == 0, b, fmod(b, a))
    return cast(a | b, dtype)


def _least_multiple(a: Value, b: Value) -> Any:
    unsigned = np.dtype(f"u{a.dtype.itemsize}")
    x, y, divisor = (cast(each, unsigned) for each in (abs(a), abs(b), _greatest_divisor(a, b)))
    return x / divisor * y


def _count_bits(a: Value) -> Any:
    bits = cast(cast(abs(a), np.dtype(f"u{a.dtype.itemsize}")), np.dtype(np.uint64))
    for width in 1, 2, 4:
        mask = (2**64 - 1) // (2**width + 1)
        bits = (bits & mask) + (apply("BitShift", bits, width, direction="RIGHT") & mask)
    return apply("BitShift", bits * (2**64 // 255), 56, direction="RIGHT")


def _comparison(test: Any) -> Any:
    def compare(a: Value, b: Value) -> Any:
        if a.dtype == b.dtype:
            return test(*(cast(o, np.dtype(np.uint8)) if o.dtype == BOOL else o for o in (a, b)))
        negative_a, negative_b = (cast(o < 0, INDEX) for o in (a, b))  # one is i64, and one u64
        as_unsigned = test(cast(a, np.dtype(np.uint64)), cast(b, np.dtype(np.uint64)))
        return where(negative_a == negative_b, as_unsigned, test(negative_b, negative_a))

    return compare


def _logical(op: str) -> Any:
    return lambda *operands: apply(op, *(cast(operand, BOOL) for operand in operands))


def _complex_multiply(a: Pair, b: Pair) -> Pair:
    return Pair(a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real)


def _complex_divide(a: Pair, b: Pair) -> Any:
    """Smith's way, as NumPy's."""
    is_flat = abs(b.real) >= abs(b.imag)
    large, small = where(is_flat, b.real, b.imag), where(is_flat, b.imag, b.real)
    ratio = small / large
    scale = 1 / (large + small * ratio)
    flat = Pair((a.real + a.imag * ratio) * scale, (a.imag - a.real * ratio) * scale)
    steep = Pair((a.real * ratio + a.imag) * scale, (a.imag * ratio - a.real) * scale)
    by_zero = Pair(a.real / abs(large), a.imag / abs(large))
    return where((b.real == 0) & (b.imag == 0), by_zero, where(is_flat, flat, steep))


def _complex_exp(a: Pair) -> Pair:
    size = exp(a.real)
    return Pair(size * cos(a.imag), where(a.imag == 0, a.imag, size * sin(a.imag)))


def _complex_log(a: Pair) -> Pair:
    return Pair(log(_hypotenuse(a.real, a.imag)), _angle(a.imag, a.real))


def _complex_root(a: Pair) -> Pair:
    large = sqrt(abs(a.real) * 0.5 + _hypotenuse(a.real, a.imag) * 0.5)
    small = where(large == 0, 0.0, abs(a.imag) / (2 * large))
    is_left = a.real < 0
    return Pair(where(is_left, small, large), _copy_sign(where(is_left, large, small), a.imag))


def _complex_equal(a: Pair, b: Pair) -> Any:
    return (a.real == b.real) & (a.imag == b.imag)


def _complex_power(a: Pair, b: Pair) -> Any:
    if b.imag.number == 0 and b.real.number in range(1, 100):
        return functools.reduce(_complex_multiply, [a] * int(b.real.number))
    general = _complex_exp(_complex_multiply(_complex_log(a), b))
    at_zero = where(b.real > 0, 0, values.scalar(complex(math.nan, math.nan), a.dtype))
    return where(~cast(b, BOOL), 1, where(cast(a, BOOL), general, at_zero))


_ANY = {
    "add": lambda a, b: a + b,
    "multiply": lambda a, b: a * b,
    "equal": _comparison(lambda a, b: a == b),
    "not_equal": _comparison(lambda a, b: a != b),
    "less": _comparison(lambda a, b: a < b),
    "less_equal": _comparison(lambda a, b: a <= b),
    "greater": _comparison(lambda a, b: a > b),
    "greater_equal": _comparison(lambda a, b: a >= b),
    "bitwise_and": lambda a, b: a & b,
    "bitwise_or": lambda a, b: a | b,
    "bitwise_xor": lambda a, b: a ^ b,
    "invert": lambda a: ~a,
    "isnan": _never,
    "isinf": _never,
    "isfinite": lambda a: ~_never(a),
} | dict.fromkeys(["positive", "conjugate", "floor", "ceil", "trunc"], _itself)
_LOGICAL = {f"logical_{op.lower()}": _logical(op) for op in ("And", "Or", "Xor", "Not")}
_BOOLEAN = {
    **_ANY,
    **_LOGICAL,
    **dict.fromkeys(["maximum", "fmax"], _op("Or")),
    **dict.fromkeys(["minimum", "fmin"], _op("And")),
    "absolute": _itself,
}
_NUMBERS = {
    **_ANY,
    **_LOGICAL,
    **dict.fromkeys(["maximum", "fmax"], maximum),
    **dict.fromkeys(["minimum", "fmin"], minimum),
    **dict.fromkeys(["absolute", "fabs"], abs),
    "subtract": _op("Sub"),
    "negative": _op("Neg"),
    "square": lambda a: a * a,
    "reciprocal": lambda a: 1 / a,
    "fmod": fmod,
}
_INTEGERS = _NUMBERS | {
    "sign": _op("Sign"),
    "floor_divide": _whole_floor_divide,
    "remainder": _op("Mod"),
    "divmod": lambda a, b: (_whole_floor_divide(a, b), apply("Mod", a, b)),
    "power": _whole_power,
    "left_shift": _op("BitShift", direction="LEFT"),
    "right_shift": _op("BitShift", direction="RIGHT"),
    "gcd": _greatest_divisor,
    "lcm": _least_multiple,
    "bitwise_count": _count_bits,
}
_SPELT_ALIKE = "Sqrt Exp Expm1 Log Log1p Floor Ceil Sin Cos Tan Sinh Cosh Tanh IsNaN IsInf"
_REALS = {
    **_NUMBERS,
    **{op.lower(): _op(op) for op in _SPELT_ALIKE.split()},
    **{f"arc{name}{h}": _op(f"A{name}{h}") for name in ("sin", "cos", "tan") for h in ("", "h")},
    **dict.fromkeys(["degrees", "rad2deg"], lambda a: a * (180 / math.pi)),
    **dict.fromkeys(["radians", "deg2rad"], lambda a: a * (math.pi / 180)),
    "divide": _op("Div"),
    "floor_divide": _floor_divide,
    "remainder": _remainder,
    "divmod": lambda a, b: (_floor_divide(a, b), _remainder(a, b)),
    "power": _power,
    "float_power": _op("Pow"),
    "sign": lambda a: where(a == 0, 0.0, apply("Sign", a)),
    "signbit": _sign_bit,
    "copysign": _copy_sign,
    "heaviside": lambda a, b: where(a == 0, b, where(is_nan(a), a, cast(a > 0, a.dtype))),
    "fmax": lambda a, b: where(is_nan(b) | (a >= b), a, b),
    "fmin": lambda a, b: where(is_nan(b) | (a <= b), a, b),
    "isfinite": _is_finite,
    "rint": rint,
    "trunc": _truncate,
    "modf": lambda a: (_copy_sign(where(is_inf(a), 0.0, a - _truncate(a)), a), _truncate(a)),
    "exp2": _exp2,
    "log2": functools.partial(_logarithm, 2),
    "log10": functools.partial(_logarithm, 10),
    "logaddexp": functools.partial(_log_add_exp, math.e),
    "logaddexp2": functools.partial(_log_add_exp, 2),
    "ldexp": _load_exponent,
    "frexp": _split_exponent,
    "nextafter": _next_after,
    "spacing": _spacing,
    "cbrt": _cube_root,
    "hypot": _hypotenuse,
    "arctan2": _angle,
}
_COMPLEX = {
    **_LOGICAL,
    **{name: values.partwise(_REALS[name]) for name in ("add", "subtract", "negative", "rint")},
    "positive": _itself,
    "multiply": _complex_multiply,
    "square": lambda a: _complex_multiply(a, a),
    "divide": _complex_divide,
    "reciprocal": lambda a: _complex_divide(values.scalar(1, a.dtype), a),
    "conjugate": lambda a: Pair(a.real, -a.imag),
    "absolute": lambda a: _hypotenuse(a.real, a.imag),
    "exp": _complex_exp,
    "log": _complex_log,
    "sin": lambda a: Pair(sin(a.real) * cosh(a.imag), cos(a.real) * sinh(a.imag)),
    "cos": lambda a: Pair(cos(a.real) * cosh(a.imag), -sin(a.real) * sinh(a.imag)),
    "sinh": lambda a: Pair(sinh(a.real) * cos(a.imag), cosh(a.real) * sin(a.imag)),
    "cosh": lambda a: Pair(cosh(a.real) * cos(a.imag), sinh(a.real) * sin(a.imag)),
    "sqrt": _complex_root,
    "power": _complex_power,
    "equal": _complex_equal,
    "not_equal": lambda a, b: ~_complex_equal(a, b),
    "isnan": lambda a: is_nan(a.real) | is_nan(a.imag),
    "isinf": lambda a: is_inf(a.real) | is_inf(a.imag),
    "isfinite": lambda a: _is_finite(a.real) & _is_finite(a.imag),
}
LOOPS: dict[str, dict[str, Any]] = {
    "b": _BOOLEAN, "i": _INTEGERS, "u": _INTEGERS, "f": _REALS, "c": _COMPLEX,
}  # fmt: skip
