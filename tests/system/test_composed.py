"""Operators that are composed of others, against ONNX's evaluator."""

import numpy as np
import pytest

import gpufuse
from graphs import resizing
from graphs.composed_recipes import USES
from graphs.graph import Graph
from graphs.growth import Growth


@pytest.mark.unsanitized
@pytest.mark.parametrize("operator", USES)
def test_each_at_several_sizes(check, operator):
    g = Growth(0, 2**18)
    g.room = 2**18
    USES[operator](g, lambda *shape: g.random("f32", *shape), 11)
    case = g.case()
    for port in case.workload["inputs"]:
        port["shape"] = ["n11" if size == 11 else size for size in port["shape"]]
    for size in 11, 13:
        check(resizing.resized(case, {"n11": size}))


def test_einsum_forms(check):
    g = Graph()
    x, y, z = g.random("i32", 3, 4, 4), g.random("i32", 1, 4, 2), g.random("i32", 2)
    g.Einsum(x, equation="Bii")
    g.Einsum(x, y, z, equation="...ij, ...jk, k -> i...")
    g.Einsum(z, z, equation="b,a")
    check(g)


def workload_of(op, shapes, **attributes):
    inputs = [{"name": f"x{i}", "dtype": "f32", "shape": s} for i, s in enumerate(shapes)]
    op = {"op": op, "in": [x["name"] for x in inputs], "out": ["y"], "attrs": attributes}
    return {"version": 1, "inputs": inputs, "ops": [op], "outputs": ["y"]}


@pytest.mark.parametrize(
    ("equation", "text"),
    [
        ("ij", "a term for each"),
        ("ij,jk,kl", "a term for each"),
        ("ijk,jk", "does not suit"),
        ("i1,jk", "only letters"),
        ("......,jk", "does not suit"),
        ("ij,jk->ii", "repeated"),
        ("ij,jk->z", "in no operand"),
        ("ij,ik", "cannot be broadcast"),
    ],
)
def test_a_bad_equation_is_refused(connection, equation, text):
    workload = workload_of("Einsum", [[2, 3], [3, 4]], equation=equation)
    with pytest.raises(gpufuse.Error, match=text):
        connection.load(workload)(np.zeros((2, 3), "f4"), np.zeros((3, 4), "f4"))


def test_an_update_past_the_end_of_a_cache_fails_the_job(connection):
    workload = workload_of("TensorScatter", [[1, 4, 2], [1, 2, 2]])
    workload["inputs"].append({"name": "start", "dtype": "i64", "shape": [1]})
    workload["ops"][0]["in"].append("start")
    model, cache, rows = (
        connection.load(workload),
        np.zeros((1, 4, 2), "f4"),
        np.ones((1, 2, 2), "f4"),
    )
    assert model(cache, rows, np.int64([2])).sum(2).tolist() == [[0, 0, 2, 2]]
    with pytest.raises(gpufuse.Error, match="TensorScatter"):
        model(cache, rows, np.int64([3]))
