"""If, Loop and Scan. A subgraph comes as a function from Values to a tuple of them."""

import numpy as np

from .values import Value, moved

SUBGRAPHS = {"then_branch", "else_branch", "body"}


def one(value):
    [number] = np.ravel(value.tolist())
    return number


def if_(condition, then_branch, else_branch):
    return then_branch() if one(condition) else else_branch()


def stacked(rows, like, axis=0, backwards=0):
    if not rows:
        return Value.exactly(np.zeros(0), like.dtype)
    return moved(lambda *parts: np.stack(parts, axis), *rows[:: -1 if backwards else 1])


def loop(count=None, condition=None, *carried, body):
    def turn(number, values):
        return body(Value.exactly(np.int64(number)), Value.exactly(np.True_), *values)

    holds, turns = condition is None or one(condition), []
    while holds and (count is None or len(turns) < one(count)):
        goes_on, *results = turn(len(turns), carried)
        holds, carried = one(goes_on), results[: len(carried)]
        turns.append(results[len(carried) :])
    types = turns[0] if turns else turn(0, carried)[1 + len(carried) :]
    return *carried, *(stacked([row[i] for row in turns], like) for i, like in enumerate(types))


def scan(*operands, body, num_scan_inputs, **lists):
    def entry(name, place):
        return lists[f"scan_{name}"][place] if f"scan_{name}" in lists else 0

    def row(place, turn):
        at = -1 - turn if entry("input_directions", place) else turn
        return moved(lambda data: data.take(at, entry("input_axes", place)), scanned[place])

    carried, scanned, turns = operands[:-num_scan_inputs], operands[-num_scan_inputs:], []
    [length] = {value.shape[entry("input_axes", i)] for i, value in enumerate(scanned)}
    assert length, "the reference needs a turn, to learn the types"
    for turn in range(length):
        results = body(*carried, *(row(place, turn) for place in range(num_scan_inputs)))
        carried = results[: len(carried)]
        turns.append(results[len(carried) :])
    return *carried, *(
        stacked(rows, None, entry("output_axes", i), entry("output_directions", i))
        for i, rows in enumerate(zip(*turns))
    )


OPERATORS = {"If": if_, "Loop": loop, "Scan": scan}
