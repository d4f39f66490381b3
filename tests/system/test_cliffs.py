"""Graphs that were once far too slow: their plans, with no device, and then their values."""

import re

import numpy as np
import pytest

from graphs.graph import Graph, pictures, tensor
from graphs.runner import Checker
from sweep import cliffs
from sweep.sketch import GRAPHS, Sketch
from test_attention import explain
from test_planning import Workload, chain, sources  # noqa: F401

# Sorting does more than constant work for each element. A recurrence stores every turn's sums.
# Winograd's method trades traffic for products. The last rows of a folded sum count as all of them.
# Tiles are at least 32 wide for the copy engine, which bounds their time.
KNOWN = {
    "convolution.to_colours-f16": {"work"},
    "convolution.plain-first-f32": {"arena", "traffic"},
    "convolution.plain-last-f32": {"arena", "traffic"},
    "product.gram-few-f16": {"launch"},
    "product.gram-few-f32": {"launch"},
    "ordering.top-logits-f32": {"work"},
    "signal.lstm-batched-f32": {"arena"},
}


@pytest.fixture
def as_on_a_gpu(daemon, check, start):
    if daemon.status()["matrix"] != "portable":
        yield check
    else:
        with Checker(start("--target", "portable")) as portable:
            yield portable


@pytest.mark.parametrize("family", sorted({name.partition(".")[0] for name in GRAPHS}))
def test_the_plans_of_the_sweep_have_no_cliffs(family):
    for name in filter(lambda name: name.startswith(family), GRAPHS):
        found = cliffs.find(Sketch(name, seed=0), "nvidia-sm90")
        assert found.keys() <= KNOWN.get(name, set()), f"{name}: {found}"


def test_a_cliff_is_seen():
    sketch = Sketch("reduction.n_body-f32", seed=0)
    workload = sketch.workload() | {"fuse": False}
    sketch.workload = lambda: workload
    assert {"arena", "traffic"} <= cliffs.find(sketch, "nvidia-sm90").keys()


def test_chained_gathers_share_their_builds(sources):  # noqa: F811
    assert len(set(sources(chain("gather", 500), "cpu"))) <= 3


@pytest.mark.parametrize("target", ["cpu", "nvidia-sm90"])
def test_coupled_variables_share_kernels(sources, target):  # noqa: F811
    w = Workload()
    state = [w.input(1000) for _ in range(6)]
    for _ in range(150):
        pulls = [w("Sub", w("Mul", state[i - 1], state[i - 2]), x) for i, x in enumerate(state)]
        state = [w("Add", x, w("Mul", pull, 0.01)) for x, pull in zip(state, pulls)]
    w("Sum", *state)
    assert len(sources(w, target)) <= 25


def test_coupled_variables(check):
    g = Graph()
    state = [g.random("i32", 1) for _ in range(6)]
    for _ in range(46):
        state = [g.Add(g.Mul(state[i - 1], state[i - 2]), x) for i, x in enumerate(state)]
    check(g)


@pytest.mark.parametrize(
    ("channels", "filters", "groups", "taps", "window"),
    [
        (6, 5, 1, (4, 4), {"strides": [2, 2], "pads": [1, 1, 1, 1]}),
        (4, 3, 2, (3, 3), {"strides": [2, 3], "pads": [3, 0, 1, 1], "output_padding": [1, 2]}),
        (4, 1, 4, (5, 3), {"strides": [3, 2], "dilations": [1, 2]}),
        (8, 1, 1, (64,), {"strides": [16]}),
    ],
    ids=str,
)
def test_the_phases_of_a_transposed_convolution(check, channels, filters, groups, taps, window):
    g = Graph()
    x, restore = pictures(g, "f32", (2, channels, *(7, 6)[: len(taps)]), channels_last=groups == 1)
    weights, bias = g.weights("f32", channels, filters, *taps), g.weights("f32", filters * groups)
    restore(g.Relu(g.ConvTranspose(x, weights, bias, group=groups, **window)))
    check(g)


def test_an_infinity_reaches_only_its_own_taps(connection):
    g = Graph()
    x, weights = g.input("f32", [[[1, np.inf, 1]]]), g.input("f32", [[[1, 2, 3]]])
    g.ConvTranspose(x, weights, strides=[2])
    result = connection.load(g.case().workload)(**g.arrays)
    assert result.ravel().tolist() == [1, 2, np.inf, np.inf, np.inf, 2, 3]


@pytest.mark.parametrize(
    ("left", "right"), [((2000, 3, 3), (2000, 3, 3)), ((4001, 3), (3, 4)), ((3, 5000), (5000, 4))]
)
def test_thin_products_take_no_tiles(check, left, right):
    g = Graph()
    g.MatMul(g.random("f32", *left), g.random("f32", *right))
    check(g)
    assert "contraction" not in check.kinds(g.case())


