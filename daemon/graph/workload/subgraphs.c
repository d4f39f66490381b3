/* The branches of an If, and the body of a Loop or a Scan. They lie side by side in the workload's
 * "subgraphs", so that their nesting is not the document's, and each is read where its one user
 * names it. */
#include "daemon/graph/workload/load.h"

#include "proto/message.h"

#include <string.h>

struct subgraph {
    const msgpack_object *entry;
    bool is_used;
};

static void **subgraph_slot(struct loader *loader, const char *name) {
    return map_slot(loader->arena, &loader->subgraphs, name, strlen(name));
}

static msgpack_object_array subgraph_list(struct loader *loader) {
    return document_list(loader->arena, message_find(loader->workload, "subgraphs"), "subgraphs");
}

static const char *subgraph_name(struct arena *arena, const msgpack_object *entry) {
    return document_text(arena, document_require(arena, entry, "name"), "a subgraph's name");
}

size_t subgraphs_index(struct loader *loader) {
    struct arena *arena = loader->arena;
    msgpack_object_array list = subgraph_list(loader);
    size_t operation_count = 0;
    for (size_t i = 0; i < list.size; i++) {
        const msgpack_object *entry = &list.ptr[i];
        loader->place = arena_print(arena, "subgraph %zu", i);
        document_check_keys(arena, entry, "key", FIELDS("name", "inputs", "ops", "outputs"));
        const char *name = subgraph_name(arena, entry);
        void **slot = subgraph_slot(loader, name);
        if (*slot)
            arena_refuse(arena, "the name '%.200s' is given twice", name);
        *slot = arena_copy(arena, &(struct subgraph){.entry = entry}, sizeof(struct subgraph));
        operation_count += document_list(arena, message_find(entry, "ops"), "ops").size;
    }
    loader->place = NULL;
    return operation_count;
}

void subgraphs_check_use(struct loader *loader) {
    msgpack_object_array list = subgraph_list(loader);
    for (size_t i = 0; i < list.size; i++) {
        const char *name = subgraph_name(loader->arena, &list.ptr[i]);
        if (!((const struct subgraph *)*subgraph_slot(loader, name))->is_used)
            arena_refuse(loader->arena, "no operator uses the subgraph '%.200s'", name);
    }
}

static const msgpack_object *subgraph_take(struct loader *loader, const char *name) {
    struct subgraph *subgraph = *subgraph_slot(loader, name);
    if (!subgraph)
        arena_refuse(loader->arena, "there is no subgraph '%.200s'", name);
    if (subgraph->is_used)
        arena_refuse(loader->arena, "the subgraph '%.200s' is used twice", name);
    if (loader->block->depth == MAX_BLOCK_DEPTH)
        arena_fail(loader->arena, GPUFUSE_ERROR_LIMIT, "subgraphs may be nested %d deep",
                   MAX_BLOCK_DEPTH);
    subgraph->is_used = true;
    return subgraph->entry;
}

static void capture(struct arena *arena, struct operation *operation, struct map *seen,
                    const struct graph_block *block, struct graph_value *value) {
    if (!value || value->block == block)
        return;
    void **slot = map_slot(arena, seen, &value->id, sizeof value->id);
    if (!*slot)
        APPEND(arena, operation->captures, operation->capture_count, value);
    *slot = value;
}

static void note_captures(struct arena *arena, struct operation *operation,
                          const struct graph_block *block) {
    struct map seen = {0};
    for (size_t i = 0; i < block->operation_count; i++)
        for (size_t j = 0; j < operation_read_count(block->operations[i]); j++)
            capture(arena, operation, &seen, block, operation_read(block->operations[i], j));
    for (size_t i = 0; i < block->result_count; i++)
        capture(arena, operation, &seen, block, block->results[i]);
}

/* An If has one input and no parameters. Else they match, but a Loop's first two may be missing. */
static void load_parameters(struct loader *loader, const struct operation *operation,
                            const char *name, msgpack_object_array names) {
    struct graph_block *block = loader->block;
    size_t first = loop_first_parameter(operation);
    size_t count = operation->rule->control == CONTROL_IF ? 0 : MAX(first, operation->input_count);
    if (names.size != count)
        arena_refuse(loader->arena, "the subgraph '%.200s' has %u inputs, but %zu were expected",
                     name, names.size, count);
    for (size_t i = 0; i < count; i++) {
        if (i >= first && !operation->inputs[i])
            arena_refuse(loader->arena, "input %zu cannot be left out", i);
        enum gpufuse_dtype dtype = i >= first ? operation->inputs[i]->dtype
                                   : i == 0   ? GPUFUSE_I64
                                              : GPUFUSE_BOOL;
        const char *text = document_text(loader->arena, &names.ptr[i], "an input's name");
        APPEND(loader->arena, block->parameters, block->parameter_count,
               loader_define(loader, text, dtype, VALUE_PARAMETER));
    }
}

