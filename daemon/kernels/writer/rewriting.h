/* For those who make a kernel's finished text into a function. */
#pragma once

#include "daemon/kernels/writer/code.h"

/* Only a kernel may declare local memory. Of "local float a[2][3][4]", `inner` is "[3][4]". */
struct local_array {
    const char *type, *name, *inner;
};

struct local_arrays {
    struct text declarations; /* their lines */
    struct local_array *list;
    size_t count;
};

/* Puts the second of each pair in place of the first, up to a pair that begins with NULL. */
const char *text_translate(struct code *code, const char *text, const char *const (*pairs)[2]);

/* Returns the rest of a prologue; NULL if it declares local memory that is no array. */
const char *text_take_local_arrays(struct code *code, const char *prologue,
                                   struct local_arrays *arrays);
