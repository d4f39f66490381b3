"""The suite's workloads at the sizes that are measured, and their data."""

import json
import math
import zlib
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

TYPES = {"u8": np.uint8, "f16": np.float16, "f32": np.float32}
BLOCK = 1_048_573  # elements; a prime, so that no row or tile repeats another


def substituted(item, numbers):
    if isinstance(item, dict):
        return {key: substituted(value, numbers) for key, value in item.items()}
    if isinstance(item, list):
        return [substituted(value, numbers) for value in item]
    return numbers.get(item, item)


@dataclass
class Operand:
    """A tensor whose elements are one random block, over and over: quick to make anywhere."""

    name: str
    shape: tuple
    block: np.ndarray

    @property
    def count(self):
        return math.prod(self.shape)

    def array(self):
        return np.resize(self.block, self.shape)


@dataclass(frozen=True)
class Row:
    graph: str  # the name of a workload in suite/
    dimensions: dict
    note: str = ""
    numbers: dict = field(default_factory=dict)  # fixed sizes of the workload, and their stand-ins
    shapes: dict = field(default_factory=dict)  # inputs whose shapes are replaced outright

    @property
    def name(self):
        return f"{self.graph} {self.note}".strip()

    @cached_property
    def workload(self):
        text = (Path(__file__).parent / "suite" / f"{self.graph}.json").read_text()
        workload = substituted(json.loads(text), self.numbers)
        for port in workload["inputs"]:
            port["shape"] = self.shapes.get(port["name"], port["shape"])
        return workload

    def for_cpu(self):
        """With a sixteenth of the work."""
        divisor = 4 if self.graph == "transpose_add" else 16
        sizes = {symbol: -(-size // divisor) for symbol, size in self.dimensions.items()}
        return replace(self, dimensions=sizes)

    def operand(self, port):
        shape = tuple(self.dimensions.get(length, length) for length in port["shape"])
        generator = np.random.default_rng(zlib.crc32(port["name"].encode()))
        count = min(math.prod(shape), BLOCK)
        if "data" in port:
            block = np.array(port["data"])
        elif port["dtype"] == "u8":
            block = generator.integers(0, 256, count)
        else:
            block = generator.standard_normal(count, np.float32)
        if port["name"] == "weight":
            block /= math.sqrt(math.prod(shape[1:]))
        if (self.graph, port["name"]) == ("adam", "v"):
            block = np.abs(block)
        return Operand(port["name"], shape, block.astype(TYPES[port["dtype"]]))

    @cached_property
    def inputs(self):
        return [self.operand(port) for port in self.workload["inputs"]]

    @cached_property
    def constants(self):
        return [self.operand(port) for port in self.workload.get("constants", [])]

    def bound_constants(self):
        ports = zip(self.workload.get("constants", []), self.constants)
        return {constant.name: constant.array() for port, constant in ports if "data" not in port}


def rows_of(graph, length):
    """About 2^26 elements, in rows of another length."""
    return Row(graph, {"rows": 2**26 // length}, f"rows of {length}", {4096: length})


def softmax_of(length):
    shapes = {"x": [4, 16, "n", length], "mask": [4, 1, 1, length]}
    return Row("masked_softmax", {"n": 2**20 // length}, f"rows of {length}", shapes=shapes)


MEMORY_BOUND = [
    Row("chain", {"n": 2**26}),
    Row("bias_gelu", {"rows": 16384}),
    Row("adam", {"n": 2**26}),
    Row("add_layernorm", {"rows": 16384}),
    Row("masked_softmax", {"n": 4}),
    Row("column_sum", {"rows": 16384}),
    Row("transpose_add", {"n": 8192}),
    Row("preprocess", {"n": 32}),
    Row("depthwise", {"n": 128}),
]

GROUPS = {
    "fill": [Row("fill", {"n": 2**28})],
    "memory": MEMORY_BOUND,
    "awkward": [
        Row("chain", {"n": 50_000_017}, "prime"),
        Row("adam", {"n": 30_000_001}, "prime"),
        *(rows_of("bias_gelu", length) for length in (127, 1000, 50257)),
        *(rows_of("add_layernorm", length) for length in (12, 127, 1000, 50257, 4_194_301)),
        *(softmax_of(length) for length in (127, 1000, 50257)),
        *(rows_of("column_sum", length) for length in (3, 127, 1000, 50257)),
        Row("transpose_add", {"n": 8191}, "prime"),
        Row("preprocess", {"n": 37}, "prime", {720: 719, 1280: 1277, 640: 641}),
        Row("depthwise", {"n": 331}, "3 channels", {144: 3, 56: 231}),
        Row("depthwise", {"n": 127}, "prime", {144: 139, 56: 53}),
    ],
    "matrix": [
        Row("matmul_f16", {"m": 4096}),
        Row("matmul_f32", {"m": 4096}),
        Row("conv_block", {"n": 64}),
        Row("attention", {"n": 8}),
    ],
    "skinny": [Row("matmul_f16", {"m": m}, f"m={m}") for m in (1, 16, 128, 1000)],
}
