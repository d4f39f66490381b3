/* What the fuzz targets share. Beyond not crashing, each holds its parser to a promise. */
#pragma once

#include "proto/view.h"

#include <gpufuse/import.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static inline void require(bool holds, const char *promise) {
    if (holds)
        return;
    fprintf(stderr, "broken: %s\n", promise);
    abort();
}

/* `error` must have started zeroed. Returns `done`. */
static inline bool explained(bool done, const struct gpufuse_error *error) {
    require(done || (error->code != GPUFUSE_OK && error->message[0]), "a refusal has a sentence");
    return done;
}

/* Reads every byte, so that AddressSanitizer sees an array that claims more than it has. */
static inline void check_array(const struct gpufuse_array *array) {
    uint64_t size;
    require(view_dense_bytes(array->dtype, &array->shape, &size, NULL) && size == array->size,
            "an array's size is that of its shape");
    for (size_t i = 0; i < array->size; i++)
        (void)((const volatile char *)array->data)[i];
}
