"""Matrix products, convolutions and attention."""

import json
import math

import numpy as np
import pytest

from graphs.case import Layout
from graphs.graph import Graph, operator_types, pictures


@pytest.mark.parametrize("dtype", operator_types("MatMul"))
def test_matmul_in_every_type(check, dtype):
    g = Graph()
    g.MatMul(g.random(dtype, 67, 45), g.random(dtype, 45, 131))
    check(g)


@pytest.mark.parametrize("dtype", ["f32", "f16"])
@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((256, 192), (192, 384)),
        ((1, 1000), (1000, 257)),
        ((130, 1000), (1000,)),
        ((33,), (33,)),
        ((5, 9001), (9001, 6)),
        ((40, 1), (1, 50)),
        ((2, 1, 17, 32), (3, 32, 24)),
        ((3, 0), (0, 4)),
    ],
    ids=str,
)
def test_matmul_shapes(check, dtype, left, right):
    g = Graph()
    g.MatMul(g.random(dtype, *left), g.random(dtype, *right))
    check(g)


@pytest.mark.parametrize(
    ("dtype", "turn_a", "turn_b", "addend"),
    [("f32", 1, 0, (72,)), ("f16", 0, 1, (136, 1)), ("f16", 1, 1, (136, 72)), ("bf16", 1, 0, ())],
    ids=str,
)
def test_gemm_with_an_epilogue(check, dtype, turn_a, turn_b, addend):
    g = Graph()
    a = g.random(dtype, *(136, 104)[:: -1 if turn_a else 1])
    b = g.weights(dtype, *(104, 72)[:: -1 if turn_b else 1], spread=0.1)
    y = g.Gemm(a, b, g.random(dtype, *addend), transA=turn_a, transB=turn_b, alpha=0.5, beta=1.5)
    g.Transpose(g.Mul(g.Gelu(g.keep(y)), g.random(dtype, 136, 72)))
    check(g)


@pytest.mark.parametrize(("dtype", "turned"), [("f16", 1), ("f32", 0)])
def test_gemm_with_batch_axes(check, dtype, turned):
    g = Graph()
    a, b = g.random(dtype, 2, 1, 40, 24), g.random(dtype, 3, *(24, 56)[:: -1 if turned else 1])
    g.Gemm(a, b, g.random(dtype, 3, 1, 56), transB=turned, alpha=0.25, beta=2.0)
    check(g)


@pytest.mark.parametrize(("rows", "depth", "steps"), [(70, 64, 1), (3, 40000, 2)])
def test_products_that_share_an_input(check, rows, depth, steps):
    g = Graph()
    x = g.random("f16", rows, depth)
    a, b, c, narrow = (
        g.MatMul(x, g.weights("f16", depth, columns, spread=depth**-0.5))
        for columns in (64, 64, 64, 24)
    )
    g.Add(a, g.weights("f16", 64))
    g.Transpose(g.Relu(b))
    g.Mul(c, g.random("f16", rows, 64))
    g.Neg(narrow)
    check(g)
    assert check.kinds(g.case()).count("contraction") == 2 * steps


@pytest.mark.parametrize("target", ["portable", "cpu", "nvidia-sm90"])
def test_queries_keys_and_values_come_of_one_kernel(ctl, tmp_path, target):
    """The keys are turned and scaled as PyTorch exports that."""
    g = Graph()
    x = g.random("f16", 2, 128, 96)
    q, k, v = (
        g.Transpose(
            g.Reshape(g.MatMul(x, g.weights("f16", 96, 96)), [0, 0, 3, 32]), perm=[0, 2, 1, 3]
        )
        for _ in range(3)
    )
    k = g.Reshape(g.Transpose(g.Reshape(k, [6, 128, 32]), perm=[0, 2, 1]), [2, 3, 32, 128])
    g.MatMul(g.Softmax(g.MatMul(g.Mul(q, 0.4), g.Mul(k, 0.4))), v)
    (tmp_path / "layer.json").write_text(json.dumps(g.case().workload))
    plan = json.loads(ctl("explain", tmp_path / "layer.json", "--target", target, "--json").stdout)
    kinds = [kernel["kind"] for kernel in plan["kernels"] if kernel["stage"] == "run"]
    assert kinds == ["contraction", "attention"]


def test_a_product_that_needs_its_sibling_comes_after_it(check):
    g = Graph()
    x = g.random("f32", 70, 64)
    gate, up = (g.MatMul(x, g.weights("f32", 64, 48)) for _ in range(2))
    g.Mul(g.Sigmoid(gate), up)
    check(g)


