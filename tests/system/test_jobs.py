"""Tensors, views, copies and the order of jobs, both in place and staged through the device."""

import fcntl
import mmap
import struct

import numpy as np
import pytest

import harness
import wire
from serving import DOUBLE, Client, jam, ramp, refused, view, workload

TWO = workload({"x": ["a", "b"]}, ("Neg", "x", "y"), ("Abs", "x", "z"), outputs=["y", "z"])


@pytest.fixture(scope="module", params=[(), ("--target", "portable")], ids=["own", "staged"])
def either_daemon(request):
    """On a CPU, only a daemon with another target copies shared tensors as a GPU's does."""
    with harness.Daemon(*request.param) as daemon:
        yield daemon


@pytest.fixture
def client(either_daemon):
    with Client(either_daemon) as client:
        yield client


def test_unsealed_or_foreign_memory_is_refused(client, tmp_path):
    with wire.memfd(bytes(64), seals=0) as file, refused("invalid", "F_SEAL_SHRINK"):
        client.call("tensor_share", file, dtype="f32", shape=[16])
    with open(tmp_path / "plain", "w+b") as file, refused("invalid", "memfd"):
        client.call("tensor_share", file, dtype="f32", shape=[0])
    with wire.memfd(bytes(64), wire.SEALED) as file, refused("system", "writing"):
        client.call("tensor_share", file, dtype="f32", shape=[16])
    with refused("invalid", "no descriptor"):
        client.call("tensor_share", dtype="f32", shape=[16])


@pytest.mark.parametrize("offset", [2**64 - 8, 2**63, 52, 2])
def test_a_tensor_must_lie_in_its_memfd(client, offset):
    with wire.memfd(bytes(64)) as file, refused("invalid", "does not fit"):
        client.call("tensor_share", file, dtype="f32", shape=[4], offset=offset)


@pytest.mark.parametrize(
    "fields",
    [
        {"offset": 2**64 - 8, "shape": [4]},
        {"shape": [17]},
        {"shape": [4], "strides": [-1]},
        {"shape": [5], "strides": [2**62]},
        {"shape": [3], "strides": [-(2**63)]},
    ],
)
def test_a_view_must_lie_in_its_tensor(client, fields):
    x = client.resident(16)
    with refused("invalid", "outside"):
        client.call("fill", destination={"tensor": x} | fields, value=bytes(4))


def test_a_tensor_released_while_its_job_runs_lasts(client):
    (x, _), (y, result) = client.shared(ramp(2**20)), client.shared(0 * ramp(2**20))
    double = client.load(DOUBLE)
    job = client.submit(double, [x], [y])
    client.send("tensor_release", tensor=x)
    client.send("tensor_release", tensor=y)
    client.send("workload_release", workload=double)
    client.wait(job)
    assert np.array_equal(result, 2 * ramp(2**20))
    with refused("stale"):
        client.run(double, [x], [y])


@pytest.mark.concurrent
def test_copies_and_fills_agree_with_numpy(client):
    """Random views of one shared and one resident tensor, overlapping or not, all pipelined."""
    dice, size = np.random.default_rng(1), 200
    shared, array = client.shared(ramp(size))
    handles, mirrors = [shared, client.upload(-ramp(size))], [ramp(size), -ramp(size)]

    def pick(count):
        which, step = dice.integers(2), int(dice.choice([1, 1, 1, -3]))
        lowest = int(dice.integers(size - count * abs(step)))
        first = lowest + (count - 1) * max(-step, 0)
        return view(handles[which], [count], first, [step]), which, first + step * np.arange(count)

    jobs = []
    for _ in range(60):
        (source, a, read), (target, b, written) = pick(40), pick(40)
        if dice.random() < 0.3:
            mirrors[b][written] = value = float(dice.integers(3))
            jobs.append(client.send("fill", destination=target, value=struct.pack("f", value)))
        else:
            mirrors[b][written] = mirrors[a][read]
            jobs.append(client.send("copy", source=source, destination=target))
    for job in jobs:
        client.wait(job)
    assert np.array_equal(array, mirrors[0])
    assert np.array_equal(client.download(handles[1], size), mirrors[1])


def test_empty_tensors_can_be_copied_filled_and_run(client):
    with wire.memfd(b"") as file:
        x = client.call("tensor_share", file, dtype="f32", shape=[0])["tensor"]
    y, before = client.resident(0), client.status()["failed_jobs"]
    client.call("copy", source=x, destination=y)
    client.call("fill", destination=x, value=b"1234")
    client.run(client.load(DOUBLE), [x], [y])
    assert client.status()["failed_jobs"] == before


def test_two_tensors_of_one_memfd_are_known_to_overlap(client):
    with wire.memfd(ramp(5000).tobytes(), fcntl.F_SEAL_SHRINK) as file:
        array = np.frombuffer(mmap.mmap(file.fileno(), 0), np.float32)
        x, y = (
            client.call("tensor_share", file, dtype="f32", shape=[4096], offset=offset)["tensor"]
            for offset in (0, 64)
        )
    client.run(client.load(DOUBLE), [x], [y])
    assert np.array_equal(array, np.r_[ramp(16), 2 * ramp(), ramp(5000)[4112:]])


def test_outputs_may_interleave_but_not_overlap(client):
    two, values = client.load(TWO), ramp(32).reshape(8, 4) - 9
    x, (both, array) = client.upload(values), client.shared(np.full((8, 9), 7, np.float32))
    left = view(both, [8, 4], 0, [9, 1])
    client.run(two, [x], [left, view(both, [8, 4], 4, [9, 1])])
    assert np.array_equal(array, np.c_[-values, abs(values), [7] * 8])
    with refused("invalid", 'outputs "y" and "z" overlap'):
        client.run(two, [x], [left, view(both, [8, 4], 3, [9, 1])])
    with refused("invalid", "overlap itself"):
        client.run(two, [x], [view(both, [8, 4], 0, [3, 1]), client.resident(8, 4)])


