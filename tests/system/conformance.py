"""Runs ONNX's own test cases, and counts those that pass, are refused, depart for a known reason,
and are wrong.

The cases are read where they are installed: Debian's libonnx-testdata, and the onnx package.
"""

import argparse
import functools
import json
import re
import sys
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases

import gpufuse
import harness

DEBIAN = Path("/usr/share/libonnx-testdata/data")
SETS = ["node", "pytorch-converted", "pytorch-operator", "simple", "onnx-package"]
BF16_RTOL = 2**-6  # as in ONNX's own runner

# Where we knowingly differ from a vector: a pattern for the cases' names, and why.
DEPARTURES = {
    "test_attention_4d_causal_fp16_expanded": "its Softmax rounds each of its own steps to f16",
    "test_attention_4d(_causal)?_fp16": "tensor cores take the softmax's weights in f16",
    "test_(training_dropout(_default)?(_mask)?|bernoulli.*|random_?uniform.*)": (
        "it has the draws of NumPy's generator"
    ),
    "test_dft_inverse(_opset19)?": "where 0 is right, its own rounding passes its tolerance",
    "test_maxunpool_export_with_output_shape": (
        "its older form counts the indices through another shape than the result's"
    ),
    "test_resize_downsample_scales_(linear|cubic)_align_corners": (
        "it aligns corners by a fractional size, unlike its text, PyTorch and ONNX Runtime"
    ),
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "it counts taps beyond the pads, unlike ONNX Runtime"
    ),
}


@dataclass
class Case:
    name: str
    model: bytes
    data_sets: list  # pairs of inputs and outputs, each an array, a TensorProto or its file
    rtol: float = 1e-3
    atol: float = 1e-7


def numbered(folder, stem):
    return [folder / f"{stem}_{i}.pb" for i in range(len(list(folder.glob(f"{stem}_*.pb"))))]


def debian_case(folder):
    data = sorted(folder.glob("test_data_set_*"))
    data_sets = [(numbered(path, "input"), numbered(path, "output")) for path in data]
    settings = folder / "data.json"
    tolerances = json.loads(settings.read_text()) if settings.exists() else {}
    return Case(folder.name, (folder / "model.onnx").read_bytes(), data_sets, **tolerances)


@functools.cache
def cases(name):
    if name != "onnx-package":
        return [debian_case(folder) for folder in sorted((DEBIAN / name).iterdir())]
    with warnings.catch_warnings(action="ignore"):
        found = sorted(collect_testcases(None), key=lambda case: case.name)
    return [Case(c.name, c.model.SerializeToString(), c.data_sets, c.rtol, c.atol) for c in found]


def to_array(value, port):
    if isinstance(value, Path):
        value = onnx.load_tensor(value)
    if isinstance(value, onnx.TensorProto):
        value = numpy_helper.to_array(value)
    value = np.asarray(value)
    if value.dtype in (ml_dtypes.int4, ml_dtypes.uint4):  # bound as their bytes
        return np.frombuffer(numpy_helper.from_array(value).raw_data, np.uint8)
    old_bf16 = port.dtype == ml_dtypes.bfloat16 and value.dtype == np.uint16
    return value.view(port.dtype) if old_bf16 else value


def by_name(values, ports):
    return {port.name: to_array(value, port) for value, port in zip(values, ports, strict=True)}


def compare(case, actual, expected):
    assert actual.dtype == expected.dtype, f"the type is {actual.dtype}, not {expected.dtype}"
    if actual.dtype.kind in "biu":
        np.testing.assert_array_equal(actual, expected)
        return
    rtol = max(case.rtol, BF16_RTOL) if actual.dtype == ml_dtypes.bfloat16 else case.rtol
    np.testing.assert_allclose(actual.astype(float), expected.astype(float), rtol, case.atol)


def check(connection, case, run):
    """Raises gpufuse.Error if the case is refused. Without `run`, only shapes are compared."""
    model = connection.load(case.model)
    if not run and model.outputs[0].sized_by_job:  # whose shapes only running can tell
        return
    for inputs, outputs in case.data_sets:
        inputs = by_name(inputs, model.inputs)
        shapes = model.output_shapes(inputs)
        expected = by_name(outputs, model.outputs)
        assert shapes == {name: array.shape for name, array in expected.items()}, shapes
        for name, actual in model.run(inputs).items() if run else ():
            compare(case, actual, expected[name])


def outcome(connection, case, run=True):
    """A pair: "passed", "refused", "departed" or "wrong", and why."""
    try:
        check(connection, case, run)
    except gpufuse.Error as error:
        return "refused" if error.code in ("unsupported", "invalid") else "wrong", str(error)
    except AssertionError as error:
        for pattern, reason in DEPARTURES.items():
            if re.fullmatch(pattern, case.name) and "Mismatched elements" in str(error):
                return "departed", reason
        return "wrong", " ".join(str(error).split())[:400]
    return "passed", ""


def run_set(daemon, chosen, options):
    def run_one(case):
        with daemon.connect() as connection:
            verdict, why = outcome(connection, case, not options.shapes)
        if verdict in ("wrong", "departed") or (verdict == "refused" and options.refusals):
            print(f"{case.name}: {verdict}: {why}", flush=True)
        return verdict

    with ThreadPoolExecutor(options.jobs) as pool:
        return Counter(pool.map(run_one, chosen))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("sets", nargs="*", metavar="SET", default=SETS, help=f"any of {', '.join(SETS)}")
    add("--only", default="", help="a regular expression for the names of the cases")
    add("--refusals", action="store_true", help="print why each case was refused")
    add("--shapes", action="store_true", help="compare shapes only, which compiles nothing")
    add("--jobs", type=int, default=4, help="cases at a time")
    add("--device", help="the daemon's device selector")
    add("--target", help="have the daemon write kernels for this target")
    options = parser.parse_args()
    harness.use_build()

    verdicts = "passed", "refused", "departed", "wrong"
    rows, wrong = [f"| cases | all | {' | '.join(verdicts)} |", "|---" * 6 + "|"], 0
    target = ["--target", options.target] if options.target else []
    with harness.Daemon(*target, device=options.device) as daemon:
        for name in options.sets:
            chosen = [case for case in cases(name) if re.search(options.only, case.name)]
            counts = run_set(daemon, chosen, options)
            cells = name, len(chosen), *(counts[verdict] for verdict in verdicts)
            rows.append(f"| {' | '.join(map(str, cells))} |")
            wrong += counts["wrong"]
        print(*rows, sep="\n")
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
