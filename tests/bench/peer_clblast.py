"""matmul_f32 in CLBlast, untuned, on the OpenCL device of a given name."""

import ctypes
from ctypes import byref, c_float, c_int, c_size_t, c_uint, c_uint64, c_void_p

import numpy as np

from timing import batch_time

DEVICE_TYPE_ALL, DEVICE_NAME, COPY_HOST_POINTER = 0xFFFFFFFF, 0x102B, 32
ROW_MAJOR, NOT_TRANSPOSED = 101, 111

opencl = ctypes.CDLL("libOpenCL.so.1")
clblast = ctypes.CDLL("libclblast.so.1")


def succeed(status):
    if status != 0:
        raise RuntimeError(f"OpenCL status {status}")


def create(function, *arguments):
    status = c_int()
    function.restype = c_void_p
    handle = c_void_p(function(*arguments, byref(status)))
    succeed(status.value)
    return handle


def listed(function, *arguments):
    handles, count = (c_void_p * 64)(), c_uint()
    function(*arguments, len(handles), handles, byref(count))
    return [c_void_p(handle) for handle in handles[: count.value]]


def device_named(wanted):
    name = ctypes.create_string_buffer(256)
    for platform in listed(opencl.clGetPlatformIDs):
        for device in listed(opencl.clGetDeviceIDs, platform, c_uint64(DEVICE_TYPE_ALL)):
            succeed(opencl.clGetDeviceInfo(device, DEVICE_NAME, c_size_t(len(name)), name, None))
            if name.value.decode() == wanted:
                return device
    raise RuntimeError(f"no OpenCL device is named {wanted}")


def sgemm(device_name, row):
    """Its context and buffers last until the process ends."""
    if row.graph != "matmul_f32":
        return None
    a, b = (operand.array() for operand in row.inputs)
    c = np.zeros((len(a), b.shape[1]), np.float32)
    device = device_named(device_name)
    context = create(opencl.clCreateContext, None, 1, byref(device), None, None)
    queue = create(opencl.clCreateCommandQueue, context, device, c_uint64(0))

    def whole(array):
        return c_size_t(array.nbytes), c_void_p(array.ctypes.data)

    def matrix(array):
        buffer = create(opencl.clCreateBuffer, context, c_uint64(COPY_HOST_POINTER), *whole(array))
        return buffer, c_size_t(0), c_size_t(array.shape[1])

    left, right, product = matrix(a), matrix(b), matrix(c)
    layout = ROW_MAJOR, NOT_TRANSPOSED, NOT_TRANSPOSED, *map(c_size_t, (*c.shape, len(b)))
    arguments = *layout, c_float(1), *left, *right, c_float(0), *product, byref(queue), None

    def call():
        succeed(clblast.CLBlastSgemm(*arguments))

    call()
    succeed(opencl.clEnqueueReadBuffer(queue, product[0], 1, c_size_t(0), *whole(c), 0, None, None))
    return [c.ravel()], lambda: batch_time(call, lambda: opencl.clFinish(queue))
