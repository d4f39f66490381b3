"""docs/operators.md and the NumPy reference have the operators of operators.def, and no others."""

import re

import pytest

import reference
from harness import ROOT

pytestmark = pytest.mark.unsanitized


def marks(signature):
    """For each operand and each result: "" if it is required, "?" if not, "..." if it repeats."""
    return [
        ["..." if "+" in part else "?" * part.islower() for part in re.findall(r"\w\+?", side)]
        for side in signature.split(">")
    ]


def documented_marks(cell):
    sides = [*cell.split("→"), "y"][:2]
    return [re.findall(r"\w[\w ]*(\?|\.\.\.|)", side) for side in sides]


def table():
    """Each operator's name, operands, class of types, and attributes."""
    source = (ROOT / "daemon/graph/operators/operators.def").read_text()
    for macro, text in re.findall(r'^#define (\w+) (".*")', source, re.MULTILINE):
        source = source.replace(f", {macro}", f", {text}")
    rows = re.findall(r'^OPERATOR\((\w+), "(.*?)", (\w+), (.*?), \.', source, re.MULTILINE)
    assert len(rows) == source.count("\nOPERATOR(")
    return {
        name: (
            marks(signature),
            types.lower() if "T" in signature else "",
            set(re.findall(r"(\w+)=", attributes)),
        )
        for name, signature, types, attributes in rows
    }


def documented():
    page = (ROOT / "docs/operators.md").read_text()
    rows = re.findall(r"^\| (`[A-Z].*?) \|(.*?)\|(.*?)\|(.*?)\|", page, re.MULTILINE)
    return {
        name: (documented_marks(operands), types.strip(), set(re.findall(r"`(\w+)", attributes)))
        for names, operands, types, attributes in rows
        for name in re.findall(r"`(\w+)`", names)
    }


def test_the_manual_lists_every_operator_with_its_operands_types_and_attributes():
    assert documented() == table()


def test_the_reference_has_every_operator():
    assert set(reference.OPERATORS) == set(table())
