"""From Dynamo's graph to a function that calls the daemon."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from functorch.compile import make_boxed_func
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._guards import TracingContext

from ..errors import Error
from .attention import keep_attention_whole
from .decompositions import decompositions
from .errors import warn_of_fallback
from .partition import cut
from .piece import Options, Piece
from .sizes import symbol_nodes
from .translation import translate


def backend(
    module: fx.GraphModule,
    examples: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Any:
    """`options` may have "precision" and "socket". Inductor's `mode` has no effect."""
    if unknown := set(options or {}) - set(Options._fields):
        raise Error(f'there is no option "{min(unknown)}"; there are {", ".join(Options._fields)}')
    chosen = Options(**options or {})
    if chosen.precision not in (None, "f32", "tf32", "f16"):
        raise Error(f"the precision is f32, tf32 or f16, not {chosen.precision!r}")
    results = [
        node.meta.get("example_value") for node in module.graph.output_node().all_input_nodes
    ]
    if any(getattr(result, "grad_fn", None) for result in results):
        return _for_training(module, examples)
    keep_attention_whole(module)
    return aot_autograd(
        fw_compiler=lambda *graph: make_boxed_func(_for_training(*graph)),
        bw_compiler=lambda backward, _: make_boxed_func(backward.forward),
        inference_compiler=partial(_for_inference, chosen),
        decompositions=decompositions(),
    )(module, examples)


def _for_training(module: fx.GraphModule, _: Sequence[Any]) -> Any:
    warn_of_fallback("a whole graph, since it needs gradients; call it under torch.no_grad()")
    return module.forward


def _for_inference(options: Options, module: fx.GraphModule, _: Sequence[Any]) -> Any:
    facts = TracingContext.get().fw_metadata
    weights = {at for at in facts.static_input_indices if not facts.input_info[at].mutates_data}
    return make_boxed_func(offload(module, weights, options))


def offload(module: fx.GraphModule, weights: set[int], options: Options) -> Callable[..., Any]:
    """Takes a graph of ATen operators that mutates nothing. `weights` are arguments' places."""
    if refusals := cut(module):
        warn_of_fallback("; ".join(f"{what} ({why})" for what, why in refusals.items()))
    graph = module.graph
    symbols = symbol_nodes(graph)
    lasting = {node for at, node in enumerate(graph.find_nodes(op="placeholder")) if at in weights}
    lasting.update(node for node in graph.nodes if node.op == "get_attr")
    for call in graph.find_nodes(op="call_module"):
        inner = module.get_submodule(call.target)
        translation = translate(inner.graph)
        fixed = {at for at, node in enumerate(call.args) if node in lasting}
        piece = Piece(translation, fixed, inner.forward, options)
        with graph.inserting_before(call):
            arguments = *call.args, *(symbols[symbol] for symbol in translation.symbols)
            call.replace_all_uses_with(graph.call_function(piece.run, arguments))
        graph.erase_node(call)
    forward: Callable[..., Any] = fx.GraphModule(module, graph).forward
    return forward
