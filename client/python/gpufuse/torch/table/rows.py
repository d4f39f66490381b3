"""The table itself, which the other files fill as they are imported."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch

Row: TypeAlias = Callable[..., Any]

TABLE: dict[Any, Row] = {}


def row(names: str) -> Callable[[Row], Row]:
    """Enters a function for each "operator" or "operator.overload", of ATen or after "prims::"."""

    def enter(function: Row) -> Row:
        for name in names.split():
            library, _, rest = name.rpartition("::")
            operator, _, overload = rest.partition(".")
            overloads = getattr(getattr(torch.ops, library or "aten"), operator)
            TABLE[getattr(overloads, overload or "default")] = function
        return function

    return enter
