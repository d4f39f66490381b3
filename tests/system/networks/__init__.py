"""Whole models for tests and benchmarks, and ONNX Runtime as their reference."""

import onnxruntime

import harness

FOLDER = harness.ROOT / "build/models"


def runtime_session(path):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def run_kernels(model, inputs):
    return [k for k in model.explain(inputs=inputs)["kernels"] if k["stage"] == "run"]


def describe(kernel):
    return f"{kernel['kind']:<11} {' '.join(kernel['ops'])}"
