"""The commands that pip installs. Each becomes the program of its name in this folder.

They are apart from the package `gpufuse`, so that a command does not wait for NumPy's import.
"""

import os
import signal
import sys


def _become(name: str) -> None:
    for ignored_by_python in signal.SIGPIPE, signal.SIGXFSZ:
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execv(os.path.join(os.path.dirname(__file__), name), [name, *sys.argv[1:]])


def gpufused() -> None:
    _become("gpufused")


def gpufusectl() -> None:
    _become("gpufusectl")
