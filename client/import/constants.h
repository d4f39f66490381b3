/* Takes constants out of a workload, so that they travel in shared memory and not in the message:
 * those that name a file, which the daemon never opens, and those with much data. */
#pragma once

#include "client/import/imported.h"

/* The entries of a workload's "constants"; none if that is missing or is not a list. */
msgpack_object_array constants_list(const msgpack_object *tree);

/* Takes out of the tree each constant that names a `file` or carries much `data`. */
bool constants_extract(struct gpufuse_import *import, const char *directory,
                       struct gpufuse_error *error);

/* The type, shape and size that it declares; false if they make no sense. */
bool constant_describe(const msgpack_object *constant, struct gpufuse_array *array);
/* Makes an array of a 4-bit type the vector of its bytes, and leaves any other alone. */
void array_bind_as_bytes(struct gpufuse_array *array);
