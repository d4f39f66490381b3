"""Attention over long keys: masks that hide whole blocks, shared heads, one query, wide heads."""

import json

import numpy as np
import pytest

from graphs.graph import Graph
from graphs.resizing import resized
from graphs.runner import Checker
from reference.values import NUMPY
from test_scans import gpu_shaped  # noqa: F401

TARGETS = ["portable", "cpu", "nvidia-sm80", "nvidia-sm90"]
LOWEST = {"f16": -65504, "f32": np.finfo(np.float32).min}


def heads(g, dtype, queries, keys, depth, *, batch=2, count=4, shared=2, width=None):
    q = g.random(dtype, batch, count, queries, depth)
    return q, *(g.random(dtype, batch, shared, keys, size) for size in (depth, width or depth))


def repeated(g, x, times):
    """As exporters spell shared heads."""
    batch, count, keys, depth = g.values[x].shape
    wide = g.Expand(g.Unsqueeze(x, [2]), [batch, count, times, keys, depth])
    return g.Reshape(wide, [batch, count * times, keys, depth])


def spelt_out(g, q, k, v, veil=lambda scores: scores):
    times = g.values[q].shape[1] // g.values[k].shape[1]
    k, v = (repeated(g, x, times) for x in (k, v))
    scores = g.MatMul(g.Mul(q, 0.5), g.Mul(g.Transpose(k, perm=[0, 1, 3, 2]), 0.25))
    return g.MatMul(g.Softmax(veil(scores)), v)


def explain(ctl, folder, workload, target):
    (folder / "workload.json").write_text(json.dumps(workload))
    command = ["explain", folder / "workload.json", "--target", target, "--source", "--json"]
    return json.loads(ctl(*command).stdout)["kernels"]


def skips(check, g):
    kernels = check.load(g.case()).explain(source=True)["kernels"]
    return any("margins" in kernel["source"] for kernel in kernels)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [("f16", {"is_causal": 1}), ("f32", {"left_window_size": 70, "right_window_size": 9})],
    ids=str,
)
def test_blocks_outside_a_band_are_skipped(check, dtype, options):
    g = Graph()
    g.Attention(*heads(g, dtype, 200, 1030, 16, batch=1, count=2, shared=1), **options)
    assert skips(check, g)
    check(g)


def test_hidden_blocks_are_never_read(check):
    g = Graph()
    q, k, v = heads(g, "f16", 40, 1100, 64)
    seen = (np.arange(1100) >= [[[[300]]], [[[260]]]]) & (np.arange(1100) < 700)
    y = g.Attention(q, k, v, g.input("bool", seen))
    case = g.case()
    expected = case.expected()
    clean = check(case)[y]
    case.arrays[v][:, :, :256] = case.arrays[v][:, :, 768:] = np.nan
    assert np.array_equal(check.run(case, expected)[y], clean)


@pytest.mark.parametrize("dtype", ["f16", "f32"])
def test_a_row_of_the_lowest_number_keeps_all_its_keys(check, dtype):
    """So does one whose keys are each hidden by one mask of two."""
    g = Graph()
    q, k, v = heads(g, dtype, 150, 600, 16)
    key, query = np.arange(600), np.arange(150)[:, None]
    band = g.input("bool", (key >= 2 * query) & (key < 2 * query + 100))
    padding = g.input(dtype, np.where(key < [[[[180]]], [[[0]]]], LOWEST[dtype], 0))
    y = spelt_out(g, q, k, v, lambda s: g.Where(band, g.Add(s, padding), float(LOWEST[dtype])))
    assert skips(check, g)

    q, k, v = (g.arrays[x].astype(float).repeat(n, 1) for x, n in [(q, 1), (k, 2), (v, 2)])
    scores = (q @ k.swapaxes(2, 3) / 8).astype(np.float32) + g.arrays[padding]
    scores = np.where(g.arrays[band], scores, LOWEST[dtype]).astype(float)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    found = check.run(g.case(), g.case().expected())[y]
    assert found.dtype == NUMPY[dtype]
    np.testing.assert_allclose(found, weights / weights.sum(-1, keepdims=True) @ v, atol=3e-3)


def test_one_model_attends_over_a_growing_past(check):
    g = Graph()
    q, k, v = heads(g, "f16", 1, 1100, 64)
    g.Attention(q, k, v, g.input("f16", np.where(np.arange(1100) < 400, -np.inf, 0)))
    case = g.case()
    for port in case.workload["inputs"][1:]:
        port["shape"] = ["keys" if size == 1100 else size for size in port["shape"]]
    for keys in (1100, 1101, 1999, 401, 300):
        check(resized(case, {"keys": keys}))


@pytest.mark.parametrize(
    ("dtype", "queries", "depth", "width"),
    [("f16", 70, 160, 160), ("bf16", 3, 256, 256), ("f32", 21, 200, 75), ("f16", 33, 576, 512)],
)
def test_wide_heads(check, dtype, queries, depth, width):
    g = Graph()
    g.Attention(*heads(g, dtype, queries, 1030, depth, batch=1, count=2, shared=1, width=width))
    if dtype != "f32" or not check.daemon.on_gpu:
        assert set(check.kinds(g.case())) == {"attention"}
    check(g)


