"""gpufusectl's commands about workloads: submit, explain, bench, tune, import and publish."""

import json
import os
import pty
import re
import subprocess
from contextlib import suppress
from pathlib import Path

import msgpack
import numpy as np
import pytest

import harness

X = np.arange(12, dtype="f4").reshape(3, 4)
B = np.array([1, 2, 3, 4], "f4")
WORKLOAD = {
    "version": 1,
    "inputs": [{"name": "x", "dtype": "f32", "shape": ["rows", 4]}],
    "constants": [{"name": "b", "dtype": "f32", "shape": [4]}],
    "ops": [
        {"op": "Add", "in": ["x", "b"], "out": ["t"]},
        {"op": "Mul", "in": ["t", 0.5], "out": ["y"]},
    ],
    "outputs": ["y"],
}
BOUND = ["-i", "x=x.npy", "-i", "b=b.npy"]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(WORKLOAD)
    np.save("x.npy", X)
    np.save("b.npy", B)


def save(workload):
    Path("w.json").write_text(json.dumps(workload))


def with_output(name):
    ops = [WORKLOAD["ops"][0], WORKLOAD["ops"][1] | {"out": [name]}]
    return WORKLOAD | {"ops": ops, "outputs": [name]}


def test_submit_prints_the_first_values(daemon):
    printed = daemon.ctl("submit", "w.json", *BOUND).stdout
    assert printed == "y: f32 [3, 4] = 0.5 1.5 2.5 3.5 2.5 3.5 4.5 5.5 ...\n"
    (output,) = daemon.report("submit", "w.json", *BOUND)["outputs"]
    assert output["shape"] == [3, 4]
    assert output["first_values"] == ((X + B) / 2).ravel()[:8].tolist()


def test_submit_writes_files_from_any_form_of_input(daemon):
    Path("w.msgpack").write_bytes(msgpack.packb(WORKLOAD))
    np.save("x.npy", np.asfortranarray(X.astype(">f4")))
    done = daemon.ctl("submit", "w.msgpack", *BOUND, "-o", "new/folder", "--output", "y=a=b.npy")
    assert not done.stdout
    for path in "new/folder/y.npy", "a=b.npy":
        np.testing.assert_array_equal(np.load(path), (X + B) / 2)


def test_an_empty_input_gives_an_empty_output(daemon):
    np.save("x.npy", X[:0])
    assert daemon.ctl("submit", "w.json", *BOUND).stdout == "y: f32 [0, 4]\n"


@pytest.mark.parametrize(
    ("name", "file"),
    [("../up", "%2E.%2Fup"), ("/a.b:0", "%2Fa.b%3A0"), ("é %.", "%C3%A9%20%25%2E"), ("_-", "_-")],
)
def test_an_outputs_name_stays_inside_the_folder(daemon, name, file):
    save(with_output(name))
    daemon.ctl("submit", "w.json", *BOUND, "-o", "out")
    assert os.listdir("out") == [f"{file}.npy"]


def test_a_name_cannot_drive_the_terminal(daemon):
    save(with_output("a\x1b[2J\n\x9b"))
    assert daemon.ctl("submit", "w.json", *BOUND).stdout.startswith(r"a\x1b[2J\x0a\x9b: f32")


@pytest.mark.parametrize(
    ("arguments", "sentence"),
    [
        ("submit w.json -i b=b.npy", 'input "x" (f32 [rows, 4]) is missing'),
        ("submit w.json -i x=x.npy", 'constant "b" (f32 [4]) has no data'),
        ("submit w.json -i b=b.npy -i X=x.npy", '"X"; it has "b", "x"'),
        ("submit w.json -i b=b.npy -i x=b.npy", "must be f32 [rows, 4], but b.npy holds f32 [4]"),
        ("submit w.json -i b=b.npy -i x=f64.npy", "f64.npy holds f64 [3, 4]"),
        ("submit w.json -i b=b.npy -i x=none.npy", 'input "x": none.npy'),
        ("submit w.json -i b=b.npy -i x=x.npy --output t=t.npy", 'no output "t"; it has "y"'),
        ("submit w.json -i b=b.npy -i x=x.npy --output y=y.png", 'output "y"'),
        ("submit w.json -i b=b.npy -i x=x.npy --output y=y.TIF", "written as .npy or .png"),
        ("submit w.json -i b=b.npy -i x=x.npy --output y=/dev/full", "No space left"),
        ("submit w.json -i b=b.npy -i x=x.npy -o x.npy", "Not a directory"),
        ("submit none.json", "none.json"),
        ("submit @nothing", '"nothing"'),
        ("bench w.json", "--dim rows=N"),
        ("bench w.json --dim row=3", 'no dimension "row"; it has "rows"'),
        ("bench w.json --dim rows=9223372036854775807", 'input "x"'),
        ("explain w.json --dim rows=2 -i x=x.npy", '"rows" is 2 elsewhere, but 3 in x.npy'),
        ("explain w.json --dim rows=2 --precision f8", "precision"),
        ("explain w.json --target cpu", "--dim rows=N"),
        ("publish name w.json -i b=b.npy -i x=x.npy", 'no constant without data "x"'),
    ],
)
def test_a_failure_names_its_cause(daemon, arguments, sentence):
    np.save("f64.npy", X.astype("f8"))
    done = daemon.ctl(*arguments.split(), status=1)
    assert sentence in done.stderr
    assert not done.stdout


