"""`jit` against NumPy, idiom by idiom."""

import pytest

import gpufuse
from numpy_code import idioms
from numpy_code.judge import Paper, compare

pytestmark = pytest.mark.unsanitized

RIGHT = idioms.lines(idioms.VIEWS, idioms.INDEXING, idioms.WRITING, idioms.TYPES, idioms.FUNCTIONS)
SIZES = (4, 5), (7, 6), (3, 3)


@pytest.mark.parametrize("line", RIGHT)
def test_an_idiom_means_what_it_does_in_numpy(line):
    jitted = gpufuse.jit(idioms.function_of(line), connection=Paper())
    for seed, sizes in enumerate(SIZES):
        assert compare(jitted, *idioms.arguments(seed, *sizes)) is None


@pytest.mark.parametrize("line", idioms.lines(idioms.MISTAKES))
def test_a_mistake_raises_what_numpy_raises(line):
    jitted = gpufuse.jit(idioms.function_of(line), connection=Paper())
    assert compare(jitted, *idioms.arguments(0, *SIZES[0]))


def test_where_wraps_or_refuses_an_integer_as_the_installed_numpy_does():
    jitted = gpufuse.jit(idioms.function_of("np.where(i, u, -1)"), connection=Paper())
    refusal = compare(jitted, *idioms.arguments(0, *SIZES[0]))
    assert refusal is None or isinstance(refusal, OverflowError)
