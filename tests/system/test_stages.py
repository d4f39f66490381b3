"""Control flow and sizes that depend on data: where a workload is cut, and what that costs."""

import json

import numpy as np
import pytest

import gpufuse
from graphs.case import Layout
from graphs.graph import Graph, tensor
from graphs.runner import Checker
from reference.values import moved
from serving import workload


def with_symbols(case, **shapes):
    ports = [p | {"shape": shapes.get(p["name"], p["shape"])} for p in case.workload["inputs"]]
    return case.with_keys(inputs=ports)


def either(g, condition, x):
    branches = [g.subgraph(lambda op=op: [g.op(op, x)]) for op in ("Neg", "Abs")]
    return g.If(condition, then_branch=branches[0], else_branch=branches[1])


def has_stages(model):
    return model.outputs[0].sized_by_job


@pytest.mark.parametrize("source", ["input", "shape"])
def test_an_if_that_planning_can_settle_fuses_with_its_neighbours(check, source):
    g = Graph()
    x = g.random("f32", 40)
    condition = g.input("bool", True) if source == "input" else g.Less(g.Size(x), 50)
    y = g.Mul(either(g, condition, g.Add(x, 1)), 2)
    case = with_symbols(g.case().with_keys(outputs=[y]), **{x: ["n"]})
    model = check.load(case)
    assert not has_stages(model)
    assert len(model.explain(inputs=case.arrays)["kernels"]) == 1
    for length, holds in (40, True), (60, False), (41, True):
        values = np.linspace(-5, 5, length, dtype="f4")
        given = {x: values} | ({condition: np.bool_(holds)} if source == "input" else {})
        assert np.array_equal(model(**given), 2 * (-(values + 1) if holds else abs(values + 1)))


@pytest.mark.parametrize(("exclusive", "reverse", "ends"), [(0, 0, (2, 5)), (1, 1, (4, 1))])
def test_running_sums_of_sizes_need_no_stage(connection, exclusive, reverse, ends):
    """An exporter's chunks are cut at such sums."""
    ops = [
        {"op": "Shape", "in": ["x"], "out": ["sizes"]},
        {
            "op": "CumSum",
            "in": ["sizes", 0],
            "out": ["sums"],
            "attrs": {"exclusive": exclusive, "reverse": reverse},
        },
        {"op": "Slice", "in": ["sums", [0], [2]], "out": ["shape"]},
        {"op": "Expand", "in": ["one", "shape"], "out": ["y"]},
    ]
    ports = [
        {"name": "x", "dtype": "f32", "shape": ["n", 3, 1]},
        {"name": "one", "dtype": "f32", "shape": []},
    ]
    model = connection.load({"version": 1, "inputs": ports, "ops": ops, "outputs": ["y"]})
    assert not has_stages(model)
    assert model(np.zeros((2, 3, 1), "f4"), np.float32(1)).shape == ends


def test_an_if_on_data_reads_one_value_back(check):
    g = Graph()
    x = g.random("f32", 40)
    y = g.Mul(either(g, g.Less(g.ReduceMax(x, keepdims=0), 9), x), 2)
    model = check.load(g.case())
    for values in np.arange(-35, 5, dtype="f4"), np.arange(-20, 20, dtype="f4"):
        assert np.array_equal(model(values), 2 * (-values if values.max() < 9 else abs(values)))
    plan = model.explain(inputs={x: values})
    assert plan["stages"] == {"shown": 2, "total": 2}
    assert [k["stage_number"] for k in plan["kernels"]] == [1, 2]
    assert model.output_shapes({x: values}) == {y: (40,)}
    assert model.explain()["stages"]["shown"] == 1


@pytest.mark.parametrize(("turns", "is_unrolled"), [(3, True), (100, False)])
def test_only_a_short_loop_is_unrolled(check, turns, is_unrolled):
    g = Graph()
    x = g.random("i32", 5)

    def body(turn, holds, total):
        total = g.Add(total, g.Mul(x, g.Cast(turn, to="i32")))
        return holds, total, total

    g.loop(turns, None, [x], body, stacked=1)
    check(g)
    assert has_stages(check.load(g.case())) != is_unrolled


def test_carried_values_change_places_and_grow(check):
    g = Graph()
    a, b = g.random("i32", 2), g.random("i32", 3)

    def body(turn, _, a, b):
        return g.Less(g.Size(a), 50), b, g.Concat(a, b, axis=0), turn

    *_, turns = g.loop(None, None, [a, b], body, stacked=1)
    assert check(g)[turns].tolist() == list(range(8))


