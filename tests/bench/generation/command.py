"""Generates text with decoders of published sizes and random weights, token in to token out, beside
torch.compile with CUDA graphs and a static cache.

All rows are made ready at once, and then timed in turn.
"""

import argparse
import json
import signal
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from fnmatch import fnmatch
from pathlib import Path

import harness
from networks import llama
from traffic.crowd import Crowd

from . import talkers
from .rows import ROWS, check

COUNTERS = "jobs", "batched_jobs", "batches", "launches", "compiles"


def parse_options(words):
    parser = argparse.ArgumentParser(prog="tests/bench generation", description=__doc__)
    add = parser.add_argument
    add("--only", default="*", help=f"patterns for the rows: {','.join(ROWS)}")
    add("--sides", default="ours,peer", choices=["ours,peer", "ours"], metavar="SIDES")
    add("--past", type=int, default=512, help="it doubles; the long prompt has four times as many")
    add("--clients", type=int, default=16, help="of the crowd")
    add("--sizes", choices=llama.SIZES, help="of every model, in place of its own")
    add("--dtype", default="f16", choices=["f16", "f32"])
    add("--tune", default="off", choices=["off", "rapid", "normal"])
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="a [daemon] setting")
    add("--profile", action="store_true", help="print all figures, and the daemon's counts")
    add("--patience", type=float, default=300, help="seconds, within which a row must be ready")
    add("--device", help="the daemon's device selector")
    add("--json", type=Path, help="save the results here")
    return parser.parse_args(words)


class Side:
    """Processes that talk with one model. They are forked before any thread is started."""

    def __init__(self, stack, options, model, count):
        self.options, self.past, self.clients = options, options.past, options.clients
        self.sizes = llama.SIZES[options.sizes or model]
        self.crowd, self.count = Crowd(options.patience), count
        self.ready_by = time.monotonic() + options.patience
        stack.callback(self.crowd.close)
        self.ask(int, count=count)

    def patience(self):
        return self.ready_by - time.monotonic() if self.ready_by else self.options.patience

    def ask(self, *order, count=1):
        self.crowd.patience = self.patience()
        return self.crowd.ask([order] * count)

    def settle(self, traffic):
        traffic()

    @contextmanager
    def profile(self):
        yield {}


def import_peer():
    from . import peer  # noqa: F401


def become_peer(*arguments):
    from .peer import PyTorch

    talkers.become(PyTorch, *arguments)


class Peer(Side):
    def start(self, name, export):
        self.ask(import_peer)
        length = 4 * self.past if name == "prompt" else 1
        capacity = 4 * self.past if name == "prompt" else 2 * self.past
        compiled = [length] if ROWS[name].peer else []
        self.ask(become_peer, export.result(), self.sizes, capacity, compiled)


class Server:
    """A daemon with an empty cache, and one model published."""

    def __init__(self, options, settings, export):
        self.daemon = harness.Daemon("--config", settings, tune=options.tune, device=options.device)
        self.connection = self.daemon.start().connect()
        self.connection.load(path := export.result()).publish("model")
        self.file_bytes = sum(file.stat().st_size for file in path.parent.iterdir())


class Ours(Side):
    def start(self, server):
        self.server = server.result(self.patience())
        self.itemsize = int(self.options.dtype[1:]) // 8
        talker = talkers.Ours, self.server.daemon.socket, "@model", self.sizes, self.options.dtype
        self.ask(talkers.become, *talker, count=self.count)

    def status(self):
        return self.server.connection.status()

    def settle(self, traffic):
        """Until the traffic needs nothing more built."""
        for _ in range(5):
            before = self.status()["compiles"]
            traffic()
            harness.wait_until(
                lambda: not self.status()["background_tunings"], "plans", self.patience()
            )
            if self.status()["compiles"] == before:
                break

    @contextmanager
    def profile(self):
        counts, before = {}, self.status()
        yield counts
        after = self.status()
        counts |= {key: after[key] - before[key] for key in COUNTERS}


