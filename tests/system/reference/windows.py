"""Pooling, and the sliding window that it shares with convolution."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from .reductions import average, extreme, limits, place_of_greatest, trailing
from .values import Value, moved, step, summed


@dataclass
class Slide:
    """How a window moves along one axis."""

    length: int
    taps: int
    stride: int
    dilation: int
    before: int
    after: int
    steps: int = 0

    @property
    def span(self):
        return (self.taps - 1) * self.dilation + 1

    @property
    def places(self):
        """Where each tap of each step falls in the input."""
        starts = np.arange(self.steps) * self.stride - self.before
        return starts[:, None] + np.arange(self.taps) * self.dilation


def slides_of(x, kernel_shape, strides=None, dilations=None, pads=None):
    rank = x.rank - 2
    ones, pads = [1] * rank, pads or [0] * 2 * rank
    columns = x.shape[2:], kernel_shape, strides or ones, dilations or ones, pads, pads[rank:]
    return [Slide(*row) for row in zip(*columns)]


def sliding(x, kernel_shape, auto_pad="NOTSET", ceil_mode=0, **geometry):
    slides = slides_of(x, kernel_shape, **geometry)
    for s in slides:
        if auto_pad.startswith("SAME"):
            padding = max((-(-s.length // s.stride) - 1) * s.stride + s.span - s.length, 0)
            s.before = (padding + (auto_pad == "SAME_LOWER")) // 2
            s.after = padding - s.before
        room = s.before + s.length + s.after - s.span
        assert room >= 0, "the window does not fit"
        s.steps = (room + (s.stride - 1) * ceil_mode) // s.stride + 1
        if ceil_mode and (s.steps - 1) * s.stride >= s.before + s.length:
            s.steps -= 1
    return slides


def patches(data, slides, fill=0):
    """[batch, channel, space...] to [batch, channel, step..., tap]."""
    for axis, s in enumerate(slides):
        widths = [(0, 0)] * data.ndim
        widths[2 + 2 * axis] = (0, 1)
        places = np.where((s.places >= 0) & (s.places < s.length), s.places, s.length)
        data = np.pad(data, widths, constant_values=fill).take(places, 2 + 2 * axis)
    data = data.transpose(0, 1, *range(2, data.ndim, 2), *range(3, data.ndim, 2))
    return data.reshape(*data.shape[: 2 + len(slides)], math.prod(s.taps for s in slides))


def coverage(slides, with_padding=False):
    """How many of each window's taps are inside."""
    counts = np.ones(())
    for s in slides:
        low, high = (-s.before, s.length + s.after) if with_padding else (0, s.length)
        counts = np.multiply.outer(counts, ((s.places >= low) & (s.places < high)).sum(1))
    return counts


def max_pool(x, kernel_shape, storage_order=0, **geometry):
    slides = sliding(x, kernel_shape, **geometry)
    lowest = Value.exactly(limits(x.dtype)[0], x.dtype)
    windows = moved(lambda data, fill: patches(data, slides, fill), x, lowest)
    windows = windows.doubting(coverage(slides)[..., None] == 0)
    greatest = moved(lambda data: data[..., 0], extreme(np.max, windows, -1))

    space = x.shape[2:]
    within = np.arange(math.prod(space)).reshape(space, order="F" if storage_order else "C")
    planes = np.arange(math.prod(x.shape[:2])).reshape(*x.shape[:2], *[1] * len(space))
    tap = place_of_greatest(windows, -1)
    index = np.take_along_axis(patches(planes * within.size + within, slides, -1), tap.data, -1)
    return greatest, Value.exactly(index[..., 0], "i64", (tap.unknown | (index < 0))[..., 0])


def average_pool(x, kernel_shape, count_include_pad=0, **geometry):
    slides = sliding(x, kernel_shape, **geometry)
    sums = summed(lambda data: patches(data, slides).sum(-1), x, math.prod(kernel_shape))
    counts = coverage(slides, count_include_pad)
    return step(np.divide, sums, counts, ulps=2).doubting(counts == 0).as_type(x.dtype)


def over_space(function, x):
    return function(x, trailing(x, 2)).as_type(x.dtype)


OPERATORS = {
    "MaxPool": max_pool,
    "AveragePool": average_pool,
    "GlobalMaxPool": partial(over_space, partial(extreme, np.max)),
    "GlobalAveragePool": partial(over_space, average),
}
