"""Runs a daemon hard while killing its clients, then kills it while it writes its cache."""

import argparse
import json
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress

import harness
import soak_client
import wire
from serving import Client, check_serving, query, resident_kib, status_of

COUNTS = "jobs", "batched_jobs", "weight_evictions", "weight_returns"


def start_client(daemon, seed=None):
    """A bench-client or, with a seed, a soak_client. Each exits 1 at a wrong result."""
    small = [harness.program("bench-client"), daemon.socket, "3600"]
    mixed = [sys.executable, soak_client.__file__, daemon.socket, str(seed)]
    return subprocess.Popen(
        small if seed is None else mixed,
        env=harness.child_environment(daemon.directory),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
    )


def kill_clients(daemon, clients, jobs, seconds_between=0.02, mixed=0):
    """The first `mixed` clients are soak_clients. They are slow to start, so fewer are killed."""
    dice, kills, samples = random.Random(0), 0, []
    chances = [0.05 if index < mixed else 1 for index in range(clients)]

    def start(index):
        return start_client(daemon, dice.getrandbits(32) if index < mixed else None)

    running = [start(index) for index in range(clients)]
    try:
        while (status := status_of(daemon))["jobs"] < jobs:
            if status["jobs"] >= len(samples) * jobs / 10:
                samples.append((resident_kib(daemon), len(daemon.descriptors())))
            time.sleep(dice.uniform(0, 2 * seconds_between))
            [index] = dice.choices(range(clients), chances)
            running[index].kill()
            assert running[index].wait() == -signal.SIGKILL, "a client failed"
            running[index] = start(index)
            kills += 1
    finally:
        for process in running:
            process.kill()
        endings = {process.wait() for process in running}
    assert endings == {-signal.SIGKILL}, "a client failed"
    harness.wait_until(lambda: status_of(daemon)["device_bytes"] == 0, "the memory to come back")
    daemon.check_descriptors()
    memory, descriptors = zip(*samples)
    counts = {key: status[key] for key in status if key in COUNTS}
    return counts | {"kills": kills, "kib": memory, "descriptors": descriptors}


def kill_daemon(daemon, kills):
    """The daemon prunes and imports its kernels without pause, so a kill lands in a write."""
    check_serving(daemon)
    with Client(daemon) as client, wire.memfd(b"", 0) as file:
        count = client.call("cache_export", file)["kernels"]
        bundle = file.read()
    dice, writes = random.Random(0), 0
    for _ in range(kills):
        with Client(daemon) as client, wire.memfd(bundle, wire.SEALED) as file:
            client.call("cache_import", file)
            killer = threading.Timer(dice.uniform(0.01, 0.05), daemon.process.kill)
            killer.start()
            with suppress(ConnectionError):
                while True:
                    writes += 1
                    client.call("cache_prune", max_bytes=0)
                    client.call("cache_import", file)
            killer.join()
        daemon.wait()
        with Client(daemon.start()) as client:
            report = client.call("cache_verify")
        assert report["checked"] in (0, count) and not report["damaged"]
        assert query(daemon.cache, "PRAGMA integrity_check") == [("ok",)]
    assert "warning" not in daemon.log
    check_serving(daemon)
    return {"kills": kills, "writes": writes}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--jobs", type=int, default=1_000_000)
    parser.add_argument("--kills", type=int, default=100, help="of the daemon")
    options = parser.parse_args()
    harness.use_build()
    with tempfile.NamedTemporaryFile("w") as settings:
        print(f"[daemon]\ndevice_memory = {soak_client.DEVICE_MEMORY}", file=settings, flush=True)
        with harness.Daemon("--config", settings.name, tune="normal") as daemon:
            figures = kill_clients(
                daemon, options.clients, options.jobs, mixed=options.clients // 4
            )
    print(json.dumps(figures), flush=True)
    assert figures["weight_returns"] or options.clients < 4, "the run was too short to evict"
    with harness.Daemon() as daemon:
        print(json.dumps(kill_daemon(daemon, options.kills)))


if __name__ == "__main__":
    sys.exit(main())
