"""Turns Python functions into workloads.

Both decorators write a `trace`. `fuse` hands the function bare `expression`s. `jit` hands it
NumPy's behaviour, in layers, each of which knows only those before it:

    symbols     sizes and float arguments, and the guards that say which calls a trace serves
    recording   the trace of one call, with what the host must work out before its job
    values      immutable tensors of known type and shape
    memory      arrays: views of values that change
    dispatch    which implementation a NumPy call gets
    array       an array's methods and operators
    functions   the implementations
    foreign     operators, models and random numbers
    arguments   nested arguments and results
    stand_ins   modules and built-in functions, as the function sees them
    scope       the names that the function sees, and whether they have changed
    program     a finished trace, and how it runs
    boundary    the one run of the function that makes a program
    jitted      the decorator
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, overload

from ..connection import Connection
from .fused import Fused, fuse

if TYPE_CHECKING:
    from .jitted import Jitted

__all__ = ["Fused", "fuse", "jit"]


@overload
def jit(function: Callable[..., Any], /) -> Jitted: ...
@overload
def jit(*, connection: Connection) -> Callable[[Callable[..., Any]], Jitted]: ...
def jit(
    function: Callable[..., Any] | None = None, /, *, connection: Connection | None = None
) -> Any:
    """`function` as NumPy would compute it, fused; or an error that names the call and the line.

    It runs on `connection`, else on that of its Tensor arguments, else on the user's daemon, which
    is started if need be.
    """
    from .jitted import Jitted  # programs that only run models need none of it

    if function is None:
        return functools.partial(Jitted, connection=connection)
    return Jitted(function, connection)