def test_explain_shows_each_kernel(daemon):
    text = daemon.ctl("explain", "w.json", "-i", "x=x.npy", "--source").stdout
    assert text.startswith("2 operators in 1 kernel; an arena of 0 B\noutput y: f32 [3, 4]\n")
    for words in "(map, run stage)", "Add, Mul", "arguments", "ended", "kernel void":
        assert words in text
    (kernel,) = daemon.report("explain", "w.json", "--dim", "rows=3")["kernels"]
    assert (kernel["kind"], kernel["stage"], kernel["ops"]) == ("map", "run", ["Add", "Mul"])
    assert "source" not in kernel


def test_explain_for_a_target_needs_no_daemon(ctl):
    arguments = "explain w.json --dim rows=3 --target nvidia-sm90 --source --json --socket none"
    (kernel,) = json.loads(ctl(*arguments.split()).stdout)["kernels"]
    assert "kernel void" in kernel["source"]


def test_explain_draws_groups_and_quotes_names(ctl):
    save(with_output('y" \\N &lt;'))
    drawing = ctl("explain", "w.json", "--dim", "rows=3", "--target", "cpu", "--dot").stdout
    labels = dict(re.findall(r'(n\d+) \[label="((?:[^"\\]|\\.)*)"', drawing))
    edges = {(labels[a], labels[b]) for a, b in re.findall(r"(n\d+) -> (n\d+)", drawing)}
    assert edges == {("x", "Add"), ("b", "Add"), ("Add", "Mul"), ("Mul", r"y\" \\N &amp;lt;")}
    assert re.search(r'cluster_1 \{[^}]*"Add"[^}]*"Mul"[^}]*\}', drawing)


@pytest.mark.parametrize("target", [[], ["--target", "cpu"]])
def test_an_input_that_decides_a_shape_must_be_bound(daemon, target):
    inputs = [*WORKLOAD["inputs"], {"name": "s", "dtype": "i64", "shape": [2]}]
    reshape = {"op": "Reshape", "in": ["x", "s"], "out": ["y"]}
    save({"version": 1, "inputs": inputs, "ops": [reshape], "outputs": ["y"]})
    np.save("s.npy", np.array([2, -1]))
    command = ["explain", "w.json", "--dim", "rows=3", *target]
    assert "decides a shape" in daemon.ctl(*command, status=1).stderr
    assert daemon.report(*command, "-i", "s=s.npy")["outputs"][0]["shape"] == [2, 6]


def test_a_private_daemon_uses_the_users_cache(ctl, tmp_path):
    environment = {"XDG_CACHE_HOME": tmp_path / "cache"}
    command = ["bench", "w.json", "--dim", "rows=100", "--private", "--seconds", "0"]
    done = ctl(*command, "--json", environment=environment)
    cold = json.loads(done.stdout)
    assert (cold["operators"], cold["kernels"], cold["compiles"], done.stderr) == (2, 1, 1, "")
    assert min(cold["first_us"], cold["round_trip_us"], cold["resident_us"]) > 0
    assert "0 compiled, 1 from the cache" in ctl(*command, environment=environment).stdout
    assert (tmp_path / "cache/gpufuse/default.db").exists()
    assert not (tmp_path / "cache/gpufuse/default.db-wal").exists()


