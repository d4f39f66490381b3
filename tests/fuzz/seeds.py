"""Writes the fuzzers' first inputs, a folder for each target, under the folder that it is given."""

import io
import json
import struct
import sys
from pathlib import Path

import msgpack
import numpy as np
from onnx import TensorProto, helper, numpy_helper

import harness
from graphs.recipes import random_case
from graphs.staged_recipes import staged_case

ARRAYS = [
    np.arange(6, dtype=dtype).reshape(2, 3) for dtype in ("u1", "<i2", ">i4", "<f2", ">f8", "<u8")
]


def frames():
    view = {"tensor": 7, "dtype": "f16", "shape": [3, 4], "offset": 64, "strides": [-8, 2]}
    requests = [
        {"type": "hello", "id": 1, "version": 1, "label": "seed"},
        {"type": "tensor_share", "id": 2, "dtype": "f32", "shape": [2**31, 2**30]},
        {"type": "load", "id": 3, "workload": b"\x80"},
        {"type": "submit", "id": 4, "workload": 5, "inputs": [6, view], "outputs": [view]},
    ]
    bodies = [msgpack.packb(request) for request in requests]
    for arrival, flags in [(0, 0), (2, 0), (127, 0), (255, 1)]:
        yield bytes([arrival]) + b"".join(struct.pack("<II", len(b), flags) + b for b in bodies)


def npy():
    for array in [*ARRAYS, np.asfortranarray(ARRAYS[2]), np.array(True), np.zeros((0, 3), "V2")]:
        for version in (1, 0), (2, 0):
            np.lib.format.write_array(file := io.BytesIO(), array, version)
            yield file.getvalue()


def safetensors():
    for dtype, size in ("F32", 4), ("BF16", 2), ("BOOL", 1), ("I64", 8):
        table = {"a": {"dtype": dtype, "shape": [2, 3], "data_offsets": [0, 6 * size]}}
        scalar = {"dtype": dtype, "shape": [], "data_offsets": [6 * size, 7 * size]}
        for each in table, table | {"b": scalar, "__metadata__": {"format": "pt"}}:
            header = json.dumps(each).encode()
            yield struct.pack("<Q", len(header)) + header + bytes(7 * size)


def onnx():
    """Mostly operators whose form has changed between opsets, since those are rewritten."""
    node, tensor = helper.make_node, helper.make_tensor
    weights = [
        numpy_helper.from_array(np.ones((2, 2, 1, 1), "f4"), "w"),
        tensor("i", TensorProto.INT64, [2], [0, 1]),
        tensor("h", TensorProto.FLOAT16, [2], [1, 2]),
        tensor("q", TensorProto.INT4, [3], [-8, 1, 7]),
    ]
    nodes = [
        node("Add", ["x", "h"], ["y"], broadcast=1, axis=1),
        node("Conv", ["x", "w"], ["y"], pads=[1] * 4, auto_pad="NOTSET"),
        node("Cast", ["x"], ["y"], to=TensorProto.INT32),
        node("Clip", ["x"], ["y"], min=0.0, max=6.0),
        node("Constant", [], ["y"], value=tensor("v", TensorProto.DOUBLE, [1], [1.5])),
        node("Constant", [], ["y"], value_floats=[1.0, 2.0]),
        node("Dropout", ["x"], ["y", "mask"], ratio=0.5),
        node("Einsum", ["x", "w"], ["y"], equation="...ij,abcc->a...j"),
        node("LSTM", ["x", "w", "w"], ["", "y"], activations=["Relu", "Tanh", "Elu"], clip=1.0),
        node("Attention", ["x", "w", "h", "i"], ["y", "z"], domain="com.microsoft", num_heads=2),
        node("QLinearConcat", ["h", "i", "x", "h", "i"], ["y"], domain="com.microsoft", axis=1),
        node("DequantizeLinear", ["q", "h"], ["y"], block_size=2, axis=0),
        node("Twice", ["x"], ["y"], domain="own"),
        node("Pad", ["x"], ["y"], pads=[0, 1] * 4, mode="reflect"),
        node("ReduceSum", ["x"], ["y"], axes=[1], keepdims=0),
        node("Resize", ["x", "h"], ["y"], mode="linear"),
        node("Slice", ["x"], ["y"], starts=[0], ends=[1], axes=[2]),
        node("Softmax", ["x"], ["y"], axis=1),
        node("Split", ["x"], ["y", "z"], axis=1, split=[1, 1]),
        node("Unsqueeze", ["x", "i"], ["y"]),
        node("Upsample", ["x"], ["y"], scales=[1.0, 1.0, 2.0, 2.0]),
    ]
    x, y = (helper.make_tensor_value_info(n, TensorProto.FLOAT, ["n", 2, None, 4]) for n in "xy")
    branch = helper.make_graph(nodes[1:2], "branch", [], [y], weights[:1])
    turn = [helper.make_empty_tensor_value_info(name) for name in ("turn", "on", "x")]
    body = helper.make_graph(nodes[2:3], "body", turn, [turn[1], x, y])
    nodes += [
        node("If", ["i"], ["y"], then_branch=branch, else_branch=branch),
        node("Loop", ["i", "", "x"], ["", "y"], body=body),
        node("Scan", ["i", "h", "x"], ["a", "b", "y"], body=body, num_scan_inputs=1),
    ]
    for each in nodes:
        for opset in 6, 10, 13, 23:
            graph = helper.make_graph([each], "seed", [x], [y], weights)
            model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)])
            if each.domain == "own":
                model.functions.append(
                    helper.make_function("own", "Twice", "x", "y", nodes[-3:-2], [])
                )
            yield model.SerializeToString()


def workload():
    for path in sorted(harness.SUITE.glob("*.json")):
        yield path.read_bytes()
        yield msgpack.packb(json.loads(path.read_text()))
    for seed in range(300):
        yield msgpack.packb(random_case(seed, 64).workload)
    for seed in range(100):
        yield msgpack.packb(staged_case(seed, 64).workload)


if __name__ == "__main__":
    for target in frames, npy, safetensors, onnx, workload:
        folder = Path(sys.argv[1], target.__name__)
        folder.mkdir(parents=True, exist_ok=True)
        for index, seed in enumerate(target()):
            (folder / f"seed-{index}").write_bytes(seed)
