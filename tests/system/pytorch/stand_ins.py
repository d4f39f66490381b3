"""Connections that keep a record, and that may compute in NumPy what would cost kernels."""

from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np

import reference
from gpufuse import _dlpack
from gpufuse.torch.line import line_to
from reference.values import NUMPY


def arrays_of(operands):
    return {name: _dlpack.take(operand) for name, operand in operands.items()}


class RecordedModel:
    def __init__(self, connection, model, workload, constants):
        self.connection, self.model, self.workload = connection, model, workload
        self.constants = {name: array.copy() for name, array in arrays_of(constants).items()}

    def run(self, inputs, _wait=lambda job: job.wait()):
        self.connection.jobs += 1
        if not self.connection.in_numpy:
            return self.model.run(inputs, _wait=_wait)
        return _wait(SimpleNamespace(wait=lambda: self.evaluate(inputs)))

    def evaluate(self, inputs):
        shapes = self.model.output_shapes(inputs)  # so the daemon has planned it
        try:
            values = reference.evaluate(self.workload, self.constants | arrays_of(inputs))
        except AssertionError:  # the reference will not guess at an index that rounding decides
            return self.model.run(inputs)
        assert shapes == {name: value.shape for name, value in values.items()}
        assert [port.dtype for port in self.model.outputs] == [
            NUMPY[v.dtype] for v in values.values()
        ]
        with np.errstate(all="ignore"):
            return {name: np.array(v.data, NUMPY[v.dtype], order="C") for name, v in values.items()}


class Recorder:
    def __init__(self, connection, in_numpy):
        self.connection, self.in_numpy = connection, in_numpy
        self.jobs, self.workloads = 0, []

    def load(self, workload, constants, precision):
        self.workloads.append(workload)
        model = self.connection.load(workload, constants, precision=precision)
        return RecordedModel(self, model, workload, constants if self.in_numpy else {})


@contextmanager
def recording(daemon, in_numpy):
    """Takes the place of the back end's default connection."""
    line = line_to(None)
    with daemon.connect() as connection:
        line.connection = Recorder(connection, in_numpy)
        try:
            yield line.connection
        finally:
            line.connection = None
