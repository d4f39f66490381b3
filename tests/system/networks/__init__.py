"""Whole models for tests and benchmarks, and ONNX Runtime as their reference."""

import numpy as np
import onnxruntime

import harness

FOLDER = harness.ROOT / "build/models"


def runtime_session(path):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.add_session_config_entry("session.x64quantprecision", "1")  # or AVX2 saturates
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def distance(actual, expected):
    """Relative, in the 2-norm."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    difference = np.linalg.norm(actual.astype(float) - expected)
    return difference and difference / np.linalg.norm(expected.astype(float))


def run_kernels(model, inputs):
    return [k for k in model.explain(inputs=inputs)["kernels"] if k["stage"] == "run"]


def describe(kernel):
    return f"{kernel['kind']:<11} {' '.join(kernel['ops'])}"


def print_kernels(tunings, kernels):
    units = [kernel for kernel in kernels if "next kernel joins" not in kernel["ended"]]
    for tuning, kernel in zip(tunings, units):
        times = "{before_us:6.1f} to {after_us:6.1f} µs".format(**tuning)
        print(f"{times}  {describe(kernel)}; {tuning['schedule']}")
