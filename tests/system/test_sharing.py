"""Many clients on one device: what they share, what they cannot see, and whose turn it is."""

import json
import os
import select
import signal
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

import harness
import wire
from serving import (
    BIASED,
    DOUBLE,
    LOOKUP,
    NOBODY,
    Client,
    check_serving,
    jam_every_lane,
    needs_root,
    ramp,
    refused,
    status_of,
    workload,
)

SECRET = np.float32(1234.5)

# Weights and published workloads


@pytest.mark.concurrent
def test_one_users_processes_share_weights_and_one_prepare_stage(start):
    ops = ("Exp", "w", "e"), ("MatMul", "e", "w", "p"), ("Add", "x", "p", "y")
    prepared = workload({"x": [16, 16]}, *ops, constants={"w": [16, 16]})
    daemon, w = start(), np.eye(16, dtype=np.float32)
    with ExitStack() as stack:
        seen = set()
        for client in (stack.enter_context(Client(daemon)) for _ in range(8)):
            result = client.apply(client.load_with(prepared, w=w), w)
            np.testing.assert_allclose(result, w + np.exp(w), rtol=1e-6)
            status = client.status()
            seen.add((status["weight_bytes"], status["weight_fills"], status["compiles"]))
        assert len(seen) == 1 and status["weight_bytes"] >= w.nbytes


def test_equal_workloads_with_other_weights_stay_apart(daemon):
    with Client(daemon) as client:
        handles = {n: client.load_with(BIASED, bias=0 * ramp() + n) for n in (1, 2)}
        for n, handle in handles.items():
            assert np.array_equal(client.apply(handle, ramp()), ramp() + n)


def test_constants_must_match_and_be_sealed(daemon):
    listed = [{"name": "bias", "dtype": "f32", "shape": [4096], "offset": 0}]
    with Client(daemon) as client:
        with refused("invalid", '"bias" has no data'):
            client.load(BIASED)
        with refused("invalid", "must be f32 [4096], not f32 [64]"):
            client.load_with(BIASED, bias=ramp(64))
        with refused("invalid", 'no constant "extra"'):
            client.load_with(BIASED, bias=ramp(), extra=ramp())
        with wire.memfd(ramp().tobytes()) as file, refused("invalid", "F_SEAL_WRITE"):
            client.load(BIASED, file, constants=listed)


def leave_weights(daemon, value=0):
    with Client(daemon) as client:
        client.load_with(BIASED, bias=ramp() + value)
    harness.wait_until(lambda: status_of(daemon)["weight_bytes"] == 0, "the weights to be let go")
    return status_of(daemon)


def test_idle_weights_wait_for_the_next_worker_within_bounds(start):
    daemon = start(daemon={"idle_weights": "32K", "device_memory": "1M"})
    assert [leave_weights(daemon)["weight_fills"] for _ in range(2)] == [1, 1]
    assert [leave_weights(daemon, n)["idle_weight_bytes"] for n in (1, 2)] == [32768, 32768]
    with Client(daemon) as client:
        client.resident(2**18)
        assert client.status()["idle_weight_bytes"] == 0


@pytest.mark.concurrent
def test_idle_weights_and_the_pool_expire(start):
    daemon = start(daemon={"idle_seconds": 1})
    assert leave_weights(daemon)["weight_fills"] == 1

    def kept():
        status = status_of(daemon)
        return status["idle_weight_bytes"] + status["pool_bytes"]

    harness.wait_until(lambda: kept() == 0, "the memory to expire")


def test_a_published_workload_outlives_its_publisher_and_can_be_replaced(start):
    daemon = start()
    for value in (1, 2):
        with Client(daemon) as client:
            client.call(
                "publish", workload=client.load_with(BIASED, bias=0 * ramp() + value), name="b"
            )
    with Client(daemon) as client:
        opened = client.call("open", name="b")["workload"]
        assert client.status()["published"] == ["b"]
        client.call("unpublish", name="b")
        assert np.array_equal(client.apply(opened, ramp()), ramp() + 2)
        with refused("not_found"):
            client.call("open", name="b")


@needs_root
def test_the_configuration_publishes_for_everyone(start, tmp_path):
    (tmp_path / "double.json").write_text(json.dumps(DOUBLE))
    daemon = start(publish={"double": "double.json", "missing": "missing.json"})
    with Client(daemon, NOBODY) as client:
        opened = client.call("open", name="double")["workload"]
        assert np.array_equal(client.apply(opened, ramp()), 2 * ramp())
        with refused("not_found"):
            client.call("open", name="missing")
        with refused("denied"):
            client.call("unpublish", name="double")
        assert "missing.json" in daemon.log
        start.configure(publish={"twice": "double.json"})
        daemon.process.send_signal(signal.SIGHUP)
        harness.wait_until(lambda: client.status()["published"] == ["twice"], "the reload")


