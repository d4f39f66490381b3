"""Reading and writing at places that tensors give."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from ..errors import Unsupported
from ..sizes import surely_equal
from ..writer import Value, Writer, working_type
from .rows import row

_REDUCTIONS = {"sum": "add", "prod": "mul", "amax": "max", "amin": "min"}
_MEAN_OF_BAG, _MAX_OF_BAG = 1, 2


def _from_start(w: Writer, index: Value) -> str:
    """Where PyTorch refuses a negative index, the job must fail too, and not count from the end."""
    wide = w.cast(index, torch.int64)
    return w.Where(w.Less(wide, 0), w.cast(2**62, torch.int64), wide)


@row("embedding")
def _embedding(w: Writer, table: Value, index: Value, *_: Any) -> str:
    return w.Gather(table, _from_start(w, index), axis=0)


@row("index_select")
def _index_select(w: Writer, x: Value, dim: int, index: Value) -> str:
    return w.reshape(w.Gather(x, _from_start(w, index), axis=x.axis(dim)))


def _element_axis(x: Value, dim: int, index: Value) -> int:
    if index.ndim != x.ndim:
        raise Unsupported("its index is of another rank than its operand")
    return x.axis(dim)


@row("gather")
def _gather(w: Writer, x: Value, dim: int, index: Value, sparse_grad: bool = False) -> str:
    return w.GatherElements(x, _from_start(w, index), axis=_element_axis(x, dim, index))


@row("scatter.src scatter.value")
def _scatter(w: Writer, x: Value, dim: int, index: Value, source: Any, how: str = "none") -> str:
    axis = _element_axis(x, dim, index)
    if isinstance(source, Value) and source.ndim:
        updates = w.Slice(source, [0] * x.ndim, w.vector(index.shape))
    else:
        updates = w.expand(w.cast(source), index.shape)
    return w.ScatterElements(x, _from_start(w, index), updates, axis=axis, reduction=how)


row("scatter_add")(lambda w, *operands: _scatter(w, *operands, "add"))


def _tally(w: Writer, shape: Sequence[Any], index: Value, axis: int) -> Value:
    """How often a scatter would reach each element."""
    zeros, ones = (w.expand(w.cast(n, torch.int64), s) for n, s in ((0, shape), (1, index.shape)))
    counts = w.ScatterElements(zeros, _from_start(w, index), ones, axis=axis, reduction="add")
    return Value(counts, torch.int64)


@row("scatter_reduce.two")
def _scatter_reduce(
    w: Writer, x: Value, dim: int, index: Value, source: Value, how: str, include_self: bool = True
) -> Any:
    if include_self:
        return _scatter(w, x, dim, index, source, _REDUCTIONS.get(how, how))

    def scatter(base: Any, updates: Any, how: str) -> Any:
        return _scatter(w, Value(base, x.dtype, x.shape), dim, index, updates, how)

    cleared = scatter(x.name, _neutral(how, x.dtype), "none")
    if how != "mean":
        return scatter(cleared, source, _REDUCTIONS[how])
    if not x.dtype.is_floating_point:
        raise Unsupported("it is a mean of integers")
    counts, dtype = _tally(w, x.shape, index, x.axis(dim)), working_type(x.dtype)
    sums = w.cast(Value(scatter(cleared, source, "add"), x.dtype), dtype)
    return w.finish(w.Div(sums, w.Max(w.cast(counts, dtype), 1)), dtype)


def _neutral(how: str, dtype: Any) -> Any:
    """The element that a reduction leaves unchanged."""
    lowest, highest = -math.inf, math.inf
    if dtype == torch.bool:
        lowest, highest = False, True
    elif not dtype.is_floating_point:
        lowest, highest = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    return {"prod": 1, "amax": lowest, "amin": highest}.get(how, 0)


@row("_embedding_bag _embedding_bag_forward_only")
def _embedding_bag(
    w: Writer,
    table: Value,
    index: Value,
    offsets: Value,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    shares: Value | None = None,
    include_last_offset: bool = False,
    padding: int = -1,
) -> list[Any]:
    """Rows that belong to no bag go to one more, which is cut off."""
    if index.ndim != 1:
        raise Unsupported("its index is not a vector")
    [count], (bags, width), dtype = index.shape, w.result.shape, working_type(table.dtype)
    begun = w.CumSum(_tally(w, [count + 1], offsets, 0), 0)
    bag = Value(w.Sub(w.slice(begun, 0, 0, count), 1), torch.int64)
    if padding >= 0:
        bag = Value(w.Where(w.Equal(index, padding), w.cast(bags, torch.int64), bag), torch.int64)
    bag = Value(w.Unsqueeze(bag, [1]), torch.int64, (count, 1))
    rows = w.cast(Value(_embedding(w, table, index), table.dtype), dtype)
    if shares:
        rows = w.Mul(rows, w.Unsqueeze(w.cast(shares, dtype), [1]))
    how = "amax" if mode == _MAX_OF_BAG else "sum"
    empty = w.expand(w.cast(_neutral(how, dtype), dtype), [bags + 1, width])
    result = w.ScatterND(empty, _from_start(w, bag), rows, reduction=_REDUCTIONS[how])
    sizes = w.cast(_tally(w, [bags + 1, 1], bag, 0), dtype)
    if mode == _MEAN_OF_BAG:
        result = w.Div(result, w.Max(sizes, 1))
    elif mode == _MAX_OF_BAG:
        result = w.Where(w.Equal(sizes, 0), w.cast(0, dtype), result)
    return [w.finish(w.slice(result, 0, 0, bags), dtype)]


class _Places:
    """NumPy's advanced indexing, as tuples that index the leading axes of a transposed tensor."""

    def __init__(self, w: Writer, x: Value, indices: Sequence[Value | None]) -> None:
        given = {axis: index for axis, index in enumerate(indices) if index is not None}
        if any(index.dtype in (torch.bool, torch.uint8) for index in given.values()):
            raise Unsupported("it indexes with a mask")
        axes = list(given)
        others = [axis for axis in range(x.ndim) if axis not in given]
        shape = torch.broadcast_shapes(*(index.shape for index in given.values()))
        columns = [w.expand(w.cast(index, torch.int64), shape) for index in given.values()]
        self.tuples = w.Concat(*(w.Unsqueeze(column, [-1]) for column in columns), axis=-1)
        self.order = axes + others

        # Neighbouring indices leave their axes where they stood; others put them first.
        before = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
        sizes = [*shape, *(x.shape[axis] for axis in others)]
        rank, count = len(sizes), len(shape)
        self.shown = [*range(count, count + before), *range(count), *range(count + before, rank)]
        self.shown_shape = [sizes[axis] for axis in self.shown]


