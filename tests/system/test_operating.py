"""The operator's commands: status, top, trace, devices, doctor and cache."""

import json
import os
import re
import sqlite3
import subprocess
import threading
from collections import defaultdict
from contextlib import closing, contextmanager
from itertools import pairwise

import pytest

import harness
from serving import AFFINE
from wire import Client


@contextmanager
def busy_client(daemon, label):
    stop = threading.Event()
    with Client(daemon.socket, label=label) as client:
        x, _ = client.share([0] * 1000)
        job = {"workload": client.load(AFFINE), "inputs": [x], "outputs": [x]}
        client.call("submit", **job)

        def work():
            while not stop.wait(0.002):
                for id in [client.send("submit", **job) for _ in range(4)]:
                    client.wait(id)

        thread = threading.Thread(target=work)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()


def test_status_for_people_and_for_prometheus(daemon):
    status = daemon.status()
    assert re.search(f"^device +{re.escape(status['device'])}$", daemon.ctl("status").stdout, re.M)
    text = daemon.ctl("status", "--prometheus").stdout
    form = r'# HELP (\w+) .+\n# TYPE \1 (gauge|counter)\n\1\{(?:\w+="[^"]*",?)+\} ([\d.]+)\n'
    assert re.fullmatch(f"(?:{form})+", text)
    metrics = {name: (kind, float(value)) for name, kind, value in re.findall(form, text)}
    assert metrics["gpufuse_jobs_total"] == ("counter", status["jobs"])
    assert all(
        name.endswith("_total") == (kind == "counter") for name, (kind, _) in metrics.items()
    )


def test_each_client_has_its_latency(daemon):
    with busy_client(daemon, "timed"):

        def timed():
            clients = daemon.status()["connections"]
            return [each for each in clients if each["label"] == "timed" and each["jobs"] > 200]

        [client] = harness.wait_until(timed, "some jobs")
        text = daemon.ctl("status", "--prometheus").stdout
        assert re.search(r"^ *\d+ +[\d,]+ .*s .*s +timed$", daemon.ctl("status").stdout, re.M)
    assert client["device_us"] / client["jobs"] / 100 < client["median_us"] <= client["p99_us"]
    assert re.search(r'^gpufuse_client_latency_p99_seconds\{.*label="timed".*\} \d', text, re.M)


def test_top_puts_the_busy_client_first(daemon):
    with busy_client(daemon, "busy\x1b[2J"):
        first = daemon.report("top", "--seconds", "0.3")["connections"][0]
        text = daemon.ctl("top", "--seconds", "0.05", "--count", "2").stdout
    assert (first["pid"], first["shared_bytes"]) == (os.getpid(), 4000)
    assert first["jobs_per_s"] > 0 and first["device_percent"] > 0
    assert len(re.findall(rf"^ *{os.getpid()} .* busy\\x1b\[2J$", text, re.M)) == 2


