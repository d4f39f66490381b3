"""Starts the user's daemon. `gpufused --background` settles races between starters."""

import os
from collections.abc import Callable
from typing import TypeVar

from .errors import Error

_IDLE_SECONDS = "300"
_MOST_STARTS = 3  # a daemon that has just answered may be leaving
_OF_THE_STARTERS_SERVICE = ("NOTIFY_SOCKET", "CACHE_DIRECTORY", "WATCHDOG_USEC", "LISTEN_FDS")
_Result = TypeVar("_Result")


def _find_daemon() -> str:
    """In the build that is in use, else beside this package, else on the PATH."""
    import shutil

    folders = [os.path.join(os.path.dirname(os.path.dirname(__file__)), "gpufuse_programs")]
    if libraries := os.environ.get("GPUFUSE_LIBRARY_DIR"):
        folders.insert(0, os.path.join(libraries, os.pardir, "bin"))
    found = shutil.which("gpufused", path=os.pathsep.join(folders + os.get_exec_path()))
    if found is None:
        advice = "install the repository's root with pip, and not only client/python"
        raise Error(f"no daemon answers, and there is no gpufused to start; {advice}", "connection")
    return found


class Starter:
    def __init__(self, socket: str | None, instance: str | None, timeout: float | None) -> None:
        self._options = [f"--instance={instance}"] if instance else []
        self._options += [f"--socket={os.path.abspath(socket)}"] if socket else []
        self._timeout = timeout if timeout is not None and timeout < 2**20 else None

    def reach(self, connect: Callable[[], _Result]) -> _Result:
        """Calls `connect`, and starts a daemon whenever that finds none."""
        for _ in range(_MOST_STARTS):
            try:
                return connect()
            except Error as error:
                if error.code != "connection":
                    raise
            self._start()
        return connect()

    def _start(self) -> None:
        import subprocess  # slow to import, and seldom needed

        idle = os.environ.get("GPUFUSE_LEAVE_AFTER") or _IDLE_SECONDS
        command = [_find_daemon(), "--background", f"--leave-after={idle}", *self._options]
        try:
            done = subprocess.run(
                command,
                env={k: v for k, v in os.environ.items() if k not in _OF_THE_STARTERS_SERVICE},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                timeout=self._timeout,
            )
        except subprocess.TimeoutExpired:
            raise Error(f"gpufused is still starting after {self._timeout} s", "timeout") from None
        except OSError as cause:
            raise Error(f"cannot run {command[0]}: {cause.strerror}", "connection") from None
        # A process that ignores SIGCHLD learns no status, so the words count too.
        said = done.stdout.decode(errors="replace").strip().replace("gpufused: error: ", "")
        if done.returncode or b"gpufused: error: " in done.stdout:
            raise Error(f"gpufused did not start: {said or done.returncode}", "connection")
