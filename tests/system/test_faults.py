"""Whatever fails or dies, clients get an error, nothing leaks, and the next start is sound."""

import itertools
import time
from contextlib import suppress

import numpy as np
import pytest

import harness
import soak
import wire
from serving import (
    BIASED,
    DOUBLE,
    LOOKUP,
    NEGATE,
    Client,
    check_serving,
    jam,
    query,
    ramp,
    refused,
    resident_kib,
    status_of,
)

KEEP_NOTHING = {"programs": 0, "idle_seconds": 0, "pool_size": 0}


def whole_job(daemon):
    """From connecting to leaving, through weights, views, staging, the cache and the fault word."""
    with Client(daemon) as client:
        biased, lookup = client.load_with(BIASED, bias=ramp()), client.load(LOOKUP)
        (x, _), (y, result), between = (
            client.shared(ramp()),
            client.shared(ramp(2)),
            client.resident(4096),
        )
        at, _ = client.shared(np.array([7, 4095]))
        assert client.call("shapes", workload=biased, inputs=[x])["shapes"] == [[4096]]
        jobs = [client.submit(biased, [x], [between]), client.submit(lookup, [between, at], [y])]
        for job in jobs:
            client.wait(job)
        assert list(result) == [14, 8190]


def is_at_rest(daemon, faults, objects):
    """`objects` are those that it started with. They leave out programs, since one that warms up a
    GPU's compiler comes and goes in its own time."""
    status = status_of(daemon)
    held = sum(status[key] for key in ("device_bytes", "pool_bytes", "programs", "plans"))
    held += abs(faults.programs)
    return held == 0 and status["clients"] == 1 and objects in (None, faults.objects)


@pytest.mark.parametrize(
    ("count", "fault"), [("allocations", "failing_allocation"), ("calls", "failing_call")]
)
@pytest.mark.parametrize("sm", [0, 70], ids=["as it is", "as a GPU"])
def test_the_nth_fails_for_every_n(start, count, fault, sm):
    settings = {"daemon": KEEP_NOTHING, "faults": {"nvidia_sm": sm}}
    daemon, faults = start.faulty("--target", "portable", **settings)
    status_of(daemon)  # it answers once its device is set up
    objects, failures = faults.objects, 0
    whole_job(daemon)
    harness.wait_until(lambda: is_at_rest(daemon, faults, objects), "the first job's end", 20)
    for n in itertools.count(1):
        setattr(faults, fault, target := getattr(faults, count) + n)
        try:
            whole_job(daemon)
        except wire.Refused as refusal:
            assert refusal.code in ("memory", "device"), f"at {n}: {refusal}"
            failures += 1
        except ConnectionError:
            assert daemon.running and count == "allocations", f"at {n}"
        setattr(faults, fault, 0)
        if getattr(faults, count) < target:
            break
        harness.wait_until(
            lambda: is_at_rest(daemon, faults, objects), f"all to be freed at {n}", 20
        )
    print(f"{n} {count}, of which {failures} failed the job")
    assert failures > 20
    whole_job(daemon)


def test_a_kernel_that_fails_to_build_fails_its_job_and_is_tried_again(start):
    daemon, faults = start.faulty()
    with Client(daemon) as client:
        double, x = client.load(DOUBLE), client.resident(4096)
        faults.failing_call = faults.calls + 2
        with refused("device", "building a kernel"):
            client.run(double, [x], [x])
        assert "failed:" in daemon.log
        client.check_serving()


def test_a_lost_device_fails_every_job_and_the_daemon_exits(start):
    daemon, faults = start.faulty()
    with Client(daemon) as client, Client(daemon) as other:
        x = other.resident(4)
        jobs = {
            client: jam(client, faults),
            other: other.send("fill", destination=x, value=bytes(4)),
        }
        other.status()
        faults.lost = 1
        for each, job in jobs.items():
            with refused("device"):
                each.wait(job)
    assert daemon.wait() == 1 and "device was lost" in daemon.log


@pytest.mark.parametrize("fault", ["stalled", "hang_in_build", "crash_in_build", "crash_in_launch"])
def test_a_kernel_that_brought_the_daemon_down_does_not_again(start, fault):
    daemon, faults = start.faulty(daemon={"hang_seconds": 1} if fault == "stalled" else {})
    with Client(daemon) as client:
        client.check_serving()
        negate, x, y = client.load(NEGATE), client.resident(4096), client.resident(4096)
        if fault == "hang_in_build":
            start.reload(daemon, daemon={"build_seconds": 1})
        setattr(faults, fault, 1)
        with pytest.raises(ConnectionError) if "crash" in fault else refused("device", "hung"):
            client.run(negate, [x], [y])
    assert daemon.wait() != 0
    setattr(faults, fault, 0)
    start.configure()
    with Client(daemon.start()) as client:
        with refused("device", "quarantine"):
            client.apply(client.load(NEGATE), ramp())
        client.check_serving()


def test_a_slice_that_waits_for_a_hung_build_is_not_blamed(start):
    daemon, faults = start.faulty()
    with Client(daemon) as client, Client(daemon) as other:
        double, x = client.load(DOUBLE), client.resident(2**25)
        negate, y = other.load(NEGATE), other.resident(4096)
        client.run(double, [x], [x])
        start.reload(daemon, daemon={"hang_seconds": 2, "build_seconds": 5, "assistants": 0})
        faults.hang_in_build = faults.stalled = 1
        other.submit(negate, [y], [y])
        with refused("device", "the driver's compiler has hung"):
            client.run(double, [x], [x])
    assert daemon.wait() != 0


