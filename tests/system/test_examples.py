"""The programs in examples/, and those that the README shows."""

import math
import os
import re
import shlex
import shutil
import sys

import numpy as np
import pytest
from PIL import Image

import harness
from pictures import photograph

GRADE = harness.ROOT / "examples/colour_grade.json"


def grade(photo):
    """In f64, and not yet rounded."""
    linear = (photo / 255) ** 2.2 * [1.12, 1.0, 0.86]
    display = np.tanh(linear * 1.4) ** 0.4545
    contrast = 1 / (1 + np.exp(-5 * (display - 0.5)))
    return np.clip(contrast + (1 - contrast) * [0, 0.03, 0.07], 0, 1) * 255


def test_a_photograph_is_graded_by_one_tuned_kernel(start_daemon, tmp_path):
    daemon, bound = start_daemon(), [GRADE, "-i", f"photo={photograph()}"]
    (kernel,) = daemon.report("explain", *bound)["kernels"]
    assert len(kernel["ops"]) >= 10
    (tuned,) = daemon.report("tune", *bound, "--level", "rapid")["kernels"]
    assert "group=" in tuned["schedule"] and tuned["after_us"] > 0
    daemon.ctl("submit", *bound, "--output", f"graded={tmp_path}/graded.png")
    graded = np.asarray(Image.open(tmp_path / "graded.png"))
    exact = grade(np.asarray(Image.open(photograph())))
    assert np.abs(graded - exact).max() <= 0.501

    daemon.restart()
    daemon.ctl("submit", *bound, "-o", tmp_path)
    np.testing.assert_array_equal(np.load(tmp_path / "graded.npy"), graded)
    assert daemon.status()["compiles"] == 0


def test_the_c_example(daemon):
    command, environment = [harness.program("example-gelu")], {"GPUFUSE_SOCKET": daemon.socket}
    printed = harness.run(command, daemon.directory, environment=environment).stdout
    exact = [x / 2 * (1 + math.erf(x / math.sqrt(2))) for x in (0, 0.5, 1, 1.5)]
    assert list(map(float, printed.split())) == pytest.approx(exact, abs=1e-4)


def code_blocks():
    for page in "README.md", "docs/c-api.md", "docs/commands.md", "docs/stages.md", "docs/state.md":
        if not (harness.ROOT / page).exists():
            continue
        text = (harness.ROOT / page).read_text()
        for index, block in enumerate(
            re.findall(r"^```(c|python|sh)\n(.*?)^```", text, re.M | re.S)
        ):
            if block[0] != "sh" or "gpufusectl" in block[1]:
                yield pytest.param(*block, id=f"{page}-{index}")


@pytest.fixture
def desk(tmp_path):
    """A folder that looks like the checkout, with a picture in it."""
    for name in "examples", "tests", "include":
        (tmp_path / name).symlink_to(harness.ROOT / name)
    (tmp_path / "build").symlink_to(harness.build_directory())
    shutil.copy(photograph(), tmp_path / "photo.png")
    return tmp_path


def fetch_model(desk):
    from networks.published import minilm

    try:
        shutil.copy(minilm(), desk / "model.onnx")
    except OSError as error:
        pytest.skip(f"cannot download MiniLM: {error}")


@pytest.mark.unsanitized
@pytest.mark.parametrize(("language", "code"), list(code_blocks()))
def test_a_documented_example_runs(daemon, desk, language, code):
    if re.search(r"huggingface|\.onnx", code):
        fetch_model(desk)
    if language == "c":
        (desk / "main.c").write_text(code)
        build = "cc -Wall -Werror -Iinclude main.c -Lbuild/lib -lgpufuse-client -lgpufuse-import"
        commands = [build, "LD_LIBRARY_PATH=build/lib ./a.out"]
    elif language == "python":
        commands = [shlex.join([sys.executable, "-c", code])]
    else:
        if "--background" in code:  # the README's commands run on a bare checkout
            (desk / "photo.png").unlink()
        commands = re.findall(r"^(?:build/bin/)?gpufusectl .*", code.replace("\\\n", ""), re.M)
    environment = {
        "GPUFUSE_SOCKET": daemon.socket,
        "PATH": f"{desk}/build/bin:{os.environ['PATH']}",
        "PYTHONPATH": harness.ROOT / "client/python",
        "HF_HOME": os.environ.get("HF_HOME", os.path.expanduser("~/.cache/huggingface")),
    }
    for command in commands:
        harness.run(["bash", "-c", command], desk, environment=environment, cwd=desk, timeout=280)
