"""The other side of models.py: the files, the expected results, and the peers' times.

Each function runs in a process that serves one row, and that keeps its peers between calls.
"""

import functools
import os
import tempfile
import time

import numpy as np

from networks import runtime_session
from peers import load_torch
from timing import awaited_time

TOKENS = 128


def relative_error(actual, expected):
    return float(np.linalg.norm(actual.astype(float) - expected) / np.linalg.norm(expected))


class PyTorch:
    """The expected result is that of the same f16 weights and inputs, computed in f64."""

    def __init__(self, name, batch):
        self._cache = tempfile.TemporaryDirectory()
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.environ["TRITON_CACHE_DIR"] = self._cache.name
        import torch

        from networks import exported

        torch.set_grad_enabled(False)
        torch.backends.cudnn.benchmark = True
        sample = exported.sample(name, batch, TOKENS, torch.half)
        self.inputs = {key: x.numpy() for key, x in sample.items()}
        network = exported.Network(name, published=False).half().cuda()
        given = [x.cuda() for x in sample.values()]
        wide = [x.double() if x.is_floating_point() else x for x in given]
        self.expected = network.double()(*wide).cpu().numpy()

        network.half().to(memory_format=torch.channels_last)
        given = [x.to(memory_format=torch.channels_last) if x.ndim == 4 else x for x in given]

        def awaited(function):
            result = function(*given)
            torch.cuda.synchronize()
            return result

        compiled = torch.compile(network, mode="reduce-overhead")
        self.calls = {"eager": lambda: awaited(network), "compiled": lambda: awaited(compiled)}

    @staticmethod
    def model_file(name):
        import torch

        from networks import exported

        return exported.export(name, dtype=torch.half)

    def first_result(self):
        self.calls["compiled"]()

    def result(self, peer):
        return self.calls[peer]().cpu().numpy()


class Runtime:
    """ONNX Runtime on the CPU. Its own result, in f32, is the expected one."""

    def __init__(self, name, batch):
        random = np.random.default_rng(0)
        if name == "resnet50":
            self.inputs = {"pixels": random.standard_normal((batch, 3, 224, 224), np.float32)}
        else:
            ids = random.integers(1000, 30000, (batch, TOKENS))
            self.inputs = {"input_ids": ids, "attention_mask": ids**0, "token_type_ids": ids * 0}
        self.path = self.model_file(name)
        self.first_result()
        self.calls = {"ONNX Runtime": lambda: self.session.run(None, self.inputs)[0]}
        self.expected = self.result("ONNX Runtime")

    @staticmethod
    def model_file(name):
        from networks import published

        return getattr(published, name)()

    def first_result(self):
        self.session = runtime_session(self.path)
        self.session.run(None, self.inputs)

    def result(self, peer):
        return self.calls[peer]()


def kind():
    return PyTorch if load_torch() else Runtime


@functools.cache
def peers(name, batch):
    return kind()(name, batch)


def model_file(name):
    return kind().model_file(name)


def problem(name, batch):
    return peers(name, batch).inputs, peers(name, batch).expected


def warm_up(name, batch):
    """Seconds until the peer's first result: torch.compile's, from an empty cache."""
    ours, start = peers(name, batch), time.perf_counter()
    ours.first_result()
    seconds = time.perf_counter() - start
    for call in [*ours.calls.values()] * 3:
        call()
    return seconds


def measure(name, batch):
    ours = peers(name, batch)
    return {
        peer: {"us": awaited_time(call), "error": relative_error(ours.result(peer), ours.expected)}
        for peer, call in ours.calls.items()
    }
