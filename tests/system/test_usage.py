"""gpufusectl's help, manual page and completion, and what it says to wrong usage."""

import re
import shutil
import subprocess

import pytest

import harness
from pictures import photograph

PACKAGING = harness.ROOT / "packaging"


@pytest.fixture
def helps(ctl):
    """Each command's help, by its name."""
    names = re.findall(r"^  ((?:cache )?[a-z]+)  ", ctl("--help").stdout, re.M)
    assert len(names) == 18
    return {name: ctl(*name.split(), "--help").stdout for name in names}


def manual(name):
    command = ["groff", "-man", "-ww", "-Tascii", "-P-cbou", PACKAGING / "man" / name]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert not done.stderr
    return done.stdout


def options(text):
    return set(re.findall(r"(?<![\w-])(--[a-z][a-z-]+|-[io])\b", text))


@pytest.mark.unsanitized
def test_the_manual_pages_have_every_command_and_option(helps, tmp_path):
    page = manual("gpufusectl.1")
    assert all(re.search(rf"^ +{name}\b", page, re.M) for name in helps)
    assert options(page) == options("".join(helps.values())) | {"--version"}
    usage = harness.run([harness.program("gpufused"), "--help"], tmp_path).stdout
    assert options(manual("gpufused.8")) >= options(usage)


@pytest.mark.unsanitized
def test_each_commands_example_runs(helps, start_daemon, tmp_path):
    daemon = start_daemon()
    shutil.copy(harness.ROOT / "examples/colour_grade.json", tmp_path)
    shutil.copy(photograph(), tmp_path / "photo.png")
    shutil.copy("/usr/share/libonnx-testdata/data/node/test_matmul_2d/model.onnx", tmp_path)
    for name, text in helps.items():
        example = text.partition("example:\n  gpufusectl ")[2]
        assert example.startswith(name)
        if name == "cache show":
            example = f"{name} {daemon.report('cache', 'ls')['kernels'][0]['key'][:6]}"
        example = example.replace("=1080", "=108").replace("=1920", "=192")
        done = daemon.ctl(*example.split(), cwd=tmp_path, status=None if name == "doctor" else 0)
        assert done.returncode != 2


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("", "commands:"),
        ("cache", "cache ls"),
        ("sumbit w.json", "unknown command `sumbit`"),
        ("cache list", "unknown command `cache list`"),
        ("submit", "takes WORKLOAD"),
        ("status now", "only options"),
        ("status --jason", "unknown option --jason"),
        ("status -x", "unknown option -x"),
        ("status --socket", "--socket needs a value"),
        ("status --dot", "does not take --dot"),
        ("status --json --prometheus", "cannot be used together"),
        ("status --device gpu", "needs --private"),
        ("submit w.json -i x.npy", "NAME=FILE"),
        ("submit w.json -i x=a -i x=b", "twice"),
        ("bench w.json --dim n=-1", "whole number"),
        ("bench w.json --dim n=1,000", "whole number"),
        ("bench w.json --seconds nan", "a number"),
        ("tune w.json --level max", "exhaustive"),
        ("explain w.json --target sm90", "nvidia-sm90"),
        ("import w.json", "-o FILE"),
        ("cache prune", "--max-size"),
        ("cache prune --max-size 5X", "such as 500M"),
    ],
)
def test_wrong_usage_exits_2(ctl, tmp_path, arguments, words):
    done = ctl(*arguments.split(), status=2, environment={"GPUFUSE_SOCKET": tmp_path / "none"})
    assert words in done.stderr
    assert not done.stdout


@pytest.mark.unsanitized
@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("t", "tune top trace"),
        ("ca", "cache"),
        ("cache ''", "ls show verify prune export import"),
        ("cache prune --m", "--max-size"),
        ("explain w.json --d", "--dim --dot --device"),
        ("explain --target nv", "nvidia-sm80 nvidia-sm90"),
        ("submit w", ""),
    ],
)
def test_completion(tmp_path, typed, offered):
    script = f"""source {PACKAGING}/completion.bash
        COMP_WORDS=({harness.program("gpufusectl")} {typed})
        COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
        _gpufusectl "$COMP_WORDS" "${{COMP_WORDS[-1]}}" "${{COMP_WORDS[-2]}}"
        echo "${{COMPREPLY[*]}}" """
    assert harness.run(["bash", "-c", script], tmp_path).stdout == f"{offered}\n"


def test_a_named_socket_has_no_fallback_and_an_instance_is_found(
    ctl, start_daemon, tmp_path_factory
):
    runtime = tmp_path_factory.mktemp("r", numbered=True)
    (runtime / "gpufuse").mkdir()
    (runtime / "gpufuse/other.sock").symlink_to(start_daemon().socket)
    environment = {"XDG_RUNTIME_DIR": runtime, "GPUFUSE_INSTANCE": "other"}
    ctl("status", environment=environment)
    ctl("status", "--instance", "other", environment=environment | {"GPUFUSE_INSTANCE": "../x"})
    environment["GPUFUSE_SOCKET"] = runtime / "none"
    assert f"{runtime}/none: No such" in ctl("status", environment=environment, status=1).stderr
    ctl("status", "--socket", runtime / "gpufuse/other.sock", environment=environment)
