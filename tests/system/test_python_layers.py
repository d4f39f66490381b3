"""The Python package's modules import each other in one direction."""

import ast
import graphlib

import harness

PACKAGE = harness.ROOT / "client/python/gpufuse"


def name_of(path):
    return ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__")


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            for module in [node.module] if node.module else (name.name for name in node.names):
                yield name_of(path.parents[node.level - 1].joinpath(*module.split(".")))


def test_no_circle_of_imports_even_for_types():
    graph = {name_of(path): set(imported(path)) for path in PACKAGE.rglob("*.py")}
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index("_native") < order.index("tensor") < order.index("connection")
