"""Tensors and models as other libraries, and people, meet them."""

import ctypes
import sys

import ml_dtypes
import numpy as np
import onnx.parser
import pytest
from numpy.testing import assert_array_equal

import harness

X = np.arange(6, dtype="f4").reshape(2, 3)
VERSIONS = pytest.mark.parametrize("version", [None, (1, 0)])


def type_of(capsule, version):
    """The code, bits and lanes in a capsule, at their place in dlpack.h."""
    prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    pointer = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))
    address = pointer(capsule, b"dltensor_versioned" if version else b"dltensor")
    return (ctypes.c_uint8 * 4).from_address(address + (52 if version else 20))


class ForeignBf16:
    def __init__(self, array, version):
        self.array, self.version = array, version

    def __dlpack__(self, **_):
        capsule = self.array.view("u2").__dlpack__(max_version=self.version)
        type_of(capsule, self.version)[0] = 4
        return capsule


@VERSIONS
def test_dlpack_gives_bf16(connection, version):
    for dtype, code in (ml_dtypes.bfloat16, 4), ("u16", 1), ("f16", 2):
        capsule = connection.shared([3], dtype).__dlpack__(max_version=version)
        assert list(type_of(capsule, version)) == [code, 16, 1, 0]


@VERSIONS
def test_dlpack_takes_bf16(connection, version):
    x = X.astype(ml_dtypes.bfloat16)
    assert_array_equal(connection.upload(ForeignBf16(x.T, version)).numpy(), x.T, strict=True)


def test_a_foreign_bf16_output_is_written(connection):
    x, y = X.astype(ml_dtypes.bfloat16), np.zeros(X.shape, ml_dtypes.bfloat16)
    port = {"name": "x", "dtype": "bf16", "shape": [2, 3]}
    negate = {"op": "Neg", "in": ["x"], "out": ["y"]}
    model = connection.load({"version": 1, "inputs": [port], "ops": [negate], "outputs": ["y"]})
    model.run({"x": ForeignBf16(x, None)}, {"y": ForeignBf16(y, (1, 0))})
    assert_array_equal(y, -x)


def test_load_takes_a_model_proto(connection):
    text = '<ir_version: 8, opset_import: ["": 17]> g (float[2,3] x) => (float[2,3] y) {y = Neg(x)}'
    proto = onnx.parser.parse_model(text)
    assert_array_equal(connection.load(proto)(X), -X)
    with pytest.raises(TypeError, match="GraphProto"):
        connection.load(proto.graph)


def test_a_resident_tensor_acts_as_an_array(connection):
    tensor = connection.upload(X)
    assert_array_equal(np.asarray(tensor), X, strict=True)
    assert_array_equal(np.from_dlpack(tensor, copy=True), X, strict=True)
    assert_array_equal(tensor == 2, X == 2, strict=True)
    assert_array_equal(tensor != 2, X != 2, strict=True)
    assert np.all(tensor == connection.upload(X)) and np.all(X.copy() == tensor)
    assert {tensor: 1}[tensor] == 1
    assert str(tensor) == str(X)
    assert repr(tensor) == f"<gpufuse.Tensor resident f32[2, 3]\n{X}>"
    connection.close()
    assert "closed" in repr(tensor)


def test_a_large_tensor_prints_without_being_copied(connection):
    large = np.arange(3 * 1500 * 1000, dtype="i4").reshape(1500, 3, 1000)
    tensor = connection.upload(large)
    tensor.numpy = None
    assert str(tensor) == str(large)


@pytest.mark.unsanitized
def test_a_first_result_imports_nothing_slow(daemon):
    program = """
import sys, numpy
before = set(sys.modules)
import gpufuse
gpufuse.fuse(connection=gpufuse.connect(start=True))(lambda x: x + 1)(numpy.ones(3, "f4"))
print(*set(sys.modules) - before)
"""
    where = {"GPUFUSE_SOCKET": daemon.socket, "PYTHONPATH": harness.ROOT / "client/python"}
    done = harness.run([sys.executable, "-c", program], daemon.directory, environment=where)
    slow = {"ml_dtypes", "asyncio", "subprocess", "numpy.ma", "onnx", "torch", "importlib.metadata"}
    assert not slow & set(done.stdout.split())


@pytest.mark.unsanitized
@pytest.mark.parametrize(
    "tensor",
    [
        "c.shared([2], 'bf16')",
        "c.shared([2], 'bfloat16')",
        "c.upload(numpy.zeros(2, __import__('ml_dtypes').bfloat16))",
        "gpufuse.fuse(lambda x: x.astype('bf16'))(numpy.zeros(2, 'f4'))",
    ],
)
def test_bf16_is_learnt_when_first_met(daemon, tensor):
    program = f"import gpufuse, numpy; c = gpufuse.connect(); print({tensor}.dtype)"
    where = {"GPUFUSE_SOCKET": daemon.socket, "PYTHONPATH": harness.ROOT / "client/python"}
    done = harness.run([sys.executable, "-c", program], daemon.directory, environment=where)
    assert done.stdout == "bfloat16\n"
