"""The NumPy reference itself: right by ONNX's vectors, and tight enough to notice a fault."""

import re
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases

import reference
from graphs.graph import Graph
from reference.values import NAMES

pytestmark = pytest.mark.unsanitized

# Random numbers; forms from before opset 23; results that ONNX's text leaves open or contradicts.
OUT_OF_SCOPE = re.compile(
    "training_dropout|bernoulli|hammingwindow_v17|random|opset13|dft.*opset19|mod_float.*fmod_0|pow_types_int.._float|negative_pads"
    "|count_include_pad_is_1_ceil_mode_is_True"
)
PLAIN = reference.OPERATORS.keys() - reference.control.OPERATORS.keys()  # see test_stages_onnx.py
PLAIN -= reference.composed.OPERATORS.keys()


def attribute_value(attribute):
    value = onnx.helper.get_attribute_value(attribute)
    if isinstance(value, onnx.TensorProto):
        array = onnx.numpy_helper.to_array(value)
        return {"dtype": NAMES[array.dtype], "shape": array.shape, "data": array.tobytes()}
    if attribute.name in ("to", "dtype", "output_datatype", "output_dtype"):
        return NAMES[onnx.helper.tensor_dtype_to_np_dtype(value)]
    return value.decode() if isinstance(value, bytes) else value


def as_arrays(tensors):
    return [
        onnx.numpy_helper.to_array(t) if isinstance(t, onnx.TensorProto) else np.asarray(t)
        for t in tensors
    ]


def cases():
    """ONNX's cases of one operator that we have, in types that we have."""
    with warnings.catch_warnings(action="ignore"):
        everything = collect_testcases(None)
    for case in everything:
        graph = case.model.graph
        if len(graph.node) != 1 or graph.node[0].op_type not in PLAIN:
            continue
        if OUT_OF_SCOPE.search(case.name) or not all(
            p.type.tensor_type.elem_type for p in graph.input
        ):
            continue
        inputs, outputs = map(as_arrays, case.data_sets[0])
        if all(array.dtype in NAMES for array in inputs + outputs):
            names = [port.name for port in graph.input]
            yield case.name, graph.node[0], dict(zip(names, inputs)), outputs


def test_reference_gives_onnx_results():
    checked = set()
    for name, node, inputs, outputs in cases():
        op = {"op": node.op_type, "in": [name or None for name in node.input], "out": node.output}
        op["attrs"] = {attribute.name: attribute_value(attribute) for attribute in node.attribute}
        workload = {"ops": [op], "outputs": [name for name in node.output if name]}
        for value, array in zip(reference.evaluate(workload, inputs).values(), outputs):
            assert (value.dtype, value.shape) == (NAMES[array.dtype], array.shape), name
            close = np.isclose(value.data, array.astype(float), 2e-3, 1e-5, equal_nan=True)
            assert (close | value.admits(array)).all(), name
        checked.add(node.op_type)
    assert checked | reference.draws.RANDOM == PLAIN - {"Fill"}


@pytest.mark.parametrize(("dtype", "fault"), [("f32", 1e-3), ("f16", 5e-2)])
def test_bounds_admit_rounding_and_notice_a_fault(dtype, fault):
    g = Graph()
    y = g.Softmax(g.Tanh(g.MatMul(g.random(dtype, 5, 8), g.random(dtype, 8, 9))))
    expected = g.case().expected()[y]
    a, b = g.arrays.values()
    powers = np.exp(np.tanh(a @ b).astype("f4"))
    actual = (powers / powers.sum(1, keepdims=True)).astype(a.dtype)
    assert expected.admits(actual).all()
    assert not expected.admits(actual * (1 + fault)).any()


def test_close_calls_are_unknown():
    g = Graph()
    y = g.Less(g.Add(g.input("f16", [1, 1]), g.input("f16", [2**-12, 1])), 1.0001)
    assert g.case().expected()[y].unknown.tolist() == [True, False]


def test_bounds_admit_a_half_type_computed_in_f32():
    g = Graph()
    y = g.Log(g.Add(g.input("bf16", [1.75 * 2**-23]), 1))
    assert g.case().expected()[y].admits(np.array([2.0**-22]))
