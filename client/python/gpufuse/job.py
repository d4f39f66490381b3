"""Work that has been submitted."""

import asyncio
import math
import os
import threading
import time
from collections.abc import Callable, Generator
from typing import Any

from . import _native
from .errors import Error

# Python handles signals only between calls, so a long wait is made of short ones.
_LONGEST_CALL = 0.1


class Job:
    """A connection's jobs take effect in order. Dropping a Job does not stop it."""

    def __init__(self, pointer: int, collect: Callable[[], dict[str, Any]] | None = None) -> None:
        self._handle = _native.Handle(pointer, "job")
        self._collect = collect
        self._outputs: dict[str, Any] = {}
        self._collecting = threading.Lock()

    def wait(self, timeout: float | None = None) -> dict[str, Any]:
        """Returns the outputs by name. Raises TimeoutError if `timeout` seconds pass first."""
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while not self._ended_within(min(deadline - time.monotonic(), _LONGEST_CALL)):
            if time.monotonic() >= deadline:
                raise TimeoutError(f"the job has not ended after {timeout} s")
        with self._collecting:
            collect, self._collect = self._collect, None
            if collect:
                self._outputs = collect()
        return self._outputs

    def _ended_within(self, seconds: float) -> bool:
        try:
            _native.call("job_wait", self._handle.pointer, max(0, math.ceil(seconds * 1000)))
        except Error as error:
            if error.code == "timeout":
                return False
            raise
        return True

    def done(self) -> bool:
        """Whether it has ended, well or badly."""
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
        loop = asyncio.get_running_loop()
        readable = asyncio.Event()
        descriptor = os.dup(self.fileno())  # a loop takes one reader for each descriptor
        try:
            loop.add_reader(descriptor, readable.set)
            while not self.done():
                await readable.wait()
                readable.clear()
        finally:
            loop.remove_reader(descriptor)
            os.close(descriptor)
        return self.wait()
