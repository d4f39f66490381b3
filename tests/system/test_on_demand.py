"""The daemon that Python starts, and the drivers that it finds unasked."""

import ctypes.util
import json
import os
import signal
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

import pytest

import harness
from machine import Machine
from serving import DOUBLE, Client

pytestmark = pytest.mark.unsanitized

CONNECT = "import gpufuse; connection = gpufuse.connect(start=True)\n"
JOB = "assert connection.upload([1.5]).numpy() == 1.5\n"


@pytest.fixture
def machine():
    with Machine() as machine:
        yield machine


def test_twenty_processes_share_one_daemon(machine):
    program = f"""
import os, sys, gpufuse
for _ in range(20):
    if os.fork() == 0:
        exec({CONNECT + JOB!r})
        os._exit(0)
assert [os.wait()[1] for _ in range(20)] == [0] * 20
"""
    machine.python(program)
    assert len(machine.daemons()) == 1
    log = Path(f"{machine.socket}.log").read_text()
    assert log.count("serving") == 1 and "error" not in log


def test_the_daemon_keeps_nothing_of_its_starter(machine):
    leader, terminal = os.openpty()
    machine.python(CONNECT, stdin=terminal, pass_fds=[leader])
    os.close(leader), os.close(terminal)
    [daemon] = machine.daemons()
    held = [os.readlink(link) for link in Path(f"/proc/{daemon}/fd").glob("[012]")]
    assert sorted(held) == sorted(["/dev/null", *[f"{machine.socket}.log"] * 2])
    assert not any("/pt" in os.path.realpath(link) for link in Path(f"/proc/{daemon}/fd").iterdir())
    assert os.getsid(daemon) == daemon and os.readlink(f"/proc/{daemon}/cwd") == "/"


def test_a_system_daemon_is_preferred(machine, start_daemon):
    start_daemon(socket=machine.system_socket)
    machine.python(CONNECT + JOB)
    assert not machine.daemons()


def test_a_socket_in_the_environment_is_left_to_its_owner(machine):
    machine.environment["GPUFUSE_SOCKET"] = machine.home / "named.sock"
    assert "no gpufused answers" in machine.python(CONNECT, status=1).stderr
    machine.python("import gpufuse; gpufuse.connect('asked.sock', start=True)")
    assert [path.name for path in machine.home.glob("*.sock")] == ["asked.sock"]


def test_a_killed_daemon_is_replaced(machine):
    machine.python(CONNECT)
    [first] = machine.daemons()
    kill = f"import os; os.kill({first}, 9); connection.reconnect()\n"
    machine.python(CONNECT + kill + JOB)
    assert machine.daemons() not in ([], [first])


def test_it_leaves_only_when_it_has_no_client(machine):
    machine.environment["GPUFUSE_LEAVE_AFTER"] = 1
    machine.python(CONNECT + "import time; time.sleep(1.5)\n" + JOB)
    harness.wait_until(lambda: not machine.socket.exists(), "the daemon to leave")
    assert "leaving, after 1 s" in Path(f"{machine.socket}.log").read_text()


@pytest.mark.parametrize("release", [signal.SIGCONT, signal.SIGKILL])
def test_a_client_that_arrives_as_it_leaves_loses_nothing(machine, release):
    """The daemon is held past its time, with the client in its backlog."""
    machine.run(harness.program("gpufused"), "--background", "--leave-after", 2)
    [leaving] = machine.daemons()
    os.kill(leaving, signal.SIGSTOP)
    program = "import gpufuse; print(flush=True)\n" + CONNECT + JOB
    environment = harness.child_environment(machine.home, machine.environment)
    command = machine.command(sys.executable, "-c", program)
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as client:
        client.stdout.readline()
        time.sleep(2.1 if release == signal.SIGCONT else 0.3)
        os.kill(leaving, release)
        assert client.wait(harness.PATIENCE) == 0


