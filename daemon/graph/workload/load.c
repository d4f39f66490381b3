#include "daemon/graph/workload/load.h"

#include "proto/error.h"
#include "proto/message.h"

#include <inttypes.h>
#include <string.h>

#define WORKLOAD_VERSION 1

static void **name_slot(struct loader *loader, const char *name) {
    return map_slot(loader->arena, &loader->names, name, strlen(name));
}

struct graph_value *loader_define(struct loader *loader, const char *name, enum gpufuse_dtype dtype,
                                  enum value_origin origin) {
    struct graph *graph = loader->graph;
    struct graph_value *value = NEW(loader->arena, struct graph_value);
    *value = (struct graph_value){
        .id = graph->value_count, .name = name, .dtype = dtype, .origin = origin};
    APPEND(loader->arena, graph->values, graph->value_count, value);
    graph->uses_f64 |= dtype == GPUFUSE_F64;
    if (name) {
        void **slot = name_slot(loader, name);
        if (*slot)
            arena_refuse(loader->arena, "the name '%.200s' is defined twice", name);
        *slot = value;
    }
    return value;
}

static noreturn void refuse_unknown_tensor(struct loader *loader, const char *name) {
    const char **known = NULL;
    size_t count = 0;
    for (size_t i = 0; i < loader->graph->value_count; i++)
        if (loader->graph->values[i]->name)
            APPEND(loader->arena, known, count, loader->graph->values[i]->name);
    document_refuse_unknown(loader->arena, "or not yet defined tensor", name, known, count);
}

struct graph_value *loader_use(struct loader *loader, const msgpack_object *name) {
    const char *text = document_text(loader->arena, name, "a tensor's name");
    struct graph_value *value = *name_slot(loader, text);
    if (!value)
        refuse_unknown_tensor(loader, text);
    return value;
}

static void load_port(struct loader *loader, const msgpack_object *entry, enum value_origin origin,
                      size_t index, struct graph_port *port) {
    struct arena *arena = loader->arena;
    bool constant = origin == VALUE_CONSTANT;
    const char *kind = constant ? "constant" : "input";
    loader->place = arena_print(arena, "%s %zu", kind, index);
    document_check_keys(arena, entry, "key",
                        constant ? FIELDS("name", "dtype", "shape", "data", "file")
                                 : FIELDS("name", "dtype", "shape"));
    port->name = document_text(arena, document_require(arena, entry, "name"), "the name");

    loader->place = arena_print(arena, "%s '%.200s'", kind, port->name);
    port->dtype = document_dtype(arena, document_require(arena, entry, "dtype"), "the dtype");
    port->shape = document_shape(arena, document_require(arena, entry, "shape"),
                                 constant ? NULL : port->symbols);
    if (message_find(entry, "file"))
        arena_refuse(arena, "the daemon reads no files: bind the constant by name at load");
    if (message_find(entry, "data"))
        port->data = document_data(arena, message_find(entry, "data"), port->dtype, &port->shape);
    loader_define(loader, port->name, port->dtype, origin)->port = index;
    loader->place = NULL;
}

static struct graph_port *load_ports(struct loader *loader, const char *key,
                                     enum value_origin origin, size_t *count) {
    msgpack_object_array list =
        document_list(loader->arena, message_find(loader->workload, key), key);
    struct graph_port *ports = NEW_ARRAY(loader->arena, struct graph_port, list.size);
    for (size_t i = 0; i < list.size; i++)
        load_port(loader, &list.ptr[i], origin, i, &ports[i]);
    *count = list.size;
    return ports;
}

static const struct operator_rule *find_rule(struct loader *loader, const char *name) {
    const struct operator_table *table = loader->table;
    for (size_t i = 0; i < table->count; i++)
        if (*table->names[i] == *name && strcmp(table->names[i], name) == 0)
            return &table->rules[i];
    document_refuse_unknown(loader->arena, "operator", name, table->names, table->count);
}

static void load_operation(struct loader *loader, const msgpack_object *entry,
                           struct operation *operation) {
    struct arena *arena = loader->arena;
    loader->operation = operation;
    document_check_keys(arena, entry, "key", FIELDS("op", "in", "out", "attrs", "name"));
    operation->rule =
        find_rule(loader, document_text(arena, document_require(arena, entry, "op"), "'op'"));
    const msgpack_object *name = message_find(entry, "name");
    if (name && !message_text_is(name, ""))
        operation->name = document_text(arena, name, "the name");
    attributes_load(loader, operation, message_find(entry, "attrs"));
    operands_load(loader, operation, document_list(arena, message_find(entry, "in"), "'in'"),
                  document_list(arena, document_require(arena, entry, "out"), "'out'"));
    loader->operation = NULL;
}

static void load_operations(struct loader *loader) {
    struct graph *graph = loader->graph;
    msgpack_object_array list =
        document_list(loader->arena, message_find(loader->workload, "ops"), "ops");
    if (list.size > loader->max_operations)
        arena_fail(loader->arena, GPUFUSE_ERROR_LIMIT,
                   "the workload has %u operators; the limit is %zu", list.size,
                   loader->max_operations);
    graph->operations = NEW_ARRAY(loader->arena, struct operation, list.size);
    graph->operation_count = list.size;
    for (size_t i = 0; i < list.size; i++) {
        graph->operations[i].index = i;
        load_operation(loader, &list.ptr[i], &graph->operations[i]);
    }
}