def test_a_driver_that_compiles_at_the_first_launch_is_not_hung(start):
    daemon, faults = start.faulty(daemon={"hang_seconds": 1})
    faults.launches, faults.hang_in_launch = 0, 1
    with Client(daemon) as client:
        x, values = client.shared(ramp())
        job = client.submit(client.load(DOUBLE), [x], [x])
        harness.wait_until(lambda: faults.launches, "the launch")
        time.sleep(3.5)
        faults.hang_in_launch = 0
        client.wait(job)
    assert np.array_equal(values, 2 * ramp())
    assert not daemon.cache.with_name("cache.db.quarantine").exists()


@pytest.mark.parametrize("fault", ["stalled", "crash_in_launch"])
def test_a_kernel_that_has_run_well_is_in_quarantine_only_at_the_size_that_failed(start, fault):
    daemon, faults = start.faulty(daemon={"hang_seconds": 1})
    with Client(daemon) as client:
        client.check_serving()
        double, x, y = client.load(DOUBLE), client.resident(32768), client.resident(32768)
        client.run(client.load(NEGATE), [x], [y])  # no copy is left to go before the kernel
        setattr(faults, fault, 1)
        with pytest.raises(ConnectionError) if "crash" in fault else refused("device", "hung"):
            client.run(double, [x], [y])
    assert daemon.wait() != 0
    setattr(faults, fault, 0)
    with Client(daemon.start()) as client:
        for _ in range(2):
            client.check_serving()
            with refused("device", "at this size"):
                client.apply(client.load(DOUBLE), ramp(32768))


def test_a_long_job_is_no_hang(start):
    daemon = start(daemon={"hang_seconds": 1})
    with Client(daemon) as client:
        double, x = client.load(DOUBLE), client.resident(2**22)
        while client.status()["uptime_s"] < 4:
            client.wait([client.submit(double, [x], [x]) for _ in range(50)][-1])
        client.check_serving()


def test_a_killed_daemon_leaves_no_client_waiting_and_blames_no_kernel(start):
    daemon, faults = start.faulty()
    with daemon.connect() as connection, Client(daemon) as client:
        x = connection.share(ramp())
        binding = connection.load(DOUBLE).bind({"x": x}, {"y": connection.shared([4096])})
        jam(client, faults)
        job = binding.submit()
        daemon.kill()
        with pytest.raises(Exception, match="connection"):
            job.wait()
        faults.stalled = 0
        daemon.start()
        connection.reconnect()
        assert np.array_equal(connection.load(DOUBLE)(x=x), 2 * ramp())
    assert query(daemon.cache, "PRAGMA integrity_check") == [("ok",)]


@pytest.mark.concurrent
def test_a_client_that_leaves_at_any_moment_leaves_nothing(start):
    daemon, faults = start.faulty("--target", "portable", daemon=KEEP_NOTHING)
    for steps in range(8):
        with Client(daemon) as client:
            biased, (x, _) = client.load_with(BIASED, bias=ramp()), client.shared(ramp())
            y = client.resident(4096)
            requests = [
                {"type": "submit", "workload": biased, "inputs": [x], "outputs": [y]},
                {"type": "tensor_create", "dtype": "f32", "shape": [2**20]},
                {"type": "copy", "source": y, "destination": x},
                {"type": "explain", "workload": biased},
                {"type": "trace", "duration_ms": 10**6},
                {"type": "tensor_offer", "tensor": y},
                {"type": "tune", "workload": biased},
            ]
            for request in requests[:steps]:
                client.send(**request)
            with suppress(OSError):
                client.socket.sendall(b"\x09\0\0")
        harness.wait_until(lambda: is_at_rest(daemon, faults, None), f"rest after {steps} steps")


@pytest.mark.unsanitized
def test_a_thousand_rounds_of_connect_run_and_leave(start):
    daemon = start()

    def after(rounds):
        for _ in range(rounds):
            check_serving(daemon)
        daemon.check_descriptors()
        return resident_kib(daemon), len(daemon.descriptors())

    (memory, descriptors), (later_memory, later_descriptors) = after(200), after(1000)
    assert later_memory < memory + 2048 and later_descriptors <= descriptors + 1


@pytest.mark.unsanitized
def test_an_idle_client_costs_under_64_kib(start):
    daemon = start()
    before = check_serving(daemon) and resident_kib(daemon)
    clients = [Client(daemon) for _ in range(256)]
    for client in clients:
        client.status()
    each = (resident_kib(daemon) - before) / len(clients)
    for client in clients:
        client.__exit__()
    print(f"{each:.1f} KiB each")
    assert each < 64


@pytest.mark.concurrent
def test_a_short_soak(start):
    figures = soak.kill_clients(start(tune="rapid"), clients=4, jobs=3000, seconds_between=0.05)
    assert figures["jobs"] >= 3000 and figures["kills"] > 0


@pytest.mark.unsanitized
def test_kills_during_cache_writes(start):
    assert soak.kill_daemon(start(), kills=5)["writes"] >= 5
