"""The rows. Each has a function of our side, and perhaps one of the peer's, which give figures."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from . import talkers
from .talkers import begin, generate, read_prompts

STEPS = 3  # single tokens before logits are compared
TOLERANCE = 0.03  # of those, in the 2-norm


def check(logits, expected, what):
    error = np.linalg.norm(logits - expected) / np.linalg.norm(expected)
    if not error < TOLERANCE:
        raise ValueError(f"the logits are {error:.2g} from those of {what}")
    return float(error)


def checked_logits(side, length, steps):
    """Tokens that come singly must give what they do as a prompt."""
    [logits] = side.ask(talkers.logits_after, length, steps)
    if steps:
        check(logits, side.ask(talkers.logits_after, length + steps, 0)[0], "one prompt")
    return logits


def timing(runs):
    """Of several processes' moments, while all were generating."""
    start, end = max(run[0] for run in runs), min(run[-1] for run in runs)
    rate = sum(np.sum((run > start) & (run <= end)) for run in runs) / (end - start)
    times = np.concatenate([np.diff(run) for run in runs]) * 1e3
    return {"rate": rate} | dict(
        zip(("median", "p99", "worst"), np.percentile(times, [50, 99, 100]))
    )


def tokens_of(side, count=1, tokens=None):
    side.ask(begin, side.past, count=count)
    return timing(side.ask(generate, tokens or side.past, time.monotonic() + 0.02, count=count))


def warm_tokens(side, count=1):
    logits = checked_logits(side, side.past, STEPS)
    side.settle(lambda: tokens_of(side, count, side.past // 8))
    return logits


def alone(side):
    with side.profile() as counts:
        figures = tokens_of(side)
    return figures | counts


def alone_with_memory(side):
    figures, sizes = alone(side), side.sizes
    state = 2 * sizes.layers * 2 * side.past * sizes.shared_heads * sizes.depth * side.itemsize
    share = (side.status()["device_bytes"] - state) / side.server.file_bytes
    return figures | {"note": f"{share:.2f}× the file, plus the state"}


def warm_sampling(side):
    side.ask(talkers.start_sampling)
    side.settle(lambda: tokens_of(side, 1, side.past // 8))


def together(side):
    one = tokens_of(side)
    with side.profile() as counts:
        figures = tokens_of(side, side.clients)
    return figures | counts | {"note": f"{figures['rate'] / one['rate']:.1f}× one client"}


def warm_prompt(side):
    logits = checked_logits(side, 4 * side.past, 0)
    side.settle(lambda: None)
    return logits


def prompt(side):
    [spans] = side.ask(read_prompts, 4 * side.past, 7)
    seconds = np.median(np.diff(spans))
    return {"rate": 4 * side.past / seconds, "note": f"{seconds * 1e3:.1f} ms"}


def warm_neighbours(side):
    warm_prompt(side)
    warm_tokens(side, 4)


def neighbours(side):
    """Four clients generate, and a fifth sends a prompt now and then."""
    usual = tokens_of(side, 4)["median"]
    side.ask(begin, side.past, count=4)
    start, pause = time.monotonic() + 0.02, side.past * usual / 1e3 / 12
    orders = [(generate, side.past, start)] * 4 + [(read_prompts, 4 * side.past, 8, start, pause)]
    *runs, spans = side.crowd.ask(orders)
    times = np.concatenate(
        [
            np.diff(run)[(run[1:] > began) & (run[:-1] < ended)]
            for run in runs
            for began, ended in spans
        ]
    )
    tail, prompts = np.percentile(times, 99) * 1e3, np.median(np.diff(spans)) * 1e3
    note = f"{tail / usual:.1f}×: {tail:.2f} ms against {usual:.2f}; a prompt takes {prompts:.0f}"
    return {"note": note}


def warm_start(side):
    side.ask(begin, 5)
    side.ask(generate, 20)


def compiles(side):
    before = side.status()
    figures = timing(side.ask(generate, 8 * side.past - 25))
    side.settle(lambda: None)
    made, awaited = (
        side.status()[key] - before[key] for key in ("compiles", "foreground_compiles")
    )
    return figures | {
        "note": f"{made} compiles, {awaited} awaited; slowest {figures['worst']:.1f} ms"
    }


@dataclass(frozen=True)
class Row:
    model: str
    target: str
    warm: Callable  # may return logits, which the two sides must agree on
    ours: Callable
    peer: Callable | None = None
    has_reference: bool = False  # the peer is run for its logits, if for nothing else
    starts_cold: bool = False  # it shares no daemon with the model's other rows
    clients: int | None = 1  # None: as many as the options say


ROWS = {
    "135m": Row("135m", "2×", warm_tokens, alone, alone, True),
    "1b": Row("1b", "1.5×", warm_tokens, alone, alone, True),
    "8b": Row("8b", "400/s; 1.15×", warm_tokens, alone_with_memory, None, True),
    "crowd": Row("1b", "9×", lambda side: warm_tokens(side, side.clients), together, clients=None),
    "prompt": Row("1b", "1×", warm_prompt, prompt, prompt, True),
    "neighbours": Row("1b", "3×", warm_neighbours, neighbours, clients=5),
    "compiles": Row("135m", "6, none awaited", warm_start, compiles, starts_cold=True),
    "sampled": Row("135m", "", warm_sampling, alone),
}
