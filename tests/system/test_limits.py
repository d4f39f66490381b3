"""The configuration file, and its limits: past one, a request is refused and all else goes on."""

import codecs
import re

import msgpack
import numpy as np
import pytest

import harness
from serving import (
    DOUBLE,
    NEGATE,
    NOBODY,
    Client,
    check_serving,
    jam,
    needs_root,
    ramp,
    refused,
    resident_kib,
    workload,
)

SCOPES = pytest.mark.parametrize("scope", ["user", "connection"])
MEBIBYTE = 2**18  # elements


@SCOPES
@pytest.mark.parametrize(
    ("key", "limit", "take"),
    [
        ("device_memory", "2M", lambda client: client.resident(MEBIBYTE)),
        ("pinned_memory", "2 MiB", lambda client: client.shared(ramp(MEBIBYTE))[0]),
        ("descriptors", 2, lambda client: client.shared(ramp(4))[0]),
        ("handles", 2, lambda client: client.resident(4)),
    ],
)
def test_a_quota_refuses_and_is_refunded(start, scope, key, limit, take):
    daemon = start(**{scope: {key: limit}})
    with Client(daemon) as first, Client(daemon) as second:
        held = [take(first), take(first)]
        with refused("limit", key):
            take(second if scope == "user" else first)
        if scope == "connection":
            take(second)
        first.call("tensor_release", tensor=held[0])
        take(first)


@needs_root
def test_each_user_has_a_quota_of_their_own(start):
    daemon = start(user={"connections": 2, "device_memory": "1M"})
    with Client(daemon, NOBODY) as first:
        harness.wait_until(lambda: first.status()["clients"] == 1, "the probe to leave")
        with Client(daemon, NOBODY), Client(daemon) as other:
            with Client(daemon, NOBODY, greet=False) as third:
                assert "connections" in third.receive()["error"]["message"]
            first.resident(MEBIBYTE)
            other.resident(MEBIBYTE)


@SCOPES
def test_queued_jobs_and_pending_builds(start, scope):
    daemon, faults = start.faulty(**{scope: {"queued_jobs": 3, "pending_builds": 1}})
    with Client(daemon) as client:
        double, negate, x = client.load(DOUBLE), client.load(NEGATE), client.upload(ramp())
        jobs = [jam(client, faults), *(client.submit(double, [x], [x]) for _ in range(2))]
        with refused("limit", "queued_jobs"):
            client.run(double, [x], [x])
        faults.stalled = 0
        for job in jobs:
            client.wait(job)
        y, faults.hang_in_build = client.upload(ramp()), 1
        job = client.submit(negate, [y], [y])
        client.status()
        with refused("limit", "pending_builds"):
            client.load(DOUBLE)
        faults.hang_in_build = 0
        client.wait(job)
        assert np.array_equal(client.download(y, 4096), -ramp())


def test_the_device_runs_out_of_memory(start):
    daemon = start("--target", "portable", daemon={"device_memory": "8M"})
    with Client(daemon) as client:
        with refused("memory"):
            client.resident(2**50)
        double, hog = client.load(DOUBLE), client.resident(7 * MEBIBYTE)
        with refused("memory", "out of device memory"):
            client.resident(2 * MEBIBYTE)
        with refused("memory", "out of device memory"):
            client.apply(double, ramp(MEBIBYTE))
        client.check_serving()
        client.call("tensor_release", tensor=hog)
        assert np.array_equal(client.apply(double, ramp(MEBIBYTE)), 2 * ramp(MEBIBYTE))


