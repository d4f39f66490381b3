"""Where kernels are compiled, and what drivers are left with afterwards."""

import os
import resource
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest

import harness
from serving import DOUBLE, NEGATE, Client, query, ramp, refused, workload

ABSOLUTE = workload({"x": ["n"]}, ("Abs", "x", "y"))


def skip_unless_pocl(daemon):
    if "PoCL" not in daemon.status()["driver"]:
        pytest.skip("only PoCL has this fault")


def test_a_lone_client_waits_for_no_helper(start):
    daemon = start()
    with Client(daemon) as client:
        client.check_serving()
        assert np.array_equal(client.apply(client.load(NEGATE), ramp()), -ramp())
    assert not daemon.helpers()


@pytest.mark.concurrent
def test_a_build_beside_a_neighbour_is_a_helpers(start):
    daemon, faults = start.faulty()
    with Client(daemon) as warm, Client(daemon) as cold:
        warm.check_serving()
        (x, values), faults.hang_in_build = cold.shared(ramp()), 1
        job = cold.submit(cold.load(NEGATE), [x], [x])
        [helper] = harness.wait_until(daemon.helpers, "a helper")
        assert os.getpriority(os.PRIO_PROCESS, helper) == os.getpriority(os.PRIO_PROCESS, 0)
        warm.check_serving()
        faults.hang_in_build = 0
        cold.wait(job)
        assert np.array_equal(values, -ramp())


@pytest.mark.unsanitized
@pytest.mark.parametrize(
    ("fault", "words"), [("crash_in_build", "crashed"), ("hang_in_build", "hung")]
)
def test_a_compiler_that_fails_in_a_helper_fails_only_its_job(start, fault, words):
    daemon, faults = start.faulty()
    with Client(daemon) as warm, Client(daemon) as cold:
        warm.check_serving()
        patience = 15 if daemon.on_gpu else 2  # a GPU's helper is slow to start
        start.reload(daemon, daemon={"build_seconds": patience} if "hang" in fault else {})
        setattr(faults, fault, 1)
        with refused("device", words):
            cold.apply(cold.load(NEGATE), ramp())
        warm.check_serving()
        setattr(faults, fault, 0)
        start.reload(daemon)
        assert np.array_equal(cold.apply(cold.load(NEGATE), ramp()), -ramp())


def test_a_cached_kernel_is_loaded_while_every_compiler_is_busy(start):
    daemon, faults = start.faulty()
    with Client(daemon) as client:
        client.check_serving()
    with Client(daemon.restart()) as warm, Client(daemon) as cold:
        x, _ = cold.shared(ramp())
        warm.call("fill", destination=warm.resident(4), value=bytes(4))
        names = ["Neg", "Abs", "Floor", "Ceil"]
        many = workload({"x": ["n"]}, *((name, "x", name) for name in names), outputs=names)
        outputs = [cold.resident(4096) for _ in names]
        faults.hang_in_compile = 1
        job = cold.submit(cold.load(many | {"fuse": False}), [x], outputs)
        harness.wait_until(daemon.helpers, "a helper")
        warm.check_serving()
        faults.hang_in_compile = 0
        cold.wait(job)


@pytest.mark.concurrent
def test_background_tuning_compiles_in_a_helper_of_low_priority(start):
    """And the daemon stops without waiting for it."""
    daemon, faults = start.faulty(tune="rapid")
    with Client(daemon) as client:
        double, x = client.load(DOUBLE), client.resident(4096)
        client.run(double, [x], [x])
        faults.hang_in_compile = 1
        harness.wait_until(lambda: client.run(double, [x], [x]) or daemon.helpers(), "a helper")
        [helper], own = daemon.helpers(), os.getpriority(os.PRIO_PROCESS, 0)
        harness.wait_until(lambda: os.getpriority(os.PRIO_PROCESS, helper) > own, "its priority")
    daemon.process.terminate()
    harness.wait_until(lambda: not harness.is_alive(helper), "the helper's end")
    faults.hang_in_compile = 0
    assert daemon.wait() == 0


