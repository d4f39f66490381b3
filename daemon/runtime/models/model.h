/* A model is a loaded workload: its graph, and its constants as weights. It never changes. */
#pragma once

#include "daemon/runtime/models/engine.h"

struct model {
    atomic_size_t references;
    atomic_size_t readers; /* can only plan; the references together count as one */
    const struct engine *engine;
    struct account *owner; /* pays for its constants and its prepared buffers */
    struct graph *graph;
    struct weight **weights; /* one for each constant */
    void **shape_constants;  /* host copies of those that set a shape */
    struct task freeing;
};

/* Blocks. Takes the graph, even on failure. `contents` has the elements of each constant. */
struct model *model_create(const struct engine *engine, struct account *owner, struct graph *graph,
                           const void *const *contents, struct gpufuse_error *error);

/* For any thread. Accepts NULL. */
void model_release(struct model *model);
void model_stop_reading(struct model *model);

/* A graph of one operator, for the daemon's own use. It has one or two inputs, whose dimensions are
 * all symbolic. */
struct graph *graph_of_operator(const char *name, size_t input_count, enum gpufuse_dtype dtype,
                                int rank, struct gpufuse_error *error);
