#include "client/import/onnx/rewrite.h"

json_t *onnx_operand(const struct onnx_node *node, size_t index) {
    json_t *operand = json_array_get(node->in, index);
    return json_is_null(operand) ? NULL : operand;
}

void onnx_operand_set(struct onnx_node *node, size_t index, json_t *value) {
    while (json_array_size(node->in) <= index && json_array_append(node->in, json_null()) == 0)
        continue;
    node->translation->broken |= json_array_set(node->in, index, value) != 0;
}

json_t *onnx_attribute(const struct onnx_node *node, const char *name) {
    return json_object_get(node->attributes, name);
}

bool onnx_attribute_is(const struct onnx_node *node, const char *name, const char *text) {
    const char *value = json_string_value(onnx_attribute(node, name));
    return value && strcmp(value, text) == 0;
}

json_int_t onnx_attribute_take(struct onnx_node *node, const char *name, json_int_t fallback) {
    json_t *given = onnx_attribute(node, name);
    json_int_t value = given ? json_integer_value(given) : fallback;
    json_object_del(node->attributes, name);
    return value;
}

void onnx_attribute_set(struct onnx_node *node, const char *name, json_t *value) {
    translation_set(node->translation, node->attributes, name, value);
}

json_t *onnx_weights_fact(const struct onnx_node *node, json_t *name, const char *fact) {
    return json_object_get(json_object_get(node->translation->weights, json_string_value(name)),
                           fact);
}

json_t *onnx_temporary_name(struct translation *translation) {
    return json_sprintf("gpufuse:%zu", translation->temporary_count++);
}

/* Takes all three. */
static json_t *operation_new(const char *type, json_t *operands, json_t *result,
                             json_t *attributes) {
    return json_pack("{s:s, s:o, s:[o], s:o*}", "op", type, "in", operands, "out", result, "attrs",
                     attributes);
}

json_t *onnx_emit(const struct onnx_node *node, const char *type, json_t *attributes,
                  const char *format, ...) {
    struct translation *translation = node->translation;
    va_list arguments;
    va_start(arguments, format);
    json_t *operands = json_vpack_ex(NULL, 0, format, arguments);
    va_end(arguments);
    json_t *result = onnx_temporary_name(translation);
    translation_append(translation, translation->ops,
                       operation_new(type, operands, result, attributes));
    return translation->broken ? NULL : result;
}

void onnx_follow(struct onnx_node *node, size_t result, const char *type, json_t *attributes,
                 json_t *other) {
    struct translation *translation = node->translation;
    json_t *name = json_array_get(node->out, result);
    if (!json_is_string(name)) {
        json_decref(attributes);
        return;
    }
    json_t *temporary = onnx_temporary_name(translation);
    json_t *operation =
        operation_new(type, json_pack("[OO*]", temporary, other), json_incref(name), attributes);
    translation->broken |= json_array_insert_new(node->sequel, 0, operation) != 0;
    translation->broken |= json_array_set_new(node->out, result, temporary) != 0;
}

void onnx_node_append(struct onnx_node *node) {
    struct translation *translation = node->translation;
    if (json_object_size(node->attributes) == 0)
        json_object_del(node->operation, "attrs");
    translation_append(translation, translation->ops, json_incref(node->operation));
    translation->broken |= json_array_extend(translation->ops, node->sequel) != 0;
}
