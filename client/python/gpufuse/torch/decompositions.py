"""What PyTorch rewrites before we see a graph: all that it can, but for the table's own rows."""

import functools
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions
from torch.nn import functional

from .table import TABLE

aten = torch.ops.aten

_PADDING_MASK = 1  # a mask_type: a row for each sample

# Operators that PyTorch can decompose, though it does not by default.
_FURTHER = """
    _adaptive_avg_pool2d _batch_norm_no_update _native_batch_norm_legit
    _native_batch_norm_legit_functional adaptive_max_pool2d addmv diagonal elu grid_sampler_2d
    linalg_vector_norm native_batch_norm upsample_bicubic2d upsample_bilinear2d upsample_nearest1d
    unfold upsample_nearest2d upsample_nearest3d upsample_trilinear3d
"""


def _split(x: Any, sizes: Sequence[int], dim: int = 0) -> list[Any]:
    """So that every view has one result."""
    starts = accumulate(sizes, initial=0)
    return [aten.slice(x, dim, start, start + size) for start, size in zip(starts, sizes)]


def _variance_and_mean(
    x: Any, dim: Any = None, *, correction: Any = None, keepdim: bool = False
) -> tuple[Any, Any]:
    return torch.var(x, dim, correction=correction, keepdim=keepdim), x.mean(dim, keepdim)


def _multi_head_attention(
    query: Any,
    key: Any,
    value: Any,
    width: int,
    heads: int,
    weight: Any,
    bias: Any,
    out_weight: Any,
    out_bias: Any,
    mask: Any = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Any, Any]:
    """The fast path of nn.MultiheadAttention, for which PyTorch has no decomposition."""
    queries, keys, values = (
        functional.linear(*operands).unflatten(-1, (heads, width // heads)).transpose(1, 2)
        for operands in zip((query, key, value), weight.chunk(3), bias.chunk(3))
    )
    scores = queries @ keys.mT * (width // heads) ** -0.5
    if mask is not None:
        hidden = mask[:, None, None] if mask_type == _PADDING_MASK else mask
        scores = scores.masked_fill(hidden.bool(), -torch.inf)
    shares = scores.softmax(-1)
    result = functional.linear((shares @ values).transpose(1, 2).flatten(2), out_weight, out_bias)
    if not need_weights:
        return result, query.new_empty(0)
    return result, shares.mean(1) if average_weights else shares


def _encoder_layer(x: Any, width: int, heads: int, *operands: Any) -> Any:
    """Likewise that of nn.TransformerEncoderLayer."""
    uses_gelu, norm_first, epsilon = operands[4:7]
    first_norm, second_norm, widen, narrow = (operands[at : at + 2] for at in range(7, 15, 2))
    mask, mask_type = (*operands[15:], None, None)[:2]

    def attend(x: Any) -> Any:
        given: list[Any] = [*operands[:4], mask, False, False, mask_type]
        return _multi_head_attention(x, x, x, width, heads, *given)[0]

    def feed_forward(x: Any) -> Any:
        activation = functional.gelu if uses_gelu else functional.relu
        return functional.linear(activation(functional.linear(x, *widen)), *narrow)

    for block, norm in (attend, first_norm), (feed_forward, second_norm):
        if norm_first:
            x = x + block(functional.layer_norm(x, [width], *norm, epsilon))
        else:
            x = functional.layer_norm(x + block(x), [width], *norm, epsilon)
    return x


@functools.cache
def decompositions() -> dict[Any, Any]:
    found = dict(core_aten_decompositions().items())
    found |= get_decompositions([getattr(aten, name) for name in _FURTHER.split()])
    found[aten.split_with_sizes.default] = _split
    found[aten.var_mean.correction] = _variance_and_mean
    found[aten._native_multi_head_attention.default] = _multi_head_attention
    found[aten._transformer_encoder_layer_fwd.default] = _encoder_layer
    found[aten._assert_tensor_metadata.default] = lambda *_, **__: None
    return {operator: rule for operator, rule in found.items() if operator not in TABLE}
