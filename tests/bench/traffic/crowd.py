"""Processes that act together when told to, and NVIDIA's MPS for those of PyTorch."""

import multiprocessing
import os
import signal
import subprocess
import tempfile
import time
import traceback
import weakref
from contextlib import contextmanager, suppress
from pathlib import Path


def obey(pipe, environment):
    os.setpgid(0, 0)  # so that what it starts ends with it
    for inherited in Crowd.pipes:  # or it would not notice the end of its parent
        inherited.close()
    os.environ.update(environment)
    with suppress(EOFError, ConnectionError):
        while order := pipe.recv():
            function, *arguments = order
            try:
                pipe.send((function(*arguments), None))
            except Exception:
                pipe.send((None, traceback.format_exc(limit=-4)))


class Crowd:
    """Members are forked, so they need not import PyTorch again; the parent must therefore never
    start CUDA. They keep their state between orders. After a failure there are new ones."""

    pipes = weakref.WeakSet()

    def __init__(self, patience, environment=None):
        self.patience, self.environment = patience, environment or {}
        self.members, self.busy = [], []

    def grow(self, count):
        """Only while the parent has one thread."""
        context = multiprocessing.get_context("fork")
        while len(self.members) < count:
            ours, theirs = context.Pipe()
            Crowd.pipes.add(ours)
            process = context.Process(target=obey, args=(theirs, self.environment), daemon=True)
            process.start()
            theirs.close()
            self.members.append((process, ours))

    def tell(self, orders, first=0):
        """An order is a function and its arguments. Members get one each, from the `first` on."""
        self.grow(first + len(orders))
        self.busy = [pipe for _, pipe in self.members[first:][: len(orders)]]
        for pipe, order in zip(self.busy, orders):
            pipe.send(order)

    def hear(self, patience=None):
        patience = patience or self.patience
        deadline, answers = time.monotonic() + patience, []
        try:
            for pipe in self.busy:
                if not pipe.poll(max(deadline - time.monotonic(), 0)):
                    raise TimeoutError(f"a process has not answered in {patience:.0f} s")
                answers.append(pipe.recv())
        except BaseException:
            self.close()
            raise
        self.busy = []
        if failure := next((failure for _, failure in answers if failure), None):
            self.close()
            raise RuntimeError(failure)
        return [answer for answer, _ in answers]

    def ask(self, orders, first=0):
        self.tell(orders, first)
        return self.hear()

    def close(self):
        for _, pipe in self.members:
            with suppress(OSError):
                pipe.send(None)
        deadline = time.monotonic() + 5
        for process, pipe in self.members:
            process.join(max(deadline - time.monotonic(), 0))
            if process.is_alive():
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
            pipe.close()
        self.members, self.busy = [], []


def mps_control(environment, *arguments, command=""):
    """Through a file, since the daemon would hold a pipe open."""
    with tempfile.TemporaryFile("w+") as output:
        subprocess.run(
            ["nvidia-cuda-mps-control", *arguments],
            env=os.environ | environment,
            input=command,
            text=True,
            stdout=output,
            stderr=output,
            timeout=20,
            check=True,
        )
        output.seek(0)
        return output.read().strip()


@contextmanager
def mps():
    """A private MPS daemon. Gives the environment of its clients."""
    with tempfile.TemporaryDirectory(prefix="mps-", ignore_cleanup_errors=True) as folder:
        environment = {}
        for kind in ("PIPE", "LOG"):
            Path(folder, kind).mkdir()
            environment[f"CUDA_MPS_{kind}_DIRECTORY"] = f"{folder}/{kind}"
        mps_control(environment, "-d")
        try:
            yield environment
        finally:
            mps_control(environment, command="quit\n")
