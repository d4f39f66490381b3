"""Whole models: ResNet-50, and MiniLM on 128 tokens, at batch 1 and 32.

With PyTorch and a CUDA device they have random weights, run in f16, and stand beside PyTorch eager
and torch.compile with CUDA graphs. Otherwise they have their published weights, run in f32, and
stand beside ONNX Runtime. Each row has its own daemon, and its peers their own process: exports and
first results are had in parallel, and then rows are tuned and timed one at a time.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
import traceback
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait
from contextlib import ExitStack
from fnmatch import fnmatch
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path += [str(ROOT / "tests/system"), str(ROOT / "client/python")]

import harness  # noqa: E402
import model_peers  # noqa: E402
from networks import print_kernels, run_kernels  # noqa: E402
from timing import awaited_time  # noqa: E402

ROWS = [(name, batch) for name in ("resnet50", "minilm") for batch in (1, 32)]
MOST_ERROR = {"float16": 2e-2, "float32": 1e-4}
START = time.monotonic()


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", default="*", help="patterns for the rows, such as 'minilm-*,resnet50-32'")
    add("--quick", action="store_true", help="check our results, but time no peer")
    add("--kernels", action="store_true", help="print the tuner's times for each kernel")
    add("--tune", default="normal", choices=["off", "rapid", "normal", "exhaustive"])
    add("--turns", type=int, default=1, help="time each side so often, by turns; medians count")
    add("--caches", type=Path, help="keep the daemons' caches here, for the next run")
    add("--device", help="the daemon's device selector")
    add("--json", type=Path, help="save the results here")
    return parser.parse_args()


def say(text):
    print(f"[{time.monotonic() - START:3.0f} s] {text}", flush=True)


def new_process(stack):
    return stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))


class Row:
    def __init__(self, name, batch, options, stack):
        self.title, self.options, self.results = f"{name}-{batch}", options, {}
        self.peers, self.key = new_process(stack), (name, batch)
        self.problem = self.peers.submit(model_peers.problem, *self.key)
        if not options.quick:
            self.warming = self.peers.submit(model_peers.warm_up, *self.key)
        folder = options.caches or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder.mkdir(parents=True, exist_ok=True)
        cache = folder / f"{self.title}.db"
        self.starts_empty = not cache.exists()
        drivers = dict.fromkeys(["CUDA_CACHE_PATH", "POCL_CACHE_DIR"], folder / self.title)
        self.daemon = harness.Daemon(device=options.device, cache=cache, environment=drivers)
        stack.callback(self.daemon.close, check=False)

    def first_result(self):
        """Seconds from connecting to a daemon that has just started, to the result on the host."""
        start = time.perf_counter()
        self.connection = self.daemon.connect()
        self.model = self.connection.load(self.path)
        result = self.model(**self.inputs)
        seconds = time.perf_counter() - start
        self.check(result)
        return seconds

    def check(self, result):
        error = self.results["error"] = model_peers.relative_error(result, self.expected)
        assert error < MOST_ERROR[result.dtype.name], f"the error is {error:.1e}"

    def start(self, path):
        self.path, (self.inputs, self.expected) = path.result(), self.problem.result()
        self.daemon.start()
        seconds = self.first_result()
        if self.starts_empty:
            self.results["cold_s"] = seconds
        say(f"{self.title}: first result after {seconds:.1f} s")

    def measure(self):
        self.daemon.restart()
        self.results["warm_s"] = self.first_result()
        self.results["device"] = self.connection.status()["device"]
        inputs = {name: self.connection.upload(array) for name, array in self.inputs.items()}
        [port] = self.model.outputs
        output = self.connection.resident(self.expected.shape, port.dtype)
        job = self.model.bind(inputs, {port.name: output})
        harness.heat(self.connection, job.run)
        self.results["untuned_us"] = self.results["us"] = awaited_time(job.run)
        kernels = run_kernels(self.model, inputs)
        self.results["kernels"] = len(kernels)
        if self.options.tune != "off":
            tunings = self.model.tune(inputs=inputs, level=self.options.tune)
            harness.heat(self.connection, job.run)
            self.results["us"] = awaited_time(job.run)
            if self.options.kernels:
                print_kernels(tunings, kernels)
        self.check(output.numpy())
        if not self.options.quick:
            self.results["peer_cold_s"] = self.warming.result()
            self.take_turns(job)
        say(line(self.title, self.results))

    def take_turns(self, job):
        """A shared machine changes its pace from one second to the next."""
        ours, theirs = [self.results["us"]], []
        for turn in range(self.options.turns):
            ours += [awaited_time(job.run)] if turn else []
            theirs.append(self.peers.submit(model_peers.measure, *self.key).result())
        self.results["us"] = statistics.median(ours)
        if self.options.tune == "off":
            self.results["untuned_us"] = self.results["us"]
        self.results["peers"] = {
            peer: entry | {"us": statistics.median(each[peer]["us"] for each in theirs)}
            for peer, entry in theirs[0].items()
        }


def line(title, results):
    peers = results.get("peers", {})
    fastest = min((peer["us"] for peer in peers.values()), default=None)
    cells = [
        title,
        str(results["kernels"]),
        f"{results['untuned_us']:,.0f}",
        f"{results['us']:,.0f}",
        ", ".join(f"{name} {peer['us']:,.0f}" for name, peer in peers.items()),
        f"{fastest / results['us']:.2f}×" if peers else "",
        " / ".join(f"{entry['error']:.1e}" for entry in [results, *peers.values()]),
        *(f"{results[k]:.2f}" if k in results else "" for k in ("cold_s", "warm_s", "peer_cold_s")),
    ]
    return f"| {' | '.join(cells)} |"


HEADER = """| model, batch | kernels | untuned, µs | gpufuse, µs | peers, µs | speed \
| errors: ours / peers' | first result: empty cache, s | warm cache, s | peer's, s |
|---|---|---|---|---|---|---|---|---|---|"""


def main():
    options = parse_options()
    harness.use_build()
    patterns = options.only.split(",")
    chosen = [row for row in ROWS if any(fnmatch("{}-{}".format(*row), p) for p in patterns)]
    finished = {}
    with ExitStack() as stack:
        paths = {
            name: new_process(stack).submit(model_peers.model_file, name) for name in dict(chosen)
        }
        rows = [Row(name, batch, options, stack) for name, batch in chosen]
        with ThreadPoolExecutor(max(1, os.cpu_count() // 4)) as pool:
            started = [pool.submit(row.start, paths[row.key[0]]) for row in rows]
        wait([] if options.quick else [row.warming for row in rows])
        for row, start in zip(rows, started):
            try:
                start.result()
                row.measure()
                finished[row.title] = row.results
            except Exception:
                traceback.print_exc(limit=-3)
                say(f"{row.title} failed\n{row.daemon.log[-2000:] if row.daemon.process else ''}")
            if options.json:
                options.json.write_text(json.dumps(finished, indent=1))
    print("", *{results["device"] for results in finished.values()}, HEADER, sep="\n")
    print(*(line(*entry) for entry in finished.items()), sep="\n")
    return int(len(finished) < len(chosen))


if __name__ == "__main__":
    sys.exit(main())
