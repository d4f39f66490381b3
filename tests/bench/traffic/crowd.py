"""Processes that act together when told to, and NVIDIA's MPS for those of PyTorch."""

import multiprocessing
import os
import signal
import subprocess
import tempfile
import time
import traceback
from contextlib import contextmanager, suppress
from pathlib import Path


def obey(pipe, environment):
    os.setpgid(0, 0)  # so that what it starts ends with it
    os.environ.update(environment)
    with suppress(EOFError):
        while order := pipe.recv():
            function, *arguments = order
            try:
                pipe.send((function(*arguments), None))
            except Exception:
                pipe.send((None, traceback.format_exc(limit=-4)))


class Crowd:
    """Members are forked, so they need not import PyTorch again; the parent must therefore never
    start CUDA. They keep their state between orders. After a failure there are new ones."""

    def __init__(self, patience, environment=None):
        self.patience, self.environment = patience, environment or {}
        self.members, self.busy = [], 0

    def tell(self, orders):
        """An order is a function and its arguments; the nth member gets the nth."""
        context = multiprocessing.get_context("fork")
        while len(self.members) < len(orders):
            ours, theirs = context.Pipe()
            process = context.Process(target=obey, args=(theirs, self.environment), daemon=True)
            process.start()
            theirs.close()
            self.members.append((process, ours))
        for (_, pipe), order in zip(self.members, orders):
            pipe.send(order)
        self.busy = len(orders)

    def hear(self):
        deadline, answers = time.monotonic() + self.patience, []
        try:
            for _, pipe in self.members[: self.busy]:
                if not pipe.poll(max(deadline - time.monotonic(), 0)):
                    raise TimeoutError(f"a process has not answered in {self.patience:.0f} s")
                answers.append(pipe.recv())
        except BaseException:
            self.close()
            raise
        self.busy = 0
        if failure := next((failure for _, failure in answers if failure), None):
            self.close()
            raise RuntimeError(failure)
        return [answer for answer, _ in answers]

    def ask(self, orders):
        self.tell(orders)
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
        self.members, self.busy = [], 0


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