def test_a_loop_of_no_turns_passes_its_values_on(check):
    g = Graph()
    x = g.random("i32", 5)
    same, rows = g.loop(g.input("i64", 0), None, [x], lambda _, on, y: (on, g.Neg(y), y), stacked=1)
    results = check(g)
    assert np.array_equal(results[same], g.arrays[x]) and results[rows].shape == (0,)


@pytest.mark.parametrize("keeps_first", [False, pytest.param(True, marks=pytest.mark.lengthy)])
def test_a_loop_scatters_into_its_own_tensor_and_no_other(check, keeps_first):
    g = Graph()
    x = g.random("i32", 300, 256)
    first = g.Neg(x) if keeps_first else x

    def write(turn, on, y):
        row = g.Add(g.Gather(y, g.Reshape(g.Sub(turn, 1), [1])), 1)
        return on, g.ScatterND(y, g.Reshape(turn, [1, 1]), g.Sub(row, g.ReduceMax(row)))

    [last] = g.loop(g.input("i64", 5), None, [first], write)
    g.Sub(last, first)
    g.layouts[x] = Layout(resident=True)
    check(g)


def test_a_length_that_is_read_back_costs_no_plan(start_daemon):
    ops = ("ReduceSum", "x", "n"), ("Range", 0, "n", 1, "r"), ("Mul", "r", "r", "y")
    daemon = start_daemon()
    with daemon.connect() as connection:
        model = connection.load(workload({"x": ("i64", [32])}, *ops))
        for length in [128, *range(65, 257, 3)]:
            x = np.diff(np.linspace(0, length, 33).round()).astype(np.int64)
            assert np.array_equal(model(x), np.arange(length) ** 2)
        assert daemon.status()["plans"] == 2


def test_later_stages_do_not_count_on_a_multiple_that_is_chance(start_daemon):
    ops = [("NonZero", "x", "a"), ("NonZero", "x", "b"), ("Add", "a", "b", "c")]
    ops += [("ReduceMax", "c", "last"), ("Range", 0, "last", 1, "r"), ("ReduceSum", "r", "s")]
    daemon = start_daemon()
    with daemon.connect() as connection:
        model = connection.load(workload({"x": ("i64", [128])}, *ops, ("Add", "c", "s", "y")))
        for count in 96, 65, 100, 127:
            x = np.arange(128) >= 128 - count
            assert np.array_equal(model(x.astype("i8")), [2 * np.flatnonzero(x) + 253 * 127])
        assert daemon.status()["plans"] == 3


def test_a_length_that_is_an_input_costs_no_plan(start_daemon):
    ports = {"x": [300], "start": ("i64", [1]), "end": ("i64", [1])}
    daemon, x = start_daemon(), np.arange(300, dtype="f4")
    with daemon.connect() as connection:
        model = connection.load(workload(ports, ("Slice", "x", "start", "end", "y")))
        for start, end in zip(range(33, 63, 2), range(-63, -33, 2)):
            assert np.array_equal(model(x, [start], [end]), x[start:end])
        assert daemon.status()["plans"] == 1
        for start, end in (0, 1), (1, 0), (-1, 2**63 - 1), (-(2**63), -300), (299, 301), (35, 35):
            assert np.array_equal(model(x, [start], [end]), x[start:end])


def test_what_a_mask_chooses_at_many_counts(connection):
    ops = ("NonZero", "x", "at"), ("Compress", "x", "keep", "kept")
    ports = {"x": ["rows", "columns"], "keep": ("bool", ["m"])}
    model = connection.load(workload(ports, *ops, outputs=["at", "kept"]))
    generator = np.random.default_rng(0)
    for shape, share in ((7, 9), 0.5), ((9, 11), 0.3), ((7, 9), 0), ((7, 9), 1), ((0, 9), 1):
        x = (generator.random(shape) < share) * generator.random(shape, "f4")
        keep = generator.random(x.size) < share
        results = model(x, keep)
        assert np.array_equal(results["at"], np.nonzero(x))
        assert np.array_equal(results["kept"], x.ravel()[keep])
    with pytest.raises(gpufuse.Error, match=r"Compress.*out of range"):
        model(np.ones((7, 9), "f4"), np.ones(65, bool))


def test_unique_takes_nans_as_one_and_zeros_as_one(connection):
    model = connection.load(workload({"x": ["n"]}, ("Unique", "x", "y")))
    result = model(np.float32([np.nan, 0, 2, -0.0, -np.inf, np.nan, 2]))
    assert np.array_equal(result, [-np.inf, 0, 2, np.nan], equal_nan=True)


