"""Jobs on their way, and what they owe to ordinary arrays.

The daemon keeps a connection's jobs in order, but an ordinary array is outside its sight: the job
writes shared memory, and this process copies that into the array when the job *lands*. To keep the
order there too, jobs land in the order of their submission, whether or not anyone still holds their
Job, and whoever is about to read an array first lands the jobs that write it.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections import deque
from typing import Any, NamedTuple

import numpy as np

from . import _native
from ._dtypes import Array
from .errors import Error

_REMEMBERED_FAILURES = 4096


def owner_of(array: Array) -> Array | None:
    """The array that allocated this one's memory; None if something else did."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array if array.flags.owndata else None


def bounds_of(array: Array) -> tuple[int, int]:
    low = high = array.__array_interface__["data"][0]
    for size, stride in zip(array.shape, array.strides):
        low, high = low + min((size - 1) * stride, 0), high + max((size - 1) * stride, 0)
    return (low, high + array.itemsize) if array.size else (0, 0)


class Flight:
    """A job, and what must outlast it: its leases, and where its outputs go."""

    __slots__ = ("handle", "heard", "leases", "ledger", "outputs", "staged", "writes")

    def __init__(
        self,
        ledger: Ledger,
        leases: Any = None,
        outputs: dict[str, Any] | None = None,
        staged: list[tuple[str | Array, Array]] | None = None,
    ) -> None:
        """`staged` pairs the caller's array, or the name of a new output, with its source."""
        self.handle: _native.Handle
        self.ledger = ledger
        self.leases = leases
        self.outputs = outputs or {}
        self.staged = staged or []
        self.writes: list[Array] = []  # the caller's own arrays among those
        self.heard: list[bool] = []  # not empty once the caller knows of a failure


class _Failure(NamedTuple):
    """An array that a job should have written. It is the caller's again once they know."""

    owner: weakref.ref[Array]
    bounds: tuple[int, int]
    message: str
    code: str
    heard: list[bool]
    ledger: Ledger


class Writers:
    """Who is yet to write which array. It is the process's, as arrays pass between connections."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.lock = threading.RLock()
        self.flights: dict[int, dict[Flight, None]] = {}  # by the id of an array's owner
        self.failures: deque[_Failure] = deque(maxlen=_REMEMBERED_FAILURES)

    def add(self, flight: Flight) -> None:
        with self.lock:
            for array in flight.writes:
                self.flights.setdefault(id(owner_of(array)), {})[flight] = None

    def remove(self, flight: Flight, error: Error | None) -> None:
        with self.lock:
            for array in flight.writes:
                owner = owner_of(array)
                if flights := self.flights.get(id(owner)):
                    flights.pop(flight, None)
                    if not flights:
                        del self.flights[id(owner)]
                if error and not flight.heard:
                    alive = weakref.ref(array if owner is None else owner)
                    cause = str(error), error.code, flight.heard, flight.ledger
                    self.failures.append(_Failure(alive, bounds_of(array), *cause))
                elif not error and self.failures:
                    self._mend(*bounds_of(array))

    def _mend(self, low: int, high: int) -> None:
        left = [each for each in self.failures if each.bounds[0] < low or each.bounds[1] > high]
        self.failures = deque(left, _REMEMBERED_FAILURES)

    def settle(self, array: Array) -> None:
        """Returns once `array` holds what earlier jobs leave in it. Raises if one has failed."""
        if self.flights:
            self._land_writers(array)
        if self.failures:
            self._check(*bounds_of(array))

    def _land_writers(self, array: Array) -> None:
        with self.lock:
            owner = owner_of(array)
            keys = list(self.flights) if owner is None else [id(owner), id(None)]
            suspects = [flight for key in keys for flight in self.flights.get(key, ())]
        for flight in suspects:
            if any(np.may_share_memory(array, written) for written in flight.writes):
                flight.ledger.land_through(flight)

    def _check(self, low: int, high: int) -> None:
        with self.lock:
            left = [each for each in self.failures if not each.heard and each.owner() is not None]
            self.failures = deque(left, _REMEMBERED_FAILURES)
        for failure in left:
            if failure.bounds[0] < high and low < failure.bounds[1]:
                failure.heard.append(True)
                cause = f"the job that was to write this array failed: {failure.message}"
                raise Error(cause, failure.code)

    def forgive(self, ledger: Ledger) -> None:
        """After a sync, all of a connection's arrays are the caller's again."""
        with self.lock:
            for failure in self.failures:
                if failure.ledger is ledger:
                    failure.heard.append(True)


writers = Writers()
os.register_at_fork(after_in_child=writers.reset)


class Ledger:
    """A connection's flights that have not landed, oldest first."""

    def __init__(self) -> None:
        self.flights: deque[Flight] = deque()
        self._departing = threading.RLock()
        self._landing = threading.RLock()

    def start(self, flight: Flight, function: str, *arguments: Any) -> Flight:
        """Calls a C function that starts a job."""
        with self._departing:
            flight.handle = _native.Handle(_native.call(function, *arguments), "job")
            if flight.leases:
                if flight.writes:
                    writers.add(flight)
                self.flights.append(flight)
        return flight

    def land_ended(self, succeeded: Flight | None = None) -> None:
        """Waits for nothing. A job succeeds only after all before it have ended."""
        with self._landing:
            while self.flights:
                flight = self.flights[0]
                error = None if flight is succeeded else _outcome(flight, 0)
                if error and error.code == "timeout":
                    return
                self._land(flight, error)
                self.flights.popleft()

    def land_through(self, last: Flight) -> None:
        """Waits for a flight, and for those before it, which may outlast one that fails."""
        while last.leases:
            with self._landing:
                if not self.flights:
                    return
                first = self.flights[0]
            _outcome(first, _native.FOREVER)
            self.land_ended()

    def land_all(self) -> None:
        with self._landing:
            last = self.flights[-1] if self.flights else None
        if last:
            self.land_through(last)

    @staticmethod
    def _land(flight: Flight, error: Error | None) -> None:
        """It can be repeated, should Ctrl-C cut it short."""
        for target, staged in () if error else flight.staged:
            if isinstance(target, str):
                flight.outputs[target] = staged.copy()
            else:
                target[...] = staged
        if flight.writes:
            writers.remove(flight, error)
            flight.writes = []
        flight.staged = []
        flight.leases = None


def _outcome(flight: Flight, milliseconds: int) -> Error | None:
    return _native.attempt("job_peek", flight.handle.pointer, milliseconds)
