"""The decorator that traces a Python function into one workload."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gpufuse
from gpufuse import ops

pytestmark = pytest.mark.unsanitized

X, A, B = np.random.default_rng(0).standard_normal((3, 6, 32), np.float32)


@pytest.fixture
def fuse(connection):
    return gpufuse.fuse(connection=connection)


def test_gelu_is_one_kernel_on_the_default_connection(start_daemon, monkeypatch):
    daemon = start_daemon()
    monkeypatch.setenv("GPUFUSE_SOCKET", str(daemon.socket))

    @gpufuse.fuse
    def layer(x, a, b):
        return ops.gelu(x * a + b)

    t = X.astype(float) * A[0] + B[0]
    expected = t * (1 + np.vectorize(math.erf)(t / math.sqrt(2))) / 2
    assert_allclose(layer(X, A[0], b=B[0]), expected, atol=1e-6)
    model = layer.model(X, A[0], B[0])
    assert len(model.explain(inputs={"x": X, "a": A[0], "b": B[0]})["kernels"]) == 1

    daemon.restart()
    with pytest.raises(gpufuse.Error):
        layer(X, A[0], B[0])
    assert_allclose(layer(X, A[0], B[0]), expected, atol=1e-6)
    daemon.stop()


def test_numpy_code_traces_as_it_stands(fuse):
    def function(x, y):
        centred = x - x.mean(-1, keepdims=True)
        scores = np.tanh(centred @ (y / 8 + A).T)
        return 1 - abs(scores), (scores > 0) & ~(scores >= 0.5) & (scores != 2)

    for actual, expected in zip(fuse(function)(X, B), function(X, B), strict=True):
        assert_allclose(actual, expected, atol=1e-5, strict=True)


def test_one_trace_serves_every_size_but_not_every_number(fuse):
    traced = []

    @fuse
    def scale(x, factor=2):
        traced.append(factor)
        return x * factor

    for x, factor in (X, 2), (X[:3], 2), (X, 3), (X, 2):
        assert_array_equal(scale(x, factor), x * factor)
    assert traced == [2, 3]


def test_tensors_choose_the_connection(connection):
    double = gpufuse.fuse(lambda x: x * 2)
    assert_array_equal(double(connection.upload(X)), X * 2)


def test_attributes_and_several_results(fuse):
    left, right = fuse(lambda x: ops.split(x, axis=1, num_outputs=2, results=2))(X)
    assert_array_equal(np.hstack([left, right]), X)


@pytest.mark.parametrize(
    ("function", "error", "text"),
    [
        (lambda x: x if x > 0 else -x, TypeError, "no truth yet"),
        (lambda x: np.sort(x), TypeError, "no elements yet"),
        (lambda x: 3, gpufuse.Error, "must return an expression"),
        (lambda x: ops.Gellu(x), gpufuse.Error, "Gellu.*Gelu"),
        (lambda x: ops.softmax(x, axes=1), gpufuse.Error, "axes.*axis"),
    ],
)
def test_mistakes_are_named(fuse, function, error, text):
    with pytest.raises(error, match=text):
        fuse(function)(X)
