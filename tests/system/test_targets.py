"""Every kind of kernel on devices that allow little, and on jobs that would be one work-group."""

import json
import os
import re

import numpy as np
import pytest

import harness
from graphs.graph import Graph
from graphs.runner import Checker
from harness import ROOT

TARGETS = ["portable", "cpu", "nvidia-sm80", "nvidia-sm90"]


def every_kind(depth=8):
    g = Graph()
    g.Add(g.Transpose(g.random("f32", 64, 96)), g.random("f32", 96, 64))
    g.MaxPool(g.random("f32", 1, 2, 9, 12), kernel_shape=[2, 2])
    g.ReduceMax(g.random("f32", 3, 1031), [1])
    g.ReduceSum(g.random("f32", 70, 24), [0])
    g.MatMul(g.random("f32", 21, 37), g.random("f32", 37, 20))
    g.Attention(*(g.random("f32", 1, 1, length, depth) for length in (19, 12, 12)))
    return g


def kernels_of(check, g):
    return check.load(g.case()).explain(source=True)["kernels"]


def local_bytes(source):
    """Of the arrays that a kernel declares."""
    sizes = dict(re.findall(r"#define (\w+) (\d+)", source))
    total = 0
    for lanes, arrays in re.findall(r"^ *local (?:float|uint)(\d*) (\w+\[.*);", source, re.M):
        for array in arrays.split(", "):
            sides = [side.split(" + ") for side in re.findall(r"\[(.*?)\]", array)]
            count = np.prod([sum(int(sizes.get(term, term)) for term in side) for side in sides])
            total += 4 * int(lanes or 1) * count
    return total


@pytest.mark.parametrize(("target", "most"), [("portable", 1), ("cpu", 1)])
def test_every_kind_shrinks_to_what_its_built_kernel_allows(start, target, most):
    daemon, _ = start.faulty("--target", target, faults={"largest_group": most})
    with Checker(daemon) as check:
        check(every_kind())


@pytest.mark.parametrize("target", ["portable", "cpu"])
def test_every_kind_shrinks_to_a_kilobyte_of_local_memory(start, target):
    daemon, _ = start.faulty("--target", target, faults={"local_bytes": 1024})
    with Checker(daemon) as check:
        used = [local_bytes(kernel["source"]) for kernel in kernels_of(check, every_kind(128))]
        assert 0 < max(used) <= 1024
        check(every_kind(128))


@pytest.mark.parametrize("most", [2, 4, 8, 24])
def test_products_shrink_to_the_devices_work_groups(start, most):
    daemon = start("--target", "portable", environment={"POCL_MAX_WORK_GROUP_SIZE": most})
    if "PoCL" not in daemon.status()["driver"]:
        pytest.skip("the limit is PoCL's")
    g = Graph()
    g.MatMul(g.random("f32", 21, 37), g.random("f32", 37, 20))
    with Checker(daemon) as check:
        assert all(kernel["local_size"] <= most for kernel in kernels_of(check, every_kind()))
        check(g)


@pytest.mark.unsanitized
@pytest.mark.skipif(not harness.INTEL.exists(), reason="Intel's runtime is not installed")
def test_teams_add_in_subgroups(start_daemon):
    daemon = start_daemon("--target", "portable", device="0", environment=harness.ON_INTEL)
    with Checker(daemon) as check:
        for length, whole_work_group in [(4096, True), (40, False)]:
            g = Graph()
            g.LayerNormalization(g.random("f32", 5, length), g.random("f32", length))
            assert ("sub_group_reduce_add" in kernels_of(check, g)[0]["source"]) == whole_work_group
            check(g)


def test_functions_stay_accurate_without_fma(start):
    daemon, _ = start.faulty("--target", "cpu", faults={"no_fma": 1})
    if "libintelocl" in os.environ.get("OCL_ICD_VENDORS", ""):
        pytest.skip("Intel's runtime has fma if the processor does")
    g = Graph()
    sizes = np.append(np.geomspace(1e-30, 1e4, 20000), np.linspace(0, 100, 20001))
    x = g.input("f32", np.append(sizes, -sizes))
    for operator in ("Exp", "Erf", "Tanh", "Gelu"):
        g.op(operator, x)
    with Checker(daemon) as check:
        assert "#define fma(" in kernels_of(check, g)[0]["source"]
        check(g)


def test_tensor_cores_outlive_a_driver_that_refuses_large_tiles(daemon, start):
    step = daemon.status()["matrix"]
    if step == "portable":
        pytest.skip("this device has no tensor cores")
    strict, _ = start.faulty(faults={"largest_tiles": 48 << 10})
    assert strict.status()["matrix"] == step and "tiles of 48 KB" in strict.log
    g = Graph()
    g.MatMul(g.random("f16", 300, 520), g.random("f16", 520, 264))
    for depth in (64, 96, 128):
        g.Attention(*(g.random("f16", 1, 2, length, depth) for length in (70, 200, 200)))
    with Checker(strict) as check:
        assert all("mma" in kernel["source"] for kernel in kernels_of(check, g))
        check(g)


