/* A workload, validated: every name resolved, every operator's arity, attributes and types checked.
 * Shapes are checked later, once a job has set the symbolic dimensions.
 *
 * A graph never changes after graph_load, so any number of threads may plan from it at once. */
#pragma once

#include <gpufuse/types.h>
#include <msgpack.h>
#include <stdatomic.h>
#include <stdbool.h>

/* An input, a named constant or an output. */
struct graph_port {
    const char *name;
    enum gpufuse_dtype dtype;
    /* As declared; unset for outputs. Where `symbols` names an axis, its dimension here is -1. */
    struct gpufuse_shape shape;
    const char *symbols[GPUFUSE_MAX_RANK];
    /* A constant's dense elements, if the workload carries them. NULL: it is bound at load. */
    const void *data;
    /* Its elements decide a shape or an axis, so planning needs them on the host. */
    bool sets_shape;
    bool is_packed;       /* its value has a 4-bit type, and it is the vector of the bytes */
    bool takes_any_shape; /* of a stage: `shape` is unset, and every dimension is free */
    bool is_read_back;    /* of a stage: the data decided its elements, which set a shape */
    bool may_disagree;    /* on a symbol's size: only branches read it, so it may be a dummy */

    const struct graph_value *value; /* private to the compiler; unset for outputs */
};

enum precision { PRECISION_FULL, PRECISION_TF32, PRECISION_F16 };

struct graph {
    struct graph_port *inputs, *constants, *outputs;
    size_t input_count, constant_count, output_count, operation_count;
    enum precision precision;
    bool fuse, reproducible;
    bool uses_f64;

    /* If one plan cannot do it all: what runs in its place (graph/stages/script.h). Else NULL. */
    const struct script *script;
    struct graph **stages;
    size_t stage_count, slot_count;
    int64_t element_limit; /* of each result, if it is not 0; to be set before any planning */

    /* Private to the compiler. */
    struct arena *arena;
    struct graph *whole;   /* itself, or the graph that it is a stage of */
    atomic_size_t holders; /* of a whole one */
    struct graph_block *body;
    struct operation *operations; /* the subgraphs' follow the workload's own */
    struct graph_value **values;
    size_t value_count;
    struct graph_value **results; /* one for each output */
};

struct operator_table;

/* graph_load, for the operators of `table`, whose rules must outlive the graph. */
struct graph *graph_read(const msgpack_object *workload, const struct operator_table *table,
                         size_t max_operations, struct gpufuse_error *error);
/* A graph and its stages last until it, and each stage that was retained, have been freed. */
struct graph *graph_retain(struct graph *graph);
void graph_free(struct graph *graph);

struct graph_dimension {
    const char *symbol;
    int64_t size;
};

/* The shape of every input, given a size for every symbol. Missing and unknown ones are errors. */
bool graph_input_shapes(const struct graph *graph, const struct graph_dimension *dimensions,
                        size_t dimension_count, struct gpufuse_shape *shapes,
                        struct gpufuse_error *error);

/* What planning may know of the tensor that a job binds to a port. Equal bindings give equal plans:
 * neither the tensor's identity nor its offset is part of one. */
struct binding {
    enum gpufuse_dtype dtype;
    struct gpufuse_shape shape;
    bool strided;                      /* false: dense and row-major, and `strides` is unread */
    int64_t strides[GPUFUSE_MAX_RANK]; /* in elements; may be negative, or zero for an input */
    bool unaligned;                    /* the first element is not on a 16-byte boundary */
    const void *elements;              /* dense, on the host; read only if the port sets_shape */
    bool is_unbound;                   /* an output that will be dense, whatever shape it needs */
    /* A hint, which may change the plan: a bit for each axis that the stage before did not know to
     * be a multiple of anything. */
    unsigned loose_axes;

    /* Of a state's tensors. A dense one lies in memory as if `row_axis` were its first. */
    bool is_carried, grows;
    int row_axis;
    size_t carries_on; /* of an output: the input that it will be in the next job */
};

/* Whether the types and shapes are those declared, and agree on each symbol. */
bool graph_check_inputs(const struct graph *graph, const struct binding *inputs,
                        struct gpufuse_error *error);
