"""Measures the sweep beside PyTorch and XLA, checking each result against f64 before timing it.

Workers compile and tune rows side by side, each with a daemon of its own. While one times its row,
the others are stopped. Rows are shuffled by the seed, so a run that is cut short is a fair sample.
"""

import argparse
import json
import multiprocessing
import os
import random
import signal
import tempfile
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path

import harness
from sweep import cliffs, summary
from sweep.sketch import GRAPHS
from sweep.whole import NETWORKS

PEERS = ["eager", "compiled", "autotuned", "xla"]


def parse_options():
    parser = argparse.ArgumentParser(prog="tests/bench/sweep", description=__doc__)
    add = parser.add_argument
    add(
        "--only",
        default="*.*-*",
        help="patterns such as 'product.*,network.*'; default: the graphs",
    )
    add("--sample", type=int, help="take only so many of those rows")
    add("--seed", type=int, default=0)
    add("--peers", default=",".join(PEERS), help="default %(default)s; or none")
    add("--tune", default="normal", choices=["off", "rapid", "normal", "exhaustive"])
    add("--untuned", default="", help="patterns for rows that are not to be tuned")
    add("--seconds", type=float, default=1e6, help="end by then, with what has been measured")
    add("--patience", type=float, default=300, help="seconds to prepare a row, or to tune it")
    add("--workers", type=int, default=len(os.sched_getaffinity(0)))
    add("--shrink", type=int, default=1, help="divide the sizes by this, for a CPU")
    add("--widen", action="store_true", help="give graphs of half types f32, for a CPU")
    add("--device", help="the daemon's device selector")
    add("--results", type=Path, help="add a line for each row here, and skip those that it has")
    add("--kernels", action="store_true", help="add each kernel's time to the results")
    add("--plans", metavar="TARGET", help="run nothing, but list the cliffs in that target's plans")
    options = parser.parse_args()
    options.peers = [] if options.peers == "none" else options.peers.split(",")
    if unknown := set(options.peers) - set(PEERS):
        parser.error(f"unknown: {', '.join(unknown)}")
    return options


def matches(name, patterns):
    return any(fnmatch(name, pattern) for pattern in patterns.split(","))


def serve(pipe, folder):
    os.setsid()
    tempfile.tempdir = folder
    pipe.send(None)
    from sweep import worker

    while True:
        function, *arguments = pipe.recv()
        try:
            pipe.send((getattr(worker, function)(*arguments), None))
        except Exception as error:
            pipe.send((None, repr(error)[:400]))


class Worker:
    """A process and its daemon. They start when needed, and again after a failure."""

    def __init__(self, folder):
        self.process, self.folder = None, folder

    def start(self):
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        process = context.Process(target=serve, args=[theirs, self.folder])
        process.start()
        theirs.close()
        self.pipe.recv()
        self.process = process

    def ask(self, seconds, *request):
        if not self.process:
            self.start()
        try:
            self.pipe.send(request)
            failure = f"{request[0]} took over {seconds:.0f} s"
            if self.pipe.poll(max(seconds, 0)):
                result, failure = self.pipe.recv()
                if not failure:
                    return result
        except (EOFError, OSError):
            failure = f"its worker died in {request[0]}"
        self.close()
        raise RuntimeError(failure)

    def signal(self, number):
        with suppress(ProcessLookupError):
            if process := self.process:
                os.killpg(process.pid, number)

    def close(self):
        self.signal(signal.SIGKILL)
        process, self.process = self.process, None
        if process:
            process.join()


class Sweep:
    def __init__(self, options, names, folder):
        self.options, self.start, self.records = options, time.monotonic(), []
        if options.results and options.results.exists():
            earlier = map(json.loads, options.results.read_text().splitlines())
            self.records = [r for r in earlier if r["seed"] == options.seed and r["times"]]
        done = {record["name"] for record in self.records}
        self.waiting = deque(name for name in names if name not in done)
        self.workers = [Worker(folder) for _ in range(options.workers)]
        self.floor, self.is_over = threading.RLock(), False

    def seconds_left(self):
        return 0 if self.is_over else self.options.seconds - (time.monotonic() - self.start)

    def note(self, record):
        with self.floor:
            self.records.append(record | {"seed": self.options.seed})
            print(f"[{time.monotonic() - self.start:3.0f} s] {summary.line(record)}", flush=True)
            if self.options.results:
                with self.options.results.open("a") as file:
                    print(json.dumps(self.records[-1]), file=file)

    def measure_alone(self, worker):
        others = [other for other in self.workers if other is not worker]
        with self.floor:
            try:
                for other in others:
                    other.signal(signal.SIGSTOP)
                return worker.ask(self.options.patience, "measure")
            finally:
                for other in others:
                    other.signal(signal.SIGCONT)

    def take_row(self, worker, name):
        """A row whose tuning the end of the run cuts off keeps its other times."""
        record = {"name": name, "times": {}, "errors": {}, "failures": []}
        steps = [("prepare", name, self.options)]
        if self.options.tune != "off" and not matches(name, self.options.untuned):
            steps.append(("tune",))
        try:
            for step in steps:
                worker.ask(min(self.options.patience, self.seconds_left()), *step)
                while not (measured := self.measure_alone(worker)):
                    time.sleep(0.5)
                    if self.seconds_left() < 0:
                        raise RuntimeError("the device never fell quiet")
                record = measured
        except RuntimeError as failure:
            if self.seconds_left() > 0:
                record["failures"].append(str(failure))
        if record["times"] or record["failures"]:
            self.note(record)
        else:
            self.waiting.append(name)

    def employ(self, worker):
        with suppress(IndexError):
            while self.seconds_left() > 0:
                self.take_row(worker, self.waiting.popleft())
        worker.close()

    def run(self):
        with ThreadPoolExecutor(len(self.workers)) as pool:
            try:
                list(pool.map(self.employ, self.workers))
            finally:
                self.is_over = True
                for worker in self.workers:
                    worker.signal(signal.SIGKILL)


def main():
    options = parse_options()
    harness.use_build()
    graphs = random.Random(options.seed).sample(list(GRAPHS), len(GRAPHS))
    graphs.sort(key=lambda name: not name.startswith("landmark."))
    names = [name for name in NETWORKS + graphs if matches(name, options.only)]
    names = names[: options.sample]
    if options.plans:
        return cliffs.report(sorted(set(names) & set(GRAPHS)), options.seed, options.plans)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that its processes end too
    with tempfile.TemporaryDirectory() as folder:
        sweep = Sweep(options, names, folder)
        sweep.run()
    print("", summary.text(sweep.records), sep="\n")
    print(f"{len(sweep.waiting)} rows were not reached")
    return int(any(record["failures"] for record in sweep.records))
