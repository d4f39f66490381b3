"""Random operators, for a job whose seed is JOB_SEED. One with no `seed` attribute draws by its
place in the workload, which is not known here, so neither are its values."""

import math

import numpy as np

from .values import Value, epsilon, moved, step, working_type

JOB_SEED = 0xFEDCBA9876543210
DIGITS = {"bf16": 8, "f16": 11, "f32": 24, "f64": 53}
WORD = 2**32 - 1


def philox(counter, stream, key):
    """The first two words of Philox4x32-10, as one."""
    a, b, c, d = counter & WORD, counter >> 32, np.uint64(stream & WORD), np.uint64(stream >> 32)
    for turn in range(10):
        p, q = a * 0xD2511F53, c * 0xCD9E8D57
        keys = (key + turn * 0x9E3779B9) & WORD, ((key >> 32) + turn * 0xBB67AE85) & WORD
        a, b, c, d = q >> 32 ^ b ^ keys[0], q & WORD, p >> 32 ^ d ^ keys[1], p & WORD
    return b << 32 | a


def bits(shape, seed):
    stream = int(~np.float64(seed or 0).view(np.uint64))
    return philox(np.arange(math.prod(shape), dtype=np.uint64), stream, JOB_SEED).reshape(shape)


def fractions(shape, dtype, seed):
    data = (bits(shape, seed) >> 64 - DIGITS[dtype]) * 2.0 ** -DIGITS[dtype]
    return Value.exactly(data, dtype, seed is None)


def uniform(shape, dtype="f32", seed=None, low=0.0, high=1.0):
    u = fractions(shape, dtype, seed)
    y = Value.exactly(low + u.data * (high - low), dtype, u.unknown)
    y = y.widened(2 * epsilon(working_type(dtype)) * (abs(low) + abs(high)))
    return y.doubting(y.settled().high >= high)


def normal(shape, dtype="f32", seed=None, mean=0.0, scale=1.0):
    drawn = bits(shape, seed)
    radius = np.sqrt(-2 * np.log((np.float32(drawn >> 32) + np.float32(0.5)).astype(float) / 2**32))
    data = radius * np.sin(drawn.astype(np.int32) * np.pi / 2**32) * scale + mean
    return Value.exactly(data, dtype, seed is None).widened(1e-6 * (radius * scale + abs(mean)))


def like(function):
    return lambda x, dtype=None, **options: function(x.shape, dtype or x.dtype, **options)


def bernoulli(p, dtype=None, seed=None):
    u = fractions(p.shape, working_type(p.dtype), seed)
    unknown = u.unknown | p.unknown | ((u.data < p.low) != (u.data < p.high))
    return Value.exactly(u.data < p.data, dtype or p.dtype, unknown)


def multinomial(x, dtype, seed=None, sample_size=1):
    """Which of its classes is drawn turns on the last bit of their weights."""
    possible = x.high > x.low.max(1, keepdims=True) - 23
    unknown = (possible.sum(1) != 1) | x.unknown.any(1)
    data = np.repeat(x.data.argmax(1)[:, None], sample_size, 1)
    return Value.exactly(data, dtype, unknown[:, None])


def dropout(x, ratio=None, training_mode=None, seed=None):
    ratio = (ratio.data.item() if ratio else 0.5) if training_mode and training_mode.data else 0
    if not ratio:
        return x, Value.exactly(np.ones(x.shape, bool))
    u = fractions(x.shape, working_type(x.dtype), seed)
    mask, scaled = u.data >= ratio, step(np.multiply, x, 1 / (1 - ratio), ulps=2).as_type(x.dtype)
    y = moved(lambda data: np.where(mask, data, np.zeros_like(data)), scaled)
    return y.doubting(u.unknown), Value.exactly(mask, "bool", u.unknown)


OPERATORS = {
    "RandomUniform": uniform,
    "RandomUniformLike": like(uniform),
    "RandomNormal": normal,
    "RandomNormalLike": like(normal),
    "Bernoulli": bernoulli,
    "Multinomial": multinomial,
    "Dropout": dropout,
}
RANDOM = set(OPERATORS) - {"Dropout"}
