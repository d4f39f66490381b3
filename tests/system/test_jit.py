"""`jit` as a whole: programs, calls, residence, retracing and refusals."""

import collections
import dataclasses
import itertools
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import gpufuse
import harness
from numpy_code import idioms
from numpy_code.judge import Paper, assert_same, compare
from numpy_code.programs import assert_agree, programs

pytestmark = pytest.mark.unsanitized

X, Y = np.random.default_rng(0).standard_normal((2, 6, 4), np.float32)
PROGRAMS = programs(0.005)


@pytest.fixture
def jit(connection):
    return gpufuse.jit(connection=connection)


@pytest.fixture
def on_paper():
    return gpufuse.jit(connection=Paper())


def run_example(daemon, *words):
    environment = {"GPUFUSE_SOCKET": daemon.socket, "PYTHONPATH": harness.ROOT / "client/python"}
    return harness.run([sys.executable, *words], daemon.directory, environment=environment).stdout


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_runs_with_only_the_decorator_added(connection, name):
    function, make = PROGRAMS[name]
    given = make()
    resident = [connection.upload(each) if np.ndim(each) else each for each in given]
    actual, expected = gpufuse.jit(function)(*resident), function(*given)
    assert_agree(*((resident[0], given[0]) if expected is None else (actual, expected)))


def test_the_examples(daemon, tmp_path):
    run_example(daemon, harness.ROOT / "examples/heat.py", tmp_path / "heat.png")
    picture = np.asarray(Image.open(tmp_path / "heat.png"))
    assert picture.shape == (256, 256, 3) and picture.max() == 255 and picture[0, 0].max() < 9
    printed = run_example(daemon, harness.ROOT / "examples/k_means.py")
    assert printed == f"{np.array([[-4.0, 0], [0, 5], [4, 0]])}\n"


@pytest.mark.parametrize(
    "start",
    [
        "x[i > 0].mean",
        "x[::2, ::-2] =",
        "x[k], ",
        "x[k] = 1",
        "h = x.astype",
        "np.pad(x, 1)",
        "u / 255.0",
    ],
)
def test_a_sample_of_idioms_on_the_device(jit, start):
    texts = idioms.INDEXING, idioms.WRITING, idioms.TYPES, idioms.FUNCTIONS
    (line,) = (line for line in idioms.lines(*texts) if line.startswith(start))
    assert compare(jit(idioms.function_of(line)), *idioms.arguments(0, 4, 5)) is None