def test_without_a_runtime_directory(machine):
    machine.environment["XDG_RUNTIME_DIR"] = "/dev/null/gone"
    machine.python(CONNECT)
    assert (machine.home / "gpufuse-0/gpufuse/default.sock").is_socket()
    machine.run(harness.program("gpufusectl"), "status")
    (machine.home / "gpufuse-0").chmod(0o777)
    assert "/dev/null/gone" in machine.run(harness.program("gpufusectl"), "status", status=1).stderr


def test_a_failed_start_gives_the_daemons_sentence(machine):
    (machine.home / "gpufuse").mkdir()
    (machine.home / "gpufuse/gpufused.conf").write_text("[daemon]\nnonsense = 1\n")
    said = machine.python(CONNECT, status=1).stderr.splitlines()[-1]
    assert "Error: gpufused did not start: " in said and "nonsense" in said


def test_no_driver_is_told_what_to_install(machine):
    if ctypes.util.find_library("nvidia-opencl"):
        pytest.skip("NVIDIA's driver would be found")
    machine.remove_drivers()
    assert "pip install 'gpufuse[cpu]'" in machine.python(CONNECT, status=1).stderr


LOADERS = {
    "the system's": None,
    "Khronos's": Path(sys.prefix, "lib"),  # Intel's package has a copy
    "CUDA's": Path(sysconfig.get_path("platlib"), "nvidia/cu13/lib"),
}


@pytest.mark.parametrize("loader", LOADERS)
def test_nvidias_driver_is_found_without_its_file(machine, loader):
    def devices():
        report = json.loads(machine.run(harness.program("gpufused"), "--list-devices").stdout)
        return {device["name"]: device["default"] for device in report["devices"]}, report

    folders = [machine.home]
    if folder := LOADERS[loader]:
        if not (folder / "libOpenCL.so.1").exists():
            pytest.skip(f"{loader} loader is not installed")
        folders.append(folder)
    machine.environment["LD_LIBRARY_PATH"] = ":".join(map(str, folders))
    (machine.vendors / "nvidia.icd").unlink(missing_ok=True)
    others = list(machine.vendors.iterdir())
    (machine.home / "libnvidia-opencl.so.1").symlink_to(
        harness.build_directory() / "lib/libmock-driver.so"
    )
    found, report = devices()
    assert found["Mock GPU"] and len(found) == len(others) + 1
    assert not list(machine.home.glob("gpufuse-drivers-*"))
    (machine.vendors / "nvidia.icd").write_text("libnvidia-opencl.so.1\n")
    assert len(devices()[1]["devices"]) == len(report["devices"])
    (machine.vendors / "nvidia.icd").unlink()
    (machine.vendors / "absent.icd").write_text("libabsent.so\n")
    machine.environment["OCL_ICD_VENDORS"] = f"{machine.vendors}/"
    assert "Mock GPU" not in devices()[0]


@pytest.mark.skipif(not ctypes.util.find_library("pocl"), reason="PoCL is not installed")
def test_compile_helpers_find_it_too(start_daemon, tmp_path):
    """Here the library of NVIDIA's name leads to PoCL, so that it can compile."""
    link = ["cc", "-shared", "-xc", "/dev/null", "-Wl,--no-as-needed", "-l:libpocl.so.2"]
    subprocess.run([*link, "-o", tmp_path / "libnvidia-opencl.so.1"], check=True)
    no_files = {"OCL_ICD_VENDORS": tmp_path, "OCL_ICD_FILENAMES": None, "LD_LIBRARY_PATH": tmp_path}
    daemon = start_daemon(tune="rapid", device="0", environment=no_files)

    def helper_has_a_device():
        client.run(double, [x], [x])
        return any("pocl-devices" in Path(f"/proc/{h}/maps").read_text() for h in daemon.helpers())

    with Client(daemon) as client:
        double, x = client.load(DOUBLE), client.resident(4096)
        harness.wait_until(helper_has_a_device, "a helper to open the device")
