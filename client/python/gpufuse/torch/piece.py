"""A piece of a graph at run time: each call of it is one job."""

from collections.abc import Callable, Sequence, Set
from typing import Any, NamedTuple

from ..connection import Connection
from ..errors import Error
from ..job import Job
from ..model import Model
from .errors import warn_of_fallback
from .exchange import to_operand, to_tensor
from .line import Line, line_to
from .roles import Roles
from .translation import Translation


class Options(NamedTuple):
    precision: Any = None
    socket: str | None = None


class Piece:
    def __init__(
        self,
        translation: Translation,
        weights: Set[int],
        in_pytorch: Callable[..., Any],
        options: Options,
    ) -> None:
        self._translation = translation
        self._roles = Roles(translation.inputs, weights)
        self._in_pytorch = in_pytorch
        self._options = options
        self._is_refused = False  # the daemon will not load the workload
        self._has_warned = False

    def run(self, *arguments: Any) -> Any:
        if self._is_refused:
            return self._fall_back(arguments)
        line = line_to(self._options.socket)
        connection = line.connection
        try:
            try:
                return self._run_job(line, arguments)
            except Error as error:
                if error.code != "connection":
                    raise
                line.give_up(connection)
                return self._run_job(line, arguments)
        except Error as error:
            if error.code == "connection" or line.connection is None:
                raise
            reason = str(error)
        results = self._fall_back(arguments)  # if the fault is the caller's, PyTorch says so
        if not self._has_warned:
            self._has_warned = True
            warn_of_fallback(f"a graph that the daemon did not run ({reason})")
        return results

    def _fall_back(self, arguments: Sequence[Any]) -> Any:
        return self._in_pytorch(*arguments[: len(arguments) - len(self._translation.symbols)])

    def _run_job(self, line: Line, arguments: Sequence[Any]) -> Any:
        arrays = self._run_on_trust(line, arguments) or self._run_checked(line, arguments)
        outputs = self._translation.outputs
        results = [to_tensor(arrays[name], result) for name, result in outputs.items()]
        return results if self._translation.gives_tuple else results[0]

    def _run_on_trust(self, line: Line, arguments: Sequence[Any]) -> dict[str, Any]:
        """Checks the parameters while the device works, and gives nothing if they have changed."""
        roles = self._roles
        model = roles.sole_model(line.connection)

        def wait(job: Job) -> dict[str, Any]:
            return job.wait() if roles.model_for(arguments, line.connection) is model else {}

        return model.run(roles.operands(arguments), _wait=wait) if model else {}

    def _run_checked(self, line: Line, arguments: Sequence[Any]) -> dict[str, Any]:
        roles = self._roles
        model = roles.model_for(arguments, line.connection)
        if model is None:
            with line.lock:
                roles, model = self._load(line.open(), arguments)
        return model.run(roles.operands(arguments))

    def _load(self, connection: Connection, arguments: Sequence[Any]) -> tuple[Roles, Model]:
        if model := self._roles.model_for(arguments, connection):  # another thread was first
            return self._roles, model
        ports = self._translation.inputs
        if restless := self._roles.restless(arguments):
            self._roles = Roles(ports, set(self._roles.constants) - restless)
        roles = self._roles
        constants = {ports[at].name: to_operand(arguments[at], ports[at]) for at in roles.constants}
        workload = self._translation.workload(set(roles.constants))
        snapshot = roles.snapshot(arguments)
        try:
            model = connection.load(workload, constants, precision=self._options.precision)
        except Error as error:
            self._is_refused = error.code in ("invalid", "unsupported")
            raise
        roles.keep(model, snapshot)
        return roles, model
