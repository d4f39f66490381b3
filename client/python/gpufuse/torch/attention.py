"""Keeps scaled_dot_product_attention one operator, whatever its operands.

PyTorch does so only for what its own CPU kernel takes: four axes, one width, and some masks. The
rest it spells out in f32, which would cost us the tensor cores and put the scores in memory.
"""

from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses import FakeTensor
from torch.nn.functional import scaled_dot_product_attention


def _in_pytorch(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
    shares_heads: bool,
) -> Tensor:
    settings = {"is_causal": is_causal, "scale": scale, "enable_gqa": shares_heads}
    return scaled_dot_product_attention(queries, keys, values, mask, **settings)


_attention = torch.library.custom_op("gpufuse::attention", _in_pytorch, mutates_args=())
_attention.register_fake(_in_pytorch)


def _call(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    operands = query, key, value, attn_mask
    if dropout_p:
        settings = {"scale": scale, "enable_gqa": enable_gqa}
        return scaled_dot_product_attention(*operands, dropout_p, is_causal, **settings)
    return _attention(*map(_autocast, operands), is_causal, scale, enable_gqa)


def _autocast(x: Any) -> Any:
    if x is None or not x.is_floating_point() or x.dtype == torch.float64:
        return x
    device = x.device.type
    return x.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else x


def keep_attention_whole(module: fx.GraphModule) -> None:
    """In Dynamo's graph. Our operator has no gradient, and tensors' subclasses do not know it."""
    for node in module.graph.find_nodes(op="call_function", target=scaled_dot_product_attention):
        examples = [each.meta.get("example_value") for each in (node, *node.all_input_nodes)]
        tensors = [each for each in examples if isinstance(each, Tensor)]
        if all(type(each) is FakeTensor for each in tensors) and not tensors[0].requires_grad:
            node.target = _call
    module.recompile()
