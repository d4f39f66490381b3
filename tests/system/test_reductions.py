"""Reductions, softmaxes and normalisations, over any axes and at any length."""

import numpy as np
import pytest

from graphs.case import Layout
from graphs.graph import Graph, edge_values, operator_types, tensor
from graphs.recipes import REDUCTIONS
from reference.values import FLOATS, TYPES


@pytest.mark.parametrize("dtype", TYPES)
def test_every_reduction_in_every_type(check, dtype):
    g = Graph()
    x = g.random(dtype, 200, 19)
    if dtype in FLOATS:
        g.arrays[x] = abs(g.arrays[x])
    edges = edge_values(dtype)
    g.arrays[x][: len(edges), 11] = edges
    operators = [
        name for name in [*REDUCTIONS, "ArgMax", "ArgMin"] if dtype in operator_types(name)
    ]
    if not operators:
        pytest.skip(f"ONNX has no reduction of {dtype}")
    for operator in operators:
        g.op(operator, x, axis=1) if operator.startswith("Arg") else g.op(operator, x, [1])
    check(g)


@pytest.mark.parametrize(
    ("dtype", "shape", "axes"),
    [
        ("f32", (1000, 3), [1]),
        ("f16", (7, 4096), [-1]),
        ("f32", (3, 50257), [1]),
        ("f32", (1_000_003,), None),
        ("f32", (5003, 64), [0]),
        ("f16", (70001, 3), [0]),
        ("f32", (4, 33, 17), [1]),
        ("i32", (5, 6, 7, 9), [0, 2]),
        ("f32", (5, 6, 7, 9), [3, 1]),
        ("f32", (4, 1, 5), [1]),
        ("f32", (), None),
    ],
    ids=str,
)
def test_any_axes(check, dtype, shape, axes):
    g = Graph()
    x = g.random(dtype, *shape)
    g.ReduceSum(g.Mul(x, x), axes, keepdims=0)
    g.ReduceMax(x, axes, keepdims=0)
    check(g)


def test_nothing_to_reduce(check):
    g = Graph()
    for operator in set(REDUCTIONS) - {"ReduceMean"}:
        g.op(operator, g.random("f32", 3, 0), [1])
    g.ReduceMin(g.random("i32", 3, 0), [1])
    g.ReduceSum(g.random("f32", 0, 3), [1])
    g.ReduceSumSquare(g.random("f32", 3, 1), noop_with_empty_axes=1)
    check(g)


@pytest.mark.parametrize(
    ("dtype", "shape", "axis"),
    [("f16", (2, 8192), 1), ("f16", (2, 8193), 1), ("f32", (300, 6), 0), ("f32", (100_003,), 0)],
    ids=str,
)
def test_ties_go_to_the_first_or_the_last(check, dtype, shape, axis):
    g = Graph()
    x = g.input(dtype, g.generator.integers(-2, 2, shape))
    for operator in ("ArgMax", "ArgMin"):
        for last in (0, 1):
            g.op(operator, x, axis=axis, keepdims=0, select_last_index=last)
    check(g)


@pytest.mark.parametrize(
    ("dtype", "shape", "axis", "exclusive", "reverse"),
    [
        ("f32", (3, 1001), -1, 0, 0),
        ("f16", (130, 9), 0, 1, 0),
        ("i64", (2, 33, 5), 1, 0, 1),
        ("i32", (70001,), 0, 1, 1),
    ],
    ids=str,
)
def test_cumulative_sum(check, dtype, shape, axis, exclusive, reverse):
    g = Graph()
    g.CumSum(g.random(dtype, *shape), axis, exclusive=exclusive, reverse=reverse)
    check(g)


@pytest.mark.parametrize(
    ("dtype", "shape", "axis"),
    [
        ("f32", (9, 127), -1),
        ("f16", (5, 1000), -1),
        ("bf16", (300, 5), -1),
        ("f64", (4, 33, 6), 1),
        ("f32", (4, 50257), -1),
    ],
    ids=str,
)
def test_softmaxes(check, dtype, shape, axis):
    g = Graph()
    x = g.random(dtype, *shape, spread=4)
    rows = np.moveaxis(g.arrays[x], axis, -1)
    rows[0] = -np.inf
    rows[1, ..., :-2] = -np.inf
    rows[2] += 1000
    g.Softmax(x, axis=axis)
    g.LogSoftmax(x, axis=axis)
    g.ReduceLogSumExp(x, [axis])
    check(g)


