"""Operators that work element by element."""

import math
from functools import partial, reduce

import numpy as np

from .values import FLOATS, NUMPY, Value, mapped, moved, round_once, step, summed

LIBRARY = 16  # units in the last place: OpenCL's loosest bound, that of pow and erf

erf = np.vectorize(math.erf, otypes=[float])


def near_zero(x):
    """Where the side of a pole at zero is in doubt."""
    return (x.low <= 0) & (x.high >= 0) & (not x.given)


def crosses(function, *values):
    """Where a staircase function of the operands may be on either of two stairs."""
    stairs = mapped(function, *values)
    return stairs.low != stairs.high


def truncated_quotient(a, b):
    divisor = np.where((b == 0) | (b == -1), 1, b).astype(b.dtype)
    quotient = (a - np.fmod(a, divisor)) // divisor
    return np.where(b == 0, 0, np.where(b == -1, -a, quotient))


def div(a, b):
    if not a.is_float:
        return mapped(truncated_quotient, a, b)
    return mapped(np.divide, a, b, ulps=2).doubting(near_zero(b))


def mod(a, b, fmod=0):
    remainder = np.fmod if fmod else np.mod
    if a.is_float:
        whole = np.trunc if fmod else np.floor
        stair = crosses(lambda a, b: whole(a / b), a, b) & ((a.radius > 0) | (b.radius > 0))
        return mapped(remainder, a, b, ulps=None if fmod else 0).doubting(stair)
    return mapped(lambda a, b: remainder(a, np.where((b == 0) | (b == -1), 1, b)), a, b)


def power(a, b):
    if not a.is_float:
        assert not b.is_float, "ONNX does not say how this rounds"
        wrapped = mapped(lambda a, b: a.astype("u8") ** np.maximum(b, 0).astype("u8"), a, b)
        return wrapped.doubting(b.data < 0)
    result = mapped(lambda a, b: np.float_power(a, b), a, b, ulps=LIBRARY)
    return result.doubting((near_zero(a) & (b.low <= 0)) | ((a.low < 0) & (b.low < b.high)))


def fold(function, *operands):
    return reduce(partial(mapped, function), operands)


def add_all(*operands):
    stack = moved(lambda *parts: np.stack(np.broadcast_arrays(*parts)), *operands)
    return summed(lambda data: data.sum(0), stack, len(operands))


def mean(*operands):
    return step(np.divide, add_all(*operands), len(operands)).as_type(operands[0].dtype)


def clip(x, low=None, high=None):
    x = mapped(np.maximum, x, low) if low else x
    return mapped(np.minimum, x, high) if high else x


def exp(x):
    # Scaling the argument to base two costs an error in proportion to it.
    return mapped(np.exp, x, ulps=4 + np.minimum(x.size, 750).max(initial=0))


def tan(x):
    pole = crosses(lambda x: np.floor(x / np.pi + 0.5), x) & np.isfinite(x.data)
    return mapped(np.tan, x, ulps=LIBRARY).doubting(pole)


def gated(function, x):
    """x times a gate between 0 and 1, whose tail is accurate only beside x."""
    return mapped(function, x, ulps=4, scale=x.size, bend=1).doubting(x.data == -np.inf)


def gelu(x, approximate="none"):
    if approximate == "tanh":
        slope = math.sqrt(2 / math.pi)
        return gated(lambda x: x * (1 + np.tanh(slope * (x + 0.044715 * x**3))) / 2, x)
    return gated(lambda x: x * (1 + erf(x / math.sqrt(2))) / 2, x)


def swish(x, alpha=1.0):
    return gated(lambda x: x / (1 + np.exp(-alpha * x)), x).widened(x.size * 1e-7)


def mish(x):
    return gated(lambda x: x * np.tanh(np.logaddexp(0, x)), x).widened(x.size * 2e-6)


def shrink(x, bias=0.0, lambd=0.5):
    side = crosses(lambda x: np.sign(x) * (abs(x) > lambd), x) | np.isnan(x.data)
    moved_in = mapped(lambda x: np.where(abs(x) > lambd, x - np.sign(x) * bias, 0), x, ulps=0)
    return moved_in.doubting(side)


