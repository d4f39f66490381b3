/* The driver's compiler: from a source or a binary to a program. */
#pragma once

#include "daemon/runtime/device/device.h"

struct build {
    cl_program handle;
    unsigned char *binary; /* for the owner to free; NULL if the driver gives none */
    size_t size;
    struct pocl_files *files;
};

/* Leaves nothing on failure, and logs the compiler's complaints under `name`. */
bool build_from_source(const struct device *device, const char *name, const char *source,
                       struct build *build, struct gpufuse_error *error);

/* NULL if the driver refuses it. */
cl_program build_from_binary(const struct device *device, const unsigned char *binary, size_t size);

/* Gives a handle to a build that has only a binary. If it has none, or the driver refuses it,
 * nothing is left. */
bool build_load(const struct device *device, struct build *build);

/* A driver's first build loads its compiler, and takes several times as long as the later ones. */
#define BUILD_WARM_UP_SOURCE "kernel void warm(global int *x) { *x = 0; }"
void build_warm_up(const struct device *device);

void build_free(struct build *build);
