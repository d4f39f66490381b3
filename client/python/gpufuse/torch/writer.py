"""Writes a workload's operators: `w.Add(a, b)` appends one, and returns its result's name.

Names are numbered in the order of writing, so that every process writes the same bytes for the same
graph. The daemon batches the jobs of such workloads.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import torch

from .errors import Unsupported
from .sizes import SYMBOLIC, formula_of

TYPES = {
    torch.bool: "bool",
    torch.uint8: "u8",
    torch.int8: "i8",
    torch.uint16: "u16",
    torch.int16: "i16",
    torch.uint32: "u32",
    torch.int32: "i32",
    torch.uint64: "u64",
    torch.int64: "i64",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
    torch.float64: "f64",
    torch.complex64: "f32",
    torch.complex128: "f64",
}

# By the names of SymPy's classes and PyTorch's.
_FOLDS = {"Add": "Add", "Mul": "Mul", "Max": "Max", "Min": "Min", "Mod": "Mod", "PythonMod": "Mod"}
_FOLDS |= {"CleanDiv": "Div", "Pow": "Pow", "PowByNatural": "Pow", "FloatPow": "Pow"}
_FOLDS |= {"FloatTrueDiv": "Div", "IntTrueDiv": "Div"}
_ROUNDINGS = {"FloorToInt": "Floor", "CeilToInt": "Ceil", "TruncToInt": "Identity"}


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor of the workload, with the type and the shape that PyTorch gives it."""

    name: str
    dtype: Any
    shape: tuple[Any, ...] = ()
    example: Any = None  # PyTorch's description of it, for the rows that mind strides

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def axis(self, dim: int) -> int:
        if not self.shape:
            raise Unsupported("its operand has no axes")
        return int(dim) % self.ndim


def type_name(dtype: Any) -> str:
    if dtype not in TYPES:
        raise Unsupported(f"there is no type for {dtype}")
    return TYPES[dtype]


def working_type(dtype: Any) -> Any:
    """The type in which PyTorch computes a result of this one."""
    halves = {torch.float16: torch.float32, torch.bfloat16: torch.float32}
    return torch.uint8 if dtype == torch.bool else halves.get(dtype, dtype)


def _fitted(number: Any, dtype: Any) -> Any:
    if dtype == torch.bool:
        return bool(number)
    if dtype.is_floating_point:
        limits = torch.finfo(dtype)
        overflows = abs(number) >= limits.max * (1 + limits.eps / 4)
        return math.copysign(math.inf, number) if overflows else float(number)
    if not math.isfinite(number):
        raise Unsupported(f"{dtype} cannot hold {number}")
    limits = torch.iinfo(dtype)
    return (int(number) - limits.min) % (1 << limits.bits) + limits.min


