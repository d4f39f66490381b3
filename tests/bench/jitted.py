"""Times eight NumPy programs under `gpufuse.jit`, resident, beside NumPy, jax.jit and CuPy.

Each side is a process of its own. All compile at once, and then take turns to be timed.
"""

import argparse
import inspect
import json
import math
import multiprocessing
import os
import statistics
import subprocess
import sys
import time
import types
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from pathlib import Path

import numpy as np

import gpufuse
import harness
from numpy_code.programs import assert_agree, programs
from timing import microseconds

TARGETS = {"numpy": "2× on two cores", "jax": "1× on a GPU", "cupy": "2× on a GPU"}
FIRST_RESULT = """
import time, numpy
start = time.perf_counter()
import gpufuse
gpufuse.jit(lambda x: x * 2 + 1)(numpy.ones(1000, "f4"))
print(time.perf_counter() - start)
"""


def parse_options(words):
    parser = argparse.ArgumentParser(prog="tests/bench jit", description=__doc__)
    add = parser.add_argument
    add("--only", default="*", help=f"patterns for the rows: {','.join(programs(1))}")
    add("--peers", help="default jax,cupy on a GPU, and numpy on a CPU")
    add("--scale", type=float, help="of the work; default 8 on a GPU, and 1 on a CPU")
    add("--tune", choices=["rapid", "normal"], help="tune our kernels first")
    add("--patience", type=float, default=32, help="seconds for compiling; later rows are left out")
    add("--device", help="the daemon's device selector")
    add("--json", type=Path, help="save the results here")
    return parser.parse_args(words)


def written_for(module, function):
    """The same code, with another module as np."""
    names = function.__globals__ | {"np": module}
    return types.FunctionType(function.__code__, names, None, function.__defaults__)


def placed(given, upload):
    return [upload(each) if np.ndim(each) else each for each in given]


def ours(function, given, options):
    connection = gpufuse.connect(options.socket)
    jitted, resident = gpufuse.jit(function), placed(given, connection.upload)
    if options.tune:
        model, inputs = jitted.model(*resident)
        model.tune(inputs=inputs, level=options.tune)
    actual, expected = jitted(*resident), function(*given)
    assert_agree(*((resident[0], given[0]) if expected is None else (actual, expected)))
    return lambda: jitted(*resident)


def with_numpy(function, given, _):
    return lambda: function(*given)


def with_cupy(function, given, _):
    import cupy

    code, resident = written_for(cupy, function), placed(given, cupy.asarray)
    return lambda: (code(*resident), cupy.cuda.Device().synchronize())


def with_jax(function, given, _):
    """JAX has no assignment, no windows and no sizes from data, so three programs are adapted."""
    import jax
    import jax.numpy as jnp

    def diffuse(u, rate):
        for _ in range(10):
            around = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
            u = u.at[1:-1, 1:-1].add(rate * (around - 4 * u[1:-1, 1:-1]))
        return u

    class Windows:
        def __init__(self, x, size):
            self.x, self.size = x, size

        def __getitem__(self, kept):
            starts = np.arange(len(self.x) - self.size + 1)[kept]
            return self.x[jnp.asarray(starts)[:, None] + jnp.arange(self.size)]

    def bincount(x, weights=None, minlength=0):
        return jnp.bincount(x, None if weights is None else weights.astype(float), length=minlength)

    class Module:
        lib = types.SimpleNamespace(
            stride_tricks=types.SimpleNamespace(sliding_window_view=Windows)
        )

        def __getattr__(self, name):
            if name == "argsort":
                return lambda x, axis, kind: jnp.argsort(x, axis)
            return bincount if name == "bincount" else getattr(jnp, name)

    code = diffuse if function.__name__ == "diffuse" else written_for(Module(), function)
    names = inspect.signature(code).parameters
    jitted = jax.jit(code, static_argnames=[n for n, o in zip(names, given) if type(o) is int])
    resident = placed(given, jnp.asarray)
    return lambda: jax.block_until_ready(jitted(*resident))


SIDES = {"gpufuse": ours, "numpy": with_numpy, "jax": with_jax, "cupy": with_cupy}


def median_time(call, seconds=0.15):
    times, end = [], time.perf_counter() + seconds
    while len(times) < 3 or time.perf_counter() < end:
        times.append(microseconds(call))
    return statistics.median(times)


