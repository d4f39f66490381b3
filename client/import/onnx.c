/* Walks an ONNX graph and writes the workload. There is no shape inference here and no
 * optimisation: the daemon does both, and checks every operator's operands and attributes.
 *
 * Weights become named constants, which travel in shared memory and never enter a kernel's source.
 * Small values that are really part of the graph (exponents, shapes, axes) stay inline, where the
 * compiler can simplify on them. */
#include "client/import/onnx.h"

#include "client/import/document.h"
#include "daemon/graph/operators/names.h"
#include "proto/dtype.h"
#include "proto/error.h"

#include <inttypes.h>

enum {
    NEWEST_OPSET = 29,
    MOST_INLINE_INDICES = 2 * GPUFUSE_MAX_RANK, /* the pads of Pad */
    MOST_INLINE_ELEMENTS = 64,
};

void translation_append(struct translation *translation, json_t *list, json_t *value) {
    translation->broken |= json_array_append_new(list, value) != 0;
}

void translation_set(struct translation *translation, json_t *map, const char *key, json_t *value) {
    translation->broken |= json_object_set_new(map, key, value) != 0;
}

void translation_lack(struct translation *translation, const char *format, ...) {
    struct gpufuse_error text;
    va_list arguments;
    va_start(arguments, format);
    error_set_list(&text, GPUFUSE_OK, format, arguments);
    va_end(arguments);
    translation_set(translation, translation->missing, text.message, json_null());
}

static const char *text_or_empty(const char *text) {
    return text ? text : "";
}

static bool domain_is_standard(const char *domain) {
    return !domain || !*domain || strcmp(domain, "ai.onnx") == 0;
}

/* ---- Constants ---- */

static bool initializer_is_structural(const struct gpufuse_array *array) {
    bool indices = array->dtype == GPUFUSE_I64 && array->shape.rank == 1;
    return array_count(array) <= (indices ? MOST_INLINE_INDICES : 1);
}

static void constant_add(struct translation *translation, const char *name,
                         const struct gpufuse_array *array, bool keep_inline) {
    if (!array->data || !json_object_get(translation->used, name))
        return;
    json_t *value = keep_inline ? onnx_tensor_inline(array) : NULL;
    if (value) {
        translation_append(translation, translation->ops,
                           json_pack("{s:s, s:[], s:[s], s:{s:O}}", "op", "Constant", "in", "out",
                                     name, "attrs", "value", value));
    } else {
        value =
            json_pack("{s:s, s:s, s:o}", "name", name, "dtype", dtype_name(array->dtype), "shape",
                      document_from_integers(array->shape.dims, (size_t)array->shape.rank));
        translation_append(translation, translation->constants, json_incref(value));
        struct gpufuse_import *import = translation->import;
        import->constants[import->constant_count++] = (struct named_array){name, *array};
    }
    translation_set(translation, translation->known, name, value);
}

static bool initializer_translate(struct translation *translation,
                                  const Onnx__TensorProto *tensor) {
    const char *name = text_or_empty(tensor->name);
    struct gpufuse_array array;
    translation_set(translation, translation->known, name, json_null());
    if (!json_object_get(translation->used, name))
        return true;
    if (!onnx_tensor_read(translation, tensor, &array))
        return error_prefix(translation->error, "initializer \"%s\"", name);
    constant_add(translation, name, &array, initializer_is_structural(&array));
    return true;
}

static struct gpufuse_array array_of(enum gpufuse_dtype dtype, int rank, const void *data,
                                     size_t count) {
    return (struct gpufuse_array){.dtype = dtype,
                                  .shape = {rank, {(int64_t)count}},
                                  .data = count ? data : "",
                                  .size = count * dtype_size(dtype)};
}