@pytest.mark.parametrize("dtype", FLOATS)
def test_layer_and_rms_normalization(check, dtype):
    g = Graph()
    x, scale = g.random(dtype, 3, 5, 77), g.weights(dtype, 5, 77)
    g.LayerNormalization(x, scale, g.weights(dtype, 5, 77), axis=1, results=3)
    g.RMSNormalization(x, scale, axis=-2, epsilon=0.25)
    check(g)


@pytest.mark.parametrize("channels_last", [False, True], ids=["planes", "pixels"])
def test_normalizations_by_channel(check, channels_last):
    g = Graph()
    x = g.random("f32", 2, 12, 7, 9)
    g.layouts[x] = Layout(order=(0, 2, 3, 1) if channels_last else ())
    scale, bias, mean = (g.weights("f32", 12) for _ in range(3))
    g.InstanceNormalization(x, scale, bias)
    g.GroupNormalization(x, scale, bias, num_groups=3)
    g.BatchNormalization(x, scale, bias, mean, g.constant("f32", np.arange(12) / 4), epsilon=0.125)
    g.BatchNormalization(x, scale, bias, mean, mean, training_mode=1, results=3)
    check(g)


def spelt_out_log_softmax(g, x, axis, top_axis):
    d = g.Sub(x, g.ReduceMax(x, [top_axis]))
    return g.Sub(d, g.Log(g.ReduceSum(g.Exp(d), [axis])))


@pytest.mark.parametrize("spelt_out", [False, True])
@pytest.mark.parametrize("transposed", [False, True])
def test_the_log_of_a_near_certainty_keeps_its_digits(check, spelt_out, transposed):
    g = Graph()
    x, axis = g.input("f32", [[0, -18, -18], [5, 5, -30]]), 1
    if transposed:
        x, axis = g.Transpose(x), 0
    y = spelt_out_log_softmax(g, x, axis, axis) if spelt_out else g.LogSoftmax(x, axis=axis)
    firsts = check(g)[y].take(0, axis)
    assert firsts == pytest.approx([-2 * np.exp(-18), -np.log(2)], rel=1e-5, abs=0)


def test_the_log_of_a_sum_that_is_no_softmax_may_be_far_below_zero(check):
    g = Graph()
    y = spelt_out_log_softmax(g, g.input("f32", [[0, 0], [-40, -40]]), axis=1, top_axis=0)
    assert check(g)[y] == pytest.approx(np.full((2, 2), -np.log(2)), rel=1e-4)


@pytest.mark.parametrize(("dtype", "rows", "length"), [("f16", 11, 515), ("f32", 2, 70001)])
def test_rows_that_start_at_every_alignment(check, dtype, rows, length):
    g = Graph()
    x = g.Add(g.random(dtype, rows, length), g.random(dtype, rows, 1))
    g.LayerNormalization(x, g.weights(dtype, length), g.weights(dtype, length))
    g.ArgMax(g.random(dtype, rows, length), axis=1)
    check(g)


def test_long_sums_and_offset_variances_stay_accurate(check):
    g = Graph()
    total = g.ReduceSum(g.input("f32", np.full(2**22 + 1, 0.1)), keepdims=0)
    column = g.ReduceMean(g.input("f32", np.full((2**20 + 1, 2), 0.1)), [0])
    running = g.CumSum(g.input("f32", np.full(2**20, 0.1)), 0)
    far = g.input("f32", 10000 + g.generator.standard_normal((2, 4096)))
    normal = g.LayerNormalization(far, g.constant("f32", np.ones(4096)))
    results = check(g)
    assert results[total] == pytest.approx(0.1 * (2**22 + 1), rel=1e-5)
    assert results[column] == pytest.approx(0.1, rel=1e-5)
    assert results[running][-1] == pytest.approx(0.1 * 2**20, rel=1e-5)
    assert results[normal].std(1) == pytest.approx(1, rel=1e-3)


def test_a_long_row_of_one_number_is_normalised(check):
    g = Graph()
    row = g.Expand(tensor("f32", [2.5]), tensor("i64", [3, 1000]))
    g.Softmax(row)
    g.CumSum(row, tensor("i64", 1))
    check(g)
