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
    *value = (struct graph_value){.id = graph->value_count,
                                  .name = name,
                                  .dtype = dtype,
                                  .origin = origin,
                                  .block = loader->block};
    APPEND(loader->arena, graph->values, graph->value_count, value);
    graph->uses_f64 |= dtype == GPUFUSE_F64;
    if (name) {
        void **slot = name_slot(loader, name);
        const struct graph_value *hidden = *slot;
        if (hidden && hidden->block == loader->block)
            arena_refuse(loader->arena, "the name '%.200s' is defined twice", name);
        *slot = value;
        if (loader->block->depth > 0)
            APPEND(loader->arena, loader->hidings, loader->hiding_count,
                   ((struct hiding){.slot = slot, .hidden = (void *)hidden}));
    }
    return value;
}

static noreturn void refuse_unknown_tensor(struct loader *loader, const char *name) {
    const char **known = NULL;
    size_t count = 0;
    for (size_t i = 0; i < loader->graph->value_count; i++)
        if (loader->graph->values[i]->name && *name_slot(loader, loader->graph->values[i]->name))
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

static void port_bind_as_bytes(struct arena *arena, struct graph_port *port,
                               struct graph_value *value) {
    for (int i = 0; i < port->shape.rank; i++)
        if (port->symbols[i])
            arena_refuse(arena, "a shape of %s may have no symbol, as its bytes would not tell it",
                         dtype_name(port->dtype));
    size_t count = (size_t)shape_count(shape_from_public(&port->shape)).at_hand;
    value->contents.shape = port->shape;
    port->shape =
        (struct gpufuse_shape){.rank = 1, .dims = {(int64_t)dtype_bytes(port->dtype, count)}};
    port->dtype = GPUFUSE_U8;
    port->is_packed = true;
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
    struct graph_value *value = loader_define(loader, port->name, port->dtype, origin);
    value->port = index;
    port->value = value;
    if (dtype_is_packed(port->dtype))
        port_bind_as_bytes(arena, port, value);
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

static void block_add(struct loader *loader, struct operation *operation) {
    operation->id = loader->last_id++;
    APPEND(loader->arena, loader->block->operations, loader->block->operation_count, operation);
}

static struct operation *add_counter(struct loader *loader, const struct operation *operation,
                                     struct graph_value *mask) {
    struct arena *arena = loader->arena;
    struct operator_rule *rule = arena_copy(arena, operation->rule, sizeof *rule);
    *rule = (struct operator_rule){.name = rule->name, .signature = "V>IV", .lower = rule->count};
    struct operation *counter = NEW(arena, struct operation);
    *counter = (struct operation){.rule = rule,
                                  .index = operation->index,
                                  .name = operation->name,
                                  .inputs = arena_copy(arena, &mask, sizeof mask),
                                  .input_count = 1,
                                  .outputs = NEW_ARRAY(arena, struct graph_value *, 2),
                                  .output_count = 2};
    for (size_t i = 0; i < 2; i++) {
        counter->outputs[i] =
            loader_define(loader, NULL, i ? GPUFUSE_U64 : GPUFUSE_I64, VALUE_RESULT);
        counter->outputs[i]->producer = counter;
    }
    block_add(loader, counter);
    return counter;
}

/* How many elements a mask chooses must be read back, so the operation is done in two halves. The
 * first gives that count with the mask's shape, and a ledger that the second takes in its place.
 * A block counts each mask once, and so planning knows that all it chooses are equally many. */
static void split_off_count(struct loader *loader, struct operation *operation) {
    struct graph_value **place = &operation->inputs[operation->input_count - 1], *mask = *place;
    if (!mask->counter || mask->counter->outputs[0]->block != loader->block)
        mask->counter = add_counter(loader, operation, mask);
    operation->captures = mask->counter->outputs;
    operation->capture_count = 1;
    *place = mask->counter->outputs[1];
}

static void load_operation(struct loader *loader, const msgpack_object *entry,
                           struct operation *operation) {
    struct arena *arena = loader->arena;
    struct operation *around = loader->operation;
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
    if (operation->rule->count)
        split_off_count(loader, operation);
    block_add(loader, operation);
    loader->operation = around;
}

void loader_read_operations(struct loader *loader, const msgpack_object *list) {
    msgpack_object_array entries = document_list(loader->arena, list, "ops");
    size_t first = loader->operations_read;
    loader->operations_read += entries.size;
    for (size_t i = 0; i < entries.size; i++) {
        struct operation *operation = &loader->graph->operations[first + i];
        operation->index = first + i;
        load_operation(loader, &entries.ptr[i], operation);
    }
}

static void load_operations(struct loader *loader) {
    struct graph *graph = loader->graph;
    const msgpack_object *list = message_find(loader->workload, "ops");
    size_t count = document_list(loader->arena, list, "ops").size + subgraphs_index(loader);
    if (count > loader->max_operations)
        arena_fail(loader->arena, GPUFUSE_ERROR_LIMIT,
                   "the workload has %zu operators; the limit is %zu", count,
                   loader->max_operations);
    graph->operations = NEW_ARRAY(loader->arena, struct operation, count);
    graph->operation_count = count;
    loader_read_operations(loader, list);
    subgraphs_check_use(loader);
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
        graph->outputs[i] =
            (struct graph_port){.name = value->name,
                                .dtype = dtype_is_packed(value->dtype) ? GPUFUSE_U8 : value->dtype,
                                .is_packed = dtype_is_packed(value->dtype)};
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
        for (size_t j = 0; j < 2 && operation->blocks[j]; j++)
            for (size_t k = 0; k < operation->blocks[j]->result_count; k++)
                operation->blocks[j]->results[k]->readers++;
    }
}

static void find_possible_dummies(struct graph *graph) {
    bool *is_needed = NEW_ARRAY(graph->arena, bool, graph->input_count);
    for (size_t i = 0; i < graph->body->operation_count; i++) {
        const struct operation *operation = graph->body->operations[i];
        for (size_t j = 0; j < operation_read_count(operation); j++) {
            const struct graph_value *value = operation_read(operation, j);
            if (!value || value->origin != VALUE_INPUT)
                continue;
            is_needed[value->port] |=
                operation->rule->control != CONTROL_IF || j < operation->input_count;
            graph->inputs[value->port].may_disagree = !is_needed[value->port];
        }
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
                        FIELDS("version", "inputs", "constants", "ops", "outputs", "subgraphs",
                               "precision", "fuse", "reproducible"));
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
    graph->whole = graph;
    graph->holders = 1;
    graph->body = loader->block = NEW(loader->arena, struct graph_block);
    loader->parsed = NEW_ARRAY(loader->arena, struct attribute_rules *, loader->table->count);
    load_settings(loader->arena, loader->workload, graph);
    graph->inputs = load_ports(loader, "inputs", VALUE_INPUT, &graph->input_count);
    graph->constants = load_ports(loader, "constants", VALUE_CONSTANT, &graph->constant_count);
    load_operations(loader);
    load_outputs(loader);
    count_readers(graph);
    find_possible_dummies(graph);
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

struct graph *graph_retain(struct graph *graph) {
    graph->whole->holders++;
    return graph;
}

void graph_free(struct graph *graph) {
    if (graph && --graph->whole->holders == 0)
        arena_free(graph->arena);
}