@pytest.mark.unsanitized
@pytest.mark.parametrize(("dtype", "queries"), [("f32", 17), ("f16", 1)])
def test_attention_over_very_many_keys_is_split(check, dtype, queries):
    """Masks leave some parts with no weight, and one query with none at all."""
    keys = 66_001 if queries > 1 else 17_001
    g = Graph()
    q, k, v = (g.random(dtype, 1, 1, length, 128) for length in (queries, keys, keys))
    mask = np.broadcast_to(np.arange(keys) > 600 * (17 - queries), (queries, keys)).copy()
    mask[1:2], mask[2:3, :-5] = False, False
    g.Attention(q, k, v, g.input("bool", mask))
    if queries > 1:
        assert check.kinds(g.case()).count("attention") == 2
    check(g)


def explain(ctl, folder, target, inputs, ops):
    ports = [{"name": name, "dtype": dtype, "shape": shape} for name, dtype, shape in inputs]
    ops = [{"op": op, "in": list(operands), "out": [out], "attrs": {}} for op, operands, out in ops]
    workload = {"version": 1, "inputs": ports, "ops": ops, "outputs": ["y"], "reproducible": True}
    (folder / "workload.json").write_text(json.dumps(workload))
    command = ["explain", folder / "workload.json", "--target", target, "--source", "--json"]
    return json.loads(ctl(*command).stdout)["kernels"]


CHAIN = [("Sin", [f"x{i}"], f"x{i + 1}") for i in range(40)]
HUGE_JOBS = {  # the inputs, the operators, and the least number of work-groups
    "one row": ([("x0", "f32", [1, 2**30])], [*CHAIN, ("Softmax", ["x40"], "y")], 2**9),
    "long rows": ([("x0", "f32", [256, 2**24])], [*CHAIN, ("ReduceMax", ["x40", [1]], "y")], 2**11),
    "a spread row": (
        [("x", "f32", [4])],
        [("Expand", ["x", [2**38, 4]], "e"), ("Sin", ["e"], "s"), ("ReduceSum", ["s"], "y")],
        2**14,
    ),
    "a deep product": (
        [("a", "f16", [16, 2**32]), ("b", "f16", [2**32, 16])],
        [("MatMul", ["a", "b"], "y")],
        2**11,
    ),
    "one query": (
        [("q", "f16", [1, 1, 1, 64]), ("k", "f16", [1, 1, 2**26, 64])],
        [("Attention", ["q", "k", "k"], "y")],
        2**5,
    ),
    "one window": ([("x", "f32", [1, 1, 2**16, 2**16])], [("GlobalMaxPool", ["x"], "y")], 2**6),
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("job", HUGE_JOBS)
def test_no_work_group_has_unbounded_work(ctl, tmp_path, job, target):
    inputs, ops, least = HUGE_JOBS[job]
    kernel = explain(ctl, tmp_path, target, inputs, ops)[0]
    assert kernel["global_size"] // kernel["local_size"] >= least


@pytest.mark.parametrize("target", TARGETS)
def test_no_barrier_is_under_a_condition(ctl, tmp_path, target):
    ops = [("MatMul", ["x", "x"], "p"), ("Softmax", ["p"], "y")]
    for kernel in explain(ctl, tmp_path, target, [("x", "f16", [512, 512])], ops):
        scopes = []
        for line in map(str.strip, kernel["source"].splitlines()):
            if line.startswith("}"):
                scopes.pop()
            if line.endswith("{"):
                scopes.append(line)
            if line.startswith("barrier("):
                assert not [scope for scope in scopes if scope.startswith(("if ", "} else"))]


@pytest.mark.parametrize("dtype", ["i8", "bool"])
def test_bytes_that_lie_together_are_cut_from_words(start, dtype):
    g = Graph()
    x = g.Cast(g.random(dtype, 1, 2, 5, 23), to="f32")
    g.Conv(x, g.random("f32", 2, 1, 1, 7), group=2)
    with Checker(start("--target", "portable")) as check:
        assert "upsample(" in kernels_of(check, g)[0]["source"]
        check(g)


def test_conditions_outlast_a_barrier(start):
    g = Graph()
    filled = g.Fill(g.random("u8", 13, 17, 2, 4), 100, starts=[0, 6, 0, 0], ends=[13, 10, 2, 4])
    g.Sub(filled, g.ReduceMin(filled, [-2, 1]))
    with Checker(start("--target", "portable")) as check:
        check(g)


def test_only_the_list_of_targets_names_them():
    for path in (ROOT / "daemon").rglob("*.[ch]"):
        if "kernels/targets" not in path.as_posix():
            assert not re.search(r"\b(cpu|nvidia|portable)_family\b|\basm\b", path.read_text()), (
                path
            )