def test_a_trace_has_named_lanes_whose_spans_never_overlap(daemon, tmp_path):
    with busy_client(daemon, 'a "label"'):
        report = daemon.report("trace", "--seconds", "0.3", "-o", tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    names = {(e["pid"], e["tid"]): e["args"]["name"] for e in events if e["ph"] == "M"}
    spans = [event for event in events if event["ph"] == "X"]
    assert len(spans) == report["events"]
    assert {"queue", "kernel"} <= {span["cat"] for span in spans}
    lanes = defaultdict(list)
    for span in spans:
        assert names[span["pid"], span["tid"]] == span["cat"]
        lanes[span["tid"]].append(span)
    assert all(a["ts"] + a["dur"] <= b["ts"] for s in lanes.values() for a, b in pairwise(s))
    kernel = next(span for span in spans if span["cat"] == "kernel")
    assert names[kernel["pid"], 0] == f'a "label" (pid {os.getpid()})'


def test_devices_lists_the_daemons(daemon):
    name = daemon.status()["device"]
    assert name in [device["name"] for device in daemon.report("devices")["devices"]]
    assert "(default)" in daemon.ctl("devices").stdout


def faults(done):
    findings = json.loads(done.stdout)["findings"]
    found = {f"{f['check']}: {f['finding']}": f["remedy"] for f in findings if not f["ok"]}
    assert done.returncode == bool(found)
    return "\n".join(f"{finding} -> {remedy}" for finding, remedy in found.items())


def test_doctor_finds_nothing_wrong_with_a_working_daemon(daemon):
    assert not re.search(
        "^(daemon|cache)", faults(daemon.ctl("doctor", "--json", status=None)), re.M
    )


def test_doctor_finds_drivers_without_files_and_files_without_drivers(ctl, tmp_path):
    library = tmp_path / "libnvidia-opencl.so.1"
    subprocess.run(["cc", "-shared", "-xc", "/dev/null", "-o", library], check=True)
    (tmp_path / "gone.icd").write_text("libgone.so\n")
    libraries = f"{tmp_path}:{os.environ.get('LD_LIBRARY_PATH', tmp_path)}"
    environment = {"OCL_ICD_VENDORS": tmp_path, "LD_LIBRARY_PATH": libraries}
    environment["OCL_ICD_FILENAMES"] = None
    command = ["doctor", "--socket", tmp_path / "none", "--json"]
    found = faults(ctl(*command, environment=environment, status=1))
    assert f"echo libnvidia-opencl.so.1 > {tmp_path}/nvidia.icd" in found
    assert "gone.icd loads no driver: libgone.so" in found
    assert "devices: OpenCL offers no device" in found
    assert re.search("daemon: no gpufused answers .* -> .*systemctl", found)
    environment["OCL_ICD_FILENAMES"] = f"libgone.so:{library.name}"
    assert "nvidia.icd" not in faults(ctl(*command, environment=environment, status=1))


def test_doctor_finds_a_cache_that_cannot_be_written(ctl, start_daemon, tmp_path):
    (file := tmp_path / "file").touch()
    command = ["doctor", "--socket", tmp_path / "none"]
    text = ctl(*command, environment={"XDG_CACHE_HOME": file}, status=1).stdout
    assert re.search(r"FAULT cache .*file/gpufuse cannot be written.*\n +To mend it", text)
    daemon = start_daemon(cache=file / "cache.db")
    assert "cache: " in faults(daemon.ctl("doctor", "--json", status=1))


@pytest.mark.unsanitized
def test_doctor_finds_a_cpu_in_use_beside_a_gpu(start_daemon, tmp_path):
    """gpufusectl asks the gpufused beside it for the devices, and this one has a GPU to list."""
    daemon = start_daemon(device="cpu")
    devices = [{"name": daemon.status()["device"], "type": "cpu"}, {"name": "G1", "type": "gpu"}]
    (tmp_path / "gpufusectl").write_bytes(harness.program("gpufusectl").read_bytes())
    (tmp_path / "gpufused").write_text(f"#!/bin/sh\necho '{json.dumps({'devices': devices})}'\n")
    for name in "gpufusectl", "gpufused":
        (tmp_path / name).chmod(0o755)
    command = [tmp_path / "gpufusectl", "doctor", "--json", "--socket", daemon.socket]
    assert "uses the CPU, though G1 is there" in faults(harness.run(command, tmp_path, status=1))


@pytest.mark.unsanitized
def test_doctor_finds_a_socket_that_the_user_may_not_open(start_daemon):
    daemon = start_daemon()
    daemon.socket.chmod(0)
    powerless = ["setpriv", "--bounding-set=-all"] if os.geteuid() == 0 else []
    command = [*powerless, harness.program("gpufusectl"), "doctor", "--socket", daemon.socket]
    text = harness.run(command, daemon.directory, status=1).stdout
    assert re.search(r"Permission denied\n +To mend it, ask the owner", text)


def test_the_cache_from_listing_to_pruning(start_daemon, tmp_path):
    workload, bundle = tmp_path / "w.json", tmp_path / "bundle"
    workload.write_text(json.dumps(AFFINE))
    bench = ["bench", workload, "--dim", "n=1000", "--seconds", "0"]
    first, second = start_daemon(), start_daemon()
    assert first.report(*bench)["compiles"] == 1
    (kernel,) = first.report("cache", "ls")["kernels"]
    assert kernel["key"][:12] in first.ctl("cache", "ls").stdout
    assert "kernel void" in first.ctl("cache", "show", kernel["key"][:5]).stdout
    assert "xyz" in first.ctl("cache", "show", "xyz", status=1).stderr
    assert first.ctl("cache", "verify").stdout == "1 kernel checked\n"

    assert first.ctl("cache", "export", bundle).stdout == "exported 1 kernel and 0 tunings\n"
    assert "bundle" in second.ctl("cache", "import", workload, status=1).stderr
    assert second.report("cache", "import", bundle) == {"kernels": 1, "tunings": 0}
    assert second.report(*bench)["compiles"] == 0

    with closing(sqlite3.connect(first.cache)) as database, database:
        database.execute("UPDATE stored_kernels SET binary = x'00'")
    assert f"damaged: {kernel['key']}" in first.ctl("cache", "verify", status=1).stdout

    assert (
        second.report("cache", "prune", "--unused-days", "1", "--max-size", "1GiB")["removed"] == 0
    )
    assert second.ctl("cache", "prune", "--max-size", "0").stdout.startswith("removed 1 kernel")
    assert second.report("cache", "ls")["kernels"] == []
