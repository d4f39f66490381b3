"""Random operators, and the seeds of jobs."""

import json
import math

import numpy as np
import pytest

import gpufuse
from graphs.graph import Graph, tensor
from reference.draws import philox
from test_scans import check, gpu_shaped  # noqa: F401
from test_scatters import workload

NORMAL = workload("RandomNormalLike", {"x": ("f32", ["n"])}, ["y"])


def test_the_reference_has_the_published_answer_for_zeros():
    assert philox(np.zeros(1, np.uint64), 0, 0) == 0xE169C58D6627E8D5


def test_values_are_those_of_the_generator(check):  # noqa: F811
    g = Graph()
    x = g.random("f32", 7, 143)
    g.RandomUniformLike(x, dtype="f16", seed=1.0)
    g.RandomNormalLike(x, mean=3.0, scale=0.5, seed=2.0)
    g.Bernoulli(g.Sigmoid(x), dtype="bool", seed=3.0)
    g.Dropout(x, 0.25, tensor("bool", True), seed=4.0, results=2)
    check(g, most_unknown=0.01)


def test_a_seed_gives_the_same_bits_in_any_kernel_and_from_any_client(daemon, gpu_shaped, tmp_path):  # noqa: F811
    x = np.zeros(1000, "f4")
    with daemon.connect() as one, gpu_shaped.connect() as other:
        model = one.load(NORMAL)
        jobs = [model.submit({"x": x}, seed=seed) for seed in [0, 2**64 - 1, None] * 8]
        drawn = [job.wait()["y"].tobytes() for job in jobs]
        assert len({*drawn[::3]}) == len({*drawn[1::3]}) == 1 and len({*drawn}) == 10
        assert other.load(NORMAL).run({"x": x}, seed=0)["y"].tobytes() == drawn[0]
        with pytest.raises(gpufuse.Error, match="seed"):
            model.run({"x": x}, seed=-1)
    np.save(tmp_path / "x.npy", x)
    (tmp_path / "w.json").write_text(json.dumps(NORMAL))
    arguments = "-i", f"x={tmp_path}/x.npy", "-o", tmp_path, "--seed", str(2**64 - 1)
    daemon.ctl("submit", tmp_path / "w.json", *arguments)
    assert np.load(tmp_path / "y.npy").tobytes() == drawn[1]


def test_normal_values_are_normal_and_two_operators_independent(connection):
    again = {"op": "RandomNormalLike", "in": ["x"], "out": ["z"]}
    model = connection.load(NORMAL | {"ops": [*NORMAL["ops"], again], "outputs": ["y", "z"]})
    y, z = model.run({"x": np.zeros(10**6, "f4")}, seed=5).values()
    for edge in range(-4, 5):
        share = math.erfc(-edge / math.sqrt(2)) / 2
        assert abs((y < edge).mean() - share) < 4e-3 * math.sqrt(share * (1 - share))
    assert abs(np.corrcoef([y[1:], y[:-1], z[1:]]) - np.eye(3)).max() < 4e-3


def test_classes_are_drawn_by_their_weights(connection):
    ports = {"x": ("f32", [2, 5])}
    model = connection.load(workload("Multinomial", ports, ["y"], dtype="i64", sample_size=10**5))
    shares = np.array([[0, 0.1, 0.6, 0.3, 0], [0.2, 0, 0, 0.01, 0.79]])
    with np.errstate(divide="ignore"):
        drawn = model.run({"x": np.float32(np.log(shares) + 500)}, seed=1)["y"]
    found = np.array([np.bincount(row, minlength=5) for row in drawn]) / 10**5
    assert (abs(found - shares) <= 4 * np.sqrt(shares / 10**5)).all()
