"""Resize, one axis at a time, with its coordinates in exact fractions."""

import math
from fractions import Fraction
from functools import partial

import numpy as np

from .pointwise import where
from .values import Value, contracted, moved

HALF = Fraction(1, 2)

NEAREST = {
    "round_prefer_floor": lambda place: math.ceil(place - HALF),
    "round_prefer_ceil": lambda place: math.floor(place + HALF),
    "floor": math.floor,
    "ceil": math.ceil,
}


def meant(number):
    """The fraction of few digits that an f32 stands for, if there is one."""
    simple = Fraction(number).limit_denominator(1000)
    return simple if np.float32(float(simple)) == number else Fraction(number)


def coordinates(transformation, length, scale, size, start, end):
    """Where in the input each of `size` results lies."""

    def place(i):
        match transformation:
            case "asymmetric":
                return i / scale
            case "tf_half_pixel_for_nn":
                return (i + HALF) / scale
            case "align_corners":
                return i * (length - 1) / Fraction(max(size - 1, 1))
            case "pytorch_half_pixel" if size == 1:
                return Fraction(0)
            case "half_pixel_symmetric":
                return HALF * (length - size / scale) + (i + HALF) / scale - HALF
            case "tf_crop_and_resize":
                return (length - 1) * (
                    start + (end - start) * (Fraction(i, size - 1) if size > 1 else HALF)
                )
        return (i + HALF) / scale - HALF

    return [place(i) for i in range(size)]


def along(x, axis, vector):
    return np.reshape(vector, (len(vector), *[1] * (x.rank - 1 - axis)))


def nearly(places, points):
    """A hair from a point that decides something, but not on it."""
    return np.array([0 < abs(a - b) < 1e-4 for a, b in zip(places, points)], bool)


def sample(x, axis, places, nearest_mode):
    indices = np.clip([NEAREST[nearest_mode](place) for place in places], 0, x.shape[axis] - 1)
    result = moved(partial(np.take, indices=indices.astype(int), axis=axis), x)
    return result.doubting(along(x, axis, nearly(places, [round(2 * p) * HALF for p in places])))


def cubic(a, distance):
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = a * (((distance - 5) * distance + 8) * distance - 4)
    return np.where(distance <= 1, near, np.where(distance < 2, far, 0))


def interpolate(x, axis, places, profile, reach, stretch, exclude_outside):
    length, margin = x.shape[axis], math.ceil(reach * stretch) + 1
    taps = np.arange(-margin, length + margin)
    places = np.clip(np.array(places, float), -1, length)
    distance = np.abs(taps - places[:, None]) / stretch
    weights = profile(distance) * ((taps >= 0) & (taps < length) if exclude_outside else 1)
    weights /= weights.sum(1, keepdims=True)
    clamped = np.clip(taps, 0, length - 1)[:, None] == np.arange(length)
    # A coordinate in f32 is off by a few units of its own size, and the weights follow it.
    error = 4e-7 * (2 + length) * (distance < reach + 1e-3)
    matrix = Value.around(x.dtype, weights @ clamped, error @ clamped, False)

    def apply(data, matrix):
        return np.moveaxis(np.tensordot(data, matrix, (axis, 1)), -1, axis)

    return contracted(apply, x, matrix, 2 * margin)


def geometry(lengths, scales, sizes, policy):
    """Each axis's scale and new size."""
    if scales and scales.data.size:
        return [(meant(s), int(np.float32(s * n))) for s, n in zip(scales.tolist(), lengths)]
    factors = [Fraction(size, length) for size, length in zip(sizes.tolist(), lengths)]
    if policy != "stretch":
        factors = [(min if policy == "not_larger" else max)(factors)] * len(factors)
    return [(factor, math.floor(factor * n + HALF)) for factor, n in zip(factors, lengths)]


def resize(
    x,
    roi=None,
    scales=None,
    sizes=None,
    mode="nearest",
    axes=None,
    antialias=0,
    coordinate_transformation_mode="half_pixel",
    cubic_coeff_a=-0.75,
    exclude_outside=0,
    extrapolation_value=0.0,
    keep_aspect_ratio_policy="stretch",
    nearest_mode="round_prefer_floor",
    whole_sizes=0,  # it has no effect
):
    axes = [axis % x.rank for axis in axes or range(x.rank)]
    crop = coordinate_transformation_mode == "tf_crop_and_resize"
    box = [meant(edge) for edge in roi.tolist()] if crop else [0] * len(axes) + [1] * len(axes)
    steps = geometry([x.shape[axis] for axis in axes], scales, sizes, keep_aspect_ratio_policy)
    if not crop and [size for _, size in steps] == [x.shape[axis] for axis in axes]:
        return x
    outside = np.zeros((), bool)
    for axis, (scale, size), start, end in zip(axes, steps, box, box[len(axes) :]):
        length = x.shape[axis]
        places = coordinates(coordinate_transformation_mode, length, scale, size, start, end)
        stretch = float(max(1 / scale, 1)) if antialias else 1
        if (scale, start, end) == (1, 0, 1) or places == list(range(length)):
            continue
        if mode == "nearest":
            either = "ceil" if scale < 1 else "floor"
            x = sample(x, axis, places, nearest_mode if nearest_mode in NEAREST else either)
        elif mode == "linear":
            x = interpolate(
                x, axis, places, lambda d: np.maximum(1 - d, 0), 1, stretch, exclude_outside
            )
        else:
            x = interpolate(
                x, axis, places, partial(cubic, cubic_coeff_a), 2, stretch, exclude_outside
            )
        if crop:
            outside = outside | along(x, axis, [not 0 <= place <= length - 1 for place in places])
    return where(Value.exactly(outside), Value.exactly(extrapolation_value, x.dtype), x)


OPERATORS = {"Resize": resize}
