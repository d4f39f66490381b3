#include "client/provider/excerpt.h"

#include "client/import/entry/decoded.h"

enum { LARGEST_CONSTANT_ON_TRIAL = 64 << 10 };

/* All the messages that describe one input or output. */
struct port {
    Onnx__ValueInfoProto info;
    Onnx__TypeProto type;
    Onnx__TypeProto__Tensor tensor;
    Onnx__TensorShapeProto shape;
    Onnx__TensorShapeProto__Dimension axes[GPUFUSE_MAX_RANK], *axis_list[GPUFUSE_MAX_RANK];
};

static void axis_describe(Onnx__TensorShapeProto__Dimension *dimension,
                          const struct outline_value *value, const struct gpufuse_shape *seen,
                          size_t axis) {
    onnx__tensor_shape_proto__dimension__init(dimension);
    if (seen && ((size_t)seen->rank != value->rank || seen->dims[axis] != value->dims[axis]))
        return;
    if (value->dims[axis] >= 0) {
        dimension->value_case = ONNX__TENSOR_SHAPE_PROTO__DIMENSION__VALUE_DIM_VALUE;
        dimension->dim_value = value->dims[axis];
    } else {
        dimension->value_case = ONNX__TENSOR_SHAPE_PROTO__DIMENSION__VALUE_DIM_PARAM;
        dimension->dim_param = value->symbols[axis];
    }
}

static Onnx__ValueInfoProto *port_describe(const struct reading *reading,
                                           const struct outline_value *value,
                                           const struct gpufuse_shape *seen) {
    if (value->kind != ONNX_TYPE_TENSOR) {
        error_set(reading->error, GPUFUSE_ERROR_UNSUPPORTED, "\"%s\" is no tensor", value->name);
        return NULL;
    }
    struct port *port = reading_allocate(reading, 1, sizeof *port);
    if (!port)
        return NULL;
    *port = (struct port){.info = ONNX__VALUE_INFO_PROTO__INIT,
                          .type = ONNX__TYPE_PROTO__INIT,
                          .tensor = ONNX__TYPE_PROTO__TENSOR__INIT,
                          .shape = ONNX__TENSOR_SHAPE_PROTO__INIT};
    port->info.name = value->name;
    port->info.type = &port->type;
    port->type.value_case = ONNX__TYPE_PROTO__VALUE_TENSOR_TYPE;
    port->type.tensor_type = &port->tensor;
    port->tensor.elem_type = (int32_t)value->type;
    port->tensor.shape = &port->shape;
    port->shape.dim = port->axis_list;
    port->shape.n_dim = seen ? (size_t)seen->rank : value->rank;
    for (size_t axis = 0; axis < port->shape.n_dim; axis++)
        axis_describe(port->axis_list[axis] = &port->axes[axis], value, seen, axis);
    return &port->info;
}

/* Starts this excerpt's notes on a value, when it is first met. */
static bool value_meet(const struct outline *outline, struct outline_value *value,
                       struct gpufuse_error *error) {
    if (value->excerpt.number != outline->excerpt_count) {
        memset(&value->excerpt, 0, sizeof value->excerpt);
        value->excerpt.number = outline->excerpt_count;
    }
    return value->rank <= GPUFUSE_MAX_RANK ||
           error_set(error, GPUFUSE_ERROR_UNSUPPORTED, "\"%s\" has more than %d axes", value->name,
                     GPUFUSE_MAX_RANK);
}

static bool node_meet(const struct outline *outline, const struct outline_node *node,
                      struct gpufuse_error *error) {
    for (size_t i = 0; i < node->read_count; i++) {
        if (!value_meet(outline, node->reads[i], error))
            return false;
        node->reads[i]->excerpt.reader_count++;
        node->reads[i]->excerpt.is_needed |= node->needs_weights;
    }
    for (size_t i = 0; i < node->write_count; i++) {
        if (!value_meet(outline, node->writes[i], error))
            return false;
        node->writes[i]->excerpt.is_made = true;
    }
    return true;
}

