"""The models' files, the requests that clients send, and the right answers to those."""

import functools
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

SHORTEST = 8
PICTURES = 4
MOST_ERROR = {"float16": 2e-2, "float32": 1e-4}


@dataclass(frozen=True)
class Problem:
    name: str
    dtype: str
    tokens: int
    folder: Path

    @property
    def is_text(self):
        return self.name in ("minilm", "bert")

    @property
    def path(self):
        return self.folder / f"{self.name}-{self.dtype}.path"

    @property
    def answers_path(self):
        return self.folder / f"{self.name}-{self.dtype}-{self.tokens}.npz"

    def chores(self):
        """What is not in the folder yet, as orders for a crowd."""
        has_model = self.path.exists() and Path(self.path.read_text()).exists()
        chores = [(self.export, has_model), (self.answer, self.answers_path.exists())]
        return [(chore,) for chore, is_done in chores if not is_done]

    def network(self):
        import torch

        from networks import exported

        network = exported.Network(self.name, published=False).to(getattr(torch, self.dtype))
        if self.is_text:
            network.inner.pooler = None  # no one reads its result
        return network

    def export(self):
        import torch

        from networks import exported

        self.path.write_text(str(exported.export(self.name, dtype=getattr(torch, self.dtype))))

    def answer(self):
        """By PyTorch on the CPU, in f32, from the same rounded weights and inputs."""
        import torch

        torch.set_num_threads(min(4, os.cpu_count()))
        network, answers = self.network().float(), []
        for request in requests(self):
            given = [torch.from_numpy(x) for x in request.values()]
            answers.append(network(*(x if self.is_text else x.float() for x in given)).numpy())
        unfinished = self.answers_path.with_suffix(".unfinished.npz")
        np.savez(unfinished, *answers)
        unfinished.rename(self.answers_path)

    def check(self, index, result):
        """A batch must be of copies of the request."""
        expected = answer(self, index)
        assert result.shape[1:] == expected.shape[1:], f"{self.name} gave {result.shape}"
        worst = max(np.linalg.norm(each - expected[0]) for each in result.astype(np.float32))
        error = worst / np.linalg.norm(expected)
        assert error < MOST_ERROR[self.dtype], f"{self.name}'s answer {index} is {error:.1e} off"


def sentences(count, length):
    tokens = np.random.default_rng(length).integers(1000, 30000, (1, length)).repeat(count, 0)
    return {"input_ids": tokens, "attention_mask": np.ones_like(tokens)}


@functools.cache
def requests(problem):
    if problem.is_text:
        return [sentences(1, length) for length in range(SHORTEST, problem.tokens + 1)]
    pictures = np.random.default_rng(0).standard_normal((PICTURES, 1, 3, 224, 224))
    return [{"pixel_values": picture.astype(problem.dtype)} for picture in pictures]


@functools.cache
def answer(problem, index):
    with np.load(problem.answers_path) as answers:
        return answers[f"arr_{index}"]
