/* An imported workload: its tree, the wire form of that tree, and the constants taken out of it. */
#pragma once

#include "client/import/files.h"

struct gpufuse_import {
    msgpack_zone zone; /* holds everything but `wire` */
    msgpack_object tree;
    msgpack_sbuffer wire;
    struct named_array *constants; /* in the order of the tree's "constants" */
    size_t constant_count;
};
