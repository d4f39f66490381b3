"""Runs a daemon hard while killing its clients, then kills it while it writes its cache."""

import argparse
import json
import random
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress

import harness
import wire
from serving import Client, check_serving, query, resident_kib, status_of


def start_client(daemon, seconds):
    """A bench-client, which checks every result and exits 1 at a wrong one."""
    return subprocess.Popen(
        [harness.program("bench-client"), daemon.socket, str(seconds)],
        env=harness.child_environment(daemon.directory),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
    )


def kill_clients(daemon, clients, jobs, seconds_between=0.02):
    dice, kills, samples = random.Random(0), 0, []
    running = [start_client(daemon, 3600) for _ in range(clients)]
    try:
        while (status := status_of(daemon))["jobs"] < jobs:
            if status["jobs"] >= len(samples) * jobs / 10:
                samples.append((resident_kib(daemon), len(daemon.descriptors())))
            time.sleep(dice.uniform(0, 2 * seconds_between))
            index = dice.randrange(clients)
            running[index].kill()
            assert running[index].wait() == -signal.SIGKILL, "a client failed"
            running[index] = start_client(daemon, 3600)
            kills += 1
    finally:
        for process in running:
            process.kill()
        endings = {process.wait() for process in running}
    assert endings == {-signal.SIGKILL}, "a client failed"
    harness.wait_until(lambda: status_of(daemon)["device_bytes"] == 0, "the memory to come back")
    daemon.check_descriptors()
    memory, descriptors = zip(*samples)
    return {"jobs": status["jobs"], "kills": kills, "kib": memory, "descriptors": descriptors}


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
    with harness.Daemon(tune="normal") as daemon:
        print(json.dumps(kill_clients(daemon, options.clients, options.jobs)), flush=True)
    with harness.Daemon() as daemon:
        print(json.dumps(kill_daemon(daemon, options.kills)))


if __name__ == "__main__":
    sys.exit(main())
