#include "client/import/onnx/subgraph.h"

#include "client/import/onnx/lists.h"
#include "client/import/onnx/model.h"
#include "proto/error.h"

enum { DEEPEST_NESTING = 32, FIRST_OPSET_OF_SCAN = 9 };

struct opened_node {
    Onnx__NodeProto node;
    size_t own_input_count;
    Onnx__GraphProto **graphs; /* by attribute; NULL for one that is no graph */
};

struct opening {
    struct translation *translation;
    ProtobufCAllocator *allocator;
    size_t constant_count;
    int depth;
};

bool onnx_node_has_subgraphs(const Onnx__NodeProto *node) {
    const char *type = text_or_empty(node->op_type);
    return domain_is_standard(node->domain) &&
           (strcmp(type, "If") == 0 || strcmp(type, "Loop") == 0 || strcmp(type, "Scan") == 0);
}

/* Opening */

static void note_name(struct translation *translation, json_t *set, const char *name) {
    if (name && *name)
        translation_set(translation, set, name, json_null());
}

static void note_captures(struct translation *translation, const Onnx__GraphProto *graph,
                          json_t *captures) {
    json_t *read = json_object();
    for (size_t i = 0; i < graph->n_output; i++)
        note_name(translation, read, graph->output[i]->name);
    for (size_t i = 0; i < graph->n_node; i++)
        for (size_t j = 0; j < graph->node[i]->n_input; j++)
            note_name(translation, read, graph->node[i]->input[j]);
    for (size_t i = 0; i < graph->n_node; i++)
        for (size_t j = 0; j < graph->node[i]->n_output; j++)
            json_object_del(read, graph->node[i]->output[j]);
    for (size_t i = 0; i < graph->n_input; i++)
        json_object_del(read, text_or_empty(graph->input[i]->name));
    for (size_t i = 0; i < graph->n_initializer; i++)
        json_object_del(read, text_or_empty(graph->initializer[i]->name));
    translation->broken |= json_object_update(captures, read) != 0;
    json_decref(read);
}

static bool inputs_extend(struct translation *translation, Onnx__NodeProto *node,
                          json_t *captures) {
    msgpack_zone *zone = &translation->import->zone;
    size_t count = node->n_input + json_object_size(captures);
    char **inputs = zone_allocate(zone, count * sizeof *inputs, translation->error);
    if (!inputs)
        return false;
    for (size_t i = 0; i < node->n_input; i++)
        inputs[i] = node->input[i];
    node->input = inputs;
    for (void *at = json_object_iter(captures); at; at = json_object_iter_next(captures, at)) {
        const char *name = json_object_iter_key(at);
        char *copy = zone_allocate(zone, strlen(name) + 1, translation->error);
        if (!copy)
            return false;
        inputs[node->n_input++] = memcpy(copy, name, strlen(name) + 1);
    }
    return true;
}

static bool graph_open(struct opening *opening, Onnx__GraphProto *graph);

static Onnx__GraphProto *subgraph_open(struct opening *opening, ProtobufCBinaryData bytes) {
    struct gpufuse_error *error = opening->translation->error;
    if (opening->depth == DEEPEST_NESTING) {
        error_set(error, GPUFUSE_ERROR_LIMIT, "its subgraphs nest beyond %d levels",
                  DEEPEST_NESTING);
        return NULL;
    }
    Onnx__GraphProto *graph = onnx__graph_proto__unpack(opening->allocator, bytes.len, bytes.data);
    if (!graph) {
        error_set(error, GPUFUSE_ERROR_INVALID, "a subgraph is malformed");
        return NULL;
    }
    opening->constant_count += graph->n_initializer + graph->n_sparse_initializer + graph->n_node;
    opening->depth++;
    bool opened = graph_open(opening, graph);
    opening->depth--;
    return opened ? graph : NULL;
}

