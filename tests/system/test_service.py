"""Starting, stopping and reloading, by hand and as systemd does it."""

import json
import resource
import signal
import socket
from contextlib import ExitStack

import numpy as np
import pytest

import harness
from serving import DOUBLE, Client, check_serving, jam, ramp, refused, status_of


def gpufused(directory, *options, status):
    return harness.run([harness.program("gpufused"), *options], directory, status=status)


@pytest.mark.concurrent
def test_sigterm_finishes_the_jobs_and_removes_the_socket(start):
    daemon, faults = start.faulty()
    with Client(daemon) as client, Client(daemon) as idle:
        double, (x, array) = client.load(DOUBLE), client.shared(ramp())
        jobs = [jam(client, faults), *(client.submit(double, [x], [x]) for _ in range(10))]
        daemon.process.terminate()
        assert idle.receive() is None and not daemon.socket.exists()
        with refused("cancelled", "stopping"):
            client.status()
        faults.stalled = 0
        for job in jobs:
            client.wait(job)
        assert np.array_equal(array, 1024 * ramp())
        assert daemon.wait() == 0


def test_a_stale_socket_is_replaced_and_nothing_else(start, tmp_path):
    daemon = start()
    assert "already listening" in gpufused(tmp_path, "--socket", daemon.socket, status=1).stderr
    assert "not a socket" in gpufused(tmp_path, "--socket", daemon.cache, status=1).stderr
    assert status_of(daemon)["jobs"] == 0
    daemon.kill()
    assert daemon.socket.exists()
    check_serving(daemon.start())


def test_an_instance_has_its_own_socket_cache_and_the_users_configuration():
    daemon = harness.Daemon()
    folder = daemon.directory / "gpufuse"
    daemon.command, daemon.socket = [daemon.command[0], "--instance", "b"], folder / "b.sock"
    folder.mkdir()
    (folder / "gpufused.conf").write_text("[daemon]\ntune = rapid")
    with daemon:
        status = status_of(daemon)
        assert (status["cache"], status["tune"]) == (str(folder / "b.db"), "rapid")


@pytest.mark.parametrize(
    ("options", "status", "words"),
    [
        (["--tune", "fast"], 2, "fast"),
        (["--matrix", "tensor"], 2, "wgmma"),
        (["--colour"], 2, "--colour"),
        (["extra"], 2, "extra"),
        (["--device", "no such device"], 1, "no such device"),
        (["--target", "vax"], 1, "vax"),
        (["--config", "/nonexistent"], 1, "/nonexistent"),
    ],
)
def test_bad_options(daemon, options, status, words):
    assert words in gpufused(daemon.directory, *options, status=status).stderr


def test_a_listed_device_can_be_chosen_by_index_type_or_name(start, tmp_path):
    device = json.loads(gpufused(tmp_path, "--list-devices", status=0).stdout)["devices"][0]
    for selector in filter(
        None, (str(device["index"]), device["type"], device["name"][2:], device["uuid"])
    ):
        assert status_of(start(device=selector))["device"] == device["name"]


@pytest.mark.concurrent
def test_a_reload_applies_at_once_and_a_bad_one_changes_nothing(start):
    daemon = start()
    with Client(daemon) as client:
        client.resident(4)
        start.reload(daemon, connection={"handles": 1})
        start.configure(connection={"handles": 100, "hands": 2})
        daemon.process.send_signal(signal.SIGHUP)
        harness.wait_until(lambda: "hands" in daemon.log, "the complaint")
        with refused("limit", "handles"):
            client.resident(4)


def test_the_watchdog_follows_the_device_thread(start, daemon):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(path := str(daemon.directory / "notify"))
        manager.settimeout(harness.PATIENCE)

        def expect(word):
            while word not in manager.recv(4096).decode().split("\n"):
                pass

        environment = {"NOTIFY_SOCKET": path, "WATCHDOG_USEC": 400000}
        service, faults = start.faulty(environment=environment)
        expect("READY=1")
        expect("WATCHDOG=1")
        with Client(service) as client:
            double, x = client.load(DOUBLE), client.resident(4)
            faults.hang_in_launch = 1
            job = client.submit(double, [x], [x])
            manager.settimeout(1)
            with pytest.raises(TimeoutError):
                for _ in range(300):
                    expect("WATCHDOG=1")
            faults.hang_in_launch = 0
            manager.settimeout(harness.PATIENCE)
            client.wait(job)
        expect("WATCHDOG=1")
        service.process.terminate()
        expect("STOPPING=1")
        assert service.wait() == 0


def test_the_journal_gets_priorities():
    daemon = harness.Daemon(cache="/dev/null/cache.db")
    (log := daemon.directory / "log").touch()
    daemon.environment = {"JOURNAL_STREAM": f"{log.stat().st_dev}:{log.stat().st_ino}"}
    with daemon:
        status_of(daemon)
        assert "<4>the cache" in daemon.log and "<6>serving" in daemon.log


@pytest.mark.unsanitized
def test_running_out_of_descriptors_turns_clients_away_politely(start):
    daemon = start()
    room = len(daemon.descriptors()) + 4
    before = resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE, (room, before[1]))
    with ExitStack() as stack:
        clients = [stack.enter_context(Client(daemon, greet=False)) for _ in range(12)]
        assert clients[-1].receive()["error"]["code"] == "limit"
        assert clients[0].call("hello", version=1)["version"] == 1
    resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE, before)
    check_serving(daemon)
