#include "daemon/runtime/device/device.h"

#include "daemon/base/allocate.h"
#include "daemon/base/log.h"
#include "daemon/kernels/targets/targets.h"
#include "daemon/runtime/device/catalogue.h"

#include <CL/cl_ext.h>
#include <stdio.h>
#include <string.h>

#define STATUS(name)                                                                               \
    { name, #name }

static const char *status_name(cl_int status) {
    static const struct {
        cl_int status;
        const char *name;
    } names[] = {
        STATUS(CL_DEVICE_NOT_AVAILABLE),
        STATUS(CL_MEM_OBJECT_ALLOCATION_FAILURE),
        STATUS(CL_OUT_OF_RESOURCES),
        STATUS(CL_OUT_OF_HOST_MEMORY),
        STATUS(CL_BUILD_PROGRAM_FAILURE),
        STATUS(CL_MAP_FAILURE),
        STATUS(CL_EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST),
        STATUS(CL_INVALID_VALUE),
        STATUS(CL_INVALID_COMMAND_QUEUE),
        STATUS(CL_INVALID_BINARY),
        STATUS(CL_INVALID_ARG_SIZE),
        STATUS(CL_INVALID_KERNEL_ARGS),
        STATUS(CL_INVALID_WORK_GROUP_SIZE),
        STATUS(CL_INVALID_BUFFER_SIZE),
    };
    for (size_t i = 0; i < sizeof names / sizeof *names; i++)
        if (names[i].status == status)
            return names[i].name;
    return "an error";
}

bool driver_check(cl_int status, const char *what, struct gpufuse_error *error) {
    if (status == CL_SUCCESS)
        return true;
    bool memory = status == CL_MEM_OBJECT_ALLOCATION_FAILURE || status == CL_OUT_OF_HOST_MEMORY;
    return error_set(error, memory ? GPUFUSE_ERROR_MEMORY : GPUFUSE_ERROR_DEVICE,
                     "%s failed: the driver reports %s (%d)", what, status_name(status), status);
}

static int device_group_limit(cl_device_id id) {
    size_t sizes[16] = {1};
    clGetDeviceInfo(id, CL_DEVICE_MAX_WORK_ITEM_SIZES, sizeof sizes, sizes, NULL);
    size_t total = device_number(id, CL_DEVICE_MAX_WORK_GROUP_SIZE);
    return (int)(sizes[0] < total ? sizes[0] : total);
}

/* The OpenCL C that has the subgroup functions; NULL if the device lacks either. A device of 3.0 or
 * later names only its last fully compatible language, which is often 1.2. */
static const char *subgroups_standard(cl_device_id id) {
    char version[256], language[256];
    device_text(id, CL_DEVICE_VERSION, version, sizeof version);
    device_text(id, CL_DEVICE_OPENCL_C_VERSION, language, sizeof language);
    bool has_intels = device_has_extension(id, "cl_intel_subgroups");
    if (!has_intels && !device_has_extension(id, "cl_khr_subgroups"))
        return NULL;
    if (strverscmp(version, "OpenCL 3") >= 0)
        return "3.0";
    if (strverscmp(language, "OpenCL C 2") >= 0)
        return "2.0";
    return has_intels ? "1.2" : NULL;
}

/* Intel's runtime never reports it, but uses the processor's. */
static bool device_has_fma(const struct device *device) {
#ifdef __x86_64__
    if (device->is_intels_cpu)
        return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#endif
    return device_number(device->id, CL_DEVICE_SINGLE_FP_CONFIG) & CL_FP_FMA;
}

static void device_read_target(struct device *device) {
    cl_device_id id = device->id;
    struct target *target = &device->target;
    *target = (struct target){
        .compute_units = (int)device_number(id, CL_DEVICE_MAX_COMPUTE_UNITS),
        .float_lanes = (int)device_number(id, CL_DEVICE_NATIVE_VECTOR_WIDTH_FLOAT),
        .max_work_group = device_group_limit(id),
        .local_bytes = device_number(id, CL_DEVICE_LOCAL_MEM_SIZE),
        .argument_bytes = device_number(id, CL_DEVICE_MAX_PARAMETER_SIZE),
        .max_buffer_bytes = device_number(id, CL_DEVICE_MAX_MEM_ALLOC_SIZE),
        .emulates_fma = !device_has_fma(device),
        .has_f64 = device_has_extension(id, "cl_khr_fp64"),
        .has_long_atomics = device_has_extension(id, "cl_khr_int64_base_atomics"),
        .has_subgroups = subgroups_standard(id) != NULL,
    };
    device->megahertz = (double)device_number(id, CL_DEVICE_MAX_CLOCK_FREQUENCY);
    if (device_has_extension(id, "cl_nv_device_attribute_query"))
        target->generation = (int)(10 * device_number(id, CL_DEVICE_COMPUTE_CAPABILITY_MAJOR_NV) +
                                   device_number(id, CL_DEVICE_COMPUTE_CAPABILITY_MINOR_NV));
    struct identity identity = {.name = device->name,
                                .vendor = (uint32_t)device_number(id, CL_DEVICE_VENDOR_ID),
                                .is_cpu = device->is_cpu};
    target_recognise(target, &identity);
}

#define AT_MOST(limit, other) ((limit) = (other) < (limit) ? (other) : (limit))

static bool device_imitate(struct device *device, const char *name, struct target named,
                           struct gpufuse_error *error) {
    struct target *own = &device->target;
    if (named.generation > (named.family == own->family ? own->generation : 0))
        return error_set(error, GPUFUSE_ERROR_UNSUPPORTED, "%s cannot run kernels for %s",
                         device->name, name);
    AT_MOST(named.max_work_group, own->max_work_group);
    AT_MOST(named.local_bytes, own->local_bytes);
    AT_MOST(named.argument_bytes, own->argument_bytes);
    AT_MOST(named.tile_bytes, own->tile_bytes);
    AT_MOST(named.matrix, own->matrix);
    named.max_buffer_bytes = own->max_buffer_bytes;
    named.cuts_loops = own->cuts_loops;
    named.has_long_atomics &= own->has_long_atomics;
    named.never_starves |= device->is_cpu && !own->cuts_loops;
    /* PoCL takes minutes over barriers in a switch, and gets them wrong. */
    named.has_convoys |=
        named.never_starves && !named.family->lone_teams && !device->pocl && !device->is_simulator;
    named.has_f64 = own->has_f64;
    named.emulates_fma = own->emulates_fma;
    named.has_subgroups = own->has_subgroups;
    *own = named;
    return true;
}

static void device_choose_options(struct device *device) {
    const char *standard = device->target.has_subgroups ? subgroups_standard(device->id) : "1.2";
    uint64_t arithmetic = device_number(device->id, CL_DEVICE_SINGLE_FP_CONFIG);
    snprintf(device->options, sizeof device->options, "-cl-std=CL%s%s%s", standard,
             device->pocl ? " -w" : "", /* or it logs a warning about each wide vector's ABI */
             arithmetic & CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT
                 ? " -cl-fp32-correctly-rounded-divide-sqrt"
                 : "");
}

static void device_describe(struct device *device) {
    char version[128], platform_version[256] = "", vendor[256] = "";
    device_text(device->id, CL_DEVICE_NAME, device->name, sizeof device->name);
    device_text(device->id, CL_DRIVER_VERSION, version, sizeof version);
    clGetPlatformInfo(device->platform, CL_PLATFORM_VERSION, sizeof platform_version,
                      platform_version, NULL);
    snprintf(device->driver, sizeof device->driver, "%s, %s", version, platform_version);
    uint64_t type = device_number(device->id, CL_DEVICE_TYPE);
    device->is_cpu = (type & CL_DEVICE_TYPE_CPU) && !(type & CL_DEVICE_TYPE_GPU);
    clGetPlatformInfo(device->platform, CL_PLATFORM_VENDOR, sizeof vendor, vendor, NULL);
    device->is_intels_cpu = device->is_cpu && strstr(vendor, "Intel");
    device->is_simulator = strstr(device->name, "Oclgrind") != NULL;
    device->memory_bytes = device_number(device->id, CL_DEVICE_GLOBAL_MEM_SIZE);
    if (!strcasestr(platform_version, "PoCL")) {
        pocl_free(device->pocl);
        device->pocl = NULL;
    }
    device->cache_bytes = device_number(device->id, CL_DEVICE_GLOBAL_MEM_CACHE_SIZE);
}

/* A driver may keep a copy of a CL_MEM_USE_HOST_PTR buffer, so try whether this one does. */
static bool device_works_in_place(const struct device *device) {
    _Alignas(4096) cl_uint words[1024] = {0};
    cl_command_queue queue = clCreateCommandQueue(device->context, device->id, 0, NULL);
    if (!queue)
        return false;
    cl_mem buffer = clCreateBuffer(device->context, CL_MEM_USE_HOST_PTR, sizeof words, words, NULL);
    bool in_place = buffer != NULL;
    for (cl_uint round = 1; in_place && round <= 2; round++) {
        words[0] = round;
        cl_int status = clEnqueueCopyBuffer(queue, buffer, buffer, 0, 4, 4, 0, NULL, NULL);
        in_place = clFinish(queue) == CL_SUCCESS && status == CL_SUCCESS && words[1] == round;
    }
    if (buffer)
        clReleaseMemObject(buffer);
    clReleaseCommandQueue(queue);
    return in_place;
}

static void CL_CALLBACK driver_speaks(const char *message, const void *detail, size_t size,
                                      void *context) {
    (void)detail, (void)size, (void)context;
    log_write(LOG_WARNING, "the driver says: %s", message);
}

bool device_open(struct device *device, const char *selector, const char *target,
                 struct gpufuse_error *error) {
    struct target named;
    if (target && !target_named(target, &named, error))
        return false;
    bool has_teams = target && !named.family->lone_teams;
    if (!(device->pocl = pocl_prepare(has_teams, error)) ||
        !catalogue_select(selector, &device->platform, &device->id, error))
        return false;
    device_describe(device);
    device_read_target(device);
    if (target && !device_imitate(device, target, named, error))
        return false;
    device->target.has_subgroups &= !device->target.family->lone_teams;
    device_choose_options(device);

    cl_int status;
    cl_context_properties properties[] = {CL_CONTEXT_PLATFORM,
                                          (cl_context_properties)device->platform, 0};
    device->context = clCreateContext(properties, 1, &device->id, driver_speaks, NULL, &status);
    if (!driver_check(status, "opening the device", error))
        return false;
    device->shares_memory =
        device->is_cpu && device->target.family->shares_memory && device_works_in_place(device);
    return true;
}

void device_close(struct device *device) {
    if (device->context)
        clReleaseContext(device->context);
    pocl_free(device->pocl);
}

void device_start_key(const struct device *device, struct hasher *hasher, const char *purpose) {
    hasher_start(hasher, purpose);
    hasher_add_text(hasher, device->name);
    hasher_add_text(hasher, device->driver);
    hasher_add_text(hasher, device->options);
}
