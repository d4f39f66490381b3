"""ONNX's own cases. All are loaded and have their shapes checked, which compiles nothing, and a
seeded sample is run. `./dev onnx` runs them all."""

import random
import re

import onnx
import pytest

from conformance import cases, outcome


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
        pytest.param("onnx-package", 1300, 10, marks=pytest.mark.unsanitized),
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
        assert outcome(connection, case) == ("passed", ""), case.name