# Isolation


def test_handles_belong_to_their_connection_and_run(start):
    daemon = start()
    with Client(daemon) as owner, Client(daemon) as other:
        x, double = owner.resident(4), owner.load(DOUBLE)
        with refused("stale"):
            other.download(x, 4)
        with refused("stale"):
            other.call("workload_release", workload=double)
        with refused("stale"):
            owner.call("tensor_release", tensor=double)
    with Client(daemon.restart()) as later:
        assert later.resident(4) != x


@needs_root
def test_users_are_kept_apart(start):
    daemon = start()
    with Client(daemon, 1234) as owner, Client(daemon, NOBODY) as other, Client(daemon) as root:
        owner.call("publish", workload=owner.load_with(BIASED, bias=ramp()), name="mine")
        other.load_with(BIASED, bias=ramp())
        assert other.status()["weight_fills"] == 2
        with refused("not_found"):
            other.call("open", name="mine")
        ticket = owner.call("tensor_offer", tensor=owner.resident(4))["ticket"]
        with refused("not_found"):
            other.call("tensor_accept", ticket=ticket)
        with refused("denied"):
            other.call("cache_prune", max_bytes=0)
        with wire.memfd(b"x", wire.SEALED) as file, refused("denied"):
            other.call("cache_import", file)
        assert {each["uid"] for each in other.status()["connections"]} == {NOBODY}
        assert {each["uid"] for each in root.status()["connections"]} == {0, 1234, NOBODY}
        x = owner.resident(4)
        traces = [(client, client.send("trace", duration_ms=500)) for client in (other, root)]
        for client in (other, root):
            client.status()
        owner.call("fill", destination=x, value=bytes(4))
        assert [bool(client.wait(trace)["events"]) for client, trace in traces] == [False, True]


def test_no_client_reads_what_another_left(start):
    daemon = start("--target", "portable")

    def leave_secrets():
        with Client(daemon) as victim:
            secrets = np.full(4096, SECRET)
            for tensor in [victim.upload(secrets) for _ in range(4)]:
                victim.call("tensor_release", tensor=tensor)
            assert victim.status()["pool_bytes"] >= 4 * secrets.nbytes

    with Client(daemon) as client:
        leave_secrets()
        assert not client.download(client.resident(4090), 4090).any()
        leave_secrets()
        y, array = client.shared(0 * ramp())
        gaps = {"tensor": y, "shape": [2048], "strides": [2]}
        client.run(client.load(DOUBLE), [client.upload(ramp(2048))], [gaps])
        assert not array[1::2].any()
        table, at = client.shared(ramp(4000))[0], client.upload(np.arange(4096))
        leave_secrets()
        with refused("index"):
            client.run(client.load(LOOKUP), [table, at], [y])
        assert SECRET not in array


def test_a_label_cannot_forge_a_line_of_a_report(daemon):
    with Client(daemon, label="a\n\x1b[2Jb") as client:
        assert "a\n\x1b[2Jb" in [each["label"] for each in client.status()["connections"]]
        assert "\x1b" not in daemon.ctl("top", "--count", 1).stdout + daemon.log


# Fairness


def test_clients_that_stall_delay_no_one(start):
    daemon = start()
    with Client(daemon) as halting, Client(daemon) as deaf:
        halting.socket.sendall(wire.frame({"type": "status", "id": 1})[:11])
        requests, sent = wire.frame({"type": "status", "id": 1}) * 1000, 0
        deaf.socket.setblocking(False)
        while select.select([], [deaf.socket], [], 0.5)[1]:
            sent += deaf.socket.send(requests[sent % len(requests) :])
            assert sent < 2**24, "the daemon goes on reading a client that does not"
        check_serving(daemon)


