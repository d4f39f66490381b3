"""Measurements that are not one kernel's time. Each yields pairs of a name and its result."""

import random
import statistics
import subprocess
import time

import msgpack
import numpy as np

import harness
import service
from chains import chains
from measure import Job
from rows import MEMORY_BOUND, Row
from timing import batch_time, microseconds

SMALL_JOB = Row("small_job", {})


def transfer(bench):
    size = 2**28
    shared, resident = (
        bench.connection.shared([size], "u8"),
        bench.connection.resident([size], "u8"),
    )
    shared.array.fill(1)
    up = size / batch_time(lambda: resident.copy_from(shared))
    down = size / batch_time(lambda: shared.copy_from(resident))
    pinned = bench.torch.pinned_rates(size) if bench.torch else (None, None)
    for direction, rate, peer in zip(("to", "from"), (up, down), pinned):
        beside = f", {rate / peer:.0%} of pinned memory in PyTorch" if peer else ""
        yield f"256 MiB of shared memory {direction} the device", f"{rate / 1e3:.1f} GB/s{beside}"


def start(bench):
    """The daemon is new, since one that has other clients starts a helper to compile. The drivers'
    own caches are off."""
    with harness.Daemon(environment={"CUDA_CACHE_DISABLE": 1, "POCL_KERNEL_CACHE": 0}) as daemon:
        yield from first_results(daemon)


def first_results(daemon):
    """A whole gpufusectl process, from before its fork to after its exit."""
    command = [harness.program("gpufusectl"), "submit", harness.SUITE / "small_job.json"]
    command += ["--socket", daemon.socket]
    for operand in SMALL_JOB.inputs + SMALL_JOB.constants:
        np.save(daemon.directory / f"{operand.name}.npy", operand.array())
        command += ["-i", f"{operand.name}={daemon.directory / operand.name}.npy"]

    def submit():
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)

    cold, *cached = (microseconds(submit) / 1e3 for _ in range(22))
    text = f"{statistics.median(cached):.1f} ms; {cold:.0f} ms when it must compile"
    yield "a new process's result of small_job", text


def lengths(bench):
    softmax = Row("masked_softmax", {}, shapes={"x": [1, 2, 8, "n"], "mask": [1, 1, 1, "n"]})
    for row in (Row("chain", {}), softmax):
        with harness.Daemon() as daemon, daemon.connect() as connection:
            model, before = connection.load(row.workload), connection.status()["compiles"]
            for length in range(1, 1001):
                shapes = {p: [length if n == "n" else n for n in p.shape] for p in model.inputs}
                model.run({port.name: np.ones(shape, port.dtype) for port, shape in shapes.items()})
            compiles = connection.status()["compiles"] - before
        yield f"compiles for lengths 1 to 1,000 of {row.graph}", str(compiles)


def latencies(job, seconds):
    """Round trips in milliseconds, with pauses that leave the device idle for the tuner."""
    times, pauses, end = [], random.Random(0), time.monotonic() + seconds
    while time.monotonic() < end:
        time.sleep(pauses.choice([0.001, 0.002, 0.005, 0.005, 0.06]))
        times.append(microseconds(job.run) / 1e3)
    return np.percentile(times, 99)


def interference(bench):
    rows = MEMORY_BOUND if bench.on_gpu else [row.for_cpu() for row in MEMORY_BOUND]
    with harness.Daemon(tune="normal") as daemon, daemon.connect() as connection:
        model = connection.load(SMALL_JOB.workload, SMALL_JOB.bound_constants())
        model.tune()
        small = model.bind({"x": connection.shared([4096])}, {"y": connection.shared([4096])})
        small.run()
        quiet = latencies(small, 4)
        jobs = [Job(connection, row) for row in rows]
        for job in jobs:
            job.binding.run()
        for job in jobs * 30:  # which makes them hot
            job.binding.run()
        before = connection.status()["compiles"]
        busy = latencies(small, 8)
        compiles = connection.status()["compiles"] - before
    text = f"{busy:.2f} ms over {compiles} builds; {quiet:.2f} ms without"
    yield "small_job's 99th percentile during background tuning", text


def residual_network(operators):
    """Blocks of ten operators, with matrix products, reductions, views and skip connections."""
    ops, x = [], "x"
    for block in range(operators // 10):
        steps = [("MatMul", "w"), ("Add", "b"), ("Gelu",), ("Transpose",), ("Mul", 0.5)]
        steps += [("Softmax",), ("Transpose",), ("Add", x), ("LayerNormalization", "b"), ("Tanh",)]
        for index, (operator, *others) in enumerate(steps):
            ops.append({"op": operator, "in": [x, *others], "out": [x := f"t{block}_{index}"]})
    return ops


def pointwise_web(operators):
    dice, names, ops = random.Random(0), ["x", "b"], []
    for index in range(operators):
        operands = [names[-1], dice.choice(names[-30:])]
        names.append(f"t{index}")
        ops.append({"op": dice.choice(["Add", "Mul", "Max"]), "in": operands, "out": names[-1:]})
    return ops


def planning(bench):
    shapes = {"x": [64, 128], "w": [128, 128], "b": [128]}
    inputs = [{"name": name, "dtype": "f32", "shape": shape} for name, shape in shapes.items()]
    path = bench.daemon.directory / "planning.msgpack"
    for title, build in [("a network", residual_network), ("a pointwise graph", pointwise_web)]:
        times = []
        for ops in map(build, (1000, 10000)):
            workload = {"version": 1, "inputs": inputs, "ops": ops, "outputs": ops[-1]["out"]}
            path.write_bytes(msgpack.packb(workload))
            done = harness.run([harness.program("bench-planning"), path], bench.daemon.directory)
            times.append(f"{float(done.stdout):.1f}")
        yield f"planning {title} of 1,000 and 10,000 operators", f"{' and '.join(times)} ms"


PARTS = {part.__name__: part for part in (transfer, start, lengths, interference, planning, chains)}
PARTS |= service.PARTS
