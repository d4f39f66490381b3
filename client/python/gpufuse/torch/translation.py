"""Takes a graph of ATen operators through the table, to a workload."""

import operator
from collections.abc import Collection, Set
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.utils._pytree import tree_leaves

from .errors import Unsupported
from .sizes import SYMBOLIC, formula_of, memory_order
from .table import COMPLEX_TABLE, TABLE
from .table.rows import Row
from .writer import Value, Writer, type_name

_MOST_AXES = 8


@dataclass(frozen=True)
class Port:
    name: str
    dtype: str
    shape: list[int | str]
    order: list[int] | None  # a tensor crosses with its axes in this order, that of its memory
    is_complex: bool = False  # the shape has one more axis, of 2

    def declaration(self) -> dict[str, Any]:
        return {"name": self.name, "dtype": self.dtype, "shape": self.shape}


@dataclass(frozen=True)
class Result:
    order: list[int] | None  # the permutation that restores the axes
    is_complex: bool


@dataclass(frozen=True)
class Translation:
    """Its arguments are the graph's, and then a value for each of `symbols`."""

    inputs: dict[int, Port]  # by the argument's place
    symbols: list[Any]
    ops: list[dict[str, Any]]
    outputs: dict[str, Result]
    gives_tuple: bool

    def workload(self, constants: Collection[int]) -> dict[str, Any]:
        declared = {at: port.declaration() for at, port in self.inputs.items()}
        return {
            "version": 1,
            "inputs": [entry for at, entry in declared.items() if at not in constants],
            "constants": [entry for at, entry in declared.items() if at in constants],
            "ops": self.ops,
            "outputs": list(self.outputs),
        }


def _described(name: Any, example: Any) -> Any:
    if isinstance(example, torch.Tensor):
        return name and Value(name, example.dtype, tuple(example.shape), example)
    if isinstance(example, tuple | list):
        return [_described(*pair) for pair in zip(name, example)]
    return example


def _stand_in(node: fx.Node, name: str) -> Any:
    example = node.meta["val"]
    if isinstance(example, SYMBOLIC):
        return example if example.node.expr.free_symbols else formula_of(example)
    return _described(name, example)


def _examples(node: fx.Node) -> Any:
    return tree_leaves([each.meta.get("val") for each in (node, *node.all_input_nodes)])


def _has_complex(node: fx.Node) -> bool:
    return any(isinstance(each, torch.Tensor) and each.is_complex() for each in _examples(node))


def _row(node: fx.Node) -> Row:
    name = str(node.target)
    if found := (COMPLEX_TABLE if _has_complex(node) else TABLE).get(name):
        return found
    raise Unsupported("it has complex numbers" if name in TABLE else "there is no such operator")


def _transposed(writer: Writer, name: Any, order: list[int] | None, example: Any) -> Any:
    if not order:
        return name
    return writer.Transpose(name, perm=order + [len(order)] * example.is_complex())


def _write(writer: Writer, node: fx.Node, values: dict[fx.Node, Any]) -> Any:
    operands, keywords = fx.map_arg((node.args, node.kwargs), values.__getitem__)
    if node.target is operator.getitem:
        return operands[0][operands[1]]
    example = node.meta["val"]
    writer.result = example[0] if isinstance(example, tuple | list) else example
    return _described(_row(node)(writer, *operands, **keywords), example)


def _check(example: Any, symbols: Set[Any]) -> None:
    if isinstance(example, torch.Tensor):
        type_name(example.dtype)
        if example.device.type != "cpu" or example.layout != torch.strided:
            raise Unsupported("it has a tensor that is not a dense one on the CPU")
        if example.ndim > _MOST_AXES:
            raise Unsupported(f"it has a tensor of over {_MOST_AXES} axes")
    if example is not None and any(symbol not in symbols for symbol in free_symbols(example)):
        raise Unsupported("it has a size or a number that depends on data")


def refusal(node: fx.Node, symbols: Set[Any]) -> str | None:
    """Why this operator cannot be ours, found by writing it."""
    try:
        _row(node)
        for example in _examples(node):
            _check(example, symbols)
        results = _write(Writer(), node, {n: _stand_in(n, n.name) for n in node.all_input_nodes})
    except Unsupported as reason:
        return str(reason)
    if isinstance(results, list):
        wanted = [user.args[1] for user in node.users]
        if any(index >= len(results) or results[index] is None for index in wanted):
            return "one of the results in use is not computed"
    return None


def _inverse(order: list[int] | None) -> list[int] | None:
    return order and [order.index(axis) for axis in range(len(order))]


def _needed(ops: list[dict[str, Any]], names: set[str]) -> list[dict[str, Any]]:
    """The operators that lead to these names. Adds to them all that those read."""
    kept = []
    for op in reversed(ops):
        if names.intersection(op["out"]):
            names.update(entry for entry in op["in"] if isinstance(entry, str))
            first, *others = op["out"]
            kept.append(op | {"out": [first, *(n if n in names else None for n in others)]})
    return kept[::-1]


def _declare(writer: Writer, name: str, example: Any, dimensions: dict[Any, str]) -> Port:
    order = memory_order(example)
    shape = [formula_of(example.shape[axis]) for axis in order or range(example.ndim)]
    for axis, size in enumerate(shape):
        if not isinstance(size, int):
            writer.axes.setdefault(size, (name, axis))
            shape[axis] = dimensions.setdefault(size, f"size{len(dimensions)}")
    is_complex = example.is_complex()
    return Port(name, type_name(example.dtype), shape + [2] * is_complex, order, is_complex)


def translate(graph: fx.Graph) -> Translation:
    """Every operator must have passed `refusal`."""
    writer = Writer()
    values: dict[fx.Node, Any] = {}
    inputs: dict[int, Port] = {}
    dimensions: dict[Any, str] = {}
    arguments = graph.find_nodes(op="placeholder")
    for at, node in enumerate(arguments):
        name = f"x{len(inputs)}"
        if isinstance(node.meta["val"], torch.Tensor):
            port = inputs[at] = _declare(writer, name, node.meta["val"], dimensions)
            name = _transposed(writer, name, _inverse(port.order), node.meta["val"])
        values[node] = _stand_in(node, name)
    for node in graph.nodes:
        if node.op == "call_function":
            values[node] = _write(writer, node, values)
    for at, (symbol, name) in enumerate(writer.symbols.items(), len(arguments)):
        # A size travels as the shape of an empty tensor, since each new value would cost a plan.
        inputs[at] = Port(name, "i64", [f"{name}_size", 0] if symbol.is_nonnegative else [], None)

    [results] = graph.output_node().args
    outputs: dict[str, Result] = {}
    for node in tree_leaves(results):
        order, name = memory_order(node.meta["val"]), f"y{len(outputs)}"
        laid_out = _transposed(writer, values[node].name, order, node.meta["val"])
        writer.ops.append({"op": "Identity", "in": [laid_out], "out": [name]})
        outputs[name] = Result(_inverse(order), node.meta["val"].is_complex())
    names = set(outputs)
    ops = _needed(writer.ops, names)
    inputs = {at: port for at, port in inputs.items() if port.name in names}
    return Translation(inputs, list(writer.symbols), ops, outputs, not isinstance(results, fx.Node))
