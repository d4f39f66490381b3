"""Recipes for the operators that work on pictures: convolution, pooling and Resize."""

import math
from functools import wraps

import numpy as np

from reference.values import FLOATS

from .graph import tensor
from .growth import require

TRANSFORMATIONS = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners"]
TRANSFORMATIONS += ["asymmetric", "tf_crop_and_resize"]


def spatial(recipe):
    """Gives the recipe a tensor of planes, at times by way of channels-last data."""

    @wraps(recipe)
    def either_layout(g, x):
        rank = len(g.shape(x))
        require(3 <= rank <= 5)
        channels_last = g.chance(0.4)
        if channels_last:
            x = g.Transpose(x, perm=[0, rank - 1, *range(1, rank - 1)])
        require(all(g.shape(x)[1:]))
        result = recipe(g, x)
        if channels_last:
            g.Transpose(result, perm=[0, *range(2, rank), 1])

    return either_layout


def geometry(g, x):
    """A window that fits, and the attributes that move it."""
    space = g.shape(x)[2:]
    kernel = [g.choose([1, 1, 2, 3, 3, 3, 5][: 6 if len(space) == 3 else 7]) for _ in space]
    options = {"strides": [g.choose([1, 2, 2, 3]) for _ in space]} if g.chance(0.5) else {}
    if g.chance(0.15):
        return kernel, options | {"auto_pad": g.choose(["SAME_UPPER", "SAME_LOWER"])}
    dilations = [g.choose([1, 1, 1, 1, 2]) for _ in space]
    pads = [g.choose([0, taps // 2, taps // 2, taps - 1]) for taps in kernel * 2]
    for n, taps, dilation, before, after in zip(space, kernel, dilations, pads, pads[len(space) :]):
        require(before + n + after > (taps - 1) * dilation)
    return kernel, options | {"dilations": dilations, "pads": pads}


def grouping(g, x):
    """How many groups there are, and how many filters in each."""
    channels = g.shape(x)[1]
    group = g.choose([1, 1, 1, channels, g.choose([n for n in range(1, 5) if channels % n == 0])])
    return group, g.choose([1, 1, 1, 2]) if group > 4 else g.length(70 // group) or 1


@spatial
def conv(g, x):
    dtype, (kernel, options), (group, filters) = g.dtype(x), geometry(g, x), grouping(g, x)
    shape = [group * filters, g.shape(x)[1] // group, *kernel]
    weights = g.operand(dtype, shape, math.prod(shape[1:]) ** -0.5)
    bias = g.operand(dtype, shape[:1]) if g.chance(0.6) else None
    result = g.Conv(x, weights, bias, group=group, **options)
    if g.chance(0.25):
        statistics = [g.weights(dtype, shape[0]) for _ in range(3)]
        variance = g.constant(dtype, g.generator.uniform(0.5, 2, shape[0]))
        result = g.BatchNormalization(result, *statistics, variance)
    return g.Relu(result) if g.chance(0.3) else result


@spatial
def conv_transpose(g, x):
    dtype, (kernel, options), (group, filters) = g.dtype(x), geometry(g, x), grouping(g, x)
    strides = options.get("strides", [1] * len(kernel))
    require(math.prod(strides) * filters * group <= 64 * g.shape(x)[1])
    if "auto_pad" in options:
        require(all(taps >= stride for taps, stride in zip(kernel, strides)))
    else:
        options["pads"] = [min(n, (taps - 1) // 2) for n, taps in zip(options["pads"], kernel * 2)]
        options["output_padding"] = [g.between(0, stride - 1) for stride in strides]
    weights = g.operand(dtype, [g.shape(x)[1], filters, *kernel], 0.3)
    bias = g.operand(dtype, [group * filters]) if g.chance(0.5) else None
    return g.ConvTranspose(x, weights, bias, group=group, **options)


@spatial
def pool(g, x):
    if g.chance(0.2):
        return g.op(g.choose(["GlobalMaxPool", "GlobalAveragePool"]), x)
    kernel, options = geometry(g, x)
    options |= {"kernel_shape": kernel} | (g.options(ceil_mode=[1]) if "pads" in options else {})
    if g.chance(0.5):
        return g.AveragePool(x, **options, **g.options(count_include_pad=[1]))
    if g.chance(0.2):
        return g.MaxPool(x, results=2, **options)[0]
    return g.MaxPool(x, **options)


def interpolation(g, x):
    mode = g.choose(["nearest", "linear", "linear", "cubic"]) if g.dtype(x) in FLOATS else "nearest"
    if mode == "nearest":
        return g.options(nearest_mode=["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])
    options = g.options(antialias=[0, 1], exclude_outside=[0, 1], cubic_coeff_a=[-0.5])
    return options | {"mode": mode}


@spatial
def resize(g, x):
    axes = list(range(2, len(g.shape(x))))[-2:]
    lengths = [g.shape(x)[axis] for axis in axes]
    require(max(lengths) < 300)
    transformation = g.choose(TRANSFORMATIONS + ["half_pixel"] * 3)
    options = interpolation(g, x) | {"axes": axes, "coordinate_transformation_mode": transformation}
    sizes = [g.between(max(n // 3, 1), 2 * n + 1) for n in lengths]
    if transformation == "tf_crop_and_resize":
        box = [g.choose([0, 0.25, -0.125]) for _ in axes] + [g.choose([0.625, 1.25]) for _ in axes]
        options |= {"exclude_outside": 0, "antialias": 0} | g.options(extrapolation_value=[1.0])
        return g.Resize(x, tensor("f32", box), None, sizes, **options)
    if g.chance(0.5):
        return g.Resize(x, None, None, sizes, **options)
    scales = [g.choose([0.5, 0.75, 1, 1.5, 2, 2, 3]) for _ in axes]
    require(np.multiply(scales, lengths).min() >= 1)
    return g.Resize(x, None, scales, **options)
