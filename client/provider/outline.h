/* Our own copy of a graph that the runtime shows us for the length of one call: its nodes as ONNX's
 * messages, in an order that can run, and the values between them. */
#pragma once

#include "client/provider/attribute.h"

struct outline_value {
    char *name;
    ONNXType kind;
    ONNXTensorElementDataType type;
    /* What the runtime has inferred or been told, which a run may belie. An axis that is not fixed
     * is -1. An unknown rank shows as 0. */
    size_t rank;
    int64_t *dims;
    char **symbols;
    Onnx__TensorProto *constant;
    struct outline_node *producer;
    size_t reader_count; /* the graph's outputs count as readers */
    struct {             /* for excerpt.c */
        size_t number, reader_count;
        bool is_made, is_needed;
    } excerpt;
};

struct outline_node {
    Onnx__NodeProto message;
    const OrtNode *source;
    /* Skipped ones are left out. `reads` has what its subgraphs read, too. */
    struct outline_value **reads, **writes;
    size_t read_count, write_count;
    const char *obstacle; /* why it cannot be ours, if that is known */
    bool is_assigned;     /* to a provider, already */
    bool needs_weights;   /* it is refused unless its large constants are constants */
    size_t round;         /* see claim.c */
};

struct outline {
    msgpack_zone zone;
    struct outline_node **nodes;
    size_t node_count;
    Onnx__OperatorSetIdProto **opsets;
    size_t opset_count;
    bool captures; /* it reads values of a graph around it */
    void *values;  /* by name, for tsearch */
    size_t excerpt_count;
};

/* The elements of its large constants last only as long as `graph`. */
struct outline *outline_read(const struct host *host, const OrtGraph *graph,
                             struct gpufuse_error *error);
/* Of a node alone, as if all its results were read, with the opsets of a graph that is near it. */
struct outline *outline_read_node(const struct host *host, const OrtNode *node,
                                  const OrtGraph *near, struct gpufuse_error *error);
void outline_free(struct outline *outline);

/* NULL if it has none of that name. */
struct outline_value *outline_find(const struct outline *outline, const char *name);
/* Gives a constant these elements, which must outlast the outline. Sets `may_differ` unless they
 * are known to be those that it had. */
bool outline_replace_constant(const struct host *host, struct outline *outline,
                              struct outline_value *value, const OrtValue *elements,
                              bool *may_differ, struct gpufuse_error *error);
