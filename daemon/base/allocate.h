/* Host memory, with running out of it reported like any other error. */
#pragma once

#include "proto/error.h"

#include <stdlib.h>

#define KIB UINT64_C(1024)
#define MIB (KIB * KIB)
#define GIB (KIB * MIB)

/* Zeroed. NULL only on failure, even for a count of 0. */
static inline void *allocate(size_t count, size_t size, struct gpufuse_error *error) {
    void *memory = calloc(count ? count : 1, size);
    if (!memory)
        error_out_of_memory(error);
    return memory;
}
