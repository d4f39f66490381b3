"""The one way in which everything is timed, gpufuse and its peers alike."""

import statistics
import time

BATCH = 20
ROUNDS = 5
SLOW = 10_000  # µs; beside a call this long, a batch has no launch cost to hide


def microseconds(call, drain=None, repeats=1):
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    if drain:
        drain()
    return (time.perf_counter() - start) / repeats * 1e6


def batch_times(call, drain=None):
    """The wall time of a call in each of some drained batches, in microseconds."""
    microseconds(call, drain)
    repeats = BATCH if microseconds(call, drain) < SLOW else 1
    microseconds(call, drain, repeats)
    return [microseconds(call, drain, repeats) for _ in range(ROUNDS)]


def batch_time(call, drain=None):
    return statistics.median(batch_times(call, drain))


def awaited_time(call):
    """The median wall time of a call that waits for its result, over a second or five calls."""
    call()
    times, end = [], time.perf_counter() + 1
    while len(times) < ROUNDS or time.perf_counter() < end:
        times.append(microseconds(call))
    return statistics.median(times)