def test_the_command_line_needs_no_telling(daemon, ctl, tmp_path):
    path, x = tmp_path / "find.json", tmp_path / "x.npy"
    path.write_text(json.dumps(workload({"x": ["rows", "columns"]}, ("NonZero", "x", "at"))))
    np.save(x, np.eye(7, 9, 2, "f4"))
    daemon.ctl("submit", path, "-i", f"x={x}", "-o", tmp_path)
    assert np.array_equal(np.load(tmp_path / "at.npy"), np.nonzero(np.load(x)))
    assert "2 of its 2 stages" in daemon.ctl("explain", path, "-i", f"x={x}").stdout
    assert "1 of its 2 stages" in ctl("explain", path, "-i", f"x={x}", "--target", "cpu").stdout


def counting(**changes):
    body = {"name": "b", "inputs": ["i", "on", "y"], "outputs": ["on", "z"]}
    body["ops"] = [{"op": "Neg", "in": ["y"], "out": ["z"]}]
    described = workload({"x": [4]}, ("Loop", 3, None, "x", "last"), subgraphs=[body | changes])
    described["ops"][0]["attrs"] = {"body": "b"}
    return described


@pytest.mark.parametrize(
    ("described", "words"),
    [
        (counting(name="c"), "no subgraph 'b'"),
        (counting(inputs=["y"]), "has 1 inputs, but 3"),
        (counting(outputs=["z"]), "has 1 outputs, but 2"),
        (counting(outputs=["on", "i"]), "'i' is i64, but 'y' is f32"),
        (counting(outputs=["on", "last"]), "not yet defined tensor 'last'"),
        (counting() | {"outputs": ["z"]}, "tensor 'z'"),
        (counting(ops=counting()["ops"]), "used twice"),
        (counting() | {"ops": [], "outputs": ["x"]}, "no operator uses the subgraph 'b'"),
        (counting(ops=[{"op": "Neg", "in": ["on"], "out": ["z"]}]), "operator 1 (Neg 'z')"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_subgraph_is_refused(connection, described, words):
    with pytest.raises(gpufuse.Error) as caught:
        connection.load(described)
    assert words in str(caught.value)


def test_faults_of_a_job_name_their_operator(connection):
    g = Graph()
    count, x = g.input("i64", [1]), g.Constant(value=tensor("i32", [1, 2]))
    g.loop(count, None, [x], lambda _, on, y: (on, g.Concat(y, y, axis=0), y), stacked=1)
    model = connection.load(with_symbols(g.case(), **{count: ["n"]}).workload)
    with pytest.raises(gpufuse.Error, match=r"Loop.*the count must be a single element"):
        model([1, 2])
    with pytest.raises(gpufuse.Error, match=r"is i32 \[4\], but its tensor is i32 \[2\]"):
        model([2])
    with pytest.raises(gpufuse.Error, match="has shape"):
        model([[2]])


def test_each_turn_draws_anew_and_a_seed_repeats_them_all(connection):
    draw = {"op": "RandomUniformLike", "in": ["y"], "out": ["z"]}
    described = counting(ops=[draw], outputs=["on", "y", "z"]) | {"outputs": ["drawn"]}
    described["ops"][0]["out"].append("drawn")
    model, inputs = connection.load(described), {"x": np.zeros(4, "f4")}
    first, again, other = (model.run(inputs, seed=seed)["drawn"] for seed in (1, 1, 2))
    assert np.array_equal(first, again)
    assert len(np.unique([first, other])) == 24


def test_a_scan_reads_views_that_must_be_copied_to_the_device(start_daemon):
    g = Graph()
    x, scale = g.random("i32", 3, 35), g.random("i32", 70)

    def body(total, column):
        total = g.Add(g.Mul(total, scale), g.ReduceSum(column, keepdims=0))
        return total, column

    like = scale, moved(lambda data: data[:, 0], g.values[x])
    lists = {"scan_input_axes": [1], "scan_output_axes": [-1], "scan_output_directions": [1]}
    g.Scan(scale, x, body=g.subgraph(body, *like), num_scan_inputs=1, results=2, **lists)
    g.layouts = {x: Layout(offset=1, steps=(-1, 2)), scale: Layout(offset=3, steps=(-1,))}
    with Checker(start_daemon("--target", "portable")) as check:
        check(g)
