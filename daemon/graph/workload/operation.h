/* A loaded graph from the inside: values, and the operations that read and define them. */
#pragma once

#include "daemon/graph/sizes/layout.h"
#include "daemon/graph/workload/graph.h"
#include "proto/dtype.h"

struct builder;

/* A row of operators.def. */
struct operator_rule {
    const char *name;
    const char *signature;
    unsigned types; /* a bit for each dtype */
    const char *attributes;
    void (*lower)(struct builder *builder);
    const char *formula;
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

enum value_origin { VALUE_INPUT, VALUE_CONSTANT, VALUE_INLINE, VALUE_RESULT };

struct graph_value {
    size_t id;
    const char *name; /* NULL if inline */
    enum gpufuse_dtype dtype;
    enum value_origin origin;
    size_t port;                      /* of an input or a constant */
    struct inline_tensor contents;    /* if inline; f32 where a number stands beside a half type */
    const struct operation *producer; /* of a result */
    size_t readers;                   /* of its elements: operands, and outputs */
    bool sets_shape;
};

enum attribute_kind {
    ATTRIBUTE_INT,
    ATTRIBUTE_REAL,
    ATTRIBUTE_INTS,
    ATTRIBUTE_REALS,
    ATTRIBUTE_CHOICE,
    ATTRIBUTE_TYPE,
    ATTRIBUTE_TENSOR,
};

struct attribute {
    const char *name;
    enum attribute_kind kind;
    bool present; /* given, or it has a default */
    bool required;
    const char *choices;         /* "a|b|c" */
    union element value;         /* a number, a dtype, or the place of a choice among its like */
    struct inline_tensor tensor; /* a tensor, or a list as one of i64 or f32 */
};

struct operation {
    const struct operator_rule *rule;
    size_t index;
    const char *name;                       /* its own, or its first output's */
    struct graph_value **inputs, **outputs; /* NULL where an optional one is left out */
    size_t input_count, output_count;
    const struct attribute *attributes;
    size_t attribute_count;
    bool sets_shape; /* some result does */
};

/* The signature's letter, in upper case, for an input. */
char operation_input_letter(const struct operation *operation, size_t input);

/* NULL if the operator has no such attribute, or it was left out and has no default. */
const struct attribute *operation_attribute(const struct operation *operation, const char *name);

/* Puts "operator 3 (Add 'name')" before an error's sentence. */
void operation_blame(const struct operation *operation, struct gpufuse_error *error);

/* Reads digits, with an optional sign and point, whatever the locale. */
double decimal_parse(const char **text);
