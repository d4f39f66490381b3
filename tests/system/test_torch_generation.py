"""Language models as PyTorch exports them pick the tokens that it does, alone and in a crowd."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import harness
from networks import llama
from test_models import downloaded

torch = pytest.importorskip("torch")
hf = pytest.importorskip("transformers")

from networks import cached

pytestmark = [pytest.mark.unsanitized, pytest.mark.lengthy, pytest.mark.deadline(3600)]

COUNT = 50
TEXTS = [
    "The lighthouse keeper opened the door and",
    "There are three reasons why bread rises in the oven, and the first of them is",
    "In the winter of that year the river",
]


def pretrained(kind, repository):
    network = downloaded(lambda: kind.from_pretrained(repository, dtype=torch.float32))
    return network.eval(), hf.AutoTokenizer.from_pretrained(repository)


def generate(daemon, path, prompt, count=COUNT, given=None):
    with daemon.connect() as connection:
        model = connection.load(path)
        state, tokens, length = model.state(), [], 0
        for name, value in (given or {}).items():
            state[name] = value
        for _ in range(count):
            inputs = llama.inputs(new := tokens[-1:] or prompt, length)
            inputs = {port.name: inputs[port.name] for port in model.inputs if port.name in inputs}
            tokens.append(int(model.run(inputs, state=state)["logits"][0, -1].argmax()))
            length += len(new)
        return tokens


def check_alone_and_in_a_crowd(daemon, path, talkers, expected):
    """Each talker takes a count of tokens."""
    with daemon.connect() as keeper, ThreadPoolExecutor(len(talkers)) as pool:
        model = keeper.load(path)  # so that its plans stay
        assert talkers[0](COUNT) == expected[0]
        for _ in range(2):
            list(pool.map(lambda talk: talk(20), talkers))
            harness.await_builds(keeper, 1800)
        before = keeper.status()["batched_jobs"]
        assert list(pool.map(lambda talk: talk(COUNT), talkers)) == expected
        assert keeper.status()["batched_jobs"] > before
        model.close()


@pytest.mark.parametrize(
    "repository, export",
    [
        ("distilbert/distilgpt2", cached.export_decoder),
        (llama.SMOLLM2, cached.export_decoder),
        (llama.SMOLLM2, lambda _, path: llama.export_published(path.parent)),
    ],
    ids=["distilgpt2", "smollm2", "smollm2-spelt-out"],
)
def test_a_published_decoder(start_daemon, tmp_path, repository, export):
    network, tokenizer = pretrained(hf.AutoModelForCausalLM, repository)
    daemon, path = start_daemon(), export(network, tmp_path / "model.onnx")
    prompts = [tokenizer.encode(text) for text in TEXTS]
    talkers = [partial(generate, daemon, path, prompt) for prompt in prompts]
    expected = [cached.greedy(network, prompt, COUNT) for prompt in prompts]
    check_alone_and_in_a_crowd(daemon, path, talkers, expected)


def t5():
    network, tokenizer = pretrained(hf.T5ForConditionalGeneration, "google-t5/t5-small")
    texts = [f"translate English to German: {' '.join(TEXTS[i:] * 2)}" for i in range(len(TEXTS))]
    return network, [tokenizer.encode(text, return_tensors="pt") for text in texts], [0]


def whisper():
    """It hears noise, and goes on from some words so that it has something to say."""
    network, tokenizer = pretrained(hf.WhisperForConditionalGeneration, "openai/whisper-tiny")
    sounds = torch.randn(3, 1, 80, 3000, generator=torch.Generator().manual_seed(0)) / 3
    return network, list(sounds), tokenizer.encode(TEXTS[1])[:-1]


@pytest.mark.parametrize("make", [t5, whisper])
def test_a_published_encoder_and_decoder(start_daemon, tmp_path, make):
    (network, sources, prompt), daemon = make(), start_daemon()
    encoder, decoder = cached.export_translator(network, sources[0], tmp_path)
    with daemon.connect() as connection:
        encode = connection.load(encoder)
        encoded = [encode(source.numpy()) for source in sources]
    talkers = [partial(generate, daemon, decoder, prompt, given=given) for given in encoded]
    expected = [cached.greedy(network, prompt, COUNT, source) for source in sources]
    check_alone_and_in_a_crowd(daemon, decoder, talkers, expected)


@pytest.mark.parametrize(
    "family, dynamo",
    [("llama", True), ("qwen3", False), ("gpt_neox", False), ("phi", False), ("gemma", False)],
)
def test_a_small_random_decoder(daemon, connection, tmp_path, family, dynamo):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "vocab_size": 128, "head_dim": 16}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(family, initializer_range=0.2, **sizes)
    network = hf.AutoModelForCausalLM.from_config(config).eval()
    path, prompt = cached.export_decoder(network, tmp_path / "model.onnx", dynamo), [3, 14, 15, 92]
    assert generate(daemon, path, prompt) == cached.greedy(network, prompt, COUNT)

    model = connection.load(path)
    symbols = [model.inputs[i].shape[axis] for i, axis in ((0, 1), (1, 1), (3, 2))]
    kernels = model.explain(dict(zip(symbols, (1, 4001, 4000))), state=model.state())["kernels"]
    past = np.prod([4000, *model.inputs[3].shape[1::2], 4])
    assert sum(k["bytes_moved"] > past and k["kind"] == "map" for k in kernels) == 0
