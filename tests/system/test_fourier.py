"""Fourier transforms, as a CPU's kernels and as a GPU's."""

import json

import numpy as np
import pytest

from graphs.graph import Graph
from test_scans import check, gpu_shaped  # noqa: F401
from test_scatters import workload


def error_of(pairs, expected):
    return np.linalg.norm(pairs @ [1, 1j] - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("dtype", "length", "most"),
    [
        ("f32", 400, 2e-7),
        ("f32", 30030, 4e-7),
        ("f64", 97, 2e-15),
        *(
            pytest.param("f32", length, 5e-7, marks=pytest.mark.lengthy)
            for length in (1, 2, 13, 1024, 1215, 1280, 8192, 9001)
        ),
    ],
)
def test_any_length_is_accurate(check, dtype, length, most):  # noqa: F811
    g = Graph()
    x = g.random(dtype, 3, length, 2)
    y = g.DFT(x)
    assert error_of(check(g)[y], np.fft.fft(g.arrays[x] @ [1, 1j])) < most


@pytest.mark.parametrize("length", [15, 16])
def test_half_a_spectrum_gives_the_signal_back(connection, length):
    g = Graph()
    x = g.random("f32", length, 5, 1)
    g.DFT(g.DFT(x, None, 0, onesided=1), length, 0, onesided=1, inverse=1)
    np.testing.assert_allclose(
        connection.load(g.case().workload)(**g.arrays), g.arrays[x], atol=1e-6
    )


def test_one_model_takes_many_lengths(connection):
    model = connection.load(workload("DFT", {"x": ("f32", ["rows", "n", 1])}, ["y"], onesided=1))
    for shape in (2, 37), (3, 53), (2, 64), (3, 59):
        x = np.random.default_rng(0).standard_normal(shape, "f4")
        assert error_of(model(x[..., None]), np.fft.rfft(x.astype(float))) < 6e-7


def test_frames_and_their_window_ride_in_the_transform(ctl, tmp_path):
    ports = {"x": ("f32", [2, 480000, 1]), "w": ("f32", [400])}
    document = workload("STFT", ports, ["y"])
    document["ops"][0]["in"] = ["x", 160, "w"]
    (tmp_path / "w.json").write_text(json.dumps(document))
    plan = json.loads(
        ctl("explain", tmp_path / "w.json", "--target", "nvidia-sm90", "--json").stdout
    )
    assert [kernel["kind"] for kernel in plan["kernels"]] == ["fourier"]