static Onnx__NodeProto *node_open(struct opening *opening, const Onnx__NodeProto *node) {
    struct translation *translation = opening->translation;
    msgpack_zone *zone = &translation->import->zone;
    struct opened_node *opened = zone_allocate(zone, sizeof *opened, translation->error);
    Onnx__GraphProto **graphs =
        zone_allocate(zone, node->n_attribute * sizeof *graphs, translation->error);
    if (!opened || !graphs)
        return NULL;
    *opened =
        (struct opened_node){.node = *node, .own_input_count = node->n_input, .graphs = graphs};
    json_t *captures = json_object();
    bool done = true;
    for (size_t i = 0; done && i < node->n_attribute; i++) {
        graphs[i] =
            node->attribute[i]->has_g ? subgraph_open(opening, node->attribute[i]->g) : NULL;
        done = graphs[i] || !node->attribute[i]->has_g;
        if (graphs[i])
            note_captures(translation, graphs[i], captures);
    }
    done = done && inputs_extend(translation, &opened->node, captures);
    json_decref(captures);
    return done ? &opened->node : NULL;
}

static bool graph_open(struct opening *opening, Onnx__GraphProto *graph) {
    for (size_t i = 0; i < graph->n_node; i++) {
        onnx_lists_note(opening->translation, graph->node[i]);
        if (onnx_node_has_subgraphs(graph->node[i]) &&
            !(graph->node[i] = node_open(opening, graph->node[i])))
            return false;
    }
    return true;
}

bool onnx_subgraphs_open(struct translation *translation, Onnx__GraphProto *graph,
                         ProtobufCAllocator *allocator, size_t *constant_count) {
    struct opening opening = {.translation = translation, .allocator = allocator};
    bool opened = graph_open(&opening, graph);
    *constant_count += opening.constant_count;
    return opened;
}

/* Translating */

const char *onnx_constant_hoist(struct translation *translation, const char *name) {
    if (translation->depth == 0)
        return name;
    size_t size = strlen(name) + 64;
    char *hoisted = zone_allocate(&translation->import->zone, size, NULL);
    if (hoisted)
        snprintf(hoisted, size, "gpufuse:%zu:%s", translation->temporary_count++, name);
    translation_append(
        translation, translation->ops,
        json_pack("{s:s, s:[s], s:[s]}", "op", "Identity", "in", hoisted, "out", name));
    return hoisted;
}

static json_t *port_names(struct translation *translation, Onnx__ValueInfoProto *const *ports,
                          size_t count) {
    json_t *names = json_array();
    for (size_t i = 0; i < count; i++)
        translation_append(translation, names, json_string(text_or_empty(ports[i]->name)));
    return names;
}

static bool subgraph_translate(struct onnx_node *node, const char *attribute,
                               const Onnx__GraphProto *graph) {
    struct translation *translation = node->translation;
    json_t *around = translation->ops, *ops = translation->ops = json_array();
    translation->depth++;
    bool done = onnx_graph_translate(translation, graph);
    translation->depth--;
    translation->ops = around;
    json_t *name = json_sprintf("%s %zu", attribute, json_array_size(translation->subgraphs));
    translation_append(translation, translation->subgraphs,
                       json_pack("{s:O, s:o, s:o, s:o}", "name", name, "inputs",
                                 port_names(translation, graph->input, graph->n_input), "ops", ops,
                                 "outputs",
                                 port_names(translation, graph->output, graph->n_output)));
    onnx_attribute_set(node, attribute, name);
    return done || error_prefix(translation->error, "%s", attribute);
}

bool onnx_subgraphs_translate(struct onnx_node *node, const Onnx__NodeProto *source) {
    struct translation *translation = node->translation;
    if (strcmp(node->type, "Scan") == 0 && translation->opset < FIRST_OPSET_OF_SCAN)
        translation_lack(translation, "operator Scan of opset 8");
    if (translation->surveying) /* which opens nothing, and looks into subgraphs for itself */
        return true;
    const struct opened_node *opened = (const struct opened_node *)source;
    while (json_array_size(node->in) > opened->own_input_count)
        json_array_remove(node->in, json_array_size(node->in) - 1);
    json_array_clear(node->out);
    for (size_t i = 0; i < source->n_output; i++)
        translation_append(translation, node->out,
                           *source->output[i]
                               ? json_string(source->output[i])
                               : json_sprintf("gpufuse:%zu", translation->temporary_count++));
    for (size_t i = 0; i < source->n_attribute; i++)
        if (opened->graphs[i] &&
            !subgraph_translate(node, text_or_empty(source->attribute[i]->name), opened->graphs[i]))
            return false;
    return true;
}
