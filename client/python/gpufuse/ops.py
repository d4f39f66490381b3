"""Every operator, for traced functions: `ops.Gelu(x, approximate="tanh")`, or `ops.gelu(x)`.

Operands are positional and attributes are keywords. The daemon checks the names, so this module
needs no list of its own.
"""

import functools as _functools
from collections.abc import Callable as _Callable
from typing import Any as _Any

from .tracing.expression import apply as _apply


def __getattr__(name: str) -> _Callable[..., _Any]:
    if name.startswith("_"):
        raise AttributeError(name)
    return _functools.partial(_apply, name.title().replace("_", "") if name.islower() else name)
