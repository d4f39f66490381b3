"""What the benchmark's processes do. A talker turns a prompt, or a token, into the next token."""

import json
import os
import time

import numpy as np

import gpufuse
import harness
from networks import llama

own = {}  # this process's talker


class Ours:
    def __init__(self, socket, source, sizes, dtype):
        self.connection = gpufuse.connect(socket=str(socket))
        self.model, self.sizes = self.connection.load(source), sizes
        self.logits = self.connection.resident((1, 1, sizes.words), dtype)
        self.choice = {"logits": self.logits[:, -1]}
        port = {"name": "logits", "dtype": dtype, "shape": ["batch", sizes.words]}
        greatest = {"op": "ArgMax", "in": ["logits"], "out": ["token"], "attrs": {"axis": 1}}
        greedy = {"version": 1, "inputs": [port], "ops": [greatest], "outputs": ["token"]}
        self.choose = self.connection.load(greedy)
        self.sampler = json.loads((harness.ROOT / "examples/sample.json").read_text())
        self.sampler["inputs"][0] = port

    def start_sampling(self):
        self.choose = self.connection.load(self.sampler)
        self.choice["top_k"] = np.array([50])
        self.choice |= {"temperature": np.array(0.8, "f4"), "top_p": np.array(0.95, "f4")}

    def begin(self, tokens):
        self.state, self.length = self.model.state(), 0
        return self.feed(tokens)

    def step(self, token):
        return self.feed([token])

    def feed(self, tokens):
        inputs = llama.inputs(tokens, self.length)
        self.model.submit(inputs, {"logits": self.logits}, state=self.state)
        self.length += len(tokens)
        return self.choose.run(self.choice)["token"].item()

    def last_logits(self):
        return self.logits.numpy().reshape(-1).astype("f4")


def become(kind, *arguments):
    own["talker"] = kind(*arguments)


def start_sampling():
    own["talker"].start_sampling()


def prompt_of(length, seed=0):
    return np.random.default_rng(seed).integers(own["talker"].sizes.words, size=length)


def logits_after(length, steps):
    """Of a given text, whose last few tokens come one at a time."""
    talker, text = own["talker"], prompt_of(length + steps)
    talker.begin(text[:length])
    for token in text[length:]:
        talker.step(token)
    return talker.last_logits()


def begin(length):
    own["token"] = own["talker"].begin(prompt_of(length, os.getpid()))


def generate(count, start=0):
    """When each token was asked for, and when the last came."""
    talker, token = own["talker"], own["token"]
    time.sleep(max(start - time.monotonic(), 0))
    moments = [time.monotonic()]
    for _ in range(count):
        token = talker.step(token)
        moments.append(time.monotonic())
    own["token"] = token
    return np.array(moments)


def read_prompts(length, count, start=0, pause=0):
    """When each began and ended."""
    talker, text, spans = own["talker"], prompt_of(length), []
    time.sleep(max(start - time.monotonic(), 0))
    for _ in range(count):
        time.sleep(pause)
        began = time.monotonic()
        talker.begin(text)
        spans.append((began, time.monotonic()))
    return np.array(spans)
