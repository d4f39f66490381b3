"""The units as systemd reads them, and the daemon as the units start it."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import harness
from serving import AFFINE
from wire import Client

CONFINEMENT = (harness.ROOT / "systemd/confinement.conf").read_text()


def analyze(*arguments, **options):
    done = subprocess.run(
        ["systemd-analyze", *arguments], capture_output=True, text=True, **options
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def runs_a_job(path):
    with Client(path) as client:
        x, values = client.share([1, 2])
        client.call("submit", workload=client.load(AFFINE), inputs=[x], outputs=[x])
        return values.tolist() == [3, 5]


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("units")
    install = ["cmake", "--install", harness.build_directory(), "--component", "daemon"]
    harness.run([*install, "--prefix", folder], folder)
    return folder


@pytest.mark.unsanitized
@pytest.mark.parametrize(("scope", "folder"), [("system", "lib"), ("user", "share")])
def test_systemd_accepts_the_units(prefix, tmp_path, scope, folder):
    units = sorted((prefix / folder / "systemd" / scope).iterdir())
    assert len(units) == 4
    environment = harness.child_environment(tmp_path)
    assert not analyze("verify", f"--{scope}", "--man=no", *units, env=environment)


@pytest.mark.unsanitized
@pytest.mark.parametrize("unit", ["gpufuse.service", "gpufuse@.service"])
def test_the_system_service_is_hardened(prefix, unit):
    text = analyze("security", "--offline=true", prefix / "lib/systemd/system" / unit)
    assert float(re.search(r"Overall exposure level .*: ([\d.]+)", text)[1]) <= 2.5


def test_nvidias_helper_may_make_its_device_nodes():
    assert re.search(r"^DeviceAllow=char-nvidia\* (\w+)", CONFINEMENT, re.M)[1] == "rwm"


@pytest.mark.unsanitized
def test_sysusers_makes_the_user_and_group(prefix, tmp_path):
    (tmp_path / "etc").mkdir()
    command = ["systemd-sysusers", "--dry-run", f"--root={tmp_path}"]
    said = harness.run([*command, prefix / "lib/sysusers.d/gpufuse.conf"], tmp_path).stderr
    assert "group 'gpufuse'" in said and "user 'gpufuse'" in said


def test_the_first_client_activates_the_daemon(ctl, tmp_path_factory):
    folder = tmp_path_factory.mktemp("a")
    path, environment = folder / "s", harness.child_environment(folder)
    command = ["systemd-socket-activate", "--listen", path]
    command += [f"--setenv={name}" for name in environment]
    command += [harness.program("gpufused"), "--cache", folder / "cache.db"]
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert "Listening" in process.stderr.readline()
            assert not (folder / "cache.db").exists()
            assert runs_a_job(path)
        finally:
            process.terminate()
        log = process.stderr.read()
    assert process.returncode == 0, log
    assert path.exists(), "the socket is systemd's, and must outlast the daemon"


def test_the_daemon_tells_systemd_how_it_is(start_daemon, tmp_path_factory):
    path = tmp_path_factory.mktemp("n") / "s"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(str(path))
        manager.settimeout(harness.PATIENCE)

        def hear(state):
            while state not in manager.recv(4096).decode().split("\n"):
                pass

        environment = {"NOTIFY_SOCKET": path, "WATCHDOG_USEC": 400_000}
        daemon = start_daemon(environment=environment, wait=False)
        hear("READY=1")
        daemon.status()
        hear("WATCHDOG=1")
        hear("WATCHDOG=1")
        daemon.process.send_signal(signal.SIGHUP)
        hear("RELOADING=1")
        hear("READY=1")
        daemon.process.terminate()
        hear("STOPPING=1")
        assert daemon.wait() == 0


def system_calls(name):
    if not name.startswith("@"):
        return {name}
    members = re.findall(r"^ +([@\w-]+)$", analyze("syscall-filter", name), re.M)
    return set().union(*map(system_calls, members))


def allowed_calls():
    allowed, denied = re.findall(r"^SystemCallFilter=~?(.*)", CONFINEMENT, re.M)
    return ",".join(sorted(system_calls(allowed) - system_calls(denied)))


@pytest.mark.unsanitized
def test_the_driver_compiles_and_runs_under_the_units_filter(start_daemon, tmp_path):
    wrapper = [sys.executable, Path(__file__).with_name("confine.py"), allowed_calls()]
    if os.geteuid() == 0:
        wrapper = ["setpriv", "--bounding-set=-all", *wrapper]
    cold = {"POCL_CACHE_DIR": tmp_path, "CUDA_CACHE_PATH": tmp_path}
    daemon = start_daemon(wrapper=wrapper, environment=cold)
    assert "Seccomp:\t2" in Path(f"/proc/{daemon.pid}/status").read_text()
    assert runs_a_job(daemon.socket)


@pytest.mark.unsanitized
@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as a member of the group")
def test_the_group_reads_the_live_cache_and_cannot_write_it(start_daemon):
    daemon = start_daemon(wrapper=["sh", "-c", 'umask 027; exec "$@"', "sh"])
    assert runs_a_job(daemon.socket)
    daemon.directory.chmod(0o750)

    def query(group, sql):
        command = [shutil.which("sqlite3"), "-init", os.devnull, daemon.cache, sql]
        as_user = {"user": 65534, "group": group, "extra_groups": []}
        return harness.run(command, daemon.directory, status=None, **as_user)

    assert query(os.getegid(), "SELECT count(*) FROM kernels").stdout == "1\n"
    assert "readonly" in query(os.getegid(), "DELETE FROM stored_kernels").stderr
    assert query(65534, "SELECT count(*) FROM kernels").returncode != 0
