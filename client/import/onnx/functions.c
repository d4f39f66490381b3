#include "client/import/onnx/functions.h"

#include "proto/error.h"

enum { DEEPEST_NESTING = 32, MOST_BYTES = 256 << 20 };

struct inliner {
    struct translation *translation;
    const Onnx__ModelProto *model;
    ProtobufCAllocator *allocator;
    json_t *functions; /* their places, by their full names */
    size_t call_count, bytes;
    int depth;
};

/* Names and attributes in a function's body mean what its call says. NULL outside any. */
struct call {
    const Onnx__FunctionProto *function;
    const Onnx__NodeProto *node;
    size_t number;
    json_t *ports; /* the caller's name for each of the function's own */
};

struct node_list {
    Onnx__NodeProto **nodes;
    size_t count, capacity;
};

/* Calls within calls can multiply without end, so all that they make is counted. */
static void *copy(struct inliner *inliner, const void *data, size_t size, size_t room) {
    struct gpufuse_error *error = inliner->translation->error;
    if ((inliner->bytes += room) > MOST_BYTES) {
        error_set(error, GPUFUSE_ERROR_LIMIT, "written out, its functions take more than 256 MiB");
        return NULL;
    }
    void *memory = zone_allocate(&inliner->translation->import->zone, room, error);
    return memory && size ? memcpy(memory, data, size) : memory;
}

static json_t *full_name(const char *domain, const char *name, const char *overload) {
    return json_sprintf("%s.%s:%s", domain_is_standard(domain) ? "" : domain, text_or_empty(name),
                        text_or_empty(overload));
}

static bool rename_value(struct inliner *inliner, const struct call *call, char **name) {
    if (!call || !*name || !**name)
        return true;
    json_t *port = json_object_get(call->ports, *name);
    json_t *text =
        port ? json_incref(port) : json_sprintf("gpufuse:call %zu:%s", call->number, *name);
    size_t size = json_string_length(text) + 1;
    inliner->translation->broken |= !text;
    *name = copy(inliner, text_or_empty(json_string_value(text)), size, size);
    json_decref(text);
    return *name != NULL;
}

static bool rename_list(struct inliner *inliner, const struct call *call, char ***names,
                        size_t count) {
    bool done =
        (*names = copy(inliner, *names, count * sizeof **names, count * sizeof **names)) != NULL;
    for (size_t i = 0; done && i < count; i++)
        done = rename_value(inliner, call, &(*names)[i]);
    return done;
}

static bool graph_inline(struct inliner *inliner, const struct call *call, Onnx__GraphProto *graph);

static bool subgraph_inline(struct inliner *inliner, const struct call *call,
                            ProtobufCBinaryData *bytes) {
    Onnx__GraphProto *graph =
        onnx__graph_proto__unpack(inliner->allocator, bytes->len, bytes->data);
    if (!graph)
        return error_set(inliner->translation->error, GPUFUSE_ERROR_INVALID,
                         "a subgraph is malformed");
    bool done = graph_inline(inliner, call, graph);
    for (size_t i = 0; done && i < graph->n_input; i++)
        done = rename_value(inliner, call, &graph->input[i]->name);
    for (size_t i = 0; done && i < graph->n_output; i++)
        done = rename_value(inliner, call, &graph->output[i]->name);
    for (size_t i = 0; done && i < graph->n_initializer; i++)
        done = rename_value(inliner, call, &graph->initializer[i]->name);
    inliner->bytes += bytes->len;
    bytes->len = done ? onnx__graph_proto__get_packed_size(graph) : 0;
    return done && (bytes->data = copy(inliner, NULL, 0, bytes->len)) &&
           onnx__graph_proto__pack(graph, bytes->data) == bytes->len;
}

static const Onnx__AttributeProto *attribute_find(Onnx__AttributeProto *const *attributes,
                                                  size_t count, const char *name) {
    for (size_t i = 0; i < count; i++) {
        if (strcmp(text_or_empty(attributes[i]->name), name) == 0)
            return attributes[i];
    }
    return NULL;
}

/* An attribute that refers to one that neither the call nor the function gives is left out. */
static bool attributes_resolve(struct inliner *inliner, const struct call *call,
                               Onnx__NodeProto *node) {
    Onnx__AttributeProto **given = node->attribute;
    size_t count = node->n_attribute;
    node->n_attribute = 0;
    if (!(node->attribute = copy(inliner, NULL, 0, count * sizeof(Onnx__AttributeProto *))))
        return false;
    for (size_t i = 0; i < count; i++) {
        const Onnx__AttributeProto *value = given[i];
        const char *source =
            call && value->ref_attr_name && *value->ref_attr_name ? value->ref_attr_name : NULL;
        if (source &&
            !(value = attribute_find(call->node->attribute, call->node->n_attribute, source)))
            value = attribute_find(call->function->attribute_proto,
                                   call->function->n_attribute_proto, source);
        if (!value)
            continue;
        Onnx__AttributeProto *attribute = copy(inliner, value, sizeof *value, sizeof *value);
        if (!attribute ||
            (!source && attribute->has_g && !subgraph_inline(inliner, call, &attribute->g)))
            return false;
        attribute->name = given[i]->name;
        node->attribute[node->n_attribute++] = attribute;
    }
    return true;
}

