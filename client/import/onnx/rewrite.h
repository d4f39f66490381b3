/* An operator on its way into the workload, and the tools with which a rule rewrites it. Where a
 * rule needs a rank or a size, it asks with Shape operators, which the compiler folds away.
 *
 * The json_t that these functions return is borrowed. After a failure it is NULL, which they all
 * take, and the translation is broken. */
#pragma once

#include "client/import/onnx/translation.h"

struct onnx_node {
    struct translation *translation;
    const char *type;
    json_t *operation;
    json_t *in, *out, *attributes; /* the operation's own */
    json_t *sequel;                /* operators that come after it */
    const char *const *words;      /* of the rule being applied, up to a NULL */
};

/* NULL if it is left out. */
json_t *onnx_operand(const struct onnx_node *node, size_t index);
void onnx_operand_set(struct onnx_node *node, size_t index, json_t *value);

json_t *onnx_attribute(const struct onnx_node *node, const char *name);
bool onnx_attribute_is(const struct onnx_node *node, const char *name, const char *text);
/* Removes an integer, and returns it. */
json_int_t onnx_attribute_take(struct onnx_node *node, const char *name, json_int_t fallback);
/* Takes `value`. */
void onnx_attribute_set(struct onnx_node *node, const char *name, json_t *value);

/* "dtype" or "is_zero", if `name` is among the model's weights; else NULL. */
json_t *onnx_weights_fact(const struct onnx_node *node, json_t *name, const char *fact);

/* A name that no other tensor has. The caller owns it. */
json_t *onnx_temporary_name(struct translation *translation);
/* Puts an operator before the node, and returns the name of its result. It takes `attributes`,
 * which may be NULL; the operands are a list in the format of json_pack. */
json_t *onnx_emit(const struct onnx_node *node, const char *type, json_t *attributes,
                  const char *format, ...);
/* Passes a result of the node, unless that is left out, through an operator. `other` is NULL, or
 * that operator's second operand. */
void onnx_follow(struct onnx_node *node, size_t result, const char *type, json_t *attributes,
                 json_t *other);
/* Appends the node and its sequel to the workload. */
void onnx_node_append(struct onnx_node *node);