@pytest.mark.parametrize("right", ["input", "weights"])
def test_odd_factors_are_repacked_for_a_gpu(start_daemon, right):
    g = Graph()
    a = g.random("f16", 2, 131, 35)
    b = g.random("f16", 2, 35, 133) if right == "input" else g.weights("f16", 35, 133)
    g.Relu(g.MatMul(a, b))
    with Checker(start_daemon("--target", "portable")) as check:
        check(g)
        assert "map" in check.kinds(g.case())


@pytest.mark.parametrize("op", ["Conv", "ConvTranspose"])
def test_groups_of_channels_are_packed_for_a_gpu(start_daemon, op):
    g = Graph()
    weights = g.weights("f16", *((4, 3) if op == "Conv" else (6, 2)), 4, 4)
    g.op(op, g.random("f16", 2, 6, 9, 8), weights, group=2, strides=[2, 1], pads=[1, 1, 1, 1])
    with Checker(start_daemon("--target", "portable")) as check:
        check(g)


@pytest.mark.parametrize("taps", [(9, 9), (70,)])
def test_large_depthwise_windows(check, taps):
    g = Graph()
    x, restore = pictures(g, "f32", (2, 8, *[80 // len(taps) ** 2] * len(taps)), len(taps) == 2)
    pads = [size // 2 for size in taps] * 2
    restore(g.Conv(x, g.weights("f32", 8, 1, *taps), group=8, pads=pads))
    check(g)


def test_all_pairs_stay_out_of_memory(check):
    g = Graph()
    x = g.random("f32", 200, 3)
    d = g.Sub(g.Reshape(x, [1, -1, 3]), g.Reshape(x, [-1, 1, 3]))
    squares = g.Add(g.ReduceSum(g.Mul(d, d), [2]), 0.1)
    g.ReduceSum(g.Div(d, g.Mul(squares, g.Sqrt(squares))), [1])
    check(g)
    assert check.kinds(g.case()).count("reduce") == 1


def test_a_gather_after_a_row_reduction(check):
    g = Graph()
    scores = g.LogSoftmax(g.Cast(g.random("f16", 5, 1000), to="f32"))
    g.GatherElements(scores, g.input("i64", [[0], [999], [-3], [17], [500]]), axis=1)
    check(g)


@pytest.mark.parametrize(
    "cut",
    [
        ([-1], [99], [1]),
        ([3], [11], [2]),
        ([8, 4], [0, 20], [1, 2], [-3, 1]),
        ([0], [40], [2], [2]),
    ],
    ids=str,
)
def test_a_slice_of_a_product(check, cut):
    g = Graph()
    y = g.MatMul(g.random("f32", 3, 9, 24), g.weights("f32", 24, 40))
    g.Slice(g.Relu(g.Add(g.weights("f32", 40), y)), *cut)
    check(g)


def test_each_kernel_has_its_time_and_its_share_of_the_device(daemon, tmp_path):
    w = Workload()
    x = w.input("rows", 64)
    w("Softmax", w("MatMul", x, w.input(64, 64)))
    job = [w.save(tmp_path), "--dim", "rows=100"]
    kernels = daemon.report("explain", *job, "--times")["kernels"]
    assert [kernel["kind"] for kernel in kernels] == ["contraction", "reduce"]
    assert all(kernel["us"] > 0 and kernel["bandwidth_share"] > 0 for kernel in kernels)
    assert kernels[0]["operations"] == pytest.approx(2 * 100 * 64 * 64)
    assert "us" not in daemon.report("explain", *job)["kernels"][0]
    assert daemon.ctl("bench", *job, "--seconds", "0").stdout.count("% of bandwidth") == 2


@pytest.mark.parametrize(
    ("scales", "details"),
    [
        ([0.5, 1.5], {}),
        ([2, 0.75], {"mode": "linear"}),
    ],
    ids=str,
)
def test_pictures_of_many_sizes_share_the_plan_of_a_resize(connection, scales, details):
    model, plans = None, []
    for height, width in [(17, 19), (21, 30), (26, 23)]:
        g = Graph()
        x = g.random("f32", 1, 2, height, width)
        y = g.Resize(x, None, tensor("f32", [1, 1, *scales]), **details)
        g.inputs[0]["shape"][2:] = "height", "width"
        model = model or connection.load(g.case().workload)
        np.testing.assert_allclose(model(**g.arrays), g.values[y].data, atol=1e-6)
        plans.append(connection.status()["plans"])
    assert plans[0] >= plans[-1]


def test_large_windows_are_not_worked_out_inside_a_norm(ctl, tmp_path):
    g = Graph()
    x, restore = pictures(g, "f16", (1, 32, 14, 14), channels_last=True)
    y = restore(g.Conv(x, g.weights("f16", 32, 1, 7, 7), group=32, pads=[3] * 4))
    g.LayerNormalization(y, g.weights("f16", 32))
    kernels = explain(ctl, tmp_path, g.case().workload, "nvidia-sm90")
    assert [k["kind"] for k in kernels if k["stage"] == "run"] == ["window", "reduce"]


def test_short_rows_of_a_long_sum_lie_side_by_side(as_on_a_gpu):
    g = Graph()
    g.MatMul(g.Transpose(g.random("f16", 70_003, 6)), g.random("f16", 70_003, 5))
    assert "contraction" in as_on_a_gpu.kinds(g.case())
    as_on_a_gpu(g)


@pytest.mark.parametrize(("space", "taps", "stride"), [((61,), (37,), 2), ((5, 8), (2, 3), 1)])
def test_results_in_a_row_share_their_taps(as_on_a_gpu, space, taps, stride):
    g = Graph()
    x = g.random("f32", 2, 3, *space)
    g.arrays[x].flat[40] = np.inf
    window = {"pads": [1] * 2 * len(taps), "strides": [stride] * len(taps)}
    g.Conv(x, g.weights("f32", 3, 1, *taps), group=3, **window)
    as_on_a_gpu(g)


@pytest.mark.parametrize("is_spelt_out", [False, True])
def test_a_group_norm_reads_channels_that_lie_last_in_whole_lines(check, is_spelt_out):
    g = Graph()
    x, restore = pictures(g, "f32", (2, 24, 75, 73), True)
    x = g.Add(x, g.input("f32", np.arange(100, 124).reshape(24, 1, 1)))
    if is_spelt_out:
        y = g.InstanceNormalization(g.Reshape(x, [0, 4, -1]), *(g.weights("f32", 4) for _ in "ab"))
        restore(g.Reshape(y, [2, 24, 75, 73]))
    else:
        restore(g.GroupNormalization(x, *(g.weights("f32", 24) for _ in "ab"), num_groups=4))
    assert check.kinds(g.case()).count("reduce") >= 2
    check(g)


def test_a_cosine_takes_one_pass(ctl, tmp_path):
    workload = Sketch("reduction.cosine-f32", seed=0).workload()
    assert len(explain(ctl, tmp_path, workload, "nvidia-sm90")) == 1


def test_rows_are_multiplied_in_the_order_that_they_lie_in(check):
    g = Graph()
    x = g.Transpose(g.random("f32", 9, 5, 40), perm=[1, 0, 2])
    y = g.Add(g.MatMul(x, g.weights("f32", 40, 40)), x)
    g.LayerNormalization(y, g.weights("f32", 40))
    check(g)


def test_some_of_the_channels_stay_last(check, ctl, tmp_path):
    """So every load is of a whole vector."""
    g = Graph()
    x, restore = pictures(g, "f32", (2, 32, 40), True)
    values, gates = (g.Slice(x, [start], [start + 16], [1]) for start in (0, 16))
    y = g.Mul(values, g.Sigmoid(gates))
    restore(g.Conv(y, g.weights("f32", 16, 1, 3), group=16, pads=[1, 1]))
    for kernel in explain(ctl, tmp_path, g.case().workload, "nvidia-sm90"):
        assert kernel["stage"] == "prepare" or not re.search(r"in\d\[", kernel["source"])
    check(g)


def test_tiny_groups_of_channels_take_no_tiles(as_on_a_gpu):
    g = Graph()
    x, restore = pictures(g, "f16", (2, 16, 7, 6), True)
    weights = g.weights("f16", 8, 4, 3, 3, spread=0.2)
    restore(g.Conv(x, weights, g.weights("f16", 8), group=4, pads=[1, 0, 2, 1], strides=[1, 2]))
    assert "contraction" not in as_on_a_gpu.kinds(g.case())
    as_on_a_gpu(g)


def test_a_wider_copy_is_not_stored(check):
    """As exporters spell `any`."""
    g = Graph()
    y = g.MatMul(g.random("f32", 200, 64), g.weights("f32", 64, 96))
    g.ReduceMax(g.Cast(g.IsInf(y), to="i64"))
    assert check.load(g.case()).explain()["arena_bytes"] < 4 * 200 * 96
    check(g)


def test_the_first_map_to_read_a_stored_value_stores_it(check):
    """As in a DenseNet, whose every layer normalises all the earlier ones' results."""
    g = Graph()
    x = g.random("f32", 3000, 16)
    for layer in 1, 2, 3:
        x = g.Sin(g.Exp(g.Cos(x)))
        y = g.MatMul(g.Abs(x), g.weights("f32", 16 * layer, 16))
        x = g.Concat(x, y, axis=1)
    g.ReduceMax(x, [1])
    kernels = check.load(g.case()).explain()["kernels"]
    assert [k["kind"] for k in kernels if k["stage"] == "run"].count("map") == 3
    check(g)