class Writer:
    def __init__(self) -> None:
        self.ops: list[dict[str, Any]] = []
        self.result: Any = None  # PyTorch's description of what the row at hand must give
        self.axes: dict[Any, tuple[str, int]] = {}  # an input's axis, by its formula
        self.symbols: dict[Any, str] = {}  # inputs, for the symbols that are no input's axis
        self.parts: dict[str, list[Any]] = {}  # of each complex tensor that was joined from two
        self._written: dict[str, list[str]] = {}

    def __getattr__(self, operator: str) -> Callable[..., str]:
        return partial(self.one, operator)

    def one(self, operator: str, *operands: Any, **attributes: Any) -> str:
        return self.several(1, operator, *operands, **attributes)[0]

    def several(self, count: int, operator: str, *operands: Any, **attributes: Any) -> list[str]:
        entries = [operand.name if isinstance(operand, Value) else operand for operand in operands]
        op = {"op": operator, "in": entries, "attrs": attributes}
        if (key := repr((count, op))) not in self._written:
            self._written[key] = [f"t{len(self.ops)}_{index}" for index in range(count)]
            self.ops.append(op | {"out": self._written[key]})
        return self._written[key]

    def cast(self, operand: Any, dtype: Any = None) -> Any:
        """A tensor or a number as a tensor of this type, by default the result's."""
        dtype = dtype or self.result.dtype
        if isinstance(operand, SYMBOLIC):
            operand = self._formula(formula_of(operand))
        if isinstance(operand, Value):
            same = operand.dtype == dtype
            return operand.name if same else self.Cast(operand, to=type_name(dtype))
        if isinstance(operand, complex):
            raise Unsupported("it has a complex number")
        return {"dtype": type_name(dtype), "shape": [], "data": [_fitted(operand, dtype)]}

    def beside(self, operand: Any, dtype: Any = None) -> Any:
        """As `cast`, but a number keeps its precision beside a half type, as it does in PyTorch."""
        dtype = dtype or self.result.dtype
        if isinstance(operand, int | float) and dtype in (torch.float16, torch.bfloat16):
            return float(operand)
        return self.cast(operand, dtype)

    def finish(self, name: Any, dtype: Any) -> Any:
        """What was computed in `dtype`, in the result's type."""
        return name if dtype == self.result.dtype else self.cast(Value(name, dtype))

    def vector(self, sizes: Iterable[Any]) -> Any:
        """Of i64. The daemon keeps such arithmetic symbolic, so one plan serves many sizes."""
        formulas = [formula_of(size) for size in sizes]
        if all(isinstance(formula, int) for formula in formulas):
            return {"dtype": "i64", "shape": [len(formulas)], "data": formulas}
        parts = [
            self.vector([each])
            if isinstance(each, int)
            else self.Unsqueeze(self._formula(each), [0])
            for each in formulas
        ]
        return self.Concat(*parts, axis=0)

    def count_to(self, size: Any) -> str:
        return self.Range(*(self.cast(number, torch.int64) for number in (0, size, 1)))

    def reshape(self, operand: Any, shape: Sequence[Any] | None = None) -> str:
        sizes = self.vector(self.result.shape if shape is None else shape)
        return self.Reshape(operand, sizes, allowzero=1)

    def expand(self, operand: Any, shape: Sequence[Any] | None = None) -> str:
        return self.Expand(operand, self.vector(self.result.shape if shape is None else shape))

    def slice(self, operand: Any, axis: int, start: Any, end: Any, step: Any = 1) -> str:
        """None stands for the axis's edge."""
        first, last = 0 if start is None else start, 2**63 - 1 if end is None else end
        return self.Slice(operand, *(self.vector([each]) for each in (first, last, axis, step)))

    def _formula(self, formula: Any) -> Any:
        """A plain number, or a Value of i64 or f64."""
        if isinstance(formula, int | float):
            return formula
        if formula.is_Number:
            return int(formula) if formula.is_Integer else float(formula)
        if formula in self.axes:
            name, axis = self.axes[formula]
            return Value(self.Gather(self.Shape(name), axis), torch.int64)
        if formula.is_Symbol and formula.is_integer:
            name = self.symbols.setdefault(formula, f"number{len(self.symbols)}")
            size = self.Gather(self.Shape(name), 0) if formula.is_nonnegative else name
            return Value(size, torch.int64)
        kind = type(formula).__name__
        dtype = torch.int64 if getattr(formula, "is_integer", False) else torch.float64
        parts = [self._formula(part) for part in formula.args]
        if kind in _ROUNDINGS:
            rounded = self.one(_ROUNDINGS[kind], self.cast(parts[0], torch.float64))
            return Value(self.Cast(rounded, to="i64"), torch.int64)
        operands = [self.cast(part, dtype) for part in parts]
        if kind == "ToFloat":
            return Value(operands[0], dtype)
        if kind == "FloorDiv":
            top, bottom = operands
            top = top if formula.args[0].is_nonnegative else self.Sub(top, self.Mod(top, bottom))
            return Value(self.Div(top, bottom), dtype)
        if kind not in _FOLDS or (dtype == torch.int64 and float in map(type, parts)):
            raise Unsupported(f"it needs the number {formula}")
        return Value(reduce(partial(self.one, _FOLDS[kind]), operands), dtype)
