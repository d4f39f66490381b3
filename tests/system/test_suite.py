"""The benchmark's workloads: right, and in as few kernels as promised."""

import json
import subprocess

import pytest

from graphs.case import Case
from harness import SUITE
from rows import GROUPS, Row

FULL_SIZE = {row.graph: row for rows in GROUPS.values() for row in rows if not row.note}
FULL_SIZE["small_job"] = Row("small_job", {})

SMALL = [
    Row("fill", {"n": 100_003}),
    Row("chain", {"n": 100_003}),
    Row("bias_gelu", {"rows": 33}),
    Row("adam", {"n": 100_003}),
    Row("add_layernorm", {"rows": 33}),
    Row("masked_softmax", {"n": 2}, numbers={16: 1}),
    Row("column_sum", {"rows": 300}),
    Row("transpose_add", {"n": 300}),
    Row("preprocess", {"n": 1}),
    Row("depthwise", {"n": 1}),
    Row("matmul_f16", {"m": 130}, numbers={4096: 1024}),
    Row("matmul_f32", {"m": 130}, numbers={4096: 1024}),
    Row("conv_block", {"n": 1}),
    Row("attention", {"n": 1}, numbers={16: 2, 2048: 512}),
    Row("small_job", {}),
]


def test_every_workload_is_covered():
    assert {row.graph for row in SMALL} == set(FULL_SIZE) == {f.stem for f in SUITE.glob("*.json")}


@pytest.mark.parametrize("row", SMALL, ids=lambda row: row.name)
def test_results_match_numpy(check, row):
    inputs = {operand.name: operand.array() for operand in row.inputs}
    check(Case(row.workload, inputs | row.bound_constants()), most_unknown=0)


def kernels_of(ctl, name, target):
    sizes = ["--dim={}={}".format(*item) for item in FULL_SIZE[name].dimensions.items()]
    command = ["explain", SUITE / f"{name}.json", *sizes, "--target", target, "--source", "--json"]
    return json.loads(ctl(*command).stdout)["kernels"]


@pytest.mark.parametrize("target", ["portable", "cpu", "nvidia-sm80", "nvidia-sm90"])
@pytest.mark.parametrize("name", FULL_SIZE)
def test_kernel_counts(ctl, name, target):
    stages = [kernel["stage"] for kernel in kernels_of(ctl, name, target)]
    assert 1 <= stages.count("run") <= (2 if name == "column_sum" else 1)


@pytest.mark.unsanitized
@pytest.mark.parametrize(("sm", "step"), [(80, "mma.sync"), (90, "wgmma.mma_async")])
@pytest.mark.parametrize("name", ["matmul_f16", "conv_block", "attention", "masked_softmax"])
def test_clang_compiles_the_kernels_for_nvidia(ctl, name, sm, step):
    clang = "clang -x cl -cl-std=CL1.2 -Dasm=__asm__ -cl-no-stdinc -include opencl-c.h"
    clang += " -target nvptx64--nvidiacl -march=sm_80 -O1 -S -o - -"
    source = kernels_of(ctl, name, f"nvidia-sm{sm}")[-1]["source"]
    done = subprocess.run(clang.split(), input=source, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert ("shfl.sync" if name == "masked_softmax" else step) in done.stdout
