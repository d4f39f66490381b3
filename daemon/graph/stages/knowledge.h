/* What planning can know of a graph, and so where the graph must be cut.
 *
 * A value is *known* if folding can work it out from shapes, constants and small inputs. Shapes,
 * axes and the condition of an If must be. Where they are not, the value that they come of is *read
 * back*: one stage computes it, and a later one takes it as an input that sets a shape. */
#pragma once

#include "daemon/graph/workload/operation.h"

struct value_facts {
    bool is_known, is_read_back;
    bool is_fixed; /* it comes of constants alone */
    size_t level;  /* the first stage of its block that can have it */
};

struct operation_facts {
    bool is_known, is_fixed;
    bool is_scripted; /* it is in no stage: the script does it, after the stage of its level */
    size_t level;
};

struct knowledge {
    struct graph *graph;
    struct value_facts *values;         /* by id */
    struct operation_facts *operations; /* by id */
    bool needs_script;
};

/* Also marks the values, operations and ports that set a shape. */
struct knowledge knowledge_gather(struct graph *graph);

/* What comes from outside a block is there from its start. */
size_t knowledge_level(const struct knowledge *knowledge, const struct graph_block *block,
                       const struct graph_value *value);

/* The tensor that a scatter makes the value from, which has its type and shape; else NULL. */
const struct graph_value *value_scattered_into(const struct graph_value *value);

/* Whether a loop goes on until its count is reached, whatever its body computes. */
bool loop_is_counted(const struct graph *graph, const struct operation *loop);
/* How many turns a loop takes, if the workload itself shows that; else -1. */
int64_t loop_stated_turns(const struct graph *graph, const struct operation *loop);
