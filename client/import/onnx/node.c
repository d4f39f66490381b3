#include "client/import/onnx/node.h"

#include "client/import/document.h"
#include "client/import/onnx/composition.h"
#include "client/import/onnx/constant.h"
#include "client/import/onnx/lists.h"
#include "client/import/onnx/subgraph.h"
#include "client/import/onnx/tensor.h"
#include "client/import/onnx/upgrade.h"
#include "daemon/graph/operators/names.h"

/* Names, with null for the skipped ones, and none of those at the end. */
static json_t *names_translate(struct translation *translation, char *const *names, size_t count) {
    while (count > 0 && !*names[count - 1])
        count--;
    json_t *list = json_array();
    for (size_t i = 0; i < count; i++)
        translation_append(translation, list, *names[i] ? json_string(names[i]) : json_null());
    return list;
}

static json_t *text_translate(ProtobufCBinaryData text) {
    return json_stringn(text.len ? (char *)text.data : "", text.len);
}

static json_t *words_translate(struct translation *translation,
                               const Onnx__AttributeProto *attribute) {
    json_t *list = json_array();
    for (size_t i = 0; i < attribute->n_strings; i++)
        translation_append(translation, list, text_translate(attribute->strings[i]));
    return list;
}

static bool attribute_translate(struct onnx_node *node, const Onnx__AttributeProto *attribute) {
    struct translation *translation = node->translation;
    const char *name = text_or_empty(attribute->name);
    struct gpufuse_array array = {0};
    json_t *value = NULL;
    if (attribute->type == ONNX__ATTRIBUTE_PROTO__ATTRIBUTE_TYPE__FLOAT)
        value = document_from_real(attribute->f);
    else if (attribute->type == ONNX__ATTRIBUTE_PROTO__ATTRIBUTE_TYPE__INT)
        value = json_integer(attribute->i);
    else if (attribute->type == ONNX__ATTRIBUTE_PROTO__ATTRIBUTE_TYPE__STRING)
        value = text_translate(attribute->s);
    else if (attribute->type == ONNX__ATTRIBUTE_PROTO__ATTRIBUTE_TYPE__FLOATS)
        value = document_from_elements(GPUFUSE_F32, attribute->floats, attribute->n_floats);
    else if (attribute->type == ONNX__ATTRIBUTE_PROTO__ATTRIBUTE_TYPE__INTS)
        value = document_from_integers(attribute->ints, attribute->n_ints);
    else if (attribute->type == ONNX__ATTRIBUTE_PROTO__ATTRIBUTE_TYPE__STRINGS)
        value = words_translate(translation, attribute);
    else if (attribute->t && !onnx_tensor_read(translation, attribute->t, &array))
        return false;
    else if (array.data)
        value = onnx_tensor_inline(&array);

    if (value)
        translation_set(translation, node->attributes, name, value);
    else if (array.data || !attribute->t) /* else its type has been noted */
        translation_lack(translation, "attribute %s of %s", name, node->type);
    return true;
}

static bool operator_is_supported(const char *type) {
    for (size_t i = 0; i < OPERATOR_COUNT; i++) {
        if (strcmp(operator_names[i], type) == 0)
            return strcmp(type, "Fill") != 0; /* ours, not ONNX's */
    }
    return strcmp(type, "Upsample") == 0 || strcmp(type, "Scatter") == 0; /* they are renamed */
}

/* What is known of some weights holds for their views, as of an embedding tied to a product. */
static void weights_follow_view(const struct onnx_node *node) {
    struct translation *translation = node->translation;
    const char *source = json_string_value(onnx_operand(node, 0));
    const char *view = json_string_value(json_array_get(node->out, 0));
    json_t *facts = json_object_get(translation->weights, source);
    bool is_view = strcmp(node->type, "Reshape") == 0 || strcmp(node->type, "Identity") == 0;
    if (translation->depth == 0 && is_view && facts && view)
        translation_set(translation, translation->weights, view, json_incref(facts));
}

bool onnx_node_translate(struct translation *translation, const Onnx__NodeProto *source) {
    const char *type = text_or_empty(source->op_type);
    const struct composition *composition = onnx_composition_find(source->domain, type);
    if (!composition && !domain_is_standard(source->domain)) {
        translation_lack(translation, "operator %s.%s", source->domain, type);
        return true;
    }
    list_rewrite *rewrite = onnx_list_rewrite(type);
    if (!composition && !rewrite && !operator_is_supported(type)) {
        translation_lack(translation, "operator %s", type);
        return true;
    }
    if (strcmp(type, "Constant") == 0)
        return onnx_constant_translate(translation, source);

    struct onnx_node node = {.translation = translation,
                             .type = type,
                             .in = names_translate(translation, source->input, source->n_input),
                             .out = names_translate(translation, source->output, source->n_output),
                             .attributes = json_object(),
                             .sequel = json_array()};
    const char *name = source->name && *source->name ? source->name : NULL;
    node.operation = json_pack("{s:s, s:o, s:o, s:o, s:s*}", "op", type, "in", node.in, "out",
                               node.out, "attrs", node.attributes, "name", name);
    translation->broken |= !node.operation;
    if (node.operation)
        weights_follow_view(&node);
    bool done = true, has_subgraphs = onnx_node_has_subgraphs(source);
    for (size_t i = 0; node.operation && done && i < source->n_attribute; i++)
        if (!has_subgraphs || !source->attribute[i]->has_g)
            done = attribute_translate(&node, source->attribute[i]);
    if (node.operation && done && has_subgraphs)
        done = onnx_subgraphs_translate(&node, source);
    if (node.operation && done && composition)
        onnx_composition_apply(composition, &node);
    else if (node.operation && done)
        (rewrite ? rewrite : onnx_node_upgrade)(&node);
    json_decref(node.operation);
    json_decref(node.sequel);
    return done;
}
