"""Long queues, and a daemon that does not answer."""

import asyncio
import os
import signal
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpufuse
import harness
from serving import AFFINE, Client, jam
from test_python import X, Y, paused, refused

pytestmark = pytest.mark.unsanitized


@contextmanager
def alarms(handler, seconds=0.05, interval=0):
    """The signal that pytest's own timeout does not use."""
    before = signal.signal(signal.SIGUSR1, handler)
    again = f"while sleep {interval}; do kill -USR1 {os.getpid()}; done" if interval else ""
    script = f"sleep {seconds}; kill -USR1 {os.getpid()}; {again}"
    with subprocess.Popen(["sh", "-c", script]) as sender:
        try:
            yield
        finally:
            sender.kill()
    signal.signal(signal.SIGUSR1, before)


@contextmanager
def interrupted(seconds=0.05):
    with alarms(signal.default_int_handler, seconds), pytest.raises(KeyboardInterrupt):
        yield


def test_a_long_queue_is_cancelled_from_its_end(start):
    daemon, faults = start.faulty()
    with daemon.connect() as connection, Client(daemon) as client:
        model = connection.load(AFFINE)
        model(X)
        jam(client, faults)
        jobs = [model.submit({"x": X}) for _ in range(3000)]
        for job in reversed(jobs):
            job.cancel()
        for job in jobs[100:]:
            with refused("cancelled", "cancelled"):
                job.wait(0)
        faults.stalled = 0
        assert_array_equal(model(X), Y)


def test_thousands_of_jobs_are_awaited_on_few_descriptors(daemon, connection):
    model = connection.load(AFFINE)
    model(X)
    before = len(os.listdir("/proc/self/fd"))

    async def all_at_once():
        with paused(daemon):
            jobs = [model.submit({"x": X})] * 3
            tasks = [asyncio.ensure_future(job) for job in jobs]
            await asyncio.sleep(0)
            tasks.pop().cancel()
        await asyncio.gather(*tasks)
        return await asyncio.gather(*(model.submit({"x": X + i}) for i in range(2000)))

    for i, outputs in enumerate(asyncio.run(all_at_once())):
        assert_array_equal(outputs["y"], Y + 2 * i)
    assert len(os.listdir("/proc/self/fd")) < before + 10


def test_more_jobs_are_pending_than_epoll_could_nest(start):
    daemon, faults = start.faulty()
    with daemon.connect() as connection, Client(daemon) as client:
        model, outputs = connection.load(AFFINE), np.zeros((1200, 100), np.float32)
        model(X)
        jam(client, faults)

        async def all_at_once():
            waiting = asyncio.gather(*(model.submit({"x": X}, {"y": y}) for y in outputs))
            await asyncio.sleep(0)
            faults.stalled = 0
            await waiting

        asyncio.run(all_at_once())
        assert (outputs == Y).all()


def test_ctrl_c_ends_any_wait_and_the_connection_goes_on(daemon, connection):
    model, tensor = connection.load(AFFINE), connection.resident([100])
    model(X)
    with paused(daemon):
        for wait in (
            daemon.connect,
            lambda: connection.status(timeout=None),
            connection.sync,
            lambda: connection.load(AFFINE),
            lambda: connection.shared([4]),
            lambda: model(X),
            lambda: model(X[:64]),
            lambda: model.submit({"x": X}).cancel(),
            lambda: tensor.fill(0).wait(60),
            tensor.numpy,
        ):
            with interrupted():
                wait()
    assert_array_equal(model(X + 1), Y + 2)


def test_ctrl_c_amid_a_request_closes_the_connection(daemon, connection):
    model = connection.load(AFFINE)
    model(X)
    with paused(daemon):
        with interrupted():
            connection.load(AFFINE | {"outputs": ["y" * (1 << 20)]})
        with refused("connection", "interrupted"):
            model(X)
        with interrupted():
            connection.reconnect()
        with refused("connection", "closed"):
            connection.status()
    connection.reconnect()
    assert_array_equal(connection.load(AFFINE)(X), Y)


def test_a_signal_whose_handler_returns_ends_no_wait(daemon, connection):
    handled = []

    def handler(*_):
        handled.append(time.monotonic())
        if handled[-1] - handled[0] > 0.3:
            daemon.process.send_signal(signal.SIGCONT)

    with paused(daemon), alarms(handler, interval=0.02):
        assert connection.load(AFFINE).outputs[0].name == "y"


def test_a_stopped_daemon_is_reported(start_daemon):
    daemon = start_daemon()
    environment = harness.child_environment(daemon.directory, {"GPUFUSE_SOCKET": daemon.socket})
    with daemon.connect() as connection, paused(daemon):
        commands = [
            subprocess.Popen(
                [harness.program("gpufusectl"), name],
                env=environment,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            for name in ("status", "doctor")
        ]
        with refused("timeout", "did not answer"):
            gpufuse.connect(daemon.socket, timeout=0.05)
        with refused("timeout", "did not answer"):
            connection.status(timeout=0.05)
        for command in commands:
            assert "did not answer" in command.communicate(timeout=60)[0]
            assert command.returncode == 1


def test_connecting_gives_up_on_a_full_backlog(tmp_path):
    with ExitStack() as stack:
        listener, first = (stack.enter_context(socket.socket(socket.AF_UNIX)) for _ in range(2))
        listener.bind(str(tmp_path / "s"))
        listener.listen(0)
        first.connect(str(tmp_path / "s"))
        with refused("timeout", "did not answer"):
            gpufuse.connect(tmp_path / "s", timeout=0.05)


def test_a_fused_function_follows_its_connection_to_a_new_daemon(connection):
    function = gpufuse.fuse(connection=connection)(lambda x: x * 2 + 1)
    assert_array_equal(function(X), Y)
    connection.reconnect()
    assert_array_equal(function(X), Y)