def test_a_team_shares_few_queries(start):
    g = Graph()
    g.Attention(*heads(g, "f32", 1, 1030, 72, width=300), g.input("bool", np.arange(1030) > 200))
    with Checker(start("--target", "portable")) as check:
        check(g)


@pytest.mark.parametrize(
    ("batch", "queries", "keys", "depth", "width"),
    [
        (1, 19, 70, 12, 35),
        pytest.param(40, 70, 130, 32, 32, marks=pytest.mark.lengthy),
        pytest.param(1, 143, 143, 96, 96, marks=pytest.mark.lengthy),
        pytest.param(20, 100, 33, 128, 128, marks=pytest.mark.lengthy),
        pytest.param(1, 17, 2100, 7, 6, marks=pytest.mark.lengthy),
    ],
)
def test_teams_multiply_tiles_of_many_queries(gpu_shaped, batch, queries, keys, depth, width):  # noqa: F811
    g = Graph()
    q, k, v = heads(g, "f32", queries, keys, depth, batch=batch, count=2, width=width)
    if keys % 2:  # the other axis of each factor is the fast one
        swapped = [0, 1, 3, 2]
        q, k, v = (
            g.Transpose(g.input("f32", g.arrays[x].transpose(swapped).copy()), perm=swapped)
            for x in (q, k, v)
        )
    g.Attention(q, k, v, g.input("bool", g.generator.random((queries, keys)) < 0.8))
    with Checker(gpu_shaped) as check:
        kernels = check.load(g.case()).explain()["kernels"]
        assert any("team=8" in k["schedule"] for k in kernels if k["kind"] == "attention")
        check(g)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("queries", [1, 5])
def test_shared_heads_are_read_once_and_long_keys_split(ctl, tmp_path, target, queries):
    """The scaled and repeated keys of an export are not copied, either."""
    plans = []
    for count, rows in [(4, queries), (1, 4 * queries)]:
        g = Graph()
        spelt_out(g, *heads(g, "f16", rows, 4096, 16, count=count, shared=1))
        kernels = explain(ctl, tmp_path, g.case().workload, target)
        plans.append([(kernel["kind"], kernel["global_size"]) for kernel in kernels])
    assert plans[0] == plans[1]
    assert [kind for kind, _ in plans[0]] == ["attention", "attention"]


def test_one_query_whose_heads_lie_side_by_side(check):
    g = Graph()
    g.Attention(*(g.random("f32", 1, n, 48) for n in (1, 50, 50)), q_num_heads=3, kv_num_heads=3)
    assert check.kinds(g.case()) == ["attention"]
    check(g)


def test_layers_share_the_search_for_hidden_keys(ctl, tmp_path):
    g = Graph()
    x, mask = g.random("f16", 2, 2, 400, 16), g.random("f16", 2, 1, 1, 400)
    for _ in range(3):
        x = spelt_out(g, x, x, x, lambda scores: g.Add(scores, mask))
    kinds = [kernel["kind"] for kernel in explain(ctl, tmp_path, g.case().workload, "nvidia-sm90")]
    assert kinds == ["reduce", *["attention"] * 3]


@pytest.mark.parametrize(("dtype", "depth"), [("f16", 64), ("bf16", 128)])
def test_work_groups_that_stay_for_many_tiles(check, dtype, depth):
    """Some of the tiles have no keys at all, and some scores are large."""
    if check.daemon.status()["matrix"] != "wgmma":
        pytest.skip("only Hopper's work-groups stay")
    g = Graph()
    q, k, v = heads(g, dtype, 200, 1030, depth, batch=3, count=24, shared=4)
    g.Attention(q, k, v, None, None, None, g.input("i64", [1030, 50, 830]), is_causal=1)
    g.Attention(*heads(g, dtype, 130, 1100, depth, batch=1), scale=16.0)
    g.Relu(g.Add(g.MatMul(g.random(dtype, 9, 700, 136), g.random(dtype, 9, 136, 1000)), 1))
    g.Gelu(g.MatMul(g.random(dtype, 3, 1100, 840), g.random(dtype, 3, 840, 2000)))
    g.Conv(
        g.Transpose(g.random(dtype, 4, 60, 60, 2048), perm=[0, 3, 1, 2]),
        g.weights(dtype, 512, 512, 1, 1),
        group=4,
    )
    check(g)


@pytest.mark.parametrize(("turned", "depth", "fed"), [(0, 2048, 1), (1, 2048, 1), (0, 64, 0)])
def test_the_copy_engine_feeds_long_products_on_hopper(ctl, tmp_path, turned, depth, fed):
    shapes = {"a": [2048, depth], "b": [2048, depth] if turned else [depth, 2048]}
    ports = [{"name": name, "dtype": "f16", "shape": shape} for name, shape in shapes.items()]
    ops = [{"op": "Gemm", "in": ["a", "b"], "out": ["y"], "attrs": {"transB": turned}}]
    workload = {"version": 1, "inputs": ports, "ops": ops, "outputs": ["y"]}
    (kernel,) = explain(ctl, tmp_path, workload, "nvidia-sm90")
    assert ("cp.async.bulk.tensor" in kernel["source"]) == fed


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("dtype", "width"), [("f16", 160), ("f32", 160), ("f16", 512)])
def test_many_scores_of_wide_heads_stay_on_chip(ctl, tmp_path, target, dtype, width):
    ports = [{"name": name, "dtype": dtype, "shape": [8, 8, 4096, width]} for name in "qkv"]
    ops = [{"op": "Attention", "in": ["q", "k", "v"], "out": ["y"]}]
    workload = {"version": 1, "inputs": ports, "ops": ops, "outputs": ["y"]}
    assert {kernel["kind"] for kernel in explain(ctl, tmp_path, workload, target)} == {"attention"}