static bool graph_take_in(const struct reading *reading, const struct excerpt *excerpt,
                          struct outline_value *value, Onnx__GraphProto *graph) {
    if (value->excerpt.is_made)
        return true;
    value->excerpt.is_made = true;
    if (value->constant && (!excerpt->is_trial || value->excerpt.is_needed ||
                            value->constant->raw_data.len <= LARGEST_CONSTANT_ON_TRIAL)) {
        graph->initializer[graph->n_initializer++] = value->constant;
        return true;
    }
    const struct gpufuse_shape *seen =
        excerpt->misfits ? &excerpt->misfits[graph->n_input].shape : NULL;
    return (graph->input[graph->n_input++] = port_describe(reading, value, seen)) != NULL;
}

static bool graph_describe(const struct reading *reading, const struct excerpt *excerpt,
                           Onnx__GraphProto *graph) {
    size_t reads = 0, writes = 0;
    excerpt->outline->excerpt_count++;
    for (size_t i = 0; i < excerpt->node_count; i++) {
        if (!node_meet(excerpt->outline, excerpt->nodes[i], reading->error))
            return false;
        reads += excerpt->nodes[i]->read_count;
        writes += excerpt->nodes[i]->write_count;
    }
    bool done = (graph->node = reading_allocate(reading, excerpt->node_count, sizeof(void *))) &&
                (graph->input = reading_allocate(reading, reads, sizeof(void *))) &&
                (graph->initializer = reading_allocate(reading, reads, sizeof(void *))) &&
                (graph->output = reading_allocate(reading, writes, sizeof(void *)));
    for (size_t i = 0; done && i < excerpt->node_count; i++) {
        struct outline_node *node = excerpt->nodes[i];
        graph->node[graph->n_node++] = &node->message;
        for (size_t j = 0; done && j < node->read_count; j++)
            done = graph_take_in(reading, excerpt, node->reads[j], graph);
        for (size_t j = 0; done && j < node->write_count; j++) {
            const struct outline_value *value = node->writes[j];
            if (value->reader_count > value->excerpt.reader_count)
                done = (graph->output[graph->n_output++] = port_describe(reading, value, NULL));
        }
    }
    return done;
}

static struct gpufuse_workload *
import_load(const struct reading *reading, struct gpufuse_import *import, const struct link *link) {
    size_t size, count = gpufuse_import_constant_count(import);
    struct gpufuse_constant *constants = reading_allocate(reading, count, sizeof *constants);
    const char *precision = link->options[LINK_PRECISION];
    if (!constants ||
        (precision && !gpufuse_import_set_precision(import, precision, reading->error)))
        return NULL;
    for (size_t i = 0; i < count; i++) {
        const struct gpufuse_array *array = gpufuse_import_constant(import, i);
        constants[i] = (struct gpufuse_constant){.name = gpufuse_import_constant_name(import, i),
                                                 .dtype = array->dtype,
                                                 .shape = array->shape,
                                                 .data = array->data};
    }
    const void *encoded = gpufuse_import_workload(import, &size);
    return gpufuse_workload_load(link->connection, encoded, size, constants, count, reading->error);
}

struct gpufuse_workload *excerpt_load(const struct excerpt *excerpt, const struct link *link,
                                      struct gpufuse_error *error) {
    msgpack_zone zone;
    if (!msgpack_zone_init(&zone, MSGPACK_ZONE_CHUNK_SIZE)) {
        error_out_of_memory(error);
        return NULL;
    }
    struct reading reading = {.zone = &zone, .error = error};
    Onnx__GraphProto graph = ONNX__GRAPH_PROTO__INIT;
    Onnx__ModelProto model = ONNX__MODEL_PROTO__INIT;
    model.graph = &graph;
    model.opset_import = excerpt->outline->opsets;
    model.n_opset_import = excerpt->outline->opset_count;
    struct gpufuse_import *import =
        graph_describe(&reading, excerpt, &graph) ? import_decoded(&model, error) : NULL;
    struct gpufuse_workload *workload = import ? import_load(&reading, import, link) : NULL;
    gpufuse_import_free(import);
    msgpack_zone_destroy(&zone);
    return workload;
}
