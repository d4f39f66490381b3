"""Running sums, as a CPU's kernels and as a GPU's: whole, split into parts, and fused."""

import json

import numpy as np
import pytest

import gpufuse
from graphs.graph import Graph
from graphs.runner import Checker
from harness import Daemon


@pytest.fixture(scope="module")
def gpu_shaped(shared_daemon):
    with Daemon(*([] if shared_daemon.on_gpu else ["--target", "portable"])) as daemon:
        yield daemon


@pytest.fixture(params=["daemon", "gpu_shaped"])
def check(request, pytestconfig):
    with Checker(request.getfixturevalue(request.param), pytestconfig.getoption("--tune")) as check:
        yield check


@pytest.mark.parametrize(
    ("dtype", "shape", "axis", "exclusive", "reverse"),
    [
        ("i32", (2, 70003), 1, 1, 1),
        ("f32", (40000,), 0, 0, 0),
        ("i64", (9001, 4), 0, 1, 0),
        ("u8", (3, 77), 1, 0, 1),
        ("f32", (5, 1), 1, 1, 0),
    ],
    ids=str,
)
def test_sums_are_exact_with_work_before_and_after(check, dtype, shape, axis, exclusive, reverse):
    g = Graph()
    x = g.input(dtype, g.generator.integers(0, 10, shape))
    y = g.Add(g.CumSum(g.Mul(x, x), axis, exclusive=exclusive, reverse=reverse), x)
    terms = np.flip(g.arrays[x] ** 2, axis) if reverse else g.arrays[x] ** 2
    sums = terms.cumsum(axis, dtype=terms.dtype) - exclusive * terms
    assert np.array_equal(check(g)[y], (np.flip(sums, axis) if reverse else sums) + g.arrays[x])
    assert len(check.kinds(g.case())) <= 2


def test_a_long_sum_is_accurate_and_an_infinity_spoils_only_what_follows(check):
    g, terms = Graph(), np.full(2**21, 0.1, np.float32)
    terms[-1000] = np.inf
    y = g.CumSum(g.input("f32", terms), 0)
    np.testing.assert_allclose(check(g)[y], terms.cumsum(dtype=float), rtol=1e-5)


@pytest.mark.parametrize("target", ["cpu", "portable", "nvidia-sm90"])
@pytest.mark.parametrize(
    ("shape", "axis"), [([2**26], 0), ([2**26 + 1], 0), ([16, 2**22], 1), ([2**24, 4], 0)], ids=str
)
def test_no_work_group_has_much_of_a_long_scan(ctl, tmp_path, target, shape, axis):
    ops = [{"op": "Tanh", "in": [f"v{i}"], "out": [f"v{i + 1}"]} for i in range(40)]
    attributes = {"exclusive": 1, "reverse": 1}
    ops.append({"op": "CumSum", "in": ["v40", axis], "out": ["y"], "attrs": attributes})
    inputs = [{"name": "v0", "dtype": "f32", "shape": shape}]
    path = tmp_path / "scan.json"
    path.write_text(json.dumps({"version": 1, "inputs": inputs, "ops": ops, "outputs": ["y"]}))
    plan = json.loads(ctl("explain", path, "--target", target, "--json").stdout)
    assert [kernel["kind"] for kernel in plan["kernels"]] == ["reduce", "reduce"]
    assert plan["arena_bytes"] == 0
    assert all(k["global_size"] // k["local_size"] >= 1000 for k in plan["kernels"])


def test_a_long_loop_is_right_or_refused(connection):
    """Mesa's llvmpipe ends loops early, with no error of its own."""
    g = Graph()
    y = g.MatMul(g.input("f32", np.ones((16, 200000))), g.input("f32", np.ones((200000, 16))))
    try:
        assert (connection.load(g.case().workload).run(g.arrays)[y] == 200000).all()
    except gpufuse.Error as error:
        assert "65,535 turns" in str(error) and "llvmpipe" in connection.status()["device"]