def selu(x, alpha=1.6732632423543772, gamma=1.0507009873554805, width=1.0):
    def function(x):
        return gamma * np.where(x > 0, x, alpha * np.expm1(x / width))

    # The defaults are ONNX's f32 numbers or the true ones, as the implementation likes.
    result = mapped(function, x, ulps=8, scale=abs(alpha * gamma) * (x.low < 0))
    return result.widened(result.size * 1e-7)


def hard_sigmoid(x, alpha=0.2, beta=0.5):
    result = mapped(lambda x: np.clip(alpha * x + beta, 0, 1), x, ulps=2, scale=1)
    return result.widened(1e-7)


def leaky_relu(x, alpha=0.01):
    result = mapped(lambda x: np.where(x < 0, alpha * x, x), x, ulps=1)
    return result.widened(result.size * 1e-7)


def unless_nan(function, x):
    """For operators that ONNX leaves open at NaN."""
    return mapped(function, x).doubting(x.data != x.data)


def compare(function, a, b):
    return mapped(function, a, b, dtype="bool")


def equal(a, b):
    return mapped(np.logical_and, compare(np.less_equal, a, b), compare(np.greater_equal, a, b))


def where(condition, a, b):
    return moved(partial(np.where, condition.data), a, b).doubting(condition.unknown)


def is_inf(x, detect_negative=1, detect_positive=1):
    signs = [-np.inf] * detect_negative + [np.inf] * detect_positive
    return mapped(lambda x: np.isin(x, signs), x, dtype="bool")


def bit_shift(x, count, direction):
    shift = np.left_shift if direction == "LEFT" else np.right_shift
    return mapped(shift, x, count)  # NumPy too leaves only the sign where the count is out of range


def saturated(dtype, data):
    info = np.iinfo(NUMPY[dtype])
    whole = np.trunc(np.where(np.isnan(data), 0, data))
    inside = np.where((whole > info.min) & (whole < info.max), whole, 0).astype(NUMPY[dtype])
    return np.where(whole >= info.max, info.max, np.where(whole <= info.min, info.min, inside))


def cast(x, to, saturate=1):
    if to == "bool":
        return mapped(lambda x: x != 0, x, dtype=to)
    if to in FLOATS:
        return mapped(lambda x: round_once(to, x.astype(np.longdouble)), x, dtype=to)
    return mapped(partial(saturated, to) if x.is_float else np.asarray, x, dtype=to)


def of_reals(function):
    """Integers go through f32."""

    def apply(x, **attributes):
        if x.is_float:
            return function(x, **attributes)
        return cast(function(cast(x, "f32"), **attributes), x.dtype)

    return apply


