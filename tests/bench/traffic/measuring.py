"""Has a crowd send requests for a while, and sums up how they fared."""

import time

import numpy as np

from harness import await_builds

from .clients import PyTorch, act, become


def soon():
    return time.monotonic() + 0.1


def summary(spells, seconds):
    """Of the requests that began within `seconds`."""
    rate, first, times = 0, 0, []
    for ends, each in spells:
        within = ends - each < seconds
        rate += within.sum() / max(ends[within].max(initial=0), seconds)
        first += (ends <= 1).sum()
        times.append(each[within])
    middle, tail, worst = np.percentile(np.concatenate(times) * 1e6, [50, 99, 100])
    return {"rate": rate, "first_second": int(first), "median": middle, "p99": tail, "worst": worst}


def spell(crowd, count, seconds):
    start = soon()
    return crowd.ask([(act, "spell", start, seconds, seed) for seed in range(count)])


def traffic_figures(crowd, problems, seconds):
    spells = spell(crowd, len(problems), seconds)
    figures = summary(spells, seconds)
    if len(set(problems)) > 1:
        figures["models"] = {
            problem.name: summary([s for s, p in zip(spells, problems) if p == problem], seconds)
            for problem in dict.fromkeys(problems)
        }
    return figures


def settle(crowd, daemon, count):
    """Sends traffic until it needs nothing more built. It pauses for the builds, which have a low
    priority, and would starve among many clients."""
    for _ in range(5):
        before = daemon.status()["compiles"]
        spell(crowd, count, 0.3)
        await_builds(daemon, crowd.patience)
        if daemon.status()["compiles"] == before:
            break


def peer_traffic(stage, names, each, batch=1):
    problems = stage.problems(names, each)
    stage.peers.ask([(become, PyTorch, problem, stage.device, batch) for problem in problems])
    spell(stage.peers, len(problems), 0.2)
    figures = traffic_figures(stage.peers, problems, stage.options.seconds)
    return figures | {"rate": figures["rate"] * batch}