static bool constant_translate(struct translation *translation, const Onnx__NodeProto *source) {
    if (source->n_attribute != 1 || source->n_output != 1)
        return error_set(translation->error, GPUFUSE_ERROR_INVALID,
                         "it needs one attribute and one output");
    const Onnx__AttributeProto *value = source->attribute[0];
    const char *kind = text_or_empty(value->name);
    struct gpufuse_array array = {0};
    if (strcmp(kind, "value_float") == 0)
        array = array_of(GPUFUSE_F32, 0, &value->f, 1);
    else if (strcmp(kind, "value_floats") == 0)
        array = array_of(GPUFUSE_F32, 1, value->floats, value->n_floats);
    else if (strcmp(kind, "value_int") == 0)
        array = array_of(GPUFUSE_I64, 0, &value->i, 1);
    else if (strcmp(kind, "value_ints") == 0)
        array = array_of(GPUFUSE_I64, 1, value->ints, value->n_ints);
    else if (!value->t)
        translation_lack(translation, "attribute %s of Constant", kind);
    else if (!onnx_tensor_read(translation, value->t, &array))
        return false;
    constant_add(translation, source->output[0], &array,
                 array_count(&array) <= MOST_INLINE_ELEMENTS);
    return true;
}

/* ---- Inputs and outputs ---- */

static json_t *dimension_translate(const Onnx__TensorShapeProto__Dimension *dimension,
                                   const char *input, size_t axis) {
    if (dimension->value_case == ONNX__TENSOR_SHAPE_PROTO__DIMENSION__VALUE_DIM_VALUE &&
        dimension->dim_value >= 0)
        return json_integer(dimension->dim_value);
    if (dimension->value_case == ONNX__TENSOR_SHAPE_PROTO__DIMENSION__VALUE_DIM_PARAM &&
        *dimension->dim_param && strcmp(dimension->dim_param, "?") != 0)
        return json_string(dimension->dim_param);
    return json_sprintf("%s.%zu", input, axis);
}

static const Onnx__TypeProto__Tensor *port_type(struct translation *translation,
                                                const Onnx__ValueInfoProto *port) {
    switch (port->type ? port->type->value_case : ONNX__TYPE_PROTO__VALUE__NOT_SET) {
    case ONNX__TYPE_PROTO__VALUE_TENSOR_TYPE:
        return port->type->tensor_type;
    case ONNX__TYPE_PROTO__VALUE__NOT_SET:
        return NULL;
    default:
        translation_lack(translation, "sequence, map, optional or sparse values");
        return NULL;
    }
}

static void input_translate(struct translation *translation, const Onnx__ValueInfoProto *input) {
    const char *name = text_or_empty(input->name);
    if (json_object_get(translation->known, name))
        return; /* old models list their initializers as inputs too */
    const Onnx__TypeProto__Tensor *type = port_type(translation, input);
    enum gpufuse_dtype dtype = GPUFUSE_F32;
    if (type && !onnx_dtype(translation, type->elem_type, &dtype))
        return;
    if (!type || !type->shape) {
        translation_lack(translation, "a tensor type and a rank for input \"%s\"", name);
        return;
    }
    json_t *shape = json_array();
    for (size_t axis = 0; axis < type->shape->n_dim; axis++)
        translation_append(translation, shape,
                           dimension_translate(type->shape->dim[axis], name, axis));
    json_t *entry =
        json_pack("{s:s, s:s, s:o}", "name", name, "dtype", dtype_name(dtype), "shape", shape);
    translation_append(translation, translation->inputs, json_incref(entry));
    translation_set(translation, translation->known, name, entry);
}

static void output_translate(struct translation *translation, const Onnx__ValueInfoProto *output) {
    const Onnx__TypeProto__Tensor *type = port_type(translation, output);
    enum gpufuse_dtype dtype;
    if (type && type->elem_type)
        onnx_dtype(translation, type->elem_type, &dtype);
    translation_append(translation, translation->outputs, json_string(text_or_empty(output->name)));
}

/* ---- Nodes ---- */

/* Names, with null for the skipped ones, and none of those at the end. */
static json_t *names_translate(struct translation *translation, char *const *names, size_t count) {
    while (count > 0 && !*names[count - 1])
        count--;
    json_t *list = json_array();
    for (size_t i = 0; i < count; i++)
        translation_append(translation, list, *names[i] ? json_string(names[i]) : json_null());
    return list;
}

