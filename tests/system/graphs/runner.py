"""Runs a case through a daemon, with guard bytes round every tensor, and holds it to NumPy."""

import signal
from contextlib import closing, suppress

import numpy as np
import pytest

import gpufuse
import harness
import reference
from reference.values import NUMPY

from . import resizing
from .case import Layout
from .graph import Graph

INPUT_GUARD = 0xFF  # NaN in every floating type, so that a stray read spoils the result
OUTPUT_GUARD = 0xA5
REPEATED_BYTES = 2**18  # a job as small as this may share its copies, from its second run on


class Placed:
    """A port's tensor, as a view of a slab of bytes."""

    def __init__(self, layout, dtype, shape):
        self.dtype, self.shape, self.resident = dtype, shape, layout.resident
        first, self.strides, length = layout.place(shape, dtype.itemsize)
        self.offset, self.slab_size = first * dtype.itemsize, length * dtype.itemsize
        self.dense = not (layout.order or layout.steps or layout.gap)

    def in_array(self, slab):
        strides = [stride * self.dtype.itemsize for stride in self.strides]
        return np.ndarray(self.shape, self.dtype, slab, self.offset, strides)

    def in_tensor(self, slab):
        return slab.view(self.shape, None if self.dense else self.strides, self.offset, self.dtype)


def place_ports(case, expected):
    forms = {p["name"]: case.arrays[p["name"]] for p in case.workload["inputs"]}
    forms = {name: (array.dtype, array.shape) for name, array in forms.items()}
    forms |= {name: (NUMPY[value.dtype], value.shape) for name, value in expected.items()}
    return {name: Placed(case.layouts.get(name, Layout()), *form) for name, form in forms.items()}


def fill_slabs(case, ports, homes):
    sizes = dict.fromkeys(homes.values(), 0)
    for name, home in homes.items():
        sizes[home] = max(sizes[home], ports[name].slab_size)
    slabs = {}
    for name, size in sizes.items():
        slabs[name] = np.full(size, INPUT_GUARD if name in case.arrays else OUTPUT_GUARD, np.uint8)
        if name in case.arrays:
            ports[name].in_array(slabs[name])[...] = case.arrays[name]
    return slabs


def read_back(tensors):
    return {name: np.array(tensor) for name, tensor in tensors.items()}


class Trial:
    """A case, with a slab of guard bytes round each of its tensors."""

    def __init__(self, checker, case, expected):
        self.connection, self.case, self.expected = checker.connection, case, expected
        self.model, self.ports = checker.load(case), place_ports(case, expected)
        self.homes = {name: case.aliases.get(name, name) for name in self.ports}
        self.slabs = fill_slabs(case, self.ports, self.homes)

    def bind(self, tune=None):
        """A job on copies of the slabs, and those copies."""
        model, ports, homes = self.model, self.ports, self.homes
        send = {True: self.connection.upload, False: self.connection.share}
        tensors = {name: send[ports[name].resident](slab) for name, slab in self.slabs.items()}
        inputs, outputs = (
            {port.name: ports[port.name].in_tensor(tensors[homes[port.name]]) for port in side}
            for side in (model.inputs, model.outputs)
        )
        if tune:
            model.tune(inputs=inputs, level=tune)
        return model.bind(inputs, outputs), tensors

    def run(self, tune=None):
        bound, tensors = self.bind(tune)
        bound.run(seed=reference.draws.JOB_SEED)
        return read_back(tensors)

    def results(self, after):
        """The outputs in the slabs that a job left, which must have changed nowhere else."""
        ports, homes = self.ports, self.homes
        slabs = {name: slab.copy() for name, slab in self.slabs.items()}
        outputs = [port.name for port in self.model.outputs]
        results = {name: ports[name].in_array(after[homes[name]]).copy() for name in outputs}
        for name, result in results.items():
            ports[name].in_array(slabs[homes[name]])[...] = result
        for name, slab in slabs.items():
            stray = np.flatnonzero(slab != after[name]) - ports[name].offset
            assert not stray.size, f"stray writes, at bytes {stray[0]} to {stray[-1]} from {name}"
        return results


