"""Runs the real programs for tests, random-graph campaigns and benchmarks.

GPUFUSE_BUILD_DIR names the build whose programs run, GPUFUSE_TEST_DEVICE the device, and
GPUFUSE_TEST_MATRIX the highest matrix step. Each program gets private runtime and cache
directories, so nothing touches the user's own daemon.
"""

import gc
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
import weakref
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SUITE = ROOT / "tests/bench/suite"
INTEL = Path(sys.prefix, "lib/libintelocl.so")
ON_INTEL = {"OCL_ICD_VENDORS": INTEL, "OCL_ICD_FILENAMES": None}
PATIENCE = 120  # seconds; only something that has hung takes this long
HOT_JOBS = 8
SANITIZER_REPORT = re.compile(r"(ERROR|WARNING): \w+Sanitizer|: runtime error: ")


def build_directory():
    return Path(os.environ.get("GPUFUSE_BUILD_DIR", ROOT / "build")).resolve()


def program(name):
    return build_directory() / "bin" / name


def use_build():
    """Points the Python package at the build's libraries, unless it was told of others."""
    os.environ.setdefault("GPUFUSE_LIBRARY_DIR", str(build_directory() / "lib"))
    os.environ.setdefault("POCL_CACHE_DIR", str(ROOT / "build/pocl-cache"))
    os.environ.setdefault("POCL_KERNEL_CACHE", "1")  # so that daemons share what PoCL compiles


def use_driver(driver):
    """Shows the programs one driver alone: "intel", which the Python environment holds, or the one
    in a library or folder of ICD files."""
    path = INTEL if driver == "intel" else Path(driver).resolve()
    assert path.exists(), f"there is no driver at {path}"
    os.environ["OCL_ICD_VENDORS"] = str(path)
    os.environ.pop("OCL_ICD_FILENAMES", None)


def child_environment(directory, changes=None):
    """The environment for a program whose files go under `directory`. None unsets a variable."""
    environment = os.environ | {
        "XDG_RUNTIME_DIR": directory,
        "XDG_CACHE_HOME": directory,
        "XDG_CONFIG_HOME": directory,
        "GPUFUSE_SOCKET": None,
        "GPUFUSE_INSTANCE": None,
        # LLVM installs a signal stack of its own, and NVIDIA's driver maps the shadow gap.
        "ASAN_OPTIONS": "exitcode=99:use_sigaltstack=0:protect_shadow_gap=0",
        "LSAN_OPTIONS": f"suppressions={ROOT}/tests/system/leaks.txt:print_suppressions=0",
        "UBSAN_OPTIONS": "exitcode=99:print_stacktrace=1",
    }
    environment |= changes or {}
    return {name: str(value) for name, value in environment.items() if value is not None}


def helpers_of(pid):
    """The ids of a process's compile helpers."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            is_child = f"PPid:\t{pid}\n" in (process / "status").read_text()
            if is_child and b"--assist" in (process / "cmdline").read_bytes():
                found.append(int(process.name))
    return found


def is_alive(pid):
    """A process is a zombie once its first thread has ended, but the others keep its files open."""
    with suppress(OSError):
        status = Path(f"/proc/{pid}/status").read_text()
        return "State:\tZ" not in status or "Threads:\t1\n" not in status
    return False


def wait_until(condition, what, seconds=PATIENCE):
    """Polls `condition` and returns its first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.01)
    return value


def await_builds(daemon, seconds=PATIENCE):
    """Of plans in the background. A connection may stand for its daemon."""
    wait_until(lambda: not daemon.status()["background_tunings"], "plans", seconds)


def heat(daemon, work):
    """Does the work until its plan is hot, and has been made again."""
    for _ in range(HOT_JOBS + 1):
        work()
    await_builds(daemon)


def run(command, directory, *, status=0, environment=None, timeout=PATIENCE, **options):
    """Runs a program to its end, and checks its exit status unless `status` is None."""
    done = subprocess.run(
        [str(word) for word in command],
        env=child_environment(directory, environment),
        capture_output=True,
        text=True,
        errors="replace",
        timeout=timeout,
        **options,
    )
    assert not SANITIZER_REPORT.search(done.stderr), done.stderr
    assert status in (None, done.returncode), f"{command} exited {done.returncode}:\n{done.stderr}"
    return done


