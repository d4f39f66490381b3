"""Rows too long for a GPU's registers, whose softmaxes and variances are taken about a pivot."""

import json

import numpy as np
import pytest

from graphs.graph import Graph
from graphs.runner import Checker
from harness import Daemon

# A team loops over each row of the first shape. The others are split into parts.
SHAPES = [((2, 9001), 1), ((2, 70000), 1), ((9001, 8), 0)]
# PoCL takes long to compile the kernels that join several sums of parts.
COSTLY_SHAPES = [
    SHAPES[0],
    *(pytest.param(*each, marks=pytest.mark.lengthy) for each in SHAPES[1:]),
]
LARGEST = float(np.finfo(np.float32).max)


@pytest.fixture(scope="module")
def gpu_shaped(shared_daemon):
    with Daemon(*([] if shared_daemon.on_gpu else ["--target", "portable"])) as daemon:
        yield daemon


@pytest.fixture
def check(gpu_shaped, pytestconfig):
    with Checker(gpu_shaped, pytestconfig.getoption("--tune")) as checker:
        yield checker


def with_row(g, dtype, shape, axis, row):
    """A random input, whose first row is given."""
    x = g.random(dtype, *shape, spread=4)
    np.moveaxis(g.arrays[x], axis, -1)[0] = row
    return x


def but_for(row, place, value):
    return np.where(np.arange(len(row)) == place % len(row), value, row)


def awkward_rows(length):
    noise = np.random.default_rng(0).standard_normal(length)
    ramp, hidden = np.linspace(-300, 300, length), np.full(length, -np.inf)
    return {
        "rising": ramp,
        "falling": -ramp,
        "level": np.full(length, 0.1),
        "ties": np.round(noise),
        "far above": noise + 1e4,
        "far below": noise - 1e4,
        "huge": noise * 1e14,
        "an outlier first": but_for(noise, 0, 1e6),
        "an outlier last": but_for(noise, -1, 1e6),
        "all hidden": hidden,
        "one seen": but_for(hidden, -2, -1000),
        "the lowest seen": but_for(hidden, 5, -LARGEST),
        "an infinity": but_for(noise, -2, np.inf),
        "a NaN": but_for(noise, length // 2, np.nan),
    }


def softmax(g, x, axis):
    g.Softmax(x, axis=axis)


def log_softmax(g, x, axis):
    g.LogSoftmax(x, axis=axis)


def log_sum_exp(g, x, axis):
    g.ReduceLogSumExp(x, [axis])


def variance(g, x, axis):
    return g.ReduceMean(g.Pow(g.Sub(x, g.ReduceMean(x, [axis])), 2), [axis])


def layer_norm(g, x, axis):
    g.LayerNormalization(x, g.constant("f32", [1]), axis=axis)


def check_awkward_rows(check, build, shape, axis):
    for row in awkward_rows(shape[axis]).values():
        g = Graph()
        build(g, with_row(g, "f32", shape, axis, row), axis)
        check(g, most_unknown=0.6)


@pytest.mark.parametrize(("shape", "axis"), SHAPES, ids=str)
@pytest.mark.parametrize("build", [softmax, log_sum_exp])
def test_awkward_rows(check, build, shape, axis):
    check_awkward_rows(check, build, shape, axis)


@pytest.mark.parametrize(("shape", "axis"), COSTLY_SHAPES, ids=str)
@pytest.mark.parametrize("build", [log_softmax, variance])
def test_awkward_rows_with_several_sums(check, build, shape, axis):
    check_awkward_rows(check, build, shape, axis)


@pytest.mark.parametrize("dtype", ["f16", "f64"])
def test_other_types_and_a_softmax_of_a_normalised_row(check, dtype):
    g = Graph()
    x = g.random(dtype, 2, 9001)
    g.Softmax(g.LayerNormalization(x, g.weights(dtype, 9001, spread=2)))
    check(g)


@pytest.mark.parametrize(("shape", "axis"), COSTLY_SHAPES, ids=str)
def test_a_variance_keeps_its_digits_at_any_offset(check, shape, axis):
    rows = awkward_rows(shape[axis])
    for row in (rows["far above"], rows["rising"] + 1e5, rows["an outlier first"]):
        g = Graph()
        x = with_row(g, "f32", shape, axis, row)
        y = variance(g, x, axis)
        expected = g.arrays[x].astype(float).var(axis, keepdims=True)
        assert check(g)[y] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("shape", "axis"), COSTLY_SHAPES, ids=str)
def test_the_log_of_a_near_certainty_keeps_its_digits(check, shape, axis):
    g = Graph()
    x = with_row(g, "f32", shape, axis, but_for(np.full(shape[axis], -30), -1, 0))
    y = g.LogSoftmax(x, axis=axis)
    last = np.moveaxis(check(g)[y], axis, -1)[0, -1]
    assert last == pytest.approx((1 - shape[axis]) * np.exp(-30), rel=1e-5, abs=0)


@pytest.mark.parametrize("target", ["portable", "nvidia-sm90"])
@pytest.mark.parametrize("build", [softmax, log_softmax, log_sum_exp, variance, layer_norm])
def test_one_long_row_is_split_over_two_kernels(ctl, tmp_path, build, target):
    g = Graph()
    build(g, g.random("f32", 1, 2**17), 1)
    path = tmp_path / "workload.json"
    path.write_text(json.dumps(g.case().workload))
    kernels = json.loads(ctl("explain", path, "--target", target, "--json").stdout)["kernels"]
    assert [kernel["stage"] for kernel in kernels].count("run") == 2


def quantised(g, x, _):
    return g.DynamicQuantizeLinear(x, results=3)


@pytest.mark.parametrize("build", [quantised, pytest.param(softmax, marks=pytest.mark.lengthy)])
def test_the_parts_of_a_lone_row_repeat_its_passes(check, build):
    for length, place in (65536, 0), (32776, -1), (50000, 33001):
        g = Graph()
        row = but_for(g.generator.integers(-60, 9, length), place, 67.5)
        build(g, g.input("f32", row[None]), 1)
        [kernel] = check.load(g.case()).explain()["kernels"]
        assert "stages=1" in kernel["schedule"]
        check(g)


@pytest.mark.parametrize("length", [2051, pytest.param(2052, marks=pytest.mark.lengthy)])
def test_a_peeled_row_is_loaded_in_vectors_and_needs_no_division(check, length):
    """Its mask has rows of its own, which are aligned otherwise."""
    g = Graph()
    x, mask = g.random("f16", 2, 3, length), g.random("f16", 2, 1, length)
    g.Mul(g.Softmax(g.Add(x, mask), axis=-1), g.random("f16", length))
    [kernel] = check.load(g.case()).explain(source=True)["kernels"]
    assert (
        "(global const uint4 *)" in kernel["source"] and "mul_hi(as_uint8" not in kernel["source"]
    )
    check(g)
