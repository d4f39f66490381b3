"""Faults that similar systems have shipped. Each test states the right value outright."""

import numpy as np
import pytest

from graphs.case import Layout
from graphs.graph import Graph


def only(results):
    (result,) = results.values()
    return result


def test_nan_passes_through(check):
    g = Graph()
    a, b = g.input("f32", [np.nan, 1]), g.input("f32", [1, np.nan])
    pairs = [g.Max(a, b), g.Min(a, b), g.ReduceMax(a), g.ReduceMin(b)]
    singles = [g.Relu(a), g.Clip(a, 0, 6)]
    results = check(g)
    assert all(np.isnan(results[name]).all() for name in pairs)
    assert all(np.isnan(results[name]).tolist() == [True, False] for name in singles)


def test_mean_of_more_ones_than_f16_can_count(check):
    g = Graph()
    g.ReduceMean(g.input("f16", np.ones(70000)))
    assert only(check(g)) == 1


def test_a_cast_rounds_even_when_it_is_fused(check):
    g = Graph()
    g.Cast(g.Cast(g.input("f32", [65536, 2049]), to="f16"), to="f32")
    assert only(check(g)).tolist() == [np.inf, 2048]


def test_softmax_of_a_row_masked_until_its_end(check):
    g = Graph()
    g.Softmax(g.input("f32", [-np.inf] * 4095 + [0]))
    assert only(check(g)).tolist() == [0] * 4095 + [1]


@pytest.mark.parametrize("length", [64, 100_003])
def test_softmax_of_a_huge_fused_product(check, length):
    """Multiplying again inside a fused multiply-add would leave the greatest element above 0."""
    g = Graph()
    x = g.random("f32", 8, length)
    g.Softmax(g.Mul(x, 1e14))
    one_hot = g.arrays[x] == g.arrays[x].max(1, keepdims=True)
    assert (only(check(g, most_unknown=1)) == one_hot).all()


def test_empty_tensors(check):
    g = Graph()
    empty, zeros = (
        g.Relu(g.random("f32", 0, 3)),
        g.ReduceSum(g.random("f32", 3, 0), [1], keepdims=0),
    )
    results = check(g)
    assert results[empty].shape == (0, 3)
    assert results[zeros].tolist() == [0, 0, 0]


@pytest.mark.parametrize("resident", [False, True], ids=["shared", "resident"])
def test_a_tensor_plus_its_mirror_image_in_place(check, resident):
    g = Graph()
    x = g.random("f32", 1024, 1024)
    y = g.Add(x, g.Slice(x, [-1, -1], [-1025, -1025], [0, 1], [-1, -1]))
    g.layouts, g.aliases = {x: Layout(resident=resident)}, {y: x}
    assert (only(check(g)) == g.arrays[x] + np.flip(g.arrays[x])).all()


def test_integer_division(check):
    g = Graph()
    lowest = -(2**31)
    a, b = g.input("i32", [110, -7, 5, lowest]), g.input("i32", [55, 3, 0, -1])
    names = g.Div(a, b), g.Mod(a, b), g.Div(a, 55), g.Mod(a, 3)
    quotient, remainder, by_55, modulo_3 = map(check(g).get, names)
    assert quotient.tolist() == [2, -2, 0, lowest]
    assert remainder.tolist() == [0, 2, 0, 0]
    assert (by_55[0], modulo_3[1]) == (2, 2)


def test_each_clip_keeps_its_own_bounds(check):
    for top in (1, 6):
        g = Graph()
        g.Clip(g.input("f32", [-1, 0.5, 3, 9]), 0, top)
        assert only(check(g)).tolist() == [0, 0.5, min(top, 3), top]


def test_the_sum_of_600_tensors(check):
    g = Graph()
    g.Sum(*(g.input("f32", [number] * 5) for number in range(600)))
    assert only(check(g)).tolist() == [599 * 300] * 5


def test_three_channels_231_pixels_45_filters(check):
    g = Graph()
    g.Conv(g.random("f32", 1, 3, 231, 231), g.weights("f32", 45, 3, 3, 3), g.weights("f32", 45))
    check(g, most_unknown=0)


def test_a_tuned_kernel_writes_nothing_past_757_rows(check):
    g = Graph()
    y = g.Relu(g.random("f32", 757, 5))
    g.layouts[y] = Layout(resident=True)
    check(g, tune="rapid")


@pytest.mark.unsanitized
def test_gather_of_a_row_past_element_two_to_the_31(connection):
    rows, width = 2**21 + 2, 1024
    g = Graph()
    g.Gather(g.random("u8", 1, width), g.input("i64", [0, 0]))
    g.inputs[0]["shape"][0] = rows
    table = connection.shared((rows, width), "u8")  # only the pages that are touched exist
    table.array[1], table.array[-1] = 7, np.arange(width) % 251
    result = connection.load(g.case().workload)(table, np.array([rows - 1, 1]))
    assert (result == table.array[[-1, 1]]).all()


@pytest.mark.parametrize(
    ("operator", "expected"),
    [("Neg", np.negative), ("Softmax", lambda x: np.exp(x) / np.exp(x).sum())],
)
def test_1000_lengths_cost_few_compiles(start_daemon, operator, expected):
    daemon = start_daemon()
    g = Graph()
    g.op(operator, g.random("f32", 1))
    g.inputs[0]["shape"] = ["n"]
    with daemon.connect() as connection:
        model = connection.load(g.case().workload)
        before = daemon.status()["compiles"]
        for length in range(1, 1001):
            x = np.arange(length) % 7
            np.testing.assert_allclose(model(x.astype("f4")), expected(x), rtol=1e-5)
    assert daemon.status()["compiles"] - before <= 4
