"""`fuse`: turns a function of tensor expressions into one workload, with its arithmetic."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable
from typing import Any, overload

import numpy as np

from .. import _dtypes
from ..connection import Connection, connect
from ..errors import Error
from ..model import Model
from ..tensor import Tensor
from .expression import Expression, record
from .trace import Trace, active, elementwise

_REMEMBERED_TRACES = 64


@functools.cache
def _default_connection(_process: int) -> Connection:
    return connect()


def _is_input(value: Any) -> bool:
    return isinstance(value, Tensor | np.ndarray) or hasattr(value, "__dlpack__")


class Fused:
    """Traces its function once for each set of array types and ranks and of other arguments."""

    def __init__(self, function: Callable[..., Any], connection: Connection | None) -> None:
        functools.update_wrapper(self, function)
        self._function = function
        self._signature = inspect.signature(function)
        self._connection = connection
        self._traces: dict[tuple[Any, ...], tuple[Model, bool]] = {}

    def __call__(self, /, *positional: Any, **named: Any) -> Any:
        if recording := active.get():
            return recording.apply_fused(self._function, positional, named)
        try:
            model, single, inputs = self._prepare(positional, named)
            outputs = tuple(model.run(inputs).values())
        except Error as error:
            if error.code == "connection":  # so that the next call finds a restarted daemon
                _default_connection.cache_clear()
            raise
        return outputs[0] if single else outputs

    def model(self, /, *positional: Any, **named: Any) -> Model:
        """The model that runs for these arguments, to explain, tune or bind."""
        return self._prepare(positional, named)[0]

    def _prepare(self, positional: Any, named: Any) -> tuple[Model, bool, dict[str, Any]]:
        call = self._signature.bind(*positional, **named)
        call.apply_defaults()
        inputs: dict[str, Tensor | _dtypes.Array] = {}
        key: list[Any] = []
        for name, value in call.arguments.items():
            if _is_input(value):
                inputs[name] = value if isinstance(value, Tensor) else elementwise(value)
                key.append((inputs[name].dtype, len(inputs[name].shape)))
            else:
                key.append(_static_key(name, value))
        owners = (value.connection for value in inputs.values() if isinstance(value, Tensor))
        connection = self._connection or next(owners, None) or _default_connection(os.getpid())

        key.append(connection._generation)  # a model does not outlive its daemon
        known = self._traces.get((connection, *key))
        if known is None:
            if len(self._traces) >= _REMEMBERED_TRACES:
                self._traces.clear()
            known = self._traces[connection, *key] = self._trace(connection, call, inputs)
        return *known, inputs

    def _trace(
        self, connection: Connection, call: inspect.BoundArguments, inputs: dict[str, Any]
    ) -> tuple[Model, bool]:
        trace = Trace()
        for name, value in inputs.items():
            call.arguments[name] = Expression(
                trace, trace.input(name, value.dtype, len(value.shape))
            )
        returned = self._function(*call.args, **call.kwargs)
        single = not isinstance(returned, tuple | list)
        results = [returned] if single else returned
        if not all(isinstance(result, Expression) for result in results):
            raise Error("a traced function must return an expression, or a tuple of them")
        outputs = [record(trace, "Identity", [result], {})[0].name for result in results]
        return connection.load(trace.workload(outputs), trace.constants), single


def _static_key(name: str, value: Any) -> Any:
    """By its text, since 1 == 1.0 == True and 0.0 == -0.0, yet they trace differently."""
    if isinstance(value, tuple | list):
        return tuple(_static_key(name, item) for item in value)
    if isinstance(value, dict):
        return tuple((key, _static_key(name, item)) for key, item in value.items())
    if value is None or isinstance(value, int | float | str | np.generic | np.dtype | type):
        return repr(value)
    raise Error(f'"{name}" must be an array, or be made of numbers, strings and types')


@overload
def fuse(function: Callable[..., Any], /) -> Fused: ...
@overload
def fuse(*, connection: Connection) -> Callable[[Callable[..., Any]], Fused]: ...
def fuse(
    function: Callable[..., Any] | None = None, /, *, connection: Connection | None = None
) -> Any:
    """Array arguments become inputs; other arguments and captured arrays are fixed in the trace.

    It runs on `connection`, else on that of its Tensor arguments, else on a default one.
    """
    if function is None:
        return functools.partial(Fused, connection=connection)
    return Fused(function, connection)
