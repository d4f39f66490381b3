"""Reductions, sorting and normalisations."""

import math
from functools import partial
from typing import Any

import torch

from ..errors import Unsupported
from ..writer import Value, Writer, working_type
from .rows import row


def _axes(x: Value, dims: Any) -> list[int]:
    """No dimensions are all of them."""
    dims = [dims] if isinstance(dims, int) else dims
    return sorted(x.axis(dim) for dim in dims) if dims and x.ndim else list(range(x.ndim))


def _reduce(
    operator: str, w: Writer, x: Value, dims: Any = None, keepdim: bool = False, dtype: Any = None
) -> Any:
    if w.result.dtype == torch.bool:
        operator = {"ReduceSum": "ReduceMax", "ReduceProd": "ReduceMin"}.get(operator, operator)
    if not x.ndim:
        return w.cast(x)
    return w.one(operator, w.cast(x), _axes(x, dims), keepdims=int(keepdim))


row("sum.dim_IntList")(partial(_reduce, "ReduceSum"))
row("mean mean.dim")(partial(_reduce, "ReduceMean"))
row("prod prod.dim_int")(partial(_reduce, "ReduceProd"))
row("amax max")(partial(_reduce, "ReduceMax"))
row("amin min")(partial(_reduce, "ReduceMin"))


@row("any any.dim any.dims")
def _any(w: Writer, x: Value, dims: Any = None, keepdim: bool = False) -> Any:
    truth = w.cast(x, torch.bool)
    if x.ndim and dims != []:
        truth = w.ReduceMax(truth, _axes(x, dims), keepdims=int(keepdim))
    return w.finish(truth, torch.bool)


@row("var.correction")
def _variance(
    w: Writer, x: Value, dims: Any = None, correction: Any = None, keepdim: bool = False
) -> Any:
    axes, dtype = _axes(x, dims) or [x.axis(0)], working_type(x.dtype)
    wide, count = w.cast(x, dtype), math.prod(x.shape[axis] for axis in axes)
    centred = w.Sub(wide, w.ReduceMean(wide, axes))
    squares = w.ReduceSumSquare(centred, axes, keepdims=int(keepdim))
    freedom = w.Sub(w.cast(count, dtype), w.cast(1 if correction is None else correction, dtype))
    return w.finish(w.Div(squares, w.Relu(freedom)), dtype)


def _place(operator: str, w: Writer, x: Value, dim: Any = None, keepdim: bool = False) -> str:
    numbers = w.cast(x, torch.uint8 if x.dtype == torch.bool else x.dtype)
    if dim is None or not x.ndim:
        return w.reshape(w.one(operator, w.Reshape(numbers, [-1]), axis=0))
    return w.one(operator, numbers, axis=x.axis(dim), keepdims=int(keepdim))


def _extreme(which: str, w: Writer, *operands: Any) -> tuple[str, str]:
    return _reduce(f"Reduce{which}", w, *operands), _place(f"Arg{which}", w, *operands)


row("argmax")(partial(_place, "ArgMax"))
row("argmin")(partial(_place, "ArgMin"))
row("max.dim")(partial(_extreme, "Max"))
row("min.dim")(partial(_extreme, "Min"))


@row("topk")
def _top(w: Writer, x: Value, k: Any, dim: int = -1, largest: bool = True, _: bool = True) -> Any:
    return w.several(2, "TopK", x, w.vector([k]), axis=x.axis(dim), largest=int(largest))


@row("sort sort.stable")
def _sort(w: Writer, x: Value, dim: int = -1, descending: bool = False, stable: Any = None) -> Any:
    return _top(w, x, x.shape[x.axis(dim)], dim, descending)


row("cumsum")(lambda w, x, dim, **_: w.CumSum(w.cast(x), x.axis(dim)))
row("cumprod")(lambda w, x, dim, **_: w.CumProd(w.cast(x), x.axis(dim)))
row("logcumsumexp")(lambda w, x, dim: w.LogCumSumExp(x, axis=x.axis(dim)))
row("_softmax")(lambda w, x, dim, _: w.Softmax(w.cast(x), axis=x.axis(dim)))
row("_log_softmax")(lambda w, x, dim, _: w.LogSoftmax(w.cast(x), axis=x.axis(dim)))


def _normalise(
    operator: str, w: Writer, x: Value, shape: Any, *parameters: Value | None, **attributes: Any
) -> list[Any]:
    """The first two parameters are scale and bias. They may be of a wider type than `x`."""
    is_mixed = any(each and each.dtype != x.dtype for each in parameters)
    dtype = working_type(x.dtype) if is_mixed else x.dtype
    given = [
        w.cast(each, dtype) if each else w.expand(w.cast(int(at == 0), dtype), shape)
        for at, each in enumerate(parameters)
    ]
    return [w.finish(w.one(operator, w.cast(x, dtype), *given, **attributes), dtype)]


def _epsilon(number: Any) -> float:
    if not isinstance(number, int | float):
        raise Unsupported("its epsilon varies")
    return float(number)


@row("native_layer_norm")
def _layer_norm(w: Writer, x: Value, shape: Any, scale: Any, bias: Any, epsilon: Any) -> Any:
    attributes = {"axis": -len(shape), "epsilon": _epsilon(epsilon)}
    return _normalise("LayerNormalization", w, x, shape, scale, bias, **attributes)


@row("native_group_norm")
def _group_norm(w: Writer, x: Value, scale: Any, bias: Any, *numbers: Any) -> Any:
    _, channels, _, groups, epsilon = numbers
    attributes = {"num_groups": int(groups), "epsilon": _epsilon(epsilon)}
    return _normalise("GroupNormalization", w, x, [channels], scale, bias, **attributes)


@row("_native_batch_norm_legit_no_training")
def _batch_norm(w: Writer, x: Value, *operands: Any) -> Any:
    *parameters, _, epsilon = operands
    return _normalise(
        "BatchNormalization", w, x, x.shape[1:2], *parameters, epsilon=_epsilon(epsilon)
    )
