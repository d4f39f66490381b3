"""Plans, with no device: large graphs make kernels of bounded bulk, and passes can be seen."""

import itertools
import json
import re

import pytest

from graphs.graph import tensor

TARGETS = pytest.mark.parametrize("target", ["cpu", "nvidia-sm90"])


class Workload:
    """As graphs.graph.Graph, but with no reference to evaluate."""

    def __init__(self):
        self.inputs, self.ops = [], []

    def input(self, *shape, dtype="f32"):
        self.inputs.append({"name": f"x{len(self.inputs)}", "dtype": dtype, "shape": shape})
        return self.inputs[-1]["name"]

    def __call__(self, op, *operands, **attributes):
        self.ops.append({"op": op, "in": operands, "out": [f"v{len(self.ops)}"]})
        self.ops[-1]["attrs"] = attributes
        return self.ops[-1]["out"][0]

    def save(self, folder):
        document = {"version": 1, "inputs": self.inputs, "ops": self.ops}
        (folder / "w.json").write_text(json.dumps(document | {"outputs": self.ops[-1]["out"]}))
        return folder / "w.json"


@pytest.fixture
def sources(ctl, tmp_path):
    def explain(w, target):
        report = ctl("explain", w.save(tmp_path), "--target", target, "--source", "--json")
        return [kernel["source"] for kernel in json.loads(report.stdout)["kernels"]]

    return explain


def nesting(source):
    return max(itertools.accumulate(1 if c in "{(" else -1 for c in re.findall("[{}()]", source)))


def reorder(w, x):
    turned = w("Transpose", w("Reshape", x, tensor("i64", [6, 10])))
    return w("Reshape", turned, tensor("i64", [60]))


LINKS = {
    "concat": lambda w, x: w("Concat", x, "x0", axis=0),
    "gather": lambda w, x: w("Gather", x, "x1"),
    "sin": lambda w, x: w("Tanh", w("Sin", x)),
    "pow": lambda w, x: w("Pow", x, "x0"),
    "pad": lambda w, x: w("Pad", x, tensor("i64", [1, 1]), mode="reflect"),
    "where": lambda w, x: w("Where", w("Less", x, "x0"), w("Neg", x), x),
    "views": reorder,
}


def chain(link, length):
    w = Workload()
    x, _ = w.input(60), w.input(60, dtype="i64")
    for _ in range(length):
        x = LINKS[link](w, x)
    return w


@TARGETS
@pytest.mark.parametrize("link", LINKS)
def test_a_longer_chain_makes_more_kernels_and_no_larger_ones(sources, link, target):
    short, long = (sources(chain(link, length), target) for length in (400, 1200))
    assert 1 < len(short) < len(long) <= 3 * len(short) + 1 <= 50
    assert max(map(len, long)) < 1.2 * max(map(len, short))
    assert max(map(nesting, long)) < 127  # what C promises


@TARGETS
@pytest.mark.parametrize("anchor", [None, "before", "after"])
def test_library_functions_count_for_their_build(sources, target, anchor):
    w = Workload()
    x = w.input(64, 64)
    x = w("MatMul", x, x) if anchor == "before" else x
    for _ in range(200):
        x = w("Sin", x)
    if anchor == "after":
        w("ReduceSum", x)
    kernels = sources(w, target)
    assert 7 <= len(kernels) <= 8


TERMS = {
    "of one input": lambda w, i: w("Mul", "x0", i + 0.5),
    "of an input each": lambda w, i: w("Mul", w.input(64), i + 0.5),
    "of two inputs each": lambda w, i: w("Mul", w.input(64), w.input(64)),
}


@pytest.mark.parametrize(("target", "most"), [("cpu", 70), ("nvidia-sm90", 35)])
@pytest.mark.parametrize("join", ["Sum", "Concat"])
@pytest.mark.parametrize("term", TERMS)
def test_a_thousand_terms_make_few_kernels(sources, term, join, target, most):
    w = Workload()
    w.input(64)
    w(join, *[TERMS[term](w, i) for i in range(1000)], **({"axis": 0} if join == "Concat" else {}))
    assert len(sources(w, target)) <= most


@TARGETS
def test_a_long_polynomial_is_one_kernel(sources, target):
    w = Workload()
    x = y = w.input(64)
    for i in range(200):
        y = w("Add", w("Mul", y, x), i + 0.5)
    assert len(sources(w, target)) == 1


@TARGETS
def test_a_chain_is_cut_where_its_branches_meet(sources, target):
    assert len(sources(chain("where", 1000), target)) == 6  # 3,000 nodes


def test_passes_are_shown_alike_with_a_daemon_and_without(daemon, ctl, tmp_path):
    w = Workload()
    w("Transpose", w("CumSum", w("Softmax", w.input(4, 8)), 0, reverse=1))
    path = w.save(tmp_path)
    passes = {p["name"]: p["text"] for p in daemon.report("explain", path, "--passes")["passes"]}
    assert re.search(r"%\d+: f32\[32\] = scan %\d+ by add along \[4:8\] reverse", passes["lower"])
    assert "g0" not in passes["lower"] and "g1: scan, run stage" in passes["anchors"]
    assert "auxiliary at byte 0" in passes["lifetimes"]
    shown = ctl("explain", path, "--passes", "--target", "cpu").stdout
    assert re.findall("=== after (.*) ===", shown) == list(passes)
    assert passes["storage"] in shown
    assert "passes" not in daemon.report("explain", path)
