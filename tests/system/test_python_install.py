"""The Python package as users get it: a wheel built from a git URL, installed somewhere else."""

import shutil
import subprocess
import sys

import pytest

import harness

pytestmark = pytest.mark.unsanitized

PROGRAM = """
import gpufuse, numpy
print(gpufuse.__file__)
print(gpufuse.fuse(lambda x: x * 2 + 1)(numpy.arange(3, dtype="f4")))
"""


def commit_working_tree(repository):
    """A repository of the tree as it stands, so that uncommitted changes are tested too."""
    top = harness.ROOT.iterdir()
    unwanted = [path.name for path in top if path.name.startswith((".", "build", "tests"))]
    shutil.copytree(harness.ROOT, repository, ignore=shutil.ignore_patterns(*unwanted))
    git = ["git", "-C", repository, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for command in ["init"], ["add", "."], ["commit", "--message=tree"]:
        subprocess.run(git + command, check=True, capture_output=True)


def test_wheel_from_a_git_url(daemon, tmp_path):
    def python(*arguments, **environment):
        command = [sys.executable, *arguments]
        return harness.run(command, tmp_path, environment=environment, cwd=tmp_path).stdout

    commit_working_tree(tmp_path / "repository")
    url = f"git+file://{tmp_path}/repository#subdirectory=client/python"
    python("-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "--no-index", url)
    [wheel] = tmp_path.glob("gpufuse-*-py3-none-linux_*.whl")
    site = tmp_path / "site"
    python("-m", "pip", "install", "--no-deps", "--no-index", "--target", site, wheel)
    shutil.rmtree(tmp_path / "repository")

    where = {"PYTHONPATH": site, "GPUFUSE_LIBRARY_DIR": None, "GPUFUSE_SOCKET": daemon.socket}
    printed = python("-c", PROGRAM, **where)
    assert printed.splitlines() == [f"{site}/gpufuse/__init__.py", "[1. 3. 5.]"]
    assert (site / "gpufuse/py.typed").exists()
