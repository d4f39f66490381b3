/* Times each run unit of an executable by itself, on made-up values and from a cold cache, and sets
 * that against what the device can do: the rate of a copy, which is measured, and of its
 * arithmetic, which follows from its clock. */
#pragma once

#include "daemon/kernels/explain.h"
#include "daemon/runtime/models/executable.h"

/* Blocks. An entry for each unit of the plan, to be freed; NULL on failure. */
struct unit_timing *profile_take(const struct executable *executable, struct stream *stream,
                                 struct quota *quota, struct gpufuse_error *error);