def with_softmax_in_f32(dtype, guarded=False, cast_to=None, **keys):
    g = Graph(**keys)
    q, k, v = heads(g, dtype, 70, 90, 32, shared=4)
    scores = g.Add(g.MatMul(q, g.Transpose(k, perm=[0, 1, 3, 2])), g.random(dtype, 2, 1, 70, 90))
    weights = g.Cast(g.Softmax(g.Cast(scores, to="f32")), to=cast_to or dtype)
    weights = g.Where(g.IsNaN(weights), 0, weights) if guarded else weights
    g.MatMul(g.Cast(weights, to=dtype) if cast_to else weights, v)
    return g


@pytest.mark.parametrize(
    ("target", "options", "is_fused"),
    [
        ("nvidia-sm90", {}, True),
        ("nvidia-sm80", {"guarded": True}, True),
        ("nvidia-sm90", {"reproducible": True}, False),
        ("nvidia-sm90", {"cast_to": "bf16"}, False),
        ("portable", {}, False),
    ],
    ids=str,
)
def test_tensor_cores_round_for_a_cast_of_the_softmax(ctl, tmp_path, target, options, is_fused):
    workload = with_softmax_in_f32("f16", **options).case().workload
    kinds = {kernel["kind"] for kernel in explain(ctl, tmp_path, workload, target)}
    assert ("attention" in kinds) == is_fused


@pytest.mark.parametrize(("dtype", "guarded", "error"), [("f16", 0, 2**-9), ("bf16", 1, 2**-6)])
def test_a_softmax_in_f32_between_halves(connection, dtype, guarded, error):
    g = with_softmax_in_f32(dtype, guarded)
    inputs = {port["name"]: g.arrays[port["name"]] for port in g.inputs}
    q, k, v, mask = (x.astype(float) for x in inputs.values())
    powers = np.exp(q @ k.mT + mask)
    expected = powers / powers.sum(-1, keepdims=True) @ v
    actual = connection.load(g.case().workload)(**inputs).astype(float)
    assert np.linalg.norm(actual - expected) < 2 * error * np.linalg.norm(expected)


def test_attention_joins_its_heads_for_the_product_that_follows(check, ctl, tmp_path):
    g = Graph()
    y = g.Attention(*heads(g, "f16", 40, 24, 16, batch=2, count=4, shared=4))
    rows = g.Reshape(g.Transpose(y, perm=[0, 2, 1, 3]), [2, 40, 64])
    g.MatMul(rows, g.weights("f16", 64, 48))
    check(g)
    plain = Graph()
    plain.MatMul(plain.random("f16", 2, 40, 64), plain.weights("f16", 64, 48))
    ours, its = (explain(ctl, tmp_path, x.case().workload, "nvidia-sm90")[-1] for x in (g, plain))
    assert ours["source"] == its["source"]


@pytest.mark.lengthy
@pytest.mark.parametrize(
    ("dtype", "batch", "heads", "shared", "queries", "keys", "depth", "width"),
    [
        ("f16", 1, 9, 3, 1, 701, 64, 64),
        ("f16", 40, 8, 2, 1, 77, 128, 128),
        ("bf16", 1, 2, 2, 3, 9, 80, 24),
        ("f32", 2, 3, 1, 2, 3000, 64, 64),
        ("f32", 1, 2, 2, 1, 130, 256, 8),
        ("f32", 1, 2, 2, 5, 40, 8, 8),
    ],
)
def test_few_queries_of_any_head(check, dtype, batch, heads, shared, queries, keys, depth, width):
    g = Graph()
    seen = g.generator.random((batch, 1, queries, keys)) < 0.8
    seen[0, 0, 0, : keys // 2] = seen[-1, 0, 1:2] = False
    operands = (heads, queries, depth), (shared, keys, depth), (shared, keys, width)
    g.Attention(*(g.random(dtype, batch, *shape) for shape in operands), g.input("bool", seen))
    check(g)


@pytest.mark.lengthy
@pytest.mark.parametrize("dtype", ["f16", "f32"])
def test_a_tiny_map_makes_the_factors_of_few_queries(check, dtype):
    g = Graph()
    q, k, v = (g.random(dtype, 1, heads, length, 32) for heads, length in [(6, 1), (2, 9), (2, 9)])
    g.Attention(g.Tanh(q), g.keep(g.Concat(k, g.Neg(v), axis=2)), g.Concat(v, k, axis=2))
    check(g)
