"""Chats with SmolLM2, and prints each answer as it comes. Chats that run at the same time share one
copy of the weights.

pip install huggingface_hub safetensors 'tokenizers>=1'
python examples/chat.py
"""

import argparse
import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 (NumPy then knows bf16)
import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import gpufuse

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS, HEADS, SHARED_HEADS, DEPTH, WORDS, LONGEST = 30, 9, 3, 64, 49152, 8192
TURN = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
END = "<|im_end|>"


def network(weights: dict[str, NDArray[Any]]) -> dict[str, Any]:
    """From tokens and their positions to the last one's logits. An ONNX export would do as well."""
    ops: list[dict[str, Any]] = []

    def op(name: str, *operands: object, out: tuple[str, ...] = (), **attributes: object) -> str:
        result = f"t{len(ops)}"
        ops.append({"op": name, "in": operands, "out": [result, *out], "attrs": attributes})
        return result

    def linear(x: str, name: str) -> str:
        return op("Gemm", x, f"{name}.weight", transB=1)

    def turned(x: str, heads: int) -> str:
        return op("RotaryEmbedding", x, "cos", "sin", "positions", num_heads=heads)

    x, pasts = op("Gather", "embed_tokens.weight", "tokens"), []
    for i in range(LAYERS):
        y = op("RMSNormalization", x, f"layers.{i}.input_layernorm.weight")
        q, k, v = (linear(y, f"layers.{i}.self_attn.{part}_proj") for part in "qkv")
        pasts += [f"past.{i}.key", f"past.{i}.value"]
        operands = turned(q, HEADS), turned(k, SHARED_HEADS), v, None, *pasts[-2:]
        heads = {"q_num_heads": HEADS, "kv_num_heads": SHARED_HEADS, "is_causal": 1}
        y = op("Attention", *operands, out=(f"present.{i}.key", f"present.{i}.value"), **heads)
        x = op("Add", x, linear(y, f"layers.{i}.self_attn.o_proj"))
        y = op("RMSNormalization", x, f"layers.{i}.post_attention_layernorm.weight")
        gate, up = (linear(y, f"layers.{i}.mlp.{part}_proj") for part in ("gate", "up"))
        x = op("Add", x, linear(op("Mul", op("Swish", gate), up), f"layers.{i}.mlp.down_proj"))
    x = op("RMSNormalization", op("Gather", x, -1, axis=1), "norm.weight")
    shape = [1, SHARED_HEADS, "length", DEPTH]
    return {
        "version": 1,
        "inputs": [
            {"name": n, "dtype": "i64", "shape": [1, "new"]} for n in ("tokens", "positions")
        ]
        + [{"name": name, "dtype": "f32", "shape": shape} for name in pasts],
        "constants": [{"name": k, "dtype": "f32", "shape": w.shape} for k, w in weights.items()],
        "outputs": [linear(x, "embed_tokens"), *(n.replace("past", "present") for n in pasts)],
        "ops": ops,
    }


class Chat:
    def __init__(self, temperature: float) -> None:
        stored = load_file(hf_hub_download(REPOSITORY, "model.safetensors"))
        angles = np.outer(range(LONGEST), 100_000 ** -(np.arange(0, DEPTH, 2) / DEPTH))
        stored |= {"cos": np.cos(angles), "sin": np.sin(angles)}
        weights = {name.removeprefix("model."): w.astype("f4") for name, w in stored.items()}
        connection = gpufuse.connect(start=True)
        self.model = connection.load(network(weights), weights)
        self.sample = connection.load(Path(__file__).with_name("sample.json"))
        self.settings = {"temperature": temperature, "top_k": [50], "top_p": 0.9}
        self.logits = connection.resident((1, WORDS))
        self.state, self.length = self.model.state(capacity={"length": LONGEST}), 0

    def answer(self, tokens: list[int]) -> Iterator[int]:
        """The past and the logits stay on the device. Only tokens come and go."""
        while True:
            start, self.length = self.length, self.length + len(tokens)
            inputs = {"tokens": [tokens], "positions": np.arange(start, self.length)[None]}
            self.model.submit(inputs, {self.model.outputs[0].name: self.logits}, state=self.state)
            tokens = [self.sample(logits=self.logits, **self.settings).item()]
            yield tokens[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--temperature", type=float, default=0.3)
    parser.add_argument("--longest", type=int, default=400, help="tokens of an answer")
    options = parser.parse_args()
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()
    chat, [end], opening = Chat(options.temperature), tokenizer.encode(END).ids, ""
    while question := input("> "):
        said: list[int] = []
        shown = ""
        answer = chat.answer(list(tokenizer.encode(opening + TURN.format(question)).ids))
        for token in itertools.islice(itertools.takewhile(end.__ne__, answer), options.longest):
            said.append(token)
            text = tokenizer.decode(said).rstrip("\ufffd")  # a character may take several tokens
            print(text[len(shown) :], end="", flush=True)
            shown = text
        print()
        opening = f"{END}\n"


if __name__ == "__main__":
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        main()
