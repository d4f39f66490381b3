/* The parts of graph_read: load.c reads the workload's outline, attributes.c an operation's
 * attributes, and signature.c its operands and their types. */
#pragma once

#include "daemon/graph/support/dictionary.h"
#include "daemon/graph/workload/document.h"

struct loader {
    struct arena *arena;
    struct graph *graph;
    const msgpack_object *workload;
    const struct operator_table *table;
    size_t max_operations;
    struct map names;                /* to values */
    struct attribute_rules **parsed; /* for each operator, once it has been met */

    /* What is being read, to say so if that fails. */
    const char *place;
    struct operation *operation;
};

/* `name` is NULL for an inline value. */
struct graph_value *loader_define(struct loader *loader, const char *name, enum gpufuse_dtype dtype,
                                  enum value_origin origin);
struct graph_value *loader_use(struct loader *loader, const msgpack_object *name);

/* `given` may be NULL. */
void attributes_load(struct loader *loader, struct operation *operation,
                     const msgpack_object *given);
void operands_load(struct loader *loader, struct operation *operation, msgpack_object_array inputs,
                   msgpack_object_array outputs);
