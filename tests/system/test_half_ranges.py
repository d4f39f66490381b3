"""Each graph's own values fit f16, but a step on the way to them would not: a scaled weight, an
unscaled product, a square, a sum, an attribute."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from graphs.graph import Graph


@pytest.fixture
def run(connection):
    def run_graph(g):
        """The outputs in order, as f64."""
        case = g.case()
        constants = [port | {"data": g.arrays[port["name"]].tobytes()} for port in g.constants]
        model = connection.load(case.workload | {"constants": constants})
        results = model.run({port["name"]: g.arrays[port["name"]] for port in g.inputs})
        return [results[name].astype(float) for name in g.outputs]

    return run_graph


@pytest.mark.parametrize(("dtype", "keys"), [("f16", {}), ("f32", {"precision": "f16"})])
def test_batch_normalization_does_not_scale_the_weights(run, dtype, keys):
    g = Graph(**keys)
    for x, w, gamma, variance in (0.001, 300, 1, 0), (2000, 0.0005, 0.01, 40000):
        x, w = g.input(dtype, np.full((1, 64, 4, 4), x)), np.full((8, 64, 1, 1), w)
        statistics = [g.constant(dtype, [value] * 8) for value in (gamma, 0, 0, variance)]
        g.BatchNormalization(g.Conv(x, g.constant(dtype, w)), *statistics)
    large, small = run(g)
    assert_allclose(large, 6074, 1e-3)
    assert_allclose(small, 0.0032, 1e-3)


def test_factors_of_gemm(run):
    g = Graph()
    a, b = g.input("f16", np.full((8, 64), 1000)), g.constant("f16", np.full((64, 8), 1000))
    g.Gemm(a, b, g.constant("f16", [2**-14] * 8), alpha=1e-8, beta=1e5)
    assert_allclose(run(g)[0], 0.64 + 1e5 * 2**-14, 1e-3)


@pytest.mark.parametrize(("queries", "depth"), [(1, 16), (8, 16), (8, 160)])
def test_scale_of_attention(run, queries, depth):
    """Fused, and as the products that serve a single query or a long head."""
    g = Graph()
    q, k = np.full((1, 1, queries, depth), 4096), np.zeros((1, 1, 2, depth))
    k[:, :, 0] = 4096
    v = np.ones((1, 1, 2, depth)) * [[1], [0]]
    g.Attention(*(g.input("f16", x) for x in (q, k, v)), scale=2**-24 / depth)
    assert_allclose(run(g)[0], 1 / (1 + np.exp(-1)), 1e-3)


def test_statistics_and_sums(run):
    g = Graph()
    signs = np.resize([1.0, -1.0], (1, 1, 64))
    huge, tiny = g.input("f16", 60000 * signs), g.input("f16", 2**-20 * signs)
    one, zero, top = g.constant("f16", [1]), g.constant("f16", [0]), g.Abs(huge)
    expected = {
        g.LayerNormalization(huge, one): signs,
        g.RMSNormalization(tiny, one, epsilon=3 * 2**-40): signs / 2,
        g.InstanceNormalization(huge, one, zero): signs,
        g.BatchNormalization(tiny, one, zero, zero, zero, epsilon=2**-40): signs,
        g.ReduceL2(g.Mul(huge, 0.01)): 4800,
        g.Mean(top, top, top): 60000,
        g.AveragePool(top, kernel_shape=[4]): 60000,
        g.LeakyRelu(tiny, alpha=2.0**20): np.where(signs < 0, -1, 2**-20),
    }
    for actual, name in zip(run(g), g.outputs, strict=True):
        assert_allclose(actual, np.broadcast_to(expected[name], actual.shape), 1e-3, err_msg=name)
