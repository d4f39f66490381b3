"""Tensors with error bounds.

A fixed tolerance is too loose after one addition and too tight after a cancellation. So each
element carries, beside its f64 value, the interval in which the arithmetic rules allow a device's
result to lie: f16 and bf16 may or may not be rounded between operators, sums may be added in any
order, and library functions may be off by a few units. Where no interval will do (a comparison too
close to call, a pole, a sum that may or may not overflow) the element is unknown, and passes.
"""

import itertools
import math
from dataclasses import dataclass, replace
from functools import reduce

import ml_dtypes
import numpy as np

SIGNED = ("i8", "i16", "i32", "i64")
UNSIGNED = ("u8", "u16", "u32", "u64")
INTEGERS = SIGNED + UNSIGNED
HALVES = ("f16", "bf16")
FLOATS = (*HALVES, "f32", "f64")
NUMBERS = INTEGERS + FLOATS
TYPES = ("bool", *NUMBERS)

NUMPY = {"bool": np.dtype(bool), "bf16": np.dtype(ml_dtypes.bfloat16)}
NUMPY |= {name: np.dtype(f"{name[0]}{int(name[1:]) // 8}") for name in TYPES if name not in NUMPY}
NAMES = {dtype: name for name, dtype in NUMPY.items()}


def working_type(dtype):
    return "f32" if dtype in HALVES else dtype


def epsilon(dtype):
    return float(ml_dtypes.finfo(NUMPY[dtype]).eps)


def round_once(dtype, data):
    """To nearest even in one step, which ml_dtypes does not do from f64."""
    info = ml_dtypes.finfo(NUMPY[dtype])
    exponent = np.maximum(np.frexp(data)[1] - 1, info.minexp) - info.nmant
    rounded = np.ldexp(np.rint(np.ldexp(data, -exponent)), exponent).astype(np.float64)
    return np.where(np.abs(rounded) > float(info.max), np.copysign(np.inf, rounded), rounded)


def round_stored(dtype, data):
    """As a kernel stores what it has computed."""
    return np.asarray(data).astype(NUMPY[working_type(dtype)]).astype(NUMPY[dtype]).astype(float)


@dataclass(frozen=True)
class Value:
    dtype: str
    data: np.ndarray  # f64 for the floating types
    low: np.ndarray
    high: np.ndarray
    unknown: np.ndarray
    given: bool = False  # an input or constant, so even the signs of its zeros are certain
    latent: np.ndarray | None = None  # more error, if another operator is folded into this one

    @staticmethod
    def exactly(data, dtype=None, unknown=False, given=False):
        dtype = dtype or NAMES[data.dtype]
        data = np.asarray(data).astype(float if dtype in FLOATS else NUMPY[dtype])
        return Value(dtype, data, data, data, np.broadcast_to(unknown, data.shape), given)

    @staticmethod
    def between(dtype, data, low, high, unknown):
        data, low, high = (np.asarray(part) for part in (data, low, high))
        doubt = (np.isnan(low) != np.isnan(data)) | (np.isnan(high) != np.isnan(data))
        return Value(dtype, data, low, high, np.asarray(unknown | doubt))

    @staticmethod
    def around(dtype, data, radius, unknown):
        radius = np.where(np.isfinite(data), radius, 0)
        return Value.between(dtype, data, data - radius, data + radius, unknown)

    @property
    def shape(self):
        return self.data.shape

    @property
    def rank(self):
        return self.data.ndim

    @property
    def is_float(self):
        return self.dtype in FLOATS

    @property
    def exact(self):
        return self.low is self.data and self.high is self.data

    @property
    def size(self):
        """The greatest magnitude that each finite element may have; 0 for the others."""
        size = np.abs(self.data) if self.exact else np.maximum(np.abs(self.low), np.abs(self.high))
        return np.where(np.isfinite(size), size, 0)

    @property
    def radius(self):
        radius = np.maximum(self.high - self.data, self.data - self.low)
        return np.where(np.isfinite(radius), radius, 0)

    def tolist(self):
        assert not self.unknown.any(), "a shape, axis or index must be certain"
        return self.data.tolist()

    def as_type(self, dtype):
        return replace(self, dtype=dtype)

    def working(self):
        return self.as_type(working_type(self.dtype))

    def doubting(self, mask):
        return replace(self, unknown=np.asarray(self.unknown | mask))

    def widened(self, error):
        error = np.where(np.isfinite(self.data), error, 0)
        return Value.between(
            self.dtype, self.data, self.low - error, self.high + error, self.unknown
        )

    def settled(self, dtype=None):
        """As the next operator may see it: rounded to its type, to its working type, or not."""
        if not self.is_float:
            return self
        wide = self if self.latent is None else self.widened(self.latent)
        types = {dtype or self.dtype, working_type(dtype or self.dtype)}
        low = reduce(np.minimum, (round_stored(t, wide.low) for t in types), wide.low)
        high = reduce(np.maximum, (round_stored(t, wide.high) for t in types), wide.high)
        if np.array_equal(low, high, equal_nan=True):
            return Value.exactly(self.data, self.dtype, self.unknown)
        may_overflow = (np.isinf(low) | np.isinf(high)) & (low != high)
        return Value.between(self.dtype, self.data, low, high, self.unknown | may_overflow)

    def admits(self, actual):
        """Which elements of a device's result are right."""
        if not self.is_float:
            return self.unknown | (actual == self.data)
        actual = actual.astype(float)
        low, high = (round_stored(self.dtype, bound) for bound in (self.low, self.high))
        inside = (low <= actual) & (actual <= high)
        return self.unknown | inside | (np.isnan(actual) & np.isnan(self.data))


