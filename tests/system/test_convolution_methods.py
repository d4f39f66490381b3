"""The two ways of large convolutions: windows from Hopper's copy engine, and Winograd's method."""

import math

import numpy as np
import pytest

from graphs.graph import Graph, pictures
from graphs.runner import Checker
from test_attention import explain

# The input's shape, the filters', and the attributes.
WINDOWS = {
    "3x3": ((5, 64, 14, 13), (128, 64, 3, 3), {"pads": [1, 1, 1, 1]}),
    "odd channels": ((3, 104, 9, 20), (90, 104, 2, 3), {"pads": [0, 2, 1, 0]}),
    "strided": ((2, 72, 17, 30), (160, 72, 3, 3), {"strides": [2, 3], "pads": [1, 1, 1, 1]}),
    "1x1 strided": ((4, 128, 9, 8), (192, 128, 1, 1), {"strides": [2, 2]}),
    "dilated": ((3, 40, 301), (96, 40, 5), {"dilations": [7], "pads": [30, 2]}),
    "3-d": ((2, 64, 5, 6, 7), (64, 64, 3, 2, 3), {"pads": [1, 0, 1, 1, 1, 1]}),
    "groups": ((3, 96, 10, 12), (120, 32, 3, 3), {"group": 3, "auto_pad": "SAME_UPPER"}),
}


def convolution(dtype, shape, filters, options, channels_last):
    g = Graph()
    x, restore = pictures(g, dtype, shape, channels_last)
    weights = g.weights(dtype, *filters, spread=math.prod(filters[1:]) ** -0.5)
    restore(g.Relu(g.Conv(x, weights, g.weights(dtype, filters[0]), **options)))
    return g


@pytest.mark.parametrize("channels_last", [False, True], ids=["planes", "pixels"])
def test_the_copy_engine_fetches_windows(daemon, start, channels_last):
    """A device of one compute unit takes the engine wherever it can."""
    if daemon.status()["matrix"] != "wgmma":
        pytest.skip("this device has no copy engine")
    with Checker(start.faulty(faults={"compute_units": 1})[0]) as check:
        for name, sizes in WINDOWS.items():
            g = convolution("f16" if channels_last else "bf16", *sizes, channels_last)
            source = check.load(g.case()).explain(source=True)["kernels"][-1]["source"]
            assert "request_3d" in source or ("strided" in name and not channels_last), name
            check(g)


def workload_of(dtype, shape, filters, pads=(1, 1, 1, 1), **settings):
    return settings | {
        "version": 1,
        "inputs": [{"name": "x", "dtype": dtype, "shape": list(shape)}],
        "constants": [{"name": "w", "dtype": dtype, "shape": [filters, shape[1], 3, 3]}],
        "ops": [{"op": "Conv", "in": ["x", "w"], "out": ["y"], "attrs": {"pads": list(pads)}}],
        "outputs": ["y"],
    }


@pytest.mark.parametrize(("channels", "is_fetched"), [(128, True), (4, False)])
def test_large_convolutions_are_planned_for_the_copy_engine(ctl, tmp_path, channels, is_fetched):
    workload = workload_of("f16", (32, channels, 28, 28), 128)
    kernel = explain(ctl, tmp_path, workload, "nvidia-sm90")[-1]
    assert ("cp.async.bulk.tensor.4d" in kernel["source"]) == is_fetched


@pytest.mark.parametrize("reproducible", [False, True])
def test_winograds_method_saves_products(ctl, tmp_path, reproducible):
    workload = workload_of("f32", (8, 128, 28, 28), 128, reproducible=reproducible)
    kernels = explain(ctl, tmp_path, workload, "nvidia-sm90")
    operations = max(kernel["operations"] for kernel in kernels)
    assert operations / (2 * 8 * 128**2 * 28**2) == pytest.approx(9 if reproducible else 4, 0.01)


@pytest.mark.unsanitized
def test_winograds_method_at_odd_sizes(connection):
    """Small whole numbers are exact by either method."""
    generator = np.random.default_rng(0)
    weights = generator.integers(-9, 10, (104, 96, 3, 3)).astype("f4")
    workload = workload_of("f32", (2, 96, "high", "wide"), 104, pads=(2, 0, 0, 1))
    model = connection.load(workload, {"w": weights})
    x = generator.integers(-9, 10, (2, 96, 45, 47)).astype("f4")
    padded = np.pad(x.astype("f8"), [(0, 0), (0, 0), (2, 0), (0, 1)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))
    expected = np.einsum("nchwij,fcij->nfhw", windows, weights, optimize=True)
    np.testing.assert_array_equal(model(x), expected)
    operations = sum(kernel["operations"] for kernel in model.explain(inputs={"x": x})["kernels"])
    assert operations < 2 * expected.size * 96 * 9
