"""What a workload should compute: ONNX's opset 23 under gpufuse's arithmetic rules, in NumPy.

It shares nothing with the compiler, and test_reference.py holds it to ONNX's own vectors.
"""

import numpy as np

from . import (
    choices,
    composed,
    contractions,
    control,
    draws,
    pointwise,
    reductions,
    resize,
    scatters,
    signals,
    views,
    windows,
)
from .values import FLOATS, NUMPY, Value, round_once, round_stored, working_type

OPERATORS = {
    name: function
    for family in (
        composed,
        pointwise,
        views,
        reductions,
        contractions,
        windows,
        resize,
        scatters,
        signals,
        draws,
        choices,
        control,
    )
    for name, function in family.OPERATORS.items()
}

# The type of a bare number in each place; None, like any later place, is that of its neighbours.
PLACES = {name: (None, "i64") for name in OPERATORS if name.startswith("Reduce")}
PLACES |= dict.fromkeys(
    ["Reshape", "Squeeze", "Unsqueeze", "Split", "Expand", "Tile", "Trilu", "CumSum"], (None, "i64")
)
PLACES |= dict.fromkeys(["CenterCropPad", "CumProd", "Unpack", "AffineGrid"], (None, "i64"))
PLACES |= {
    "OneHot": ("i64", "f32"),
    "Gather": (None, "i64"),
    "GatherElements": (None, "i64"),
    "GatherND": (None, "i64"),
    "ScatterElements": (None, "i64"),
    "ScatterND": (None, "i64"),
    "TopK": (None, "i64"),
    "MaxUnpool": (None, "i64", "i64"),
    "Col2Im": (None, "i64", "i64"),
    "DFT": (None, "i64", "i64"),
    "STFT": (None, "i64", None, "i64"),
    "HannWindow": ("i64",),
    "HammingWindow": ("i64",),
    "BlackmanWindow": ("i64",),
    "MelWeightMatrix": ("i64", "i64", "i64", "f32", "f32"),
    "ConstantOfShape": ("i64",),
    "Slice": (None, "i64", "i64", "i64", "i64"),
    "Pad": (None, "i64", None, "i64"),
    "Resize": (None, "f32", "f32", "i64"),
    "Where": ("bool",),
    "If": ("bool",),
    "Loop": ("i64", "bool"),
    "Compress": (None, "bool"),
    "NonMaxSuppression": (None, None, "i64", "f32", "f32"),
    "Attention": (*[None] * 6, "i64"),
}


def tensor_value(tensor):
    """From the form {"dtype", "shape", "data"}."""
    dtype, data = tensor["dtype"], tensor["data"]
    if isinstance(data, bytes):
        data = np.frombuffer(data, NUMPY[dtype])
    elif dtype in FLOATS:
        data = round_once(dtype, np.array([float(number) for number in data]))
    else:
        data = np.array(data, NUMPY[dtype])
    return Value.exactly(data.reshape(tensor["shape"]), dtype, given=True)


def operands_of(op, scope):
    places = [*PLACES.get(op["op"], ()), *[None] * len(op["in"])]
    operands = [
        scope[entry]
        if isinstance(entry, str)
        else tensor_value(entry)
        if isinstance(entry, dict)
        else entry
        for entry in op["in"]
    ]
    typed = [o.dtype for o, place in zip(operands, places) if isinstance(o, Value) and not place]

    def number(entry, dtype):
        data = round_stored(working_type(dtype), entry) if dtype in FLOATS else entry
        return Value.exactly(data, dtype, given=True)

    return [
        o if o is None or isinstance(o, Value) else number(o, place or typed[0])
        for o, place in zip(operands, places)
    ]


def subgraph_function(name, scope, precision, subgraphs):
    subgraph = next(each for each in subgraphs if each["name"] == name)

    def call(*values):
        inner = scope | dict(zip(subgraph.get("inputs", []), values, strict=True))
        for op in subgraph.get("ops", []):
            apply(op, inner, precision, subgraphs)
        return tuple(inner[name] for name in subgraph["outputs"])

    return call


@np.errstate(all="ignore")
def apply(op, scope, precision=None, subgraphs=()):
    """Runs one operator. Adds its results to `scope` as later ones see them, and returns them."""
    operands = operands_of(op, scope)
    if precision and op["op"] in [*contractions.OPERATORS, *composed.PRODUCTS]:
        error = {"f16": 2.0**-11, "tf32": 2.0**-10}[precision]
        operands[:2] = [value.widened(value.size * error + 2.0**-25) for value in operands[:2]]
    attributes = {
        name: tensor_value(value) if isinstance(value, dict) else value
        for name, value in op.get("attrs", {}).items()
    }
    for name in attributes.keys() & control.SUBGRAPHS:
        attributes[name] = subgraph_function(attributes[name], scope, precision, subgraphs)
    results = OPERATORS[op["op"]](*operands, **attributes)
    results = results if isinstance(results, tuple) else (results,)
    named = {name: value for name, value in zip(op["out"], results) if name}
    scope.update({name: value.settled() for name, value in named.items()})
    return named


def evaluate(workload, arrays):
    """The Value of each output, given the inputs and the constants that have no data."""
    scope = {name: Value.exactly(array, given=True) for name, array in arrays.items()}
    scope |= {c["name"]: tensor_value(c) for c in workload.get("constants", []) if "data" in c}
    results = dict(scope)
    for op in workload["ops"]:
        results |= apply(op, scope, workload.get("precision"), workload.get("subgraphs", ()))
    return {name: results[name] for name in workload["outputs"]}


@np.errstate(all="ignore")
def difference(expected, actual):
    """A sentence on how an array departs from a Value, or None."""
    if (actual.dtype, actual.shape) != (NUMPY[expected.dtype], expected.shape):
        return f"is {actual.dtype}{list(actual.shape)}, not {expected.dtype}{list(expected.shape)}"
    wrong = np.argwhere(~expected.admits(actual))
    if not len(wrong):
        return None
    at = tuple(wrong[0])
    bounds = f" ({expected.low[at]:.9g} to {expected.high[at]:.9g})" if expected.is_float else ""
    return (
        f"has {len(wrong)} of {actual.size} wrong, from {wrong[0].tolist()} to "
        f"{wrong[-1].tolist()}: the first is {actual[at].item()}, not {expected.data[at]}{bounds}"
    )
