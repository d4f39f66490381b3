"""Operators that move elements, alone and composed."""

import numpy as np
import pytest

import gpufuse
from graphs.graph import Graph, tensor
from reference.values import TYPES

LAST = 2**63 - 1


@pytest.mark.parametrize("dtype", TYPES)
def test_a_chain_of_views_in_every_type(check, dtype):
    g = Graph()
    x = g.Transpose(g.random(dtype, 6, 5, 7), perm=[2, 0, 1])
    x = g.Slice(g.Reshape(x, [0, -1]), [LAST, 1], [-LAST, -2], [0, 1], [-1, 3])
    x = g.Pad(g.Concat(x, g.random(dtype, 7, 4), axis=1), [1, 0, 0, 2])
    g.Trilu(g.Gather(x, g.input("i64", [[7, -1, 3], [0, 0, 2]])), 1)
    check(g)


def test_reshaping(check):
    g = Graph()
    x = g.random("f32", 2, 1, 3, 1, 10)
    g.Reshape(x, [0, -1, 2])
    g.Flatten(x, axis=0)
    g.Flatten(x, axis=-2)
    g.Squeeze(x)
    g.Squeeze(x, [-2])
    g.Unsqueeze(x, [-1, 0])
    g.Reshape(g.random("f32", 3, 0), [0, 5], allowzero=1)
    g.Reshape(g.random("f32", 1, 1), tensor("i64", []))
    check(g)


@pytest.mark.parametrize(
    ("dtype", "shape", "order"),
    [
        ("f32", (67, 131), None),
        ("f16", (3, 64, 128), [0, 2, 1]),
        ("u8", (2, 33, 35, 3), [0, 3, 1, 2]),
        ("i64", (3, 17, 19), [1, 2, 0]),
        ("f32", (2, 5, 4, 16), [0, 2, 1, 3]),
        ("i16", (2, 3, 2, 3, 2, 3, 2, 3), [7, 2, 5, 0, 3, 6, 1, 4]),
    ],
    ids=str,
)
def test_transpose(check, dtype, shape, order):
    g = Graph()
    turned = g.Transpose(g.random(dtype, *shape), **({"perm": order} if order else {}))
    g.Add(g.keep(turned), g.random(dtype, *g.values[turned].shape))
    check(g)


def test_slices_are_clamped(check):
    g = Graph()
    x = g.random("f32", 10, 21)
    g.Slice(x, [-100, 3], [100, -1])
    g.Slice(x, [100], [-100], [-1], [-4])
    g.Slice(x, [-100], [-100], [0], [-1])
    g.Slice(x, [7], [3], [1])
    g.Slice(x, [0], [LAST], [1], [LAST])
    check(g)


def test_split_and_concat(check):
    g = Graph()
    x = g.random("f16", 4, 23)
    a, b, c = g.Split(x, axis=1, num_outputs=3, results=3)
    g.Concat(g.keep(c), g.Neg(a), g.random("f16", 4, 0), b, axis=-1)
    g.Split(x, [1, 0, 3], results=3)
    check(g)


def test_concat_of_many_parts(check):
    g = Graph()
    g.Concat(*(g.random("f32", 3, 1 + part % 5) for part in range(40)), axis=1)
    check(g)


def test_expand_and_tile(check):
    g = Graph()
    x = g.random("i32", 3, 1, 5)
    g.Add(g.Expand(x, [2, 1, 4, 1]), g.Tile(g.Reshape(x, [1, 3, 1, 5]), [2, 1, 4, 1]))
    g.Tile(x, [2, 3, 3])
    g.Tile(x, [1, 0, 1])
    check(g)


def test_pad(check):
    g = Graph()
    x = g.Exp(g.random("f32", 2, 5, 9))  # padding is not Exp(0)
    for mode in ("constant", "reflect", "edge", "wrap"):
        g.Pad(x, [0, 4, 1, 0, 2, 3], mode=mode)
    g.Pad(x, [-2, 3, 6, 3], g.random("f32"), [-1, 1])
    check(g)


@pytest.mark.parametrize("index_type", ["i32", "i64"])
def test_gathers(check, index_type):
    g = Graph()
    x = g.random("f32", 11, 7, 16)
    for axis, shape in [(0, (2, 5)), (1, ()), (-1, (9,)), (0, (0,))]:
        g.Gather(x, g.input(index_type, g.generator.integers(-7, 7, shape)), axis=axis)
    g.GatherElements(x, g.input(index_type, g.generator.integers(-7, 7, (9, 12, 16))), axis=1)
    g.GatherND(x, g.input(index_type, g.generator.integers(-7, 7, (3, 5, 2))))
    g.GatherND(x, g.input(index_type, g.generator.integers(-7, 7, (11, 2))), batch_dims=1)
    check(g)


def test_indices_may_be_computed(check):
    g = Graph()
    scores = g.random("f32", 5, 30)
    g.Gather(g.random("f32", 30, 8), g.ArgMax(scores, axis=1, keepdims=0))
    check(g)


@pytest.mark.parametrize("operator", ["Gather", "GatherElements"])
def test_an_index_out_of_range_fails_only_its_job(check, operator):
    g = Graph()
    indices = g.input("i64", [0, 4, -5])
    g.op(operator, g.random("f32", 5), indices)
    for bad in (5, -6, 2**32, -(2**63)):
        g.arrays[indices] = np.array([0, bad, 1])
        with pytest.raises(gpufuse.Error, match=operator) as refusal:
            check.run(g.case(), {g.outputs[0]: g.values[g.outputs[0]]})
        assert refusal.value.code == "index"
    g.arrays[indices] = np.array([0, 4, -5])
    check(g)


def test_trilu_and_blocks(check):
    g = Graph()
    x = g.random("f32", 2, 8, 6, 4)
    for upper, k in [(1, None), (0, None), (1, -2), (0, 9)]:
        g.Trilu(x, k, upper=upper)
    g.DepthToSpace(x, blocksize=2)
    g.DepthToSpace(x, blocksize=2, mode="CRD")
    g.SpaceToDepth(x, blocksize=2)
    check(g)


def test_shapes_are_folded_for_each_job(check):
    for rows in (3, 8):
        g = Graph()
        x = g.random("f32", rows, 6)
        g.inputs[0]["shape"][0] = "rows"
        shape = g.keep(g.Shape(x))
        ramp = g.Cast(g.Range(0, g.Size(x), 1), to="f32")
        halves = g.ConstantOfShape(shape, value=tensor("f32", [0.5]))
        y = g.Add(g.Mul(g.Add(x, g.Reshape(ramp, shape)), halves), g.Constant(value_float=2.0))
        g.Dropout(y, results=2)
        g.Range(tensor("f32", 2), -1, -0.75)
        g.Shape(x, start=-1)
        check(g)


@pytest.mark.parametrize("dtype", ["u8", "i8", "u16", "i16"])
def test_quantization(check, dtype):
    g = Graph()
    halves = g.generator.integers(-600, 600, (3, 10, 8)) / 4  # with ties
    x = g.input("f32", halves * g.generator.choice([1, 1, 500], halves.shape))
    for shape, options in [((), {}), ((10,), {}), ((3, 10, 3), {"axis": 2, "block_size": 3})]:
        scale = g.input("f32", g.generator.choice([0.5, 1, 0.3], shape))
        zero = g.random(dtype, *shape)
        levels = g.keep(g.QuantizeLinear(x, scale, zero, **options))
        g.DequantizeLinear(levels, scale, zero, **options)
    g.QuantizeLinear(x, tensor("f32", 2), output_dtype=dtype)
    check(g)
