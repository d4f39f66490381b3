/* The parts of graph_read: load.c reads the workload's outline, attributes.c an operation's
 * attributes, signature.c its operands and their types, and subgraphs.c its branches or body. */
#pragma once

#include "daemon/graph/support/dictionary.h"
#include "daemon/graph/workload/document.h"

/* A subgraph's name hides any that is the same outside it, until the subgraph ends. */
struct hiding {
    void **slot, *hidden;
};

struct loader {
    struct arena *arena;
    struct graph *graph;
    const msgpack_object *workload;
    const struct operator_table *table;
    size_t max_operations;
    struct map names;                /* to values */
    struct attribute_rules **parsed; /* for each operator, once it has been met */
    struct map subgraphs;            /* by name; see subgraphs.c */
    struct graph_block *block;       /* that is being read */
    struct hiding *hidings;
    size_t hiding_count;
    size_t operations_read, last_id;

    /* What is being read, to say so if that fails. */
    const char *place;
    struct operation *operation;
};

/* `name` is NULL for an inline value. */
struct graph_value *loader_define(struct loader *loader, const char *name, enum gpufuse_dtype dtype,
                                  enum value_origin origin);
struct graph_value *loader_use(struct loader *loader, const msgpack_object *name);

/* Into the block at hand. `list` may be NULL. */
void loader_read_operations(struct loader *loader, const msgpack_object *list);

/* Lists the workload's subgraphs, and returns how many operations they have. */
size_t subgraphs_index(struct loader *loader);
/* Once its inputs are loaded. Returns a value of the right type for each output. */
struct graph_value *const *subgraphs_load(struct loader *loader, struct operation *operation);
void subgraphs_check_use(struct loader *loader);

/* `given` may be NULL. */
void attributes_load(struct loader *loader, struct operation *operation,
                     const msgpack_object *given);
void operands_load(struct loader *loader, struct operation *operation, msgpack_object_array inputs,
                   msgpack_object_array outputs);
