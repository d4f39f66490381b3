"""Decides which operators of a graph are ours, and gathers them into submodules.

A job returns new, dense tensors. So a view that PyTorch gets to see is made by PyTorch, of the
job's result: it then has the strides and the aliases that it would have had.
"""

import operator

from torch import fx
from torch.fx.passes.infra.partitioner import CapabilityBasedPartitioner
from torch.fx.passes.operator_support import create_op_support
from torch.fx.passes.utils.fuser_utils import fuse_by_partitions

from .sizes import SYMBOLIC, detach_sizes, symbol_nodes
from .translation import refusal


def cut(module: fx.GraphModule) -> dict[str, str]:
    """Returns the operators that are left to PyTorch, each with the reason."""
    graph = module.graph
    detach_sizes(graph)
    symbols = symbol_nodes(graph).keys()
    ours: set[fx.Node] = set()
    refusals: dict[str, str] = {}
    for node in graph.nodes:
        if node.op != "call_function" or _is_bookkeeping(node):
            continue
        if node.target is operator.getitem:
            if node.args[0] in ours:
                ours.add(node)
        elif reason := refusal(node, symbols):
            refusals.setdefault(str(node.target), reason)
        else:
            ours.add(node)
    _hand_over_views(graph, ours)

    if refusals:
        support = create_op_support(lambda _, node: node in ours)
        partitioner = CapabilityBasedPartitioner(module, support, allows_single_node_partition=True)
        pieces = [set(partition.nodes) for partition in partitioner.propose_partitions()]
    else:  # the partitioner's time grows with the square of the graph
        pieces = [ours]
    ordered = [dict.fromkeys(node for node in graph.nodes if node in piece) for piece in pieces]
    fuse_by_partitions(module, [piece for piece in ordered if piece])
    return refusals


def _is_bookkeeping(node: fx.Node) -> bool:
    """Assertions and arithmetic on sizes, which PyTorch does at no cost worth a warning."""
    if getattr(node.target, "__name__", "").startswith("_assert"):
        return True
    values = [each.meta.get("val") for each in (node, *node.all_input_nodes)]
    return all(isinstance(value, (*SYMBOLIC, int, float, type(None))) for value in values)


def _hand_over_views(graph: fx.Graph, ours: set[fx.Node]) -> None:
    for node in reversed(list(graph.nodes)):
        if node not in ours or not getattr(node.target, "is_view", False):
            continue
        theirs = [user for user in node.users if user not in ours]
        if len(theirs) == len(node.users):
            ours.remove(node)
        elif theirs:
            with graph.inserting_after(node):
                twin = graph.node_copy(node)
            for user in theirs:
                user.replace_input_with(node, twin)