def trace_of_equal_jobs(daemon, faults, clients, jobs):
    """Queues equal jobs on every client. Returns the trace, with each event's client by its label.

    The jobs must be long beside the head start that an idle client keeps.
    """
    count = 2**27 if daemon.on_gpu else 2**23
    work = [(c, c.load(DOUBLE), c.resident(count), c.resident(count)) for c in clients]
    for client, double, x, y in work * 3:
        client.run(double, [x], [y])
    with ExitStack() as stack, Client(daemon) as tracer:
        jam_every_lane(stack, daemon, faults)
        last = [[c.submit(double, [x], [y]) for _ in range(jobs)][-1] for c, double, x, y in work]
        for client in clients:
            client.status()
        trace = tracer.send("trace", duration_ms=10**6)
        ids = {each["id"]: each["label"] for each in tracer.status()["connections"]}
        faults.stalled = 0
        for client, job in zip(clients, last):
            client.wait(job)
        daemon.process.terminate()
        events = tracer.wait(trace)["events"]
    assert daemon.wait() == 0
    return [event | {"label": ids.get(event["connection"])} for event in events]


def test_priorities_order_one_users_clients(start):
    daemon, faults = start.faulty("--target", "portable")
    with ExitStack() as stack:
        clients = [
            stack.enter_context(Client(daemon, label=priority[0], priority=priority))
            for priority in ("low", "normal", "high")
        ]
        events = trace_of_equal_jobs(daemon, faults, clients, 5)
    assert "".join(e["label"] for e in events if e["category"] == "queue") == "hhhhhnnnnnlllll"


@needs_root
@pytest.mark.unsanitized
def test_the_device_is_shared_by_user_and_then_by_client(start):
    """One user gains nothing by three connections or a high priority."""
    daemon, faults = start.faulty("--target", "portable")
    with ExitStack() as stack:
        clients = [Client(daemon, 1234, label=label, priority="high") for label in "abc"]
        clients.append(Client(daemon, NOBODY, label="n", priority="low"))
        events = trace_of_equal_jobs(daemon, faults, [stack.enter_context(c) for c in clients], 60)
    slices = [e for e in events if e["category"] == "kernel" and e["label"] in list("abcn")]
    turns = "".join(e["label"] for e in slices).rstrip("abc")  # while both users had work
    times = Counter()
    for event in slices[: len(turns)]:
        times[event["label"]] += event["duration_us"]
    # Shares are of time, which other programs on the device can stretch for any one slice.
    slack = 2000 + 6 * max(event["duration_us"] for event in slices[: len(turns)])
    print(f"the order of service: {turns}")
    assert abs(times["a"] + times["b"] + times["c"] - times["n"]) < slack
    assert all(abs(times[label] - times["n"] / 3) < slack for label in "abc")


def test_long_launches_and_copies_are_sliced_in_company(start):
    daemon, count = start("--target", "portable"), 2**25
    with Client(daemon) as client, Client(daemon) as other:
        double, (x, array) = client.load(DOUBLE), client.shared(np.ones(count, np.float32))
        small = other.resident(4)
        client.run(double, [x], [x])
        trace = other.send("trace", duration_ms=10**6)
        other.call("fill", destination=small, value=bytes(4))
        client.run(double, [x], [x])
        daemon.process.terminate()
        events = other.wait(trace)["events"]
    assert daemon.wait() == 0 and (array == 4).all()
    assert sum(event["name"] == "upload" for event in events) > 1


@pytest.mark.unsanitized
def test_an_idle_daemon_sleeps(start):
    daemon = start()

    def wakings():
        tasks = Path(f"/proc/{daemon.pid}/task").glob("*/status")
        ours = ("gpufused", "device", "errand", "planner", "builder")
        texts = [text for text in map(Path.read_text, tasks) if text.split()[1] in ours]
        return [line for text in texts for line in text.splitlines() if "ctxt_switches" in line]

    def sleeps():
        before = wakings()
        time.sleep(1.5)
        return wakings() == before

    with Client(daemon) as client:
        client.check_serving()
        harness.wait_until(sleeps, "the daemon to fall asleep", 15)


@pytest.mark.unsanitized
def test_a_long_job_spins_no_core_of_the_daemon_or_the_client(start):
    daemon, faults = start.faulty()

    def busy_seconds():
        user, system = Path(f"/proc/{daemon.pid}/stat").read_text().split()[13:15]
        return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK") + time.thread_time()

    with daemon.connect() as connection:
        x = connection.resident([4096])
        first_run = connection.load(DOUBLE).bind({"x": x}, {"y": x})
        for _ in range(100):
            connection.sync()  # prompt replies, after which a client polls
        before, faults.stalled = faults.launches, 1
        job = first_run.submit()
        harness.wait_until(lambda: faults.launches > before, "the launch")
        time.sleep(1)  # PoCL finishes compiling at the launch
        busy = busy_seconds()
        with pytest.raises(TimeoutError):
            job.wait(timeout=2)
        assert busy_seconds() - busy < 1
        faults.stalled = 0
        job.wait()
