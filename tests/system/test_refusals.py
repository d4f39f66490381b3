"""A bad workload gets a sentence that names its fault, and the daemon serves on."""

import json

import pytest

INPUTS = {
    "real": ("f32", [2, 3]),
    "wide": ("f32", [2, 4]),
    "half": ("f16", [2, 3]),
    "byte": ("u8", [2, 3]),
    "flag": ("bool", [2, 3]),
    "picture": ("f32", [1, 4, 5, 5]),
    "filters": ("f32", [6, 3, 3, 3]),
}


def workload(operator="Relu", operands=("real",), attributes=None, **keys):
    op = {"op": operator, "in": operands, "out": ["result"], "attrs": attributes or {}}
    inputs = [{"name": n, "dtype": dtype, "shape": shape} for n, (dtype, shape) in INPUTS.items()]
    return {"version": 1, "inputs": inputs, "ops": [op], "outputs": ["result"]} | keys


def port(**changes):
    return {"name": "real", "dtype": "f32", "shape": [2]} | changes


def relu(source, result):
    return {"op": "Relu", "in": [source], "out": [result]}


# Each with the words that its message must have.
BAD_WORKLOADS = {
    "unknown key": (workload(fuze=False), "fuze fuse"),
    "later version": (workload(version=99), "version"),
    "unknown precision": (workload(precision="f8"), "precision"),
    "unknown operator": (workload("Rleu"), "Rleu Relu"),
    "unknown attribute": (workload("Softmax", attributes={"axes": 1}), "axes axis Softmax"),
    "unknown type": (workload(inputs=[port(dtype="f23")]), "f23"),
    "unknown operand": (workload(operands=["rael"]), "rael"),
    "unknown output": (workload(outputs=["reslut"]), "reslut"),
    "no outputs": (workload(outputs=[]), "output"),
    "input named twice": (workload(inputs=[port(), port()]), "real"),
    "result named twice": (workload(ops=[relu("real", "result")] * 2), "result"),
    "cycle": (workload(ops=[relu("later", "result"), relu("result", "later")]), "later"),
    "negative length": (workload(inputs=[port(shape=[-2])]), "real"),
    "rank 9": (workload(inputs=[port(shape=[1] * 9)]), "real"),
    "too many elements": (workload(inputs=[port(shape=[2**40, 2**40])]), "real"),
    "data too short": (workload(constants=[port(name="table", data=[1])]), "table"),
    "data out of range": (
        workload(constants=[port(name="table", dtype="u8", data=[1, 256])]),
        "table",
    ),
}

BAD_OPERATORS = {
    "too few operands": ("Add", ["real"]),
    "too many operands": ("Relu", ["real", "real"]),
    "required operand skipped": ("Add", ["real", None]),
    "mixed types": ("Add", ["real", "half"]),
    "float function of integers": ("Exp", ["byte"]),
    "logic on floats": ("And", ["real", "real"]),
    "condition not boolean": ("Where", ["real", "real", "real"]),
    "fraction beside integers": ("Mul", ["byte", 0.5]),
    "number out of range": ("Add", ["byte", 256]),
    "number without a type": ("Where", ["flag", 1, 2]),
    "no broadcast": ("Add", ["real", "wide"]),
    "missing attribute": ("Cast", ["real"]),
    "attribute of the wrong kind": ("LeakyRelu", ["real"], {"alpha": "small"}),
    "unknown choice": ("Gelu", ["real"], {"approximate": "fast"}),
    "window outside": ("Fill", ["real", 1], {"starts": [0], "ends": [1]}),
    "another size": ("Reshape", ["real", [4, 2]]),
    "two free lengths": ("Reshape", ["real", [-1, -1]]),
    "squeezed length": ("Squeeze", ["real", [0]]),
    "rank 9": ("Unsqueeze", ["real", [0, 1, 2, 3, 4, 5, 6]]),
    "not a permutation": ("Transpose", ["real"], {"perm": [1, 1]}),
    "step of 0": ("Slice", ["real", [0], [2], [0], [0]]),
    "parts that do not add up": ("Split", ["real", [5]]),
    "parts that do not match": ("Concat", ["real", "wide"], {"axis": 0}),
    "too many elements": ("Expand", ["real", [2**40, 2**40, 1, 1]]),
    "too many repeats": ("Tile", ["real", [2**62, 2**62]]),
    "pads overflow": ("Pad", ["real", [0, 2**63 - 1, 0, 2**63 - 1]]),
    "too few pads": ("Pad", ["real", [1, 1]]),
    "float indices": ("Gather", ["real", "real"]),
    "endless range": ("Range", [{"dtype": "i64", "shape": [], "data": [0]}, 5, 0]),
    "block of 0": ("DepthToSpace", ["picture"], {"blocksize": 0}),
    "axis out of range": ("Softmax", ["real"], {"axis": 2}),
    "axes out of range": ("ReduceSum", ["real", [-3]]),
    "no groups": ("GroupNormalization", ["picture", [1] * 4, [0] * 4], {"num_groups": 0}),
    "inner lengths differ": ("MatMul", ["real", "wide"]),
    "not a matrix": ("Gemm", ["real", [1, 2, 3]]),
    "inner lengths of a batch differ": ("Gemm", ["real", "picture"]),
    "channels differ": ("Conv", ["picture", "filters"]),
    "stride of 0": ("MaxPool", ["picture"], {"kernel_shape": [2, 2], "strides": [0, 1]}),
    "window of another rank": ("AveragePool", ["picture"], {"kernel_shape": [2]}),
    "neither scales nor sizes": ("Resize", ["picture"]),
    "negative scale": ("Resize", ["picture", None, [1, 1, -2, 2]]),
    "tables too large": ("Resize", ["picture", None, None, [1, 4, 5, 2**40]]),
    "statistics of other channels": ("BatchNormalization", ["picture", *[[1] * 3] * 4]),
    "all dropped": ("Dropout", ["real", 1, True]),
    "no complex numbers": ("DFT", ["picture"]),
    "k too great": ("TopK", ["picture", [99]]),
    "updates of another shape": ("ScatterND", ["picture", [[0]], "real"]),
}


@pytest.fixture
def refusal(daemon, tmp_path):
    def explain(workload):
        path = tmp_path / "w.json"
        path.write_text(json.dumps(workload))
        done = daemon.ctl("explain", path, status=1)
        assert not done.stdout
        return done.stderr.replace(str(path), "")

    return explain


def test_the_workload_that_these_spoil_is_good(daemon, tmp_path):
    (tmp_path / "w.json").write_text(json.dumps(workload()))
    assert daemon.report("explain", tmp_path / "w.json")["kernels"][0]["ops"] == ["Relu"]


@pytest.mark.parametrize("fault", BAD_WORKLOADS)
def test_a_bad_workload_is_named(refusal, fault):
    bad, words = BAD_WORKLOADS[fault]
    message = refusal(bad)
    assert all(word in message for word in words.split()), message


@pytest.mark.parametrize("fault", BAD_OPERATORS)
def test_a_bad_operator_is_named(refusal, fault):
    assert BAD_OPERATORS[fault][0] in refusal(workload(*BAD_OPERATORS[fault]))