def test_one_trace_serves_all_sizes_and_floats_that_python_does_not_look_at(on_paper):
    ticks = itertools.count()

    @on_paper
    def function(x, dt, repeats=1):
        next(ticks)
        rows, columns = x.shape
        z = np.zeros((rows + 1, columns), x.dtype)
        z[1:] = x * (dt / 2) / len(x)
        return (z if dt < 5 else -z).reshape(-1)[: rows * columns // 2] * repeats

    counts = []
    for given in (
        (X, 0.1),
        (X[:3], 0.7),
        (X[:4, :3].copy()[1:], 2.5),
        (X, 6.0),
        (X, 0.1, 2),
        (Y, 0.2),
    ):
        before, actual = next(ticks), function(*given)
        counts.append(next(ticks) - before - 1)
        assert_same(actual, function.__wrapped__(*given), 2)
    assert counts == [1, 0, 0, 1, 1, 0]


def test_what_a_function_captures_may_change(on_paper):
    weights, settings = np.ones(4, np.float32), {"gain": 2.0}

    def helper(x):
        return x * settings["gain"]

    function = on_paper(lambda x: helper(x) + weights + offset)
    for offset in 1, 2:  # noqa: B007
        assert compare(function, X) is None
        weights[1] += 1
        assert compare(function, X) is None
        settings["gain"] += 1
        assert compare(function, X) is None


def test_random_numbers_are_drawn_anew_and_are_those_of_numpy(on_paper):
    def noisy(x, generator):
        seeded = np.random.default_rng(3).uniform(size=4)
        return x[x > generator.random()].sum() + generator.normal(0, 2, x.shape) + seeded

    jitted, ours, theirs = on_paper(noisy), np.random.default_rng(1), np.random.default_rng(1)
    for x in X, Y, X[:2]:
        assert_same(jitted(x, ours), noisy(x, theirs), 2**30)
    for draw in lambda x: x + np.random.rand(4), lambda x: x + np.random.default_rng().random(4):
        jitted = on_paper(draw)
        assert (jitted(X) != jitted(X)).all()


def test_nested_arguments_and_methods(on_paper):
    Pair = collections.namedtuple("Pair", "low high")

    @dataclasses.dataclass
    class Particle:
        place: np.ndarray
        time: float = 0.0

        def force(self):
            force = np.zeros(self.place.shape)
            force[1:] = -self.place[1:]
            return force

        @on_paper
        def step(self, history, settings):
            self.place = self.place + settings["dt"] * self.force()
            self.time += settings["dt"]
            history.append(self.place.sum())
            return Pair(self.place.min(), {"self": self})

    ours, theirs, histories = Particle(X), Particle(X), ([], [])
    for dt in 0.5, 0.25, 0.125:
        actual = ours.step(histories[0], {"dt": dt})
        expected = Particle.step.__wrapped__(theirs, histories[1], {"dt": dt})
        assert type(actual) is Pair and actual.high["self"] is ours
        assert_same(
            (actual.low, vars(ours), histories[0]), (expected.low, vars(theirs), histories[1]), 8
        )


def test_group_sums_of_f32_have_the_precision_of_f64_in_every_group(on_paper):
    groups = [
        [3e38, 3e38, 1e30],
        [1e-44, 3e-40],
        [1, 1e-6, -0.5],
        [],
        [np.inf, 1],
        [-np.inf, -np.inf],
    ]
    groups += [[np.inf, -np.inf], [np.nan, np.inf], [0, 0], [0.1] * 9]
    places, weights = np.repeat(range(10), list(map(len, groups))), np.hstack(groups).astype("f4")
    actual = on_paper(lambda *given: np.bincount(*given))(places, weights)
    assert_allclose(actual, np.bincount(places, weights), rtol=1e-15, strict=True)


def test_aliased_arguments(on_paper):
    @on_paper
    def double(source, out):
        out += source
        return source.sum()

    x = X.copy()
    assert_allclose(double(x, x), 2 * X.sum(), 1e-6)
    with pytest.raises(gpufuse.Error, match="overlaps"):
        double(x[1:], x[:-1])


def test_a_wrong_assumption_leaves_the_arguments_alone(jit):
    @jit
    def tally(groups, total):
        total += 1
        return np.bincount(groups, minlength=3)

    for groups in [0, 1, 1], [0, 4, 1], [2, 2, 2], [-1, 0, 0]:
        compare(tally, np.array(groups), np.zeros(3))


def test_functions_operators_and_small_models_fuse_into_one_job(connection, jit):
    workload = {
        "version": 1,
        "inputs": [{"name": "x", "dtype": "f32", "shape": ["rows", 4]}],
        "constants": [{"name": "b", "dtype": "f32", "shape": [4]}],
        "ops": [{"op": "Add", "in": ["x", "b"], "out": ["y"]}],
        "outputs": ["y"],
    }
    model, inner = connection.load(workload, {"b": Y[0]}), jit(lambda x: x / 2)
    fused = gpufuse.fuse(lambda x, scale: x * scale)
    outer = jit(lambda x: gpufuse.ops.relu(fused(model(inner(x)), 3))[1:] + 1)
    for x in X, X[:3]:
        jobs = connection.status()["jobs"]
        assert_allclose(outer(x), np.maximum((x / 2 + Y[0]) * 3, 0)[1:] + 1, 1e-6)
        assert connection.status()["jobs"] == jobs + 1
    joined, inputs = outer.model(X)
    assert len(joined.explain(inputs=inputs)["kernels"]) == 1

    model.publish("jit-test")
    model = connection.load("@jit-test")  # whose graph only the daemon has
    assert_allclose(outer(X), np.maximum((X / 2 + Y[0]) * 3, 0)[1:] + 1, 1e-6)
    connection.unpublish("jit-test")


def test_resident_results_are_never_reused_while_they_are_held(connection):
    step = gpufuse.jit(lambda x, dt: x + dt)
    x, held = connection.upload(X), {}
    for count in range(1, 30):
        x = step(x, 1.0)
        assert isinstance(x, gpufuse.Tensor) and not x.is_shared
        if count % 7 == 0:
            held[count] = x[1:]
        if count == 10:
            x = connection.accept(x.offer())
    for count, view in held.items():
        assert_allclose(view, X[1:] + count, 1e-6)


def test_a_repeated_resident_call_still_sees_what_changes(connection):
    gain = 1.0

    @gpufuse.jit
    def add(total, x, sign=1.0):
        total += sign * gain * x

    total, x, expected = connection.upload(X), connection.upload(Y), X.copy()
    for gain, sign in [(1.0, 1.0)] * 4 + [(2.0, 1.0)] * 4 + [(2.0, -1.0)] * 4:
        add(total, x, sign=sign)
        expected += sign * gain * Y
    add(total, total, sign=-1.0)
    assert_allclose(total, -expected, atol=1e-5)

    look_up = gpufuse.jit(lambda x, rows: x[rows])
    for row in 0, 1, 2, 3:
        assert_array_equal(look_up(x, connection.upload(np.array([row]))), Y[[row]])
    with pytest.raises(IndexError):
        look_up(x, connection.upload(np.array([6])))
    assert_array_equal(look_up(x, connection.upload(np.array([5]))), Y[5:])


def test_resident_views_and_scalars(connection):
    def function(x):
        x[0] = 1
        return x.T[1:], x.max()

    resident, x = connection.upload(X), X.copy()
    (view, most), expected = gpufuse.jit(function)(resident), function(x)
    assert_same((view.numpy(), most), expected, 0)
    resident.fill(5).wait()
    assert_array_equal(view, 5)


def branch(x):
    return x if x.sum() > 0 else -x


def write_outside(x):
    np.add(x, 1, out=Y)


def write_an_unsure_view(x):
    x.T.reshape(-1)[0] = 1


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (branch, "cannot branch.*np.where"),
        (lambda x: np.linalg.svd(x), "np.linalg.svd: "),
        (lambda x: np.arctan(x * 1j), "np.arctan: "),
        (lambda x: np.sort(x, order="a"), "np.sort: .*order"),
        (lambda x: x.view("i4"), "ndarray.view"),
        (lambda x: float(x[0, 0]), "Python number"),
        (lambda x: x.astype(str), "no type for"),
        (write_an_unsure_view, r"\.copy\(\)"),
    ],
)
def test_a_refusal_names_the_call_and_the_line(on_paper, function, words):
    with pytest.raises(gpufuse.Error, match=rf"{words}.*\n  at .*test_jit.py:\d+: .*x"):
        on_paper(function)(X)


