#include "client/provider/outline.h"

#include <search.h>

enum { LARGEST_COPIED_CONSTANT = 4096 };

struct outlining {
    struct reading reading;
    struct outline *outline;
};

static struct outlining outlining_of(struct outline *outline, const struct host *host,
                                     struct gpufuse_error *error) {
    return (struct outlining){.reading = {.host = host, .zone = &outline->zone, .error = error},
                              .outline = outline};
}

#define ASK(reading, ...) HOST_CALL((reading)->host, (reading)->error, __VA_ARGS__)

/* The runtime gives each list by two functions: one counts, and one fills. */
#define ASK_LIST(reading, counter, filler, owner, list, count)                                     \
    (ASK(reading, counter, owner, &(count)) &&                                                     \
     ((list) = reading_allocate(reading, count, sizeof(void *))) &&                                \
     ((count) == 0 || ASK(reading, filler, owner, list, count)))

/* Values */

static bool shape_read(const struct reading *reading, const OrtTensorTypeAndShapeInfo *info,
                       struct outline_value *value) {
    bool done =
        ASK(reading, GetTensorElementType, info, &value->type) &&
        ASK(reading, GetDimensionsCount, info, &value->rank) &&
        (value->dims = reading_allocate(reading, value->rank, sizeof *value->dims)) &&
        (value->symbols = reading_allocate(reading, value->rank, sizeof *value->symbols)) &&
        ASK(reading, GetDimensions, info, value->dims, value->rank) &&
        ASK(reading, GetSymbolicDimensions, info, (const char **)value->symbols, value->rank);
    for (size_t axis = 0; done && axis < value->rank; axis++)
        done = (value->symbols[axis] = reading_copy(reading, value->symbols[axis])) != NULL;
    return done;
}

static bool type_read(const struct reading *reading, const OrtValueInfo *source,
                      struct outline_value *value) {
    const OrtTypeInfo *type = NULL;
    const OrtTensorTypeAndShapeInfo *info = NULL;
    if (!HOST_CALL(reading->host, NULL, GetValueInfoTypeInfo, source, &type) || !type)
        return true;
    return ASK(reading, GetOnnxTypeFromTypeInfo, type, &value->kind) &&
           (value->kind != ONNX_TYPE_TENSOR ||
            (ASK(reading, CastTypeInfoToTensorInfo, type, &info) &&
             shape_read(reading, info, value)));
}

static bool constant_set(const struct reading *reading, struct outline_value *value,
                         const OrtValue *elements) {
    Onnx__TensorProto *constant = tensor_read(reading, elements, LARGEST_COPIED_CONSTANT);
    if (!constant)
        return false;
    constant->name = value->name;
    value->constant = constant;
    return true;
}

static bool constant_read(const struct reading *reading, const OrtValueInfo *source,
                          struct outline_value *value) {
    const OrtValue *elements = NULL;
    bool is_constant = false;
    if (!ASK(reading, ValueInfo_IsConstantInitializer, source, &is_constant))
        return false;
    return !is_constant || value->rank > GPUFUSE_MAX_RANK ||
           (ASK(reading, ValueInfo_GetInitializerValue, source, &elements) &&
            constant_set(reading, value, elements));
}

bool outline_replace_constant(const struct host *host, struct outline *outline,
                              struct outline_value *value, const OrtValue *elements,
                              bool *may_differ, struct gpufuse_error *error) {
    struct outlining outlining = outlining_of(outline, host, error);
    ProtobufCBinaryData old = value->constant->raw_data;
    if (!constant_set(&outlining.reading, value, elements))
        return false;
    ProtobufCBinaryData new = value->constant->raw_data;
    if (old.len != new.len)
        *may_differ = true;
    else if (old.len > LARGEST_COPIED_CONSTANT) /* the old ones may be gone */
        *may_differ |= old.data != new.data;
    else if (old.len > 0)
        *may_differ |= memcmp(old.data, new.data, old.len) != 0;
    return true;
}

static int value_compare(const void *left, const void *right) {
    return strcmp(((const struct outline_value *)left)->name,
                  ((const struct outline_value *)right)->name);
}

struct outline_value *outline_find(const struct outline *outline, const char *name) {
    struct outline_value **found =
        tfind(&(struct outline_value){.name = (char *)name}, &outline->values, value_compare);
    return found ? *found : NULL;
}

