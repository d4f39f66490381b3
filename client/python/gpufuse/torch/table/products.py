"""Matrix products, attention, convolutions and pools."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from ..errors import Unsupported
from ..sizes import surely_equal
from ..writer import Value, Writer
from .rows import row

row("mm bmm")(lambda w, a, b: w.MatMul(a, b))


@row("addmm baddbmm")
def _add_product(w: Writer, c: Value, a: Value, b: Value, beta: Any = 1, alpha: Any = 1) -> str:
    number = float if a.dtype.is_floating_point else int
    return w.Gemm(a, b, c, alpha=float(number(alpha)), beta=float(number(beta)))


@row("gpufuse::attention")
def _attention(w: Writer, queries: Value, keys: Value, values: Value, *rest: Any) -> str:
    """The operands' leading axes broadcast, and become a batch and heads."""
    mask, is_causal, scale, shares_heads = rest
    if shares_heads and not surely_equal(keys.shape[-3], values.shape[-3]):
        raise Unsupported("its keys and values have different numbers of heads")
    has_heads = w.result.ndim > 3 or shares_heads
    *batch, heads = w.result.shape[:-2] if has_heads else (*w.result.shape[:-2], 1)

    def spread(x: Value, its_heads: Any) -> str:
        inner = its_heads, *x.shape[-2:]
        whole = w.expand(x, [*batch, *(inner if has_heads else inner[1:])])
        return w.reshape(whole, [math.prod(batch), *inner])

    operands: list[Any] = [spread(queries, heads)]
    operands += [spread(x, x.shape[-3] if shares_heads else heads) for x in (keys, values)]
    if mask and mask.dtype == torch.bool:
        mask = Value(w.Where(mask, w.cast(0), w.cast(-math.inf)), queries.dtype, mask.shape)
    if mask and mask.ndim > 2 and w.result.ndim != 4:
        operands.append(spread(mask, mask.shape[-3] if has_heads else 1))
    elif mask:
        operands.append(w.expand(mask, [1]))
    attributes = {} if scale is None else {"scale": float(scale)}
    return w.reshape(w.Attention(*operands, is_causal=int(is_causal), **attributes))


@row("_scaled_dot_product_flash_attention_for_cpu")
def _flash_attention(
    w: Writer,
    queries: Value,
    keys: Value,
    values: Value,
    dropout_p: float = 0,
    is_causal: bool = False,
    attn_mask: Value | None = None,
    scale: float | None = None,
) -> list[str]:
    if dropout_p:
        raise Unsupported("it has dropout")
    return [_attention(w, queries, keys, values, attn_mask, is_causal, scale, True)]


@row("mkldnn_rnn_layer")
def _lstm(w: Writer, x: Value, *operands: Any) -> list[str]:
    """One direction of one layer, with time as the first axis."""
    weights, recurrent, bias, other_bias, first, cell, is_reverse, lengths = operands[:8]
    _, width, _, has_biases, _, batch_first, _ = operands[8:]
    if lengths or batch_first or any(each.dtype != x.dtype for each in operands[:6]):
        raise Unsupported("it is packed, has the batch first, or is of mixed types")

    def gates(*parts: Value) -> str:
        """From PyTorch's order to ours."""
        runs = [w.slice(p, 0, at * width, (at + 1) * width) for p in parts for at in (0, 3, 1, 2)]
        return w.Unsqueeze(w.Concat(*runs, axis=0), [0])

    given = gates(weights), gates(recurrent), gates(bias, other_bias) if has_biases else None
    states = (w.reshape(state, [1, x.shape[1], width]) for state in (first, cell))
    settings = {"hidden_size": int(width), "direction": "reverse" if is_reverse else "forward"}
    every, *last = w.several(3, "LSTM", x, *given, None, *states, **settings)
    return [w.reshape(every), *(w.reshape(state, first.shape) for state in last)]


def _each_axis(numbers: Sequence[Any] | int, rank: int) -> list[int]:
    """One number may stand for all."""
    given = [numbers] if isinstance(numbers, int) else [int(number) for number in numbers]
    return given * (rank // len(given))


def _window(rank: int, strides: Any, pads: Any, dilations: Any) -> dict[str, Any]:
    return {
        "strides": _each_axis(strides, rank),
        "pads": _each_axis(pads, rank) * 2,
        "dilations": _each_axis(dilations, rank),
    }


@row("convolution")
def _convolution(w: Writer, x: Value, weights: Value, bias: Value | None, *numbers: Any) -> str:
    strides, pads, dilations, is_transposed, extra, groups = numbers
    if not x.dtype.is_floating_point:
        raise Unsupported("it is of integers")
    attributes = _window(x.ndim - 2, strides, pads, dilations) | {"group": int(groups)}
    if is_transposed:
        attributes["output_padding"] = _each_axis(extra, x.ndim - 2)
    return w.one("ConvTranspose" if is_transposed else "Conv", x, weights, bias, **attributes)


@row("torchvision::deform_conv2d")
def _deformed(w: Writer, x: Value, weights: Value, offsets: Value, mask: Value, *rest: Any) -> str:
    bias, *numbers, groups, offset_groups, has_mask = rest
    window = _window(2, numbers[:2], numbers[2:4], numbers[4:])
    operands = x, weights, offsets, bias, mask if has_mask else None
    return w.DeformConv(*operands, group=int(groups), offset_group=int(offset_groups), **window)


def _pool(operator: str, rank: int, w: Writer, x: Value, size: Any, **attributes: Any) -> list[str]:
    """The batch axis may be missing."""
    count = 2 if operator == "MaxPool" else 1
    attributes["kernel_shape"] = _each_axis(size, rank)
    if x.ndim == rank + 2:
        return w.several(count, operator, x, **attributes)
    return list(map(w.reshape, w.several(count, operator, w.Unsqueeze(x, [0]), **attributes)))


def _max_pool(
    rank: int,
    w: Writer,
    x: Value,
    size: Any,
    strides: Any = (),
    pads: Any = 0,
    dilations: Any = 1,
    ceil_mode: bool = False,
) -> list[str]:
    window = _window(rank, strides or size, pads, dilations)
    maxima, places = _pool("MaxPool", rank, w, x, size, ceil_mode=int(ceil_mode), **window)
    return [maxima, w.Mod(places, w.cast(math.prod(x.shape[-rank:]), torch.int64))]


def _average_pool(
    rank: int,
    w: Writer,
    x: Value,
    size: Any,
    strides: Any = (),
    pads: Any = 0,
    ceil_mode: bool = False,
    counts_pads: bool = True,
    divisor: int | None = None,
) -> str:
    if divisor or not x.dtype.is_floating_point:
        raise Unsupported("it is of integers, or has a divisor of its own")
    window = _window(rank, strides or size, pads, 1) | {"count_include_pad": int(counts_pads)}
    return _pool("AveragePool", rank, w, x, size, ceil_mode=int(ceil_mode), **window)[0]


for _rank in (2, 3):
    row(f"max_pool{_rank}d_with_indices")(partial(_max_pool, _rank))
    row(f"avg_pool{_rank}d")(partial(_average_pool, _rank))
