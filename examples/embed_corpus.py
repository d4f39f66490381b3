"""Embeds each line of a text file with MiniLM, on a Dask cluster.

    pip install distributed huggingface_hub 'tokenizers>=1'
    python examples/embed_corpus.py corpus.txt vectors.npy [--scheduler ADDRESS]

Each node runs one gpufused. Its workers all load the model, and the daemon keeps one copy of the
weights and compiles each kernel once, however many they are.
"""

import argparse
from pathlib import Path

import numpy as np
from distributed import Client, Worker, WorkerPlugin, get_worker
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from tokenizers import Padding, Tokenizer

import gpufuse

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
BATCH = 32


class Embedder(WorkerPlugin):
    """Dask sets one up in every worker, also in those that join later."""

    def setup(self, worker: Worker) -> None:
        tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
        self.tokenizer = tokenizer.compile()
        self.model = gpufuse.connect(label="dask").load(
            hf_hub_download(REPOSITORY, "onnx/model.onnx")
        )

    def embed(self, sentences: list[str]) -> NDArray[np.float32]:
        """The mean of each sentence's tokens, scaled to length 1."""
        encodings = self.tokenizer.encode_batch(sentences, padding=Padding())
        ids = np.array([encoding.ids for encoding in encodings])
        mask = np.array([encoding.attention_mask for encoding in encodings])
        tokens = self.model(input_ids=ids, attention_mask=mask, token_type_ids=0 * ids)
        sums = tokens.sum(axis=1, where=mask[..., None] == 1)
        return np.asarray(sums / np.linalg.norm(sums, axis=1, keepdims=True))


def embed(sentences: list[str]) -> NDArray[np.float32]:
    embedder = get_worker().plugins["embedder"]
    assert isinstance(embedder, Embedder)
    return embedder.embed(sentences)


def main() -> None:
    parser = argparse.ArgumentParser(description="Embed each line of a text file with MiniLM.")
    parser.add_argument("corpus", type=Path)
    parser.add_argument("vectors", type=Path, help="the NPY file to write, a row for each line")
    parser.add_argument("--scheduler", help="by default, workers are started on this machine")
    options = parser.parse_args()

    with options.corpus.open(encoding="utf-8-sig") as corpus:
        lines = [line.strip() for line in corpus]
    if not lines:
        parser.error(f"{options.corpus} is empty")
    batches = [lines[start : start + BATCH] for start in range(0, len(lines), BATCH)]
    local = {} if options.scheduler else {"dashboard_address": None}
    with Client(options.scheduler, **local) as client:  # type: ignore[no-untyped-call]
        client.register_plugin(Embedder(), name="embedder")
        np.save(options.vectors, np.concatenate(client.gather(client.map(embed, batches))))


if __name__ == "__main__":
    main()
