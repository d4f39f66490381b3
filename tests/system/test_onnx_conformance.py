"""ONNX's own cases. All are loaded and have their shapes checked, which compiles nothing, and a
seeded sample is run. `./dev onnx` runs them all."""

import random
import re

import numpy as np
import onnx
import pytest

from conformance import DEPARTURES, by_name, cases, outcome
from networks import runtime_session


def names_its_cause(case, refusal):
    operators = {node.op_type for node in onnx.load_from_string(case.model).graph.node}
    if re.match("input '.*' has shape", refusal):  # the case's data contradicts its model
        return True
    return "cannot run this model without: " in refusal or operators & set(re.split(r"\W", refusal))


@pytest.mark.parametrize(
    ("name", "fewest", "sampled"),
    [
        ("node", 650, 10),
        ("pytorch-converted", 82, 3),
        ("pytorch-operator", 35, 2),
        pytest.param("onnx-package", 1750, 10, marks=pytest.mark.unsanitized),
    ],
)
def test_cases_pass_or_are_refused_by_name(connection, name, fewest, sampled):
    accepted = []
    for case in cases(name):
        verdict, why = outcome(connection, case, run=False)
        if verdict == "passed":
            accepted.append(case)
        else:
            assert verdict == "refused" and names_its_cause(case, why), f"{case.name}: {why}"
    assert len(accepted) >= fewest
    for case in random.Random(0).sample(accepted, sampled):
        verdict, why = outcome(connection, case)
        assert verdict in ("passed", "departed"), f"{case.name}: {why}"


@pytest.mark.unsanitized
@pytest.mark.parametrize(
    "pattern", [p for p in DEPARTURES if not re.search("attention|dropout", p)]
)
def test_where_we_leave_a_vector_we_follow_onnx_runtime(connection, pattern):
    chosen = [
        case for case in cases("onnx-package") + cases("node") if re.match(pattern, case.name)
    ]
    assert chosen
    for case in chosen:
        model = connection.load(case.model)
        inputs = by_name(case.data_sets[0][0], model.inputs)
        [expected] = runtime_session(case.model).run(None, inputs)
        np.testing.assert_allclose(
            model(**inputs), expected, 1e-5, 1e-4 if "dft" in pattern else 1e-5
        )


@pytest.mark.unsanitized
def test_the_vector_that_we_miss_was_rounded_inside_its_softmax(connection):
    """We give the bits of each operator rounded once. The vector has those of a Softmax that also
    rounds its own steps to f16, which the arithmetic rules forbid."""
    [case] = [c for c in cases("onnx-package") if c.name.endswith("4d_causal_fp16_expanded")]
    [(inputs, [vector])] = case.data_sets
    q, k, v = (np.asarray(x, float) for x in inputs)

    def half(x):
        return np.float16(x).astype(float)

    def attention(within):
        scale, future = half(q.shape[-1] ** -0.25), np.triu(np.full((4, 6), -np.inf), 1)
        scores = half(half(q * scale) @ half(k * scale).swapaxes(-1, -2)) + future
        powers = within(np.exp(within(scores - scores.max(-1, keepdims=True))))
        return half(half(powers / within(powers.sum(-1, keepdims=True))) @ v)

    model = connection.load(case.model)
    np.testing.assert_array_equal(vector, attention(within=half))
    np.testing.assert_array_equal(model(**by_name(inputs, model.inputs)), attention(np.asarray))
