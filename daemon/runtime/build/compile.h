/* The driver's compiler: from a source or a binary to a program. */
#pragma once

#include "daemon/runtime/device/device.h"

struct build {
    cl_program handle;
    unsigned char *binary; /* for the owner to free; NULL if the driver gives none */
    size_t size;
};

/* Leaves nothing on failure, and logs the compiler's complaints under `name`. */
bool build_from_source(const struct device *device, const char *name, const char *source,
                       struct build *build, struct gpufuse_error *error);

/* NULL if the driver refuses it. */
cl_program build_from_binary(const struct device *device, const unsigned char *binary, size_t size);

/* A driver's first build loads its compiler, and takes several times as long as the later ones. */
void build_warm_up(const struct device *device);

void build_free(struct build *build);
