"""The rows. Each has a function for our side, and most have one for the peer's."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from .clients import Neighbour, Ours, OursSmall, PyTorchSmall, Session, act, become
from .measuring import peer_traffic, soon, spell, summary, traffic_figures
from .routes import Compiled, compiled_overhead, our_workers, peer_workers, session_overhead
from .stage import Cast

MINILM, RESNET = ("minilm",), ("resnet50",)
FOUR = ("minilm", "resnet50", "vit", "bert")
PEER_BATCH = 32


def our_traffic(stage, cast):
    problems = stage.problems(cast.names, cast.each)
    with stage.warm_daemon(cast) as daemon:
        stage.join(cast, stage.ours)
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


def our_small_jobs(stage, cast):
    with stage.daemon(cast, stage.folder / "small.db") as daemon, stage.profile(daemon) as figures:
        figures |= small_jobs(stage, stage.ours, OursSmall, str(daemon.socket))
    return figures


def peer_small_jobs(stage):
    return small_jobs(stage, stage.peers, PyTorchSmall, stage.device)


def new_lengths(stage, cast):
    with stage.warm_daemon(cast):
        stage.join(cast, stage.ours)
        [(first, repeat)] = stage.ours.ask([(act, "new_lengths")])
    note = f"{first * 1e6:,.0f} µs, {first / repeat:.2f}× a repeat"
    return {"first": first * 1e6, "repeat": repeat * 1e6, "note": note}


def neighbours(stage, cast, _):
    """The neighbour's kernels are in neither our cache nor the driver's."""
    busy, other = stage.problems(["minilm", "resnet50"], 1)
    seconds, figures, notes = stage.options.seconds, {}, []
    with stage.warm_daemon(cast, drivers=tempfile.mkdtemp(dir=stage.scratch.name)) as daemon:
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


def compiles(stage, cast):
    """Jobs alone would leave out the classes that another plan served meanwhile."""
    longest, largest = 4 * stage.options.tokens, stage.options.tokens // 2
    shapes = [(1, length) for length in range(1, longest + 1)]
    shapes += [(batch, length) for batch in range(2, largest + 1) for length in (9, longest)]
    doublings = [(2**bits // 2 + 1, 2**bits) for bits in range(largest.bit_length())]
    cast = cast._replace(each=len(doublings))
    count = len(stage.problems(cast.names, cast.each))
    with stage.daemon(cast, None, tune="off") as daemon:
        stage.join(cast, stage.ours)
        stage.ours.ask([(act, "visit", shapes[first::count]) for first in range(count)])
        for first in range(0, len(doublings), count):
            stage.ours.ask([(act, "build", b, (1, longest)) for b in doublings[first:][:count]])
        status = daemon.status()
    note = f"{status['compiles']} compiles, {status['foreground_compiles']} of them awaited"
    return {"compiles": status["compiles"], "plans": status["plans"], "note": note}


@dataclass
class Row:
    target: str
    casts: list  # which are prepared, and given to `ours`
    ours: Callable
    peer: Callable | None = None


def traffic(target, names, each, peer_each=None, batch=1):
    peer = partial(peer_traffic, names=names, each=peer_each or each, batch=batch)
    return Row(target, [Cast(names, each)], our_traffic, peer)


SESSIONS = [Cast(MINILM, 1, Session), Cast(RESNET, 1, Session)]
ROWS = {
    "small": Row("1×", [Cast(())], our_small_jobs, peer_small_jobs),
    "minilm-1": traffic("1×; 2 ms", MINILM, 1),
    "minilm-12": traffic("1.5×", MINILM, 12),
    "minilm-64": traffic("1× batches of 32", MINILM, 64, 1, PEER_BATCH),
    "resnet50-12": traffic("1.5×", RESNET, 12),
    "four": traffic("1×", FOUR, 3),
    "torch-12": Row(
        "1.2×; an eighth; 0.5 s", [Cast(MINILM, 12, Compiled)], our_workers, peer_workers
    ),
    "torch-minilm": Row("+100 µs at most", [Cast(MINILM, 2, Compiled)], compiled_overhead),
    "torch-resnet50": Row("+100 µs at most", [Cast(RESNET, 2, Compiled)], compiled_overhead),
    "onnxruntime": Row("+100 µs at most", SESSIONS, session_overhead),
    "lengths": Row("1.2× at most", [Cast(MINILM)], new_lengths),
    "neighbours": Row("95%, +2 ms", [Cast(MINILM), Cast(RESNET)], neighbours),
    "compiles": Row("40 at most", [Cast(MINILM)], compiles),
}
