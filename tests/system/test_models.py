"""Whole models against ONNX Runtime.

Published models are skipped when Hugging Face cannot be reached. Exports need PyTorch and
transformers; with HF_HUB_OFFLINE=1 they get random weights, and so need no network.
"""

import importlib.util
import multiprocessing
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import constants as hub
from huggingface_hub.errors import LocalEntryNotFoundError
from numpy.testing import assert_allclose
from PIL import Image

import gpufuse
import harness
from networks import describe, published, run_kernels, runtime_session

pytestmark = [pytest.mark.unsanitized, pytest.mark.deadline(900)]

MOST_KERNELS = {"minilm": 70, "resnet50": 60}
SENTENCES = [
    "A daemon owns the device, and every program gets what the others have paid for.",
    "The cat sleeps.",
    "Übung macht den Meister.",
]
CATS = range(281, 286)  # among ImageNet's classes


def downloaded(fetch):
    try:
        return fetch()
    except LocalEntryNotFoundError:
        pytest.skip("the model cannot be downloaded from Hugging Face")


@pytest.fixture(scope="module")
def minilm():
    return downloaded(published.minilm)


def check_kernel_count(model, inputs, most):
    """A GPU splits small products to fill itself, which is no failure to fuse."""
    kernels = [kernel for kernel in run_kernels(model, inputs) if not kernel["joins_parts"]]
    assert len(kernels) <= most, "\n".join(map(describe, kernels))


def test_minilm_embeds_as_onnx_runtime_does(connection, minilm):
    model, session = connection.load(minilm), runtime_session(minilm)
    for sentences in SENTENCES, [" ".join(SENTENCES * 4)]:
        inputs = published.minilm_inputs(sentences)
        assert_allclose(model(**inputs), session.run(None, inputs)[0], rtol=0, atol=1e-4)


@pytest.mark.usefixtures("plugin")
def test_minilm_is_one_job_under_onnx_runtime(daemon, minilm):
    ours = gpufuse.onnxruntime.InferenceSession(minilm, socket=daemon.socket)
    inputs, before = published.minilm_inputs(SENTENCES), daemon.status()["jobs"]
    expected = runtime_session(minilm).run(None, inputs)[0]
    assert_allclose(ours.run(None, inputs)[0], expected, rtol=0, atol=1e-4)
    assert daemon.status()["jobs"] == before + 1


@pytest.mark.parametrize(("batch", "length"), [(1, 1), (1, 128), (7, 33), (32, 512)])
def test_minilm_kernel_count(connection, minilm, batch, length):
    model = connection.load(minilm)
    inputs = {port.name: np.ones((batch, length), np.int64) for port in model.inputs}
    check_kernel_count(model, inputs, MOST_KERNELS["minilm"])


def serve(socket, path, inputs, pipe):
    """Embeds once, and holds the model until the pipe is closed."""
    model = gpufuse.connect(socket).load(path)
    pipe.send(model(**inputs))
    pipe.poll(None)


def test_eight_processes_hold_one_copy_of_minilm(start_daemon, minilm):
    daemon, inputs = start_daemon(), published.minilm_inputs(SENTENCES)
    [expected] = runtime_session(minilm).run(None, inputs)
    context, held = multiprocessing.get_context("spawn"), []
    with ExitStack() as stack:
        for count in 1, 7:
            pipes = [context.Pipe() for _ in range(count)]
            for ours, theirs in pipes:
                worker = context.Process(target=serve, args=(daemon.socket, minilm, inputs, theirs))
                worker.start()
                theirs.close()
                stack.callback(worker.join)
                stack.enter_context(ours)
            for ours, _ in pipes:
                assert_allclose(ours.recv(), expected, rtol=0, atol=1e-4)
            held.append(daemon.status())
    one, eight = held
    size = Path(minilm).stat().st_size
    assert eight["clients"] == 9
    assert one["weight_fills"] == eight["weight_fills"]
    assert size / 2 < eight["weight_bytes"] <= one["weight_bytes"] < 2 * size  # originals leave
    assert eight["device_bytes"] < one["device_bytes"] + size / 2


def photograph():
    """scikit-image's cat, as ImageNet's models expect it."""
    spec = importlib.util.find_spec("skimage")
    folder = Path(spec.origin).parent if spec else Path("/usr/lib/python3/dist-packages/skimage")
    picture = Image.open(folder / "data/chelsea.png").resize((224, 224), box=(75, 0, 375, 300))
    pixels = (np.array(picture) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return pixels.transpose(2, 0, 1)[None].astype(np.float32)


def test_resnet50_names_a_photograph(connection):
    path, inputs = downloaded(published.resnet50), {"pixels": photograph()}
    model = connection.load(path)
    [actual], [[expected]] = model(**inputs), runtime_session(path).run(None, inputs)
    assert_allclose(actual, expected, rtol=0, atol=1e-3)
    assert np.argsort(-actual)[:5].tolist() == np.argsort(-expected)[:5].tolist()
    assert actual.argmax() in CATS
    check_kernel_count(model, inputs, MOST_KERNELS["resnet50"])


@pytest.mark.parametrize("exporter", ["dynamo", "script"])
@pytest.mark.parametrize("name", ["minilm", "resnet50", "vit", "distilgpt2"])
def test_export_matches_onnx_runtime(connection, name, exporter):
    for package in "torch", "transformers", "onnxscript":
        pytest.importorskip(package)
    from networks import exported

    path = exported.export(name, published=not hub.HF_HUB_OFFLINE, exporter=exporter)
    model, session = connection.load(path), runtime_session(path)
    for batch, length in (1, 32), (3, 21):
        inputs = {key: x.numpy() for key, x in exported.sample(name, batch, length).items()}
        [expected] = session.run(None, inputs)
        assert_allclose(model(**inputs), expected, rtol=0, atol=1e-4 * abs(expected).max())
    if name in MOST_KERNELS:
        check_kernel_count(model, inputs, MOST_KERNELS[name])


@pytest.mark.lengthy
def test_dask_workers_share_their_daemon(daemon, minilm, tmp_path):
    distributed = pytest.importorskip("distributed")
    lines = [f"{SENTENCES[i % 3]} {i}" for i in range(35)]
    (tmp_path / "corpus.txt").write_text("\n".join(lines))
    environment = {
        "GPUFUSE_SOCKET": daemon.socket,
        "PYTHONPATH": harness.ROOT / "client/python",
        "HF_HUB_CACHE": hub.HF_HUB_CACHE,
    }
    local = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    with distributed.LocalCluster(env=environment, **local) as cluster:
        example = [sys.executable, harness.ROOT / "examples/embed_corpus.py"]
        arguments = ["corpus.txt", "vectors.npy", "--scheduler", cluster.scheduler_address]
        harness.run(
            example + arguments, tmp_path, environment=environment, cwd=tmp_path, timeout=600
        )
        assert [client["label"] for client in daemon.status()["connections"]].count("dask") == 2

    inputs = published.minilm_inputs(lines)
    [tokens] = runtime_session(minilm).run(None, inputs)
    sums = np.einsum("btd,bt->bd", tokens, inputs["attention_mask"])
    expected = sums / np.linalg.norm(sums, axis=1, keepdims=True)
    assert_allclose(np.load(tmp_path / "vectors.npy"), expected, rtol=0, atol=1e-5)
