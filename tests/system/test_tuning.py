"""The two tiers, the tuner, and the choice of a matrix step."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import harness
from graphs.graph import Graph
from serving import DOUBLE, Client, check_serving, query, ramp, refused, scaled, status_of, workload

TUNINGS = "SELECT count(*) FROM tunings"


def tune(client, handle, **dimensions):
    return client.call("tune", workload=handle, dimensions=dimensions, level="rapid")["kernels"]


def wait_for_tuner(daemon):
    harness.wait_until(lambda: status_of(daemon)["background_tunings"] == 0, "the tuner")


def test_a_new_shape_or_scalar_costs_no_compile(start):
    with Client(start()) as client:
        for factor, count in (3.0, 4096), (5.0, 4096), (0.25, 8192):
            result = client.apply(client.load(scaled(factor)), ramp(count))
            assert np.array_equal(result, factor * ramp(count))
        assert client.status()["compiles"] == 1


@pytest.mark.concurrent
@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="a compile helper needs a second core")
@pytest.mark.parametrize("killed", [False, True], ids=["left alone", "killed"])
def test_helpers_help_with_many_builds_and_then_leave(start, tmp_path, killed):
    functions = {"Abs": abs, "Neg": np.negative, "Floor": np.floor, "Ceil": np.ceil}
    functions |= {"Sign": np.sign, "Round": np.round, "Exp": np.exp, "Tanh": np.tanh}
    ops = [(name, "x", name) for name in functions]
    separate = workload({"x": [64]}, *ops, outputs=list(functions), fuse=False)
    x = ramp(64) / 7 - 4
    cold = dict.fromkeys(["POCL_CACHE_DIR", "CUDA_CACHE_PATH"], tmp_path)
    daemon, _ = start.faulty(environment=cold | {"GPUFUSE_DRIVERS": "first:second"})
    with daemon.connect() as connection, ThreadPoolExecutor(1) as pool:
        results = pool.submit(connection.load(separate).run, {"x": x})
        helpers = harness.wait_until(daemon.helpers, "a compile helper")
        if killed:
            os.kill(helpers[0], signal.SIGKILL)
        for name, function in functions.items():
            assert np.allclose(results.result()[name], function(x))
        assert connection.status()["compiles"] == len(functions)
    harness.wait_until(lambda: not daemon.helpers(), "the helpers to leave")
    assert killed or "did not start" not in daemon.log


@pytest.mark.concurrent
def test_clients_that_come_and_go_make_a_shape_hot(start):
    daemon = start(tune="rapid", daemon={"hot_jobs": 3})
    assert [check_serving(daemon)["compiles"] for _ in range(2)] == [1, 1]
    check_serving(daemon)
    wait_for_tuner(daemon)
    assert query(daemon.cache, TUNINGS) == [(1,)]
    status = check_serving(daemon)
    assert status["compiles"] > status["foreground_compiles"] == 1
    assert check_serving(daemon.restart())["compiles"] == 0


@pytest.mark.concurrent
def test_a_job_in_place_runs_once_while_the_tuner_works(start):
    daemon = start(tune="rapid", daemon={"hot_jobs": 1})
    with Client(daemon) as client:
        double, (x, array) = client.load(DOUBLE), client.shared(ramp())

        def doubled_once():
            array[:] = ramp()
            client.run(double, [x], [x])
            assert np.array_equal(array, 2 * ramp())
            return client.status()["background_tunings"] == 0

        harness.wait_until(doubled_once, "the tuner")
        assert doubled_once() and query(daemon.cache, TUNINGS) == [(1,)]


def test_a_tuned_kernel_writes_nothing_past_757_rows(start):
    rows = workload({"x": ["n", 3]}, ("Neg", "x", "y"))
    with Client(start("--target", "portable")) as client:
        negate, values = client.load(rows), ramp(757 * 3).reshape(757, 3)
        [kernel] = tune(client, negate, n=757)
        assert kernel["after_us"] > 0 and client.progress[0]["done"] < client.progress[0]["total"]
        y = client.upload(np.full((800, 3), 7, np.float32))
        client.run(negate, [client.upload(values)], [{"tensor": y, "shape": [757, 3]}])
        assert np.array_equal(client.download(y, 800, 3), np.r_[-values, np.full((43, 3), 7)])


def test_columns_fewer_than_a_vector_can_be_tuned(check):
    g = Graph()
    g.ReduceMean(g.random("f32", 5001, 2), [0])
    check(g, tune="rapid")


def test_a_reproducible_workload_keeps_its_bits(start):
    sums = workload({"x": [7, 3001]}, ("Softmax", "x", "y"), reproducible=True)
    values = np.random.default_rng(0).normal(size=(7, 3001)).astype(np.float32)
    with Client(start()) as client:
        handle = client.load(sums)
        before = client.apply(handle, values)
        tune(client, handle)
        assert client.apply(handle, values).tobytes() == before.tobytes()


def test_a_fast_candidate_that_is_wrong_is_passed_over(start):
    daemon, faults = start.faulty()
    with Client(daemon) as client:
        client.check_serving()
        faults.idle_builds = 1
        [kernel] = tune(client, client.load(DOUBLE), n=4096)
        client.check_serving()
    assert "disagrees" in daemon.log and kernel["after_us"] == kernel["before_us"]
    assert query(daemon.cache, TUNINGS) == [(0,)]


def test_work_groups_too_large_for_a_kernel_give_way_to_smaller(start):
    daemon, faults = start.faulty("--target", "portable")
    with Client(daemon) as client:
        double = client.load(DOUBLE)
        plan = client.call("explain", workload=double, dimensions={"n": 2**16})["plan"]
        faults.largest_group = plan["kernels"][0]["local_size"] - 1
        assert np.array_equal(client.apply(double, ramp(2**16)), 2 * ramp(2**16))


@pytest.mark.concurrent
def test_tuning_keeps_to_the_quota_and_ends_with_its_client(start):
    daemon, faults = start.faulty(connection={"device_memory": "1M"})
    with Client(daemon) as client:
        double = client.load(DOUBLE)
        with refused("limit", "device_memory"):
            tune(client, double, n=2**20)
        before, faults.stalled = faults.calls, 1
        client.send("tune", workload=double, dimensions={"n": 4096}, level="exhaustive")
        harness.wait_until(lambda: faults.calls > before, "the tuning to start")
    harness.wait_until(lambda: status_of(daemon)["clients"] == 1, "the client to leave")
    faults.stalled = 0
    harness.wait_until(lambda: status_of(daemon)["device_bytes"] == 0, "the tuning to end")
    assert query(daemon.cache, TUNINGS) == [(0,)]


def test_a_matrix_step_that_fails_its_test_is_not_used_or_tried_again(start):
    """The driver claims to be NVIDIA's, and its kernels do nothing, if they build at all."""
    daemon, _ = start.faulty("--matrix", "wgmma", faults={"nvidia_sm": 90, "idle_builds": 1})
    assert status_of(daemon)["matrix"] == "portable"
    assert "mma failed its self-test" in daemon.log and "failed before" not in daemon.log
    assert status_of(daemon.restart())["matrix"] == "portable" and "failed before" in daemon.log


@pytest.mark.parametrize("cap", ["portable", "mma", "wgmma"])
def test_the_matrix_step_can_be_capped(start, cap):
    steps, daemon = ["portable", "mma", "wgmma"], start("--matrix", cap)
    assert steps.index(status_of(daemon)["matrix"]) <= steps.index(cap)
    assert "self-test" not in daemon.log
