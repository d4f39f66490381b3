"""A use of each operator that is composed of others, for any count `n` from 1. Each brings inputs
of its own, and the rest of a random graph grows from its results."""

import numpy as np

from .growth import require


def below(g, limit, *shape, low=0):
    return g.input("i64", g.generator.integers(low, limit, shape))


def levels(g, dtype, *shape):
    return g.generator.integers(0, 256, shape).astype("u1").view(dtype[0] + "1")


def einsum(g, real, n):
    equation = g.choose(
        ["bij,bjk->bik", "...ij,kj", "bii->ib", "ib,jb,ij->b", "b...,i->i...", "ijb,jib"]
    )
    lengths = {"b": n, "i": 3, "j": 8, "k": 5, ".": 2}
    terms = equation.partition("->")[0].replace("...", ".").split(",")
    g.Einsum(*(real(*map(lengths.get, term)) for term in terms), equation=equation)


def integer_matmul(g, real, n):
    left, right = g.choose(["u8", "i8"]), g.choose(["u8", "i8"])
    a, b = g.input(left, levels(g, left, n, 40)), g.given(levels(g, right, 40, 24))
    zeros = [g.given(levels(g, left)), g.given(levels(g, right, *g.choose([(), (24,)])))]
    g.MatMulInteger(a, b, *zeros[: g.between(0, 2)])


def integer_conv(g, real, n):
    x, weights = g.input("u8", levels(g, "u8", n, 3, 6, 5)), g.given(levels(g, "i8", 4, 3, 3, 2))
    g.ConvInteger(x, weights, g.given(levels(g, "u8")), g.given(levels(g, "i8")), pads=[1, 0, 1, 1])


def packing(g, real, n):
    bits = g.between(1, 8)
    codes = g.input("u8", g.generator.integers(0, 2**bits, (n, 24)))
    g.Unpack(g.Pack(codes, bits=bits, **g.options(output_type=["u32"])), 24, bits=bits)


def loss(g, real, n):
    operator = g.choose(["NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"])
    options = g.options(ignore_index=[1], reduction=["none", "sum"])
    weights = g.input("f32", g.generator.uniform(0.5, 2, 5)) if g.chance(0.5) else None
    g.op(operator, g.random("f32", n, 5, 6), below(g, 5, n, 6), weights, **options)


def rotary(g, real, n):
    turned, options = g.choose([4, 8]), g.options(interleaved=[1])
    tables = real(9, turned // 2), real(9, turned // 2), below(g, 9, 2, n)
    g.RotaryEmbedding(real(2, n, 24), *tables, num_heads=3, rotary_embedding_dim=turned, **options)


def grid_sample(g, real, n):
    options = g.options(mode=["cubic"], padding_mode=["border", "reflection"], align_corners=[1])
    if options.get("mode") == "cubic" and options.get("padding_mode") == "border":
        del options["mode"]  # there ONNX's evaluator departs from ONNX Runtime and PyTorch
    g.GridSample(real(n, 2, 4, 5), real(n, 3, 2, 2), **options)


def regions(g, real, n):
    corners = g.generator.integers(0, 12, (n, 2)) / 4
    boxes = g.input("f32", np.hstack([corners, corners + g.generator.integers(4, 24, (n, 2)) / 4]))
    options = g.options(sampling_ratio=[2], mode=["max"], spatial_scale=[0.5])
    g.RoiAlign(g.random("f32", 2, 2, 7, 8), boxes, below(g, 2, n), output_width=2, **options)


def recurrent(g, real, n):
    operator, gates = g.choose([("RNN", 1), ("GRU", 3), ("LSTM", 4)])
    x, weights = real(n, 2, 4), [real(1, 3 * gates, length) for length in (4, 3)]
    g.op(operator, x, weights[0], g.given(g.arrays[weights[1]] / 4), hidden_size=3, results=2)


USES = {
    "LSTM": recurrent,
    "Einsum": einsum,
    "MatMulInteger": integer_matmul,
    "ConvInteger": integer_conv,
    "Pack": packing,
    "SoftmaxCrossEntropyLoss": loss,
    "RotaryEmbedding": rotary,
    "GridSample": grid_sample,
    "RoiAlign": regions,
    "GeGLU": lambda g, real, n: g.GeGLU(real(n, 9), real(n, 9), **g.options(approximate=["tanh"])),
    "SwiGLU": lambda g, real, n: g.SwiGLU(real(n, 9), real(n, 9), alpha=1.5),
    "DynamicQuantizeLinear": lambda g, real, n: g.DynamicQuantizeLinear(
        g.random("f32", n, 7), results=3
    ),
    "CenterCropPad": lambda g, real, n: g.CenterCropPad(real(n, 7), [4, 10]),
    "CumProd": lambda g, real, n: g.CumProd(real(3, n), 1, **g.options(exclusive=[1], reverse=[1])),
    "LogCumSumExp": lambda g, real, n: g.LogCumSumExp(real(n, 3)),
    "LpNormalization": lambda g, real, n: g.LpNormalization(real(n, 6), **g.options(p=[1])),
    "MeanVarianceNormalization": lambda g, real, n: g.MeanVarianceNormalization(
        real(n, 2, 3, 4), axes=[0, 2, 3]
    ),
    "LRN": lambda g, real, n: g.LRN(real(n, 5, 2, 3), size=g.between(1, 4), alpha=0.5),
    "OneHot": lambda g, real, n: g.OneHot(below(g, 5, n, 2, low=-5), 5, real(2), axis=1),
    "EyeLike": lambda g, real, n: g.EyeLike(real(n, 5), k=g.between(-1, 2), dtype="f32"),
    "Hardmax": lambda g, real, n: g.Hardmax(real(n, 6), axis=g.between(0, 1)),
    "TensorScatter": lambda g, real, n: g.TensorScatter(
        real(2, 18, 3), real(2, n, 3), below(g, 5, 2), **g.options(mode=["circular"])
    ),
    "ReverseSequence": lambda g, real, n: g.ReverseSequence(
        real(n, 3, 2), below(g, n + 1, 3, low=1), batch_axis=1, time_axis=0
    ),
    "CausalConvWithState": lambda g, real, n: g.CausalConvWithState(
        real(2, 3, n), real(3, 1, 3), real(3), real(2, 3, 2), activation="silu", results=2
    ),
    "GroupedMatMul": lambda g, real, n: g.GroupedMatMul(
        real(n, 8), real(3, 8, 8), below(g, 3, n, 2), real(3, 8), transB=g.between(0, 1)
    ),
    "Det": lambda g, real, n: g.Det(real(n, 3, 3)),
    "LpPool": lambda g, real, n: g.LpPool(real(n, 2, 7), kernel_shape=[3], p=g.between(1, 3)),
    "GlobalLpPool": lambda g, real, n: g.GlobalLpPool(real(n, 2, 7), p=g.between(1, 3)),
    "DeformConv": lambda g, real, n: g.DeformConv(
        real(n, 2, 4, 3), real(3, 2, 2, 2), real(n, 8, 3, 2), real(3), real(n, 4, 3, 2)
    ),
    "AffineGrid": lambda g, real, n: g.AffineGrid(
        real(2, 2, 3), [2, 1, n + 1, 4], align_corners=g.between(0, 1)
    ),
}


def composed(g, x):
    dtype = g.dtype(x)
    require(dtype in ("f16", "f32", "f64"))
    g.choose(list(USES.values()))(g, lambda *shape: g.random(dtype, *shape), g.between(1, 9))