def test_an_output_of_the_wrong_shape_is_refused_even_with_a_plan_at_hand(client):
    double, x = client.load(DOUBLE), client.resident(64)
    client.run(double, [x], [client.resident(64)])
    for wrong in client.resident(63), client.resident(8, 8), client.resident(64, dtype="u8"):
        with refused("invalid", "y"):
            client.run(double, [x], [wrong])


@pytest.mark.concurrent
def test_a_shape_is_read_after_the_job_that_writes_it(client):
    expand = client.load(workload({"x": [1], "to": ("i64", [1])}, ("Expand", "x", "to", "y")))
    x, size = client.upload(ramp(1) + 3), client.resident(1, dtype="i64")
    for count in (5, 9):
        y, source = client.resident(count), client.upload(np.array([count]))
        client.send("copy", source=source, destination=size)
        asked = client.send("shapes", workload=expand, inputs=[x, size])
        client.run(expand, [x, size], [y])
        assert client.wait(asked)["shapes"] == [[count]]
        assert (client.download(y, count) == 3).all()


@pytest.mark.concurrent
@pytest.mark.parametrize("spin", [0, 1000])
def test_a_gpus_way_of_pinning_polling_and_napping(start, spin):
    settings = {"daemon": {"spin_microseconds": spin}, "faults": {"nvidia_sm": 70}}
    with Client(start.faulty("--target", "portable", **settings)[0]) as client:
        double = client.load(DOUBLE)
        for count in (64, 2**22):
            x, array = client.shared(ramp(count))
            client.wait([client.submit(double, [x], [x]) for _ in range(8)][-1])
            assert np.array_equal(array, 256 * ramp(count))


@pytest.mark.deadline(60)
def test_an_error_that_a_timer_sends_does_not_wait_for_the_next_event(start):
    """As a GPU's loop stops polling, the timer that ends an error's delay is already due."""
    with Client(start.faulty("--target", "portable", faults={"nvidia_sm": 70})[0]) as client:
        y, _ = client.shared(ramp(64))
        for _ in range(100):
            with refused("stale"):
                client.call("copy", source=12345, destination=y)


@pytest.mark.concurrent
def test_waiting_jobs_can_be_cancelled_or_miss_their_deadline(start):
    daemon, faults = start.faulty()
    with Client(daemon) as client:
        double, x = client.load(DOUBLE), client.upload(ramp(64))
        a, b, c = (client.resident(64) for _ in range(3))
        started = jam(client, faults)
        cancelled, late = (
            client.submit(double, [x], [a]),
            client.submit(double, [x], [b], deadline_ms=20),
        )
        reader = client.submit(double, [a], [a])
        patient = client.submit(double, [x], [c], deadline_ms=10**6)
        sync = client.send("sync")
        for job in (cancelled, started, 999):
            client.call("cancel", job=job)
        with refused("cancelled"):
            client.wait(cancelled)
        with refused("deadline"):
            client.wait(late)
        assert not client.replies
        faults.stalled = 0
        client.wait(sync)
        assert set(client.replies) == {started, reader, patient}
        client.wait(started)
        with refused("cancelled", "earlier job"):
            client.wait(reader)
        assert np.array_equal(client.download(c, 64), 2 * ramp(64))


@pytest.mark.concurrent
def test_an_offered_tensor_waits_for_the_jobs_before_the_offer(start):
    daemon, faults = start.faulty()
    with Client(daemon) as decoder, Client(daemon) as model, Client(daemon) as last:
        x, double = decoder.upload(ramp()), decoder.load(DOUBLE)
        own_double, (y, result) = model.load(DOUBLE), last.shared(0 * ramp())
        jam(decoder, faults)
        for _ in range(3):
            decoder.submit(double, [x], [x])
        ticket = decoder.call("tensor_offer", tensor=x)["ticket"]
        taken = model.call("tensor_accept", ticket=ticket)["tensor"]
        model.submit(own_double, [taken], [taken])
        passed = last.call(
            "tensor_accept", ticket=model.call("tensor_offer", tensor=taken)["ticket"]
        )
        copy = last.send("copy", source=passed["tensor"], destination=y)
        held = [each["device_bytes"] for each in last.status()["connections"]]
        faults.stalled = 0
        last.wait(copy)
        assert np.array_equal(result, 16 * ramp())
        assert held[-2] == 0 and held[-1] >= 4 * 4096
        with refused("stale"):
            decoder.call("tensor_release", tensor=x)
        with refused("not_found"):
            last.call("tensor_accept", ticket=ticket)


@pytest.mark.parametrize("options", [(), ("--target", "portable")], ids=["own", "staged"])
def test_a_repeated_job_allocates_nothing_and_sets_no_argument(start, options):
    daemon, faults = start.faulty(*options)
    with Client(daemon) as client:
        double, (x, _), (y, result) = (
            client.load(DOUBLE),
            client.shared(ramp()),
            client.shared(ramp()),
        )
        for _ in range(3):
            client.run(double, [x], [y])
        before = faults.allocations, faults.arguments, faults.launches + 50
        for _ in range(50):
            client.run(double, [x], [y])
        assert (faults.allocations, faults.arguments, faults.launches) == before
        assert np.array_equal(result, 2 * ramp())
