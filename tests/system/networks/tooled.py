"""Published models, as the usual tools export them. Each function returns a folder of files.

The tools run in the environment that `./dev models` installs, and their files are kept.
"""

import os
import subprocess
import tempfile
from pathlib import Path

import pytest
from huggingface_hub import constants as hub

import harness

from . import FOLDER

PYTHON = harness.ROOT / "build/torch-venv/bin/python"
OPTIMUM = harness.ROOT / "build/optimum"
TESTS = harness.ROOT / "tests/system"


def made(name, *arguments, libraries=TESTS):
    """Runs a module, which writes in the folder that its last argument names."""
    folder = FOLDER / name
    if not folder.exists():
        if not (PYTHON.exists() and libraries.exists()):
            pytest.skip("./dev models installs the exporters")
        FOLDER.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=FOLDER) as scratch:
            unfinished = Path(scratch, name)
            unfinished.mkdir()
            environment = os.environ | {"PYTHONPATH": f"{libraries}:{TESTS}"}
            subprocess.run([PYTHON, "-m", *arguments, unfinished], env=environment, check=True)
            unfinished.replace(folder)
    return folder


def by_optimum(repository, task):
    arguments = "optimum.exporters.onnx", "--model", repository, "--task", task
    return made(f"{Path(repository).name}-optimum", *arguments, libraries=OPTIMUM)


def of_family(name):
    return made(f"{name}-small", "networks.families", name, libraries=OPTIMUM)


def by_genai(repository, precision):
    options = "-e", "cpu", "-c", hub.HF_HUB_CACHE, "--extra_options", "hf_token=false"
    arguments = "onnxruntime_genai.models.builder", "-m", repository, "-p", precision, *options
    return made(f"{Path(repository).name}-genai-{precision}", *arguments, "-o")


def by_pytorch(name):
    return made(f"{name}-pytorch", "networks.recipes", name)
