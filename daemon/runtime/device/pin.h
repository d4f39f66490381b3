/* A pin is host memory that the device reaches at full speed. All zeros is no pin. */
#pragma once

#include "daemon/runtime/device/device.h"

struct pin {
    cl_mem buffer;
    size_t bytes;
    void *pointer; /* copy through this; NULL while it is unmapped */
};

/* Page-locks `host`, or new memory if that is NULL. Slow. */
bool pin_create(const struct device *device, cl_command_queue queue, void *host, size_t bytes,
                struct pin *pin, struct gpufuse_error *error);
/* New memory that kernels use where it lies, if the driver allows that. */
bool pin_create_for_kernels(const struct device *device, cl_command_queue queue, size_t bytes,
                            struct pin *pin, struct gpufuse_error *error);
void pin_free(cl_command_queue queue, struct pin *pin);

/* Kernels may use the buffer only between these two. Neither waits, and the pointer may change. */
cl_int pin_unmap(cl_command_queue queue, struct pin *pin);
cl_int pin_map(cl_command_queue queue, struct pin *pin);
