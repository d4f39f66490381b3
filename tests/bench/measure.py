"""Measures one row: gpufuse's general kernels, its tuned ones, and each peer."""

import math
import platform
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property, partial
from importlib.metadata import PackageNotFoundError, version

import numpy as np

import peer_numpy
import peers
from harness import Daemon
from timing import batch_time

PIECE = 2**24  # elements that are compared at a time
TOLERANCE = {2: 1e-2, 4: 1e-3}  # of the worst element, by its size in bytes


def upload(connection, operand):
    tensor = connection.resident([operand.count], operand.block.dtype)
    block = connection.share(operand.block)
    for start in range(0, operand.count, len(operand.block)):
        piece = tensor[start : start + len(operand.block)]
        piece.copy_from(block[: piece.shape[0]])
    return tensor.view(operand.shape)


class Job:
    """A row, loaded and bound to resident tensors."""

    def __init__(self, connection, row):
        self.model = connection.load(row.workload, row.bound_constants())
        self.inputs = {operand.name: upload(connection, operand) for operand in row.inputs}
        shapes = self.model.output_shapes(self.inputs)
        self.outputs = {
            p.name: connection.resident(shapes[p.name], p.dtype) for p in self.model.outputs
        }
        self.binding = self.model.bind(self.inputs, self.outputs)
        read = [] if row.graph == "fill" else row.inputs + row.constants
        self.results = [tensor.view([math.prod(tensor.shape)]) for tensor in self.outputs.values()]
        self.bytes = sum(operand.count * operand.block.itemsize for operand in read)
        self.bytes += sum(tensor.shape[0] * tensor.dtype.itemsize for tensor in self.results)

    def time(self):
        # Only the last job of a batch is awaited: jobs end in order, and sync reports the others.
        last = deque(maxlen=1)
        time = batch_time(lambda: last.append(self.binding.submit()), lambda: last[0].wait())
        self.model.connection.sync()
        return time


def error_of(results, truth, is_ours):
    """The relative error in the 2-norm. A wrong element of ours, or a wrong peer, is a failure."""
    error = size = 0
    for output, result in enumerate(results):
        for start in range(0, result.shape[0], PIECE):
            piece = result[start : start + PIECE]
            piece = piece.numpy() if is_ours else piece
            squared_error, squared_size, worst = truth.compare(output, start, piece)
            error, size = error + squared_error, size + squared_size
            if not worst <= (TOLERANCE[piece.itemsize] if is_ours else 0.1):
                raise ValueError(f"output {output} is wrong by {worst:.2g} after element {start}")
    return math.sqrt(error / size)


class Bench:
    """One daemon keeps to its general kernels; the other is told to tune."""

    def __init__(self, stack, wanted_peers, tune):
        self.tune, self.schedules, self.wanted_peers = tune, {}, wanted_peers
        names = ["general"] if tune == "off" else ["general", "tuned"]
        self.daemons = {name: stack.enter_context(Daemon()) for name in names}
        self.connections = {n: stack.enter_context(d.connect()) for n, d in self.daemons.items()}
        self.daemon, self.connection = self.daemons["general"], self.connections["general"]
        self.status = self.connection.status()
        self.on_gpu = self.daemon.on_gpu

    def description(self):
        versions = [f"gpufuse {self.status['release']}", f"Python {platform.python_version()}"]
        for package in ("torch", "jax", "tinygrad", "numpy"):
            with suppress(PackageNotFoundError):
                versions.append(f"{package} {version(package)}")
        header = {key: self.status[key] for key in ("device", "driver")}
        return header | {"on_gpu": self.on_gpu, "versions": ", ".join(versions)}

    @cached_property
    def torch(self):
        return peers.load_torch() if self.on_gpu else None

    def prepare(self, rows, results):
        """Everything slow that needs no quiet device."""
        compiling = self.on_gpu and peers.start_compiling(self.wanted_peers, rows)
        self.peers = peers.present(
            self.wanted_peers, self.torch, self.status["device"], self.on_gpu
        )
        if compiling:
            compiling.shutdown()
            results.say("torch.compile's cache is warm")
        if "tuned" in self.daemons:
            with ThreadPoolExecutor(8 if self.on_gpu else 1) as pool:
                tunings = [pool.submit(self.tune_row, row) for row in rows]
            for row, tuning in zip(rows, tunings):
                with results.step(f"tuning {row.name}"):
                    self.schedules[row.name] = tuning.result()
            results.say(f"tuned, with {self.daemons['tuned'].status()['compiles']} compiles")

    def tune_row(self, row):
        with self.daemons["tuned"].connect() as connection:
            model = connection.load(row.workload, row.bound_constants())
            kernels = model.tune(row.dimensions, level=self.tune)
        return [
            "{name}: {before_us:.0f} to {after_us:.0f} µs, {schedule}".format(**k) for k in kernels
        ]

    def copy_rate(self):
        """Bytes read and written per microsecond, by the peer's plain copy."""
        if self.torch:
            return self.torch.copy_rate()
        if self.on_gpu:
            source, destination = (self.connection.resident([2**28]) for _ in range(2))
            return 2**31 / batch_time(lambda: destination.copy_from(source))
        source, destination = np.ones((2, 2**26), np.float32)
        return 2 * source.nbytes / batch_time(lambda: np.copyto(destination, source))

    def ours(self, connection, row, record):
        job = Job(connection, row)
        job.binding.run()
        record["bytes"] = job.bytes
        return job.results, job.time

    def measure(self, row, results):
        record = {"name": row.name, "dimensions": row.dimensions, "times": {}, "errors": {}}
        record["schedules"] = self.schedules.get(row.name, [])
        truth = (self.torch or peer_numpy).Truth(row)
        runners = {
            name: partial(self.ours, c, record=record) for name, c in self.connections.items()
        }
        for name, runner in (runners | self.peers).items():
            with results.step(f"{row.name}, {name}"):
                if ready := runner(row):
                    record["errors"][name] = error_of(ready[0], truth, name in runners)
                    record["times"][name] = ready[1]()
            ready = None  # frees the device's memory for the next
        if "general" not in record["times"]:
            raise ValueError(f"only these were timed: {record['times']}")
        return record
