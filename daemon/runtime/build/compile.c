#include "daemon/runtime/build/compile.h"

#include "daemon/base/allocate.h"
#include "daemon/base/log.h"
#include "daemon/kernels/writer/family.h"

static void log_build(const struct device *device, cl_program handle, const char *name) {
    size_t size = 0;
    clGetProgramBuildInfo(handle, device->id, CL_PROGRAM_BUILD_LOG, 0, NULL, &size);
    char *text = calloc(size + 1, 1);
    if (!text)
        return;
    clGetProgramBuildInfo(handle, device->id, CL_PROGRAM_BUILD_LOG, size, text, NULL);
    log_write(LOG_WARNING, "the build of %s failed:", name);
    log_lines(LOG_WARNING, text);
    free(text);
}

static cl_program compile(const struct device *device, const char *name, const char *source,
                          struct gpufuse_error *error) {
    cl_int status;
    cl_program handle = clCreateProgramWithSource(device->context, 1, &source, NULL, &status);
    if (status == CL_SUCCESS)
        status = clBuildProgram(handle, 1, &device->id, device->options, NULL, NULL);
    if (driver_check(status, "building a kernel", error))
        return handle;
    if (handle) {
        log_build(device, handle, name);
        clReleaseProgram(handle);
    }
    return NULL;
}

cl_program build_from_binary(const struct device *device, const unsigned char *binary,
                             size_t size) {
    cl_program handle =
        clCreateProgramWithBinary(device->context, 1, &device->id, &size, &binary, NULL, NULL);
    if (!handle ||
        clBuildProgram(handle, 1, &device->id, device->options, NULL, NULL) == CL_SUCCESS)
        return handle;
    clReleaseProgram(handle);
    return NULL;
}

/* For the caller to free; NULL if the driver gives none. PoCL generates its machine code here. */
static unsigned char *read_binary(cl_program handle, size_t *size) {
    if (clGetProgramInfo(handle, CL_PROGRAM_BINARY_SIZES, sizeof *size, size, NULL) != CL_SUCCESS)
        return NULL;
    unsigned char *binary = *size ? malloc(*size) : NULL;
    if (binary &&
        clGetProgramInfo(handle, CL_PROGRAM_BINARIES, sizeof binary, &binary, NULL) == CL_SUCCESS)
        return binary;
    free(binary);
    return NULL;
}

/* Replaces the first build, which must never run. */
static bool build_rewrite(const struct device *device, const struct binary_rewrite *rewrite,
                          struct build *build, struct gpufuse_error *error) {
    struct build first = *build;
    *build = (struct build){.binary = allocate(first.size + rewrite->extra_bytes, 1, error)};
    if (first.binary && build->binary &&
        (build->size = rewrite->apply(first.binary, first.size, build->binary)))
        build->handle = build_from_binary(device, build->binary, build->size);
    if (build->binary && !build->handle) {
        error_set(error, GPUFUSE_ERROR_DEVICE, "the driver refused the kernel as rewritten for %s",
                  rewrite->purpose);
        build_free(build);
    }
    build_free(&first);
    return build->handle != NULL;
}

bool build_from_source(const struct device *device, const char *name, const char *source,
                       struct build *build, struct gpufuse_error *error) {
    *build = (struct build){.handle = compile(device, name, source, error)};
    if (!build->handle)
        return false;
    build->binary = read_binary(build->handle, &build->size);
    build->files = pocl_files_hold(device->pocl, build->binary, build->size);
    const struct binary_rewrite *rewrite = device->target.family->rewrite;
    return !rewrite || !strstr(source, rewrite->marker) ||
           build_rewrite(device, rewrite, build, error);
}

bool build_load(const struct device *device, struct build *build) {
    build->files = pocl_files_hold(device->pocl, build->binary, build->size);
    build->handle = build->binary ? build_from_binary(device, build->binary, build->size) : NULL;
    if (!build->handle)
        build_free(build);
    return build->handle != NULL;
}

void build_warm_up(const struct device *device) {
    cl_program handle = compile(device, "warm", BUILD_WARM_UP_SOURCE, NULL);
    if (handle)
        clReleaseProgram(handle);
}

void build_free(struct build *build) {
    if (build->handle)
        clReleaseProgram(build->handle);
    pocl_files_release(build->files);
    free(build->binary);
    *build = (struct build){0};
}
