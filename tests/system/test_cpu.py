"""What a CPU's own kernels do apart: runs, tables, squares, short rows, panels and powers."""

import numpy as np
import pytest

from graphs.graph import Graph


def lengthy(*values):
    return pytest.param(*values, marks=pytest.mark.lengthy)


def sources(check, g):
    return "".join(k["source"] for k in check.load(g.case()).explain(source=True)["kernels"])


@pytest.fixture
def cpu(check):
    """As `check`, which also sees that the kernels are written the way that is meant."""
    g = Graph()
    g.Neg(g.random("f32", 9))
    if "next_item" not in sources(check, g):
        pytest.skip("these kernels are not a CPU's")

    def checked(g, mark):
        assert mark in sources(check, g)
        return check(g)

    return checked


@pytest.mark.parametrize("mode", ["constant", *map(lengthy, ["edge", "wrap", "reflect"])])
def test_runs_end_at_every_seam(cpu, mode):
    for width, thin, thick in [(37, 1, 20), (38, 1, 9), (4099, 1, 11)]:
        g = Graph()
        sides = (g.random("f32", 5, size) for size in (thin, width, 3, thick))
        x = g.Pad(g.Concat(*sides, axis=1), [1, thick, 2, thin], mode=mode)
        g.Sub(g.Slice(x, [0, 2], [-1, 9999]), g.Slice(x, [1, 0], [9999, -2]))
        cpu(g, "goto seam")


def test_a_run_in_place_takes_each_element_once(cpu):
    for width in (8, 13, 1030):
        g = Graph()
        x = g.random("f32", 9, width)
        y = g.Add(x, g.random("f32", width))
        g.aliases[y] = x
        cpu(g, "goto seam")


@pytest.mark.parametrize(("dtype", "channels"), [("u8", 3), lengthy("i8", 1)])
def test_a_table_has_the_bits_of_the_work_that_it_saves(cpu, check, dtype, channels):
    levels = np.random.default_rng(0).integers(0, 256, (70_001, channels)).astype("u1")

    def graded(rows):
        g = Graph()
        x = g.Cast(g.input(dtype, levels[:rows].view(dtype[0] + "1")), to="f32")
        x = g.Mul(x, g.input("f32", [0.011, 0.013, 0.017][:channels]))
        y = g.Tanh(g.Pow(g.Add(x, 3), 0.8))
        return g, g.Add(y, g.input("f32", levels[:rows] / 7))

    (many, y), (few, _) = graded(len(levels)), graded(1000)
    assert np.array_equal(cpu(many, "table[")[y][:1000], check(few)[y])


def test_squares_overlap_at_the_edges(cpu):
    for high, wide in [(9, 8), (131, 11), (129, 263)]:
        g = Graph()
        turned = (g.Transpose(g.random(t, 2, wide, high), perm=[0, 2, 1]) for t in ("f32", "u8"))
        g.Sum(next(turned), g.Cast(next(turned), to="f32"), g.random("f32", wide))
        cpu(g, "square1")


@pytest.mark.parametrize(("shape", "axis"), [((1031, 3), 1), lengthy((3, 7, 357), 1)])
def test_short_rows_lie_across_the_lanes(cpu, shape, axis):
    g = Graph()
    x = g.random("f32", *shape)
    g.Softmax(x, axis=axis)
    g.ArgMax(x, axis=axis)
    cpu(g, "column < length")


@pytest.mark.parametrize(("dtype", "mark"), [("f32", "share"), lengthy("f16", "strip")])
def test_weights_are_read_as_panels(cpu, dtype, mark):
    for m, k, n in [(7, 40, 32), (151, 264, 288)]:
        g = Graph()
        g.MatMul(g.random(dtype, m, k), g.weights(dtype, k, n))
        cpu(g, mark)


def test_panels_of_queries_and_blocks_of_keys_may_be_ragged(cpu):
    g = Graph()
    q, k, v = (g.random("f32", 1, 2, *shape) for shape in [(83, 21), (131, 21), (131, 11)])
    g.Attention(q, k, v, g.random("f32", 83, 131))
    cpu(g, "query_block")


@pytest.mark.parametrize("dtype", ["f32", "f64"])
def test_powers_are_within_a_few_units_of_the_last_place(cpu, dtype):
    g, random = Graph(), np.random.default_rng(0)
    edges = [0.0, -0.0, 1, -1, -2, 3, 0.5, 9, 1e-42, 1e-310, 3e38, np.inf, -np.inf, np.nan]
    bases, exponents = (side.ravel() for side in np.meshgrid(edges, edges))
    x = g.input(dtype, np.append(bases, np.exp(random.normal(0, 2, 9000) ** 3 / 9)))
    y = g.input(dtype, np.append(exponents, random.uniform(-8.5, 8.5, 9000)))
    power = g.Pow(x, y)
    actual = cpu(g, "pow")[power]
    with np.errstate(all="ignore"):
        expected = (g.arrays[x].astype(np.longdouble) ** g.arrays[y]).astype(actual.dtype)
    limits = np.finfo(actual.dtype)
    np.testing.assert_allclose(actual, expected, rtol=5 * limits.eps, atol=limits.smallest_normal)


@pytest.mark.parametrize("dtype", ["i32", lengthy("f32")])
def test_a_long_tally_counts_each_lane_once(cpu, dtype):
    g = Graph()
    bins = g.input("i64", g.generator.integers(-50, 50, 32771))
    g.ScatterElements(g.random(dtype, 50), bins, g.random(dtype, 32771), reduction="add")
    cpu(g, "operand1.lanes")
