"""Which peers can run here. Each is imported only if it is wanted.

A peer is a function from a row to its results, flattened, and a function that times it; or to None,
if it lacks that row.
"""

import ctypes.util
import importlib.util
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product

import peer_numpy

PEERS = ["eager", "compiled", "autotuned", "xla", "tinygrad", "clblast", "numpy"]
TITLES = {
    "eager": "PyTorch eager",
    "compiled": "torch.compile",
    "autotuned": "max-autotune",
    "xla": "XLA",
    "tinygrad": "tinygrad",
    "clblast": "CLBlast",
    "numpy": "NumPy",
}


def load_torch():
    """The module peer_torch, or None where PyTorch is missing or has no GPU."""
    if not importlib.util.find_spec("torch"):
        return None
    import peer_torch

    return peer_torch if peer_torch.torch.cuda.is_available() else None


def present(wanted, torch, device_name, on_gpu):
    peers = {}
    if torch:
        peers["eager"] = torch.eager
        peers |= {name: partial(torch.compiled, name) for name in torch.MODES}
    if "xla" in wanted and on_gpu and importlib.util.find_spec("jax"):
        import peer_xla

        peers["xla"] = peer_xla.jitted
    if "tinygrad" in wanted and importlib.util.find_spec("tinygrad"):
        import peer_tinygrad

        peers["tinygrad"] = peer_tinygrad.jitted
    if "clblast" in wanted and ctypes.util.find_library("clblast"):
        import peer_clblast

        peers["clblast"] = partial(peer_clblast.sgemm, device_name)
    if not on_gpu:
        peers["numpy"] = peer_numpy.plain
    return {name: peer for name, peer in peers.items() if name in wanted}


def compile_one(name, row):
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    if torch := load_torch():
        torch.compiled(name, row)
        torch.torch.cuda.empty_cache()


def start_compiling(wanted, rows):
    """Fills torch.compile's disk cache from other processes. Returns their pool."""
    chores = list(product([name for name in ("autotuned", "compiled") if name in wanted], rows))
    workers = min(max(len(chores), 1), max(os.cpu_count() - 4, 1))
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"))
    for chore in chores:
        pool.submit(compile_one, *chore)
    return pool
