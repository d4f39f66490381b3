"""Operators that take or give complex numbers, which a workload holds as a last axis of 2."""

import math
from collections.abc import Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from ..errors import Unsupported
from ..writer import Value, Writer
from .pointwise import angle, hypotenuse
from .rows import COMPLEX_TABLE, TABLE, full_name, row

complex_row = partial(row, table=COMPLEX_TABLE)


def _is_complex(x: Any) -> bool:
    return x.dtype.is_complex if isinstance(x, Value) else isinstance(x, complex)


def _parts(w: Writer, x: Any) -> list[Value]:
    """The real and the imaginary one, at the result's precision."""
    dtype, shape = w.result.dtype.to_real(), getattr(x, "shape", ())
    parts: Sequence[Any]
    if not _is_complex(x):
        parts = x, Value(w.expand(w.cast(0, dtype), shape), dtype)
    elif isinstance(x, complex):
        parts = x.real, x.imag
    else:
        names = w.parts.get(x.name) or [w.Gather(x, at, axis=-1) for at in (0, 1)]
        parts = [Value(name, x.dtype.to_real()) for name in names]
    return [Value(w.cast(part, dtype), dtype, shape) for part in parts]


def _joined(w: Writer, *parts: Any) -> str:
    name = w.Concat(*(w.Unsqueeze(part, [-1]) for part in parts), axis=-1)
    w.parts[name] = [part.name if isinstance(part, Value) else part for part in parts]
    return name


def _part_by_part(name: str, w: Writer, x: Any, *operands: Any, **keywords: Any) -> str:
    """An operator that is linear in its first operand, which may be a list."""
    if not w.result.dtype.is_complex:
        raise Unsupported("it makes real numbers of complex ones")
    parts = zip(*(_parts(w, each) for each in x)) if isinstance(x, list) else _parts(w, x)
    dtype, shape = w.result.dtype.to_real(), w.result.shape
    w.result = SimpleNamespace(dtype=dtype, shape=shape, ndim=len(shape))
    return _joined(w, *(TABLE[name](w, part, *operands, **keywords) for part in parts))


_LINEAR = """
    _to_copy _unsafe_view alias cat clone expand flip index.Tensor index_select lift_fresh_copy
    mean mean.dim neg permute prims::convert_element_type repeat select.int slice.Tensor
    squeeze.dim squeeze.dims sum.dim_IntList unsqueeze view
"""
for _name in _LINEAR.split():
    complex_row(_name)(partial(_part_by_part, full_name(_name)))

complex_row("view_as_real view_as_complex")(lambda w, x: x.name)
complex_row("complex")(lambda w, *parts: _joined(w, *map(w.expand, parts)))
complex_row("polar")(lambda w, r, a: _joined(w, w.Mul(r, w.Cos(a)), w.Mul(r, w.Sin(a))))
complex_row("abs")(lambda w, x: hypotenuse(w, *_parts(w, x)))
complex_row("angle")(lambda w, x: angle(w, *reversed(_parts(w, x))))


@complex_row("_conj")
def _conjugate(w: Writer, x: Value) -> str:
    real, imaginary = _parts(w, x)
    return _joined(w, real, w.Neg(imaginary))


def _sum(operator: str, w: Writer, x: Any, y: Any, alpha: Any = 1) -> str:
    if not isinstance(alpha, int | float) or alpha != 1:
        raise Unsupported("it is of complex numbers, and has an alpha")
    return _joined(w, *map(partial(w.one, operator), _parts(w, x), _parts(w, y)))


complex_row("add.Tensor add.Scalar")(partial(_sum, "Add"))
complex_row("sub.Tensor sub.Scalar")(partial(_sum, "Sub"))


@complex_row("mul.Tensor mul.Scalar")
def _product(w: Writer, x: Any, y: Any) -> str:
    (a, b), (c, d) = _parts(w, x), _parts(w, y)
    return _joined(w, w.Sub(w.Mul(a, c), w.Mul(b, d)), w.Add(w.Mul(a, d), w.Mul(b, c)))


@complex_row("div.Tensor div.Scalar")
def _quotient(w: Writer, x: Any, y: Any) -> str:
    if _is_complex(y):
        raise Unsupported("its divisor is complex")
    return _joined(w, *(w.Div(part, w.cast(y, part.dtype)) for part in _parts(w, x)))


def _transformed(w: Writer, x: Any, axes: Sequence[int], is_inverse: bool) -> Any:
    for axis in axes:
        x = w.DFT(x, None, axis, inverse=int(is_inverse))
    return x


def _scaled(w: Writer, x: Any, sizes: Sequence[Any], roots: int, is_inverse: bool) -> Any:
    """PyTorch divides by so many roots of the length. Our inverse has divided by two."""
    dtype, power = w.result.dtype.to_real(), is_inverse - roots / 2
    if not power:
        return x
    return w.Mul(x, w.Pow(w.cast(math.prod(sizes), dtype), w.cast(power, dtype)))


@complex_row("_fft_c2c")
def _transform(w: Writer, x: Value, axes: list[int], roots: int, is_forward: bool) -> Any:
    spectrum = _transformed(w, x.name, axes, not is_forward)
    return _scaled(w, spectrum, [x.shape[axis] for axis in axes], roots, not is_forward)


@complex_row("_fft_r2c")
def _from_real(w: Writer, x: Value, axes: list[int], roots: int, is_half: bool) -> Any:
    first = w.DFT(w.Unsqueeze(x, [-1]), None, axes[-1], onesided=int(is_half))
    spectrum = _transformed(w, first, axes[:-1], False)
    return _scaled(w, spectrum, [x.shape[axis] for axis in axes], roots, False)


@complex_row("_fft_c2r")
def _to_real(w: Writer, x: Value, axes: list[int], roots: int, length: Any) -> Any:
    half = _transformed(w, x, axes[:-1], True)
    signal = w.DFT(half, w.cast(length, torch.int64), axes[-1], inverse=1, onesided=1)
    return _scaled(w, w.reshape(signal), [w.result.shape[axis] for axis in axes], roots, True)
