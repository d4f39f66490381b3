/* Some nodes of an outline as a model of their own, which the importer translates and the daemon
 * loads. Its inputs are what they read from outside, and its outputs what others read of theirs. */
#pragma once

#include "client/provider/link.h"
#include "client/provider/outline.h"

struct excerpt {
    struct outline *outline;
    struct outline_node **nodes; /* in an order that can run */
    size_t node_count;
    /* The load only asks whether they can run. So large constants stand as inputs, and are neither
     * copied nor hashed. */
    bool is_trial;
    /* NULL, or a tensor for each input of an earlier load, whose shapes they did not fit. The
     * inputs then take these ranks, and no two axes need be equal. */
    const struct host_tensor *misfits;
};

/* One at a time for each outline. */
struct gpufuse_workload *excerpt_load(const struct excerpt *excerpt, const struct link *link,
                                      struct gpufuse_error *error);
