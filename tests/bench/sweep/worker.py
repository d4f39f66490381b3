"""A process that prepares a row, keeps it on the device, and times it when it is told."""

import copy
import gc
import os
import tempfile
import time
import warnings
from collections import deque
from contextlib import contextmanager
from functools import partial

os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # or one worker would take most of the GPU

import ml_dtypes
import numpy as np
import torch

import gpufuse
import harness
from networks import FOLDER
from sweep import graphs, twin_torch, whole  # noqa: F401
from sweep.sketch import Sketch
from timing import batch_times, microseconds

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
MOST_ERROR = {1: 1e-2, 2: 3e-2, 4: 1e-3, 8: 1e-3}  # by the bytes of an element of the inputs
MODES = {"compiled": None, "autotuned": "max-autotune-no-cudagraphs"}
SHOWN = "kind", "ops", "schedule", "us", "bytes_moved", "operations", "global_size"
GRAPHED_MODES = {"compiled": "reduce-overhead"}  # max-autotune takes many minutes for a network
QUIET, LATE = 0.01, 500  # for so many seconds, no empty launch may take so many µs
SETTINGS = "[daemon]\nassistants = 0\npool_size = 256M\n"  # every core has a worker already

torch.set_grad_enabled(False)
torch.backends.cudnn.benchmark = True
torch.backends.cudnn.allow_tf32 = False
torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 10_000
warnings.simplefilter("ignore")
own = {}  # its daemon, and its row


def to_array(x):
    x = x.contiguous().cpu()
    if x.dtype == torch.bfloat16:
        return x.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return x.numpy()


def to_double(x):
    if not isinstance(x, torch.Tensor):
        x = np.asarray(x)
        is_brain = x.dtype == ml_dtypes.bfloat16
        x = torch.tensor(x.view(np.int16)).view(torch.bfloat16) if is_brain else torch.tensor(x)
    return x.to(DEVICE).double()


def widened(arguments):
    return [x.double() if x.is_floating_point() else x for x in arguments]


def synchronize(_=None):
    if DEVICE == "cuda":
        torch.cuda.synchronize()