static struct outline_value *value_read(struct outlining *outlining, const OrtValueInfo *source) {
    const struct reading *reading = &outlining->reading;
    const char *name;
    if (!ASK(reading, GetValueInfoName, source, &name))
        return NULL;
    void **values = &outlining->outline->values;
    struct outline_value *value = outline_find(outlining->outline, name);
    if (value)
        return value;
    value = reading_allocate(reading, 1, sizeof *value);
    bool is_captured = false;
    bool done = value && ASK(reading, ValueInfo_IsFromOuterScope, source, &is_captured) &&
                (value->name = reading_copy(reading, name)) && type_read(reading, source, value) &&
                constant_read(reading, source, value) &&
                (tsearch(value, values, value_compare) || error_out_of_memory(reading->error));
    outlining->outline->captures |= is_captured;
    return done ? value : NULL;
}

/* Subgraphs, which the importer takes as bytes */

static Onnx__ValueInfoProto **ports_name(struct outlining *outlining, const OrtValueInfo **sources,
                                         size_t count) {
    Onnx__ValueInfoProto **list = reading_allocate(&outlining->reading, count, sizeof *list);
    Onnx__ValueInfoProto *ports = reading_allocate(&outlining->reading, count, sizeof *ports);
    for (size_t i = 0; list && ports && i < count; i++) {
        const struct outline_value *value = value_read(outlining, sources[i]);
        if (!value)
            return NULL;
        onnx__value_info_proto__init(list[i] = &ports[i]);
        ports[i].name = value->name;
    }
    return ports ? list : NULL;
}

static bool body_describe(struct outlining *outlining, const OrtGraph *source,
                          Onnx__GraphProto *graph) {
    const struct reading *reading = &outlining->reading;
    const struct outline *body = outlining->outline;
    const OrtValueInfo **inputs = NULL, **outputs = NULL, **constants = NULL;
    bool done =
        ASK_LIST(reading, Graph_GetNumInputs, Graph_GetInputs, source, inputs, graph->n_input) &&
        ASK_LIST(reading, Graph_GetNumOutputs, Graph_GetOutputs, source, outputs,
                 graph->n_output) &&
        ASK_LIST(reading, Graph_GetNumInitializers, Graph_GetInitializers, source, constants,
                 graph->n_initializer) &&
        (graph->input = ports_name(outlining, inputs, graph->n_input)) &&
        (graph->output = ports_name(outlining, outputs, graph->n_output)) &&
        (graph->initializer = reading_allocate(reading, graph->n_initializer, sizeof(void *))) &&
        (graph->node = reading_allocate(reading, body->node_count, sizeof(void *)));
    for (size_t i = 0; done && i < graph->n_initializer; i++) {
        const struct outline_value *value = value_read(outlining, constants[i]);
        done = value && ((graph->initializer[i] = value->constant) ||
                         error_set(reading->error, GPUFUSE_ERROR_UNSUPPORTED,
                                   "initializer \"%s\" is no constant of ours", value->name));
    }
    for (size_t i = 0; done && i < body->node_count; i++) {
        struct outline_node *node = body->nodes[i];
        graph->node[graph->n_node++] = &node->message;
        if (node->obstacle || node->is_assigned)
            return error_set(reading->error, GPUFUSE_ERROR_UNSUPPORTED, "%s",
                             node->obstacle ? node->obstacle : "its body was shared out by itself");
    }
    return done;
}

static bool body_pack(const struct reading *reading, const OrtGraph *source,
                      Onnx__AttributeProto *attribute) {
    struct outline *body = outline_read(reading->host, source, reading->error);
    if (!body)
        return false;
    struct outlining outlining = outlining_of(body, reading->host, reading->error);
    Onnx__GraphProto graph = ONNX__GRAPH_PROTO__INIT;
    attribute->has_g = body_describe(&outlining, source, &graph) &&
                       (attribute->g.data = reading_allocate(
                            reading, onnx__graph_proto__get_packed_size(&graph), 1));
    if (attribute->has_g)
        attribute->g.len = onnx__graph_proto__pack(&graph, attribute->g.data);
    outline_free(body);
    return attribute->has_g;
}

