"""The Python package: models, tensors and jobs. Most tests share one kernel, y = 2x + 1."""

import asyncio
import gc
import json
import os
import pickle
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpufuse
from harness import wait_until
from serving import AFFINE

pytestmark = pytest.mark.unsanitized

LOOKUP = {
    "version": 1,
    "inputs": [{"name": "at", "dtype": "i64", "shape": ["n"]}],
    "constants": [{"name": "table", "dtype": "f32", "shape": [100]}],
    "ops": [{"op": "Gather", "in": ["table", "at"], "out": ["found"]}],
    "outputs": ["found"],
}
X = np.arange(100, dtype=np.float32)
Y = 2 * X + 1


@pytest.fixture
def affine(connection):
    return connection.load(AFFINE)


@contextmanager
def refused(code, text):
    with pytest.raises(gpufuse.Error, match=text) as caught:
        yield
    assert caught.value.code == code


@contextmanager
def paused(daemon):
    """Nothing that is submitted meanwhile can end."""
    daemon.process.send_signal(signal.SIGSTOP)
    os.waitpid(daemon.pid, os.WUNTRACED)
    try:
        yield
    finally:
        daemon.process.send_signal(signal.SIGCONT)


class Foreign:
    """Another library's array, which offers nothing but DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


# Models


@pytest.mark.parametrize(
    "given",
    [X, X.tolist(), X.astype(">f4"), np.repeat(X, 3)[::3], X[::-1].copy()[::-1], Foreign(X)],
    ids=["array", "list", "big-endian", "strided", "reversed", "dlpack"],
)
def test_any_array_goes_in(affine, given):
    assert_array_equal(affine(x=given), Y, strict=True)
    assert_array_equal(affine(given), Y, strict=True)


def test_results_outlive_later_jobs_and_the_connection(daemon):
    with daemon.connect() as connection:
        model = connection.load(AFFINE)
        results = [model(X[:n] + n) for n in (100, 0, 100, 64)]
    for n, result in zip((100, 0, 100, 64), results):
        assert_array_equal(result, Y[:n] + 2 * n)


def test_ports_shapes_and_plan(affine):
    assert affine.inputs == (gpufuse.Port("x", np.dtype("f4"), ("n",)),)
    assert affine.outputs == (gpufuse.Port("y", np.dtype("f4"), None),)
    assert affine.output_shapes({"x": X}) == {"y": (100,)}
    for plan in affine.explain({"n": 100}, source=True), affine.explain(inputs={"x": X}):
        assert [kernel["ops"] for kernel in plan["kernels"]] == [["Mul", "Add"]]
    assert "kernel" in affine.explain({"n": 1}, source=True)["kernels"][0]["source"]


def test_several_outputs_come_by_name(connection):
    results = connection.load(AFFINE | {"outputs": ["y", "t"]})(X)
    assert list(results) == ["y", "t"]
    assert_array_equal(results["y"], Y)
    assert_array_equal(results["t"], 2 * X)


def test_an_input_that_sets_a_shape_is_read_for_each_job(connection):
    shape = {"name": "shape", "dtype": "i64", "shape": [2]}
    ops = [{"op": "Reshape", "in": ["x", "shape"], "out": ["y"]}]
    model = connection.load(AFFINE | {"inputs": [*AFFINE["inputs"], shape], "ops": ops})
    assert [port.sets_shape for port in model.inputs] == [False, True]
    for wanted in [4, 25], [25, 4]:
        assert_array_equal(model(X, wanted), X.reshape(wanted), strict=True)


def test_files_and_published_names(daemon, connection, tmp_path):
    (tmp_path / "lookup.json").write_text(json.dumps(LOOKUP))
    connection.load(tmp_path / "lookup.json", {"table": Y}).publish("python-lookup")
    with daemon.connect() as other:
        assert_array_equal(other.load("@python-lookup")([3, -1]), Y[[3, -1]])
        other.unpublish("python-lookup")
    with refused("not_found", "python-lookup"):
        connection.load("@python-lookup")


def test_tune_reports_each_kernel(start_daemon):
    with start_daemon().connect() as connection:
        model = connection.load(AFFINE)
        [kernel] = model.tune({"n": 100}, level="rapid")
        assert kernel["kind"] == "map" and kernel["after_us"] > 0
        assert_array_equal(model(X), Y)


def test_mistakes_are_named(connection, affine, tmp_path):
    with refused("invalid", 'no input "z"; the inputs are x'):
        affine(z=X)
    with refused("invalid", "nothing was given for the input x"):
        affine()
    with refused("invalid", "given twice"):
        affine(X, x=X)
    with refused("invalid", "input 'x' is f64, but f32 was expected"):
        affine(X.astype(float))
    with refused("unsupported", "complex64"):
        affine(X.astype(np.complex64))
    with pytest.raises(gpufuse.Error, match="Reluu.*Relu"):
        connection.load(AFFINE | {"ops": [{"op": "Reluu", "in": ["x"], "out": ["y"]}]})
    with pytest.raises(gpufuse.Error, match="table"):
        connection.load(LOOKUP)
    with pytest.raises(gpufuse.Error, match="absent.onnx.*No such file"):
        connection.load(tmp_path / "absent.onnx")
    with refused("connection", "absent.sock"):
        gpufuse.connect(tmp_path / "absent.sock")
    assert_array_equal(affine(X), Y)


def test_a_failed_job_spoils_no_later_one(connection):
    model = connection.load(LOOKUP, {"table": Y})
    with refused("invalid", "i64 cannot hold"):
        model([0.5])
    with refused("index", "index"):
        model([100])
    assert_array_equal(model([99]), Y[[99]])


def test_errors_cross_processes():
    error = pickle.loads(pickle.dumps(gpufuse.Error("too many", "limit")))
    assert (str(error), error.code) == ("too many", "limit")


# Tensors


def test_shared_arrays_are_bound_with_no_copy(daemon, connection, affine):
    x, y = connection.shared([100]).array, connection.shared([2, 100]).array
    affine(X)
    with paused(daemon):
        job = affine.submit({"x": x}, {"y": y[1]})
        x[...] = X  # a copy would have been taken by now
    assert np.shares_memory(job.wait()["y"], y)
    assert_array_equal(y, [0 * Y, Y])


def test_an_array_keeps_its_memory(daemon):
    with daemon.connect() as connection:
        array = connection.share(X).array[10:]
    gc.collect()
    assert_array_equal(array, X[10:])


def test_outputs_may_be_any_writable_array(affine):
    plain, foreign = np.zeros(200, np.float32), np.zeros(100, np.float32)
    affine.run({"x": X}, {"y": plain[::2]})
    affine.run({"x": X}, {"y": Foreign(foreign)})
    assert_array_equal(plain.reshape(100, 2).T, [Y, 0 * Y])
    assert_array_equal(foreign, Y)


def test_resident_tensors_chain(connection, affine):
    first, second = connection.upload(X), connection.resident([100])
    affine.submit({"x": first}, {"y": second})
    affine.bind({"x": second}, {"y": first}).submit()
    assert_array_equal(first.numpy(), 2 * Y + 1)
    with refused("invalid", "no memory on the host"):
        np.from_dlpack(first)


def test_views_index_as_numpy_does(connection):
    expected = X.reshape(4, 5, 5)
    shared = connection.share(expected)
    for index in np.s_[1], np.s_[..., ::-2], np.s_[1:3, None, 4], np.s_[2, 2, 2], np.s_[3:3]:
        assert_array_equal(shared[index].array, expected[index], strict=True)
    assert_array_equal(shared.transpose(2, 0, 1)[1:].array, expected.transpose(2, 0, 1)[1:])
    resident = connection.upload(expected)
    resident[1].fill(7)
    assert_array_equal(resident[:2, 0].numpy(), [expected[0, 0], [7] * 5])
    with pytest.raises(gpufuse.Error):
        shared.view([101])
    with pytest.raises(IndexError):
        shared[[0, 1]]


def test_dlpack_shares_memory(connection):
    tensor = connection.share(X)
    assert np.shares_memory(np.from_dlpack(tensor), tensor.array)


@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint64, np.float16, ml_dtypes.bfloat16])
def test_types_come_back(connection, dtype):
    assert_array_equal(connection.upload(X.astype(dtype)).numpy(), X.astype(dtype), strict=True)


def test_a_resident_tensor_changes_hands(daemon, connection):
    ticket = connection.upload(X).offer()
    with daemon.connect() as other:
        assert_array_equal(other.accept(ticket).numpy(), X)


def test_dropped_objects_give_their_memory_back(start_daemon):
    with start_daemon().connect() as connection:
        tensor = connection.resident([1 << 20])
        assert connection.status()["device_bytes"] >= 4 << 20
        del tensor
        wait_until(lambda: connection.status()["device_bytes"] == 0, "the tensor's release")


# Jobs


def test_jobs_are_asynchronous(daemon, affine):
    affine(X)
    with paused(daemon):
        jobs = [affine.submit({"x": X})]
        assert not jobs[0].done()
        with pytest.raises(TimeoutError):
            jobs[0].wait(0.01)
    jobs += [affine.submit({"x": X + i}) for i in range(1, 40)]
    for i, job in reversed(list(enumerate(jobs))):
        assert_array_equal(job.wait()["y"], Y + 2 * i)


def test_jobs_can_be_awaited(affine):
    async def all_at_once():
        return await asyncio.gather(*(affine.submit({"x": X + i}) for i in range(8)))

    for i, outputs in enumerate(asyncio.run(all_at_once())):
        assert_array_equal(outputs["y"], Y + 2 * i)


def test_waiting_releases_the_gil(daemon, connection):
    """The main thread must run to wake the daemon, while the other is inside one C call."""
    waiter = threading.Thread(target=connection.status)
    with paused(daemon):
        waiter.start()
        waiter.join(0.05)
        assert waiter.is_alive()
    waiter.join()


def test_threads_share_a_model(affine):
    with ThreadPoolExecutor(8) as pool:
        for i, result in enumerate(pool.map(lambda i: affine(X + i), range(200))):
            assert_array_equal(result, Y + 2 * i)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_connection_does_not_cross_a_fork(daemon, affine):
    affine(X)
    if (child := os.fork()) == 0:
        try:
            with refused("connection", "fork"):
                affine(X)
            assert_array_equal(daemon.connect().load(AFFINE)(X), Y)
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert_array_equal(affine(X), Y)
    with pytest.raises(TypeError, match="belongs to its process"):
        pickle.dumps(affine._handle)


def test_after_a_restart(start_daemon):
    daemon = start_daemon()
    with daemon.connect() as connection:
        model, x = connection.load(AFFINE), connection.share(X)
        model(X)
        daemon.kill()
        with refused("connection", "connection|daemon"):
            model(x)
        daemon.start()
        connection.reconnect()
        with refused("stale", "connection"):
            model(x)
        assert_array_equal(connection.load(AFFINE)(x), Y)
    with refused("stale", "closed"):
        connection.status()
