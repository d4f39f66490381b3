"""What the rows share: daemons, crowds, caches and the results."""

import json
import os
import shutil
import tempfile
import time
import traceback
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import harness

from .clients import Ours, act, become, leave
from .crowd import Crowd
from .problems import Problem

COUNTERS = "jobs", "batched_jobs", "batches", "launches", "compiles", "foreground_compiles"


class Cast(NamedTuple):
    """So many clients of one kind for each of some models. Casts of one name share a cache."""

    names: tuple
    each: int = 1
    kind: type = Ours

    @property
    def name(self):
        return "+".join([self.kind.__name__.lower(), *self.names])


class Stage:
    def __init__(self, options):
        self.options, self.folder, self.start = options, options.folder.resolve(), time.monotonic()
        self.folder.mkdir(parents=True, exist_ok=True)
        self.ours, self.peers = Crowd(options.patience), Crowd(options.patience)
        self.troupes = {}  # by cast, the crowds that have traced a model, and so must last
        self.scratch = tempfile.TemporaryDirectory(prefix="serving-")
        self.results = {"rows": {}, "failures": []}
        with self.daemon(Cast(()), self.folder / "small.db") as daemon:
            self.results["device"] = daemon.status()["device"]
            self.device = "cuda" if daemon.on_gpu else "cpu"
        self.dtype = options.dtype or ("float16" if self.device == "cuda" else "float32")

    def close(self):
        for crowd in self.ours, self.peers, *self.troupes.values():
            crowd.close()
        self.scratch.cleanup()

    def say(self, text):
        print(f"[{time.monotonic() - self.start:3.0f} s] {text}", flush=True)

    def problems(self, names, each):
        problems = [Problem(name, self.dtype, self.options.tokens, self.folder) for name in names]
        return problems * min(each, self.options.clients)

    def socket(self, cast):
        return f"{self.scratch.name}/{cast.name}.sock"

    def warm_cache(self, cast):
        return self.folder / f"{cast.name}-{self.dtype}-{self.options.tokens}.db"

    def join(self, cast, crowd, count=None):
        problems = self.problems(cast.names, cast.each)[:count]
        if cast in self.troupes:
            crowd.ask([(act, "first_result")] * len(problems))
        else:
            crowd.ask([(become, cast.kind, problem, self.socket(cast)) for problem in problems])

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
    def warm_daemon(self, cast, **options):
        """On a copy of the cast's cache, so that no row gains from another's tuning."""
        cache = shutil.copy(self.warm_cache(cast), tempfile.mkdtemp(dir=self.scratch.name))
        with self.daemon(cast, cache, **options) as daemon:
            yield daemon
            self.ours.ask([(leave,)] * len(self.ours.members))

    @contextmanager
    def daemon(self, cast, cache, tune=None, drivers=None, publishes=True):
        """A new daemon that has the cast's models published."""
        environment = {"CUDA_CACHE_PATH": drivers or self.folder / "driver"}
        environment["POCL_KERNEL_CACHE"] = None  # daemons that fill it at once can spoil a binary
        with tempfile.NamedTemporaryFile("w", suffix=".conf") as settings:
            print("[daemon]", *self.options.set, sep="\n", file=settings, flush=True)
            daemon = harness.Daemon(
                *("--config", settings.name),
                tune=tune,
                device=self.options.device,
                socket=self.socket(cast),
                cache=cache,
                environment=environment,
            )
            try:
                daemon.start()
                for problem in self.problems(cast.names, 1) if publishes else ():
                    daemon.ctl("publish", problem.name, problem.path.read_text())
                yield daemon
                daemon.process.terminate()  # which completes the cache's file
                with suppress(Exception):
                    daemon.process.wait(self.options.patience if tune == "off" else 5)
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
