"""Models as people publish them: quantised, optimised, and with sizes that depend on data. Those
marked `lengthy` cost many builds, and run only with `./dev models`."""

import sys
import wave
from pathlib import Path

import numpy as np
import onnx
import pytest
from huggingface_hub import constants as hub
from huggingface_hub import hf_hub_download
from numpy.testing import assert_allclose

import harness
from gpufuse.onnxruntime import InferenceSession
from networks import converted, distance, generated, published, runtime_session
from test_models import SENTENCES, downloaded

pytestmark = [pytest.mark.unsanitized, pytest.mark.deadline(1800)]
lengthy = pytest.mark.lengthy

KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX"
WORD = {
    "input_ids": np.array([[0, 50, 83, 54, 156, 57, 135, 0]]),
    "style": np.random.default_rng(0).standard_normal((1, 256), "f4") / 10,
    "speed": np.float32([1]),
}


def wait_for_weights(daemon, most):
    """The originals of prepared weights leave just after the first job's answer."""
    harness.wait_until(
        lambda: daemon.status()["weight_bytes"] < most, f"weights under {most:.0f} B"
    )
    return daemon.status()["weight_bytes"]


# Where activations are quantised, a last bit tips a level, and later layers tip many more. That
# may befall any one sentence, so the middle one counts.
@pytest.mark.parametrize(
    ("convert", "tolerance"),
    [
        (converted.dynamically_quantised, 0.1),
        (converted.extended, 1e-5),
        pytest.param(converted.for_transformers, 1e-5, marks=lengthy),
        pytest.param(converted.in_four_bits, 1e-5, marks=lengthy),
        pytest.param(converted.as_bitsandbytes, 1e-5, marks=lengthy),
        pytest.param(converted.with_quantised_operators, 0.1, marks=lengthy),
        pytest.param(converted.with_quantised_tensors, 0.1, marks=lengthy),
    ],
)
def test_minilm(start_daemon, convert, tolerance):
    path, daemon = downloaded(convert), start_daemon()
    inputs = published.minilm_inputs(SENTENCES)
    with daemon.connect() as connection:
        model, [expected] = connection.load(path), runtime_session(path).run(None, inputs)
        _, error, worst = sorted(map(distance, model(**inputs), expected))
        size = Path(path).stat().st_size
        held = wait_for_weights(daemon, 1.15 * size) / size
    print(f"{error:.2g} from ONNX Runtime; the weights take {held:.2f} of the file")
    assert error < tolerance and worst < 10 * tolerance


@lengthy
@pytest.mark.usefixtures("plugin")
@pytest.mark.parametrize(
    ("convert", "tolerance"),
    [
        (converted.dynamically_quantised, 0.1),
        (converted.for_transformers, 1e-5),
        (converted.in_four_bits, 1e-5),
        (converted.with_quantised_tensors, 0.1),
    ],
)
def test_minilm_is_one_job_under_onnx_runtime(daemon, convert, tolerance):
    path, inputs = downloaded(convert), published.minilm_inputs(SENTENCES)
    session, before = InferenceSession(path, socket=daemon.socket), daemon.status()["jobs"]
    [ours], [expected] = session.run(None, inputs), runtime_session(path).run(None, inputs)
    assert sorted(map(distance, ours, expected))[1] < tolerance
    assert daemon.status()["jobs"] == before + 1


@lengthy
def test_minilm_with_precision_f16_takes_half_its_file(start_daemon):
    path, daemon = downloaded(published.minilm), start_daemon()
    inputs = published.minilm_inputs(SENTENCES)
    with daemon.connect() as connection:
        model = connection.load(path, precision="f16")
        error = distance(model(**inputs), runtime_session(path).run(None, inputs)[0])
        held = wait_for_weights(daemon, 0.52 * Path(path).stat().st_size)
    print(f"{error:.2g} from ONNX Runtime; the weights take {held / 2**20:.1f} MiB")
    assert error < 2e-3


