"""`jit` against NumPy, on every ufunc and type and on expressions drawn at random."""

import warnings

import numpy as np
import pytest

import gpufuse
from numpy_code import expressions
from numpy_code.expressions import EXACT, LACKING, TYPES, UFUNCS, edges
from numpy_code.judge import Paper, assert_same, compare

pytestmark = [pytest.mark.unsanitized, pytest.mark.filterwarnings("ignore::RuntimeWarning")]


def operands(ufunc, dtypes):
    """Every pair of edges, but for those where NumPy's answer is an error or the machine's whim."""
    arrays = [edges(dtype) for dtype in dtypes]
    if ufunc is np.power and all(dtype.kind != "f" for dtype in dtypes):
        arrays[1] = arrays[1][arrays[1] >= 0]
    if ufunc is np.reciprocal and dtypes[0].kind != "f":
        arrays[0] = arrays[0][arrays[0] != 0]
    return [each.ravel() for each in np.meshgrid(*arrays)]


def assert_close(name, actual, expected):
    for ours, theirs in zip(
        *((each,) if type(each) is not tuple else each for each in (actual, expected))
    ):
        if name in EXACT or theirs.dtype.kind != "f":
            assert_same(ours, theirs, 0)
            continue
        info = np.finfo(theirs.dtype)
        floor = float(info.eps if name.startswith("logaddexp") else info.smallest_normal)
        options = {"rtol": 8 * float(info.eps), "atol": floor, "strict": True, "err_msg": name}
        np.testing.assert_allclose(ours, theirs, **options)


def has_loop(ufunc, dtypes):
    try:
        return bool(ufunc.resolve_dtypes((*dtypes, *[None] * ufunc.nout)))
    except TypeError:
        return False


@pytest.mark.parametrize("name", sorted(set(UFUNCS) - LACKING))
def test_a_ufunc_at_the_edges_of_its_types(name):
    ufunc, random = getattr(np, name), np.random.default_rng(0)
    jitted = gpufuse.jit(lambda *given: ufunc(*given), connection=Paper())
    mixed = [random.choice(TYPES, ufunc.nin) for _ in range(8 * (ufunc.nin - 1))]
    for dtypes in [[dtype] * ufunc.nin for dtype in TYPES] + mixed:
        given = operands(ufunc, dtypes)
        if has_loop(ufunc, dtypes):
            assert_close(name, jitted(*given), ufunc(*given))
        else:
            with pytest.raises(TypeError):
                jitted(*given)


@pytest.mark.parametrize("code", ["f4", "f8", "i2"])
@pytest.mark.parametrize("count", [1, 2])
def test_the_ufuncs_on_the_device(connection, code, count):
    dtypes = [np.dtype(code)] * count
    ufuncs = [getattr(np, name) for name in sorted(set(UFUNCS) - LACKING - {"gcd", "lcm"})]
    ufuncs = [u for u in ufuncs if u.nin == count and has_loop(u, dtypes)]
    ufuncs = [u for u in ufuncs if code != "i2" or u.__name__ in EXACT]
    given = operands(None, dtypes)
    results = gpufuse.jit(lambda *x: [u(*x) for u in ufuncs], connection=connection)(*given)
    for ufunc, actual in zip(ufuncs, results):
        assert_close(ufunc.__name__, actual, ufunc(*given))


@pytest.mark.parametrize("code", ["f4", "f8"])
def test_the_logarithm_of_a_whole_power_is_whole(connection, code):
    n = np.arange(-30, 31)
    both = gpufuse.jit(lambda x, y: (np.log2(x), np.log10(y)), connection=connection)
    assert_same(both((2.0**n).astype(code), (10.0**n).astype(code)), (n.astype(code),) * 2, 0)


def draw_types(random):
    return random.choice(TYPES, 3), random.integers(0, 4, 3)


@pytest.mark.parametrize("seed", range(10))
def test_random_expressions(seed):
    random, errors = np.random.default_rng(seed), []
    for _ in range(100):
        text, types = expressions.expression(random, random.integers(1, 5)), draw_types(random)
        jitted = gpufuse.jit(expressions.function_of(text), connection=Paper())
        for _ in range(3):  # through the same trace, where its guards allow
            given = expressions.arguments(random, *types)
            try:
                errors.append(compare(jitted, *given, ulps=0))
            except Exception as failure:
                failure.add_note(f"{text} of {given}")
                raise
    assert errors.count(None) > len(errors) / 3


@pytest.mark.parametrize("seed", range(2))
def test_random_expressions_on_the_device(connection, seed):
    random, texts = np.random.default_rng(100 + seed), []
    given = expressions.arguments(random, random.choice(TYPES, 3), [2, 1, 2])
    while len(texts) < 12:
        text = expressions.expression(random, 3)
        with warnings.catch_warnings(action="ignore"):
            try:
                expressions.function_of(text)(*given)
            except (ArithmeticError, IndexError, TypeError, ValueError):
                continue
        texts.append(text)
    jitted = gpufuse.jit(expressions.function_of(*texts), connection=connection)
    assert compare(jitted, *given, ulps=0) is None
