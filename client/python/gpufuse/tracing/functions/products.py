"""Matrix products, contractions and convolutions."""

from __future__ import annotations

import string
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from .. import values
from ..array import Traced, array_of, result, value_of
from ..dispatch import implements
from ..recording import refusal
from ..symbols import at_hand
from ..values import BOOL, F32, Pair, cast


def _product(a: Any, b: Any) -> Any:
    """Of matrices, or stacks of them."""
    if type(a) is Pair:
        real = _product(a.real, b.real) - _product(a.imag, b.imag)
        return Pair(real, _product(a.real, b.imag) + _product(a.imag, b.real))
    if a.dtype == BOOL:
        return _product(cast(a, F32), cast(b, F32)) > 0
    shape = (*values.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    product = values.emit("MatMul", a.dtype, shape, a, b)
    return cast(cast(product, values.working(a.dtype)), a.dtype)


@implements(np.matmul)
def matmul(a: Any, b: Any) -> Any:
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        raise ValueError(f"matmul: the shapes {at_hand(a.shape)} and {at_hand(b.shape)} do not fit")
    x = _product((a[None] if a.ndim == 1 else a).value, (b[:, None] if b.ndim == 1 else b).value)
    rows, columns = x.shape[-2:-1] * (a.ndim > 1), x.shape[-1:] * (b.ndim > 1)
    return values.reshape(x, x.shape[:-2] + rows + columns)


@implements(np.vecdot)
def vector_dot(a: Any, b: Any, axis: int = -1) -> Any:
    a, b = np.moveaxis(a, axis, -1), np.moveaxis(b, axis, -1)
    x = matmul(a.conj()[..., None, :], b[..., None])
    return values.reshape(x, x.shape[:-2])


if hasattr(np, "matvec"):
    implements(np.matvec)(lambda a, b: Traced(matmul(a, b[..., None]))[..., 0].value)
    implements(np.vecmat)(lambda a, b: Traced(matmul(a.conj()[..., None, :], b))[..., 0, :].value)


def _common(*items: Any) -> list[Any]:
    arrays = [array_of(item) for item in items]
    dtype = np.result_type(*(array.dtype for array in arrays))
    return [array.astype(dtype, copy=False) for array in arrays]


@implements(np.dot)
def dot(a: Any, b: Any, out: Any = None) -> Any:
    a, b = _common(a, b)
    if not a.ndim or not b.ndim:
        return np.multiply(a, b, out=out)
    made = matmul(a, b) if b.ndim <= 2 else value_of(np.tensordot(a, b, (-1, -2)))
    return result(made, out=out, casting="no")


@implements(np.inner)
def inner(a: Any, b: Any) -> Any:
    a, b = _common(a, b)
    return dot(a, b if b.ndim < 2 else b.swapaxes(-1, -2))


@implements(np.vdot)
def flat_dot(a: Any, b: Any) -> Any:
    return dot(array_of(a).reshape(-1).conj(), array_of(b).reshape(-1))


class _Term:
    """An array with a label on each axis."""

    def __init__(self, array: Any, labels: list[Any]) -> None:
        while repeated := [label for label in labels if labels.count(label) > 1]:
            first = labels.index(repeated[0])
            second = labels.index(repeated[0], first + 1)
            if array.shape[first] != array.shape[second]:
                raise ValueError(f"einsum: the axes of the label {repeated[0]!r} differ")
            array = array.diagonal(0, first, second)
            labels = [*(o for n, o in enumerate(labels) if n not in (first, second)), repeated[0]]
        self.array, self.labels = array, labels

    def summed_to(self, wanted: Any) -> _Term:
        axes = tuple(axis for axis, label in enumerate(self.labels) if label not in wanted)
        array = self.array.sum(axes, self.array.dtype) if axes else self.array
        return _Term(array, [label for label in self.labels if label in wanted])

    def grouped(self, sizes: dict[Any, Any], *groups: list[Any]) -> Any:
        order = [label for group in groups for label in group]
        x = values.transpose(self.array.value, [self.labels.index(label) for label in order])
        x = values.expand(x, tuple(sizes[label] for label in order))
        return values.reshape(x, tuple(values.count(tuple(map(sizes.get, g))) for g in groups))

    def times(self, other: _Term, wanted: set[Any], sizes: dict[Any, Any]) -> _Term:
        a, b = self.summed_to(wanted | {*other.labels}), other.summed_to(wanted | {*self.labels})
        shared = [label for label in a.labels if label in b.labels]
        batch = [label for label in shared if label in wanted]
        summed = [label for label in shared if label not in wanted]
        rows, columns = ([o for o in term.labels if o not in shared] for term in (a, b))
        left, right = (
            a.grouped(sizes, batch, rows, summed),
            b.grouped(sizes, batch, summed, columns),
        )
        x = _product(left, right) if summed else (Traced(left) * Traced(right)).value
        labels = batch + rows + columns
        return _Term(Traced(values.reshape(x, tuple(map(sizes.get, labels)))), labels)


def _labels(text: str, rank: int) -> list[Any]:
    """The axes of an ellipsis are numbered from its end."""
    before, gap, after = text.partition("...")
    hidden = rank - len(before) - len(after)
    if hidden < 0 or (hidden and not gap) or not set(before + after) <= set(string.ascii_letters):
        raise ValueError(f"einsum: the subscripts {text!r} do not fit {rank} axes")
    return [*before, *range(-hidden, 0), *after]


@implements(np.einsum)
def einsum(
    subscripts: Any, *operands: Any, out: Any = None, dtype: Any = None, optimize: Any = False
) -> Any:
    """Contracts from left to right."""
    if type(subscripts) is not str:
        raise refusal("gpufuse takes the subscripts as a string")
    arrays = _common(*operands)
    arrays = [a if dtype is None else a.astype(dtype, casting="safe") for a in arrays]
    given, arrow, asked = subscripts.replace(" ", "").partition("->")
    labels = [_labels(text, a.ndim) for text, a in zip(given.split(","), arrays, strict=True)]
    every = [label for each in labels for label in each]
    hidden = len({label for label in every if type(label) is int})
    if not arrow:
        asked = "..." + "".join(sorted(o for o in every if type(o) is str and every.count(o) == 1))
    wanted = _labels(asked, len(asked.replace("...", "")) + hidden)
    if len(set(wanted)) < len(wanted) or not set(wanted) <= set(every):
        raise ValueError(f"einsum: the output {asked!r} repeats a label, or has a new one")

    terms, sizes = list(map(_Term, arrays, labels)), dict.fromkeys(every, 1)
    for term in terms:
        for label, size in zip(term.labels, term.array.shape):
            (sizes[label],) = values.broadcast_shapes((sizes[label],), (size,))
    total = terms[0]
    for place, term in enumerate(terms[1:], 2):
        total = total.times(term, set(wanted).union(*labels[place:]), sizes)
    total = total.summed_to(wanted)
    made = total.array.transpose([total.labels.index(label) for label in wanted])
    if out is None and made.ndim and made.owner is arrays[0].owner:
        return made  # a view, as NumPy's
    return result(made.value, made.T, out=out, casting="safe")


@implements(np.correlate)
def correlate(a: Any, v: Any, mode: str = "valid") -> Any:
    a, v = _common(a, v)
    if a.ndim != 1 or v.ndim != 1 or a.size == 0 or v.size == 0:
        raise ValueError("the operands must have one axis, and elements")
    if a.size < v.size:
        return correlate(v, a, mode)[::-1].conj().copy()
    taps = v.size
    widths = {"valid": 0, "full": taps - 1, "same": (taps // 2, taps - 1 - taps // 2)}[mode]
    return dot(sliding_window_view(np.pad(a, widths), taps), v.conj())


@implements(np.convolve)
def convolve(a: Any, v: Any, mode: str = "full") -> Any:
    a, v = (np.atleast_1d(each) for each in _common(a, v))
    a, v = (v, a) if a.size < v.size else (a, v)
    return correlate(a, v[::-1].conj(), mode)
