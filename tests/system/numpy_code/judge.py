"""Runs a function with NumPy and with `jit`, and compares all that a caller could see."""

import copy
import warnings

import numpy as np

import gpufuse
import reference
from reference.values import NUMPY, Value


class Paper:
    """Stands in for a connection. It works a workload out with the reference, with no kernel."""

    _generation = 0

    def load(self, workload, constants):
        return PaperModel(workload, constants)


class PaperModel:
    def __init__(self, workload, constants):
        self.workload, self.constants = workload, constants

    def run(self, inputs, outputs=None):
        arrays = dict(inputs | self.constants)
        scope = {name: Value.exactly(array, given=True) for name, array in arrays.items()}
        for op in self.workload["ops"]:
            try:
                results = reference.apply(op, scope)
            except IndexError as error:
                raise gpufuse.Error(str(error)) from None
            for name, value in results.items():
                arrays[name] = value.data.astype(NUMPY[value.dtype])
                scope[name] = Value.exactly(arrays[name], given=True)
        for name, given in (outputs or {}).items():
            assert (given.dtype, given.shape) == (arrays[name].dtype, arrays[name].shape)
            given[...] = arrays[name]
        return {name: arrays[name] for name in self.workload["outputs"]}


def assert_same(actual, expected, ulps):
    """The ulps are those of the largest element. With 0, even the signs of zeros must agree."""
    assert type(actual) is type(expected), (type(actual), type(expected))
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        actual, expected = list(actual.values()), list(expected.values())
    if isinstance(expected, tuple | list):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair, ulps)
    elif not isinstance(expected, np.ndarray | np.generic):
        assert actual == expected
    elif expected.dtype.kind not in "fc" or not ulps:
        np.testing.assert_array_equal(actual, expected, strict=True)
        if expected.dtype.kind == "f":
            np.testing.assert_array_equal(*(np.signbit(x) & (x == 0) for x in (actual, expected)))
    else:
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        largest = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
        error = ulps * float(np.finfo(expected.dtype).eps)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=error * largest)


def sharing(results, arguments):
    """Which arrays share memory with which."""
    results = results if isinstance(results, tuple | list) else [results]
    arrays = [each for each in (*results, *arguments) if isinstance(each, np.ndarray)]
    return [(a is b, np.shares_memory(a, b)) for a in arrays for b in arrays[-len(arguments) :]]


def compare(jitted, *arguments, ulps=16):
    """Results, writes to the arguments, aliasing, or else the kind of error. Returns that error."""
    ours, theirs = copy.deepcopy(arguments), copy.deepcopy(arguments)
    with warnings.catch_warnings(action="ignore"):
        try:
            expected = jitted.__wrapped__(*theirs)
        except (ArithmeticError, IndexError, TypeError, ValueError) as error:
            kinds = (ArithmeticError, IndexError, TypeError, ValueError)
            try:
                jitted(*ours)
            except tuple(kind for kind in kinds if isinstance(error, kind)):
                return error
            raise AssertionError(f"NumPy refuses this: {error!r}") from None
        actual = jitted(*ours)
        assert_same(actual, expected, ulps)
        assert_same(ours, theirs, ulps)
    assert sharing(actual, ours) == sharing(expected, theirs)
    return None