@pytest.mark.parametrize("killed", [False, True])
def test_a_private_daemon_leaves_nothing_behind(tmp_path_factory, killed):
    scratch = tmp_path_factory.mktemp("t")
    command = [harness.program("gpufusectl"), "bench", "w.json", "--dim", "rows=100", "--private"]
    command += ["--seconds", "100" if killed else "0"]
    environment = harness.child_environment(Path.cwd(), {"TMPDIR": scratch})
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE) as process:
        if killed:
            harness.wait_until(Path("gpufuse/default.db").exists, "the daemon to start")
            assert list(scratch.glob("gpufuse-*/socket"))
            process.kill()
        assert process.stderr.read() == b""  # which ends when the daemon has gone too
    harness.wait_until(lambda: not list(scratch.glob("gpufuse-*")), "the socket's removal")


def test_a_private_daemon_publishes_from_the_users_configuration(ctl, tmp_path):
    save(WORKLOAD | {"constants": [WORKLOAD["constants"][0] | {"data": B.tolist()}]})
    Path("gpufuse").mkdir()
    Path("gpufuse/gpufused.conf").write_text("[publish]\nhalve = ../w.json\n")
    command = ["submit", "@halve", "-i", "x=x.npy", "--private"]
    assert " = 0.5 1.5 " in ctl(*command, environment={"XDG_CONFIG_HOME": tmp_path}).stdout


def test_published_names_that_repeat_or_are_not_utf8(start_daemon, tmp_path):
    save(WORKLOAD | {"constants": [WORKLOAD["constants"][0] | {"data": B.tolist()}]})
    Path("conf").write_bytes(b"[publish]\nm = missing.json\nm = w.json\ncaf\xe9 = w.json\n")
    daemon = start_daemon("--config", tmp_path / "conf")
    harness.wait_until(lambda: "m" in daemon.status()["published"], "m")
    harness.wait_until(lambda: "caf?" in daemon.ctl("status").stdout, "the other name")
    with daemon.connect() as connection:
        assert sorted(connection.status()["published"]) == ["caf\ufffd", "m"]
    assert '"m" twice' in daemon.log and "could not publish" not in daemon.log


def test_a_git_lfs_pointer_is_named(ctl):
    Path("m.onnx").write_text("version https://git-lfs.github.com/spec/v1\nsize 90387606\n")
    assert "git lfs pull" in ctl("explain", "m.onnx", "--target", "cpu", status=1).stderr


def test_a_private_daemon_that_cannot_start_says_why(ctl):
    message = ctl("status", "--private", "--device", "no such device", status=1).stderr
    assert 'no device matches "no such device"' in message


def test_tune_shows_progress_on_a_terminal_and_a_table(start_daemon):
    daemon = start_daemon()
    ours, theirs = pty.openpty()
    command = [harness.program("gpufusectl"), "tune", "w.json", "--dim", "rows=1000"]
    command += ["--level", "rapid", "--socket", daemon.socket]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=theirs, text=True) as process:
        os.close(theirs)
        drawn = b""
        with suppress(OSError):  # which is how a terminal ends
            while more := os.read(ours, 4096):
                drawn += more
        os.close(ours)
        titles, row = process.stdout.read().splitlines()
    assert process.returncode == 0
    assert re.search(rb"tuning \[#+ +\]", drawn) and drawn.endswith(b"\r\x1b[K")
    assert titles.split() == ["KERNEL", "KIND", "BEFORE", "AFTER", "SPEED-UP", "SCHEDULE"]
    assert re.search(r" map +[\d.]+ .s +[\d.]+ .s +\d+\.\d\d ", row)


def test_import_saves_a_workload_that_runs(daemon):
    daemon.ctl("import", "w.json", "-o", "w.msgpack", "--precision", "f16")
    assert msgpack.unpackb(Path("w.msgpack").read_bytes()) == WORKLOAD | {"precision": "f16"}
    daemon.ctl("submit", "w.msgpack", *BOUND, "-o", ".")
    np.testing.assert_array_equal(np.load("y.npy"), (X + B) / 2)


def test_a_published_workload_outlives_its_file(daemon):
    daemon.ctl("publish", "halve", "w.json", "-i", "b=b.npy")
    os.remove("w.json")
    assert "halve" in daemon.status()["published"]
    daemon.ctl("submit", "@halve", "-i", "x=x.npy", "-o", ".")
    np.testing.assert_array_equal(np.load("y.npy"), (X + B) / 2)
    daemon.ctl("unpublish", "@halve")
    assert '"halve"' in daemon.ctl("unpublish", "halve", status=1).stderr
