"""Measures gpufuse beside every peer that is present, checking each result before timing it.

Compiling and tuning come first and in parallel; timings are taken afterwards, on a quiet device.
The parts `serving`, `generation` and `jit` run by themselves, and have options of their own.
"""

import argparse
import json
import os
import time
import traceback
from contextlib import ExitStack, contextmanager
from fnmatch import fnmatch
from pathlib import Path

import figures
import harness
import report
from measure import Bench
from peers import PEERS
from rows import GROUPS


def parse_options():
    parser = argparse.ArgumentParser(prog="tests/bench", description=__doc__)
    add, parts = parser.add_argument, [*GROUPS, *figures.PARTS]
    add("parts", nargs="*", metavar="PART", help=f"any of {', '.join(parts)}; default all")
    add("--only", default="*", help="patterns for the rows, such as 'bias_gelu*,adam'")
    add("--peers", default=",".join(PEERS), help="default %(default)s; or none")
    add("--tune", default="normal", choices=["off", "rapid", "normal", "exhaustive"])
    add("--device", help="the daemon's device selector")
    add("--json", type=Path, help="save the results here, for report.py")
    options = parser.parse_args()
    options.parts = options.parts or parts
    options.peers = [] if options.peers == "none" else options.peers.split(",")
    if unknown := (set(options.parts) - set(parts)) | (set(options.peers) - set(PEERS)):
        parser.error(f"unknown: {', '.join(unknown)}")
    return options


class Results:
    """Saved after every step, so that a run which is cut short loses nothing."""

    def __init__(self, path, **header):
        self.path, self.start = path, time.monotonic()
        self.data = header | {"rows": [], "figures": [], "failures": []}

    @contextmanager
    def step(self, name):
        try:
            yield
        except Exception as error:
            traceback.print_exc(limit=-3)
            self.data["failures"].append(f"{name}: {error}"[:300])
        if self.path:
            self.path.write_text(json.dumps(self.data, indent=1))

    def say(self, text):
        print(f"[{time.monotonic() - self.start:3.0f} s] {text}", flush=True)


def chosen_rows(options, on_gpu):
    return [
        (group, row if on_gpu else row.for_cpu())
        for group in options.parts
        for row in GROUPS.get(group, [])
        if any(fnmatch(row.name, pattern) for pattern in options.only.split(","))
    ]


def main():
    options = parse_options()
    harness.use_build()
    if options.device:
        os.environ["GPUFUSE_TEST_DEVICE"] = options.device
    with ExitStack() as stack:
        bench = Bench(stack, options.peers, options.tune)
        results = Results(options.json, **bench.description())
        results.say(bench.description())
        rows = chosen_rows(options, bench.on_gpu)
        if rows:
            bench.prepare([row for _, row in rows], results)
            with results.step("copy rate"):
                results.data["copy_rate"] = bench.copy_rate()
        for group, row in rows:
            with results.step(row.name):
                results.data["rows"].append({"group": group} | bench.measure(row, results))
                results.say(report.row_line(results.data, results.data["rows"][-1]))
        for part in filter(figures.PARTS.get, options.parts):
            with results.step(part):
                for figure in figures.PARTS[part](bench):
                    results.data["figures"].append(figure)
                    results.say(": ".join(figure))
    print("", report.markdown(results.data), *results.data["failures"], sep="\n")
    return int(bool(results.data["failures"]))
