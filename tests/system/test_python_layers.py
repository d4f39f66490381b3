"""The Python package's modules import each other in one direction."""

import ast
import graphlib

import harness


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            yield from [node.module] if node.module else (name.name for name in node.names)


def test_no_circle_of_imports_even_for_types():
    modules = (harness.ROOT / "client/python/gpufuse").glob("*.py")
    graph = {path.stem: set(imported(path)) for path in modules}
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index("_native") < order.index("tensor") < order.index("connection")
