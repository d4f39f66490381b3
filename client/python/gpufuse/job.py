"""Work that has been submitted."""

import math
import time
from collections.abc import Generator
from typing import Any

from . import _native
from ._flights import Flight
from ._link import Link
from .errors import Error

_LONGEST_CALL_MS = 2**31 - 1


class Job:
    """A connection's jobs take effect in order. Dropping a Job does not stop it."""

    def __init__(self, connection: Link, flight: Flight) -> None:
        self._connection = connection
        self._flight = flight
        self._handle = flight.handle

    def wait(self, timeout: float | None = None) -> dict[str, Any]:
        """Returns the outputs by name. Raises TimeoutError if `timeout` seconds pass first."""
        if timeout is None:
            self._ended_within(_native.FOREVER)
            return self._flight.outputs
        deadline = time.monotonic() + timeout
        while not self._ended_within(math.ceil(max(0, min(timeout * 1000, _LONGEST_CALL_MS)))):
            if (now := time.monotonic()) >= deadline:
                raise TimeoutError("the job has not ended in the time that was given")
            timeout = deadline - now
        return self._flight.outputs

    def _ended_within(self, milliseconds: int) -> bool:
        flight = self._flight
        error = _native.attempt("job_wait", self._handle.pointer, milliseconds)
        if error is None:
            if flight.ledger.flights:
                flight.ledger.land_ended(flight)
            return True
        if error.code == "timeout":
            return False
        flight.heard.append(True)
        flight.ledger.land_ended()
        try:
            raise error
        finally:
            del error  # or its traceback would keep this frame, and the job's memory, in a cycle

    def done(self) -> bool:
        """Whether it has ended, well or badly. If well, its outputs have been written."""
        try:
            return self._ended_within(0)
        except Error:
            return True

    def cancel(self) -> None:
        """A job that has not started fails with the code "cancelled"; another may still succeed."""
        _native.call("job_cancel", self._handle.pointer)

    def fileno(self) -> int:
        """Readable when the job may have ended, and always once it has."""
        return int(_native.call("job_descriptor", self._handle.pointer))

    def __await__(self) -> Generator[Any, None, dict[str, Any]]:
        return self._wait_in_loop().__await__()

    async def _wait_in_loop(self) -> dict[str, Any]:
        if not self.done():
            await self._connection._waker.until_ended(self._handle)
        return self.wait()


def start(connection: Link, function: str, *arguments: Any) -> Job:
    """Starts a job that has only tensors."""
    ledger = connection._ledger
    return Job(connection, ledger.start(Flight(ledger), function, *arguments))
