"""The transforms along one axis. NumPy's own code builds those of several from them."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from .. import values
from ..array import array_of, result
from ..dispatch import implements
from ..values import Pair, cast
from .creation import size_of

_POWERS = {None: 0, "backward": 0, "ortho": 0.5, "forward": 1}  # of the length, going forward


def _transform(
    inverse: bool,
    one_sided: bool,
    a: Any,
    n: Any = None,
    axis: int = -1,
    norm: str | None = None,
    out: Any = None,
) -> Any:
    a = array_of(a)
    axis, to_real = normalize_axis_index(axis, a.ndim), inverse and one_sided
    length = size_of(n) if n is not None else 2 * (a.shape[axis] - 1) if to_real else a.shape[axis]
    if length < 1 or norm not in _POWERS:
        raise ValueError("Invalid number of FFT data points, or invalid norm.")
    if one_sided and not inverse and a.dtype.kind == "c":
        raise TypeError("rfft takes real numbers")
    dtype = np.result_type(a.dtype, 1j)
    part = values.part_type(dtype)
    x = cast(a.value, dtype if inverse or a.dtype.kind == "c" else part)
    x = values.stacked(x) if type(x) is Pair else values.reshape(x, (*x.shape, 1))
    kept = length // 2 + 1 if one_sided and not inverse else length
    shape = (*values.replaced(a.shape, axis, kept), 1 if to_real else 2)
    options = {"inverse": int(inverse), "onesided": int(one_sided)}
    x = values.emit("DFT", part, shape, x, values.size_value(length), axis, **options)
    if power := _POWERS[norm]:
        x = x * length ** (power if inverse else -power)
    if to_real:
        real = np.result_type(a.real.dtype, 1.0)
        return result(cast(values.reshape(x, shape[:-1]), real), a, out=out)
    return result(values.unstacked(x), a, out=out)


implements(np.fft.fft)(functools.partial(_transform, False, False))
implements(np.fft.ifft)(functools.partial(_transform, True, False))
implements(np.fft.rfft)(functools.partial(_transform, False, True))
implements(np.fft.irfft)(functools.partial(_transform, True, True))
