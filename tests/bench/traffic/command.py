"""Serves traffic from many processes, host to host, beside PyTorch processes under NVIDIA's MPS.

The models have random weights, and run in f16 on a GPU. PyTorch is needed to export them, once.
"""

import argparse
import json
import signal
import sys
from contextlib import ExitStack
from fnmatch import fnmatch
from pathlib import Path

import harness

from .preparing import prepare
from .rows import ROWS
from .stage import Stage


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
    add("--dtype", choices=["float16", "float32"], help="by default f16 on a GPU, else f32")
    add("--prepare", action="store_true", help="only export the models and warm the caches")
    add("--pause", action="store_true", help="once prepared, wait for a line of input or its end")
    add("--patience", type=float, default=60, help="seconds, after which a process has hung")
    add("--folder", type=Path, default=harness.ROOT / "build/serving", help="kept for later runs")
    add("--device", help="the daemon's device selector")
    add("--json", type=Path, help="save the results here, after each row")
    return parser.parse_args(words)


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


def measure(stage, name):
    sides, row = stage.results["rows"].setdefault(name, {}), ROWS[name]
    for side in filter(vars(row).get, stage.options.sides.split(",")):
        with stage.attempt(f"{name}, {side}"):
            sides[side] = getattr(row, side)(stage, *row.casts if side == "ours" else ())
    stage.say(line(name, sides))
    if stage.options.profile:
        print(json.dumps(sides.get("ours")), flush=True)


def main(words):
    options = parse_options(words)
    harness.use_build()
    patterns = options.only.split(",")
    rows = {name: row for name, row in ROWS.items() if any(fnmatch(name, p) for p in patterns)}
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))  # with its daemons
    stage = Stage(options)
    results = stage.results
    with stage.attempt("the run"), ExitStack() as stack:
        try:
            prepare(stage, rows.values(), stack)
            stage.say("prepared")
            if options.pause:
                sys.stdin.readline()
            for name in () if options.prepare else rows:
                measure(stage, name)
        finally:
            stage.close()
    peer = "PyTorch under MPS" if results.get("mps") else "PyTorch, without MPS"
    print("", results["device"], *results["failures"], sep="\n")
    print(f"| work | gpufuse: rate, median / 99th percentile | {peer} | speed | target |")
    print("|---|---|---|---|---|", *(line(*row) for row in results["rows"].items()), sep="\n")
    return int(bool(results["failures"]))
