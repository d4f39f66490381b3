"""The table itself, which the other files fill as they are imported."""

from collections.abc import Callable
from typing import Any, TypeAlias

Row: TypeAlias = Callable[..., Any]

# By name, such as "aten.add.Tensor", since an operator's library may not have been imported.
TABLE: dict[str, Row] = {}


def row(names: str) -> Callable[[Row], Row]:
    """Enters a function for each "library::operator.overload". ATen and "default" go unsaid."""

    def enter(function: Row) -> Row:
        for name in names.split():
            library, _, rest = name.rpartition("::")
            operator, _, overload = rest.partition(".")
            TABLE[f"{library or 'aten'}.{operator}.{overload or 'default'}"] = function
        return function

    return enter
