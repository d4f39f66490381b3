"""Quantised weights stay quantised, and products of integers are exact."""

import json
import subprocess

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gpufuse
from graphs.graph import Graph

generator = np.random.default_rng(0)


def op(name, *operands, **attributes):
    return {"op": name, "in": operands, "out": [name], "attrs": attributes}


def port(name, dtype, *shape):
    return {"name": name, "dtype": dtype, "shape": shape}


def in_pairs(levels):
    codes = np.append(levels.ravel() & 15, [0] * (levels.size % 2)).astype("u1")
    return codes[::2] | codes[1::2] << 4


def linear_layer(levels, real, columns, depth):
    return {
        "version": 1,
        "inputs": [port("x", real, "rows", depth)],
        "constants": [port("w", levels, columns, depth), port("s", real, columns, depth // 32)],
        "ops": [
            op("DequantizeLinear", "w", "s", axis=1, block_size=32),
            op("Gemm", "x", "DequantizeLinear", transB=1),
        ],
        "outputs": ["Gemm"],
    }


@pytest.mark.parametrize("levels", ["i4", "i8"])
def test_a_product_unpacks_its_weights(start, levels):
    w, s = generator.integers(-8, 8, (200, 256), "i1"), generator.random((200, 8), "f4")
    weights = {"w": in_pairs(w) if levels == "i4" else w, "s": s}
    daemon = start()
    with daemon.connect() as connection:
        model = connection.load(linear_layer(levels, "f32", 200, 256), weights)
        for rows in 1, 19:
            x = generator.standard_normal((rows, 256), "f4")
            assert_allclose(model(x), x @ (w * s.repeat(32, 1).astype(float)).T, atol=1e-3)
        assert daemon.status()["weight_bytes"] < 2.2 * sum(a.nbytes for a in weights.values())


def test_four_bit_inputs_and_outputs_are_their_bytes(connection):
    workload = {"version": 1, "inputs": [port("a", "i4", 3, 3), port("x", "f32", 5)]}
    workload["ops"] = [op("Cast", "a", to="i32"), op("QuantizeLinear", "x", 0.5, output_dtype="i4")]
    model = connection.load(workload | {"outputs": ["Cast", "QuantizeLinear"]})
    levels = np.arange(-8, 8, 1.9).astype(int).reshape(3, 3)
    results = model.run({"a": in_pairs(levels), "x": np.float32([-9, -1, 0.3, 3.5, 99])})
    assert_array_equal(results["Cast"], levels)
    assert_array_equal(results["QuantizeLinear"], in_pairs(np.array([-8, -2, 1, 7, 7])))
    with pytest.raises(gpufuse.Error, match="may have no symbol"):
        connection.load(workload | {"inputs": [port("a", "u4", "n")], "outputs": ["Cast"]})


@pytest.mark.parametrize(("rows", "depth", "columns"), [(70, 2064, 72), (33, 45, 9), (2, 40000, 2)])
def test_sums_past_what_a_float_holds_are_exact(check, rows, depth, columns):
    g = Graph()
    a = g.input("u8", generator.integers(200, 256, (rows, depth)))
    b = g.constant("i8", generator.integers(-128, -100, (depth, columns)))
    g.MatMulInteger(a, b, g.input("u8", 3), g.constant("i8", np.arange(columns)))
    check(g)


def lengthy(*values):
    return pytest.param(*values, marks=pytest.mark.lengthy)


@pytest.mark.parametrize(
    ("picture", "filters", "levels", "attributes"),
    [
        ((2, 32, 9, 11), (40, 32, 3, 3), "i8", {"pads": [1, 1, 1, 1]}),
        lengthy((3, 64, 28, 28), (128, 64, 3, 3), "u8", {"pads": [1] * 4, "strides": [2, 2]}),
        lengthy((1, 3, 33, 31), (24, 3, 7, 7), "u8", {"auto_pad": "SAME_LOWER", "strides": [2, 3]}),
        lengthy((2, 96, 7, 7), (200, 96, 1, 1), "i8", {}),
        lengthy((2, 32, 2, 50), (48, 16, 1, 5), "u8", {"group": 2, "dilations": [1, 3]}),
        lengthy((1, 24, 9, 9), (48, 1, 3, 3), "u8", {"group": 24, "pads": [1] * 4}),
    ],
)
def test_convolutions_of_bytes_are_exact(check, picture, filters, levels, attributes):
    g, low = Graph(), -128 if levels == "i8" else 0
    x = g.input("u8", generator.integers(0, 256, picture))
    w = g.constant(levels, generator.integers(low, low + 256, filters))
    zeros = [g.constant("u8", generator.integers(0, 256, filters[0]))] if levels == "u8" else []
    g.ConvInteger(x, w, g.input("u8", 117), *zeros, **attributes)
    check(g)


def source_for_nvidia(ctl, tmp_path, workload, rows, kernels=1):
    (tmp_path / "w.json").write_text(json.dumps(workload))
    options = "--target", "nvidia-sm90", "--source", "--json", "--dim", f"rows={rows}"
    *before, kernel = json.loads(ctl("explain", tmp_path / "w.json", *options).stdout)["kernels"]
    assert len(before) == kernels - 1
    clang = "clang -x cl -cl-std=CL1.2 -Dasm=__asm__ -cl-no-stdinc -include opencl-c.h"
    clang += " -target nvptx64--nvidiacl -march=sm_80 -O1 -S -o - -"
    done = subprocess.run(clang.split(), input=kernel["source"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.unsanitized
@pytest.mark.parametrize("depth", [512, 77])
def test_bytes_go_to_the_integer_tensor_cores(ctl, tmp_path, depth):
    workload = {
        "version": 1,
        "inputs": [port("a", "i8", "rows", depth), port("b", "i8", depth, 256)],
        "ops": [op("MatMulInteger", "a", "b")],
        "outputs": ["MatMulInteger"],
    }
    assert "m16n8k32.row.col.s32.s8.s8.s32" in source_for_nvidia(ctl, tmp_path, workload, 256)


@pytest.mark.unsanitized
def test_so_do_their_convolutions(ctl, tmp_path):
    workload = {
        "version": 1,
        "inputs": [port("x", "u8", "rows", 64, 28, 28)],
        "constants": [port("w", "i8", 128, 64, 3, 3)],
        "ops": [op("ConvInteger", "x", "w", pads=[1] * 4)],
        "outputs": ["ConvInteger"],
    }
    ptx = source_for_nvidia(ctl, tmp_path, workload, 8, kernels=4)
    assert "m16n8k32.row.col.s32.s8.s8.s32" in ptx and "cp.async" in ptx


@pytest.mark.unsanitized
@pytest.mark.parametrize("rows", [1, 256])
def test_four_bits_take_one_kernel_on_nvidia(ctl, tmp_path, rows):
    ptx = source_for_nvidia(ctl, tmp_path, linear_layer("u4", "f16", 4096, 1024), rows)
    assert ("wgmma" in ptx) == (rows > 1)