def moved(function, *values):
    """Applies a function that only moves elements, or fills in zeros."""
    data = np.asarray(function(*(value.data for value in values)))
    unknown = np.asarray(function(*(value.unknown for value in values)))
    if all(value.exact for value in values):
        return Value(values[0].dtype, data, data, data, unknown)
    low = np.asarray(function(*(value.low for value in values)))
    high = np.asarray(function(*(value.high for value in values)))
    return Value(values[0].dtype, data, low, high, unknown)


def reshaped(value, shape):
    return moved(lambda data: data.reshape(shape), value)


def mapped(function, *values, dtype=None, ulps=None, scale=0, bend=0):
    """Applies a pointwise function that is monotonic on each side of its first operand's zero.

    `ulps` bounds its own error, relative to the result plus `scale`: 0 is correctly rounded, and
    None is no rounding at all. `bend` bounds the second derivative of one that is not monotonic.
    """
    dtype = dtype or values[0].dtype
    data = np.asarray(function(*(value.data for value in values)))
    unknown = reduce(np.logical_or, (value.unknown for value in values))
    points = [[value.data] if value.exact else [value.low, value.high] for value in values]
    if not values[0].exact:
        points[0].append(np.clip(0, values[0].low, values[0].high))
    exact = all(value.exact for value in values)
    samples = [] if exact else [function(*corner) for corner in itertools.product(*points)]
    if dtype not in FLOATS:
        return Value.exactly(
            data, dtype, reduce(np.logical_or, (s != data for s in samples), unknown)
        )

    unknown = reduce(np.logical_or, (np.isnan(s) != np.isnan(data) for s in samples), unknown)
    low, high = reduce(np.fmin, samples, data), reduce(np.fmax, samples, data)
    result = Value.between(dtype, data, low, high, unknown)
    if bend:
        result = result.widened(bend * values[0].radius ** 2 / 2)
    if ulps is None or (ulps == 0 and dtype != "f64"):
        return result
    info = np.finfo(NUMPY[working_type(dtype)])
    subnormal = (result.size < info.tiny) & (result.size > 0)
    return result.widened(
        (ulps + 1) * float(info.eps) * (result.size + scale) + subnormal * info.tiny
    )


def sum_error(dtype, terms):
    """Relative to the sum of magnitudes: any order for a short sum, blocks or trees for a long."""
    return epsilon(working_type(dtype)) * (2 + min(terms / 2, 32 + 2 * math.sqrt(terms), 256))


def summed(function, value, terms):
    """Applies a function whose every result is a sum of at most `terms` elements."""
    unknown = function(value.unknown.astype(float)) > 0
    if not value.is_float:
        return Value.exactly(function(value.data), value.dtype, unknown)
    sums = (function(part) for part in (value.data, value.low, value.high))
    error = sum_error(value.dtype, terms) * function(value.size)
    return Value.between(value.dtype, *sums, unknown).widened(error)


def contracted(function, left, right, terms):
    """Applies a function whose every result is a sum of at most `terms` products."""
    data = np.asarray(function(left.data, right.data))
    unknown = np.zeros(data.shape, bool)
    if left.unknown.any():
        unknown |= function(left.unknown * 1.0, np.ones(right.shape)) > 0
    if right.unknown.any():
        unknown |= function(np.ones(left.shape), right.unknown * 1.0) > 0
    if not left.is_float:
        return Value.exactly(data, left.dtype, unknown)
    radius = sum_error(left.dtype, terms + 2) * function(left.size, right.size)
    if not left.exact:
        radius = radius + function(left.radius, right.size)
    if not right.exact:
        radius = radius + function(left.size, right.radius)
    if not (left.exact and right.exact):
        unknown |= ~np.isfinite(data)
    return Value.around(left.dtype, data, radius, unknown)


def step(function, *operands, ulps=1):
    """One step inside a compound operator, in its working type. Later operands may be numbers."""
    first = operands[0].working()
    rest = [o if isinstance(o, Value) else Value.exactly(o, first.dtype) for o in operands[1:]]
    return mapped(function, first, *rest, ulps=ulps)