def spread(parameter, x, axis, block_size):
    """Lines a scale or a zero point up with the tensor that it quantises."""
    if block_size:
        return moved(lambda p: p.take(np.arange(x.shape[axis]) // block_size, axis), parameter)
    if parameter.data.size == 1:
        return moved(lambda p: p.reshape(()), parameter)
    return moved(lambda p: p.reshape(-1, *[1] * (x.rank - 1 - axis % x.rank)), parameter)


def quantize(x, scale, zero=None, axis=1, block_size=0, output_dtype="u8", saturate=1):
    scale = spread(scale, x, axis, block_size)
    real = x if x.is_float else cast(x, "f32")
    ratio = mapped(np.divide, real, scale, ulps=0).settled().settled(scale.dtype)
    level = mapped(np.rint, ratio).doubting(np.isnan(ratio.data))
    if zero:
        level = mapped(np.add, level, spread(zero, x, axis, block_size))
    return cast(level, zero.dtype if zero else output_dtype)


def dequantize(x, scale, zero=None, axis=1, block_size=0, output_dtype=None):
    level = cast(x, "f64")
    if zero:
        level = mapped(np.subtract, level, spread(zero, x, axis, block_size))
    return step(np.multiply, spread(scale, x, axis, block_size), level, ulps=2).as_type(
        output_dtype or scale.dtype
    )


def library(function, **bounds):
    return partial(mapped, function, ulps=LIBRARY, **bounds)


OPERATORS = {
    "Add": partial(mapped, np.add, ulps=0),
    "Sub": partial(mapped, np.subtract, ulps=0),
    "Mul": partial(mapped, np.multiply, ulps=0),
    "Div": div,
    "Pow": power,
    "Mod": mod,
    "Min": partial(fold, np.minimum),
    "Max": partial(fold, np.maximum),
    "Sum": add_all,
    "Mean": mean,
    "Neg": partial(mapped, np.negative),
    "Abs": partial(mapped, np.abs),
    "Sign": partial(unless_nan, np.sign),
    "Sqrt": partial(mapped, np.sqrt, ulps=2),
    "Reciprocal": lambda x: div(Value.exactly(1, x.dtype), x),
    "Exp": exp,
    "Log": library(np.log),
    "Expm1": library(np.expm1),
    "Log1p": library(np.log1p),
    "Erf": of_reals(library(erf)),
    "Sin": library(np.sin, bend=1),
    "Cos": library(np.cos, bend=1),
    "Tan": tan,
    "Asin": library(np.arcsin),
    "Acos": library(np.arccos),
    "Atan": library(np.arctan),
    "Sinh": library(np.sinh),
    "Cosh": library(np.cosh),
    "Tanh": library(np.tanh),
    "Asinh": library(np.arcsinh),
    "Acosh": library(np.arccosh),
    "Atanh": library(np.arctanh),
    "Sigmoid": library(lambda x: 1 / (1 + np.exp(-x)), scale=1e-3),
    "Floor": partial(mapped, np.floor),
    "Ceil": partial(mapped, np.ceil),
    "Round": partial(mapped, np.rint),
    "Clip": clip,
    "Relu": partial(mapped, lambda x: np.maximum(x, 0)),
    "LeakyRelu": leaky_relu,
    "PRelu": partial(mapped, lambda x, slope: np.where(x < 0, slope * x, x), ulps=0),
    "Elu": lambda x, alpha=1.0: selu(x, alpha, 1.0),
    "Selu": selu,
    "Celu": lambda x, alpha=1.0: selu(x, alpha, 1.0, alpha),
    "Softplus": library(lambda x: np.logaddexp(0, x), scale=0.1),
    "Softsign": lambda x: mapped(lambda x: x / (1 + abs(x)), x, ulps=3).doubting(np.isinf(x.data)),
    "ThresholdedRelu": lambda x, alpha=1.0: unless_nan(lambda x: np.where(x > alpha, x, 0), x),
    "HardSigmoid": hard_sigmoid,
    "HardSwish": lambda x: gated(lambda x: x * np.clip(x / 6 + 0.5, 0, 1), x).widened(
        x.size * 1e-7
    ),
    "Gelu": gelu,
    "Swish": swish,
    "Mish": mish,
    "Shrink": of_reals(shrink),
    "Equal": equal,
    "Less": partial(compare, np.less),
    "LessOrEqual": partial(compare, np.less_equal),
    "Greater": partial(compare, np.greater),
    "GreaterOrEqual": partial(compare, np.greater_equal),
    "And": partial(mapped, np.logical_and),
    "Or": partial(mapped, np.logical_or),
    "Xor": partial(mapped, np.logical_xor),
    "Not": partial(mapped, np.logical_not),
    "Where": where,
    "IsNaN": partial(mapped, np.isnan, dtype="bool"),
    "IsInf": is_inf,
    "BitwiseAnd": partial(mapped, np.bitwise_and),
    "BitwiseOr": partial(mapped, np.bitwise_or),
    "BitwiseXor": partial(mapped, np.bitwise_xor),
    "BitwiseNot": partial(mapped, np.invert),
    "BitShift": bit_shift,
    "Cast": cast,
    "CastLike": lambda x, like, saturate=1: cast(x, like.dtype),
    "QuantizeLinear": quantize,
    "DequantizeLinear": dequantize,
}
