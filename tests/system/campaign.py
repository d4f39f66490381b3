"""Runs seeded random graphs three ways (fused, unfused, NumPy) for as long as it is given.

Each worker has a daemon of its own. A failing case is shrunk, printed and saved.

    ./dev campaign --seeds 0:10000 --minutes 5
    ./dev campaign --replay build/failures/seed-123
"""

import argparse
import multiprocessing
import os
import sys
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import gpufuse
import harness
from graphs.case import Case
from graphs.recipes import random_case
from graphs.runner import Checker
from graphs.shrink import shrink
from graphs.staged_recipes import staged_case


def parse_options():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("--seeds", default="0:1000", help="FIRST:END, or a list such as 5,17")
    add("--minutes", type=float, default=10, help="start no graph after this long")
    add("--workers", type=int, default=os.cpu_count())
    add("--device", help="the daemons' device selector")
    add("--target", help="write kernels for this target, such as portable")
    add("--oclgrind", action="store_true", help="simulate, and fail on races and stray accesses")
    add(
        "--elements", type=int, default=2**18, help="roughly the largest tensor; changes the graphs"
    )
    add("--sizes", type=int, default=0, help="also run each graph at so many other sizes")
    add("--stages", action="store_true", help="with control flow and sizes that depend on data")
    add("--tune", metavar="LEVEL", help="also tune each graph, and check its specialised kernels")
    add("--shrink", type=int, default=3, help="how many failures each worker shrinks")
    add("--failures", type=Path, default=harness.ROOT / "build/failures")
    add("--replay", type=Path, nargs="+", metavar="DIRECTORY", help="run saved cases instead")
    return parser.parse_args()


def items_of(options):
    if options.replay:
        return options.replay
    if ":" in options.seeds:
        return range(*map(int, options.seeds.split(":")))
    return [int(seed) for seed in options.seeds.split(",")]


class Worker:
    def __init__(self, options):
        self.options, self.failures = options, 0
        target = ["--target", options.target] if options.target else []
        self.daemon = harness.Daemon(*target, device=options.device, simulated=options.oclgrind)

    def fault(self, case, tune):
        """A sentence on what went wrong, or None. A hang ends with the daemon's death."""
        if not self.daemon.running:
            self.daemon.start()
        watchdog = threading.Timer(harness.PATIENCE, self.daemon.process.kill)
        watchdog.start()
        try:
            with Checker(self.daemon) as check:
                check(case, tune=tune, most_unknown=1)
                if self.options.sizes and case.workload.get("fuse", True):
                    check.at_many_sizes(case, 0, self.options.sizes)
        except (AssertionError, gpufuse.Error) as error:
            with suppress(AssertionError):
                harness.wait_until(lambda: not self.daemon.running, "a crash to end", 0.1)
            last_words = (
                "" if self.daemon.running else f"\ngpufused died:\n{self.daemon.log[-1500:]}"
            )
            return str(error).split("\n\n")[0] + last_words
        finally:
            watchdog.cancel()
        return None

    def report(self, name, case, tune, fault):
        self.failures += 1
        if self.failures <= self.options.shrink and not self.options.replay:
            case = shrink(case, lambda smaller: self.fault(smaller, tune))
            fault = self.fault(case, tune) or fault
        text = f"{fault}\n{case.describe()}\n"
        print(f"--- {name}\n{text}", flush=True)
        if not self.options.replay:
            case.save(self.options.failures / name)
            (self.options.failures / name / "fault.txt").write_text(text)

    def passes(self, item):
        saved = isinstance(item, Path)
        draw = staged_case if self.options.stages else random_case
        case = Case.load(item) if saved else draw(item, self.options.elements)
        ways = [("fused", True, None), ("unfused", False, None)]
        ways += [("tuned", True, self.options.tune)] if self.options.tune else []
        for way, fuse, tune in ways:
            if fault := self.fault(case.with_keys(fuse=fuse), tune):
                name = item.name if saved else f"seed-{item}"
                self.report(name, case.with_keys(fuse=fuse), tune, f"{way}: {fault}")
                return False
        return True


def work(options, deadline, taken, outcomes):
    worker, items = Worker(options), items_of(options)
    try:
        while time.monotonic() < deadline:
            with taken.get_lock():
                index = taken.value
                taken.value += 1
            if index >= len(items):
                break
            outcomes[index] = b"f"
            if worker.passes(items[index]):
                outcomes[index] = b"p"
    finally:
        worker.daemon.close(check=worker.daemon.running)


def main():
    options, start = parse_options(), time.monotonic()
    harness.use_build()
    items = items_of(options)
    outcomes = multiprocessing.Array("c", len(items))
    shared = options, start + 60 * options.minutes, multiprocessing.Value("q"), outcomes
    workers = [multiprocessing.Process(target=work, args=shared) for _ in range(options.workers)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    counts = Counter(outcomes.raw.decode())
    failed = [str(item) for item, outcome in zip(items, outcomes.raw.decode()) if outcome == "f"]
    print(
        f"{counts['p']} passed, {len(failed)} failed and {counts[chr(0)]} were not reached, "
        f"in {time.monotonic() - start:.0f} s. Failed: {','.join(failed) or 'none'}"
    )
    return int(bool(failed) or any(worker.exitcode for worker in workers))


if __name__ == "__main__":
    sys.exit(main())
