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
from statistics import median

import harness
from measure import Job
from rows import Row

SECONDS = 2
TURNS = 5
TORCH = [sys.executable, Path(__file__).with_name("torch_client.py")]


def prepare(command, count):
    """Starts processes, and waits until all are ready."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen([*command, str(SECONDS)], **pipes) for _ in range(count)]
    for process in processes:
        process.stdout.readline()
    return processes


def release(processes):
    """Lets them run together, and returns the figures of each."""
    for process in processes:
        process.stdin.close()
    lines = [process.stdout.readline() for process in processes]
    if {process.wait() for process in processes} != {0}:
        raise RuntimeError(f"{processes[0].args[0]} failed")
    return [json.loads(line) for line in lines]


def ours(bench, count):
    return prepare([harness.program("bench-client"), bench.daemon.socket], count)


def latency(bench):
    """A host's speed drifts within seconds, so the two sides take turns."""
    command = [harness.program("bench-floor"), *filter(None, [os.getenv("GPUFUSE_TEST_DEVICE")])]
    sides = [ours(bench, TURNS), *([prepare(TORCH, TURNS)] if bench.torch else [])]
    turns = [[release([process])[0] for process in turn] for turn in zip(*sides)]
    lines = harness.run(command, bench.daemon.directory).stdout.splitlines()
    socket, device = (json.loads(line)["median"] for line in lines)
    own, tail = (median(turn[0][figure] for turn in turns) for figure in ("median", "p99"))
    text = f"{own:.1f} µs, {own / (socket + device):.2f}× the floor"
    text += f" (socket {socket:.1f} + OpenCL {device:.1f}); 99th percentile {tail:.0f} µs"
    if bench.torch:
        wins = sum(first["median"] <= second["median"] for first, second in turns)
        text += f"; PyTorch {median(turn[1]['median'] for turn in turns):.1f} µs"
        text += f", slower in {wins} of {TURNS} turns"
    yield "small_job's median round trip, one client", text


def throughput(bench):
    peer = sum(each["rate"] for each in release(prepare(TORCH, 8))) if bench.torch else None
    for count in (8, 256):
        rate = sum(each["rate"] for each in release(ours(bench, count)))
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
                [own] = release(ours(bench, 1))
        text = f"{own['p99'] / 1e3:.2f} ms; median {own['median'] / 1e3:.2f} ms"
        yield f"small_job's 99th percentile beside a flood of {each / 1e3:.1f} ms jobs", text


PARTS = {part.__name__: part for part in (latency, throughput, fairness)}
