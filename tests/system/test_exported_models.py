"""Published models as Optimum, onnxruntime-genai and PyTorch export them, fed as their users feed
them. They cost gigabytes and many builds, and run only with `./dev models`."""

import numpy as np
import pytest

from gpufuse.onnxruntime import InferenceSession
from networks import distance, runtime_session, tooled
from networks.llama import SMOLLM2

pytestmark = [pytest.mark.unsanitized, pytest.mark.lengthy, pytest.mark.deadline(1800)]


@pytest.fixture
def twins(daemon, connection, plugin, tmp_path):
    """Opens a file in gpufuse and in ONNX Runtime. A call runs both, and gives the runtime's
    results once ours agree. The first call also goes through gpufusectl, and so the C library,
    and through the execution provider."""

    def through_provider(path, names, inputs):
        session, before = InferenceSession(path, socket=daemon.socket), daemon.status()["jobs"]
        results = session.run(names, inputs)
        assert daemon.status()["jobs"] > before
        print(f"{path.name}: {daemon.status()['jobs'] - before} jobs under ONNX Runtime")
        return dict(zip(names, results))

    def through_ctl(path, inputs):
        for name, array in inputs.items():
            np.save(tmp_path / f"{name}.npy", array)
        bindings = [f"-i{name}={tmp_path / name}.npy" for name in inputs]
        daemon.ctl("submit", path, *bindings, "-o", tmp_path / "results.npz", timeout=900)
        return dict(np.load(tmp_path / "results.npz"))

    class Twins:
        def __init__(self, path, tolerance=1e-4):
            self.path, self.tolerance, self.is_new = path, tolerance, True
            self.model, self.session = connection.load(path), runtime_session(path)
            self.pasts = [port for port in self.model.inputs if port.name.startswith("past")]

        def __call__(self, **inputs):
            names = [port.name for port in self.model.outputs]
            expected = dict(zip(names, self.session.run(names, inputs)))
            routes = [self.model.run(inputs)]
            if self.is_new:
                routes += through_ctl(self.path, inputs), through_provider(self.path, names, inputs)
            worst = max(distance(ours[name], expected[name]) for ours in routes for name in names)
            print(f"{self.path.name}: {worst:.1e} from ONNX Runtime")
            assert worst < self.tolerance
            self.is_new = False
            return expected

        def no_past(self, batch, length):
            shapes = {port.name: (batch, port.shape[1], length, 64) for port in self.pasts}
            return {name: np.zeros(shape, "f4") for name, shape in shapes.items()}

    return Twins


def next_past(results):
    """A merged decoder gives the encoder's keys and values once, and then empty tensors."""
    kept = {name: x for name, x in results.items() if name.startswith("present") and x.size}
    return {name.replace("present", "past_key_values"): x for name, x in kept.items()}


def decode(decoder, ids, dummy_length, **encoded):
    past = decoder.no_past(len(ids), dummy_length)
    for step in range(3):
        results = decoder(input_ids=ids, use_cache_branch=np.array([step > 0]), **encoded, **past)
        ids, past = results["logits"][:, -1:].argmax(axis=2), past | next_past(results)


def test_t5_with_its_merged_decoder(twins):
    folder = tooled.by_optimum("google-t5/t5-small", "text2text-generation-with-past")
    ids = np.array([[13959, 1566, 12, 2968, 10, 37, 629, 1], [21603, 10, 37, 1712, 1, 0, 0, 0]])
    mask = np.int64(ids > 0)
    [states] = twins(folder / "encoder_model.onnx")(input_ids=ids, attention_mask=mask).values()
    decoder = twins(folder / "decoder_model_merged.onnx")
    decode(decoder, ids[:, :1] * 0, 1, encoder_hidden_states=states, encoder_attention_mask=mask)


def test_whisper_with_its_merged_decoder(twins):
    folder = tooled.by_optimum("openai/whisper-tiny", "automatic-speech-recognition-with-past")
    features = np.random.default_rng(0).uniform(-1, 1, (1, 80, 3000)).astype("f4")
    [states] = twins(folder / "encoder_model.onnx")(input_features=features).values()
    decoder = twins(folder / "decoder_model_merged.onnx")
    decode(decoder, np.array([[50258, 50259, 50359, 50363]]), 0, encoder_hidden_states=states)


def test_wav2vec2_with_a_mask(twins):
    sound = np.random.default_rng(0).standard_normal((2, 9000), "f4")
    mask = np.int64(np.arange(9000) < [[9000], [6100]])
    twins(tooled.by_pytorch("wav2vec2") / "model.onnx")(input_values=sound, attention_mask=mask)


# For 4 bits, the builder has ONNX Runtime round the activations to 8.
@pytest.mark.parametrize(("form", "tolerance"), [("opset 23", 1e-4), ("fp32", 1e-4), ("int4", 0.1)])
def test_smollm2(twins, form, tolerance):
    folder = tooled.by_pytorch("smollm2") if form == "opset 23" else tooled.by_genai(SMOLLM2, form)
    decoder = twins(folder / "model.onnx", tolerance)
    ids, past = np.array([[504, 3575, 282, 4649, 314]]), decoder.no_past(1, 0)
    for total in 5, 6, 7:
        results = decoder(input_ids=ids, attention_mask=np.ones((1, total), int), **past)
        ids, past = results["logits"][:, -1:].argmax(axis=2), next_past(results)


def test_a_detector_finds_what_onnx_runtime_does(twins):
    detector = twins(tooled.by_pytorch("detector") / "model.onnx")
    results = detector(picture=np.random.default_rng(0).random((3, 64, 64), "f4"))
    assert all(len(found) > 0 for found in results.values())
