"""The workload that a function has written so far."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from .. import _dtypes
from .._dtypes import Array
from .._link import settled
from ..errors import Error

active: ContextVar[Any] = ContextVar("active", default=None)  # what `jit` is recording, if anything


def elementwise(value: Any) -> Array:
    """An argument or a captured array, whose operators must mean what an expression's do."""
    if isinstance(value, np.matrix):
        raise Error(
            "a matrix gives * and ** other meanings; pass np.asarray() of it", "unsupported"
        )
    return settled(value)


def type_name(dtype: DTypeLike) -> str:
    return _dtypes.NAMES[_dtypes.resolve(dtype)]


class Trace:
    """Tensors go by their names here."""

    def __init__(self) -> None:
        self.inputs: list[dict[str, Any]] = []
        self.ops: list[dict[str, Any]] = []
        self.constants: dict[str, Array] = {}
        self._by_content: dict[tuple[Any, ...], str] = {}

    def input(self, name: str, dtype: DTypeLike, rank: int) -> str:
        """Every axis is symbolic, so one trace serves all sizes."""
        shape = [f"{name}.{axis}" for axis in range(rank)]
        self.inputs.append({"name": name, "dtype": type_name(dtype), "shape": shape})
        return name

    def add(
        self, op: str, operands: Sequence[Any], attributes: Mapping[str, Any], results: int = 1
    ) -> list[str]:
        names = [f"{op}.{len(self.ops)}.{index}" for index in range(results)]
        entries, attributes = copy.deepcopy((list(operands), attributes))
        self.ops.append({"op": op, "in": entries, "out": names, "attrs": attributes})
        return names

    def constant(self, array: Array) -> str:
        """A copy of the array as it is at this use, since the function may go on to change it."""
        data = array.tobytes()
        new = f"constant.{len(self.constants)}"
        name = self._by_content.setdefault((array.dtype, array.shape, data), new)
        if name == new:
            self.constants[name] = np.frombuffer(data, array.dtype).reshape(array.shape)
        return name

    def workload(self, outputs: Sequence[str]) -> dict[str, Any]:
        constants = [
            {"name": name, "dtype": type_name(array.dtype), "shape": array.shape}
            for name, array in self.constants.items()
        ]
        parts = {"inputs": self.inputs, "constants": constants, "ops": self.ops}
        return {"version": 1, **parts, "outputs": outputs}

    def part(self, outputs: Sequence[str]) -> Trace:
        """Only what these tensors depend on."""
        part, needed = Trace(), set(outputs)
        for op in reversed(self.ops):
            if not needed.isdisjoint(op["out"]):
                part.ops.append(op)
                needed.update(entry for entry in op["in"] if isinstance(entry, str))
        part.ops.reverse()
        part.inputs = [port for port in self.inputs if port["name"] in needed]
        part.constants = {name: a for name, a in self.constants.items() if name in needed}
        return part
