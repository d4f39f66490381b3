"""Reductions, and the softmaxes and normalisations that are made of them."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from .pointwise import LIBRARY, exp, truncated_quotient
from .values import HALVES, NUMPY, Value, epsilon, mapped, moved, reshaped, step, sum_error, summed


def count(x, axes):
    return math.prod(x.shape[axis] for axis in axes)


def total(x, axes):
    return summed(lambda data: data.sum(axes, keepdims=True), x, count(x, axes))


def average(x, axes):
    sums, terms = total(x, axes), count(x, axes)
    if x.is_float:
        return step(np.divide, sums, terms, ulps=2).doubting(terms == 0)
    # Whether an integer sum wraps before it is divided is left open.
    wraps = np.abs(x.data.astype(float)).sum(axes, keepdims=True) >= np.iinfo(x.data.dtype).max
    quotient = truncated_quotient(sums.data, np.array(terms).astype(x.data.dtype))
    return Value.exactly(quotient, x.dtype, sums.unknown | wraps | (terms == 0))


def limits(dtype):
    if dtype == "bool":
        return False, True
    if NUMPY[dtype].kind in "iu":
        return np.iinfo(NUMPY[dtype]).min, np.iinfo(NUMPY[dtype]).max
    return -np.inf, np.inf


def extreme(function, x, axes):
    initial = limits(x.dtype)[function is np.min]
    pick = partial(function, axis=axes, keepdims=True, initial=initial)
    unknown = x.unknown.any(axes, keepdims=True)
    if x.exact:
        return Value.exactly(pick(x.data), x.dtype, unknown)
    return Value.between(x.dtype, pick(x.data), pick(x.low), pick(x.high), unknown)


def product(x, axes):
    multiply = partial(np.prod, axis=axes, keepdims=True)
    data, unknown = multiply(x.data), x.unknown.any(axes, keepdims=True)
    if not x.is_float:
        return Value.exactly(data, x.dtype, unknown)
    size = np.abs(x.data)
    most = multiply(size + x.radius)
    radius = most - multiply(size) + most * (count(x, axes) + 1) * sum_error(x.dtype, 0)
    # In another order, a partial product might leave the type's range.
    strays = multiply(np.maximum(x.size, 1)) > 1e30
    strays |= multiply(np.where(x.size > 0, np.minimum(x.size, 1), 1)) < 1e-30
    return Value.around(
        x.dtype, data, radius, unknown | strays | (~np.isfinite(data) & (not x.exact))
    )


def square(x):
    return step(np.square, x)


def root(x):
    """Of something that cannot be negative, whatever its bounds say."""
    return step(lambda x: np.sqrt(np.maximum(x, 0)), x, ulps=2)


def log(x):
    return step(np.log, x, ulps=LIBRARY)


def shifted(x, axes):
    """Moves each row so that its greatest element is 0, and says by how much."""
    shift = x.data.max(axes, keepdims=True, initial=-np.inf)
    shift = np.where(np.isfinite(shift), shift, 0)
    return step(np.subtract, x, shift), shift


def log_sum_exp(x, axes):
    x, shift = shifted(x, axes)
    return step(np.add, log(total(exp(x), axes)), shift)


def softmax(x, axis=-1):
    powers = exp(shifted(x, axis)[0])
    sums = total(powers, (axis,))
    result = step(np.divide, powers, sums, ulps=3).doubting(sums.low < 0)  # bounds across a pole
    result = result.doubting((x.data == np.inf).any(axis, keepdims=True)).as_type(x.dtype)
    if x.dtype not in HALVES:
        return result
    # A product that follows may round the weights before they are divided by their sum.
    return replace(result, latent=epsilon(x.dtype) / 2 * result.size)


def log_softmax(x, axis=-1):
    centred, _ = shifted(x, axis)
    result = step(np.subtract, centred, log(total(exp(centred), (axis,))))
    return result.doubting((x.data == np.inf).any(axis, keepdims=True)).as_type(x.dtype)


def reduction(function):
    def operator(x, axes=None, keepdims=1, noop_with_empty_axes=0):
        axes = tuple(axes.data.ravel().tolist()) if axes else ()
        axes = axes or (() if noop_with_empty_axes else tuple(range(x.rank)))
        result = function(x, axes).as_type(x.dtype)
        return result if keepdims else moved(partial(np.squeeze, axis=axes), result)

    return operator


def place_of_greatest(x, axis, last=False):
    """The index of the first (or last) greatest element, known only where it has no rival."""
    if last:
        place = place_of_greatest(moved(partial(np.flip, axis=axis), x), axis)
        return mapped(lambda place: x.shape[axis] - 1 - place, place)
    place = x.data.argmax(axis, keepdims=True)
    least = np.take_along_axis(x.low, place, axis)
    index = np.indices(x.shape)[axis]
    rival = np.where(index < place, x.high >= least, (index > place) & (x.high > least))
    unknown = rival | x.unknown | (x.data != x.data)
    return Value.exactly(place, "i64", unknown.any(axis, keepdims=True))


def arg_max(x, axis=0, keepdims=1, select_last_index=0):
    place = place_of_greatest(x, axis, select_last_index)
    return place if keepdims else moved(partial(np.squeeze, axis=axis), place)


def arg_min(x, **attributes):
    return arg_max(mapped(np.negative if x.is_float else np.invert, x), **attributes)


def cumulative_sum(x, axis, exclusive=0, reverse=0):
    axis = axis.data.item()

    def running(data):
        data = np.moveaxis(data, axis, 0)[:: -1 if reverse else 1]
        if exclusive:
            data = np.concatenate([np.zeros_like(data[:1]), data[:-1]])
        return np.moveaxis(data.cumsum(0)[:: -1 if reverse else 1], 0, axis)

    return summed(running, x, x.shape[axis])


def inverse_deviation(variance, epsilon):
    padded = step(np.add, variance, epsilon).widened(epsilon * 1e-7)
    return step(np.reciprocal, root(padded), ulps=3).doubting(padded.low <= 0)


def standardised(x, axes, epsilon):
    mean = average(x, axes)
    centred = step(np.subtract, x, mean)
    inverse = inverse_deviation(average(square(centred), axes), epsilon)
    result = step(np.multiply, centred, inverse).doubting(~np.isfinite(mean.data))
    return result, mean, inverse


def scaled(normal, dtype, scale, bias=None):
    """ONNX lets the normalised value be rounded to the input's type first."""
    result = step(np.multiply, normal.settled(dtype), scale)
    return (step(np.add, result, bias) if bias else result).as_type(dtype)


