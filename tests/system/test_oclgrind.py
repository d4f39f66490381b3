"""Each kind of kernel, shaped as for a GPU, in Oclgrind's simulator: no race, no stray access."""

import pytest

from graphs.case import Layout
from graphs.graph import Graph, pictures
from graphs.runner import Checker
from harness import Daemon

pytestmark = pytest.mark.unsanitized


def tail(g):
    x = g.random("f16", 5, 61)
    y = g.Gelu(g.Add(x, g.random("f16", 61)))
    g.layouts = {x: Layout(1), y: Layout(3)}


def tiled(g):
    g.Add(g.Transpose(g.random("f32", 67, 45)), g.random("f32", 45, 67))


def views(g):
    x = g.Pad(g.Concat(g.random("u8", 7, 5), g.random("u8", 7, 3), axis=1), [1, 2, 3, 4])
    g.Gather(x, g.input("i32", [10, -11, 3]))


def rows(g):
    g.LayerNormalization(g.random("f16", 3, 1001), g.weights("f16", 1001))


def long_odd_rows(g):
    g.Softmax(g.random("f16", 3, 9001))


def short_rows(g):
    g.Softmax(g.random("f32", 71, 13))


def columns(g):
    g.ReduceSum(g.random("f32", 1031, 35), [0])


def sorts(g):
    g.TopK(g.random("f32", 2, 4500), [3000], results=2)
    g.TopK(g.random("i32", 4500), [9], results=2)
    g.TopK(g.random("f16", 70, 11), [11], results=2)


def transforms(g):
    g.DFT(g.random("f32", 7, 360, 1), onesided=1)
    g.DFT(g.random("f32", 2, 17, 2), inverse=1)


def scatters(g):
    for shape, count in ((9,), 5000), ((9001,), 70), ((5, 8), 100):
        places = g.input("i64", g.generator.integers(0, shape[0], (count, 1)))
        updates = g.random("f32", count, *shape[1:])
        g.ScatterND(g.random("f32", *shape), places, updates, reduction="add")


def long_row(g):
    g.ArgMax(g.random("f32", 70001))


def split_rows(g):
    g.LayerNormalization(g.random("f32", 1, 40001), g.weights("f32", 40001))


def split_columns(g):
    g.LogSoftmax(g.random("f32", 4500, 8), axis=0)


def scan(g):
    g.CumSum(g.random("f32", 2, 1500), 1)
    g.CumSum(g.random("f32", 16387), 0, exclusive=1, reverse=1)
    g.CumSum(g.random("i32", 4100, 4), 0)


def matmul(g):
    g.Relu(g.MatMul(g.random("f32", 67, 37), g.random("f32", 37, 70)))


def skinny(g):
    g.Gemm(g.random("f16", 3, 1100), g.weights("f16", 19, 1100), transB=1)


def conv(g):
    x, restore = pictures(g, "f16", (1, 8, 9, 7), channels_last=True)
    restore(g.Conv(x, g.weights("f16", 20, 8, 3, 3), g.weights("f16", 20), pads=[1, 1, 1, 1]))


def stem(g):
    g.Conv(g.random("f16", 1, 3, 9, 7), g.weights("f16", 8, 3, 3, 3), pads=[1, 1, 1, 1])


def siblings(g):
    x = g.random("f16", 5, 1100)
    g.Relu(g.MatMul(x, g.weights("f16", 1100, 12)))
    g.Add(g.MatMul(x, g.weights("f16", 1100, 12)), g.weights("f16", 12))


def depthwise(g):
    x, restore = pictures(g, "f16", (1, 16, 9, 7), channels_last=True)
    restore(g.Conv(x, g.weights("f16", 16, 1, 3, 3), group=16, pads=[1, 1, 1, 1]))


def pool(g):
    g.MaxPool(g.random("f32", 1, 3, 11, 9), kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1])


def resize(g):
    x, _ = pictures(g, "u8", (1, 3, 11, 9), channels_last=True)
    g.Resize(g.Cast(x, to="f32"), None, None, [1, 3, 16, 7], mode="linear")
    g.Resize(g.Cast(x, to="f16"), None, None, [1, 3, 7, 16], mode="cubic")


def attention(g):
    g.Attention(g.random("f16", 1, 1, 19, 32), *(g.random("f16", 1, 1, 70, 32) for _ in range(2)))


def quantised(g):
    codes = g.constant("u8", g.generator.integers(0, 256, (19, 24)))
    scales = g.weights("f32", 19, 3)
    weights = g.DequantizeLinear(g.Unpack(codes, 48, bits=4), scales, block_size=16)
    g.Gemm(g.random("f32", 21, 48), weights, transB=1)
    g.MatMulInteger(g.random("u8", 21, 37), g.weights("i8", 37, 19))


def recurrent(g):
    g.LSTM(
        g.random("f32", 3, 2, 4),
        g.weights("f32", 1, 160, 4),
        g.weights("f32", 1, 160, 40, spread=0.1),
        hidden_size=40,
    )


def thin(g):
    x = g.RMSNormalization(g.random("f16", 1, 40), g.weights("f16", 40))
    first, twin, _ = (g.Gemm(x, g.weights("f16", n, 40), transB=1) for n in (17, 17, 19))
    g.Mul(first, twin)


KINDS = {
    "map": [tail, tiled, views],
    "reduce": [rows, long_odd_rows, short_rows, columns, long_row, split_rows, split_columns, scan],
    "contraction": [matmul, skinny, conv, stem, siblings, quantised, thin],
    "window": [depthwise, pool, resize],
    "attention": [attention],
    "recurrence": [recurrent],
    "sort": [sorts],
    "tally": [scatters],
    "fourier": [transforms],
}


@pytest.fixture(scope="module")
def simulator():
    with Daemon(simulated=True) as daemon:
        yield daemon


@pytest.mark.parametrize(("kind", "build"), [(kind, b) for kind in KINDS for b in KINDS[kind]])
def test_kernel_is_clean(simulator, kind, build):
    g = Graph()
    build(g)
    with Checker(simulator) as check:
        check(g)
        assert kind in check.kinds(g.case())


def test_a_batch_is_clean(start):
    g = Graph()
    g.Softmax(g.random("f32", 2, 40))
    with Checker(start(simulated=True, daemon={"hot_jobs": 1})) as check:
        assert check.in_batches([g.case()] * 2)
