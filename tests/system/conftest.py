"""Options and fixtures that every system test shares."""

import hashlib
import os
import re
import tempfile
import threading
import warnings
from contextlib import ExitStack
from pathlib import Path

import pytest

import harness
from graphs.runner import Checker
from harness import Daemon
from serving import Starter

DEADLINE = 300  # seconds


def pytest_addoption(parser):
    parser.addoption("--build-dir", help="the build whose programs are tested (default: build)")
    parser.addoption("--library-dir", help="the libraries that Python loads (default: the build's)")
    parser.addoption("--driver", help='the only driver: "intel", a library or a folder of ICDs')
    parser.addoption("--device", help="the daemon's device selector")
    parser.addoption("--target", help="have the shared daemon write kernels for this target")
    parser.addoption("--tune", help="have `check` tune each workload first, at this level")
    parser.addoption("--lengthy", action="store_true", help="also run the tests marked so")
    parser.addoption("--sample", type=int, help="run only this many tests, of those that `check`")
    parser.addoption("--and-the-rest", action="store_true", help="with a sample, all other tests")


def pytest_configure(config):
    for option, variable in [("--build-dir", "BUILD_DIR"), ("--library-dir", "LIBRARY_DIR")]:
        if directory := config.getoption(option):
            os.environ[f"GPUFUSE_{variable}"] = str(Path(directory).resolve())
    if device := config.getoption("--device"):
        os.environ["GPUFUSE_TEST_DEVICE"] = device
    if driver := config.getoption("--driver"):
        harness.use_driver(driver)
    harness.use_build()


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """A sample is drawn by the tests' names, so a new test changes at most one of its members."""
    if not config.getoption("--lengthy"):
        items[:] = [item for item in items if not item.get_closest_marker("lengthy")]
    if size := config.getoption("--sample"):
        salt = config.getoption("--target") or ""
        checking = [item for item in items if "check" in item.fixturenames]
        checking.sort(key=lambda item: hashlib.sha256((salt + item.nodeid).encode()).digest())
        pool = checking if config.getoption("--and-the-rest") else items
        left_out = set(pool) - set(checking[:size])
        config.hook.pytest_deselected(items=[item for item in items if item in left_out])
        items[:] = [item for item in items if item not in left_out]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """Skips a test that needs what the device lacks, as the daemon's refusal tells."""
    try:
        return (yield)
    except Exception as failure:
        if lack := re.search(r"this device has no \w+", str(failure)):
            pytest.skip(lack[0])
        raise


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """A failure comes with the end of each daemon's log."""
    report = yield
    if report.failed:
        item.failed = True
        for daemon in list(Daemon.instances):
            if daemon.process:
                report.sections.append((f"log of gpufused {daemon.pid}", daemon.log[-6000:]))
    return report


@pytest.fixture(autouse=True)
def watchdog(request):
    """Ends a hung test by killing its daemons, which fails whatever waits on them."""
    marker = request.node.get_closest_marker("deadline")
    seconds = marker.args[0] if marker else DEADLINE
    hung = threading.Event()

    def bark():
        hung.set()
        for daemon in list(Daemon.instances):
            if daemon.running:
                daemon.process.kill()

    timer = threading.Timer(seconds, bark)
    timer.start()
    yield
    timer.cancel()
    assert not hung.is_set(), f"the test hung for {seconds} s"


@pytest.fixture(scope="session")
def shared_daemon(pytestconfig):
    """For fixtures of a wider scope than one test; tests ask for `daemon`."""
    target = pytestconfig.getoption("--target")
    with Daemon(*(["--target", target] if target else [])) as daemon:
        yield daemon


@pytest.fixture
def daemon(shared_daemon):
    """The daemon that tests share, with tuning off. Its death fails one test, not all the rest."""
    if not shared_daemon.running:
        shared_daemon.start()
    yield shared_daemon
    assert shared_daemon.running, f"gpufused died:\n{shared_daemon.log[-6000:]}"


@pytest.fixture
def start_daemon(request):
    """Starts daemons of the test's own, with the arguments of harness.Daemon."""
    with ExitStack() as stack:

        def start(*options, wait=True, **settings):
            daemon = Daemon(*options, **settings)
            stack.callback(lambda: daemon.close(check=not hasattr(request.node, "failed")))
            return daemon.start(wait)

        yield start


@pytest.fixture
def start(start_daemon, tmp_path):
    """The same, with a configuration file, and with faults on request: see serving.Starter."""
    return Starter(start_daemon, tmp_path)


@pytest.fixture
def connection(daemon):
    with daemon.connect() as connection:
        yield connection


@pytest.fixture
def check(daemon, pytestconfig):
    """Runs a graphs.graph.Graph, and holds its results to the NumPy reference."""
    with Checker(daemon, pytestconfig.getoption("--tune")) as checker:
        yield checker


@pytest.fixture
def plugin():
    """The execution provider's library, which a build may have left out."""
    path = harness.build_directory() / "lib/libgpufuse-onnxruntime.so"
    if not path.exists():
        pytest.skip("built without ONNX Runtime's headers")
    return path


@pytest.fixture
def ctl():
    """Runs gpufusectl with no daemon; the options are those of harness.run."""
    with tempfile.TemporaryDirectory(prefix="gpufuse-") as directory:

        def run(*arguments, **options):
            return harness.run([harness.program("gpufusectl"), *arguments], directory, **options)

        yield run


@pytest.fixture
def inference():
    """PyTorch with nothing compiled and no gradients. A fallback to it is an error."""
    import torch

    from gpufuse.torch import FallbackWarning

    torch.compiler.reset()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    with torch.no_grad(), warnings.catch_warnings(action="error", category=FallbackWarning):
        yield
