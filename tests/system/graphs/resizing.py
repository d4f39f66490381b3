"""Gives a case symbolic dimensions, and then other sizes, so that one workload meets many."""

import itertools
from dataclasses import replace

import numpy as np

import reference

from .graph import tensor

# Each side of 1, of the vectors' widths, and of the powers of two that part the classes.
SIZES = [0, 1, 2, 3, 4, 5, 7, 8, 9, 12, 15, 16, 17, 24, 31, 32, 33, 63, 64, 65, 100, 128, 129, 257]
MOST_ELEMENTS = 2**16


def with_symbols(case):
    """Axes of one length get one name. Shapes that the graph spells out, it computes instead."""
    inputs, sources = [], {}
    for port in case.workload["inputs"]:
        array = case.arrays[port["name"]]
        is_data = array.dtype != np.int64 or array.ndim > 1
        shape = [f"n{size}" if size > 1 and is_data else size for size in array.shape]
        inputs.append(port | {"shape": shape})
        for axis, size in enumerate(array.shape):
            if shape[axis] != size:
                sources.setdefault(size, (port["name"], axis))
    ops = [each for op in case.workload["ops"] for each in computing_its_shape(op, sources)]
    return case.with_keys(inputs=inputs, ops=ops)


def computing_its_shape(op, sources):
    given = op["in"][1] if op["op"] in ("Reshape", "Expand") else None
    sizes = given["data"] if isinstance(given, dict) else given
    if not isinstance(sizes, list) or not sources.keys() & set(sizes):
        return [op]
    stem, ops, parts = f"{op['out'][0]}_shape", [], []
    for place, size in enumerate(sizes):
        parts.append(f"{stem}{place}" if size in sources else tensor("i64", [size]))
        if size in sources:
            name, axis = sources[size]
            bounds = {"start": axis, "end": axis + 1}
            ops.append({"op": "Shape", "in": [name], "out": [parts[-1]], "attrs": bounds})
    ops.append({"op": "Concat", "in": parts, "out": [stem], "attrs": {"axis": 0}})
    return [*ops, op | {"in": [op["in"][0], stem]}]


def resized(case, sizes):
    """The same data, cut short or repeated."""
    arrays = dict(case.arrays)
    for port in case.workload["inputs"]:
        for axis, symbol in enumerate(port["shape"]):
            if symbol in sizes:
                places = np.arange(sizes[symbol])
                arrays[port["name"]] = arrays[port["name"]].take(places, axis, mode="wrap")
    return replace(case, arrays=arrays)


def with_fixed_shapes(case):
    ports = case.workload["inputs"]
    return case.with_keys(inputs=[p | {"shape": list(case.arrays[p["name"]].shape)} for p in ports])


def other_sizes(case, seed, count):
    """Up to `count` cases of the same workload that the reference takes."""
    generator = np.random.default_rng(seed)
    shapes = [port["shape"] for port in case.workload["inputs"]]
    symbols = sorted({size for shape in shapes for size in shape if isinstance(size, str)})

    def attempts():
        for _ in range(4 * count if symbols else 0):
            changed = generator.choice(symbols, generator.integers(1, 3))
            other = resized(case, {symbol: draw_size(generator, symbol) for symbol in changed})
            if all(array.size <= MOST_ELEMENTS for array in other.arrays.values()):
                yield other

    return itertools.islice(filter(is_valid, attempts()), count)


def draw_size(generator, symbol):
    """Half are near the first size, where the first plan will serve them."""
    near = int(symbol[1:]) + generator.choice([-8, -4, -2, -1, 1, 2, 4, 8])
    return max(near, 0) if generator.random() < 0.5 else generator.choice(SIZES)


def is_valid(case):
    """A Squeeze may give a result another rank, which its layout would not fit."""
    try:
        for name, value in reference.evaluate(
            with_fixed_shapes(case).workload, case.arrays
        ).items():
            if name in case.layouts:
                case.layouts[name].place(value.shape, 1)
    except (ValueError, IndexError, AssertionError, ZeroDivisionError):
        return False
    return True
