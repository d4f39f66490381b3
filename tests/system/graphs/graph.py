"""Writes a workload as Python: `y = g.Relu(g.Add(x, 1))`, evaluating the reference as it goes."""

import itertools
import math
from functools import partial

import numpy as np

import reference
from reference.values import FLOATS, NAMES, NUMPY, Value

from .case import Case


def tensor(dtype, data):
    """An array in the workload's inline form."""
    array = np.asarray(data, NUMPY[dtype])
    numbers = (array.astype(float) if dtype in FLOATS else array).ravel().tolist()
    numbers = [number if math.isfinite(number) else str(number) for number in numbers]
    return {"dtype": dtype, "shape": list(array.shape), "data": numbers}


def draw(generator, dtype, shape, spread=1.0):
    """Normal floats, small integers or fair booleans."""
    if dtype in FLOATS:
        data = generator.standard_normal(shape, NUMPY["f64" if dtype == "f64" else "f32"]) * spread
    else:
        data = generator.integers(-9 if dtype[0] == "i" else 0, 2 if dtype == "bool" else 10, shape)
    return np.asarray(data).astype(NUMPY[dtype])


def edge_values(dtype):
    """The values at which operators tend to go wrong."""
    if dtype == "bool":
        return np.array([False, True])
    if dtype in FLOATS:
        sizes = [0, 1e-4, 0.3, 0.5, 0.99, 1, 1.5, 2, 2.5, 3, 7, 20, 100, 255.5, 6e4, np.inf]
        return np.array([*sizes, *-np.array(sizes), np.nan]).astype(NUMPY[dtype])
    info = np.iinfo(NUMPY[dtype])
    sizes = [0, 1, 2, 3, 7, info.bits - 1, info.bits, 55, 110, info.max // 2 + 1, info.max]
    below = [-size for size in sizes[1:]] + [info.min] if info.min else []
    return np.array(sizes + below, NUMPY[dtype])


class Graph:
    """Tensors are their names. `keys` are the workload's optional keys."""

    def __init__(self, seed=0, **keys):
        self.generator = np.random.default_rng(seed)
        self.keys = keys
        self.inputs, self.constants, self.ops, self.kept = [], [], [], []
        self.subgraphs, self.numbers = [], itertools.count()
        self.arrays, self.values = {}, {}
        self.layouts, self.aliases = {}, {}

    def __getattr__(self, name):
        if name not in reference.OPERATORS:
            raise AttributeError(name)
        return partial(self.op, name)

    def _declare(self, ports, prefix, array):
        name = f"{prefix}{next(self.numbers)}"
        ports.append({"name": name, "dtype": NAMES[array.dtype], "shape": list(array.shape)})
        self.arrays[name] = array
        self.values[name] = Value.exactly(array, given=True)
        return name

    def input(self, dtype, data):
        return self._declare(self.inputs, "x", np.asarray(data, NUMPY[dtype]))

    def constant(self, dtype, data):
        """One that is bound by name at load."""
        return self._declare(self.constants, "c", np.asarray(data, NUMPY[dtype]))

    def random(self, dtype, *shape, spread=1.0):
        return self.input(dtype, draw(self.generator, dtype, shape, spread))

    def weights(self, dtype, *shape, spread=1.0):
        return self.constant(dtype, draw(self.generator, dtype, shape, spread))

    def op(self, operator, *operands, results=None, **attributes):
        """Returns the result's name, or a list of names if a number of `results` is given."""
        names = [f"{operator.lower()}{next(self.numbers)}" for _ in range(results or 1)]
        op = {"op": operator, "in": list(operands), "out": names}
        if attributes:
            op["attrs"] = attributes
        reference.apply(op, self.values, self.keys.get("precision"), self.subgraphs)
        self.ops.append(op)
        return names if results else names[0]

    def subgraph(self, build, *like):
        """`build` takes a name for each of `like`, a tensor's name or a Value, and returns the
        results' names. Its operators leave the graph, and so do the names that they define."""
        first, inputs = len(self.ops), []
        for model in like:
            inputs.append(f"p{next(self.numbers)}")
            self.values[inputs[-1]] = self.values[model] if isinstance(model, str) else model
        outputs = list(build(*inputs))
        ops = self.ops[first:]
        del self.ops[first:]
        for name in inputs + [name for op in ops for name in op["out"]]:
            del self.values[name]
        name = f"s{len(self.subgraphs)}"
        self.subgraphs.append({"name": name, "inputs": inputs, "ops": ops, "outputs": outputs})
        return name

    def loop(self, count, condition, carried, build, stacked=0):
        like = Value.exactly(np.int64(0)), Value.exactly(np.True_), *carried
        body = self.subgraph(build, *like)
        return self.Loop(count, condition, *carried, body=body, results=len(carried) + stacked)

    def keep(self, name):
        """Makes a result an output, though a later operator reads it."""
        self.kept.append(name)
        return name

    @property
    def outputs(self):
        read = {operand for op in self.ops for operand in op["in"] if isinstance(operand, str)}
        return [
            name for op in self.ops for name in op["out"] if name in self.kept or name not in read
        ]

    def case(self):
        workload = {"version": 1, "inputs": self.inputs, "constants": self.constants}
        workload |= {"ops": self.ops, "outputs": self.outputs, **self.keys}
        if self.subgraphs:
            workload["subgraphs"] = self.subgraphs
        return Case(workload, self.arrays, self.layouts, self.aliases)


def pictures(g, dtype, shape, channels_last):
    """An input seen as planes, and the function that turns a result back into its layout."""
    if not channels_last:
        return g.random(dtype, *shape), lambda y: y
    rank = len(shape)
    pixels = g.random(dtype, shape[0], *shape[2:], shape[1])
    planes = g.Transpose(pixels, perm=[0, rank - 1, *range(1, rank - 1)])
    return planes, lambda y: g.Transpose(y, perm=[0, *range(2, rank), 1])


def operator_types(operator):
    """The types that the operator must take for its first operand: ONNX's, where it is clear."""
    import onnx  # slow to import, and few tests need it

    if operator == "Fill" or operator in reference.composed.OPERATORS:
        return reference.values.TYPES
    schema = onnx.defs.get_schema(
        operator, {"Swish": 24, "Expm1": 29, "Log1p": 29}.get(operator, 23)
    )
    variable = schema.inputs[operator == "Where"].type_str
    (allowed,) = (
        c.allowed_type_strs for c in schema.type_constraints if c.type_param_str == variable
    )
    spelling = {"f32": "float", "f64": "double"}
    types = [t for t in reference.values.TYPES if f"tensor({spelling.get(t, NUMPY[t])})" in allowed]
    if operator in ("Erf", "Shrink", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp"):
        return tuple(dtype for dtype in types if dtype in FLOATS)
    return tuple(types)