def test_matmul_of_views_written_over_its_input(check):
    g = Graph()
    a, b = g.random("f16", 96, 96), g.random("f16", 96, 96)
    y = g.MatMul(a, b)
    g.layouts = {a: Layout(1, resident=True), b: Layout(steps=(-1, 2)), y: Layout(1)}
    g.aliases = {y: a}
    check(g)


def test_infinities_stay_in_their_rows_and_columns(check):
    g = Graph()
    a, b = g.random("f16", 37, 21), g.random("f16", 21, 35)
    g.arrays[a][5, 0], g.arrays[a][-1, -1], g.arrays[b][-1, 7] = np.nan, np.inf, -np.inf
    g.MatMul(a, b)
    check(g)


@pytest.mark.parametrize("precision", ["tf32", "f16"])
def test_reduced_precision(check, precision):
    g = Graph(precision=precision)
    g.MatMul(g.random("f32", 130, 96), g.weights("f32", 96, 72))
    g.Conv(g.random("f32", 1, 16, 9, 9), g.weights("f32", 24, 16, 3, 3))
    check(g)


CONVOLUTIONS = {
    "1-d": ("f32", (2, 5, 41), (7, 5, 4), {"strides": [2], "dilations": [3], "pads": [5, 1]}),
    "3-d": ("f32", (1, 3, 6, 7, 8), (4, 3, 2, 3, 3), {"pads": [1, 0, 1, 0, 1, 1]}),
    "1x1": ("f16", (2, 64, 9, 7), (48, 64, 1, 1), {}),
    "1x1 strided": ("f16", (2, 32, 9, 8), (64, 32, 1, 1), {"strides": [2, 2]}),
    "3x3": ("f16", (2, 64, 14, 13), (128, 64, 3, 3), {"pads": [1, 1, 1, 1]}),
    "stem": ("f16", (1, 3, 33, 31), (64, 3, 7, 7), {"strides": [2, 2], "pads": [3, 3, 3, 3]}),
    "patches": ("f16", (2, 3, 16, 24), (20, 3, 2, 8), {"strides": [2, 8], "pads": [1, 0, 0, 4]}),
    "groups": ("bf16", (2, 12, 8, 9), (9, 4, 3, 2), {"group": 3, "auto_pad": "SAME_LOWER"}),
    "depthwise": ("f16", (2, 24, 13, 11), (24, 1, 3, 3), {"group": 24, "pads": [1, 1, 1, 1]}),
    "multiplier": (
        "f64",
        (1, 5, 12, 13),
        (10, 1, 5, 5),
        {"group": 5, "strides": [2, 1], "auto_pad": "SAME_UPPER"},
    ),
}


@pytest.mark.parametrize("channels_last", [False, True], ids=["planes", "pixels"])
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_conv(check, name, channels_last):
    dtype, shape, filters, options = CONVOLUTIONS[name]
    g = Graph()
    x, restore = pictures(g, dtype, shape, channels_last)
    weights = g.weights(dtype, *filters, spread=math.prod(filters[1:]) ** -0.5)
    restore(g.Conv(x, weights, g.weights(dtype, filters[0]), **options))
    check(g)


def test_residual_block_with_batch_normalization(check):
    g = Graph()
    y = x = g.random("f32", 2, 16, 9, 10)
    for _ in range(2):
        y = g.Conv(y, g.weights("f32", 16, 16, 3, 3, spread=0.1), pads=[1, 1, 1, 1])
        variance = g.constant("f32", g.generator.uniform(0.5, 2, 16))
        y = g.Relu(g.BatchNormalization(y, *(g.weights("f32", 16) for _ in range(3)), variance))
    g.GlobalAveragePool(g.keep(g.Add(y, x)))
    check(g)


@pytest.mark.parametrize(
    ("dtype", "shape", "filters", "options"),
    [
        ("f32", (2, 3, 9), (3, 4, 3), {"dilations": [2]}),
        ("f16", (2, 16, 5, 6), (16, 8, 4, 4), {"strides": [2, 2], "pads": [1, 1, 1, 1]}),
        (
            "f32",
            (1, 6, 4, 5),
            (6, 2, 3, 2),
            {"group": 3, "strides": [3, 2], "output_padding": [2, 1]},
        ),
        ("f32", (1, 2, 4, 5), (2, 3, 3, 3), {"strides": [2, 2], "auto_pad": "SAME_UPPER"}),
        (
            "f32",
            (1, 2, 3, 4, 3),
            (2, 2, 2, 3, 3),
            {"strides": [1, 2, 2], "output_shape": [4, 8, 6]},
        ),
    ],
    ids=["1-d", "doubling", "groups", "same", "3-d"],
)
def test_conv_transpose(check, dtype, shape, filters, options):
    g = Graph()
    bias = g.weights(dtype, filters[1] * options.get("group", 1))
    g.ConvTranspose(g.random(dtype, *shape), g.weights(dtype, *filters), bias, **options)
    check(g)