static bool attribute_translate(struct node *node, const Onnx__AttributeProto *attribute) {
    struct translation *translation = node->translation;
    const char *name = text_or_empty(attribute->name);
    struct gpufuse_array array = {0};
    json_t *value = NULL;
    if (attribute->type == ONNX__ATTRIBUTE_PROTO__ATTRIBUTE_TYPE__FLOAT)
        value = document_from_real(attribute->f);
    else if (attribute->type == ONNX__ATTRIBUTE_PROTO__ATTRIBUTE_TYPE__INT)
        value = json_integer(attribute->i);
    else if (attribute->type == ONNX__ATTRIBUTE_PROTO__ATTRIBUTE_TYPE__STRING)
        value = json_stringn(attribute->s.len ? (char *)attribute->s.data : "", attribute->s.len);
    else if (attribute->type == ONNX__ATTRIBUTE_PROTO__ATTRIBUTE_TYPE__FLOATS)
        value = document_from_elements(GPUFUSE_F32, attribute->floats, attribute->n_floats);
    else if (attribute->type == ONNX__ATTRIBUTE_PROTO__ATTRIBUTE_TYPE__INTS)
        value = document_from_integers(attribute->ints, attribute->n_ints);
    else if (attribute->t && !onnx_tensor_read(translation, attribute->t, &array))
        return false;
    else if (array.data)
        value = onnx_tensor_inline(&array);

    if (value)
        translation_set(translation, node->attributes, name, value);
    else
        translation_lack(translation, "attribute %s of %s", name, node->type);
    return true;
}

static bool operator_is_supported(const char *type) {
    for (size_t i = 0; i < sizeof operator_names / sizeof *operator_names; i++) {
        if (strcmp(operator_names[i], type) == 0)
            return strcmp(type, "Fill") != 0; /* ours, not ONNX's */
    }
    return strcmp(type, "Upsample") == 0; /* becomes Resize */
}

static bool node_translate(struct translation *translation, const Onnx__NodeProto *source) {
    const char *type = text_or_empty(source->op_type);
    if (!domain_is_standard(source->domain)) {
        translation_lack(translation, "operator %s.%s", source->domain, type);
        return true;
    }
    if (!operator_is_supported(type)) {
        translation_lack(translation, "operator %s", type);
        return true;
    }
    if (strcmp(type, "Constant") == 0)
        return constant_translate(translation, source);

    struct node node = {.translation = translation,
                        .type = type,
                        .in = names_translate(translation, source->input, source->n_input),
                        .out = names_translate(translation, source->output, source->n_output),
                        .attributes = json_object()};
    const char *name = source->name && *source->name ? source->name : NULL;
    node.operation = json_pack("{s:s, s:o, s:o, s:o, s:s*}", "op", type, "in", node.in, "out",
                               node.out, "attrs", node.attributes, "name", name);
    translation->broken |= !node.operation;
    bool done = true;
    for (size_t i = 0; node.operation && done && i < source->n_attribute; i++)
        done = attribute_translate(&node, source->attribute[i]);
    if (node.operation && done)
        onnx_node_upgrade(&node);
    json_decref(node.operation);
    return done;
}

/* ---- The model ---- */

static void graph_note_uses(struct translation *translation, const Onnx__GraphProto *graph) {
    for (size_t i = 0; i < graph->n_node; i++) {
        for (size_t j = 0; j < graph->node[i]->n_input; j++)
            translation_set(translation, translation->used, graph->node[i]->input[j], json_null());
    }
    for (size_t i = 0; i < graph->n_output; i++)
        translation_set(translation, translation->used, text_or_empty(graph->output[i]->name),
                        json_null());
}

static bool graph_translate(struct translation *translation, const Onnx__GraphProto *graph) {
    graph_note_uses(translation, graph);
    if (graph->n_sparse_initializer > 0)
        translation_lack(translation, "sparse initializers");
    for (size_t i = 0; i < graph->n_initializer; i++) {
        if (!initializer_translate(translation, graph->initializer[i]))
            return false;
    }
    for (size_t i = 0; i < graph->n_input; i++)
        input_translate(translation, graph->input[i]);
    for (size_t i = 0; i < graph->n_node; i++) {
        if (!node_translate(translation, graph->node[i]))
            return error_prefix(translation->error, "node %zu (%s)", i, graph->node[i]->op_type);
    }
    for (size_t i = 0; i < graph->n_output; i++)
        output_translate(translation, graph->output[i]);
    return true;
}

