"""Grows a random graph, one recipe at a time.

A recipe adds an operator or a familiar pattern to a tensor of the graph. It is taken back if the
reference can no longer say much about its results, so every graph that is kept is a sharp test.
"""

import math
import random
from functools import cache

import numpy as np

from reference import control
from reference.values import FLOATS, NAMES, NUMPY, TYPES

from .case import Layout
from .graph import Graph, draw, edge_values, operator_types, tensor

LENGTHS = [1, 1, 1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 8, 9, 12, 13, 16, 16, 17, 24, 31, 32, 33, 48, 64]
LENGTHS += [65, 96, 127, 128, 257, 1000, 4099, 70001]
COMMON_TYPES = TYPES + ("f32",) * 9 + ("f16",) * 6 + ("bf16", "i32")
UNTYPED = "Where", "Constant", "ConstantOfShape", "Range", "NonMaxSuppression", *control.OPERATORS

types_of = cache(operator_types)


class Unfit(Exception):
    """The recipe does not suit this tensor."""


def require(condition):
    if not condition:
        raise Unfit


def is_sharp(value):
    if value.data.size == 0:
        return True
    if not value.is_float:
        return value.unknown.mean() <= 0.2
    usable = ~value.unknown & np.isfinite(value.data)
    if usable.mean() < 0.6 or value.size.max() > 1e9:
        return False
    return np.median(value.radius[usable]) <= 0.05 * value.size[usable].mean() + 1e-6


