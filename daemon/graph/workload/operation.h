/* A loaded graph from the inside: values, and the operations that read and define them. */
#pragma once

#include "daemon/graph/sizes/layout.h"
#include "daemon/graph/workload/graph.h"
#include "proto/dtype.h"

struct builder;
struct host_call;

enum control_flow { CONTROL_NONE, CONTROL_IF, CONTROL_LOOP, CONTROL_SCAN };

/* A row of operators.def. */
struct operator_rule {
    const char *name;
    const char *signature;
    unsigned types; /* a bit for each dtype */
    const char *attributes;
    void (*lower)(struct builder *builder);
    const char *formula;
    enum control_flow control;
    /* For one that chooses by a mask, its last input: the lowering of its first half. */
    void (*count)(struct builder *builder);
    void (*on_host)(struct host_call *call); /* in place of a lowering */
};

struct operator_table {
    const struct operator_rule *rules;
    const char *const *names; /* of the rules, in their order */
    size_t count;
};

/* A tensor written in the workload. */
struct inline_tensor {
    enum gpufuse_dtype dtype;
    struct gpufuse_shape shape;
    const void *data;
};

enum value_origin { VALUE_INPUT, VALUE_CONSTANT, VALUE_INLINE, VALUE_RESULT, VALUE_PARAMETER };

struct graph_value {
    size_t id;
    const char *name; /* NULL if inline */
    enum gpufuse_dtype dtype;
    enum value_origin origin;
    size_t port;                      /* of an input or a constant */
    struct inline_tensor contents;    /* if inline; f32 where a number stands beside a half type. A
                                         packed port has its shape here */
    const struct operation *producer; /* of a result */
    size_t readers;                   /* of its elements: operands, and outputs */
    const struct graph_block *block;  /* that defines it */
    const struct operation *counter;  /* the last that counted what it chooses, as a mask */
    bool sets_shape;
    size_t slot; /* where a script keeps it; 0 if none does */
};

#define MAX_BLOCK_DEPTH 32

/* The operations of a workload, of a subgraph or of a stage, in order. */
struct graph_block {
    int depth;
    struct operation **operations;
    size_t operation_count;
    struct graph_value **parameters, **results; /* of a subgraph */
    size_t parameter_count, result_count;
};

enum attribute_kind {
    ATTRIBUTE_INT,
    ATTRIBUTE_REAL,
    ATTRIBUTE_INTS,
    ATTRIBUTE_REALS,
    ATTRIBUTE_CHOICE,
    ATTRIBUTE_TYPE,
    ATTRIBUTE_GRAPH,
    ATTRIBUTE_TEXT,
    ATTRIBUTE_TENSOR,
};

struct attribute {
    const char *name;
    enum attribute_kind kind;
    bool present; /* given, or it has a default */
    bool required;
    const char *choices; /* "a|b|c" */
    const char *text;
    union element value;         /* a number, a dtype, or the place of a choice among its like */
    struct inline_tensor tensor; /* a tensor, or a list as one of i64 or f32 */
    const char *subgraph;        /* its name */
};

struct operation {
    const struct operator_rule *rule;
    size_t index;                           /* its place in the workload */
    size_t id;                              /* greater than those of all that it reads */
    const char *name;                       /* its own, or its first output's */
    struct graph_value **inputs, **outputs; /* NULL where an optional one is left out */
    size_t input_count, output_count;
    const struct attribute *attributes;
    size_t attribute_count;
    bool sets_shape; /* some result does, so it is folded when planning */

    struct graph_block *blocks[2]; /* the branches of an If, or a loop's body */
    struct graph_value **captures; /* what it reads besides its inputs */
    size_t capture_count;
    size_t carried_count; /* of a loop */
};

/* Its inputs, which may be NULL, and then its captures. */
static inline size_t operation_read_count(const struct operation *operation) {
    return operation->input_count + operation->capture_count;
}

static inline struct graph_value *operation_read(const struct operation *operation, size_t place) {
    return place < operation->input_count ? operation->inputs[place]
                                          : operation->captures[place - operation->input_count];
}

/* A Loop's inputs and parameters start with a count and a condition, and its body's results with a
 * condition; a Scan has none of these. Then come the values that are carried from turn to turn, and
 * last those that are scanned or stacked. These two say where the carried ones start. */
static inline size_t loop_first_parameter(const struct operation *loop) {
    return loop->rule->control == CONTROL_LOOP ? 2 : 0;
}

static inline size_t loop_first_result(const struct operation *loop) {
    return loop->rule->control == CONTROL_LOOP ? 1 : 0;
}

/* An entry of a list of integers; 0 if the attribute is left out. */
int64_t operation_attribute_entry(const struct operation *operation, const char *name,
                                  size_t place);

/* The signature's letter, in upper case, for an input. */
char operation_input_letter(const struct operation *operation, size_t input);

/* NULL if the operator has no such attribute, or it was left out and has no default. */
const struct attribute *operation_attribute(const struct operation *operation, const char *name);

/* Puts "operator 3 (Add 'name')" before an error's sentence. */
void operation_blame(const struct operation *operation, struct gpufuse_error *error);

/* Reads digits, with an optional sign and point, whatever the locale. */
double decimal_parse(const char **text);
