"""The table itself, which the other files fill as they are imported."""

from collections.abc import Callable
from typing import Any, TypeAlias

Row: TypeAlias = Callable[..., Any]

# By name, such as "aten.add.Tensor", since an operator's library may not have been imported.
TABLE: dict[str, Row] = {}
COMPLEX_TABLE: dict[str, Row] = {}  # for an operator that has a complex operand or result


def full_name(name: str) -> str:
    """Of "library::operator.overload", in which ATen and "default" go unsaid."""
    library, _, rest = name.rpartition("::")
    operator, _, overload = rest.partition(".")
    return f"{library or 'aten'}.{operator}.{overload or 'default'}"


def row(names: str, table: dict[str, Row] = TABLE) -> Callable[[Row], Row]:
    """Enters a function for each of the operators."""

    def enter(function: Row) -> Row:
        table.update(dict.fromkeys(map(full_name, names.split()), function))
        return function

    return enter