class Checker:
    """`check(graph)` returns the outputs by name, once it has found them right."""

    def __init__(self, daemon, tune=None):
        self.daemon, self.tune = daemon, tune
        self.connection = daemon.connect()
        self.repeats = True  # False while a better plan, with other last bits, may take over

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.connection.close()

    def __call__(self, case, tune=None, most_unknown=0.3):
        case = case.case() if isinstance(case, Graph) else case
        expected, known_findings = case.expected(), len(self.daemon.findings)
        results = self.run(case, expected, tune or self.tune)
        return self.judge(case, expected, results, known_findings, most_unknown)

    def judge(self, case, expected, results, known_findings, most_unknown=1):
        faults = [
            f"{n} {d}" for n in expected if (d := reference.difference(expected[n], results[n]))
        ]
        if findings := self.daemon.findings[known_findings:]:
            faults.append(f"Oclgrind found:\n{findings[:600]}".replace("\n\n", "\n"))
        assert not faults, "\n".join([*faults, "", case.describe()])
        for name, value in expected.items():
            assert value.unknown.sum() <= most_unknown * value.data.size, f"{name} proves little"
        return results

    def at_many_sizes(self, case, seed, count):
        """Checks one workload at other sizes too. Returns at how many it ran."""
        case, ran = resizing.with_symbols(case), 0
        with closing(self.load(case)):
            self(case, most_unknown=1)
            self.repeats = False
            for other in resizing.other_sizes(case, seed, count):
                try:
                    self(other, most_unknown=1)
                    ran += 1
                except gpufuse.Error:  # the reference is lenient, so ask a plan for that one shape
                    with pytest.raises(gpufuse.Error):
                        self(resizing.with_fixed_shapes(other), most_unknown=1)
        self.repeats = True
        return ran

    def in_batches(self, cases):
        """Checks cases of one workload while they are ready together. Returns how many shared."""
        before, known_findings = self.connection.status(), len(self.daemon.findings)
        trials = [Trial(self, case, case.expected()) for case in cases * 2]
        for _ in range(12):
            runs = [trial.bind() for trial in trials]
            self.daemon.process.send_signal(signal.SIGSTOP)
            try:
                jobs = [bound.submit(seed=reference.draws.JOB_SEED) for bound, _ in runs]
            finally:
                self.daemon.process.send_signal(signal.SIGCONT)
            for trial, job, (_, tensors) in zip(trials, jobs, runs, strict=True):
                job.wait()
                results = trial.results(read_back(tensors))
                self.judge(trial.case, trial.expected, results, known_findings)
            harness.await_builds(self.connection)
            if shared := self.connection.status()["batched_jobs"] - before["batched_jobs"]:
                return shared
        return 0

    def with_strangers(self, case, seed, count):
        """The same, for one case at several sizes."""
        cases = [resizing.with_symbols(case)]
        with closing(self.load(cases[0])):
            for other in resizing.other_sizes(cases[0], seed, count):
                with suppress(gpufuse.Error):
                    self(other, most_unknown=1)
                    cases.append(other)
            return self.in_batches(cases)

    def load(self, case):
        names = [c["name"] for c in case.workload.get("constants", []) if "data" not in c]
        return self.connection.load(case.workload, {name: case.arrays[name] for name in names})

    def kinds(self, case):
        return [kernel["kind"] for kernel in self.load(case).explain()["kernels"]]

    def run(self, case, expected, tune=None):
        trial = Trial(self, case, expected)
        after = trial.run(tune)
        is_small = sum(map(len, after.values())) <= REPEATED_BYTES
        if self.repeats and is_small and not self.daemon.simulated:
            for name, again in trial.run().items():
                assert np.array_equal(again, after[name]), f"a second run changes {name}"
        return trial.results(after)
