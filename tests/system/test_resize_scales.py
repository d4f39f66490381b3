"""An f32 scale means the fraction that its writer had in mind. Inline data is resized while
planning, so these tests build next to no kernels."""

import json
import math
from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx import parser

from graphs.graph import Graph, tensor
from reference.resize import NEAREST, coordinates

SCALES = [
    Fraction(text)
    for text in ["1/3", "0.1", "0.2", "0.4", "0.8", "1.2", "0.6", "0.7", "1.3", "2/3", "5/3", "3/7"]
]


def resized(connection, rows):
    """The joined results of Resize on 0, 1, 2..., for each length, region, scale and options."""
    ops = [
        {
            "op": "Resize",
            "in": [tensor("f32", np.arange(length)), region, [float(scale)]],
            "out": [f"part{i}"],
            "attrs": options,
        }
        for i, (length, region, scale, options) in enumerate(rows)
    ]
    join = {"op": "Concat", "in": [op["out"][0] for op in ops], "out": ["y"], "attrs": {"axis": 0}}
    return connection.load({"version": 1, "ops": [*ops, join], "outputs": ["y"]}).run({})["y"]


def test_every_third_pixel(check):
    g = Graph()
    x = g.input("f32", np.arange(900).reshape(30, 30))
    options = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    y = g.Resize(x, None, [1 / 3, 1 / 3], **options)
    assert_array_equal(check(g)[y], g.arrays[x][::3, ::3])


@pytest.mark.parametrize(
    "transformation", ["asymmetric", "half_pixel", "half_pixel_symmetric", "tf_half_pixel_for_nn"]
)
def test_ties_fall_as_the_text_says(connection, transformation):
    for mode, rounded in NEAREST.items():
        options = {"coordinate_transformation_mode": transformation, "nearest_mode": mode}
        expected = [
            rounded(place)
            for scale in SCALES
            for place in coordinates(transformation, 30, scale, math.floor(30 * scale), 0, 1)
        ]
        actual = resized(connection, [(30, None, scale, options) for scale in SCALES])
        assert_array_equal(actual, np.clip(expected, 0, 29), mode)


def test_a_region_is_read_likewise(connection):
    options = {"coordinate_transformation_mode": "tf_crop_and_resize", "nearest_mode": "floor"}
    actual = resized(connection, [(11, [0.1, 0.7], 7 / 11, options)])
    assert actual.tolist() == [1, 2, 3, 4, 5, 6, 7]


def test_a_scale_that_changes_no_size_changes_nothing(connection):
    assert resized(connection, [(5, None, 1.1, {"mode": "linear"})]).tolist() == [0, 1, 2, 3, 4]


@pytest.mark.lengthy
@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize(("scale", "lengths"), [(300, [33, 35]), (1 / 300, [9001, 9299, 9301])])
def test_a_vocoders_scales_cost_no_plan_for_a_length(start_daemon, mode, scale, lengths):
    source = parser.parse_model(f"""<ir_version: 8, opset_import: ["": 17]>
        m (float[2, n] x) => (float[2, ?] y) <float[2] scales = {{1, {scale:.10f}}}> {{
            y = Resize <mode = "{mode}"> (x, "", scales) }}""").SerializeToString()
    with start_daemon().connect() as connection:
        model = connection.load(source)
        for length in lengths:
            x = np.float32(np.arange(2 * length).reshape(2, -1) % 7)
            exact = Fraction(scale).limit_denominator(300)
            places = coordinates("half_pixel", length, exact, math.floor(length * exact), 0, 1)
            places = [NEAREST["round_prefer_floor"](p) if mode == "nearest" else p for p in places]
            expected = [np.interp(np.float64(places), np.arange(length), row) for row in x]
            assert_allclose(model(x), expected, 1e-6, 1e-6)
        assert connection.status()["plans"] == 1


@pytest.mark.lengthy
def test_tables_count_once_towards_their_limit(ctl, tmp_path):
    """These indices and weights are over half of it."""
    resize = {"op": "Resize", "in": ["x", None, None, [5_000_011]], "out": ["y"]}
    workload = {
        "version": 1,
        "inputs": [{"name": "x", "dtype": "f32", "shape": [1009]}],
        "ops": [resize | {"attrs": {"mode": "linear"}}],
        "outputs": ["y"],
    }
    (tmp_path / "w.json").write_text(json.dumps(workload))
    assert "[5000011]" in ctl("explain", tmp_path / "w.json", "--target", "portable").stdout