@pytest.mark.parametrize(
    ("dtype", "queries", "keys", "depth", "mask", "options"),
    [
        ("f16", 128, 256, 64, None, {}),
        ("f16", 131, 131, 32, None, {"is_causal": 1}),
        ("bf16", 1, 301, 128, "bf16", {}),
        ("f16", 70, 45, 80, "bool", {"scale": 0.25}),
        ("f32", 33, 150, 40, "f32", {"softcap": 2.0}),
    ],
    ids=str,
)
def test_attention(check, dtype, queries, keys, depth, mask, options):
    g = Graph()
    q = g.random(dtype, 2, 4, queries, depth)
    k, v = (g.random(dtype, 2, 2, keys, depth) for _ in range(2))
    g.Attention(q, k, v, mask and g.random(mask, 2, 1, queries, keys), **options)
    check(g)


def test_attention_with_packed_heads_and_a_past(check):
    g = Graph()
    q, k, v = (g.random("f32", 2, 5, 3 * 8) for _ in range(3))
    past = [g.random("f32", 2, 3, 11, 8) for _ in range(2)]
    g.Attention(q, k, v, None, *past, q_num_heads=3, kv_num_heads=3, results=4)
    check(g)


def test_a_query_that_sees_no_key_gives_zeros(check):
    g = Graph()
    q, k, v = (g.random("f32", 1, 2, 9, 32) for _ in range(3))
    short_mask = g.input("bool", np.arange(7) > 1)
    y = g.Attention(q, k, v, short_mask, is_causal=1)
    assert not check(g)[y][0, :, :2].any()


@pytest.mark.parametrize("dtype", ["f32", "f16"])
def test_spelt_out_attention_whose_first_keys_are_masked(check, dtype):
    g = Graph()
    q, k, v = (g.Reshape(g.random(dtype, 2, 200, 96), [0, 0, 3, 32]) for _ in range(3))
    q, k, v = (
        g.Transpose(x, perm=p)
        for x, p in zip((q, k, v), ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]))
    )
    mask = g.input(dtype, np.where(np.arange(200) < [[[[150]]], [[[0]]]], -np.inf, 0))
    weights = g.Softmax(g.Add(g.Div(g.MatMul(q, k), 32**0.5), mask))
    g.Reshape(g.Transpose(g.MatMul(weights, v), perm=[0, 2, 1, 3]), [0, 0, -1])
    check(g)


@pytest.mark.parametrize(
    ("m", "k", "n"),
    [
        (5847, 72, 1016),
        (1603, 1032, 2040),
        (4279, 72, 1016),
        (5345, 72, 1016),
        (9831, 72, 504),
        (25819, 136, 184),
        (49477, 72, 88),
        (39711, 72, 88),
        (68107, 72, 312),
        (8797, 136, 504),
        (2047, 2048, 2040),
        (1999, 264, 3001),
    ],
)
def test_products_that_fill_the_device(daemon, connection, m, k, n):
    """On 132 compute units these choose different tiles for the copy engine. Every sum is exact."""
    if daemon.status()["matrix"] == "portable":
        pytest.skip("this device has no tensor cores")
    generator = np.random.default_rng(m)
    x, w, r = (generator.integers(-2, 3, s).astype("f2") for s in [(m, k), (k, n), (m, n)])
    port = {"dtype": "f16"}
    workload = {
        "version": 1,
        "inputs": [port | {"name": "x", "shape": [m, k]}, port | {"name": "r", "shape": [m, n]}],
        "constants": [port | {"name": "w", "shape": [k, n]}],
        "ops": [
            {"op": "MatMul", "in": ["x", "w"], "out": ["product"]},
            {"op": "Add", "in": ["product", "r"], "out": ["y"]},
        ],
        "outputs": ["y"],
    }
    y = connection.load(workload, {"w": w})(x=x, r=r)
    assert np.array_equal(y, x.astype("f8") @ w.astype("f8") + r)
