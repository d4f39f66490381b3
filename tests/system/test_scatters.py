"""Scatters and sorts, as a CPU's kernels and as a GPU's."""

import json

import numpy as np
import pytest

import gpufuse
from graphs.case import Layout
from graphs.graph import Graph, edge_values
from graphs.runner import Checker
from test_scans import check, gpu_shaped  # noqa: F401


def workload(op, inputs, outputs, operands=(), **attributes):
    ports = [{"name": n, "dtype": dtype, "shape": shape} for n, (dtype, shape) in inputs.items()]
    ops = [{"op": op, "in": [*inputs, *operands], "out": outputs, "attrs": attributes}]
    return {"version": 1, "inputs": ports, "ops": ops, "outputs": outputs}


def group_sums(width=()):
    inputs = {
        "x": ("f32", ["rows", *width]),
        "i": ("i64", ["count", 1]),
        "u": ("f32", ["count", *width]),
    }
    return workload("ScatterND", inputs, ["y"], reduction="add")


@pytest.mark.parametrize(
    ("dtype", "shape", "axis", "k", "largest"),
    [
        ("f32", (3, 9001), 1, 9001, 0),
        ("f32", (2, 128256), 1, 50, 1),
        ("f16", (7001, 2), 0, 3000, 1),
        ("i64", (301, 13), 1, 5, 0),
        pytest.param("f32", (3, 350003), 1, 99999, 1, marks=pytest.mark.lengthy),
    ],
    ids=str,
)
def test_ties_keep_their_order_and_nan_is_greatest(check, dtype, shape, axis, k, largest):  # noqa: F811
    g = Graph()
    data = np.round(g.generator.standard_normal(shape) * 99).astype(edge_values(dtype).dtype)
    data.flat[: 3 * len(edge_values(dtype))] = np.tile(edge_values(dtype), 3)
    values, places = g.TopK(g.input(dtype, data), [k], axis=axis, largest=largest, results=2)
    results = check(g, most_unknown=0)
    chosen = np.take_along_axis(data, results[places], axis)
    assert np.array_equal(np.signbit(results[values]), np.signbit(chosen))


@pytest.mark.parametrize(
    ("dtype", "shape", "count", "reduction"),
    [
        ("i64", (70001,), 40000, "add"),
        ("f32", (100,), 40000, "min"),
        pytest.param("i32", (900001,), 900001, "max", marks=pytest.mark.lengthy),
        ("f16", (300, 24), 2500, "add"),
        ("i32", (50, 3), 60, "mul"),
        ("f16", (90, 16), 100, "none"),
    ],
    ids=str,
)
def test_many_updates_may_meet(check, dtype, shape, count, reduction):  # noqa: F811
    g = Graph()
    places = g.generator.integers(-shape[0], shape[0], (count, 1))
    places[g.generator.random(count) < 0.9] = 7
    x, updates = g.random(dtype, *shape), g.random(dtype, count, *shape[1:])
    y = g.ScatterND(x, g.input("i64", places), g.Add(updates, 1), reduction=reduction)
    g.aliases[y] = x
    g.layouts = dict.fromkeys([x, y], Layout(resident=True))
    check(g)


def test_sums_of_reals_depend_on_no_order_and_no_other_sum(check):  # noqa: F811
    model, random = check.connection.load(group_sums()), np.random.default_rng(0)
    for rows, count in (64, 50001), (61, 60003), (9, 7), (4500, 9000):
        places = random.integers(0, rows, (count, 1))
        scales = np.logspace(-36, 33, rows)
        terms = (random.random(count) * scales[places[:, 0]]).astype("f4")
        places[:6, 0], terms[:6] = [0, 1, 2, 2, 3, 3], np.array([1, -1, 1, -1, 1, np.nan]) * np.inf
        x, order = np.zeros(rows, "f4"), random.permutation(count)
        y = model(x, places, terms)
        np.testing.assert_allclose(y, np.bincount(places[:, 0], terms, rows), rtol=2e-7)
        assert y.tobytes() == model(x, places[order], terms[order]).tobytes()