def test_queued_jobs_take_turns_with_memory(start):
    daemon = start("--target", "portable", connection={"device_memory": "3M"})
    with Client(daemon) as client:
        double = client.load(DOUBLE)
        tensors = [client.shared(ramp(size * MEBIBYTE // 4)) for size in range(4, 12)]
        for job in [client.submit(double, [x], [x]) for x, _ in tensors]:
            client.wait(job)
        assert all(np.array_equal(array, 2 * ramp(len(array))) for _, array in tensors)


def test_messages_nesting_and_operators(start):
    daemon = start(daemon={"message_size": "4K", "nesting": 5, "operators": 2})
    chain = [("Neg", a, b) for a, b in zip("xab", "aby")]
    with Client(daemon) as client:
        assert client.greeting["max_message_bytes"] == 4096
        with refused("limit", "2"):
            client.load(workload({"x": [4]}, *chain))
        with refused("limit", "nesting"):
            client.call("load", workload=msgpack.packb([[[[[[1]]]]]]))
        with refused("limit", "nesting"):
            client.call("status", deep=[[[[[1]]]]])
        with refused("limit", "4096"):
            client.call("load", workload=bytes(5000))
    check_serving(daemon)


@pytest.mark.unsanitized
def test_a_thousand_lengths_cost_few_compiles_and_bounded_memory(start):
    daemon = start(daemon={"plans": 10})
    with Client(daemon) as client:
        double, (x, _), (y, result) = (
            client.load(DOUBLE),
            client.shared(ramp()),
            client.shared(ramp()),
        )
        for length in range(1, 1001):
            client.run(double, *([{"tensor": each, "shape": [length]}] for each in (x, y)))
            assert np.array_equal(result[: length + 1], np.r_[2 * ramp(length), length])
            if length == 300:
                before = resident_kib(daemon)
        status = client.status()
    assert status["compiles"] <= 4 and status["plans"] == 10
    assert resident_kib(daemon) < before + 8192


def test_programs_in_memory_are_bounded(start):
    daemon = start(daemon={"programs": 1})
    with Client(daemon) as client:
        for description in (DOUBLE, NEGATE):
            client.apply(client.load(description), ramp())
        assert client.status()["programs"] == 2
    with Client(daemon) as client:
        harness.wait_until(lambda: client.status()["programs"] == 1, "a program to be dropped")


CLEAN = "# limits\n[user]\nhandles = 9\n\n[daemon]\nnesting = 9\nmessage_size = 5K\n"


@pytest.mark.parametrize(
    "contents",
    [
        codecs.BOM_UTF8 + CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", " \n\t").rstrip().encode(),
        ("; caf\xe9" + "x" * 500 + "\n" + CLEAN.replace("5K", "5 KiB ; small")).encode("latin-1"),
    ],
    ids=["windows", "indented", "comments"],
)
def test_a_file_as_people_save_it(start_daemon, tmp_path, contents):
    (tmp_path / "conf").write_bytes(contents)
    with Client(start_daemon("--config", tmp_path / "conf")) as client:
        assert client.greeting["max_message_bytes"] == 5120


@pytest.mark.parametrize(
    ("contents", "words"),
    [
        (b"[daemon]\nplan = 3", 'line 2: there is no setting "plan"'),
        (b"plans = 3", "line 1: there is no setting"),
        (b"[user]\n\ndevice_memory = 1.5G", "line 3: device_memory must be a size"),
        (b"[user]\nhandles = -1", "handles must be a whole number"),
        (b"[user]\ndevice_memory = 99999999999T", "must be a size"),
        (b"[daemon]\nplans = 1\nplans = 2", "line 3: plans is set twice"),
        ("[daemon]\nplans\u00a0= 3".encode(), "line 2: it has a character beyond ASCII"),
        (b"[daemon]\ntune = fast", "off, rapid"),
        (b"[daemon\n", "line 1: expected"),
        (b"[publish]\na = " + b"x" * 5000, "bytes long"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (CLEAN.replace("\n", "\r").encode(), "not CR"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_by_line(tmp_path, contents, words):
    (tmp_path / "conf").write_bytes(contents)
    command = [harness.program("gpufused"), "--config", tmp_path / "conf", "--socket", "s"]
    assert words in harness.run(command, tmp_path, status=1, cwd=tmp_path).stderr


def test_a_setting_past_its_greatest_is_warned_of(start_daemon, tmp_path):
    (tmp_path / "conf").write_text("[daemon]\nbatch_jobs = 1000\nnesting = unlimited")
    log = start_daemon("--config", tmp_path / "conf").log
    assert "batch_jobs is 1000, but counts as 256" in log and "nesting" not in log


def test_the_manual_has_every_setting_and_its_example_loads(start_daemon, tmp_path):
    manual = (harness.ROOT / "docs/configuration.md").read_text()
    source = (harness.ROOT / "daemon/server/setup/configuration.c").read_text()
    known = re.findall(r'(?:QUOTA\(|\{"(?:daemon|user)", )"(\w+)"', source)
    assert set(known) == set(re.findall(r"^\| `([a-z_]+)` \|", manual, re.M))
    (tmp_path / "conf").write_text(re.search(r"```ini\n(.*?)\[publish\]", manual, re.S)[1])
    check_serving(start_daemon("--config", tmp_path / "conf"))
