"""What a CPU's own kernels do apart: runs, tables, squares, rows, panels, heaps and bundles."""

from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from graphs import resizing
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


def test_a_padding_that_reflects_runs_through_its_source(cpu):
    for width, before, after in [(8, 1, 2), (41, 11, 3), (4101, 3, 17)]:
        g = Graph()
        g.Pad(g.random("f32", 3, width), [0, before, 0, after], mode="reflect")
        cpu(g, "< 0) {")


def test_the_taps_of_a_resize_share_its_runs(cpu, check):
    g = Graph()
    g.Resize(g.random("f32", 2, 5, 7, 19), None, [1.0, 2.0, 1.5, 1.0], mode="linear")
    assert "mul_hi_uint8" not in sources(check, g)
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


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((3, 701, 37), [1]),
        ((61, 31, 37), [0, 2]),
        *(lengthy((16501, width), [0]) for width in (5, 10, 17)),
        lengthy((2, 19, 3, 9), [1]),
    ],
    ids=str,
)
def test_vectors_overlap_at_the_end_of_each_line(cpu, shape, axes):
    g = Graph()
    x = g.random("f32", *shape)
    g.Sub(x, g.ReduceMean(x, axes))
    g.ReduceSumSquare(x, axes)
    cpu(g, "first0")


@pytest.mark.parametrize("axis", [0, lengthy(1)])
def test_vectors_that_overlap_do_not_read_what_was_written_over(cpu, axis):
    g = Graph()
    x = g.random("f32", 37, 21)
    g.aliases[g.Sub(x, g.ReduceMax(x, [axis]))] = x
    cpu(g, "first0")


@pytest.mark.parametrize(
    ("dtype", "shape", "k"),
    [("f32", (5, 1003), 7), lengthy("i32", (1, 70001), 1024), lengthy("f16", (3, 129), 1)],
    ids=str,
)
def test_a_heap_selects_whatever_the_order(cpu, dtype, shape, k):
    data = np.round(np.random.default_rng(0).standard_normal(shape) * 30)
    for values in data, np.sort(data), -np.sort(data), data * 0:
        g = Graph()
        g.TopK(g.input(dtype, values), [k], results=2)
        cpu(g, "replace_top")


@pytest.mark.lengthy
def test_a_heap_in_parts_serves_other_lengths_and_counts(cpu, check):
    g = Graph()
    g.TopK(g.random("f32", 1, 70001), g.Shape(g.random("f32", 5)), results=2)
    cpu(g, "group / parts")
    case = resizing.with_symbols(g.case())
    with closing(check.load(case)):
        for length, k in [(70001, 5), (7, 7), (9, 2), (1023, 1023), (99001, 1025)]:
            check(resizing.resized(case, {"n70001": length, "n5": k}))


@pytest.mark.parametrize(
    ("dtype", "length"),
    [
        ("f32", 96),
        lengthy("f64", 97),
        *(lengthy("f32", n) for n in (2, 13, 512, 1215, 8192, 30030)),
    ],
)
def test_rows_in_a_bundle_keep_apart(cpu, dtype, length):
    data = np.random.default_rng(0).standard_normal((11, length, 2), dtype.replace("f", "float"))
    data[3, 0, 0] = np.nan
    g = Graph()
    y = g.DFT(g.input(dtype, data))
    actual = np.delete(cpu(g, "PITCH")[y], 3, 0) @ [1, 1j]
    expected = np.fft.fft(np.delete(data, 3, 0) @ np.array([1, 1j]))
    assert np.linalg.norm(actual - expected) < 6 * np.finfo(data.dtype).eps * np.linalg.norm(
        expected
    )


def test_groups_of_four_channels_are_packed_in_vectors(cpu):
    g = Graph()
    x = g.Transpose(g.random("f32", 2, 9, 11, 12), perm=[0, 3, 1, 2])
    g.Conv(x, g.weights("f32", 24, 4, 3, 3), group=3, pads=[1, 1, 1, 1])
    cpu(g, "local float4")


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


def test_every_driver_gets_our_polynomials_if_the_processor_has_fma(cpu):
    if " fma " not in Path("/proc/cpuinfo").read_text():
        pytest.skip("this one has none")
    g = Graph()
    g.Sin(g.random("f32", 99))
    cpu(g, "mend_sin")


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