@pytest.mark.lengthy
@pytest.mark.parametrize(("spread", "count"), [(1, 2**20 + 3), (30, 2**20 + 3), (30, 200_001)])
def test_very_many_sums_keep_terms_far_below_the_greatest(check, spread, count):  # noqa: F811
    model, random = check.connection.load(group_sums()), np.random.default_rng(0)
    rows = 2**19 + 1
    places = random.integers(0, rows, (count, 1))
    terms = (random.random(count) * np.logspace(-spread, spread, rows)[places[:, 0]]).astype("f4")
    terms[::7] *= 1e-6
    places[:6, 0], terms[:6] = [0, 1, 2, 2, 3, 3], np.array([1, -1, 1, -1, 1, np.nan]) * np.inf
    x, order = np.zeros(rows, "f4"), random.permutation(count)
    y = model(x, places, terms)
    np.testing.assert_allclose(y, np.bincount(places[:, 0], terms, rows), rtol=2e-7)
    assert y.tobytes() == model(x, places[order], terms[order]).tobytes()
    places[7], terms[7] = rows, 0
    with pytest.raises(gpufuse.Error, match="out of range"):
        model(x, places, terms)


@pytest.mark.lengthy
@pytest.mark.parametrize(("rows", "count"), [(2**19, 2**20), (2**20, 5000), (2**20, 3)])
def test_very_many_sums_of_halves(check, rows, count):  # noqa: F811
    g = Graph()
    places = g.input("i64", g.generator.integers(0, rows, (count, 1)))
    g.ScatterND(g.random("f16", rows), places, g.random("f16", count), reduction="add")
    check(g)


def test_a_few_sums_of_reals_lose_nothing_to_terms_that_cancel(check):  # noqa: F811
    model, random = check.connection.load(group_sums()), np.random.default_rng(0)
    large = (random.choice([-1, 1], 25000) * np.logspace(-30, 33, 25000)).astype("f4")
    small = np.float32([1e-45, -3e-39, 1e-35, 3.25, -3e38])
    places = np.r_[np.tile(random.integers(0, 5, 25000), 2), :5]
    y = model(np.zeros(64, "f4"), places[:, None], np.r_[large, -large, small])
    assert y[2:5].tolist() == small[2:].tolist() and np.abs(y[:2] - small[:2]).max() < 1e-38


@pytest.mark.parametrize("k", [700, None])
def test_one_model_sorts_rows_of_many_lengths(gpu_shaped, k):  # noqa: F811
    document = workload("TopK", {"x": ("i32", ["rows", "n"])}, ["y", "i"], [[k] if k else "n"])
    document["ops"].insert(0, {"op": "Shape", "in": ["x"], "out": ["n"], "attrs": {"start": 1}})
    with gpu_shaped.connect() as connection:
        model = connection.load(document)
        for shape in (3, 3001), (2, 4095), (3, 2049), (3, 1025), (2, 1023), (3, 701):
            x = np.random.default_rng(0).integers(-99, 99, shape, "i4")
            assert np.array_equal(model(x)["i"], np.argsort(-x, kind="stable")[:, :k])


def test_one_model_adds_rows_of_many_sizes(connection):
    model, random = connection.load(group_sums(["width"])), np.random.default_rng(0)
    for rows, count, width in (3, 2047, 9), (3, 2081, 11), (3, 1057, 13):
        places, x = random.integers(0, rows, (count, 1)), np.ones((rows, width), "f4")
        updates = random.integers(0, 99, (count, width)).astype("f4")
        y = model(x, places, updates)
        np.add.at(x, places[:, 0], updates)
        assert np.array_equal(y, x)


@pytest.mark.parametrize("index", [9, -10, 2**32])
def test_a_bad_index_fails_the_job(connection, index):
    model, places = connection.load(group_sums()), np.zeros((7, 1), int)
    places[3] = index
    with pytest.raises(gpufuse.Error, match=r"ScatterND.*out of range"):
        model(np.zeros(9, "f4"), places, np.ones(7, "f4"))


@pytest.mark.parametrize("reduction", ["none", "add"])
def test_a_scatter_over_its_own_data_needs_no_copy(connection, reduction):
    ports = {"x": ("i32", [500, 4]), "i": ("i64", [1, 1]), "u": ("i32", [1, 4])}
    model = connection.load(workload("ScatterND", ports, ["y"], reduction=reduction))
    expected = np.arange(2000, dtype="i4").reshape(500, 4)
    for x in connection.upload(expected), connection.share(expected):
        before = connection.status()["launches"]
        model.run({"x": x, "i": np.array([[-3]]), "u": np.full((1, 4), 7, "i4")}, {"y": x})
        assert connection.status()["launches"] == before + 1
        changed = expected.copy()
        changed[-3] = 7 + expected[-3] * (reduction == "add")
        assert np.array_equal(np.array(x), changed)


