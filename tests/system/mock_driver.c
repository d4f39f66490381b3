/* An OpenCL driver with one GPU, which can be listed and nothing more. */
#define CL_TARGET_OPENCL_VERSION 300
#include <CL/cl_icd.h>
#include <string.h>

static cl_int answer(const void *value, size_t size, size_t room, void *out, size_t *size_out) {
    if (out && room < size)
        return CL_INVALID_VALUE;
    if (out)
        memcpy(out, value, size);
    if (size_out)
        *size_out = size;
    return CL_SUCCESS;
}

static cl_int platform_info(cl_platform_id platform, cl_platform_info what, size_t room, void *out,
                            size_t *size) {
    (void)platform;
    const char *text = what == CL_PLATFORM_EXTENSIONS ? "cl_khr_icd" : "OpenCL 1.2 mock";
    return answer(text, strlen(text) + 1, room, out, size);
}

static cl_int device_info(cl_device_id device, cl_device_info what, size_t room, void *out,
                          size_t *size) {
    (void)device;
    if (what == CL_DEVICE_TYPE)
        return answer(&(cl_device_type){CL_DEVICE_TYPE_GPU}, sizeof(cl_device_type), room, out,
                      size);
    return what == CL_DEVICE_NAME ? answer("Mock GPU", sizeof "Mock GPU", room, out, size)
                                  : CL_INVALID_VALUE;
}

static cl_int device_ids(cl_platform_id platform, cl_device_type type, cl_uint room,
                         cl_device_id *out, cl_uint *count) {
    if (!(type & CL_DEVICE_TYPE_GPU))
        return CL_DEVICE_NOT_FOUND;
    if (out && room)
        *out = (cl_device_id)platform;
    if (count)
        *count = 1;
    return CL_SUCCESS;
}

static cl_int platform_ids(cl_uint room, cl_platform_id *out, cl_uint *count) {
    static const cl_icd_dispatch table = {.clGetPlatformInfo = platform_info,
                                          .clGetDeviceIDs = device_ids,
                                          .clGetDeviceInfo = device_info};
    static const cl_icd_dispatch *const object = &table;
    if (out && room)
        *out = (cl_platform_id)&object;
    if (count)
        *count = 1;
    return CL_SUCCESS;
}

__attribute__((visibility("default"))) void *clGetExtensionFunctionAddress(const char *name) {
    if (strcmp(name, "clIcdGetPlatformIDsKHR") == 0)
        return (void *)platform_ids;
    return strcmp(name, "clGetPlatformInfo") == 0 ? (void *)platform_info : NULL;
}
