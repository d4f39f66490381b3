#include "client/import/onnx/survey.h"

#include "client/import/onnx/constant.h"
#include "client/import/onnx/node.h"

/* Protobuf's own readers stop at about this depth. */
enum { DEEPEST_NESTING = 32 };

struct survey {
    struct translation *translation;
    const Onnx__ModelProto *model;
    json_t *functions; /* the places of those that have not been looked into, by their full names */
    int depth;
};

static void survey_within(struct survey *survey, const Onnx__NodeProto *node);

static json_t *full_name(const char *domain, const char *name) {
    return json_sprintf("%s.%s", text_or_empty(domain), text_or_empty(name));
}

static void survey_nodes(struct survey *survey, Onnx__NodeProto *const *nodes, size_t count) {
    if (survey->depth == DEEPEST_NESTING) {
        translation_lack(survey->translation, "nesting beyond %d levels", DEEPEST_NESTING);
        return;
    }
    survey->depth++;
    for (size_t i = 0; i < count; i++) {
        (void)onnx_node_translate(survey->translation, nodes[i]);
        survey_within(survey, nodes[i]);
    }
    survey->depth--;
}

static void survey_subgraph(struct survey *survey, ProtobufCBinaryData bytes) {
    Onnx__GraphProto *graph = onnx__graph_proto__unpack(NULL, bytes.len, bytes.data);
    if (!graph)
        return;
    (void)onnx_initializers_translate(survey->translation, graph);
    survey_nodes(survey, graph->node, graph->n_node);
    onnx__graph_proto__free_unpacked(graph, NULL);
}

static void survey_function(struct survey *survey, const Onnx__FunctionProto *function) {
    struct translation *translation = survey->translation;
    int64_t outer = translation->opset;
    translation_choose_opset(translation, function->opset_import, function->n_opset_import);
    survey_nodes(survey, function->node, function->n_node);
    translation->opset = outer;
}

static void survey_within(struct survey *survey, const Onnx__NodeProto *node) {
    for (size_t i = 0; i < node->n_attribute; i++) {
        const Onnx__AttributeProto *attribute = node->attribute[i];
        if (attribute->has_g)
            survey_subgraph(survey, attribute->g);
        for (size_t j = 0; j < attribute->n_graphs; j++)
            survey_subgraph(survey, attribute->graphs[j]);
    }
    json_t *name = full_name(node->domain, node->op_type);
    json_t *place = json_object_get(survey->functions, json_string_value(name));
    if (place) {
        const Onnx__FunctionProto *function = survey->model->functions[json_integer_value(place)];
        json_object_del(survey->functions, json_string_value(name));
        survey_function(survey, function);
    }
    json_decref(name);
}

void onnx_model_survey(struct translation *translation, const Onnx__ModelProto *model) {
    struct survey survey = {.translation = translation, .model = model, .functions = json_object()};
    translation->surveying = true;
    for (size_t i = 0; i < model->n_functions; i++) {
        json_t *name = full_name(model->functions[i]->domain, model->functions[i]->name);
        translation_set(translation, survey.functions, json_string_value(name),
                        json_integer((json_int_t)i));
        json_decref(name);
    }
    for (size_t i = 0; i < model->graph->n_node; i++)
        survey_within(&survey, model->graph->node[i]);
    json_decref(survey.functions);
}