class Row:
    """Each contender is a call, and a function that waits for what the last call returned."""

    def __init__(self, name, options, daemon):
        self.name, self.options, self.contenders = name, options, {}
        self.connection = daemon.connect()
        self.record = {"name": name, "errors": {}, "times": {}, "ready_s": {}, "failures": []}
        self.record["device"] = self.connection.status()["device"]
        torch.manual_seed(options.seed)
        peers = (self.set_network if name in whole.NETWORKS else self.set_graph)()
        with self.step("untuned"):
            self.model = self.connection.load(self.source, self.constants)
            self.resident = {key: self.connection.upload(x) for key, x in self.inputs.items()}
            self.add_ours("untuned")
        for peer in options.peers:
            with self.step(peer):
                if peer in peers:
                    self.add(peer, peers[peer], synchronize)
                elif peer == "xla" and self.sketch:
                    self.add_xla()
        self.inputs = self.constants = None

    @contextmanager
    def step(self, contender):
        start = time.monotonic()
        try:
            yield
        except Exception as error:
            self.record["failures"].append(f"{contender}: {error!r}"[:400])
        self.record["ready_s"].setdefault(contender, round(time.monotonic() - start, 2))

    def peers_of(self, function, arguments, modes):
        calls = {peer: torch.compile(function, dynamic=False, mode=modes[peer]) for peer in modes}
        return {peer: partial(f, *arguments) for peer, f in (calls | {"eager": function}).items()}

    def set_graph(self):
        options = self.options
        sketch = self.sketch = Sketch(self.name, options.seed, options.shrink, options.widen)
        arguments = twin_torch.arguments_of(sketch, DEVICE)
        arrays = dict(zip((p.name for p in sketch.inputs + sketch.constants), arguments))
        self.inputs = {port.name: to_array(arrays[port.name]) for port in sketch.inputs}
        self.constants = {port.name: to_array(arrays[port.name]) for port in sketch.constants}
        self.source, self.record["sizes"] = sketch.workload(), sketch.sizes()
        self.most_error = MOST_ERROR[min(x.element_size() for x in arguments)]
        self.truth = twin_torch.function_of(sketch, twin_torch.EXACT)(*widened(arguments))
        return self.peers_of(twin_torch.function_of(sketch), arguments, MODES)

    def set_network(self):
        options = self.options
        network, x = whole.build(self.name, options.seed, options.shrink, options.widen)
        sizes = self.record["sizes"] = "×".join(map(str, x.shape))
        self.source = (
            FOLDER / f"{self.name}-{options.seed}-{len(x)}{'-f32' * options.widen}" / "model.onnx"
        )
        self.sketch, self.inputs, self.constants = None, {"x": x.numpy()}, None
        self.most_error = MOST_ERROR[4 if options.widen else 2]
        network, x = network.to(DEVICE), x.to(DEVICE)
        if not self.source.exists():
            self.source.parent.mkdir(parents=True, exist_ok=True)
            unfinished = self.source.with_name(f"{sizes}.onnx".replace("×", "x"))
            # Optimising would fold batch norms in f16, which gives another network.
            has_norms = any(isinstance(m, torch.nn.BatchNorm2d) for m in network.modules())
            details = {"input_names": ["x"], "verbose": False, "optimize": not has_norms}
            torch.onnx.export(network, (x,), unfinished, **details)
            unfinished.rename(self.source)
        self.truth = [copy.deepcopy(network).double()(*widened([x]))]
        if x.ndim == 4:
            network, x = (each.to(memory_format=torch.channels_last) for each in (network, x))
        return self.peers_of(lambda x: [network(x)], [x], GRAPHED_MODES)

    def add(self, contender, call, wait, fetch=lambda results: results):
        """Its error is in the 2-norm, for the worst output. One that is wrong is not timed."""
        for _ in range(3):  # a CUDA graph is recorded in the second call
            results = call()
            wait(results)
        errors = [
            (to_double(y).view(truth.shape) - truth).norm() / truth.double().norm()
            for y, truth in zip(fetch(results), self.truth, strict=True)
        ]
        error = self.record["errors"][contender] = torch.stack(errors).max().item()
        if not error <= (self.most_error if contender in ("untuned", "tuned") else 0.1):
            raise ValueError(f"its error is {error:.1e}")
        self.contenders[contender] = call, wait

    def add_ours(self, contender):
        shapes, ports = self.model.output_shapes(self.resident), self.model.outputs
        outputs = {p.name: self.connection.resident(shapes[p.name], p.dtype) for p in ports}
        submit = self.model.bind(self.resident, outputs).submit
        harness.heat(self.connection, lambda: submit().wait())
        self.add(
            contender, submit, gpufuse.Job.wait, lambda _: [y.numpy() for y in outputs.values()]
        )

    def tune(self):
        with self.step("tuned"):
            self.model.tune(inputs=self.resident, level=self.options.tune)
            self.add_ours("tuned")

    def add_xla(self):
        from sweep import twin_xla

        if call := twin_xla.call_of(self.sketch, [*self.inputs.values(), *self.constants.values()]):
            self.add("xla", call, twin_xla.jax.block_until_ready)

    def time(self, call, wait):
        last = deque(maxlen=1)
        return sorted(batch_times(lambda: last.append(call()), lambda: wait(last[0])))

    def measure(self):
        """Of the contenders that have not been timed yet."""
        for contender, functions in self.contenders.items():
            with self.step(contender):
                self.record["times"][contender] = self.time(*functions)
        self.contenders.clear()
        if self.options.kernels:
            with self.step("kernels"):
                kernels = self.model.explain(inputs=self.resident, times=True)["kernels"]
                self.record["kernels"] = [
                    {key: k.get(key) for key in SHOWN} for k in kernels if "us" in k
                ]
        return self.record


def start_daemon(options):
    with tempfile.NamedTemporaryFile("w", delete=False) as settings:
        settings.write(SETTINGS)
    return harness.Daemon("--config", settings.name, device=options.device).start()


def free_memory():
    gc.collect()
    torch.cuda.empty_cache()


def prepare(name, options):
    torch.set_num_threads(os.cpu_count() if options.workers == 1 else 1)
    if "row" in own:
        own.pop("row").connection.close()
    torch._dynamo.reset()
    free_memory()
    own["daemon"] = own.get("daemon") or start_daemon(options)
    own["row"] = Row(name, options, own["daemon"])
    free_memory()


def tune():
    free_memory()
    own["row"].tune()


def device_falls_quiet():
    """Work that the stopped workers have queued goes on, and would take turns with ours."""
    probe, start = torch.zeros(1, device=DEVICE), time.monotonic()
    since = start
    while (now := time.monotonic()) < since + QUIET:
        if now > start + 30 * QUIET:
            return False
        if microseconds(probe.zero_, synchronize) > LATE:
            since = time.monotonic()
    return True


def measure():
    """None if it is to be asked again."""
    return own["row"].measure() if device_falls_quiet() else None
