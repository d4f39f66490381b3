/* Plans made ahead, for ranges of a workload's dimensions. A range falls into a few classes
 * (fusion/classes.c). Each combination of classes is planned in turn, at its largest sizes and at
 * its smallest, unless a plan suits those already; and then for batches. */
#pragma once

#include "daemon/server/objects/planning.h"
#include "daemon/server/requests/call.h"

#define MAX_RANGES 64

struct range_walk {
    struct workload *workload;
    struct client *client;
    struct gpufuse_error *error; /* gets a code if the walk fails */
    void (*done)(struct range_walk *walk);

    /* Private. */
    struct range *ranges;
    struct graph_dimension *dimensions;
    struct gpufuse_shape *shapes;
    struct binding *inputs;
    size_t range_count, combination_count, visit_count, next_visit;
    bool has_plan;
    struct plan_request request;
    struct planning planning;
};

/* Reads the call's "ranges", if it has any. */
bool range_walk_read(struct range_walk *walk, const struct call *call, struct gpufuse_error *error);
/* Sizes that the graph refuses are passed over, unless all are. `done` may be called at once. */
void range_walk_go_on(struct range_walk *walk);
void range_walk_clear(struct range_walk *walk);
