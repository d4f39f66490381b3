"""What a failed job does to the jobs that read its outputs."""

import mmap
import os
from contextlib import ExitStack

import numpy as np
import pytest

import harness
import wire
from serving import DOUBLE, LOOKUP, Client, jam, ramp, refused, view, workload

STALE = 12345


@pytest.fixture(scope="module")
def running():
    with harness.Daemon("--target", "portable") as daemon:
        yield daemon


@pytest.fixture
def client(running):
    with Client(running) as client:
        yield client


def copy(source, destination):
    return {"type": "copy", "source": source, "destination": destination}


def send_at_once(client, *requests):
    """In one write, so that all are sent before any error could be known. Returns their ids."""
    ids = [next(client.ids) for _ in requests]
    client.socket.sendall(b"".join(wire.frame(r | {"id": i}) for r, i in zip(requests, ids)))
    return ids


def spoil(client, binding):
    with refused("stale"):
        client.call("copy", source=STALE, destination=binding)


def aliases(values, *places):
    """One memfd's array, and a tensor of it for each (client, first element, count)."""
    with wire.memfd(values.tobytes()) as file:
        tensors = [
            client.call("tensor_share", file, dtype="f32", shape=[count], offset=4 * first)
            for client, first, count in places
        ]
        array = np.frombuffer(mmap.mmap(file.fileno(), 0), np.float32)
    return array, *(tensor["tensor"] for tensor in tensors)


def test_a_failure_spreads_until_the_tensor_is_rewritten(client):
    lookup, double = client.load(LOOKUP), client.load(DOUBLE)
    table, at = client.upload(ramp(64)), client.upload(np.full(64, 64))
    y, z = client.resident(64), client.resident(64)
    jobs = [client.submit(lookup, [table, at], [y]), client.submit(double, [y], [z])]
    for job in jobs:
        with refused("index", "Gather"):
            client.wait(job)
    with refused("index", "earlier job"):
        client.download(z, 64)
    client.call("fill", destination=y, value=bytes(4))
    client.run(double, [y], [z])
    assert not client.download(z, 64).any()


@pytest.mark.parametrize("axis", ["rows", "columns"])
def test_a_resident_tensor_is_mended_piece_by_piece_in_any_order(client, axis):
    y, source = client.resident(32, 32), client.upload(ramp(32))
    outer, inner = (32, 1) if axis == "rows" else (1, 32)
    pieces = [
        view(y, [32], int(i) * outer, [inner]) for i in np.random.default_rng(1).permutation(32)
    ]
    spoil(client, y)
    for piece in pieces:
        for spoilt, shape in (y, (32, 32)), (piece, (32,)):
            with refused("stale", "until it is rewritten"):
                client.download(spoilt, *shape)
        client.call("copy", source=source, destination=piece)
        assert np.array_equal(client.download(piece, 32), ramp(32))
    result = client.download(y, 32, 32)
    assert ((result if axis == "rows" else result.T) == ramp(32)).all()


def test_an_offered_tensor_stays_spoilt(running, client):
    y = client.resident(64)
    _, offer = send_at_once(client, copy(STALE, y), {"type": "tensor_offer", "tensor": y})
    with Client(running) as other:
        taken = other.call("tensor_accept", ticket=client.wait(offer)["ticket"])["tensor"]
        with refused("stale", "earlier job"):
            other.download(taken, 64)


@pytest.mark.concurrent
@pytest.mark.parametrize("written", [None, 0, 5])
def test_a_shared_tensor_is_the_clients_again_with_the_error(client, written):
    double, (y, array) = client.load(DOUBLE), client.shared(np.zeros(64, np.float32))
    for _ in range(30):
        spoil(client, y)
        if written is not None:
            array[:] = written
        client.run(double, [y], [y])
        assert (array == 2 * (written or 0)).all()


def test_jobs_that_are_still_unread_when_the_error_leaves_fail_too(start):
    """The daemon does not read a client whose answered jobs pile up behind a jam."""
    daemon, faults = start.faulty(connection={"queued_jobs": 8})
    with Client(daemon) as client:
        (y, _), z = client.shared(ramp(64)), client.resident(64)
        jam(client, faults)
        filler = [{"type": "fill"}] * 3000
        first, *_, reader = send_at_once(client, copy(STALE, y), *filler, copy(y, z))
        with refused("stale"):
            client.wait(first)
        later = client.send("copy", source=y, destination=z)
        faults.stalled = 0
        with refused("stale", "earlier job"):
            client.wait(reader)
        client.wait(later)
        assert np.array_equal(client.download(z, 64), ramp(64))