def test_a_decoder_of_four_bits_follows_onnx_runtime(connection):
    source = generated.decoder()
    model, session = connection.load(source), runtime_session(source)
    ids, past = np.array([[3, 14, 15, 92, 65]]), [np.zeros((1, 2, 0, 16), "f4")] * 2
    state = model.state()
    for total in 5, 6, 7:
        inputs = {"ids": ids, "mask": np.ones((1, total), int)}
        [with_state] = model.run(inputs, state=state).values()
        inputs |= {"past.key": past[0], "past.value": past[1]}
        logits, *past = results = model.run(inputs).values()
        for actual, expected in zip(results, session.run(None, inputs), strict=True):
            assert distance(actual, expected) < 1e-5
        assert distance(with_state, logits) < 1e-5
        ids = logits[:, -1:].argmax(axis=2)


@lengthy
def test_piper_speaks_as_onnx_runtime_does(connection):
    path = downloaded(lambda: hf_hub_download(*published.PIPER))
    model, session = connection.load(path), runtime_session(path)
    for length in 21, 25:
        inputs = {
            "input": np.random.default_rng(length).integers(14, 39, (1, length)),
            "input_lengths": np.array([length]),
            "scales": np.float32([0, 1, 0]),  # no noise
        }
        assert_allclose(model(**inputs), session.run(None, inputs)[0], rtol=0, atol=1e-3)


@lengthy
def test_kokoro_follows_onnx_runtime_given_its_phases(connection):
    """It takes the phases of a spectrum's rounding noise, on which no two runtimes agree."""
    model = onnx.load(downloaded(lambda: hf_hub_download(KOKORO, "onnx/model.onnx")))
    [node] = [n for n in model.graph.node if n.output[0].endswith("generator/Where_1_output_0")]
    node.CopyFrom(onnx.helper.make_node("Identity", ["phases"], list(node.output)))
    shape = 1, 11, 5401
    model.graph.input.append(
        onnx.helper.make_tensor_value_info("phases", onnx.TensorProto.FLOAT, shape)
    )
    source = model.SerializeToString()
    inputs = WORD | {"phases": np.random.default_rng(1).uniform(-3, 3, shape).astype("f4")}
    [expected] = runtime_session(source).run(None, inputs)
    assert distance(connection.load(source)(**inputs), expected) < 0.05


@lengthy
@pytest.mark.parametrize(("file", "tolerance"), [("model", 1e-4), ("model_quantized", 0.05)])
def test_kokoro_follows_onnx_runtime_up_to_its_vocoder(connection, file, tolerance):
    model = onnx.load(downloaded(lambda: hf_hub_download(KOKORO, f"onnx/{file}.onnx")))
    readers = "generator/f0_upsamp/Resize", "generator/LeakyRelu"
    names = [node.input[0] for node in model.graph.node if node.name.endswith(readers)]
    model.graph.ClearField("output")
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, names))
    source = model.SerializeToString()
    results = connection.load(source).run(WORD).values()
    pitch, frames = map(distance, results, runtime_session(source).run(None, WORD))
    assert pitch < tolerance and frames < tolerance


@lengthy
def test_one_example_writes_down_what_the_other_says(daemon, tmp_path):
    downloaded(lambda: hf_hub_download(*published.PIPER))
    environment = {
        "GPUFUSE_SOCKET": daemon.socket,
        "PYTHONPATH": harness.ROOT / "client/python",
        "HF_HUB_CACHE": hub.HF_HUB_CACHE,
    }
    downloaded(
        lambda: [
            hf_hub_download(published.WAV2VEC2, n) for n in ("model.safetensors", "vocab.json")
        ]
    )
    text, speech, words = "the little house is very old", tmp_path / "s.wav", tmp_path / "w.txt"
    for name, *arguments in ("text_to_speech", text, speech), ("speech_to_text", speech, words):
        command = [sys.executable, harness.ROOT / f"examples/{name}.py", *arguments]
        harness.run(command, tmp_path, environment=environment, timeout=900)
    with wave.open(str(speech)) as file:
        assert 1 < file.getnframes() / file.getframerate() < 4
    assert len(set(words.read_text().split()) & set(text.split())) >= 5, words.read_text()