def test_a_captured_array_is_not_written(on_paper):
    with pytest.raises(ValueError, match="captured"):
        on_paper(write_outside)(X)


def test_an_index_out_of_range_is_raised_at_its_line(jit):
    def look_up(x, rows):
        return x[rows]

    jitted = jit(look_up)
    assert_array_equal(jitted(X, np.array([1, -6])), X[[1, 0]])
    with pytest.raises(
        IndexError, match="index 6 is out of bounds for axis 0 with size 6"
    ) as raised:
        jitted(X, np.array([1, 6]))
    assert "look_up" in [entry.name for entry in raised.traceback]


def test_a_device_without_f64_is_named():
    class Lacking(Paper):
        def load(self, workload, constants):
            if "f64" in repr(workload):
                raise gpufuse.Error("this device has no f64", "unsupported")
            return super().load(workload, constants)

    jit = gpufuse.jit(connection=Lacking())
    assert compare(jit(lambda x, t: x * (t / 3) + x.mean()), X, 0.1) is None
    with pytest.raises(gpufuse.Error, match=r"no f64.*float32\n  at .*/ 255"):
        jit(lambda u: u / 255)(np.arange(3, dtype="u1"))


SCIPY = """
import numpy as np, gpufuse
from scipy import fft, integrate, special, stats
from scipy.cluster.vq import whiten
from numpy_code.judge import Paper, compare

def standard(x):
    xp = x.__array_namespace__()
    return xp.concat([xp.astype(x, xp.float64), xp.ones(x.shape, device=x.device)]).mT

for function in (
    standard, special.softmax, special.log_softmax, special.logsumexp, stats.zscore, stats.gmean,
    stats.skew, integrate.trapezoid, integrate.cumulative_trapezoid, fft.rfft, whiten,
):
    x = np.random.default_rng(0).uniform(1, 2, (5, 4))
    assert compare(gpufuse.jit(lambda x: function(x), connection=Paper()), x, ulps=256) is None
"""


def test_functions_of_scipy_that_follow_the_array_api(tmp_path):
    paths = f"{harness.ROOT}/client/python:{harness.ROOT}/tests/system"
    environment = {"SCIPY_ARRAY_API": "1", "PYTHONPATH": paths}
    harness.run([sys.executable, "-c", SCIPY], tmp_path, environment=environment)
