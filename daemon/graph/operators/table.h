/* What the rest of the daemon asks of the operators: to check a workload against their table, and
 * to work out the shapes of its results. */
#pragma once

#include "daemon/graph/workload/graph.h"

/* Copies what it keeps, so `workload` may be freed afterwards. NULL on failure. */
struct graph *graph_load(const msgpack_object *workload, size_t max_operations,
                         struct gpufuse_error *error);

/* The shape of every output, given each input's type and shape. `constants` holds the host elements
 * of each constant that sets_shape and has no data of its own; it may be NULL if there is none. */
bool graph_output_shapes(const struct graph *graph, const struct binding *inputs,
                         const void *const *constants, struct gpufuse_shape *shapes,
                         struct gpufuse_error *error);
