"""small_job from host to host: its latency, its throughput over many clients, and its fairness."""

import json
import os
import subprocess
import sys
import threading
import time
from collections import deque
from contextlib import contextmanager
from pathlib import Path

import harness
from measure import Job
from rows import Row

SECONDS = 2
TORCH = [sys.executable, Path(__file__).with_name("torch_client.py")]


def crowd(command, count):
    """Starts processes together once all are ready, and returns the figures of each."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen([*command, str(SECONDS)], **pipes) for _ in range(count)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        process.stdin.close()
    lines = [process.stdout.readline() for process in processes]
    if {process.wait() for process in processes} != {0}:
        raise RuntimeError(f"{command[0]} failed")
    return [json.loads(line) for line in lines]


def ours(bench, count):
    return crowd([harness.program("bench-client"), bench.daemon.socket], count)


def latency(bench):
    command = [harness.program("bench-floor"), *filter(None, [os.getenv("GPUFUSE_TEST_DEVICE")])]
    lines = harness.run(command, bench.daemon.directory).stdout.splitlines()
    socket, device = (json.loads(line)["median"] for line in lines)
    [own] = ours(bench, 1)
    text = f"{own['median']:.1f} µs, {own['median'] / (socket + device):.2f}× the floor"
    text += f" (socket {socket:.1f} + OpenCL {device:.1f}); 99th percentile {own['p99']:.0f} µs"
    if bench.torch:
        text += f"; PyTorch {crowd(TORCH, 1)[0]['median']:.1f} µs"
    yield "small_job's median round trip, one client", text


def throughput(bench):
    peer = sum(each["rate"] for each in crowd(TORCH, 8)) if bench.torch else None
    for count in (8, 256):
        rate = sum(each["rate"] for each in ours(bench, count))
        beside = f", {rate / peer:.1f}× eight PyTorch processes ({peer:,.0f})" if peer else ""
        yield f"small_job from {count} clients", f"{rate:,.0f} jobs/s{beside}"


@contextmanager
def flood(job):
    """Keeps a hundred of the job queued."""
    done = threading.Event()

    def keep_full():
        queued = deque()
        while not done.is_set():
            queued.append(job.binding.submit())
            if len(queued) > 100:
                queued.popleft().wait()
        job.model.connection.sync()

    thread = threading.Thread(target=keep_full)
    thread.start()
    try:
        time.sleep(0.1)
        yield
    finally:
        done.set()
        thread.join()


def fairness(bench):
    count = 2**26 if bench.on_gpu else 2**18
    for milliseconds in (1, 10):
        with bench.daemon.connect() as connection:
            each = Job(connection, Row("chain", {"n": count})).time()
            size = int(count * 1000 * milliseconds / each) // 4096 * 4096
            job = Job(connection, Row("chain", {"n": size}))
            each = job.time()
            with flood(job):
                [own] = ours(bench, 1)
        text = f"{own['p99'] / 1e3:.2f} ms; median {own['median'] / 1e3:.2f} ms"
        yield f"small_job's 99th percentile beside a flood of {each / 1e3:.1f} ms jobs", text


PARTS = {part.__name__: part for part in (latency, throughput, fairness)}
