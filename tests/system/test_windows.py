"""Pooling and Resize."""

import numpy as np
import pytest

from graphs.graph import Graph, operator_types, pictures, tensor
from graphs.runner import Checker
from graphs.spatial_recipes import TRANSFORMATIONS

WINDOWS = {
    "3x3 by 2": (
        (2, 16, 13, 12),
        {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 1, 1, 1]},
    ),
    "ceiling": (
        (1, 3, 10, 9),
        {"kernel_shape": [3, 2], "strides": [2, 2], "pads": [0, 1, 0, 1], "ceil_mode": 1},
    ),
    "axis by axis": (
        (1, 4, 15, 14),
        {"kernel_shape": [7, 6], "strides": [2, 1], "pads": [3, 2, 1, 3], "ceil_mode": 1},
    ),
    "dilated 1-d": ((2, 3, 40), {"kernel_shape": [4], "dilations": [3], "pads": [2, 3]}),
    "same 3-d": (
        (1, 2, 5, 6, 7),
        {"kernel_shape": [2, 3, 2], "strides": [1, 2, 2], "auto_pad": "SAME_LOWER"},
    ),
}


@pytest.mark.parametrize("channels_last", [False, True], ids=["planes", "pixels"])
@pytest.mark.parametrize("name", WINDOWS)
def test_pooling(check, name, channels_last):
    shape, options = WINDOWS[name]
    g = Graph()
    x, restore = pictures(g, "f32", shape, channels_last)
    x = g.Sub(x, 5)  # padding must not win, nor be shifted
    restore(g.MaxPool(x, **options))
    restore(g.AveragePool(x, count_include_pad=int(channels_last), **options))
    check(g)


PATCHES = [
    ("f16", (4, 40, 23, 19), 3, {"pads": [1, 1, 1, 1]}),
    pytest.param("f32", (6, 24, 18, 30), 5, {"pads": [2, 0, 1, 3]}, marks=pytest.mark.lengthy),
    pytest.param("f32", (9, 17, 27, 21), 3, {"strides": [2, 2]}, marks=pytest.mark.lengthy),
    pytest.param(
        "bf16", (5, 32, 9, 10, 11), 3, {"dilations": [1, 2, 1]}, marks=pytest.mark.lengthy
    ),
]


@pytest.mark.parametrize(("dtype", "shape", "side", "options"), PATCHES)
def test_a_work_item_takes_a_patch_of_windows(daemon, start, check, dtype, shape, side, options):
    """On a small device, for which so few are enough. The last patches overlap their neighbours."""
    g = Graph()
    x, restore = pictures(g, dtype, shape, channels_last=True)
    weights = g.weights(dtype, shape[1], 1, *[side] * (len(shape) - 2))
    restore(g.Relu(g.Conv(x, weights, g.weights(dtype, shape[1]), group=shape[1], **options)))
    gpu_shaped = [] if daemon.on_gpu else ["--target", "portable"]
    with Checker(start.faulty(*gpu_shaped, faults={"compute_units": 1})[0]) as small:
        assert "columns" in small.load(g.case()).explain()["kernels"][-1]["schedule"]
        small(g)
    check(g)


@pytest.mark.parametrize("dtype", operator_types("MaxPool"))
def test_max_pool_in_every_type(check, dtype):
    g = Graph()
    x = g.random(dtype, 2, 3, 7, 9)
    g.MaxPool(
        x, kernel_shape=[2, 3], pads=[1, 1, 0, 1], storage_order=int(dtype == "f16"), results=2
    )
    check(g)


def test_nan_passes_through_pooling(check):
    g = Graph()
    x = g.random("f16", 2, 3, 7, 9)
    g.arrays[x][0, 1, 3, 4] = g.arrays[x][1, 0, 0, 0] = np.nan
    g.MaxPool(x, kernel_shape=[3, 3])
    g.GlobalMaxPool(x)
    g.GlobalAveragePool(x)
    check(g)


@pytest.mark.parametrize("transformation", TRANSFORMATIONS)
def test_resize(check, transformation):
    g = Graph()
    x = g.random("f32", 2, 3, 9, 14)
    box = tensor("f32", [0.25, -0.125, 1.25, 0.625]) if "crop" in transformation else None
    options = {"coordinate_transformation_mode": transformation, "extrapolation_value": 7.0}
    for mode in ("nearest", "linear", "cubic"):
        g.Resize(x, box, None, [20, 5], mode=mode, axes=[2, 3], **options)
    check(g)


@pytest.mark.parametrize("dtype", ["u8", "f16"])
def test_nearest_breaks_ties_as_told(check, dtype):
    g = Graph()
    x = g.random(dtype, 1, 2, 7, 5)
    options = {"coordinate_transformation_mode": "asymmetric"}
    for rule in ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"):
        g.Resize(x, None, [1, 1, 2, 6], nearest_mode=rule, **options)
    check(g)


@pytest.mark.parametrize(
    "options",
    [
        {"mode": "linear", "antialias": 1},
        {"mode": "cubic", "antialias": 1, "cubic_coeff_a": -0.5, "exclude_outside": 1},
        {"mode": "linear", "keep_aspect_ratio_policy": "not_larger"},
        {"mode": "cubic", "keep_aspect_ratio_policy": "not_smaller"},
    ],
    ids=lambda options: " ".join(map(str, options.values())),
)
def test_shrinking_pixels(check, options):
    g = Graph()
    x, restore = pictures(g, "u8", (1, 3, 45, 64), channels_last=True)
    restore(g.Resize(g.Cast(x, to="f32"), None, None, [11, 20], axes=[2, 3], **options))
    check(g)


@pytest.mark.parametrize("mode", ["linear", "cubic"])
@pytest.mark.parametrize("channels", [3, 4])
def test_pixels_resized_into_planes(check, channels, mode):
    g = Graph()
    x, _ = pictures(g, "u8", (2, channels, 13, 21), channels_last=True)
    g.Resize(g.Cast(x, to="f32"), None, None, [30, 8], axes=[2, 3], mode=mode)
    check(g)


def test_resize_of_a_volume(check):
    g = Graph()
    g.Resize(g.random("bf16", 1, 2, 4, 5, 6), None, [1, 1, 1.5, 0.75, 2], mode="linear")
    check(g)
