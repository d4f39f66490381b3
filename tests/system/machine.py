"""A machine of a test's own, for programs that use the default paths and start daemons.

Each program runs in a mount namespace, where /run and the folder of ICD files are the test's.
"""

import os
import shlex
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest

import harness

VENDORS = "/etc/OpenCL/vendors"


class Machine:
    def __init__(self):
        if subprocess.run(["unshare", "-rm", "true"], capture_output=True).returncode:
            pytest.skip("this system allows no mount namespace")
        self._temporary = tempfile.TemporaryDirectory(prefix="gpufuse-")
        self.home = Path(self._temporary.name)
        self.socket = self.home / "gpufuse/default.sock"
        self.system_socket = self.home / "run/gpufuse/default.sock"
        self.system_socket.parent.mkdir(parents=True)
        self.vendors = Path(shutil.copytree(VENDORS, self.home / "vendors"))
        self.mounts = {"/run": self.home / "run", VENDORS: self.vendors}
        self.environment = {
            "HOME": self.home,
            "TMPDIR": self.home,
            "PYTHONPATH": harness.ROOT / "client/python",
            "OCL_ICD_VENDORS": None,
            "OCL_ICD_FILENAMES": None,
        }

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for daemon in self.daemons():
            self.stop(daemon)
        self._temporary.cleanup()

    def remove_drivers(self):
        for file in self.vendors.iterdir():
            file.unlink()

    def command(self, *words):
        mounts = [shlex.join(["mount", "-n", "--bind", str(b), a]) for a, b in self.mounts.items()]
        script = " && ".join([*mounts, 'exec "$@"'])
        return ["unshare", "-rm", "sh", "-c", script, "sh", *map(str, words)]

    def run(self, *words, **options):
        options = {"environment": self.environment, "cwd": self.home, **options}
        return harness.run(self.command(*words), self.home, **options)

    def python(self, program, **options):
        return self.run(sys.executable, "-c", program, **options)

    def daemons(self):
        """The ids of the daemons that listen within its folder, but for the system's."""
        found = []
        for path in set(self.home.rglob("*.sock")) - {self.system_socket}:
            with socket.socket(socket.AF_UNIX) as probe, suppress(OSError):
                probe.connect(str(path))
                peer = probe.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
                found.append(struct.unpack("3i", peer)[0])
        return found

    def stop(self, daemon):
        os.kill(daemon, signal.SIGTERM)
        harness.wait_until(lambda: not harness.is_alive(daemon), "the daemon to stop")