def work(side, options, pipe):
    """Says when it is ready, waits for its turn, and sends each row's time or error."""
    os.environ |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "JAX_ENABLE_X64": "1"}
    os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"

    def prepare(function, given):
        call = SIDES[side](function, given, options)
        call()
        return call

    pool, rows = ThreadPoolExecutor(len(options.rows)), programs(options.scale)
    calls = {name: pool.submit(prepare, rows[name][0], rows[name][1]()) for name in options.rows}
    while time.monotonic() < options.deadline and not all(c.done() for c in calls.values()):
        time.sleep(0.05)
    pipe.send("ready")
    pipe.recv()
    for call in calls.values():
        try:
            pipe.send(median_time(call.result(0)))
        except Exception as error:
            pipe.send(" ".join(f"{type(error).__name__} {error}".split())[:300])


def hear(pipe, seconds):
    try:
        return pipe.recv() if pipe.poll(max(seconds, 0)) else "no answer"
    except (EOFError, OSError):
        return "its process ended"


def time_sides(sides, options):
    context, members, times = multiprocessing.get_context("spawn"), {}, {}
    options.deadline = time.monotonic() + options.patience
    for side in sides:
        pipe, theirs = context.Pipe()
        members[side] = context.Process(target=work, args=(side, options, theirs)), pipe
        members[side][0].start()
        theirs.close()
    states = {
        s: hear(pipe, options.deadline + 2 - time.monotonic()) for s, (_, pipe) in members.items()
    }
    for side, (process, pipe) in members.items():
        times[side] = dict.fromkeys(options.rows, states[side])
        if states[side] == "ready":
            pipe.send("go")
            end = time.monotonic() + options.patience / 5
            times[side] = {name: hear(pipe, end - time.monotonic()) for name in options.rows}
        process.kill()
    return times


def overheads(daemon):
    with daemon.connect() as connection:
        jitted, x = gpufuse.jit(lambda x: x * 2 + 1), connection.upload(np.ones(1000, "f4"))
        model, inputs = jitted.model(x)
        binding = model.bind(inputs, {model.outputs[0].name: connection.resident([1000])})
        pairs = [(microseconds(lambda: jitted(x)), microseconds(binding.run)) for _ in range(2000)]
    call, bound = map(statistics.median, zip(*pairs))
    paths = {
        "GPUFUSE_SOCKET": str(daemon.socket),
        "PYTHONPATH": str(harness.ROOT / "client/python"),
    }
    paths["PYTHONDONTWRITEBYTECODE"] = ""  # an installed package is compiled already
    command = [sys.executable, "-c", FIRST_RESULT]
    starts = [float(subprocess.check_output(command, env=os.environ | paths)) for _ in range(3)]
    return [
        f"a warm call: {call:.1f} µs, {call - bound:.1f} more than Binding.run (target 15)",
        f"from the import to a cached result: {min(starts) * 1e3:.0f} ms (target 50)",
    ]


def report(times):
    peers, ratios = list(times)[1:], {side: [] for side in times}
    lines = [f"| program | {' | '.join(times)} |", "|---" + "|--:" * len(times) + "|"]
    for name in times["gpufuse"]:
        cells = []
        for side in times:
            taken, base = times[side][name], times["gpufuse"][name]
            cells.append("failed" if isinstance(taken, str) else f"{taken / 1e3:.3f} ms")
            if side in peers and not isinstance(taken, str) and not isinstance(base, str):
                ratios[side].append(taken / base)
                cells[-1] += f", {taken / base:.2f}×"
        lines.append(f"| {name} | {' | '.join(cells)} |")
    lines.append("")
    for peer in filter(ratios.get, peers):
        mean = math.prod(ratios[peer]) ** (1 / len(ratios[peer]))
        count = len(ratios[peer])
        lines.append(f"- {mean:.2f}× {peer}, over {count} programs (target {TARGETS[peer]})")
    return "\n".join(lines)


def main(words):
    options = parse_options(words)
    harness.use_build()
    options.rows = [n for n in programs(1) if any(fnmatch(n, p) for p in options.only.split(","))]
    with harness.Daemon(device=options.device) as daemon:
        options.socket, options.scale = (
            str(daemon.socket),
            options.scale or (8 if daemon.on_gpu else 1),
        )
        peers = options.peers or ("jax,cupy" if daemon.on_gpu else "numpy")
        results = {"device": daemon.status()["device"], "figures": []}
        print(results["device"], flush=True)
        try:
            results["figures"] = overheads(daemon)
        except Exception as error:
            print(f"the overheads failed: {error!r}")
        print(*results["figures"], sep="\n", flush=True)
        times = results["times"] = time_sides(["gpufuse", *peers.split(",")], options)
        print(report(times))
        failures = [
            f"{n}, {s}: {t}" for s in times for n, t in times[s].items() if isinstance(t, str)
        ]
        print(*failures, sep="\n", flush=True)
        if options.json:
            options.json.write_text(json.dumps(results, indent=1))
    return int(bool(failures))