static void opset_choose(struct translation *translation, const Onnx__ModelProto *model) {
    translation->opset = 1; /* the meaning of a model that names none */
    for (size_t i = 0; i < model->n_opset_import; i++) {
        if (domain_is_standard(model->opset_import[i]->domain))
            translation->opset = model->opset_import[i]->version;
    }
    if (translation->opset < 1 || translation->opset > NEWEST_OPSET)
        translation_lack(translation, "opset %" PRId64 " (the newest known is %d)",
                         translation->opset, NEWEST_OPSET);
}

static bool translation_refuse(const struct translation *translation) {
    char list[768] = ""; /* leaves room in the message for the file's name */
    size_t length = 0;
    size_t left = json_object_size(translation->missing);
    for (void *at = json_object_iter(translation->missing); at;
         at = json_object_iter_next(translation->missing, at), left--) {
        const char *item = json_object_iter_key(at);
        if (length + strlen(item) + 2 >= sizeof list)
            return error_set(translation->error, GPUFUSE_ERROR_UNSUPPORTED,
                             "cannot run this model without: %s and %zu more", list, left);
        length += (size_t)sprintf(list + length, "%s%s", length ? ", " : "", item);
    }
    return error_set(translation->error, GPUFUSE_ERROR_UNSUPPORTED,
                     "cannot run this model without: %s", list);
}

static bool translation_finish(struct translation *translation) {
    if (json_object_size(translation->missing) > 0)
        return translation_refuse(translation);
    json_t *workload = json_pack("{s:i, s:O, s:O, s:O, s:O}", "version", 1, "inputs",
                                 translation->inputs, "constants", translation->constants, "ops",
                                 translation->ops, "outputs", translation->outputs);
    struct gpufuse_import *import = translation->import;
    bool done = workload && !translation->broken
                    ? document_to_object(&import->zone, workload, &import->tree, translation->error)
                    : error_set(translation->error, GPUFUSE_ERROR_INVALID,
                                "a name is not UTF-8, a node lacks an operand, or memory ran out");
    json_decref(workload);
    return done;
}

/* The decoded model lives in the import's zone, so constants can point straight into it. */
static void *zone_allocate_for_protobuf(void *zone, size_t size) {
    return zone_allocate(zone, size, NULL);
}

static void zone_keep(void *zone, void *memory) {
    (void)zone, (void)memory;
}

bool onnx_import(struct gpufuse_import *import, struct bytes file, struct onnx_origin origin,
                 struct gpufuse_error *error) {
    ProtobufCAllocator allocator = {zone_allocate_for_protobuf, zone_keep, &import->zone};
    const Onnx__ModelProto *model =
        onnx__model_proto__unpack(&allocator, file.size, (const uint8_t *)file.data);
    if (!model || !model->graph)
        return error_set(error, GPUFUSE_ERROR_INVALID, "it is not an ONNX model, or is cut short");
    size_t most_constants = model->graph->n_initializer + model->graph->n_node;
    import->constants =
        zone_allocate(&import->zone, most_constants * sizeof *import->constants, error);
    if (!import->constants)
        return false;

    struct translation translation = {.import = import,
                                      .origin = origin,
                                      .error = error,
                                      .inputs = json_array(),
                                      .constants = json_array(),
                                      .ops = json_array(),
                                      .outputs = json_array(),
                                      .known = json_object(),
                                      .used = json_object(),
                                      .missing = json_object()};
    opset_choose(&translation, model);
    bool done = graph_translate(&translation, model->graph) && translation_finish(&translation);
    json_t *owned[] = {translation.inputs,  translation.constants, translation.ops,
                       translation.outputs, translation.known,     translation.used,
                       translation.missing};
    for (size_t i = 0; i < sizeof owned / sizeof *owned; i++)
        json_decref(owned[i]);
    return done;
}
