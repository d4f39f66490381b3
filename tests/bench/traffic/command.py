"""Serves traffic from many processes, host to host, beside PyTorch processes under NVIDIA's MPS.

The models have random weights, and run in f16 on a GPU. PyTorch is needed to export them, once.
"""

import argparse
import gc
import json
import os
import tempfile
import time
import traceback
from contextlib import ExitStack, contextmanager, suppress
from fnmatch import fnmatch
from pathlib import Path

import harness

from .clients import leave, stream_of
from .crowd import Crowd, mps, mps_control
from .problems import Problem
from .rows import ROWS

COUNTERS = "jobs", "batched_jobs", "batches", "launches", "compiles", "foreground_compiles"


def parse_options(words):
    parser = argparse.ArgumentParser(prog="tests/bench serving", description=__doc__)
    add = parser.add_argument
    add("--only", default="*", help=f"patterns for the rows: {','.join(ROWS)}")
    add("--sides", default="ours,peer", choices=["ours,peer", "ours", "peer"], metavar="SIDES")
    add("--seconds", type=float, default=2, help="of each measurement")
    add("--profile", action="store_true", help="print the daemon's counts for each row")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="a [daemon] setting")
    add("--clients", type=int, default=64, help="the most processes for one model")
    add("--tokens", type=int, default=128, choices=[16, 32, 64, 128], help="the longest sentence")
    add("--patience", type=float, default=60, help="seconds, after which a process has hung")
    add("--folder", type=Path, default=harness.ROOT / "build/serving", help="kept for later runs")
    add("--device", help="the daemon's device selector")
    add("--json", type=Path, help="save the results here")
    return parser.parse_args(words)


class Stage:
    """What the rows share."""

    def __init__(self, options):
        self.options, self.folder, self.start = options, options.folder.resolve(), time.monotonic()
        self.folder.mkdir(parents=True, exist_ok=True)
        self.ours, self.peers = Crowd(options.patience), Crowd(options.patience)
        self.results = {"rows": {}, "failures": []}
        with self.daemon([], self.folder / "small.db") as daemon:
            self.results["device"] = daemon.status()["device"]
            self.device = "cuda" if daemon.on_gpu else "cpu"

    def say(self, text):
        print(f"[{time.monotonic() - self.start:3.0f} s] {text}", flush=True)

    def problems(self, names, each):
        dtype = "float16" if self.device == "cuda" else "float32"
        problems = [Problem(name, dtype, self.options.tokens, self.folder) for name in names]
        return problems * min(each, self.options.clients)

    @contextmanager
    def attempt(self, name):
        """A failure is reported, and the rest go on."""
        try:
            yield
        except Exception as error:
            traceback.print_exc(limit=-2)
            self.results["failures"].append(f"{name}: {error!r}"[:60] + f"... {error}"[-200:])
        if self.options.json:
            self.options.json.write_text(json.dumps(self.results, indent=1))

    @contextmanager
    def daemon(self, problems, cache, tune=None, drivers=None):
        """A new daemon that has the problems' models published."""
        environment = {"CUDA_CACHE_PATH": drivers or self.folder / "driver"}
        environment |= {"POCL_CACHE_DIR": drivers} if drivers else {}
        with tempfile.NamedTemporaryFile("w", suffix=".conf") as settings:
            print("[daemon]", *self.options.set, sep="\n", file=settings, flush=True)
            daemon = harness.Daemon(
                *("--config", settings.name),
                tune=tune,
                device=self.options.device,
                cache=cache,
                environment=environment,
            )
            try:
                daemon.start()
                for problem in set(problems):
                    daemon.ctl("publish", problem.name, problem.path.read_text())
                yield daemon
                self.ours.ask([(leave,)] * len(self.ours.members))
                daemon.process.terminate()  # which completes the cache's file
                with suppress(Exception):
                    daemon.process.wait(5)
            except Exception:
                print(daemon.log[-1500:])
                raise
            finally:
                daemon.close(check=False)

    @contextmanager
    def profile(self, daemon):
        """Gives a dict, to which it adds what the daemon did meanwhile."""

        def processor_seconds():
            seconds = {}
            for stat in Path(f"/proc/{daemon.pid}/task").glob("*/stat"):
                with suppress(OSError):
                    name, fields = stat.read_text().split(" (", 1)[1].rsplit(") ", 1)
                    ticks = sum(map(int, fields.split()[11:13]))
                    seconds[f"{name} {stat.parent.name}"] = ticks / os.sysconf("SC_CLK_TCK")
            return seconds

        figures, before, spent = {}, daemon.status(), processor_seconds()
        yield figures
        after = daemon.status()
        counts = {key: after[key] - before[key] for key in COUNTERS if key in after}
        threads = {key: round(x - spent.get(key, 0), 2) for key, x in processor_seconds().items()}
        counts["threads_s"] = {key: x for key, x in threads.items() if x >= 0.1}
        if counts.get("batches"):
            counts["batch_size"] = round(counts["batched_jobs"] / counts["batches"], 1)
        busiest = max(after["connections"], key=lambda each: each["jobs"])
        figures["profile"] = counts | {"plans": after["plans"], "connection": busiest}

    def prepare(self, rows, stack):
        """Exports, right answers and the peers' CUDA contexts, all at once."""
        names = dict.fromkeys(name for row in rows.values() for name in row.models)
        chores = [chore for problem in self.problems(names, 1) for chore in problem.chores()]
        has_peers = "peer" in self.options.sides and any(row.peer for row in rows.values())
        if chores or has_peers or any(name.startswith("torch") for name in rows):
            import torch

            import networks.exported  # noqa: F401

            torch.set_num_threads(1)  # a pool of threads would not survive a fork
            self.results["torch"] = torch.__version__
            self.say("PyTorch is imported")
        gc.freeze()
        helpers = Crowd(4 * self.options.patience)
        helpers.tell(chores)
        if has_peers and self.device == "cuda":
            with self.attempt("MPS"):
                self.start_peers(32 if "small" in rows else 12, stack)
        with self.attempt("exporting"):
            helpers.hear()
        helpers.close()

    def start_peers(self, count, stack):
        """If this fails, later peers run without MPS, and the table says so."""
        environment = self.peers.environment = stack.enter_context(mps())
        try:
            self.peers.ask([(start_cuda,)] * min(count, self.options.clients))
        except Exception:
            self.peers.environment = {}
            raise
        self.results["mps"] = mps_control(environment, command="get_server_list\n").isdigit()
        self.say("the peers have started")


