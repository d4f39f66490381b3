"""Matrix products, attention, convolutions and pools."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from ..errors import Unsupported
from ..sizes import surely_equal
from ..writer import Value, Writer
from .rows import row

row("mm bmm")(lambda w, a, b: w.MatMul(a, b))


@row("addmm")
def _add_product(w: Writer, c: Value, a: Value, b: Value, beta: Any = 1, alpha: Any = 1) -> str:
    number = float if a.dtype.is_floating_point else int
    return w.Gemm(a, b, c, alpha=float(number(alpha)), beta=float(number(beta)))


@row("_scaled_dot_product_flash_attention_for_cpu")
def _attention(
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
    if attn_mask and attn_mask.dtype != queries.dtype:
        raise Unsupported("its mask is of another type than its queries")
    operands: list[Any] = [queries, keys, values]
    if attn_mask:
        is_whole = surely_equal(attn_mask.shape[-1], keys.shape[-2])
        operands.append(attn_mask if is_whole else w.expand(attn_mask, [keys.shape[-2]]))
    attributes = {} if scale is None else {"scale": float(scale)}
    return [w.Attention(*operands, is_causal=int(is_causal), **attributes)]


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


def _pool(operator: str, rank: int, w: Writer, x: Value, size: Any, **attributes: Any) -> str:
    """The batch axis may be missing."""
    attributes["kernel_shape"] = _each_axis(size, rank)
    if x.ndim == rank + 2:
        return w.one(operator, x, **attributes)
    return w.reshape(w.one(operator, w.Unsqueeze(x, [0]), **attributes))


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
    return [_pool("MaxPool", rank, w, x, size, ceil_mode=int(ceil_mode), **window)]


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
    return _pool("AveragePool", rank, w, x, size, ceil_mode=int(ceil_mode), **window)


for _rank in (2, 3):
    row(f"max_pool{_rank}d_with_indices")(partial(_max_pool, _rank))
    row(f"avg_pool{_rank}d")(partial(_average_pool, _rank))