class Run:
    def __init__(self, stack, options):
        self.options, self.start = options, time.monotonic()
        patterns = options.only.split(",")
        self.rows = {n: row for n, row in ROWS.items() if any(fnmatch(n, p) for p in patterns)}
        self.results = {"rows": {name: {} for name in self.rows}, "failures": []}
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.settings = self.folder / "gpufused.conf"
        self.settings.write_text("\n".join(["[daemon]", *options.set]))
        self.ours, self.peers, self.logits = {}, {}, {}
        stack.callback(self.close_daemons)
        for name, row in self.rows.items():
            self.ours[name] = Ours(stack, options, row.model, row.clients or options.clients)
            if row.has_reference and "peer" in options.sides:
                self.peers[name] = Peer(stack, options, row.model, 1)

    def close_daemons(self):
        for daemon in list(harness.Daemon.instances):
            daemon.close(check=False)

    def say(self, text):
        print(f"[{time.monotonic() - self.start:3.0f} s] {text}", flush=True)

    @contextmanager
    def attempt(self, name, side):
        """A failure is reported, and the rest go on."""
        try:
            yield
        except Exception as error:
            traceback.print_exc(limit=-2)
            self.results["failures"].append(
                f"{name}, {side}: {type(error).__name__} {str(error)[-200:]}"
            )
            (self.ours if side == "ours" else self.peers).pop(name)
        if self.options.json:
            self.options.json.write_text(json.dumps(self.results, indent=1))

    def export(self, model):
        sizes, dtype = (
            llama.SIZES[self.options.sizes or model],
            f"f{int(self.options.dtype[1:]) // 8}",
        )
        bits = 4 if model == "8b" else None
        return llama.export(self.folder / model, sizes, dtype, bits, last_only=True)

    def warm(self, name, kind, side, *arguments):
        with self.attempt(name, kind):
            side.start(*arguments)
            self.logits[name, kind] = self.rows[name].warm(side)
            side.ready_by = None
            self.say(f"{name}, {kind}: ready")

    def prepare(self):
        pool, servers, warmings = ThreadPoolExecutor(4 * len(ROWS)), {}, []
        models = {row.model for row in self.rows.values()}
        exports = {model: pool.submit(self.export, model) for model in models}
        for name, row in self.rows.items():
            export, key = exports[row.model], (row.model, row.starts_cold)
            if key not in servers:
                servers[key] = pool.submit(Server, self.options, self.settings, export)
            warmings.append(pool.submit(self.warm, name, "ours", self.ours[name], servers[key]))
            if name in self.peers:
                warmings.append(
                    pool.submit(self.warm, name, "peer", self.peers[name], name, export)
                )
        wait(warmings)

    def measure(self, name):
        row, sides = self.rows[name], self.results["rows"][name]
        if name in self.ours:
            with self.attempt(name, "ours"):
                self.results["device"] = self.ours[name].status()["device"]
                if name in self.peers:
                    both = self.logits[name, "ours"], self.logits[name, "peer"]
                    sides["error"] = check(*both, "PyTorch")
                sides["ours"] = row.ours(self.ours[name])
        if name in self.peers and row.peer:
            with self.attempt(name, "peer"):
                sides["peer"] = row.peer(self.peers[name])
        self.say(json.dumps({name: sides}) if self.options.profile else line(name, sides))


def cell(figures):
    parts = [f"{figures['rate']:,.0f}/s"] if "rate" in figures else []
    if "median" in figures:
        parts[0] += f", {figures['median']:.2f} / {figures['p99']:.2f} ms"
    return "; ".join(parts + ([figures["note"]] if "note" in figures else []))


def line(name, sides):
    ours, peer = sides.get("ours", {}), sides.get("peer", {})
    speed = f"{ours['rate'] / peer['rate']:.2f}×" if ours and peer else ""
    return f"| {name} | {cell(ours)} | {cell(peer)} | {speed} | {ROWS[name].target} |"


def main(words):
    harness.use_build()
    with ExitStack() as stack:
        run = Run(stack, parse_options(words))
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that its processes end too
        run.prepare()
        for name in run.rows:
            run.measure(name)
    results = run.results
    print("", results.get("device"), *results["failures"], sep="\n")
    print("| work | gpufuse: tokens, median / 99th percentile | torch.compile | speed | target |")
    print("|---|---|---|---|---|", *(line(*row) for row in results["rows"].items()), sep="\n")
    return int(bool(results["failures"]))
