"""RNN, GRU and LSTM against ONNX Runtime, at several lengths through one loaded model."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from onnx import TensorProto, helper, numpy_helper

import gpufuse
from networks import run_kernels, runtime_session
from test_scans import gpu_shaped  # noqa: F401

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
BOTH = {"direction": "bidirectional"}
SHAPED = {
    "activations": ["LeakyRelu", "HardSigmoid"],
    "activation_alpha": [0.3, 0.4],
    "activation_beta": [0.25],
}
generator = np.random.default_rng(0)


def real(*shape):
    return generator.standard_normal(shape, "f4") * shape[-1] ** -0.5


def layer(operator, units, **attributes):
    ways, width = 1 + (attributes.get("direction") == "bidirectional"), GATES[operator] * units
    weights = {"w": real(ways, width, 5), "r": real(ways, width, units), "b": real(ways, 2 * width)}
    weights["h"] = real(ways, 3, units)
    if operator == "LSTM":
        weights |= {"c": real(ways, 3, units), "p": real(ways, 3 * units)}
    operands = ["x", *[*weights][:3], "lengths", *[*weights][3:]]
    results = ["y", "last", "cell"][: 2 + (operator == "LSTM")]
    graph = helper.make_graph(
        [helper.make_node(operator, operands, results, hidden_size=units, **attributes)],
        operator,
        [
            helper.make_tensor_value_info("x", TensorProto.FLOAT, ["time", 3, 5]),
            helper.make_tensor_value_info("lengths", TensorProto.INT32, [3]),
        ],
        [helper.make_empty_tensor_value_info(name) for name in results],
        [numpy_helper.from_array(array, name) for name, array in weights.items()],
    )
    opsets = [helper.make_opsetid("", 14)]
    return helper.make_model(graph, ir_version=8, opset_imports=opsets).SerializeToString()


def sample(time):
    return {"x": real(time, 3, 5), "lengths": np.int32([time, 1, time // 2])}


@pytest.mark.parametrize(
    ("operator", "units", "attributes"),
    [
        ("LSTM", 32, BOTH | {"clip": 0.8}),
        ("GRU", 7, BOTH),
        pytest.param(
            "GRU",
            8,
            {"direction": "reverse", "linear_before_reset": 1},
            marks=pytest.mark.unsanitized,
        ),
        pytest.param("RNN", 6, BOTH | SHAPED, marks=pytest.mark.unsanitized),
    ],
)
def test_a_layer_agrees_with_onnx_runtime(connection, operator, units, attributes):
    assert len(check_layer(connection, layer(operator, units, **attributes))) == 1


@pytest.mark.parametrize(
    ("operator", "units", "attributes"),
    [
        ("LSTM", 68, BOTH),
        pytest.param("GRU", 301, {"direction": "reverse"}, marks=pytest.mark.lengthy),
        pytest.param("GRU", 130, {"linear_before_reset": 1}, marks=pytest.mark.lengthy),
        pytest.param("RNN", 600, BOTH | SHAPED, marks=pytest.mark.lengthy),
    ],
)
def test_work_groups_share_the_turns_of_a_wide_layer(gpu_shaped, operator, units, attributes):  # noqa: F811
    with gpu_shaped.connect() as connection:
        kernels = check_layer(connection, layer(operator, units, **attributes))
    if not gpu_shaped.on_gpu or gpu_shaped.status()["matrix"] != "portable":
        assert kernels[-1]["global_size"] // kernels[-1]["local_size"] > 11


def check_layer(connection, source):
    """Returns the kernels of its recurrence."""
    model, session = connection.load(source), runtime_session(source)
    for inputs in map(sample, (9, 11)):
        for actual, expected in zip(
            model.run(inputs).values(), session.run(None, inputs), strict=True
        ):
            assert_allclose(actual, expected, 1e-4, 1e-5, strict=True)
    return [kernel for kernel in run_kernels(model, inputs) if kernel["kind"] == "recurrence"]


@pytest.mark.parametrize(
    ("names", "text"), [(["Tanh"], "must have 2 for each"), (["Tanh", "Wobble"], "'Wobble' is no")]
)
def test_bad_activations_are_refused(connection, names, text):
    with pytest.raises(gpufuse.Error, match=text):
        connection.load(layer("GRU", 4, activations=names)).output_shapes(sample(2))
