"""Our own decompositions, in PyTorch's terms. With NotImplemented, the operator stays."""

import functools
import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch.nn import functional

aten = torch.ops.aten

_PADDING_MASK = 1  # a mask_type: a row for each sample

REWRITES: dict[Any, Callable[..., Any]] = {
    aten._assert_tensor_metadata.default: lambda *_, **__: None
}


def _rewrites(operator: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    return lambda function: REWRITES.setdefault(operator, function)


@_rewrites(aten.split_with_sizes.default)
def _split(x: Any, sizes: Sequence[int], dim: int = 0) -> list[Any]:
    """So that every view has one result."""
    starts = accumulate(sizes, initial=0)
    return [aten.slice(x, dim, start, start + size) for start, size in zip(starts, sizes)]


@_rewrites(aten.var_mean.correction)
def _variance_and_mean(
    x: Any, dim: Any = None, *, correction: Any = None, keepdim: bool = False
) -> tuple[Any, Any]:
    return torch.var(x, dim, correction=correction, keepdim=keepdim), x.mean(dim, keepdim)


@_rewrites(aten._native_multi_head_attention.default)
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


@_rewrites(aten._transformer_encoder_layer_fwd.default)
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


@_rewrites(aten.masked_scatter.default)
def _masked_scatter(x: Any, mask: Any, source: Any) -> Any:
    x, mask = torch.broadcast_tensors(x, mask)
    taken = functional.pad(source.flatten(), (1, 0)).index_select(0, mask.flatten().cumsum(0))
    return torch.where(mask, taken.view(x.shape), x).contiguous()


@_rewrites(aten.index_reduce.default)
def _index_reduce(x: Any, dim: int, index: Any, source: Any, how: str, **options: Any) -> Any:
    if not x.ndim:
        return NotImplemented
    shape = [1] * x.ndim
    shape[dim] = index.numel()
    return x.scatter_reduce(dim, index.long().view(shape).expand_as(source), source, how, **options)


@_rewrites(aten.searchsorted.Tensor)
def _search(
    edges: Any,
    x: Any,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Any = None,
) -> Any:
    """By halving, so that there is a graph for each power of two of the edges' count."""
    edges = edges if sorter is None else edges.gather(-1, sorter)
    wanted, count = x.flatten() if edges.ndim == 1 else x, edges.shape[-1]
    is_beyond = torch.gt if right or side == "right" else torch.ge
    low = torch.zeros_like(wanted, dtype=torch.int64)
    high, reach = low + count, 1
    while reach <= count:
        middle = (low + high) >> 1
        goes_down = is_beyond(edges.gather(-1, middle.clamp(max=count - 1)), wanted) | (low == high)
        low, high = low.where(goes_down, middle + 1), middle.where(goes_down, high)
        reach *= 2
    return low.view(x.shape).to(torch.int32 if out_int32 else torch.int64).contiguous()


@_rewrites(aten.bucketize.Tensor)
def _bucketize(x: Any, edges: Any, **options: Any) -> Any:
    return _search(edges, x, **options)


@_rewrites(aten.histc.default)
def _histogram(x: Any, bins: int = 100, low: Any = 0, high: Any = 0) -> Any:
    if low >= high or x.dtype not in (torch.float32, torch.float64):
        return NotImplemented
    x = x.flatten()
    start, end = x.new_full([], low), x.new_full([], high)
    places = ((x - start) * bins / (end - start)).long().clamp(0, bins - 1)
    return x.new_zeros(bins).scatter_add(0, places, ((x >= start) & (x <= end)).to(x.dtype))


@_rewrites(aten._cdist_forward.default)
def _distances(a: Any, b: Any, p: float, _: Any) -> Any:
    if not a.shape[-1]:
        return NotImplemented
    return torch.linalg.vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), p, -1).contiguous()


@_rewrites(aten._trilinear.default)
def _bilinear(a: Any, weights: Any, b: Any, *axes: Any) -> Any:
    if list(axes[:4]) != [[1, 3], [0], [1, 2], [2, 3]]:  # as nn.Bilinear calls it
        return NotImplemented
    halfway = (b @ weights.flatten(0, 1).T).unflatten(1, weights.shape[:2])
    return (halfway * a[:, None]).sum(2, dtype=a.dtype)


def _window(weights: Sequence[float], length: int, periodic: bool = True, **options: Any) -> Any:
    """A sum of cosines."""
    options["dtype"] = options.get("dtype") or torch.get_default_dtype()
    if length < 2:
        return torch.ones(length, **options)
    angles = torch.arange(length, **options | {"dtype": torch.float64})
    angles = angles * (2 * math.pi) / (length if periodic else length - 1)
    terms = (weight * torch.cos(turns * angles) for turns, weight in enumerate(weights))
    return functools.reduce(torch.add, terms).to(options["dtype"])


_COSINES = {"hann": (0.5, -0.5), "hamming": (0.54, -0.46), "blackman": (0.42, -0.5, 0.08)}
REWRITES |= {
    getattr(getattr(aten, f"{name}_window"), overload): functools.partial(_window, weights)
    for name, weights in _COSINES.items()
    for overload in ("default", "periodic")
}
