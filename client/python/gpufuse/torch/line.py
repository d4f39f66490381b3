"""This process's connection to each daemon, made when first needed and again when it is lost."""

import functools
import os
import threading

from ..connection import Connection, connect


class Line:
    def __init__(self, socket: str | None) -> None:
        self._socket = socket
        self.lock = threading.RLock()  # held while connecting or loading
        self.connection: Connection | None = None

    def open(self) -> Connection:
        with self.lock:
            if self.connection is None:
                self.connection = connect(self._socket, start=self._socket is None)
            return self.connection

    def give_up(self, connection: Connection | None) -> None:
        """Another thread may have replaced it already."""
        with self.lock:
            if self.connection is connection:
                self.connection = None


line_to = functools.cache(Line)
os.register_at_fork(after_in_child=line_to.cache_clear)
