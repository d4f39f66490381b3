"""PyTorch's symbolic numbers, each of which is a SymPy formula over the graph's symbols."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def formula_of(size: Any) -> Any:
    """A plain number, if it has only one value."""
    if not isinstance(size, SYMBOLIC):
        return size
    formula = size.node.expr
    if formula.free_symbols:
        return formula
    return size.node.pytype(formula)


def surely_equal(one: Any, other: Any) -> bool:
    """Unlike `==`, it leaves no guard on the compiled graph."""
    return bool(formula_of(one) == formula_of(other))


def memory_order(tensor: Any) -> list[int] | None:
    """The axes from outermost to innermost, or None if they lie in their own order."""
    strides = [size if isinstance(size, int) else size.node.hint for size in tensor.stride()]
    long = [axis for axis, size in enumerate(tensor.shape) if not surely_equal(size, 1)]
    if not all(strides) or long == sorted(long, key=lambda axis: -strides[axis]):
        return None
    return sorted(range(tensor.ndim), key=lambda axis: -strides[axis])


def symbol_nodes(graph: fx.Graph) -> dict[Any, fx.Node]:
    """The argument that gives each symbol. Sizes that depend on data have none."""
    values = {node: node.meta.get("val") for node in graph.find_nodes(op="placeholder")}
    return {
        value.node.expr: node
        for node, value in values.items()
        if isinstance(value, torch.SymInt) and value.node.expr.is_Symbol
    }


def _evaluator(formula: Any, symbols: list[Any]) -> Callable[..., int]:
    @functools.lru_cache(1 << 12)
    def size(*values: int) -> int:
        return int(formula.subs(list(zip(symbols, values))))

    return size


def detach_sizes(graph: fx.Graph) -> None:
    """Computes sizes from the arguments, so that no tensor leaves a job only to be measured."""
    arguments = symbol_nodes(graph)
    for node in graph.nodes:
        value = node.meta.get("val")
        if not isinstance(value, torch.SymInt) or not node.all_input_nodes:
            continue
        formula = value.node.expr
        symbols = sorted(formula.free_symbols, key=str)
        if formula in arguments:
            node.replace_all_uses_with(arguments[formula])
        elif all(symbol in arguments for symbol in symbols):
            node.target, node.kwargs = _evaluator(formula, symbols), {}
            node.args = tuple(arguments[symbol] for symbol in symbols)
            arguments[formula] = node
    graph.eliminate_dead_code()
