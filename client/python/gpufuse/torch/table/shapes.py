"""Operators that make, convert or rearrange tensors. In a workload, none of them has strides."""

from typing import Any

import torch

from ..errors import Unsupported
from ..sizes import formula_of, memory_order, surely_equal
from ..writer import Value, Writer
from .rows import row


@row("alias clone lift_fresh_copy _to_copy prims::convert_element_type")
def _convert(w: Writer, x: Value, *_: Any, **__: Any) -> Any:
    return w.cast(x)


@row("view _unsafe_view squeeze.dim squeeze.dims unsqueeze")
def _reshape(w: Writer, x: Value, _: Any) -> str:
    return w.reshape(x)


@row("expand")
def _expand(w: Writer, x: Value, *_: Any, **__: Any) -> str:
    is_same = x.ndim == w.result.ndim and all(map(surely_equal, x.shape, w.result.shape))
    return x.name if is_same else w.expand(x)


@row("copy full full_like fill.Scalar")
def _fill(w: Writer, _: Any, value: Any, *__: Any, **___: Any) -> str:
    return w.expand(w.cast(value))


row("scalar_tensor")(lambda w, value, **_: w.Identity(w.cast(value)))
row("empty.memory_format empty_permuted")(lambda w, *_, **__: w.expand(w.cast(0)))


@row("arange.start_step")
def _range(w: Writer, start: Any, _: Any, step: Any = 1, **__: Any) -> Any:
    is_whole = all(isinstance(number, int | torch.SymInt) for number in (start, step))
    dtype = torch.int64 if is_whole or not w.result.is_floating_point() else torch.float64
    values = w.cast(Value(w.count_to(w.result.shape[0]), torch.int64), dtype)
    if not surely_equal(step, 1):
        values = w.Mul(values, w.cast(step, dtype))
    if not surely_equal(start, 0):
        values = w.Add(values, w.cast(start, dtype))
    return w.finish(values, dtype)


row("prims::iota")(lambda w, length, start, step, **_: _range(w, start, length, step))


@row("permute")
def _permute(w: Writer, x: Value, dims: list[int]) -> str:
    return w.Transpose(x, perm=[x.axis(dim) for dim in dims]) if dims else x.name


@row("slice.Tensor")
def _slice(
    w: Writer, x: Value, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1
) -> str:
    if surely_equal(x.shape[dim], w.result.shape[dim]):
        return x.name
    return w.slice(x, x.axis(dim), start, end, step)


@row("select.int")
def _select(w: Writer, x: Value, dim: int, index: Any) -> str:
    return w.Gather(x, w.cast(index, torch.int64), axis=x.axis(dim))


@row("as_strided")
def _restride(w: Writer, x: Value, *_: Any) -> Any:
    """Only within a dense tensor, since the rest of a storage is not here."""
    old, new = x.example, w.result
    start = new.storage_offset() - old.storage_offset()
    if surely_equal(start, 0) and _long_axes(old) == _long_axes(new):
        return w.reshape(x)
    order = memory_order(old) or list(range(x.ndim))
    last = start + sum((size - 1) * stride for size, stride in zip(new.shape, new.stride()))
    if not (old.permute(order).is_contiguous() and start >= 0 and last < old.numel()):
        raise Unsupported("it reaches beyond a dense tensor")
    places = w.cast(start, torch.int64)
    for size, stride in zip(new.shape, new.stride()):
        steps = w.Mul(w.count_to(size), w.cast(stride, torch.int64))
        places = w.Add(w.Unsqueeze(places, [-1]), steps)
    return w.Gather(w.Reshape(w.Transpose(x, perm=order) if order else x, [-1]), places)


def _long_axes(tensor: Any) -> list[tuple[Any, Any]]:
    axes = zip(map(formula_of, tensor.shape), map(formula_of, tensor.stride()))
    return [(size, stride) for size, stride in axes if size != 1]


@row("flip")
def _flip(w: Writer, x: Value, dims: list[int]) -> str:
    name = x.name
    for dim in dims if x.ndim else []:
        name = w.slice(name, x.axis(dim), -1, -(2**63), -1)
    return name


@row("cat")
def _concatenate(w: Writer, parts: list[Value], dim: int = 0) -> str:
    """An empty vector may stand among tensors of any rank."""
    kept = [w.cast(part) for part in parts if part.ndim == w.result.ndim]
    return w.Concat(*kept, axis=dim % w.result.ndim)


@row("repeat")
def _repeat(w: Writer, x: Value, repeats: list[Any]) -> str:
    return w.Tile(w.reshape(x, [1] * (len(repeats) - x.ndim) + list(x.shape)), w.vector(repeats))


@row("constant_pad_nd")
def _pad(w: Writer, x: Value, pads: list[Any], value: Any = 0) -> str:
    """PyTorch's pads are in pairs, from the last axis backwards."""
    pads = [*pads, *[0] * (2 * x.ndim - len(pads))]
    return w.Pad(x, w.vector(pads[-2::-2] + pads[::-2]), w.cast(value)) if pads else x.name


row("tril")(lambda w, x, diagonal=0: w.Trilu(x, w.cast(diagonal, torch.int64), upper=0))
row("triu")(lambda w, x, diagonal=0: w.Trilu(x, w.cast(diagonal, torch.int64), upper=1))
