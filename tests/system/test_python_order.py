"""Ordinary arrays in Python: jobs on them keep their order, and none loses meaning on the way."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpufuse
from serving import AFFINE
from test_python import LOOKUP, Foreign, X, Y, paused, refused

pytestmark = pytest.mark.unsanitized


@pytest.fixture
def affine(connection):
    return connection.load(AFFINE)


def zeros(count=100):
    return np.zeros(count, np.float32)


@pytest.mark.parametrize(
    "seen",
    [lambda y: y, lambda y: y[::-1], lambda y: y[30:], Foreign, lambda y: memoryview(y)],
    ids=["itself", "reversed", "part", "dlpack", "buffer"],
)
def test_a_job_reads_what_an_earlier_one_writes(daemon, affine, seen):
    with daemon.connect() as other:
        for second in affine, other.load(AFFINE):
            y = zeros()
            affine.submit({"x": X}, {"y": y})
            expected = seen(Y)
            expected = np.from_dlpack(expected) if seen is Foreign else np.asarray(expected)
            assert_array_equal(second(seen(y)), 2 * expected + 1)


def test_other_readers_wait_too(connection, affine):
    def copied(y):
        tensor = connection.resident([100])
        tensor.copy_from(y)
        return tensor.numpy()

    for read in (
        copied,
        lambda y: connection.upload(y).numpy(),
        lambda y: connection.share([y]).array[0],
        lambda y: connection.load(LOOKUP, {"table": y})(np.arange(100)),
    ):
        y = zeros()
        affine.submit({"x": X}, {"y": y})
        assert_array_equal(read(y), Y)


def test_random_jobs_on_views_of_one_array(connection, affine):
    random = np.random.default_rng(0)
    for actual in X.copy(), connection.share(X).array:
        expected = X.copy()
        aliases = actual, np.from_dlpack(actual)
        for _ in range(60):
            source, target = (slice(at, at + 20) for at in random.integers(0, 80, 2))
            reader, writer = (aliases[at] for at in random.integers(0, 2, 2))
            affine.submit({"x": reader[source]}, {"y": writer[target]})
            expected[target] = 2 * expected[source] + 1
        connection.sync()
        assert_array_equal(actual, expected)


def test_shared_memory_in_a_layout_that_cannot_be_bound(connection, affine):
    tensor, result = connection.shared([100]), zeros()
    swapped = tensor.array.view(">f4")
    affine.submit({"x": X}, {"y": swapped})
    assert_array_equal(tensor.numpy().view(">f4"), Y)
    tensor.fill(0)
    affine.run({"x": swapped}, {"y": result})
    assert_array_equal(result, zeros() + 1)


def test_outputs_are_written_however_the_end_is_learnt(connection, affine):
    def poll(job):
        while not job.done():
            pass

    later = connection.resident([1])
    for learn in poll, lambda _: connection.sync(), lambda _: later.fill(0).wait():
        y = zeros()
        job = affine.submit({"x": X}, {"y": y})
        learn(job)
        assert_array_equal(y, Y)
        y[...] = 7
        assert job.wait()["y"] is y and (y == 7).all()


def test_the_last_writer_wins_and_inputs_are_taken_at_once(daemon, affine):
    affine(X)
    x, y = X.copy(), zeros()
    with paused(daemon):
        first = affine.submit({"x": x}, {"y": y})
        x += 1
        second = affine.submit({"x": x}, {"y": y})
        x += 1
    second.wait(), first.wait()
    assert_array_equal(y, Y + 2)


def test_a_failure_reaches_the_reader_or_the_sync(connection, affine):
    lookup, y = connection.load(LOOKUP, {"table": Y}), zeros(1)
    lookup.submit({"at": [100]}, {"found": y})
    with refused("index", "job that was to write"):
        affine(y)
    with refused("index", "index"):
        connection.sync()
    with refused("index", "index"):
        lookup.run({"at": [100]}, {"found": y})
    assert_array_equal(affine(y), [1])
    connection.sync()


def test_outputs_that_cannot_be_written_are_refused(connection):
    model, y = connection.load(AFFINE | {"outputs": ["y", "t"]}), zeros(150)
    with refused("invalid", "overlaps"):
        model.submit({"x": X}, {"y": y[:100], "t": y[50:]})
    with refused("invalid", "read-only"):
        model.submit({"x": X}, {"y": np.broadcast_to(y[0], 100)})
    with refused("invalid", "masked"):
        model.submit({"x": X}, {"y": np.ma.array(zeros())})


class Metres(np.ndarray):
    def __array_ufunc__(self, *_, **__):
        return NotImplemented


def test_arrays_that_mean_more_than_their_elements(connection, affine, tmp_path):
    fuse = gpufuse.fuse(connection=connection)
    for value, words in (np.ma.masked_less(X, 3), "lose its mask"), (X.view(Metres), "Metres"):
        for use in (
            affine,
            connection.share,
            connection.upload,
            lambda value: connection.share([[value]]),
            lambda value: connection.load(LOOKUP, {"table": value}),
            fuse(lambda x: x + 1),
            lambda value: fuse(lambda x: gpufuse.ops.add(x, value))(X),
        ):
            with refused("unsupported", words):
                use(value)
    with refused("unsupported", "matrix"):
        fuse(lambda x: x * x)(X.reshape(10, 10).view(np.matrix))
    np.save(tmp_path / "x.npy", X)
    for harmless in np.ma.array(X), np.load(tmp_path / "x.npy", "r"):
        assert_array_equal(affine(harmless), Y)


def test_each_use_of_a_captured_array_has_its_value_then(connection):
    def function(x):
        scale, offsets = np.ones(100, np.float32), [1.0]
        y = x * scale + x * scale + offsets
        scale += 2
        offsets[0] = 5.0
        return y * scale + offsets

    assert_array_equal(gpufuse.fuse(connection=connection)(function)(X), function(X))


# Shapes that change


def count_calls(monkeypatch):
    names, call = [], gpufuse._native.call
    monkeypatch.setattr(gpufuse._native, "call", lambda *all: names.append(all[0]) or call(*all))
    return names


def test_a_new_shape_costs_one_request(affine, monkeypatch):
    for count in range(64, 80, 4):
        affine(X[:count])
    names = count_calls(monkeypatch)
    for count in range(80, 100, 4):
        assert_array_equal(affine(X[:count]), Y[:count], strict=True)
    assert names == ["submit_parts"] * 5


def test_shapes_that_only_seemed_to_follow_the_inputs(connection):
    ops = [{"op": "Slice", "in": ["x", [0], [80]], "out": ["y"]}]
    model = connection.load(AFFINE | {"ops": ops})
    for count in 64, 68, 72, 76, 80, 84, 88, 64, 84:
        assert_array_equal(model(X[:count]), X[: min(count, 80)], strict=True)
    connection.sync()


def test_all_of_a_models_shapes_are_remembered():
    shapes = gpufuse._shapes.OutputShapes()
    for batch in range(1, 65):
        for length in range(1, 513):
            shapes.learn((batch, length), [(batch, length // 2)])
    assert len(shapes.known) == 64 * 512 and shapes.guess((1, 600)) is None
