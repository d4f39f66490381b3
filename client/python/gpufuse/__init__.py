"""Run operator graphs and ONNX models on the device that a gpufused daemon owns."""

import importlib
from types import ModuleType

from . import ops
from .connection import Connection, connect
from .errors import Error
from .job import Job
from .model import Binding, Model, Port
from .state import State
from .tensor import Tensor
from .tracing import fuse, jit

__all__ = [
    "Binding",
    "Connection",
    "Error",
    "Job",
    "Model",
    "Port",
    "State",
    "Tensor",
    "connect",
    "fuse",
    "jit",
    "ops",
]


def __getattr__(name: str) -> ModuleType:
    """A framework is imported only when its module is asked for."""
    if name in ("onnxruntime", "torch"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
