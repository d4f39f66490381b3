"""Few rows times weights, as a decoder has them, and what rides in such a product. A CPU's own
kernels are reductions, so it is given a GPU's."""

import json

import numpy as np
import pytest

from graphs.graph import Graph, tensor
from graphs.growth import Growth, require
from graphs.recipes import WEIGHTS
from graphs.runner import Checker
from harness import Daemon
from networks import llama

lengthy = pytest.mark.lengthy


@pytest.fixture(scope="module")
def check(shared_daemon, pytestconfig):
    options = [] if shared_daemon.on_gpu else ["--target", "portable"]
    with Daemon(*options) as daemon, Checker(daemon, pytestconfig.getoption("--tune")) as checker:
        yield checker


def launches(check, g):
    return sum(kernel["stage"] == "run" for kernel in check.load(g.case()).explain()["kernels"])


def linear(g, x, columns):
    dtype, depth = g.values[x].dtype, g.values[x].shape[-1]
    return g.Gemm(x, g.weights(dtype, columns, depth, spread=depth**-0.5), transB=1)


def quantised(g, x, columns, levels="u4", block=32, has_zeros=True):
    dtype, depth = g.values[x].dtype, g.values[x].shape[-1]
    kind, packs = "i8" if levels == "i8" else "u8", levels == "u4"
    codes = g.constant(kind, g.generator.integers(0, 256, (columns, depth // (1 + packs))))
    codes = g.Unpack(codes, tensor("i64", depth), bits=4) if packs else codes
    blocks = columns, depth // block
    zeros = [g.constant(kind, g.generator.integers(0, 16 if packs else 256, blocks))] * has_zeros
    scales = g.weights(dtype, *blocks, spread=0.01)
    weights = g.DequantizeLinear(codes, scales, *zeros, axis=1, block_size=block)
    return g.Gemm(x, weights, transB=1)


@pytest.mark.parametrize(
    ("dtype", "rows", "depth", "columns"),
    [
        ("f16", 1, 584, 37),
        pytest.param("f32", 1, 4104, 70, marks=lengthy),
        pytest.param("bf16", 1, 32, 16, marks=lengthy),
        pytest.param("f16", 3, 1024, 1030, marks=lengthy),
        pytest.param("f16", 16, 1032, 1024, marks=lengthy),
        pytest.param("bf16", 11, 128, 9000, marks=lengthy),
    ],
)
def test_a_norm_a_gate_and_a_residual_ride_in_the_products(check, dtype, rows, depth, columns):
    g = Graph()
    x = g.random(dtype, rows, depth)
    y = g.RMSNormalization(x, g.weights(dtype, depth))
    g.Add(g.Mul(g.Relu(linear(g, y, columns)), linear(g, y, columns)), g.random(dtype, columns))
    check(g)
    assert rows > 1 or launches(check, g) == 1


@pytest.mark.parametrize("dtype", ["f32", pytest.param("f16", marks=lengthy)])
def test_siblings_differ_in_width_and_others_get_the_norm_too(check, dtype):
    g = Graph()
    operands = g.random(dtype, 1, 96), g.weights(dtype, 96), g.weights(dtype, 96)
    y, _, _ = g.LayerNormalization(*operands, results=3)
    for columns in 50, 17, 17, 17:
        linear(g, g.keep(y), columns)
    check(g)
    assert launches(check, g) == 1


@lengthy
def test_a_map_rides_unless_the_product_needs_more_of_it_than_its_factor(check):
    for adds, count in (False, 1), (True, 2):
        g = Graph()
        x = g.Tanh(g.random("f16", 1, 64))
        y = linear(g, x, 64)
        if adds:
            g.Add(y, x)
        check(g)
        assert launches(check, g) == count


@lengthy
def test_a_product_may_overwrite_what_its_norm_reads(check):
    g = Graph()
    x = g.random("f32", 1, 512)
    g.aliases[linear(g, g.RMSNormalization(x, g.weights("f32", 512)), 512)] = x
    check(g)


@lengthy
@pytest.mark.parametrize("side", [0, 1])
def test_an_infinity_in_the_last_vector_counts_once(check, side):
    factors = [np.ones((1, 40)), np.ones((16, 40))]
    factors[side][0, -1] = np.inf
    g = Graph()
    g.Gemm(g.input("f16", factors[0]), g.constant("f16", factors[1]), transB=1)
    [result] = check(g, most_unknown=1).values()
    assert result[0, 0] == np.inf


@pytest.mark.parametrize(
    ("dtype", "levels", "rows", "depth", "block", "has_zeros"),
    [
        ("f16", "u4", 1, 576, 32, True),
        *(
            pytest.param(*case, marks=lengthy)
            for case in [
                ("f16", "u4", 1, 4096, 128, False),
                ("f16", "u4", 1, 48, 16, True),
                ("f16", "u4", 1, 40, 4, True),
                ("f16", "u4", 40, 2048, 32, True),
                ("f16", "u4", 130, 2048, 32, True),
                ("f16", "i8", 1, 1056, 32, True),
                ("f16", "i8", 130, 256, 32, False),
                ("f16", "u8", 5, 2048, 2048, True),
                ("bf16", "u4", 1, 256, 32, True),
                ("f32", "u4", 1, 256, 32, True),
            ]
        ),
    ],
)
def test_codes_are_widened_in_the_product(check, dtype, levels, rows, depth, block, has_zeros):
    g = Graph()
    quantised(g, g.random(dtype, rows, depth), 520, levels, block, has_zeros)
    check(g)


@lengthy
def test_twins_may_have_weights_of_different_forms(check):
    g = Graph()
    x = g.random("f16", 1, 256)
    g.Mul(quantised(g, x, 40), quantised(g, x, 40, "i8"))
    g.Mul(quantised(g, x, 24), linear(g, x, 24))
    check(g)
    assert launches(check, g) == 1


@lengthy
@pytest.mark.parametrize("faults", [{"largest_group": 1}, {"local_bytes": 1024}])
def test_it_shrinks_to_what_the_device_allows(start, faults):
    g = Graph()
    y = g.Softmax(g.random("f32", 1, 160))
    g.Mul(linear(g, y, 18), linear(g, y, 18))
    with Checker(start.faulty("--target", "portable", faults=faults)[0]) as check:
        check(g)
        assert launches(check, g) == 1


@lengthy
def test_a_norm_that_is_stored_in_another_order_keeps_its_kernel(check):
    g = Graph()
    y = g.Transpose(g.Softmax(g.random("f32", 4, 2, 8)), perm=[1, 0, 2])
    linear(g, g.Reshape(y, [1, 64]), 16)
    y = g.Transpose(g.Reshape(g.Softmax(g.random("f32", 64)), [4, 2, 8]), perm=[1, 0, 2])
    linear(g, g.Reshape(y, [1, 64]), 16)
    check(g)


def project(g, x):
    require(g.dtype(x) in ("f16", "bf16", "f32") and g.values[x].data.size % 8 == 0)
    require(32 <= g.values[x].data.size <= 1024)
    row = g.Reshape(x, [1, -1]) if len(g.shape(x)) != 2 or g.shape(x)[0] > 1 else x
    results = [linear(g, row, g.choose([32, 32, 40, 64])) for _ in range(g.between(1, 3))]
    if len(results) > 1 and g.shape(results[-1]) == g.shape(results[-2]):
        g.Mul(*results[-2:])


@lengthy
@pytest.mark.parametrize("seed", range(60))
@np.errstate(all="ignore")
def test_among_random_operators(check, seed):
    g = Growth(seed, 4096)
    g.room, dtype = 4096, g.choose(["f16", "f32"])
    x = g.random(dtype, 1, g.choose([32, 64, 200]))
    for recipe in g.dice.choices(list(WEIGHTS), list(WEIGHTS.values()), k=5):
        for each in recipe, project:
            if g.chance(0.6) and g.attempt(each, x) and g.chance(0.8):
                x = g.ops[-1]["out"][0]
    g.Identity(x)
    g.kept = [name for op in g.ops for name in op["out"] if g.chance(0.1)]
    g.bind()
    check(g, most_unknown=1)


def plan_of_llama(ctl, folder, layers, dtype="f2", bits=None):
    """The kernels that a token launches on NVIDIA."""
    path = llama.export(folder / str(layers), llama.Sizes(layers, 64, 4, 2, 96, 128), dtype, bits)
    sizes = {"batch_size": 1, "sequence_length": 1, "past_sequence_length": 30}
    sizes["past_sequence_length + sequence_length"] = 31
    options = [f"--dim={name}={size}" for name, size in sizes.items()]
    report = ctl("explain", path, "--target", "nvidia-sm90", "--source", "--json", *options)
    return [kernel for kernel in json.loads(report.stdout)["kernels"] if kernel["stage"] == "run"]


@pytest.mark.parametrize(("dtype", "bits"), [("f2", None), ("f4", None), ("f2", 4)])
def test_a_token_takes_five_launches_a_layer(ctl, tmp_path, dtype, bits):
    kernels = plan_of_llama(ctl, tmp_path, 10, dtype, bits)
    layer = ["contraction", "attention", "contraction", "contraction", "contraction"]
    assert [kernel["kind"] for kernel in kernels] == ["map", *10 * layer, "contraction"]
    assert len({kernel["source"] for kernel in kernels}) <= 9
