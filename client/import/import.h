/* An imported workload: its tree, the wire form of that tree, and the constants taken out of it. */
#pragma once

#include "client/import/arrays.h"

struct gpufuse_import {
    msgpack_zone zone; /* holds everything but `wire` */
    msgpack_object tree;
    msgpack_sbuffer wire;
    struct named_array *constants; /* in the order of the tree's "constants" */
    size_t constant_count;
};

/* The entries of a workload's "constants"; none if that is missing or is not a list. */
msgpack_object_array constants_list(const msgpack_object *tree);

/* Takes out of the tree each constant that names a `file` or carries much `data`. */
bool constants_extract(struct gpufuse_import *import, const char *directory,
                       struct gpufuse_error *error);
