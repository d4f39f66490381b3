/* Walks an ONNX graph and writes the workload. There is no shape inference here and no
 * optimisation: the daemon does both, and checks every operator's operands and attributes. */
#include "client/import/onnx/model.h"

#include "client/import/document.h"
#include "client/import/onnx/constant.h"
#include "client/import/onnx/functions.h"
#include "client/import/onnx/node.h"
#include "client/import/onnx/order.h"
#include "client/import/onnx/subgraph.h"
#include "client/import/onnx/survey.h"
#include "client/import/onnx/tensor.h"
#include "proto/dtype.h"
#include "proto/error.h"

#include <strings.h>

/* ---- Inputs and outputs ---- */

/* Exporters write these for a size that they do not know. They do not say that two are equal. */
static bool symbol_is_placeholder(const char *symbol) {
    static const char *const placeholders[] = {"", "?", "*", "-1", "None", "null"};
    for (size_t i = 0; i < sizeof placeholders / sizeof *placeholders; i++) {
        if (strcasecmp(symbol, placeholders[i]) == 0)
            return true;
    }
    return false;
}

static json_t *dimension_translate(const Onnx__TensorShapeProto__Dimension *dimension,
                                   const char *input, size_t axis) {
    if (dimension->value_case == ONNX__TENSOR_SHAPE_PROTO__DIMENSION__VALUE_DIM_VALUE &&
        dimension->dim_value >= 0)
        return json_integer(dimension->dim_value);
    if (dimension->value_case == ONNX__TENSOR_SHAPE_PROTO__DIMENSION__VALUE_DIM_PARAM &&
        !symbol_is_placeholder(dimension->dim_param))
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
    if (json_object_get(translation->declared, name))
        return; /* old models list their initializers as inputs too */
    const Onnx__TypeProto__Tensor *type = port_type(translation, input);
    enum gpufuse_dtype dtype = GPUFUSE_F32;
    if (type && !onnx_dtype(translation, type->elem_type, &dtype))
        return;
    if (!type || !type->shape) {
        if (type || !input->type || !input->type->value_case) /* else its kind has been noted */
            translation_lack(translation, "a tensor type and a rank for input \"%s\"", name);
        return;
    }
    json_t *shape = json_array();
    for (size_t axis = 0; axis < type->shape->n_dim; axis++)
        translation_append(translation, shape,
                           dimension_translate(type->shape->dim[axis], name, axis));
    translation_append(
        translation, translation->inputs,
        json_pack("{s:s, s:s, s:o}", "name", name, "dtype", dtype_name(dtype), "shape", shape));
    translation_set(translation, translation->declared, name, json_null());
}

/* Outputs go by name, so one that is listed twice is one. */
static void outputs_translate(struct translation *translation, const Onnx__GraphProto *graph) {
    json_t *listed = json_object();
    for (size_t i = 0; i < graph->n_output; i++) {
        const char *name = text_or_empty(graph->output[i]->name);
        const Onnx__TypeProto__Tensor *type = port_type(translation, graph->output[i]);
        enum gpufuse_dtype dtype;
        if (type && type->elem_type && onnx_dtype(translation, type->elem_type, &dtype) &&
            dtype_is_packed(dtype))
            translation_lack(translation, "outputs of type %s", dtype_name(dtype));
        if (!json_object_get(listed, name))
            translation_append(translation, translation->outputs, json_string(name));
        translation_set(translation, listed, name, json_null());
    }
    json_decref(listed);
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

bool onnx_graph_translate(struct translation *translation, const Onnx__GraphProto *graph) {
    graph_note_uses(translation, graph);
    const size_t *order = onnx_nodes_order(translation, graph);
    if (!order || !onnx_initializers_translate(translation, graph))
        return false;
    if (translation->depth == 0)
        onnx_weights_note(translation);
    for (size_t i = 0; translation->depth == 0 && i < graph->n_input; i++)
        input_translate(translation, graph->input[i]);
    for (size_t i = 0; i < graph->n_node; i++) {
        const Onnx__NodeProto *node = graph->node[order[i]];
        if (!onnx_node_translate(translation, node))
            return error_prefix(translation->error, "node %zu (%s)", order[i], node->op_type);
    }
    if (translation->depth == 0)
        outputs_translate(translation, graph);
    return true;
}

static bool translation_finish(struct translation *translation, const Onnx__ModelProto *model) {
    if (json_object_size(translation->missing) > 0) {
        onnx_model_survey(translation, model);
        return translation_refuse(translation);
    }
    json_t *workload = json_pack("{s:i, s:O, s:O, s:O, s:O}", "version", 1, "inputs",
                                 translation->inputs, "constants", translation->constants, "ops",
                                 translation->ops, "outputs", translation->outputs);
    if (json_array_size(translation->subgraphs) > 0)
        translation_set(translation, workload, "subgraphs", json_incref(translation->subgraphs));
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

static ProtobufCAllocator zone_allocator(msgpack_zone *zone) {
    return (ProtobufCAllocator){
        .alloc = zone_allocate_for_protobuf, .free = zone_keep, .allocator_data = zone};
}

bool onnx_import(struct gpufuse_import *import, struct bytes file, struct onnx_origin origin,
                 struct gpufuse_error *error) {
    ProtobufCAllocator allocator = zone_allocator(&import->zone);
    const Onnx__ModelProto *model =
        onnx__model_proto__unpack(&allocator, file.size, (const uint8_t *)file.data);
    if (!model || !model->graph)
        return error_set(error, GPUFUSE_ERROR_INVALID, "it is not an ONNX model, or is cut short");
    return onnx_model_translate(import, model, origin, error);
}

bool onnx_model_translate(struct gpufuse_import *import, const Onnx__ModelProto *model,
                          struct onnx_origin origin, struct gpufuse_error *error) {
    ProtobufCAllocator allocator = zone_allocator(&import->zone);
    struct translation translation = {.import = import,
                                      .origin = origin,
                                      .opset = 1, /* the meaning of a model that names none */
                                      .error = error,
                                      .inputs = json_array(),
                                      .constants = json_array(),
                                      .ops = json_array(),
                                      .outputs = json_array(),
                                      .subgraphs = json_array(),
                                      .splits = json_object(),
                                      .declared = json_object(),
                                      .used = json_object(),
                                      .weights = json_object(),
                                      .missing = json_object()};
    bool done = onnx_functions_inline(&translation, model, &allocator);
    translation_choose_opset(&translation, model->opset_import, model->n_opset_import);
    size_t most_constants =
        model->graph->n_initializer + model->graph->n_sparse_initializer + model->graph->n_node;
    done = done && onnx_subgraphs_open(&translation, model->graph, &allocator, &most_constants) &&
           (import->constants =
                zone_allocate(&import->zone, most_constants * sizeof *import->constants, error)) &&
           onnx_graph_translate(&translation, model->graph) &&
           translation_finish(&translation, model);
    json_t *owned[] = {translation.inputs,  translation.constants, translation.ops,
                       translation.outputs, translation.declared,  translation.used,
                       translation.missing, translation.subgraphs, translation.splits,
                       translation.weights};
    for (size_t i = 0; i < sizeof owned / sizeof *owned; i++)
        json_decref(owned[i]);
    return done;
}
