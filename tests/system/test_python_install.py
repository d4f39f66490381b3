"""The Python package as users get it: built by pip from a copy of the tree, and run elsewhere."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest

import harness
from machine import Machine

pytestmark = [pytest.mark.unsanitized, pytest.mark.deadline(900)]

PROGRAM = """
import gpufuse, numpy
print(gpufuse.__file__)
print(gpufuse.fuse(lambda x: x * 2 + 1)(numpy.arange(3, dtype="f4")))
"""
PROGRAMS = "gpufused", "gpufusectl"
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index"]
UNOPTIMISED = [
    "--config-settings=cmake.define.CMAKE_C_FLAGS_RELEASE=-O0",
    "--config-settings=cmake.define.CMAKE_C_COMPILER_LAUNCHER=ccache",
]
HEADERS = [x.parent for x in harness.ROOT.glob("build/onnxruntime/onnxruntime_ep_c_api.h")]
ON_EVERY_SYSTEM = re.compile(r"(libc|libm|libz|libgcc_s|libdl|libpthread|librt|ld-linux.*)\.so")


@pytest.fixture
def repository(tmp_path):
    """A repository of the tree as it stands, so that uncommitted changes are tested too."""

    def unwanted(parent, names):
        starts = (".", "build", "tests") if Path(parent) == harness.ROOT else "__pycache__"
        return [name for name in names if name.startswith(starts)]

    folder = shutil.copytree(harness.ROOT, tmp_path / "repository", ignore=unwanted)
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for command in ["init"], ["add", "."], ["commit", "--message=tree"]:
        subprocess.run(git + command, check=True, capture_output=True)
    return folder


@pytest.fixture
def python(tmp_path):
    def run(*arguments, status=0, cwd=tmp_path, **environment):
        options = {"environment": environment, "cwd": cwd, "status": status, "timeout": 800}
        done = harness.run([sys.executable, *arguments], tmp_path, **options)
        return done.stdout + done.stderr * status

    return run


def libraries_of(program):
    listing = subprocess.run(["ldd", program], check=True, capture_output=True, text=True).stdout
    assert "not found" not in listing
    return {Path(path).resolve() for path in re.findall(r"=> (\S+)", listing)}


def test_the_client_alone_from_a_git_url(daemon, repository, python, tmp_path):
    url = f"git+file://{repository}#subdirectory=client/python"
    python("-m", "pip", "wheel", *OFFLINE, *UNOPTIMISED, url)
    [wheel] = tmp_path.glob("gpufuse-*-py3-none-linux_*.whl")
    site = tmp_path / "site"
    python("-m", "pip", "install", *OFFLINE, "--target", site, wheel)
    shutil.rmtree(repository)

    where = {"PYTHONPATH": site, "GPUFUSE_LIBRARY_DIR": None, "GPUFUSE_SOCKET": daemon.socket}
    printed = python("-c", PROGRAM, **where)
    assert printed.splitlines() == [f"{site}/gpufuse/__init__.py", "[1. 3. 5.]"]
    assert (site / "gpufuse/py.typed").exists()


def test_a_build_that_lacks_a_library_says_what_to_install(repository, python):
    """By path and by URL. The advice must keep up with what ./dev installs."""
    listed = re.search(r"build_packages=\((.*?)\)", (repository / "dev").read_text(), re.S)[1]
    needed = set(re.findall(r"\S+-dev\b", listed)) - {"libcmocka-dev"}
    for source in repository, f"git+file://{repository}":
        said = python("-m", "pip", "wheel", *OFFLINE, source, status=1, PKG_CONFIG_LIBDIR="/none")
        assert needed <= set(re.search("sudo apt install (.*)", said)[1].split())


def install_from_an_archive(repository, python, folder):
    """Source archive, wheel, repaired wheel, and a virtual environment that sees NumPy."""
    pack = f"from scikit_build_core.build import build_sdist; build_sdist({str(folder)!r})"
    python("-c", pack, cwd=repository)
    shutil.rmtree(repository)
    headers = [f"--config-settings=cmake.define.ONNXRUNTIME_INCLUDE_DIR={x}" for x in HEADERS]
    python("-m", "pip", "wheel", *OFFLINE, *UNOPTIMISED, *headers, *folder.glob("gpufuse-*.tar.gz"))
    with_patchelf = f"{sysconfig.get_path('scripts')}:{os.environ['PATH']}"
    python("-m", "auditwheel", "repair", "-z1", *folder.glob("gpufuse-*.whl"), PATH=with_patchelf)
    [wheel] = folder.glob("wheelhouse/gpufuse-*-py3-none-manylinux_*.whl")
    prefix = folder / "environment"
    python("-m", "venv", "--without-pip", prefix)
    python("-m", "pip", "--python", prefix / "bin/python", "install", *OFFLINE, wheel)
    [site] = prefix.glob("lib/python*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    return prefix, site


@pytest.mark.lengthy
def test_a_repaired_wheel_is_enough(repository, python, tmp_path):
    prefix, site = install_from_an_archive(repository, python, tmp_path)
    for binary in *site.glob("gpufuse*/libgpufuse*.so"), *site.glob("gpufuse_programs/gpufuse*"):
        outside = [path for path in libraries_of(binary) if not path.is_relative_to(site)]
        assert all(ON_EVERY_SYSTEM.match(path.name) for path in outside), outside

    with Machine() as machine:
        machine.environment |= {"PYTHONPATH": None, "GPUFUSE_LIBRARY_DIR": None}
        if (intel := harness.INTEL).exists():
            (prefix / "lib" / intel.name).symlink_to(intel)  # where the extra puts it
            machine.remove_drivers()
            hidden = set(Path("/usr/lib").glob("*/libzip.so.*.*"))
            hidden = hidden.union(*(libraries_of(harness.program(name)) for name in PROGRAMS))
            for library in hidden:
                if not ON_EVERY_SYSTEM.match(library.name):
                    machine.mounts[str(library)] = "/dev/null"
            assert machine.run(harness.program("gpufused"), "--version", status=127)
        start = "import gpufuse; gpufuse.connect(start=True)"
        printed = machine.run(prefix / "bin/python", "-c", start + PROGRAM).stdout
        assert printed.splitlines() == [f"{site}/gpufuse/__init__.py", "[1. 3. 5.]"]
        status = json.loads(machine.run(prefix / "bin/gpufusectl", "status", "--json").stdout)
        np.savez(machine.home / "in.npz", photo=np.zeros((2, 2, 3), "u1"))
        grade = harness.ROOT / "examples/colour_grade.json"
        machine.run(prefix / "bin/gpufusectl", "submit", grade, "-i", "in.npz", "-o", "out.npz")
        assert np.load(machine.home / "out.npz")["graded"].shape == (2, 2, 3)
        if HEADERS:
            find = "import gpufuse.onnxruntime as m; m.provider(); print(m.library_path())"
            assert machine.run(prefix / "bin/python", "-c", find).stdout.startswith(str(site))
        listed = json.loads(machine.run(prefix / "bin/gpufused", "--list-devices").stdout)
        assert status["device"] in [device["name"] for device in listed["devices"]]
