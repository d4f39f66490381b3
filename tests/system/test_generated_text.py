"""Whole decoders pick the tokens that ONNX Runtime does, alone and in a crowd. They cost gigabytes
and many builds, and run only with `./dev models`."""

import signal
import threading
from contextlib import ExitStack

import numpy as np
import pytest

import harness
from networks import llama, runtime_session, tooled
from test_models import downloaded

pytestmark = [pytest.mark.unsanitized, pytest.mark.lengthy, pytest.mark.deadline(1800)]
TOKENS = 50
ENGLISH = [464, 3139, 286, 4881, 318, 257, 1748, 326, 468]


class Text:
    """Greedy decoding. `given` is what the decoder takes at every turn besides its tokens."""

    def __init__(self, names, prompt, **given):
        self.names, self.tokens, self.past, self.given = names, list(prompt), 0, given

    def inputs(self):
        known = llama.inputs(self.tokens[self.past :], self.past) | self.given
        known["use_cache_branch"] = np.array([self.past > 0])
        return {name: x for name, x in known.items() if name in self.names}

    def take(self, logits):
        self.past = len(self.tokens)
        self.tokens.append(int(logits[0, -1].argmax()))


def reference_tokens(session, text):
    """A merged decoder gives the encoder's keys and values once, and then empty tensors."""
    ports = [port for port in session.get_inputs() if port.name.startswith("past")]
    pasts = {p.name: np.zeros((1, p.shape[1], 0, p.shape[3]), "f4") for p in ports}
    names = [name.replace("past_key_values", "present") for name in pasts]
    for _ in range(TOKENS):
        logits, *presents = session.run(["logits", *names], text.inputs() | pasts)
        pasts |= {name: x for name, x in zip(pasts, presents) if x.size}
        text.take(logits)
    return text.tokens


def generate(daemon, models, texts):
    """The daemon finds each turn's jobs all waiting, and has time for its plans between turns."""
    states = [model.state() for model in models]
    for _ in range(TOKENS):
        daemon.process.send_signal(signal.SIGSTOP)
        threading.Timer(0.02, daemon.process.send_signal, [signal.SIGCONT]).start()
        jobs = [m.submit(text.inputs(), state=s) for m, text, s in zip(models, texts, states)]
        for text, job in zip(texts, jobs):
            text.take(job.wait()["logits"])
        harness.await_builds(daemon, 900)
    return [text.tokens for text in texts]


@pytest.fixture
def compare(start):
    def with_onnx_runtime(path, beginnings):
        session, daemon = runtime_session(path), start(daemon={"hot_jobs": 2})
        names = [port.name for port in session.get_inputs()]

        def texts():
            return [Text(names, prompt, **given) for prompt, given in beginnings]

        expected = [reference_tokens(session, text) for text in texts()]
        assert len({tuple(tokens[-TOKENS:]) for tokens in expected}) > 1
        with ExitStack() as stack:
            models = [stack.enter_context(daemon.connect()).load(path) for _ in beginnings]
            assert generate(daemon, models[:1], texts()[:1]) == expected[:1]
            assert generate(daemon, models, texts()) == expected
        assert daemon.status()["batched_jobs"] > 0

    return with_onnx_runtime


def prompts(words=2**31):
    return [([token % words for token in ENGLISH[:length]], {}) for length in (5, 7, 9)]


def test_smollm2(compare, tmp_path):
    compare(downloaded(lambda: llama.export_published(tmp_path)), prompts())


def test_distilgpt2(compare):
    folder = tooled.by_optimum("distilbert/distilgpt2", "text-generation-with-past")
    compare(folder / "model.onnx", prompts())


@pytest.mark.parametrize("family", ["bloom", "gemma", "gpt_neox", "mistral", "opt", "phi", "qwen2"])
def test_other_families(compare, family):
    compare(tooled.of_family(family) / "model.onnx", prompts(160))


def test_t5(compare):
    folder = tooled.by_optimum("google-t5/t5-small", "text2text-generation-with-past")
    encoder, beginnings = runtime_session(folder / "encoder_model.onnx"), []
    for words in [37, 629, 19, 1627, 5], [37, 1712, 2085, 7, 16, 8, 629, 5], [27, 333, 25]:
        ids = np.array([[13959, 1566, 12, 2968, 10, *words, 1]])
        [states] = encoder.run(None, {"input_ids": ids, "attention_mask": np.ones_like(ids)})
        given = {"encoder_hidden_states": states, "encoder_attention_mask": np.ones_like(ids)}
        beginnings.append(([0], given))
    compare(folder / "decoder_model_merged.onnx", beginnings)


def test_whisper(compare):
    folder = tooled.by_optimum("openai/whisper-tiny", "automatic-speech-recognition-with-past")
    encoder, beginnings = runtime_session(folder / "encoder_model.onnx"), []
    for seed, language in enumerate([50259, 50261, 50265]):
        features = np.random.default_rng(seed).uniform(-1, 1, (1, 80, 3000)).astype("f4")
        [states] = encoder.run(None, {"input_features": features})
        beginnings.append(([50258, language, 50359, 50363], {"encoder_hidden_states": states}))
    compare(folder / "decoder_model_merged.onnx", beginnings)
