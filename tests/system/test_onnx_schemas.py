"""Every version of every operator that we claim, with each attribute, word and type in its schema.

No kernel is built. The daemon plans each example, and the NumPy reference, to which other tests
hold the daemon, computes what the importer made of it. ONNX Runtime says what is right; where it
lacks the version, ONNX's own evaluator does. Composed operators are in test_composed.py.
"""

import contextlib
import json
import re
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_allclose
from onnx import TensorProto, defs
from onnx.reference import ReferenceEvaluator
from safetensors.numpy import load_file

import reference
from harness import ROOT
from onnx_examples import examples, model_of, typed_examples

pytestmark = pytest.mark.unsanitized

STAGED = {*reference.control.OPERATORS, *reference.choices.OPERATORS}  # whose shapes need a run
COMPOSED = set(reference.composed.OPERATORS)
CLAIMED = set(reference.OPERATORS) - COMPOSED - {"Fill"} - STAGED | {"Scatter", "Upsample"}
SCHEMAS = sorted(
    (
        s
        for s in defs.get_all_schemas_with_history()
        if s.name in CLAIMED and not s.domain and (s.name, s.since_version) != ("Scatter", 11)
    ),
    key=lambda schema: (schema.name, schema.since_version),
)


def by_runtime(example):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    model = model_of([example]).SerializeToString()
    return onnxruntime.InferenceSession(model, options).run(None, {})


def by_evaluator(example):
    return ReferenceEvaluator(model_of([example])).run(None, {})


def by_later_version(example):
    """Says the same in opset 9, for those of the oldest versions that neither runs."""
    name, given, x = example.schema.name, dict(example.attributes), example.operands
    assert example.schema.since_version < 7 or name == "Upsample"
    for idle in (
        "consumed_inputs",
        "is_test",
        "spatial",
        "broadcast",
        "axis" * ("broadcast" in given),
    ):
        given.pop(idle, None)
    match name, example.schema.since_version:
        case "Cast", 1:
            given["to"] = TensorProto.DataType.Value(given["to"])
        case "Concat", 1:
            given.setdefault("axis", 1)
        case "Selu", 1:
            given = {"alpha": 1.6732, "gamma": 1.0507} | given
        case "Split", 1:
            x = x[:1]
        case "Tile", 1:
            x = [x[0], np.where(np.arange(4) == x[2], x[1], 1)]
        case "Upsample", 1:
            x = [x[0], [1, 1, given.pop("height_scale"), given.pop("width_scale")]]
            given["mode"] = given.get("mode", "nearest").removeprefix("bi")
    return by_runtime(
        replace(example, schema=defs.get_schema(name, 9), operands=x, attributes=given)
    )


def expected_of(example):
    if example.schema.name == "Multinomial":  # neither judge has its every form
        return [np.zeros((4, example.attributes.get("sample_size", 1)), "i4")]
    for judge in by_runtime, by_later_version:
        with contextlib.suppress(Exception):  # it has many ways to say that it cannot
            return judge(example)
    return by_evaluator(example)


def test_the_importer_knows_the_newest_opset():
    source = (ROOT / "client/import/onnx/translation.c").read_text()
    assert int(re.search(r"NEWEST_OPSET = (\d+)", source)[1]) == defs.onnx_opset_version()


@pytest.mark.parametrize("operator", sorted(CLAIMED))
def test_each_attribute_has_its_meaning(ctl, connection, tmp_path, operator):
    for schema in (schema for schema in SCHEMAS if schema.name == operator):
        chosen = list(examples(schema))
        source, saved = tmp_path / "model.onnx", tmp_path / f"{schema.since_version}.json"
        source.write_bytes(model_of(chosen).SerializeToString())
        ctl("import", source, "-o", saved)
        weights = saved.with_suffix(".json.safetensors")
        constants = load_file(weights) if weights.exists() else {}
        values = reference.evaluate(json.loads(saved.read_text()), constants)
        shapes = connection.load(source).output_shapes({})
        for i, example in enumerate(chosen):
            for j, expected in enumerate(expected_of(example)):
                actual = values[f"e{i}y{j}"]
                assert shapes[f"e{i}y{j}"] == expected.shape == actual.shape, str(example)
                assert reference.NUMPY[actual.dtype] == expected.dtype, str(example)
                if operator not in reference.draws.RANDOM:
                    assert_allclose(actual.data, expected, 1e-5, 1e-5, err_msg=str(example))


@pytest.mark.parametrize(
    "operator", sorted(CLAIMED - {"Constant", "RandomNormal", "RandomUniform"})
)
def test_each_type_is_taken(connection, operator):
    for schema in (schema for schema in SCHEMAS if schema.name == operator):
        chosen = list(typed_examples(schema))
        model = model_of(chosen)
        shapes = connection.load(model.SerializeToString()).output_shapes({})
        assert len(shapes) == len(model.graph.output)