static void load_outputs(struct loader *loader) {
    struct arena *arena = loader->arena;
    struct graph *graph = loader->graph;
    msgpack_object_array list =
        document_list(arena, document_require(arena, loader->workload, "outputs"), "outputs");
    if (list.size == 0)
        arena_refuse(arena, "the workload has no outputs");
    graph->outputs = NEW_ARRAY(arena, struct graph_port, list.size);
    graph->results = NEW_ARRAY(arena, struct graph_value *, list.size);
    graph->output_count = list.size;
    bool *listed = NEW_ARRAY(arena, bool, graph->value_count);
    loader->place = "outputs";
    for (size_t i = 0; i < list.size; i++) {
        struct graph_value *value = graph->results[i] = loader_use(loader, &list.ptr[i]);
        if (listed[value->id])
            arena_refuse(arena, "'%.200s' is listed twice", value->name);
        listed[value->id] = true;
        graph->outputs[i] = (struct graph_port){.name = value->name, .dtype = value->dtype};
    }
}

/* A value sets a shape if planning reads it, or reads something computed from its elements. */
static void mark_shape_setters(struct graph *graph) {
    for (size_t i = graph->operation_count; i-- > 0;) {
        struct operation *operation = &graph->operations[i];
        for (size_t j = 0; j < operation->output_count; j++)
            operation->sets_shape |= operation->outputs[j] && operation->outputs[j]->sets_shape;
        for (size_t j = 0; j < operation->input_count; j++) {
            char letter = operation_input_letter(operation, j);
            if (operation->inputs[j] && letter != 'A')
                operation->inputs[j]->sets_shape |=
                    operation->sets_shape || letter == 'N' || letter == 'R';
        }
    }
    for (size_t i = 0; i < graph->value_count; i++) {
        const struct graph_value *value = graph->values[i];
        if (value->origin == VALUE_INPUT)
            graph->inputs[value->port].sets_shape = value->sets_shape;
        else if (value->origin == VALUE_CONSTANT)
            graph->constants[value->port].sets_shape = value->sets_shape;
    }
}

static void count_readers(struct graph *graph) {
    for (size_t i = 0; i < graph->output_count; i++)
        graph->results[i]->readers++;
    for (size_t i = 0; i < graph->operation_count; i++) {
        const struct operation *operation = &graph->operations[i];
        for (size_t j = 0; j < operation->input_count; j++)
            if (operation->inputs[j])
                operation->inputs[j]->readers += operation_input_letter(operation, j) != 'A';
    }
}

static void load_settings(struct arena *arena, const msgpack_object *workload,
                          struct graph *graph) {
    const msgpack_object *version = message_find(workload, "version");
    int64_t number = version ? document_number(arena, version, "the version", GPUFUSE_I64).integer
                             : WORKLOAD_VERSION;
    if (number != WORKLOAD_VERSION)
        arena_fail(arena, GPUFUSE_ERROR_UNSUPPORTED,
                   "the workload has version %" PRId64 "; this release reads version %d", number,
                   WORKLOAD_VERSION);
    document_check_keys(arena, workload, "workload key",
                        FIELDS("version", "inputs", "constants", "ops", "outputs", "precision",
                               "fuse", "reproducible"));
    document_require(arena, workload, "version");

    const msgpack_object *precision = message_find(workload, "precision");
    if (precision)
        graph->precision = document_choice(arena, precision, "the precision", "f32|tf32|f16");
    graph->fuse = document_flag(arena, message_find(workload, "fuse"), "'fuse'", true);
    graph->reproducible =
        document_flag(arena, message_find(workload, "reproducible"), "'reproducible'", false);
}

static void load(void *context) {
    struct loader *loader = context;
    struct graph *graph = loader->graph = NEW(loader->arena, struct graph);
    graph->arena = loader->arena;
    loader->parsed = NEW_ARRAY(loader->arena, struct attribute_rules *, loader->table->count);
    load_settings(loader->arena, loader->workload, graph);
    graph->inputs = load_ports(loader, "inputs", VALUE_INPUT, &graph->input_count);
    graph->constants = load_ports(loader, "constants", VALUE_CONSTANT, &graph->constant_count);
    load_operations(loader);
    load_outputs(loader);
    mark_shape_setters(graph);
    count_readers(graph);
}

struct graph *graph_read(const msgpack_object *workload, const struct operator_table *table,
                         size_t max_operations, struct gpufuse_error *error) {
    struct loader loader = {.arena = arena_new(error),
                            .workload = workload,
                            .table = table,
                            .max_operations = max_operations};
    if (!loader.arena)
        return NULL;
    if (arena_run(loader.arena, load, &loader, error))
        return loader.graph;
    if (loader.operation)
        operation_blame(loader.operation, error);
    else if (loader.place)
        error_prefix(error, "%s", loader.place);
    arena_free(loader.arena);
    return NULL;
}

void graph_free(struct graph *graph) {
    if (graph)
        arena_free(graph->arena);
}
