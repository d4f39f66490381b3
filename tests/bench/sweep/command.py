"""Measures the sweep beside PyTorch and XLA, checking each result against f64 before timing it.

It goes in rounds. Workers compile and tune rows side by side; then those rows are timed one at a
time, on a quiet device. Rows are shuffled by the seed, so a run that is cut short is a fair sample.
"""

import argparse
import json
import multiprocessing
import os
import random
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from fnmatch import fnmatch
from pathlib import Path

import harness
from sweep import cliffs, summary
from sweep.sketch import GRAPHS
from sweep.whole import NETWORKS

PEERS = ["eager", "compiled", "autotuned", "xla"]
ROUND = 40  # seconds, after which a worker takes no more rows until its own have been timed
MOST_HELD = 3  # rows that a worker keeps on the device
WORKERS_EACH_TUNER = 3  # a daemon tunes one workload at a time
TIMING = 0.4  # seconds that a row takes to time, roughly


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
    add("--seconds", type=float, default=1e6, help="end by then, with what has been measured")
    add("--patience", type=float, default=300, help="seconds that one row may take to prepare")
    add("--workers", type=int, default=max(len(os.sched_getaffinity(0)) - 4, 1))
    add("--shrink", type=int, default=1, help="divide the sizes by this, for a CPU")
    add("--device", help="the daemon's device selector")
    add("--results", type=Path, help="add a line for each row here, and skip those that it has")
    add("--kernels", action="store_true", help="add each kernel's time to the results")
    add("--plans", metavar="TARGET", help="run nothing, but list the cliffs in that target's plans")
    options = parser.parse_args()
    options.peers = [] if options.peers == "none" else options.peers.split(",")
    if unknown := set(options.peers) - set(PEERS):
        parser.error(f"unknown: {', '.join(unknown)}")
    return options


def serve(pipe):
    from sweep import worker

    while True:
        function, *arguments = pipe.recv()
        try:
            pipe.send((getattr(worker, function)(*arguments), None))
        except Exception as error:
            pipe.send((None, repr(error)[:400]))


class Worker:
    """Its process starts when it is needed, and again after one that hung or died."""

    def __init__(self):
        self.process, self.held = None, []

    def ask(self, seconds, *request):
        if not self.process:
            context = multiprocessing.get_context("spawn")
            self.pipe, theirs = context.Pipe()
            self.process = context.Process(target=serve, args=[theirs])
            self.process.start()
            theirs.close()
        with suppress(EOFError, OSError):
            self.pipe.send(request)
            if self.pipe.poll(max(seconds, 0)):
                result, failure = self.pipe.recv()
                if failure:
                    raise RuntimeError(failure)
                return result
        self.close()
        raise RuntimeError("its worker died, or ran out of time")

    def close(self):
        if self.process:
            self.process.kill()
            self.process.join()
        self.process = None


class Sweep:
    def __init__(self, options, names, stack):
        self.options, self.start, self.records = options, time.monotonic(), []
        if options.results and options.results.exists():
            earlier = map(json.loads, options.results.read_text().splitlines())
            self.records = [r for r in earlier if r["seed"] == options.seed and r["times"]]
        done = {record["name"] for record in self.records}
        self.waiting = deque(name for name in names if name not in done)
        tuners = 0 if options.tune == "off" else -(-options.workers // WORKERS_EACH_TUNER)
        self.daemons = [harness.Daemon(device=options.device) for _ in range(1 + tuners)]
        for daemon in self.daemons:
            stack.callback(daemon.close, check=False)
        with ThreadPoolExecutor(len(self.daemons)) as pool:
            list(pool.map(harness.Daemon.start, self.daemons))
        self.device = self.daemons[0].status()["device"]
        self.workers = [Worker() for _ in range(options.workers)]
        for worker in self.workers:
            stack.callback(worker.close)

    def seconds_left(self):
        """Less those that timing the prepared rows will take."""
        timing = TIMING * sum(len(worker.held) + 1 for worker in self.workers)
        return self.options.seconds - (time.monotonic() - self.start) - timing

    def note(self, record):
        self.records.append(record | {"seed": self.options.seed, "device": self.device})
        print(f"[{time.monotonic() - self.start:3.0f} s] {summary.line(record)}", flush=True)
        if self.options.results:
            with self.options.results.open("a") as file:
                print(json.dumps(self.records[-1]), file=file)

    def note_failure(self, name, failure):
        self.note({"name": name, "times": {}, "errors": {}, "failures": [str(failure)]})

    def fill(self, worker, end):
        """The last round leaves time for its last rows, or their workers' others would be lost."""
        untuned, *tuners = (str(daemon.socket) for daemon in self.daemons)
        sockets = {"untuned": untuned}
        if tuners:
            sockets["tuned"] = tuners[self.workers.index(worker) // WORKERS_EACH_TUNER]
        with suppress(IndexError):
            while len(worker.held) < MOST_HELD and time.monotonic() < end:
                if self.seconds_left() < (ROUND if worker.held else ROUND / 4):
                    return
                name = self.waiting.popleft()
                try:
                    seconds = min(self.options.patience, self.seconds_left())
                    worker.ask(seconds, "prepare", name, self.options, sockets)
                    worker.held.append(name)
                except RuntimeError as failure:
                    if self.seconds_left() > ROUND / 4:
                        self.note_failure(name, failure)
                    else:  # the run's end has cut it off
                        self.waiting.append(name)
                if not worker.process:
                    self.waiting.extend(worker.held)
                    worker.held.clear()

    def run_round(self):
        for daemon in self.daemons:
            if not daemon.running:
                print(f"a daemon died:\n{daemon.log[-2000:]}")
                daemon.start()
        end = time.monotonic() + ROUND
        with ThreadPoolExecutor(len(self.workers)) as pool:
            list(pool.map(lambda worker: self.fill(worker, end), self.workers))
        for worker in self.workers:
            while worker.held:
                name = worker.held.pop()
                try:
                    self.note(worker.ask(self.options.patience, "measure", name))
                except RuntimeError as failure:
                    self.note_failure(name, failure)


def main():
    options = parse_options()
    harness.use_build()
    patterns = options.only.split(",")
    graphs = random.Random(options.seed).sample(list(GRAPHS), len(GRAPHS))
    names = [name for name in NETWORKS + graphs if any(fnmatch(name, p) for p in patterns)]
    names = names[: options.sample]
    if options.plans:
        return cliffs.report(sorted(set(names) & set(GRAPHS)), options.seed, options.plans)
    with ExitStack() as stack:
        sweep = Sweep(options, names, stack)
        while sweep.waiting and sweep.seconds_left() > ROUND / 4:
            sweep.run_round()
    print("", sweep.device, summary.text(sweep.records), sep="\n")
    print(f"{len(sweep.waiting)} rows were not reached")
    return int(any(record["failures"] for record in sweep.records))