class Daemon:
    """A gpufused process. `with Daemon() as daemon:` starts it and checks how it ends.

    `options` are added to the command line, and `wrapper` goes in front of it. A `tune` of None
    leaves the daemon's default. A `simulated` one has Oclgrind for its device.
    """

    instances = weakref.WeakSet()

    def __init__(
        self,
        *options,
        tune="off",
        device=None,
        socket=None,
        cache=None,
        environment=None,
        wrapper=(),
        executable=None,
        simulated=False,
    ):
        # Not under pytest's tmp_path, whose names are too long for a socket.
        self._temporary = tempfile.TemporaryDirectory(prefix="gpufuse-")
        self.directory = Path(self._temporary.name)
        self.socket = Path(socket or self.directory / "daemon.sock")
        self.cache = Path(cache or self.directory / "cache.db")
        self.environment, self.simulated = environment, simulated
        self.process = None
        if simulated:
            wrapper = ["oclgrind", "--data-races", "--log", self.directory / "findings"]
            # With no fault asked for, this one only keeps its threads from meeting in Oclgrind.
            executable, device = program("gpufused-faulty"), "0"
            self.environment = {"GPUFUSE_FAULTS": "/dev/zero", **(environment or {})}
        self.command = [*wrapper, executable or program("gpufused")]
        self.command += ["--socket", self.socket, "--cache", self.cache]
        if tune:
            self.command += ["--tune", tune]
        if device := device or os.environ.get("GPUFUSE_TEST_DEVICE"):
            self.command += ["--device", device]
        if matrix := os.environ.get("GPUFUSE_TEST_MATRIX"):
            self.command += ["--matrix", matrix]
        self.command += options
        Daemon.instances.add(self)

    def __enter__(self):
        return self.start()

    def __exit__(self, failure, *_):
        self.close(check=failure is None)

    @property
    def pid(self):
        return self.process.pid

    @property
    def running(self):
        return self.process is not None and self.process.poll() is None

    @property
    def log(self):
        """All that it has printed, over every start."""
        return (self.directory / "log").read_text(errors="replace")

    @property
    def findings(self):
        """The races and stray accesses that Oclgrind has seen."""
        path = self.directory / "findings"
        return path.read_text(errors="replace") if path.exists() else ""

    def start(self, wait=True):
        with open(self.directory / "log", "ab") as log:
            self.process = subprocess.Popen(
                [str(word) for word in self.command],
                env=child_environment(self.directory, self.environment),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        if wait:
            wait_until(self._answers, "the daemon to listen")
        self._held_at_start = self.client_descriptors()
        return self

    def _answers(self):
        assert self.running, f"gpufused exited {self.process.returncode}:\n{self.log}"
        with socket.socket(socket.AF_UNIX) as probe:
            return probe.connect_ex(str(self.socket)) == 0

    def wait(self):
        """Waits for it to exit, and returns its status."""
        try:
            status = self.process.wait(PATIENCE)
        finally:
            self.process.kill()
            self.process = None
        assert not SANITIZER_REPORT.search(self.log), self.log
        return status

    def stop(self):
        self.process.terminate()
        status = self.wait()
        assert status == 0, f"gpufused exited {status}:\n{self.log}"

    def kill(self):
        self.process.send_signal(signal.SIGKILL)
        self.wait()

    def restart(self):
        self.stop()
        return self.start()

    def close(self, check=True):
        """Unless a test has ended it, it must hold nothing of its clients' and stop cleanly."""
        try:
            if self.process and check:
                self.check_descriptors()
                self.stop()
        finally:
            if self.process:
                self.process.kill()
                self.process.wait()
                self.process = None
            self._temporary.cleanup()

    def descriptors(self):
        """What each open descriptor refers to."""
        targets = []
        with suppress(FileNotFoundError):
            for link in Path(f"/proc/{self.pid}/fd").iterdir():
                with suppress(FileNotFoundError):
                    targets.append(os.readlink(link))
        return targets

    def helpers(self):
        return helpers_of(self.pid)

    def client_descriptors(self):
        return {name for name in self.descriptors() if name.startswith(("socket:", "/memfd:"))}

    def check_descriptors(self):
        gc.collect()  # closes the connections that a test dropped
        with suppress(AssertionError):
            wait_until(lambda: not self._leaked(), "closes", 20)
            return
        raise AssertionError(f"gpufused still holds {self._leaked()}")

    def _leaked(self):
        """Each compile helper has a socket too."""
        held = self.client_descriptors() - self._held_at_start
        are_sockets = all(name.startswith("socket:") for name in held)
        return set() if not held or (are_sockets and len(held) == len(self.helpers())) else held

    def ctl(self, *arguments, environment=None, **options):
        """Runs gpufusectl against this daemon; the options are those of `run`."""
        environment = {"GPUFUSE_SOCKET": self.socket} | (environment or {})
        command = [program("gpufusectl"), *arguments]
        return run(command, self.directory, environment=environment, **options)

    def report(self, *arguments, **options):
        return json.loads(self.ctl(*arguments, "--json", **options).stdout)

    def status(self):
        return self.report("status")

    @property
    def on_gpu(self):
        name, devices = self.status()["device"], self.report("devices")["devices"]
        return any(device["name"] == name and device["type"] == "gpu" for device in devices)

    def connect(self):
        import gpufuse  # not at the top: tests of the wire and the command line do without it

        return gpufuse.connect(socket=str(self.socket))
