"""What ONNX's operators allow outside opset 23, or leave to ONNX Runtime, run on the device."""

import numpy as np
import pytest

from graphs.graph import Graph, edge_values


@pytest.mark.parametrize("dtype", ["i8", "i64"])
def test_signed_shifts(check, dtype):
    g = Graph()
    values = edge_values(dtype)
    x, count = g.input(dtype, values[:, None]), g.input(dtype, values)
    g.BitShift(x, count, direction="LEFT")
    g.BitShift(x, count, direction="RIGHT")
    check(g)


def test_a_remainder_of_zero_has_the_sign_of_the_divisor(check):
    g = Graph()
    y = g.Mod(g.input("f32", [0.0, -0.0, 4, -4, 1]), g.input("f32", [-2, 2, -2, 2, -2]))
    assert np.signbit(check(g)[y]).tolist() == [True, False, True, False, True]


def test_integers_are_truncated_after_a_real_function(check):
    g = Graph()
    x = g.input("i32", [-9, -2, 0, 1, 5])
    y = g.Shrink(x, bias=1.5, lambd=1.5)
    assert check(g)[y].tolist() == [-7, 0, 0, 0, 3]


def test_attention_within_windows_and_key_counts(check):
    g = Graph()
    q, k, v = g.random("f32", 2, 2, 5, 8), g.random("f32", 2, 1, 9, 8), g.random("f32", 2, 1, 9, 8)
    counts = g.input("i64", [3, 8])
    y = g.Attention(q, k, v, None, None, None, counts, is_causal=1, left_window_size=2)
    g.Attention(k, g.random("f32", 2, 1, 4, 8), g.random("f32", 2, 1, 4, 8), left_window_size=1)
    assert not check(g)[y][0, :, :2].any()  # these come before the first key


def test_a_transposed_convolution_grows_at_its_end(check):
    g = Graph()
    x, weights = g.input("f32", [[[1, 2]]]), g.constant("f32", [[[1, 10, 100]]])
    y = g.ConvTranspose(x, weights, strides=[3], output_shape=[8])
    assert check(g)[y].ravel().tolist() == [1, 10, 100, 2, 20, 200, 0, 0]


def test_an_axis_may_be_listed_twice(connection):
    x = {"dtype": "f32", "shape": [1, 2, 3], "data": [0] * 6}
    ops = [
        {"op": "ReduceSum", "in": [x, [2, -1]], "out": ["sum"]},
        {"op": "Squeeze", "in": [x, [0, 0]], "out": ["squeezed"]},
    ]
    model = connection.load({"version": 1, "ops": ops, "outputs": ["sum", "squeezed"]})
    assert model.output_shapes({}) == {"sum": (1, 2, 1), "squeezed": (2, 3)}
