#include "client/import/onnx/survey.h"

#include "client/import/onnx/constant.h"
#include "client/import/onnx/node.h"

/* Protobuf's own readers stop at about this depth. */
enum { DEEPEST_NESTING = 32 };

struct survey {
    struct translation *translation;
    int depth;
};

static void survey_within(struct survey *survey, const Onnx__NodeProto *node);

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

static void survey_within(struct survey *survey, const Onnx__NodeProto *node) {
    for (size_t i = 0; i < node->n_attribute; i++) {
        const Onnx__AttributeProto *attribute = node->attribute[i];
        if (attribute->has_g)
            survey_subgraph(survey, attribute->g);
        for (size_t j = 0; j < attribute->n_graphs; j++)
            survey_subgraph(survey, attribute->graphs[j]);
    }
}

void onnx_model_survey(struct translation *translation, const Onnx__ModelProto *model) {
    struct survey survey = {.translation = translation};
    translation->surveying = true;
    for (size_t i = 0; i < model->graph->n_node; i++)
        survey_within(&survey, model->graph->node[i]);
}