def _transposed(w: Writer, x: Any, order: list[int], back: bool = False) -> Any:
    if order == sorted(order):
        return x
    return w.Transpose(x, perm=[order.index(axis) for axis in sorted(order)] if back else order)


@row("index.Tensor")
def _index(w: Writer, x: Value, indices: list[Value | None]) -> Any:
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(given) == 1 and given[0][1].dtype in (torch.int32, torch.int64):
        return w.Gather(x, given[0][1], axis=given[0][0])
    places = _Places(w, x, indices)
    return _transposed(w, w.GatherND(_transposed(w, x, places.order), places.tuples), places.shown)


@row("index_put")
def _index_put(
    w: Writer, x: Value, indices: list[Value | None], values: Value, accumulate: bool = False
) -> Any:
    (axis, mask), *others = [(axis, index) for axis, index in enumerate(indices) if index]
    if mask.dtype == torch.bool and not others and not accumulate:
        after = x.ndim - axis - mask.ndim
        split = max(values.ndim - after, 0)
        if all(surely_equal(size, 1) for size in values.shape[:split]):  # the same for each place
            spread = w.reshape(mask, [*mask.shape, *[1] * after])
            return w.Where(spread, w.reshape(w.cast(values), values.shape[split:]), x)
    places = _Places(w, x, indices)
    shape = places.shown_shape
    fitted = w.reshape(w.cast(values), values.shape[max(values.ndim - len(shape), 0) :])
    updates = _transposed(w, w.expand(fitted, shape), places.shown, back=True)
    how = "add" if accumulate else "none"
    result = w.ScatterND(_transposed(w, x, places.order), places.tuples, updates, reduction=how)
    return _transposed(w, result, places.order, back=True)


@row("slice_scatter")
def _slice_scatter(
    w: Writer,
    x: Value,
    source: Value,
    dim: int = 0,
    start: Any = None,
    end: Any = None,
    step: Any = 1,
) -> Any:
    axis = x.axis(dim)
    if surely_equal(source.shape[axis], 0):
        return x.name
    if surely_equal(step, 1):
        before = [] if start is None else [w.slice(x, axis, 0, start)]
        after = [] if end is None else [w.slice(x, axis, end, None)]
        return w.Concat(*before, w.cast(source), *after, axis=axis)
    every = w.count_to(x.shape[axis])
    index = Value(w.slice(every, 0, start, end, step), torch.int64, (source.shape[axis],))
    return _index_put(w, x, [*[None] * axis, index], source)