def start_cuda():
    stream_of("cuda")


def cell(figures):
    parts = []
    if "rate" in figures:
        times = f"{figures['median'] / 1e3:.2f} / {figures['p99'] / 1e3:.2f} ms"
        parts.append(f"{figures['rate']:,.0f}/s, {times}")
    return "; ".join(parts + ([figures["note"]] if "note" in figures else []))


def line(name, sides):
    ours, peer = sides.get("ours", {}), sides.get("peer", {})
    speed = f"{ours['rate'] / peer['rate']:.2f}×" if "rate" in ours and "rate" in peer else ""
    first = f"; first second {ours['first_second']:,}" if name == "minilm-1" and ours else ""
    return f"| {name} | {cell(ours)}{first} | {cell(peer)} | {speed} | {ROWS[name].target} |"


def main(words):
    options = parse_options(words)
    harness.use_build()
    patterns = options.only.split(",")
    rows = {name: row for name, row in ROWS.items() if any(fnmatch(name, p) for p in patterns)}
    stage = Stage(options)
    results = stage.results
    with stage.attempt("the run"), ExitStack() as stack:
        try:
            stage.prepare(rows, stack)
            stage.say("the models are ready")
            for name, row in rows.items():
                sides = results["rows"][name] = {}
                for side in filter(vars(row).get, options.sides.split(",")):
                    with stage.attempt(f"{name}, {side}"):
                        sides[side] = getattr(row, side)(stage)
                stage.say(line(name, sides))
                if options.profile:
                    print(json.dumps(sides.get("ours")), flush=True)
        finally:
            stage.ours.close()
            stage.peers.close()
    peer = "PyTorch under MPS" if results.get("mps") else "PyTorch, without MPS"
    print("", results["device"], *results["failures"], sep="\n")
    print(f"| work | gpufuse: rate, median / 99th percentile | {peer} | speed | target |")
    print("|---|---|---|---|---|", *(line(*row) for row in results["rows"].items()), sep="\n")
    return int(bool(results["failures"]))
