"""A workload with its data, and with the place of each tensor in memory."""

import json
from dataclasses import asdict, dataclass, field, replace

import numpy as np

import reference
from reference.values import NUMPY

GUARD_BYTES = 256


@dataclass(frozen=True)
class Layout:
    """Where a tensor lies in a slab that has guard bytes at both ends."""

    offset: int = 0  # elements past an aligned address
    order: tuple = ()  # of the axes, outermost first
    steps: tuple = ()  # for each axis: negative reverses it, and 0 repeats one slice
    gap: int = 0  # unused elements after each innermost run
    resident: bool = False

    def place(self, shape, item_size):
        """The first element, the strides and the slab's length, all in elements."""
        strides, span = [0] * len(shape), 1
        guard = GUARD_BYTES // item_size
        first = guard + self.offset
        for depth, axis in enumerate(reversed(self.order or range(len(shape)))):
            step, length = self.steps[axis] if self.steps else 1, max(shape[axis], 1)
            strides[axis] = step * span
            first += max(-strides[axis], 0) * (length - 1)
            span = span * max(abs(step) * length, 1) + (self.gap if depth == 0 else 0)
        return first, strides, self.offset + span + 2 * guard


def describe_op(op):
    words = [*map(str, op["in"]), *(f"{k}={v}" for k, v in op.get("attrs", {}).items())]
    return f"{', '.join(op['out'])} = {op['op']}({', '.join(words)[:300]})"


@dataclass(frozen=True)
class Case:
    workload: dict
    arrays: dict  # the inputs, and the constants that have no data
    layouts: dict = field(default_factory=dict)  # by input or output; dense and shared if absent
    aliases: dict = field(default_factory=dict)  # the input whose slab an output is written over

    def expected(self):
        return reference.evaluate(self.workload, self.arrays)

    def with_keys(self, **keys):
        return replace(self, workload=self.workload | keys)

    def describe(self):
        lines = [
            f"{name}: {array.dtype}{list(array.shape)}"
            for name, array in sorted(self.arrays.items())
        ]
        lines += map(describe_op, self.workload["ops"])
        for subgraph in self.workload.get("subgraphs", []):
            lines.append(f"{subgraph['name']} takes {subgraph['inputs']} to {subgraph['outputs']}:")
            lines += [f"  {describe_op(op)}" for op in subgraph["ops"]]
        lines.append(f"outputs: {', '.join(self.workload['outputs'])}")
        lines += [f"{name}: {layout}" for name, layout in self.layouts.items()]
        lines += [f"{output} is written over {name}" for output, name in self.aliases.items()]
        return "\n".join(lines)

    def save(self, directory):
        """As files that gpufusectl takes too, though it knows nothing of the layouts."""
        directory.mkdir(parents=True, exist_ok=True)
        (directory / "workload.json").write_text(json.dumps(self.workload))
        layouts = {name: asdict(layout) for name, layout in self.layouts.items()}
        (directory / "bindings.json").write_text(json.dumps([layouts, self.aliases]))
        for name, array in self.arrays.items():
            np.save(directory / f"{name}.npy", array)

    @staticmethod
    def load(directory):
        workload = json.loads((directory / "workload.json").read_text())
        layouts, aliases = json.loads((directory / "bindings.json").read_text())
        arrays = {
            port["name"]: np.load(directory / f"{port['name']}.npy").view(NUMPY[port["dtype"]])
            for port in workload["inputs"] + workload["constants"]
            if "data" not in port
        }
        return Case(workload, arrays, {n: Layout(**v) for n, v in layouts.items()}, aliases)
