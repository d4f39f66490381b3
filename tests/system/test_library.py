"""Runs the C library's own tests, from tests/library, on a daemon that they may stop and kill."""

import signal

import harness


def test_the_c_library(start_daemon):
    daemon = start_daemon()
    environment = {"GPUFUSE_SOCKET": daemon.socket, "GPUFUSE_TEST_DAEMON": daemon.pid}
    command = [harness.program("test-library")]
    harness.run(command, daemon.directory, environment=environment, cwd=daemon.directory)
    assert daemon.wait() == -signal.SIGKILL