@pytest.mark.concurrent
def test_programs_built_ahead_tell_of_their_end_and_are_then_at_hand(tmp_path):
    command = [harness.program("test-programs"), tmp_path / "cache.db"]
    pipes = dict.fromkeys(["stdin", "stdout"], subprocess.PIPE)
    environment = harness.child_environment(tmp_path)
    for is_cached in 0, 1:
        with subprocess.Popen(command, env=environment, text=True, **pipes) as process:
            assert [process.stdout.readline() for _ in range(4)] == [
                f"sound: at hand {is_cached}, building 0, at hand 1, built 1\n",
                "broken: at hand 0, building 0, at hand 0, built 0\n",
                f"{2 - is_cached} compiled, 0 for jobs\n",
                "stop the helper\n",
            ]
            [helper] = harness.helpers_of(process.pid)
            os.kill(helper, signal.SIGSTOP)
            assert process.communicate("\n", timeout=harness.PATIENCE)[0] == "late: built 1\n"
        assert process.returncode == 0


def own_pocl_cache(folder):
    return {"POCL_CACHE_DIR": folder, "POCL_KERNEL_CACHE": None}


@pytest.mark.unsanitized
def test_pocl_keeps_files_only_of_the_programs_in_memory(start, tmp_path):
    folder = tmp_path / "pocl"
    daemon = start(daemon={"programs": 1}, environment=own_pocl_cache(folder))
    skip_unless_pocl(daemon)
    with Client(daemon) as neighbour:
        neighbour.check_serving()
        for description, expected in (NEGATE, -ramp()), (ABSOLUTE, ramp()), (NEGATE, -ramp()):
            with Client(daemon) as client:
                assert np.array_equal(client.apply(client.load(description), ramp()), expected)
    harness.wait_until(lambda: daemon.status()["programs"] == 1, "programs to be dropped")
    harness.wait_until(lambda: len(list(folder.rglob("*.so"))) == 1, "their files to go")
    helpers = daemon.helpers()
    daemon.kill()
    harness.wait_until(lambda: not any(map(harness.is_alive, helpers)), "the helpers' end")
    with Client(daemon.start()) as client:
        client.check_serving()
        assert client.status()["compiles"] == 0
    daemon.stop()
    assert not list(folder.iterdir())


@pytest.mark.unsanitized
def test_pocl_without_room_for_its_files(start, tmp_path):
    """A limit on the size of files stands in for the disk, which a test cannot fill."""
    (tmp_path / "a file").touch()
    environment = own_pocl_cache(tmp_path / "a file/pocl") | {"TMPDIR": tmp_path}
    daemon = start(environment=environment, wrapper=["sh", "-c", 'trap "" XFSZ; exec "$@"', "sh"])
    skip_unless_pocl(daemon)
    assert "PoCL cannot write its cache" in daemon.log and "Not a directory" in daemon.log
    with Client(daemon) as client:
        client.check_serving()
        limits = resource.prlimit(daemon.pid, resource.RLIMIT_FSIZE, (2**20, -1))
        with refused("system", f"PoCL cannot write its cache in {tmp_path}"):
            client.apply(client.load(NEGATE), ramp())
        client.check_serving()
        resource.prlimit(daemon.pid, resource.RLIMIT_FSIZE, limits)
        assert np.array_equal(client.apply(client.load(NEGATE), ramp()), -ramp())


@pytest.mark.unsanitized
def test_kernels_are_refused_before_pocl_has_used_up_the_mappings(start):
    most = int(Path("/proc/sys/vm/max_map_count").read_text())
    daemon, faults = start.faulty()
    skip_unless_pocl(daemon)
    with Client(daemon) as client:
        faults.leaked_mappings = most // 2
        client.check_serving()
        client.call("tune", workload=client.load(DOUBLE), dimensions={"n": 4096}, level="rapid")
        assert client.status()["compiles"] == 1 and "vm.max_map_count" in daemon.log
        faults.leaked_mappings = most // 2 - most // 16
        assert np.array_equal(client.apply(client.load(NEGATE), ramp()), -ramp())
        with refused("memory", "vm.max_map_count"):
            client.apply(client.load(ABSOLUTE), ramp())
        client.check_serving()


def test_a_device_of_opencl_1_2_is_given_that_language_whatever_its_extensions(start):
    daemon, _ = start.faulty("--target", "portable", faults={"old_subgroups": 1})
    with Client(daemon) as client:
        client.check_serving()
    [(options,)] = query(daemon.cache, "SELECT options FROM kernels")
    assert options.startswith("-cl-std=CL1.2")
