"""The stream of frames in shared memory, through a client written from docs/protocol.md."""

import mmap
import os
import select
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

import gpufuse
import harness
import wire
from serving import AFFINE, DOUBLE, Client, jam, ramp, refused
from test_failure import aliases, send_at_once, spoil
from test_python import X, Y, paused

SIZE = 16384
RING = 256 + SIZE
WRITER, READER, FLAG = 0, 32, 16  # in words
GPU = {"faults": {"nvidia_sm": 70}}


class Rings:
    """Stands in for a client's socket and stream. It polls, so it never asks for a bell."""

    def __init__(self, client, file):
        self.socket, self.stream, self.bells = client.socket, client.stream, 0
        memory = memoryview(mmap.mmap(file.fileno(), 0))
        self.requests, self.replies = memory[:256].cast("I"), memory[RING:][:256].cast("I")
        self.outgoing, self.incoming = memory[256:RING], memory[RING + 256 :]

    def close(self):
        self.stream.close()
        self.socket.close()

    def advance(self, words, end, count):
        words[end] += count
        os.sched_yield()  # Python has no fence but a system call
        if words[flag := READER - end + FLAG]:
            words[flag] = 0
            self.socket.send(b"\0")
            self.bells += 1

    def sendmsg(self, _, descriptors):
        self.socket.sendmsg([b"\0"], descriptors)
        return 0

    def sendall(self, data):
        while data:
            at = self.requests[WRITER] % SIZE
            room = SIZE - self.requests[WRITER] + self.requests[READER]
            count = min(len(data), room, SIZE - at)
            self.outgoing[at : at + count], data = data[:count], data[count:]
            self.advance(self.requests, WRITER, count)

    def read(self, size):
        data = b""
        while len(data) < size:
            at = self.replies[READER] % SIZE
            count = min(size - len(data), self.replies[WRITER] - self.replies[READER], SIZE - at)
            if not count and select.select([self.socket], [], [], 0.001)[0]:
                raise ConnectionError("the daemon has closed, or rung a bell unasked")
            data += self.incoming[at : at + count]
            self.advance(self.replies, READER, count)
        return data


def ringed(daemon):
    client = Client(daemon)
    with wire.memfd(bytes(2 * RING)) as file:
        client.spin_us = client.call("rings", file)["spin_us"]
        client.socket = client.stream = Rings(client, file)
    return client


@pytest.mark.concurrent
def test_a_daemon_that_polls_needs_no_bell_until_it_sleeps(start):
    daemon, _ = start.faulty("--target", "portable", daemon={"spin_microseconds": 10**6}, **GPU)
    with ringed(daemon) as client:
        assert client.spin_us == 10**6
        rings, double, (x, array) = client.socket, client.load(DOUBLE), client.shared(ramp(64))
        client.run(double, [x], [x])
        before = rings.bells
        for _ in range(50):
            client.run(double, [x], [x])
        assert rings.bells == before and np.array_equal(array, 2.0**51 * ramp(64))
        harness.wait_until(lambda: rings.requests[READER + FLAG], "the daemon's sleep")
        client.call("sync")
        assert rings.bells == before + 1


def test_descriptors_stay_in_step_with_their_frames(daemon):
    with ringed(daemon) as client:
        with paused(daemon):
            shares = []
            for count in range(1, 21):
                with wire.memfd(ramp(count).tobytes()) as file:
                    shares.append(client.send("tensor_share", file, dtype="f32", shape=[count]))
        for count, share in enumerate(shares, 1):
            assert np.array_equal(client.download(client.wait(share)["tensor"], count), ramp(count))


@pytest.mark.parametrize("shares", [0, 8])
def test_a_client_that_is_behind_is_served_as_it_catches_up(daemon, shares):
    with ringed(daemon) as client, Client(daemon) as other:
        words, asked = client.socket.requests, []
        while words[WRITER] - words[READER] < SIZE // 2:
            asked += send_at_once(client, *[{"type": "x" * 60}] * 64)
            other.call("sync")  # by which time the daemon has read them, unless it will not
        with wire.memfd(bytes(4)) as file:
            last = [client.send("tensor_share", file, dtype="f32", shape=[]) for _ in range(shares)]
        assert [client.receive()["id"] for _ in asked] == asked
        assert all(client.wait(share)["tensor"] for share in last)


def test_requests_in_the_ring_count_as_sent_before_an_error(start):
    """The daemon does not read a client whose answered jobs pile up behind a jam."""
    daemon, faults = start.faulty(connection={"queued_jobs": 8})
    with ringed(daemon) as client, Client(daemon) as other:
        _, y, alias = aliases(ramp(64), (client, 0, 64), (other, 0, 64))
        z = client.resident(64)
        jam(client, faults)
        for _ in range(2):
            with refused("invalid"):
                client.wait(send_at_once(client, *[{"type": "fill"}] * 520)[-1])
        earlier = client.send("copy", source=y, destination=z)
        spoil(other, alias)
        assert client.socket.requests[READER] < client.socket.requests[WRITER]
        later = client.send("copy", source=y, destination=z)
        faults.stalled = 0
        with refused("stale", "earlier job"):
            client.wait(earlier)
        client.wait(later)


def test_last_words_that_the_ring_cannot_hold_follow_on_the_socket(start):
    daemon = start()
    with daemon.connect() as connection:
        model = connection.load(AFFINE)
        model(X)
        jobs = [model.submit({"x": X}) for _ in range(2000)]
        daemon.stop()
        for job in jobs:
            assert np.array_equal(job.wait()["y"], Y)


@pytest.mark.parametrize("ring", ["requests", "replies"])
def test_an_impossible_count_ends_only_its_own_connection(daemon, ring):
    with ringed(daemon) as client, ringed(daemon) as other:
        rings = client.socket
        if ring == "requests":
            rings.advance(rings.requests, WRITER, SIZE + 1)
        else:
            rings.replies[READER] = 2**31
            client.send("sync")
        with suppress(ConnectionResetError):
            assert rings.stream.read() == b""
        other.call("sync")


def test_the_socket_serves_on_after_a_refusal(daemon):
    with Client(daemon) as client:
        with wire.memfd(bytes(RING)) as file, refused("invalid", "33280 bytes"):
            client.call("rings", file)
        with wire.memfd(bytes(2 * RING), 0) as file, refused("invalid", "F_SEAL_SHRINK"):
            client.call("rings", file)
        client.call("sync")
    with ringed(daemon) as client, wire.memfd(bytes(2 * RING)) as file:
        with refused("invalid", "already"):
            client.call("rings", file)
        client.call("sync")


def test_threads_share_a_connection_through_frames_longer_than_the_ring(connection):
    """One thread waits for room while another reads the bell that tells of it."""

    def work(seed):
        for turn in range(10):
            with pytest.raises(gpufuse.Error, match="not_a_field"):
                connection.load(AFFINE | {"not_a_field": "x" * SIZE * (seed + turn)})
            assert np.array_equal(model(X + turn), Y + 2 * turn)

    model = connection.load(AFFINE)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))