def trailing(x, axis):
    return tuple(range(axis % x.rank, x.rank))


def layer_normalization(x, scale, bias=None, axis=-1, epsilon=1e-5, stash_type=1):
    normal, mean, inverse = standardised(x, trailing(x, axis), epsilon)
    return scaled(normal, x.dtype, scale, bias), mean.as_type("f32"), inverse.as_type("f32")


def rms_normalization(x, scale, axis=-1, epsilon=1e-5, stash_type=1):
    inverse = inverse_deviation(average(square(x), trailing(x, axis)), epsilon)
    return scaled(step(np.multiply, x, inverse), scale.dtype, scale)


def per_channel(parameter, x):
    return reshaped(parameter, (*parameter.shape, *[1] * (x.rank - 2)))


def group_normalization(x, scale, bias, num_groups, epsilon=1e-5, stash_type=1):
    groups = reshaped(x, (x.shape[0], num_groups, math.prod(x.shape[1:]) // num_groups))
    normal = reshaped(standardised(groups, (2,), epsilon)[0], x.shape)
    return scaled(normal, x.dtype, per_channel(scale, x), per_channel(bias, x))


def instance_normalization(x, scale, bias, epsilon=1e-5):
    return group_normalization(x, scale, bias, x.shape[1], epsilon)


def blended(old, new, momentum):
    mix = step(lambda a, b: a * momentum + b * (1 - momentum), old, reshaped(new, old.shape))
    return mix.widened((old.size + new.size.ravel()) * 3e-7).as_type(old.dtype)


def batch_normalization(x, *parameters, epsilon=1e-5, momentum=0.9, training_mode=0):
    scale, bias, mean, variance = (per_channel(parameter, x) for parameter in parameters)
    if training_mode:
        axes = (0, *range(2, x.rank))
        normal, centre, _ = standardised(x, axes, epsilon)
        spread = average(square(step(np.subtract, x, centre)), axes)
        running = (blended(*pair, momentum) for pair in zip(parameters[2:], (centre, spread)))
        return scaled(normal, x.dtype, scale, bias), *running
    factor = step(np.multiply, inverse_deviation(variance, epsilon), scale)
    offset = step(np.subtract, bias, step(np.multiply, mean, factor))
    return step(np.add, step(np.multiply, x, factor), offset, ulps=2).as_type(x.dtype)


OPERATORS = {
    "ReduceSum": reduction(total),
    "ReduceMean": reduction(average),
    "ReduceMax": reduction(partial(extreme, np.max)),
    "ReduceMin": reduction(partial(extreme, np.min)),
    "ReduceProd": reduction(product),
    "ReduceL1": reduction(lambda x, axes: total(mapped(np.abs, x), axes)),
    "ReduceL2": reduction(lambda x, axes: root(total(square(x), axes))),
    "ReduceSumSquare": reduction(lambda x, axes: total(square(x), axes)),
    "ReduceLogSum": reduction(lambda x, axes: log(total(x, axes))),
    "ReduceLogSumExp": reduction(log_sum_exp),
    "ArgMax": arg_max,
    "ArgMin": arg_min,
    "CumSum": cumulative_sum,
    "Softmax": softmax,
    "LogSoftmax": log_softmax,
    "LayerNormalization": layer_normalization,
    "RMSNormalization": rms_normalization,
    "GroupNormalization": group_normalization,
    "InstanceNormalization": instance_normalization,
    "BatchNormalization": batch_normalization,
}
