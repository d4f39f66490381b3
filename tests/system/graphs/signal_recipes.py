"""Recipes for transforms and random numbers: see recipes.py."""

from reference.values import FLOATS

from .graph import tensor
from .growth import require

WINDOWS = ["HannWindow", "HammingWindow", "BlackmanWindow"]


def dft(g, x):
    shape = g.shape(x)
    require(shape and all(shape))
    if len(shape) < 2 or shape[-1] > 2:
        x = g.Unsqueeze(x, [-1])
    axis = g.between(0, len(g.shape(x)) - 2)
    length = max(g.length(), 1) if g.chance(0.3) or shape[axis] == 1 else None
    g.DFT(x, length, axis, **g.options(inverse=[0, 1], onesided=[0, 1]))


def stft(g, x):
    dtype = g.dtype(x)
    require(dtype in FLOATS and g.values[x].data.size >= 4)
    x = g.Reshape(x, [1, -1, 1])
    length, window = g.between(2, min(g.shape(x)[1], 40)), None
    if g.chance(0.8):
        window = g.op(g.choose(WINDOWS), length, output_datatype=dtype, periodic=g.between(0, 1))
    y = g.STFT(x, g.between(length // 2, length), window, length)
    if g.chance(0.5):
        mels = g.MelWeightMatrix(g.between(1, 9), length, 8000, 20.0, 3900.0, output_datatype=dtype)
        g.MatMul(g.ReduceSumSquare(y, [-1], keepdims=0), mels)


def draw(g, x):
    require(g.dtype(x) in FLOATS)
    seed, shape = g.between(0, 9) / 2, list(g.shape(x))
    match g.between(0, 4):
        case 0:
            operator = g.choose(["RandomUniform", "RandomNormal"])
            g.Add(x, g.op(operator, shape=shape, dtype=g.dtype(x), seed=seed))
        case 1:
            g.RandomUniformLike(x, seed=seed, **g.options(low=[-2.0], high=[3.0], dtype=FLOATS))
        case 2:
            g.Mul(x, g.RandomNormalLike(x, seed=seed, **g.options(mean=[-2.0], scale=[3.0])))
        case 3:
            g.Bernoulli(x, seed=seed, **g.options(dtype=["bool", "i64", "f32"]))
        case 4 if len(shape) == 2 and shape[1]:
            g.Multinomial(g.Mul(x, 4096), dtype="i32", sample_size=g.length(9))
        case 4:
            g.Dropout(x, 0.25, tensor("bool", True), seed=seed, results=2)
