#include "daemon/runtime/device/pin.h"

#include "daemon/runtime/device/catalogue.h"

/* cl_nv_create_buffer, which Khronos's headers leave out. */
#define CL_MEM_LOCATION_HOST_NV 1
typedef cl_mem CL_API_CALL create_buffer_nv(cl_context context, cl_mem_flags flags,
                                            cl_bitfield nv_flags, size_t size, void *host,
                                            cl_int *status);

cl_int pin_map(cl_command_queue queue, struct pin *pin) {
    cl_int status;
    pin->pointer = clEnqueueMapBuffer(queue, pin->buffer, CL_FALSE, CL_MAP_READ | CL_MAP_WRITE, 0,
                                      pin->bytes, 0, NULL, NULL, &status);
    return status;
}

cl_int pin_unmap(cl_command_queue queue, struct pin *pin) {
    cl_int status = clEnqueueUnmapMemObject(queue, pin->buffer, pin->pointer, 0, NULL, NULL);
    if (status == CL_SUCCESS)
        pin->pointer = NULL;
    return status;
}

/* `status` is that of creating the buffer. */
static bool pin_start(cl_command_queue queue, struct pin *pin, cl_int status,
                      struct gpufuse_error *error) {
    if (status == CL_SUCCESS)
        status = pin_map(queue, pin);
    if (status == CL_SUCCESS)
        status = clFinish(queue);
    if (status != CL_SUCCESS)
        pin_free(queue, pin);
    return driver_check(status, "page-locking memory", error);
}

bool pin_create(const struct device *device, cl_command_queue queue, void *host, size_t bytes,
                struct pin *pin, struct gpufuse_error *error) {
    cl_int status;
    cl_mem_flags flags = host ? CL_MEM_USE_HOST_PTR : CL_MEM_ALLOC_HOST_PTR;
    *pin = (struct pin){.buffer = clCreateBuffer(device->context, flags, bytes, host, &status),
                        .bytes = bytes,
                        .pointer = NULL};
    return pin_start(queue, pin, status, error);
}

/* NVIDIA's driver would move an ordinary pin to the device for a kernel, and back for the host. */
bool pin_create_for_kernels(const struct device *device, cl_command_queue queue, size_t bytes,
                            struct pin *pin, struct gpufuse_error *error) {
    if (!device_has_extension(device->id, "cl_nv_create_buffer"))
        return pin_create(device, queue, NULL, bytes, pin, error);
    create_buffer_nv *create =
        clGetExtensionFunctionAddressForPlatform(device->platform, "clCreateBufferNV");
    cl_int status;
    cl_mem buffer =
        create(device->context, CL_MEM_READ_WRITE, CL_MEM_LOCATION_HOST_NV, bytes, NULL, &status);
    *pin = (struct pin){.buffer = buffer, .bytes = bytes, .pointer = NULL};
    return pin_start(queue, pin, status, error);
}

void pin_free(cl_command_queue queue, struct pin *pin) {
    if (pin->pointer) {
        pin_unmap(queue, pin);
        clFinish(queue);
    }
    if (pin->buffer)
        clReleaseMemObject(pin->buffer);
    *pin = (struct pin){0};
}
