"""The rows. Each has a function for our side, and most have one for the peer's."""

import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from .clients import Neighbour, Ours, OursSmall, PyTorchSmall, Routes, act, become
from .compiled import our_workers, overhead, peer_workers
from .measuring import peer_traffic, settle, soon, spell, summary, traffic_figures

FOUR = ("minilm", "resnet50", "vit", "bert")
PEER_BATCH = 32


def join(stage, daemon, problems):
    stage.ours.ask([(become, Ours, problem, str(daemon.socket)) for problem in problems])


def warm_cache(stage, problems):
    """Serves this traffic, with no tuning, until it needs nothing more built."""
    cache = stage.folder / f"{'+'.join(dict.fromkeys(p.name for p in problems))}.db"
    with stage.daemon(problems, cache, tune="off") as daemon:
        join(stage, daemon, problems)
        settle(stage, daemon, len(problems))
    return cache


def our_traffic(stage, names, each):
    problems = stage.problems(names, each)
    with stage.daemon(problems, warm_cache(stage, problems)) as daemon:
        join(stage, daemon, problems)
        if len(problems) > 1:
            spell(stage.ours, len(problems), 0.5)
        with stage.profile(daemon) as figures:
            figures |= traffic_figures(stage.ours, problems, stage.options.seconds)
    return figures


def small_jobs(stage, crowd, *client):
    by_count = {}
    for count in sorted({min(count, stage.options.clients) for count in (1, 8, 16, 32)}):
        crowd.ask([(become, *client, stage.options.seconds / 2)] * count)
        each = crowd.ask([(act, "figures", soon())] * count)
        by_count[count] = {"rate": sum(figures["rate"] for figures in each)} | {
            key: float(np.median([figures[key] for figures in each])) for key in ("median", "p99")
        }
    best = max(by_count, key=lambda count: by_count[count]["rate"])
    note = f"best with {best}; alone {by_count[1]['median']:.1f} µs"
    return by_count[best] | {"processes": by_count, "note": note}


def our_small_jobs(stage):
    with stage.daemon([], stage.folder / "small.db") as daemon, stage.profile(daemon) as figures:
        figures |= small_jobs(stage, stage.ours, OursSmall, str(daemon.socket))
    return figures


def peer_small_jobs(stage):
    return small_jobs(stage, stage.peers, PyTorchSmall, stage.device)


def new_lengths(stage):
    problems = stage.problems(["minilm"], 1)
    with stage.daemon(problems, warm_cache(stage, problems)) as daemon:
        join(stage, daemon, problems)
        [(first, repeat)] = stage.ours.ask([(act, "new_lengths")])
    note = f"{first * 1e6:,.0f} µs, {first / repeat:.2f}× a repeat"
    return {"first": first * 1e6, "repeat": repeat * 1e6, "note": note}


def onnx_runtime(stage):
    """With no tuning, which would reach the two workloads at different moments."""
    figures, notes = {}, []
    for problem in stage.problems(["minilm", "resnet50"], 1):
        with stage.daemon([problem], warm_cache(stage, [problem]), tune="off") as daemon:
            stage.ours.ask([(become, Routes, problem, str(daemon.socket))])
            stage.ours.ask([(act, "compare", 0.5)])
            [times] = stage.ours.ask([(act, "compare", stage.options.seconds)])
        direct, through, more = (seconds * 1e6 for seconds in times)
        figures[problem.name] = {"direct": direct, "through": through, "more": more}
        notes.append(f"{problem.name} {more:+,.0f} µs on {direct:,.0f}")
    return figures | {"note": "; ".join(notes)}


def neighbours(stage):
    """The neighbour's kernels are in neither our cache nor the driver's."""
    busy, other = stage.problems(["minilm", "resnet50"], 1)
    seconds, figures, notes = stage.options.seconds, {}, []
    with tempfile.TemporaryDirectory() as folder:
        cache = Path(shutil.copy(warm_cache(stage, [busy]), folder))
        with stage.daemon([busy], cache, drivers=Path(folder)) as daemon:
            socket = str(daemon.socket)
            stage.ours.ask([(become, Ours, busy, socket), (become, Neighbour, other, socket)])
            spell(stage.ours, 1, 1)
            usual = figures["usual"] = summary(spell(stage.ours, 1, seconds), seconds)
            for deed in ("cold_start", "tuning"):
                start = soon()
                orders = [(act, "spell", start, 1.5 * seconds, 0), (act, deed, start)]
                own, took = stage.ours.ask(orders)
                beside = figures[deed] = summary([own], min(took, 1.5 * seconds))
                share, delay = beside["rate"] / usual["rate"], beside["p99"] - usual["p99"]
                notes.append(f"{deed.replace('_', ' ')}: {share:.0%}, {delay / 1e3:+.2f} ms")
    return figures | {"note": "; ".join(notes)}


def compiles(stage):
    """Jobs alone would leave out the classes that another plan served meanwhile."""
    longest, largest = 4 * stage.options.tokens, stage.options.tokens // 2
    shapes = [(1, length) for length in range(1, longest + 1)]
    shapes += [(batch, length) for batch in range(2, largest + 1) for length in (9, longest)]
    doublings = [(2**bits // 2 + 1, 2**bits) for bits in range(largest.bit_length())]
    problems = stage.problems(["minilm"], len(doublings))
    count = len(problems)
    with stage.daemon(problems, None, tune="off") as daemon:
        join(stage, daemon, problems)
        stage.ours.ask([(act, "visit", shapes[first::count]) for first in range(count)])
        for first in range(0, len(doublings), count):
            stage.ours.ask([(act, "build", b, (1, longest)) for b in doublings[first:][:count]])
        status = daemon.status()
    note = f"{status['compiles']} compiles, {status['foreground_compiles']} of them awaited"
    return {"compiles": status["compiles"], "plans": status["plans"], "note": note}


@dataclass
class Row:
    target: str
    models: tuple
    ours: Callable
    peer: Callable | None = None


def traffic(target, names, each, peer_each=None, batch=1):
    peer = partial(peer_traffic, names=names, each=peer_each or each, batch=batch)
    return Row(target, names, partial(our_traffic, names=names, each=each), peer)


ROWS = {
    "small": Row("1×", (), our_small_jobs, peer_small_jobs),
    "minilm-1": traffic("1×; 2 ms", ("minilm",), 1),
    "minilm-12": traffic("1.5×", ("minilm",), 12),
    "minilm-64": traffic("1× batches of 32", ("minilm",), 64, 1, PEER_BATCH),
    "resnet50-12": traffic("1.5×", ("resnet50",), 12),
    "four": traffic("1×", FOUR, 3),
    "lengths": Row("1.2× at most", ("minilm",), new_lengths),
    "onnxruntime": Row("+100 µs at most", ("minilm", "resnet50"), onnx_runtime),
    "neighbours": Row("95%, +2 ms", ("minilm", "resnet50"), neighbours),
    "compiles": Row("40 at most", ("minilm",), compiles),
    "torch-minilm": Row("+100 µs", ("minilm",), partial(overhead, name="minilm")),
    "torch-resnet50": Row("+100 µs", ("resnet50",), partial(overhead, name="resnet50")),
    "torch-12": Row("1.2×; an eighth; 0.5 s", ("minilm",), our_workers, peer_workers),
}