def test_a_failure_reaches_the_aliases_that_overlap_it(client):
    _, low, middle, high = aliases(ramp(96), *((client, first, 48) for first in (0, 24, 48)))
    (z, _), w = client.shared(ramp(48)), client.resident(48)
    *failing, apart = send_at_once(
        client, copy(STALE, low), copy(middle, z), copy(z, w), copy(high, w)
    )
    for job in failing:
        with refused("stale", str(STALE)):
            client.wait(job)
    client.wait(apart)
    assert np.array_equal(client.download(middle, 48), ramp(48) + 24)


@pytest.mark.parametrize("end", ["refused", "gone"])
def test_a_failure_reaches_other_connections_that_share_the_memfd(start, end):
    daemon, faults = start.faulty()
    with ExitStack() as stack, Client(daemon) as reader:
        writer = stack.enter_context(Client(daemon))
        _, theirs, ours = aliases(ramp(64), (writer, 0, 64), (reader, 0, 64))
        z, zeros = reader.resident(64), writer.resident(64)
        jam(reader, faults)
        earlier = reader.send("copy", source=ours, destination=z)
        if end == "refused":
            spoil(writer, theirs)
        else:
            writer.send("copy", source=zeros, destination=theirs)
            stack.close()
            harness.wait_until(lambda: reader.status()["failed_jobs"], "the job to be dropped")
        faults.stalled = 0
        with refused("stale" if end == "refused" else "cancelled", "earlier job"):
            reader.wait(earlier)
        assert np.array_equal(reader.download(ours, 64), ramp(64))


@pytest.mark.parametrize("code", ["stale", "cancelled", "deadline"])
def test_a_job_that_fails_ahead_of_its_turn_spoils_only_what_was_sent_in_between(start, code):
    daemon, faults = start.faulty()
    with Client(daemon) as client:
        double, x = client.load(DOUBLE), client.upload(ramp(64))
        (y, _), z = client.shared(ramp(64) + 1), [client.resident(64) for _ in range(3)]
        jam(client, faults)
        failing = {"type": "submit", "workload": double, "outputs": [y]}
        failing |= {"inputs": [STALE if code == "stale" else x]}
        failing |= {"deadline_ms": 1} if code == "deadline" else {}
        requests = copy(x, y), copy(y, z[0]), failing, copy(y, z[1])
        _, earlier, job, between = send_at_once(client, *requests)
        if code == "cancelled":
            client.call("cancel", job=job)
        with refused(code):
            client.wait(job)
        later = client.send("copy", source=y, destination=z[2])
        faults.stalled = 0
        with refused(code, "earlier job"):
            client.wait(between)
        for job, result in (earlier, z[0]), (later, z[2]):
            client.wait(job)
            assert np.array_equal(client.download(result, 64), ramp(64))


def test_a_long_job_stops_with_its_client_however_wrong_its_guess(start):
    """The guess is under one slice, so only a probe cuts this launch."""
    daemon, faults = start.faulty()
    if daemon.on_gpu:
        pytest.skip("the job is sized for a CPU")
    count = 2**19 * os.cpu_count()
    sines = workload({"v0": ["n"]}, *(("Sin", f"v{i}", f"v{i + 1}") for i in range(24)))
    with Client(daemon) as watcher:
        with Client(daemon) as client:
            chain, (y, array) = client.load(sines), client.shared(np.ones(count, np.float32))
            before, faults.stalled = faults.launches, 1
            client.submit(chain, [y], [y])
            harness.wait_until(lambda: faults.launches > before, "the first slice")
        harness.wait_until(lambda: watcher.status()["clients"] == 1, "the client to go")
        faults.stalled = 0
        harness.wait_until(lambda: watcher.status()["jobs"], "the job to stop")
        assert (faults.launches, watcher.status()["failed_jobs"]) == (before + 1, 1)
        assert 0 < np.count_nonzero(array != 1) < count // 2