static bool bodies_read(const struct reading *reading, struct outline_node *node) {
    const OrtGraph **bodies = NULL;
    const char **names = NULL;
    size_t count = 0;
    bool done = ASK(reading, Node_GetNumSubgraphs, node->source, &count) &&
                (bodies = reading_allocate(reading, count, sizeof *bodies)) &&
                (names = reading_allocate(reading, count, sizeof *names)) &&
                (count == 0 || ASK(reading, Node_GetSubgraphs, node->source, bodies, count, names));
    if (count > 0 && reading->host->version < FIRST_VERSION_OF_CAPTURES)
        return error_set(reading->error, GPUFUSE_ERROR_UNSUPPORTED,
                         "taking it whole needs ONNX Runtime 1.%d", FIRST_VERSION_OF_CAPTURES);
    for (size_t i = 0; done && i < count; i++)
        for (size_t j = 0; done && j < node->message.n_attribute; j++)
            if (strcmp(node->message.attribute[j]->name, names[i]) == 0)
                done = body_pack(reading, bodies[i], node->message.attribute[j]);
    return done;
}

/* Nodes */

/* Appends to `values`, and returns the names, with "" for each that is skipped. */
static char **operands_read(struct outlining *outlining, const OrtValueInfo **sources, size_t count,
                            struct outline_value **values, size_t *value_count) {
    char **names = reading_allocate(&outlining->reading, count, sizeof *names);
    for (size_t i = 0; names && i < count; i++) {
        names[i] = "";
        if (!sources[i])
            continue;
        struct outline_value *value = value_read(outlining, sources[i]);
        if (!value)
            return NULL;
        names[i] = value->name;
        values[(*value_count)++] = value;
    }
    return names;
}

static bool node_connect(struct outlining *outlining, struct outline_node *node) {
    const struct reading *reading = &outlining->reading;
    Onnx__NodeProto *message = &node->message;
    const OrtValueInfo **inputs = NULL, **captures = NULL, **outputs = NULL;
    size_t capture_count;
    bool done = ASK_LIST(reading, Node_GetNumInputs, Node_GetInputs, node->source, inputs,
                         message->n_input) &&
                ASK_LIST(reading, Node_GetNumImplicitInputs, Node_GetImplicitInputs, node->source,
                         captures, capture_count) &&
                ASK_LIST(reading, Node_GetNumOutputs, Node_GetOutputs, node->source, outputs,
                         message->n_output) &&
                (node->reads =
                     reading_allocate(reading, message->n_input + capture_count, sizeof(void *))) &&
                (node->writes = reading_allocate(reading, message->n_output, sizeof(void *))) &&
                (message->input = operands_read(outlining, inputs, message->n_input, node->reads,
                                                &node->read_count)) &&
                operands_read(outlining, captures, capture_count, node->reads, &node->read_count) &&
                (message->output = operands_read(outlining, outputs, message->n_output,
                                                 node->writes, &node->write_count));
    for (size_t i = 0; done && i < node->read_count; i++)
        node->reads[i]->reader_count++;
    for (size_t i = 0; done && i < node->write_count; i++)
        node->writes[i]->producer = node;
    return done;
}

/* One that cannot be read is the node's obstacle, and no failure. */
static bool attributes_read(const struct reading *reading, struct outline_node *node) {
    Onnx__NodeProto *message = &node->message;
    const OrtOpAttr **sources = NULL;
    if (!ASK_LIST(reading, Node_GetNumAttributes, Node_GetAttributes, node->source, sources,
                  message->n_attribute) ||
        !(message->attribute = reading_allocate(reading, message->n_attribute, sizeof(void *))))
        return false;
    bool done = true;
    for (size_t i = 0; done && i < message->n_attribute; i++)
        done = (message->attribute[i] = attribute_read(reading, sources[i])) != NULL;
    return (done && bodies_read(reading, node)) ||
           (node->obstacle = reading_copy(reading, reading->error->message));
}

