"""The products of a mixture of experts, in which each matrix has a run of the rows."""

from typing import Any

import torch

from ..errors import Unsupported
from ..sizes import surely_equal
from ..writer import Value, Writer
from .rows import row

_MANY_ROWS = 8  # for each matrix: with fewer, a copy of it costs more than reading it for each


def _whole(w: Writer, number: Any) -> Any:
    return w.cast(number, torch.int64)


def _runs(w: Writer, count: Any, ends: Any) -> str:
    """For each number below `count`, how many runs have ended before it."""
    is_past = w.GreaterOrEqual(w.Unsqueeze(w.count_to(count), [1]), ends)
    return w.ReduceSum(w.Cast(is_past, to="i64"), [1], keepdims=0)


def _in_blocks(w: Writer, x: Value, matrices: Value, ends: Any, choices: str) -> str:
    """Each run is filled up to whole blocks, and each block gets a copy of its matrix, so that all
    is one batch of products. A block holds the mean run, so two for each matrix are enough."""
    rows, groups = x.shape[0], int(matrices.shape[0])
    blocks, size = 2 * groups, (rows + 8 * groups - 1) // (8 * groups) * 8
    starts = w.Concat(w.vector([0]), w.slice(ends, 0, 0, -1), axis=0)
    taken = w.Div(w.Add(w.Sub(ends, starts), _whole(w, size - 1)), _whole(w, size))
    owners = w.Min(_runs(w, blocks, w.CumSum(taken, 0)), groups - 1)
    shifts = w.Sub(w.Mul(w.CumSum(taken, 0, exclusive=1), _whole(w, size)), starts)

    def rows_of(source: Any, count: Any, indices: str) -> str:
        return w.Gather(source, w.Clip(indices, 0, _whole(w, count - 1)))

    places = w.reshape(w.count_to(blocks * size), [blocks, size])
    spread = rows_of(x, rows, w.Sub(places, w.Unsqueeze(w.Gather(shifts, owners), [1])))
    order = [0, 2, 1] if surely_equal(matrices.example.stride(1), 1) else [0, 1, 2]  # in memory
    copies = w.Transpose(w.Gather(w.Transpose(matrices, perm=order), owners), perm=order)
    products = w.Flatten(w.MatMul(spread, copies), axis=2)
    return rows_of(products, blocks * size, w.Add(w.count_to(rows), w.Gather(shifts, choices)))


@row("_grouped_mm transformers::grouped_mm_fallback")
def _grouped_product(w: Writer, x: Value, matrices: Value, ends: Any = None, *more: Any) -> str:
    """Rows beyond the last run give zeros."""
    if (x.ndim, matrices.ndim) != (2, 3) or any(more):
        raise Unsupported("it is not a plain product of rows with their groups' matrices")
    ends, last = _whole(w, ends), _whole(w, matrices.shape[0] - 1)
    runs = _runs(w, x.shape[0], ends)
    choices = w.Min(runs, last)
    if x.shape[0] >= _MANY_ROWS * matrices.shape[0]:
        products = _in_blocks(w, x, matrices, ends, choices)
    else:
        products = w.reshape(w.GroupedMatMul(x, matrices, w.Unsqueeze(choices, [1])))
    return w.Where(w.Unsqueeze(w.Greater(runs, last), [1]), w.cast(0), products)