class Growth(Graph):
    def __init__(self, seed, most_elements):
        super().__init__(seed)
        self.dice = random.Random(seed)
        self.choose, self.between = self.dice.choice, self.dice.randint
        self.room = min(self.choose([64, 512, 512, 4096, 4096, 32768, 262144]), most_elements)
        self.with_empty_axes, self.with_edge_values = self.chance(0.06), self.chance(0.12)

    def chance(self, probability):
        return self.dice.random() < probability

    def options(self, **choices):
        """Each attribute is left at its default half the time."""
        return {name: self.choose(values) for name, values in choices.items() if self.chance(0.5)}

    def length(self, most=70):
        if self.with_empty_axes and self.chance(0.2):
            return 0
        return self.choose([length for length in LENGTHS if length <= max(most, 1)])

    def new_shape(self, rank):
        shape = []
        for left in range(rank, 0, -1):
            room = self.room / max(math.prod(shape), 1)
            shape.append(
                self.length(min(room, 3 * room ** (1 / left) if self.chance(0.7) else room))
            )
        return self.dice.sample(shape, rank)

    def shape(self, name):
        return self.values[name].shape

    def dtype(self, name):
        return self.values[name].dtype

    def spelt(self, axis, rank):
        return axis - rank if self.chance(0.3) else axis

    def axis(self, x):
        rank = len(self.shape(x))
        require(rank)
        return self.spelt(self.dice.randrange(rank), rank)

    def axes(self, x):
        rank = len(self.shape(x))
        require(rank)
        return [self.spelt(a, rank) for a in self.dice.sample(range(rank), self.between(1, rank))]

    def data(self, dtype, shape, spread=1.0):
        require(math.prod(shape) <= 8 * self.room)
        data = draw(self.generator, dtype, shape, spread)
        if dtype in FLOATS and self.chance(0.1):
            data = np.round(data.astype(float) * 2).astype(data.dtype)  # with ties
        if self.with_edge_values:
            edges = self.generator.choice(edge_values(dtype), shape)
            data = np.where(self.generator.random(shape) < 0.04, edges, data)
        return data

    def given(self, data):
        """The data as an input, a constant or an inline tensor."""
        dtype = NAMES[data.dtype]
        if data.size <= 16 and self.chance(0.15):
            return tensor(dtype, data)
        return self.constant(dtype, data) if self.chance(0.4) else self.input(dtype, data)

    def operand(self, dtype, shape, spread=1.0):
        """A tensor of the graph if one fits, or else a new one."""
        fitting = [n for n, v in self.values.items() if (v.dtype, v.shape) == (dtype, tuple(shape))]
        if fitting and self.chance(0.6):
            return self.choose(fitting)
        return self.given(self.data(dtype, shape, spread))

    def narrowed(self, shape):
        """A shape that broadcasts to this one."""
        if self.chance(0.45):
            return list(shape)
        return [1 if self.chance(0.4) else n for n in shape[self.between(0, len(shape) // 2) :]]

    def number(self, dtype):
        if dtype in FLOATS:
            return self.choose([0, 1, -1, 2, 0.5, 0.125, 3, -0.3, 1.7, 255])
        return self.chance(0.5) if dtype == "bool" else self.choose([0, 1, 2, 3, 7, 100])

    def companion(self, x, may_widen=True):
        """An operand to go with x in a pointwise operator."""
        dtype, shape = self.dtype(x), self.shape(x)
        if self.chance(0.2):
            return self.number(dtype)
        if may_widen and self.chance(0.5):
            fitting = [
                n for n, v in self.values.items() if v.dtype == dtype and self.joins(v, shape)
            ]
            return self.choose(fitting)
        if may_widen and len(shape) < 8 and self.chance(0.2):
            shape = [self.length(4), *(self.length(9) if n == 1 else n for n in shape)]
        return self.operand(dtype, self.narrowed(shape))

    def joins(self, value, shape):
        return all(1 in (a, b) or a == b for a, b in zip(value.shape[::-1], shape[::-1]))

    def op(self, operator, *operands, **attributes):
        typed = next((operand for operand in operands if isinstance(operand, str | dict)), None)
        if typed and operator not in UNTYPED:
            dtype = typed["dtype"] if isinstance(typed, dict) else self.dtype(typed)
            require(dtype in types_of(operator))
        shapes = [self.shape(operand) for operand in operands if isinstance(operand, str)]
        if all(
            self.joins(self.values[o], s) for o in operands if isinstance(o, str) for s in shapes
        ):
            require(math.prod(np.broadcast_shapes(*shapes)) <= 16 * self.room)
        results = super().op(operator, *operands, **attributes)
        for name in self.ops[-1]["out"]:
            value = self.values[name]
            require(value.rank <= 8 and value.data.size <= 8 * self.room and is_sharp(value))
        return results

    def attempt(self, recipe, x):
        lists = self.inputs, self.constants, self.ops, self.subgraphs
        tables = self.arrays, self.values
        sizes = [len(part) for part in lists + tables]
        try:
            recipe(self, x or self.start())
        except Unfit:
            for part, size in zip(lists + tables, sizes):
                while len(part) > size:
                    part.pop() if isinstance(part, list) else part.popitem()
            return False
        return True

    def start(self):
        dtype = self.choose(COMMON_TYPES)
        shape = self.new_shape(self.choose([0, 1, 1, 2, 2, 2, 2, 3, 3, 3, 4, 4, 4, 4, 5, 6, 8]))
        return self.input(dtype, self.data(dtype, shape))

    def grow(self, recipes, weights):
        wanted = self.choose([1, 2, 3, 3, 4, 4, 5, 6, 8])
        while len(self.ops) < wanted:
            (recipe,) = self.dice.choices(recipes, weights)
            for _ in range(4 if self.ops else 40):
                x = self.ops[-1]["out"][0] if self.ops else None
                if x and self.chance(0.25):
                    x = self.choose(list(self.values))
                if self.attempt(recipe, x):
                    break
        self.kept = [name for op in self.ops for name in op["out"] if self.chance(0.12)]

    def layout(self, rank, steps):
        if self.chance(0.5):
            return Layout(self.choose([0, 0, 0, 1, 3]), resident=self.chance(0.5))
        return Layout(
            offset=self.choose([0, 0, 1, 2, 5]),
            order=tuple(self.dice.sample(range(rank), rank)) if self.chance(0.4) else (),
            steps=tuple(self.choose(steps) for _ in range(rank)) if self.chance(0.6) else (),
            gap=self.choose([0, 0, 1, 8]),
            resident=self.chance(0.5),
        )

    def bind(self):
        """Chooses layouts, aliases and symbolic dimensions."""
        inputs = [port["name"] for port in self.inputs]
        for port in self.inputs:
            port["shape"] = [f"n{n}" if self.chance(0.3) else n for n in port["shape"]]
        if self.chance(0.5):
            for name in inputs + self.outputs:
                self.layouts[name] = self.layout(len(self.shape(name)), [1, 1, 1, 1, -1, 2, -3])
        for name in self.outputs:
            size = NUMPY[self.dtype(name)].itemsize
            free = [n for n in inputs if n not in self.aliases.values()]
            alike = [n for n in free if NUMPY[self.dtype(n)].itemsize == size]
            if alike and self.chance(0.2):
                self.aliases[name] = over = self.choose(alike)
                if self.shape(over) == self.shape(name) and self.chance(0.7):
                    self.layouts[name] = self.layouts.get(over, Layout())