static bool list_add(struct inliner *inliner, struct node_list *list, const Onnx__NodeProto *node) {
    size_t size = sizeof(Onnx__NodeProto *);
    if (list->count == list->capacity) {
        list->capacity = 2 * list->capacity + 8;
        list->nodes = copy(inliner, list->nodes, list->count * size, list->capacity * size);
    }
    return list->nodes &&
           (list->nodes[list->count++] = copy(inliner, node, sizeof *node, sizeof *node));
}

static bool nodes_inline(struct inliner *inliner, const struct call *call,
                         Onnx__NodeProto *const *nodes, size_t count, struct node_list *list);

/* A result that is one of the function's operands needs a node to give it its other name. */
static bool call_inline(struct inliner *inliner, const Onnx__FunctionProto *function,
                        const Onnx__NodeProto *node, struct node_list *list) {
    struct translation *translation = inliner->translation;
    struct call call = {function, node, inliner->call_count++, json_object()};
    bool done = true;
    for (size_t i = 0; i < function->n_input; i++)
        translation_set(translation, call.ports, function->input[i],
                        json_string(i < node->n_input ? node->input[i] : ""));
    for (size_t i = 0; done && i < function->n_output && i < node->n_output; i++) {
        Onnx__NodeProto same = ONNX__NODE_PROTO__INIT;
        same.op_type = (char *)"Identity";
        same.n_input = same.n_output = 1;
        same.input = &function->output[i];
        same.output = &node->output[i];
        if (*node->output[i] && json_object_get(call.ports, function->output[i]))
            done = rename_list(inliner, &call, &same.input, 1) && list_add(inliner, list, &same);
        else if (*node->output[i])
            translation_set(translation, call.ports, function->output[i],
                            json_string(node->output[i]));
    }
    inliner->bytes += (function->n_input + function->n_output) * sizeof(char *);
    done = done && nodes_inline(inliner, &call, function->node, function->n_node, list);
    json_decref(call.ports);
    return done;
}

static bool nodes_inline(struct inliner *inliner, const struct call *call,
                         Onnx__NodeProto *const *nodes, size_t count, struct node_list *list) {
    if (inliner->depth == DEEPEST_NESTING)
        return error_set(inliner->translation->error, GPUFUSE_ERROR_LIMIT,
                         "its functions and subgraphs nest beyond %d levels", DEEPEST_NESTING);
    inliner->depth++;
    bool done = true;
    for (size_t i = 0; done && i < count; i++) {
        Onnx__NodeProto node = *nodes[i];
        json_t *name = full_name(node.domain, node.op_type, node.overload);
        json_t *place = json_object_get(inliner->functions, json_string_value(name));
        json_decref(name);
        inliner->bytes += sizeof node;
        done = rename_list(inliner, call, &node.input, node.n_input) &&
               rename_list(inliner, call, &node.output, node.n_output) &&
               attributes_resolve(inliner, call, &node) &&
               (place ? call_inline(inliner, inliner->model->functions[json_integer_value(place)],
                                    &node, list)
                      : list_add(inliner, list, &node));
    }
    inliner->depth--;
    return done;
}

static bool graph_inline(struct inliner *inliner, const struct call *call,
                         Onnx__GraphProto *graph) {
    struct node_list list = {0};
    bool done = nodes_inline(inliner, call, graph->node, graph->n_node, &list);
    graph->node = list.nodes;
    graph->n_node = done ? list.count : 0;
    return done;
}

bool onnx_functions_inline(struct translation *translation, const Onnx__ModelProto *model,
                           ProtobufCAllocator *allocator) {
    if (model->n_functions == 0)
        return true;
    struct inliner inliner = {translation, model, allocator, json_object(), 0, 0, 0};
    for (size_t i = 0; i < model->n_functions; i++) {
        const Onnx__FunctionProto *function = model->functions[i];
        json_t *name = full_name(function->domain, function->name, function->overload);
        translation_set(translation, inliner.functions, json_string_value(name),
                        json_integer((json_int_t)i));
        json_decref(name);
        /* ONNX has all of them mean by an operator what the model does, if that names an opset. */
        translation_choose_opset(translation, function->opset_import, function->n_opset_import);
    }
    bool done = graph_inline(&inliner, NULL, model->graph);
    json_decref(inliner.functions);
    return done;
}
