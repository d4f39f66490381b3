"""How a graph of the sweep is written down. The result is a workload, which peers interpret."""

import math
import random
from dataclasses import dataclass, field
from functools import partial

BYTES = {"bool": 1, "u8": 1, "i8": 1, "f16": 2, "bf16": 2, "i32": 4, "f32": 4}
BYTES |= {"i64": 8, "u64": 8, "f64": 8}
GRAPHS = {}


def graph(dtypes="f16", **variants):
    """Adds a row for each type of each variant, whose value is the function's other arguments."""

    def add(function):
        family = function.__module__.rpartition(".")[2]
        for variant, arguments in (variants or {"": ()}).items():
            for dtype in dtypes.split():
                name = "-".join(filter(None, [f"{family}.{function.__name__}", variant, dtype]))
                GRAPHS[name] = function, arguments, dtype
        return function

    return add


@dataclass
class Port:
    name: str
    dtype: str
    shape: tuple
    scale: float = 1  # of normal values
    bounds: tuple = ()  # of even ones, in their place

    @property
    def bytes(self):
        return math.prod(self.shape) * BYTES[self.dtype]

    def entry(self):
        return {"name": self.name, "dtype": self.dtype, "shape": list(self.shape)}


def infix(op, swapped=False):
    return lambda a, b: a.sketch.apply(op, *((b, a) if swapped else (a, b)))


@dataclass
class Value:
    sketch: "Sketch" = field(repr=False)
    name: str

    __add__, __sub__, __mul__, __truediv__ = map(infix, ["Add", "Sub", "Mul", "Div"])
    __radd__, __rsub__ = infix("Add", True), infix("Sub", True)
    __rmul__, __rtruediv__ = infix("Mul", True), infix("Div", True)
    __matmul__, __pow__, __lt__, __gt__ = map(infix, ["MatMul", "Pow", "Less", "Greater"])

    def turn(self, *order):
        return self.sketch.Transpose(self, perm=order)

    def view(self, *shape):
        return self.sketch.Reshape(self, shape)

    def cut(self, axis, start, end, step=1):
        return self.sketch.Slice(self, [start], [end], [axis], [step])

    def to(self, dtype):
        return self.sketch.Cast(self, to=dtype)

    def sum(self, *axes, keepdims=1):
        return self.sketch.ReduceSum(self, axes, keepdims=keepdims)

    def mean(self, *axes, keepdims=1):
        return self.sketch.ReduceMean(self, axes, keepdims=keepdims)


class Sketch:
    """One row at one seed. Any operator is a method. `shrink` divides the sizes that fill a GPU."""

    def __init__(self, name, seed, shrink=1, widen=False):
        function, arguments, dtype = GRAPHS[name]
        self.dtype = "f32" if widen and BYTES[dtype] == 2 else dtype
        self.random, self.shrink = random.Random(f"{name} {seed}"), shrink
        self.inputs, self.constants, self.ops = [], [], []
        self.useful = 0  # operations, where they far outnumber the elements of the ports
        self.channels_last = False
        results = function(self, *arguments)
        self.outputs = [v.name for v in (results if isinstance(results, tuple) else [results])]

    def __getattr__(self, op):
        if not op[0].isupper():
            raise AttributeError(op)
        return partial(self.apply, op)

    def apply(self, op, *operands, **attributes):
        names = [x.name if isinstance(x, Value) else x for x in operands]
        self.ops.append({"op": op, "in": names, "out": [f"v{len(self.ops)}"], "attrs": attributes})
        return Value(self, self.ops[-1]["out"][0])

    def pick(self, *choices):
        return self.random.choice(choices)

    def between(self, low, high, multiple=1):
        return self.random.randint(-(-low // multiple), high // multiple) * multiple

    def many(self, low, high, multiple=1):
        """As `between`, for a size that shrinks."""
        return max(self.between(low, high, multiple) // self.shrink // multiple, 1) * multiple

    def rows(self, *others):
        """So many that, with the other dimensions, a tensor is too large for a GPU's cache."""
        each = math.prod(others)
        return self.many(2**25 // each + 1, 2**26 // each + 1)

    def matrix(self, *widths, **details):
        width = self.pick(*(widths or (768, 1024, 1280, 2048, 3072, 4096, 5120)))
        shape = self.rows(width), width
        return self.input(*shape, **details), *shape

    def input(self, *shape, dtype=None, **details):
        self.inputs.append(Port(f"x{len(self.inputs)}", dtype or self.dtype, shape, **details))
        return Value(self, self.inputs[-1].name)

    def weight(self, *shape, dtype=None, fan=1, **details):
        name = f"w{len(self.constants)}"
        self.constants.append(Port(name, dtype or self.dtype, shape, fan**-0.5, **details))
        return Value(self, name)

    def picture(self, layout, batch, channels, *space):
        """Always seen as [batch, channel, space...]. `restore` gives a result the same layout."""
        self.channels_last = layout == "last"
        if not self.channels_last:
            return self.input(batch, channels, *space)
        rank = len(space) + 2
        return self.input(batch, *space, channels).turn(0, rank - 1, *range(1, rank - 1))

    def restore(self, y):
        rank = len(self.inputs[0].shape)
        return y.turn(0, *range(2, rank), 1) if self.channels_last else y

    def workload(self):
        return {
            "version": 1,
            "inputs": [port.entry() for port in self.inputs],
            "constants": [port.entry() for port in self.constants],
            "ops": self.ops,
            "outputs": self.outputs,
        }

    def sizes(self):
        return " ".join("×".join(map(str, p.shape)) for p in (self.inputs + self.constants)[:4])