@pytest.mark.parametrize(
    ("is_read_later", "count", "reduction"),
    [
        (False, 9, "none"),
        pytest.param(True, 9, "none", marks=pytest.mark.lengthy),
        pytest.param(False, 2, "none", marks=pytest.mark.lengthy),
        pytest.param(False, 300, "add", marks=pytest.mark.lengthy),
    ],
)
def test_a_scatter_writes_into_a_tensor_that_is_dead(connection, is_read_later, count, reduction):
    random = np.random.default_rng(0)
    x, w = (random.integers(-3, 3, (rows, 64)).astype("f4") for rows in (2048, 64))
    places, updates = random.permutation(2048)[:count, None], x[:count] + 5
    g = Graph()
    product, weights = g.MatMul(g.input("f32", x), g.input("f32", w)), g.input("f32", w)
    scaled = g.Mul(g.input("f32", updates), g.Sign(g.ReduceMax(product)))
    y = g.ScatterND(product, g.input("i64", places), scaled, reduction=reduction)
    y = g.MatMul(y, weights)
    y = g.Add(y, product) if is_read_later else y
    case = g.case()
    model, expected = connection.load(case.workload), x @ w
    passes = model.explain()["arena_bytes"] / x.nbytes
    assert round(passes) == 1 + is_read_later
    expected[places[:, 0]] = updates + expected[places[:, 0]] * (reduction == "add")
    assert np.array_equal(model(**case.arrays), expected @ w + x @ w * is_read_later)


def test_the_least_device_sorts_tallies_and_transforms(start):
    g = Graph()
    x = g.random("i32", 300)
    g.TopK(x, [40], results=2)
    g.ScatterElements(x, g.input("i32", g.generator.integers(0, 300, 300)), x, reduction="max")
    g.DFT(g.random("f32", 2, 100, 2))
    limits = {"local_bytes": 1024, "largest_group": 2}
    with Checker(start.faulty("--target", "portable", faults=limits)[0]) as check:  # noqa: F811
        check(g)


def test_a_scatter_may_decide_a_shape(connection):
    g = Graph()
    x = g.random("f32", 2, 3, 4)
    y = g.Reshape(x, g.ScatterElements(g.Shape(x), [0, 2], [4, 2]))
    assert connection.load(g.case().workload).output_shapes(g.arrays) == {y: (4, 3, 2)}


@pytest.mark.parametrize(
    ("shape", "k", "kernels"), [([1, 128256], 50, 3), ([4096, 64], 8, 1), ([2**24], 2**24, 12)]
)
def test_sorting_takes_few_kernels_and_fuses(ctl, tmp_path, shape, k, kernels):
    path = tmp_path / "top.json"
    path.write_text(json.dumps(workload("TopK", {"x": ("f32", shape)}, ["y", "i"], [[k]])))
    plan = json.loads(ctl("explain", path, "--target", "nvidia-sm90", "--json").stdout)
    assert [kernel["kind"] for kernel in plan["kernels"]] == ["sort"] * kernels
    assert plan["arena_bytes"] == 0


@pytest.mark.lengthy
@pytest.mark.parametrize("extra", [[], [1e-42, 1e30], [np.inf, -np.inf, np.nan]])
def test_exact_sums_in_many_bins_reach_every_exponent_that_occurs(connection, extra):
    generator, bins = np.random.default_rng(7), 2**17
    places = generator.integers(len(extra), bins, 4 * bins)
    ports = {"data": ("f32", [bins]), "places": ("i64", [4 * bins]), "terms": ("f32", [4 * bins])}
    model = connection.load(
        {
            "version": 1,
            "inputs": [{"name": n, "dtype": t, "shape": s} for n, (t, s) in ports.items()],
            "ops": [
                {
                    "op": "ScatterElements",
                    "in": [*ports],
                    "out": ["y"],
                    "attrs": {"reduction": "add"},
                }
            ],
            "outputs": ["y"],
        }
    )
    for scale in 1e20, 1, 0, 1e-20:  # each finds the last one's words in the scratch memory
        terms = (generator.uniform(0, 1, len(places)) * scale).astype(np.float32)
        places[: len(extra)], terms[: len(extra)] = range(len(extra)), extra
        y = model(data=np.zeros(bins, np.float32), places=places, terms=terms)
        np.testing.assert_allclose(y, np.bincount(places, terms, bins), rtol=3e-7, atol=2e-38)