static struct graph_block *load_block(struct loader *loader, struct operation *operation,
                                      const char *attribute) {
    struct arena *arena = loader->arena;
    const char *name = operation_attribute(operation, attribute)->subgraph;
    const msgpack_object *entry = subgraph_take(loader, name);
    struct graph_block *around = loader->block,
                       *block = loader->block = NEW(arena, struct graph_block);
    size_t hidings = loader->hiding_count;
    block->depth = around->depth + 1;

    load_parameters(loader, operation, name,
                    document_list(arena, message_find(entry, "inputs"), "inputs"));
    loader_read_operations(loader, message_find(entry, "ops"));
    msgpack_object_array results =
        document_list(arena, document_require(arena, entry, "outputs"), "outputs");
    for (size_t i = 0; i < results.size; i++)
        APPEND(arena, block->results, block->result_count, loader_use(loader, &results.ptr[i]));
    size_t expected = operation->output_count + loop_first_result(operation);
    if (block->result_count != expected)
        arena_refuse(arena, "the subgraph '%.200s' has %zu outputs, but %zu were expected", name,
                     block->result_count, expected);
    note_captures(arena, operation, block);

    while (loader->hiding_count > hidings) {
        const struct hiding *hiding = &loader->hidings[--loader->hiding_count];
        *hiding->slot = hiding->hidden;
    }
    loader->block = around;
    return block;
}

static void require_like(struct arena *arena, const struct graph_value *result,
                         const struct graph_value *model) {
    if (result->dtype != model->dtype)
        arena_refuse(arena, "the subgraph's output '%.200s' is %s, but '%.200s' is %s",
                     result->name, dtype_name(result->dtype), model->name,
                     dtype_name(model->dtype));
}

static void require_entries(struct arena *arena, const struct operation *scan, const char *name,
                            size_t count) {
    const struct attribute *list = operation_attribute(scan, name);
    if (list && (size_t)list->tensor.shape.dims[0] != count)
        arena_refuse(arena, "'%s' must have %zu entries", name, count);
}

static size_t count_carried(struct arena *arena, const struct operation *loop) {
    if (loop->rule->control == CONTROL_LOOP)
        return MAX(loop->input_count, 2) - 2;
    int64_t scanned = operation_attribute(loop, "num_scan_inputs")->value.integer;
    if (scanned < 1 || (size_t)scanned > loop->input_count)
        arena_refuse(arena, "'num_scan_inputs' must be from 1 to %zu", loop->input_count);
    return loop->input_count - (size_t)scanned;
}

static void load_body(struct loader *loader, struct operation *loop) {
    struct arena *arena = loader->arena;
    size_t carried = loop->carried_count = count_carried(arena, loop);
    if (loop->output_count < carried)
        arena_refuse(arena, "it carries %zu values, but has %zu outputs", carried,
                     loop->output_count);
    require_entries(arena, loop, "scan_input_axes", loop->input_count - carried);
    require_entries(arena, loop, "scan_input_directions", loop->input_count - carried);
    require_entries(arena, loop, "scan_output_axes", loop->output_count - carried);
    require_entries(arena, loop, "scan_output_directions", loop->output_count - carried);

    const struct graph_block *body = loop->blocks[0] = load_block(loader, loop, "body");
    size_t first = loop_first_result(loop);
    for (size_t i = 0; i < first + carried; i++)
        require_like(arena, body->results[i], body->parameters[first + i]);
}

struct graph_value *const *subgraphs_load(struct loader *loader, struct operation *operation) {
    struct graph_block **blocks = operation->blocks;
    if (operation->rule->control != CONTROL_IF) {
        load_body(loader, operation);
        return blocks[0]->results + loop_first_result(operation);
    }
    blocks[0] = load_block(loader, operation, "then_branch");
    blocks[1] = load_block(loader, operation, "else_branch");
    for (size_t i = 0; i < operation->output_count; i++)
        require_like(loader->arena, blocks[1]->results[i], blocks[0]->results[i]);
    return blocks[0]->results;
}
