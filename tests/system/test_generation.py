"""Decoders with states, beside ONNX Runtime. They cost many builds, and run with `./dev models`."""

import signal
import sys

import numpy as np
import pytest
from huggingface_hub import constants as hub
from huggingface_hub import hf_hub_download

import harness
from networks import generated, llama, runtime_session
from test_models import downloaded

pytestmark = [pytest.mark.unsanitized, pytest.mark.lengthy, pytest.mark.deadline(1800)]
TINY = llama.SIZES["tiny"]


@pytest.mark.parametrize(
    "dtype, bits, tolerance", [("f4", None, 1e-5), ("f2", None, 1e-2), ("f2", 4, 1e-2)]
)
def test_a_small_llama_follows_onnx_runtime(connection, tmp_path, dtype, bits, tolerance):
    path = llama.export(tmp_path, TINY, dtype, bits)
    model, session = connection.load(path), runtime_session(path)
    state, pasts, length = model.state(), llama.pasts(TINY, 0, dtype), 0
    for tokens in [3, 14, 15, 92, 65], [35], [89], [79, 32, 38], [4]:
        inputs = llama.inputs(tokens, length)
        expected, *presents = session.run(None, inputs | pasts)
        pasts, length = dict(zip(pasts, presents)), length + len(tokens)
        logits = model.run(inputs, state=state)["logits"]
        np.testing.assert_allclose(logits, expected, 0, tolerance * np.abs(expected).max())
    for name, past in pasts.items():
        np.testing.assert_allclose(state[name], past, 0, tolerance * np.abs(past).max())


@pytest.mark.parametrize("bits", [None, 4])
def test_states_of_different_lengths_share_launches(start, tmp_path, bits):
    daemon = start(daemon={"hot_jobs": 2})
    path = llama.export(tmp_path, TINY, "f2", bits)
    session, generator = runtime_session(path), np.random.default_rng(0)
    with daemon.connect() as connection:
        model = connection.load(path)
        states = [model.state() for _ in range(3)]
        for number, state in enumerate(states):
            for name, past in llama.pasts(TINY, 9 + 20 * number, "f2").items():
                state[name] = generator.standard_normal(past.shape).astype("f2")
        for turn in range(8):
            pasts = [{name: state[name] for name in state} for state in states]
            inputs = [llama.inputs([7 * i + turn], 9 + 20 * i + turn) for i in range(3)]
            daemon.process.send_signal(signal.SIGSTOP)
            jobs = [model.submit(x, state=state) for x, state in zip(inputs, states)]
            daemon.process.send_signal(signal.SIGCONT)
            for job, x, past, state in zip(jobs, inputs, pasts, states):
                logits, *presents = session.run(None, x | past)
                np.testing.assert_allclose(job.wait()["logits"], logits, 0, 0.04)
                for name, present in zip(llama.pasts(TINY), presents):
                    np.testing.assert_allclose(state[name], present, 0, 0.04)
            harness.await_builds(connection, 300)
        assert connection.status()["batched_jobs"] > 0


def test_grouped_query_attention_with_sequences_of_two_lengths(connection):
    """The shorter one's new rows go among the old ones."""
    source = generated.decoder()
    model = connection.load(source)
    ids, mask = np.array([[3, 14, 15, 92], [65, 35, 0, 0]]), np.array([[1, 1, 1, 1], [1, 1, 0, 0]])
    pasts = dict.fromkeys(["past.key", "past.value"], np.zeros((2, 2, 0, 16), "f4"))
    state, session = model.state(), runtime_session(source)
    for _ in range(5):
        inputs = {"ids": ids, "mask": mask}
        expected, *presents = session.run(None, inputs | pasts)
        logits = model.run(inputs, state=state)["logits"]
        np.testing.assert_allclose(logits[:, 0], expected[:, 0], 1e-4, 1e-4)
        pasts, ids = dict(zip(pasts, presents)), expected[:, :1].argmax(axis=2)
        mask = np.hstack([np.ones((2, 1), int), mask])
    sizes = {"batch": 2, "new": 1, "past": 60, "total": 61}
    kernels = model.explain(sizes, state=state)["kernels"]
    assert sum(kernel["ended"] == "it writes into a state" for kernel in kernels) == 1


def test_few_compiles_as_the_past_grows_and_no_token_waits_for_one(start_daemon, tmp_path):
    """The daemon is given time for its work in the background, which a real model's tokens take."""
    with start_daemon().connect() as connection:
        model = connection.load(llama.export(tmp_path, TINY))
        state = model.state()
        model.run(llama.inputs([1] * 5), state=state)
        for length in range(5, 4096):
            model.run(llama.inputs([length % TINY.words], length), state=state)
            if length % 16 == 0:
                harness.await_builds(connection)
            if length == 25:
                before = connection.status()
        after = connection.status()
    assert after["foreground_compiles"] == before["foreground_compiles"]
    assert after["compiles"] - before["compiles"] <= 6


def test_the_chat_example_remembers_what_was_said(daemon, tmp_path):
    downloaded(
        lambda: [hf_hub_download(llama.SMOLLM2, n) for n in ("model.safetensors", "tokenizer.json")]
    )
    command = [sys.executable, harness.ROOT / "examples/chat.py"]
    printed = harness.run(
        [*command, "--temperature", 0, "--longest", 20],
        tmp_path,
        environment={
            "GPUFUSE_SOCKET": daemon.socket,
            "PYTHONPATH": harness.ROOT / "client/python",
            "HF_HUB_CACHE": hub.HF_HUB_CACHE,
        },
        input="What is the capital of France?\nIn which country is that city?\n",
        timeout=1500,
    ).stdout
    print(printed)
    _, first, second, _ = printed.split("> ")
    assert "Paris" in first and "France" in second
