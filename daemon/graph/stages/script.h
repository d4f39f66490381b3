/* A graph that one plan cannot do is cut, when it is loaded, into *stages*: ordinary graphs, whose
 * ports are the values that cross. A *script* says how to run them. It keeps each such value in a
 * slot, and is a list of acts.
 *
 * A graph is cut where a value is read back (knowledge.h), as is the count of an operator that has
 * a `count`; around a `control` operator that cannot be settled or unrolled when planning; and
 * around an operator that works `on_host`. */
#pragma once

#include "daemon/graph/workload/operation.h"

enum destination {
    TO_DEVICE, /* the value's slot */
    TO_HOST,   /* the same, in the host's memory */
    TO_STACK,  /* this turn's place in the loop's output `place` */
    TO_CLIENT, /* the workload's output `place` */
};

/* Where an output of a stage goes. */
struct consignment {
    struct graph_value *value;
    enum destination destination;
    size_t place;
    /* If not 0, the slot of a like tensor that is not needed afterwards, and that the value mostly
     * repeats. */
    size_t donor;
};

struct act {
    /* Either a stage, by its place in the graph's list, with a consignment for each output; */
    size_t stage;
    const struct consignment *consignments;
    /* or an operation, with a script for each of its blocks. Those of its outputs and of their
     * parameters that nothing needs have no slot. The inputs of one on the host are dense there. */
    const struct operation *operation;
    const struct script *scripts[2];
    bool is_counted; /* a loop whose body's condition need not be read */

    /* The slots that are not needed afterwards. */
    size_t *drops, drop_count;
};

/* The workload's own ends with the stage that delivers all its outputs, in their order. */
struct script {
    struct act *acts;
    size_t act_count;
};

/* Marks what sets a shape, and gives the graph its script and stages if it needs any. */
bool graph_cut(struct graph *graph, struct gpufuse_error *error);

/* The place of the stage that the script starts with, which can be planned with nothing run. It
 * fails if the script starts with anything else. */
bool script_first_stage(const struct graph *graph, size_t *stage, struct gpufuse_error *error);

#define MAX_HOST_OPERANDS 8 /* on either side */

/* An operator at work on the host. An input that is left out has no data. It sets every output,
 * from the arena, and gives up if it finds `stop` set. */
struct host_call {
    struct arena *arena;
    const struct operation *operation;
    const struct inline_tensor *in;
    struct inline_tensor *out;
    const atomic_bool *stop;
};

static inline void host_call_check(const struct host_call *call) {
    if (*call->stop)
        arena_fail(call->arena, GPUFUSE_ERROR_CANCELLED, "the job was cancelled");
}
