"""Run operator graphs and ONNX models on the device that a gpufused daemon owns."""

from . import ops
from .connection import Connection, connect
from .errors import Error
from .job import Job
from .model import Binding, Model, Port
from .tensor import Tensor
from .tracing import fuse

__all__ = [
    "Binding",
    "Connection",
    "Error",
    "Job",
    "Model",
    "Port",
    "Tensor",
    "connect",
    "fuse",
    "ops",
]