static struct outline_node *node_read(struct outlining *outlining, const OrtNode *source) {
    const struct reading *reading = &outlining->reading;
    struct outline_node *node = reading_allocate(reading, 1, sizeof *node);
    const char *name, *type, *domain, *provider;
    if (!node || !ASK(reading, Node_GetName, source, &name) ||
        !ASK(reading, Node_GetOperatorType, source, &type) ||
        !ASK(reading, Node_GetDomain, source, &domain) ||
        !ASK(reading, Node_GetEpName, source, &provider))
        return NULL;
    onnx__node_proto__init(&node->message);
    node->source = source;
    node->is_assigned = provider && *provider;
    bool done = (node->message.name = reading_copy(reading, name)) &&
                (node->message.op_type = reading_copy(reading, type)) &&
                (node->message.domain = reading_copy(reading, domain)) &&
                node_connect(outlining, node) && attributes_read(reading, node);
    return done ? node : NULL;
}

/* The graph */

static bool opsets_read(const struct reading *reading, const OrtGraph *graph,
                        struct outline *outline) {
    size_t count = 0;
    if (!ASK(reading, Graph_GetNumOperatorSets, graph, &count))
        return false;
    const char **domains = reading_allocate(reading, count, sizeof *domains);
    int64_t *versions = reading_allocate(reading, count, sizeof *versions);
    Onnx__OperatorSetIdProto *opsets = reading_allocate(reading, count, sizeof *opsets);
    outline->opsets = reading_allocate(reading, count, sizeof(void *));
    if (!domains || !versions || !opsets || !outline->opsets ||
        !ASK(reading, Graph_GetOperatorSets, graph, domains, versions, count))
        return false;
    for (size_t i = 0; i < count; i++) {
        onnx__operator_set_id_proto__init(&opsets[i]);
        opsets[i].version = versions[i];
        if (!(opsets[i].domain = reading_copy(reading, domains[i])))
            return false;
        outline->opsets[outline->opset_count++] = &opsets[i];
    }
    return true;
}

static bool graph_read(struct outlining *outlining, const OrtGraph *graph) {
    const struct reading *reading = &outlining->reading;
    struct outline *outline = outlining->outline;
    const OrtNode **nodes = NULL;
    const OrtValueInfo **outputs = NULL;
    size_t output_count;
    if (!opsets_read(reading, graph, outline) ||
        !ASK_LIST(reading, Graph_GetNumNodes, Graph_GetNodes, graph, nodes, outline->node_count) ||
        !ASK_LIST(reading, Graph_GetNumOutputs, Graph_GetOutputs, graph, outputs, output_count) ||
        !(outline->nodes = reading_allocate(reading, outline->node_count, sizeof(void *))))
        return false;
    for (size_t i = 0; i < outline->node_count; i++)
        if (!(outline->nodes[i] = node_read(outlining, nodes[i])))
            return false;
    for (size_t i = 0; i < output_count; i++) {
        struct outline_value *output = value_read(outlining, outputs[i]);
        if (!output)
            return false;
        output->reader_count++;
    }
    return true;
}

static struct outline *outline_new(struct gpufuse_error *error) {
    struct outline *outline = calloc(1, sizeof *outline);
    if (outline && msgpack_zone_init(&outline->zone, MSGPACK_ZONE_CHUNK_SIZE))
        return outline;
    free(outline);
    error_out_of_memory(error);
    return NULL;
}

struct outline *outline_read(const struct host *host, const OrtGraph *graph,
                             struct gpufuse_error *error) {
    struct outline *outline = outline_new(error);
    if (!outline)
        return NULL;
    struct outlining outlining = outlining_of(outline, host, error);
    if (graph_read(&outlining, graph))
        return outline;
    outline_free(outline);
    return NULL;
}

struct outline *outline_read_node(const struct host *host, const OrtNode *node,
                                  const OrtGraph *near, struct gpufuse_error *error) {
    struct outline *outline = outline_new(error);
    if (!outline)
        return NULL;
    struct outlining outlining = outlining_of(outline, host, error);
    outline->node_count = 1;
    if (!opsets_read(&outlining.reading, near, outline) ||
        !(outline->nodes = reading_allocate(&outlining.reading, 1, sizeof(void *))) ||
        !(outline->nodes[0] = node_read(&outlining, node))) {
        outline_free(outline);
        return NULL;
    }
    for (size_t i = 0; i < outline->nodes[0]->write_count; i++)
        outline->nodes[0]->writes[i]->reader_count++;
    return outline;
}

static void value_keep(void *value) {
    (void)value;
}

void outline_free(struct outline *outline) {
    if (!outline)
        return;
    tdestroy(outline->values, value_keep);
    msgpack_zone_destroy(&outline->zone);
    free(outline);
}
