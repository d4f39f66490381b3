"""Wakes the coroutines that await a connection's jobs, through one descriptor however many wait."""

from __future__ import annotations

import threading
from collections import Counter
from contextlib import suppress
from typing import TYPE_CHECKING

from . import _native

if TYPE_CHECKING:
    import asyncio


def _resolve(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)


class Waker:
    """Loops on several threads may share it: whichever sees a job end tells the job's own."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._waiting: dict[int | None, tuple[_native.Handle, list[asyncio.Future[None]]]] = {}
        self._loops: Counter[asyncio.AbstractEventLoop] = Counter()

    async def until_ended(self, job: _native.Handle) -> None:
        import asyncio  # slower to import than all of this package

        loop = asyncio.get_running_loop()
        future: asyncio.Future[None] = loop.create_future()
        with self._lock:
            descriptor = _native.call("job_watch", job.pointer)
            if not self._loops[loop]:
                loop.add_reader(descriptor, self._wake)
            self._loops[loop] += 1
            futures = self._waiting.setdefault(job.pointer.value, (job, []))[1]
            futures.append(future)
        try:
            await future
        finally:
            with self._lock:
                futures.remove(future)
                if not futures:
                    del self._waiting[job.pointer.value]
                self._loops[loop] -= 1
                if not self._loops[loop]:
                    del self._loops[loop]
                    loop.remove_reader(descriptor)

    def _wake(self) -> None:
        with self._lock:
            job = next(iter(self._waiting.values()))[0]
            while ended := _native.function("job_next_ended")(job.pointer):
                for future in self._waiting[ended][1] if ended in self._waiting else ():
                    with suppress(RuntimeError):  # its loop has been closed
                        future.get_loop().call_soon_threadsafe(_resolve, future)
