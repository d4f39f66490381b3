"""docs/operators.md and the NumPy reference have the operators of operators.def, and no others."""

import re

import pytest

import reference
from harness import ROOT

pytestmark = pytest.mark.unsanitized


def table():
    """Each operator's name, class of types, and attributes."""
    source = (ROOT / "daemon/graph/operators/operators.def").read_text()
    for macro, text in re.findall(r'^#define (\w+) (".*")', source, re.MULTILINE):
        source = source.replace(f", {macro}", f", {text}")
    rows = re.findall(r'^OPERATOR\((\w+), "(.*?)", (\w+), (.*?), \.', source, re.MULTILINE)
    assert len(rows) == source.count("\nOPERATOR(")
    return {
        name: (types.lower() if "T" in signature else "", set(re.findall(r"(\w+)=", attributes)))
        for name, signature, types, attributes in rows
    }


def documented():
    page = (ROOT / "docs/operators.md").read_text()
    rows = re.findall(r"^\| (`[A-Z].*?) \|(.*?)\|(.*?)\|", page, re.MULTILINE)
    return {
        name: (types.strip(), set(re.findall(r"`(\w+)", attributes)))
        for names, types, attributes in rows
        for name in re.findall(r"`(\w+)`", names)
    }


def test_the_manual_lists_every_operator_with_its_types_and_attributes():
    assert documented() == table()


def test_the_reference_has_every_operator():
    assert set(reference.OPERATORS) == set(table())
