#include "daemon/server/requests/ranges.h"

#include "daemon/base/allocate.h"

#include <string.h>

#define MAX_COMBINATIONS 1024

struct range {
    char *symbol;
    struct size_class classes[MAX_SIZE_CLASSES];
    size_t class_count;
};

static bool is_size(const msgpack_object *value) {
    return value->type == MSGPACK_OBJECT_POSITIVE_INTEGER && value->via.u64 <= MAX_ELEMENTS;
}

static bool range_read(struct range *range, const msgpack_object_kv *entry,
                       struct gpufuse_error *error) {
    const msgpack_object_array *ends = &entry->val.via.array;
    const msgpack_object_str *name = &entry->key.via.str;
    if (entry->key.type != MSGPACK_OBJECT_STR || entry->val.type != MSGPACK_OBJECT_ARRAY ||
        ends->size != 2 || !is_size(&ends->ptr[0]) || !is_size(&ends->ptr[1]) ||
        ends->ptr[0].via.u64 > ends->ptr[1].via.u64)
        return error_set(
            error, GPUFUSE_ERROR_INVALID,
            "a range must have a dimension's name, its least size and then its greatest");
    range->class_count = size_classes(ends->ptr[0].via.i64, ends->ptr[1].via.i64, range->classes);
    return (range->symbol = strndup(name->size ? name->ptr : "", name->size)) ||
           error_out_of_memory(error);
}

/* There are three rounds of all combinations, the largest first: at the greatest sizes of their
 * classes, at the least, and for batches. */
enum round { ROUND_GREATEST, ROUND_LEAST, ROUND_BATCHES, ROUND_COUNT };

static bool range_walk_visit(struct range_walk *walk, size_t visit, struct gpufuse_error *error) {
    const struct graph *graph = walk->workload->model->graph;
    enum round round = visit / walk->combination_count;
    size_t combination = walk->combination_count - 1 - visit % walk->combination_count;
    for (size_t i = 0; i < walk->range_count; i++) {
        const struct range *range = &walk->ranges[i];
        const struct size_class *class = &range->classes[combination % range->class_count];
        walk->dimensions[i] = (struct graph_dimension){
            range->symbol, round == ROUND_LEAST ? class->least : class->greatest};
        combination /= range->class_count;
    }
    if (!graph_input_shapes(graph, walk->dimensions, walk->range_count, walk->shapes, error))
        return false;
    if (graph->script)
        return error_set(error, GPUFUSE_ERROR_INVALID,
                         "the workload has stages, so nothing can be built ahead");
    for (size_t i = 0; i < graph->input_count; i++) {
        if (graph->inputs[i].sets_shape)
            return error_set(error, GPUFUSE_ERROR_INVALID,
                             "the input \"%s\" sets a shape, so nothing can be built ahead",
                             graph->inputs[i].name);
        walk->inputs[i] =
            (struct binding){.dtype = graph->inputs[i].dtype, .shape = walk->shapes[i]};
    }
    walk->request = (struct plan_request){
        .scope = round == ROUND_BATCHES ? SCOPE_BATCH : SCOPE_CLASS, .inputs = walk->inputs};
    return true;
}

bool range_walk_read(struct range_walk *walk, const struct call *call,
                     struct gpufuse_error *error) {
    size_t input_count = walk->workload->model->graph->input_count, combinations = 1;
    msgpack_object_map map = {0};
    if (!message_map(call->fields, "ranges", FIELD_OPTIONAL, &map, error))
        return false;
    if (map.size == 0)
        return true;
    if (map.size > MAX_RANGES)
        return error_set(error, GPUFUSE_ERROR_LIMIT, "there may be %d ranges at most", MAX_RANGES);
    if (!(walk->ranges = allocate(map.size, sizeof *walk->ranges, error)) ||
        !(walk->dimensions = allocate(map.size, sizeof *walk->dimensions, error)) ||
        !(walk->shapes = allocate(input_count, sizeof *walk->shapes, error)) ||
        !(walk->inputs = allocate(input_count, sizeof *walk->inputs, error)))
        return false;
    walk->range_count = map.size;
    for (size_t i = 0; i < map.size; i++) {
        if (!range_read(&walk->ranges[i], &map.ptr[i], error))
            return false;
        combinations *= walk->ranges[i].class_count;
        if (combinations > MAX_COMBINATIONS)
            return error_set(error, GPUFUSE_ERROR_LIMIT,
                             "the ranges have over %d classes of shapes; each doubling of a "
                             "dimension has three",
                             MAX_COMBINATIONS);
    }
    bool has_batches = walk->workload->workloads->plans.settings->batch_jobs > 1;
    walk->combination_count = combinations;
    walk->visit_count = combinations * (has_batches ? ROUND_COUNT : ROUND_BATCHES);
    return range_walk_visit(walk, 0, error);
}

/* One plan for batches should take all the sizes that it can. */
static bool range_walk_is_suited(struct range_walk *walk) {
    struct fitting found = {0};
    bool is_suited = plans_find(walk->workload, &walk->request, &found) &&
                     (found.fit == FIT_SUITS || walk->request.scope == SCOPE_BATCH);
    fitting_clear(&found);
    buffer_free(&found.room);
    return is_suited;
}

static void range_walk_resume(struct planning *planning) {
    struct range_walk *walk = CONTAINER_OF(planning, struct range_walk, planning);
    walk->has_plan |= planning->executable != NULL;
    if (!planning->executable && planning->error.code != GPUFUSE_ERROR_INVALID &&
        walk->request.scope != SCOPE_BATCH)
        *walk->error = planning->error;
    executable_release(planning->executable);
    range_walk_go_on(walk);
}

void range_walk_go_on(struct range_walk *walk) {
    if (walk->client->closed)
        error_set(walk->error, GPUFUSE_ERROR_CANCELLED, "the client has gone");
    while (walk->error->code == GPUFUSE_OK && walk->next_visit < walk->visit_count &&
           range_walk_visit(walk, walk->next_visit++, walk->error)) {
        if (range_walk_is_suited(walk)) {
            walk->has_plan = true;
            continue;
        }
        walk->planning = (struct planning){.workload = walk->workload,
                                           .order = {.request = &walk->request,
                                                     .urgency = URGENCY_AHEAD,
                                                     .origin = walk->client->stream.origin},
                                           .gate = &walk->client->user->planning,
                                           .done = range_walk_resume};
        planning_start(&walk->planning);
        return;
    }
    if (walk->error->code == GPUFUSE_OK && !walk->has_plan)
        *walk->error = walk->planning.error;
    walk->done(walk);
}

void range_walk_clear(struct range_walk *walk) {
    for (size_t i = 0; i < walk->range_count; i++)
        free(walk->ranges[i].symbol);
    free(walk->ranges);
    free(walk->dimensions);
    free(walk->shapes);
    free(walk->inputs);
}
