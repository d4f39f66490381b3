/* The one OpenCL device of a daemon: choosing it, reading what the compiler needs to know of it,
 * and its context. Only calls of OpenCL 1.2 are made, here and in the rest of the runtime. */
#pragma once

#define CL_TARGET_OPENCL_VERSION 120

#include "daemon/base/key.h"
#include "daemon/fusion/target.h"
#include "daemon/runtime/device/pocl.h"

#include <CL/cl.h>

struct device {
    cl_platform_id platform;
    cl_device_id id;
    cl_context context;
    struct pocl *pocl; /* NULL for any other driver */
    char name[256], driver[512];
    char options[128]; /* for every build */
    struct target target;
    uint64_t memory_bytes, cache_bytes;
    double megahertz;
    bool is_cpu;        /* it computes on the cores that the daemon's threads run on */
    bool shares_memory; /* kernels can work in the host's memory, with no copy */
    bool is_intels_cpu; /* its runtime for x86, whoever made the processor */
    bool is_simulator;  /* Oclgrind, which takes one build at a time */
};

static inline bool device_uses_host_cores(const struct device *device) {
    return device->is_cpu || device->is_simulator;
}

/* `selector` is as for --device, and `target` the name of a record whose style of kernel is to be
 * used in place of the device's own. Either may be NULL. The device starts as zeros, and is to be
 * closed even if opening fails. */
bool device_open(struct device *device, const char *selector, const char *target,
                 struct gpufuse_error *error);
void device_close(struct device *device);

/* Starts a key for something that holds only for this device and driver. */
void device_start_key(const struct device *device, struct hasher *hasher, const char *purpose);

/* Whether `status` is success. If not, the error says that `what` failed, and how. */
bool driver_check(cl_int status, const char *what, struct gpufuse_error *error);
