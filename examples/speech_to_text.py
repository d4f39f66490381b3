"""Writes down the English in a WAV file, with wav2vec2. The workload is built round its weights.

pip install huggingface_hub safetensors
python examples/speech_to_text.py speech.wav words.txt
"""

import argparse
import itertools
import json
import wave
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from safetensors.numpy import load_file

import gpufuse

REPOSITORY = "facebook/wav2vec2-base-960h"
RATE = 16000


def network(weights: dict[str, NDArray[Any]]) -> dict[str, Any]:
    ops: list[dict[str, Any]] = []

    def op(name: str, *operands: object, **attributes: object) -> str:
        ops.append({"op": name, "in": operands, "out": [f"t{len(ops)}"], "attrs": attributes})
        return f"t{len(ops) - 1}"

    def layer(kind: str, x: str, name: str, **attributes: object) -> str:
        return op(
            kind,
            x,
            *sorted(weights.keys() & {f"{name}.weight", f"{name}.bias"})[::-1],
            **attributes,
        )

    def linear(x: str, name: str) -> str:
        return layer("Gemm", x, name, transB=1)

    def turned(x: str) -> str:
        return op("Transpose", x, perm=[0, 2, 1])

    x = op("MeanVarianceNormalization", "sound", axes=[2])
    for i, stride in enumerate([5, 2, 2, 2, 2, 2, 2]):
        name = f"feature_extractor.conv_layers.{i}"
        x = layer("Conv", x, f"{name}.conv", strides=[stride])
        x = op("Gelu", x if i else layer("InstanceNormalization", x, f"{name}.layer_norm"))
    x = layer("LayerNormalization", turned(x), "feature_projection.layer_norm")
    x = linear(x, "feature_projection.projection")
    name = "encoder.pos_conv_embed.conv"
    gains = op("Div", f"{name}.weight_g", op("ReduceL2", f"{name}.weight_v", [0, 1]))
    filters = op("Mul", f"{name}.weight_v", gains)
    places = op("Conv", turned(x), filters, f"{name}.bias", group=16, pads=[64, 63])
    x = layer("LayerNormalization", op("Add", x, turned(op("Gelu", places))), "encoder.layer_norm")
    for name in (f"encoder.layers.{i}" for i in range(12)):
        parts = (linear(x, f"{name}.attention.{part}_proj") for part in "qkv")
        y = linear(
            op("Attention", *parts, q_num_heads=12, kv_num_heads=12), f"{name}.attention.out_proj"
        )
        x = layer("LayerNormalization", op("Add", x, y), f"{name}.layer_norm")
        y = op("Gelu", linear(x, f"{name}.feed_forward.intermediate_dense"))
        y = linear(y, f"{name}.feed_forward.output_dense")
        x = layer("LayerNormalization", op("Add", x, y), f"{name}.final_layer_norm")
    return {
        "version": 1,
        "inputs": [{"name": "sound", "dtype": "f32", "shape": [1, 1, "samples"]}],
        "constants": [{"name": k, "dtype": "f32", "shape": w.shape} for k, w in weights.items()],
        "outputs": [op("ArgMax", linear(x, "lm_head"), axis=2)],
        "ops": ops,
    }


def read_sound(path: str) -> NDArray[np.float32]:
    with wave.open(path) as file:
        if file.getsampwidth() != 2:
            raise SystemExit(f"{path}: the samples must have 16 bits")
        frames = np.frombuffer(file.readframes(file.getnframes()), "<i2")
        sound = frames.reshape(-1, file.getnchannels()).mean(axis=1)
        length = len(sound) * RATE // file.getframerate()
    return np.fft.irfft(np.fft.rfft(sound), length).astype(np.float32)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("speech", help="a WAV file of up to a minute or so")
    parser.add_argument("words", type=Path, help="the text file to write")
    options = parser.parse_args()
    sound = read_sound(options.speech)
    stored = load_file(hf_hub_download(REPOSITORY, "model.safetensors"))
    weights = {name.removeprefix("wav2vec2."): array for name, array in stored.items()}
    vocabulary = json.loads(Path(hf_hub_download(REPOSITORY, "vocab.json")).read_bytes())
    letters = {number: letter for letter, number in vocabulary.items() if len(letter) == 1}

    choices = gpufuse.connect(start=True).load(network(weights), weights)(sound[None, None])
    text = "".join(letters.get(choice, "") for choice, _ in itertools.groupby(choices.flat))
    options.words.write_text(text.replace("|", " ").strip().lower() + "\n")


if __name__ == "__main__":
    main()
