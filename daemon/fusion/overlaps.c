/* An output may be bound to the memory of an input. Writing it is safe once the input's last reader
 * has run, or while each work-item overwrites just the elements that it has itself read. Otherwise
 * the result waits in the arena, and is copied out when all else is done. */
#include "daemon/fusion/planner.h"

static bool is_input(const struct node *node, size_t port) {
    return node->primitive == NODE_INPUT && node->port == port;
}

/* One past the last group that reads each input. */
static size_t *find_last_readers(const struct planner *planner) {
    size_t *readers = NEW_ARRAY(planner->arena, size_t, planner->plan->graph->input_count);
    for (size_t i = 0; i < planner->group_count; i++)
        for (size_t j = 0; j < planner->groups[i]->load_count; j++)
            if (planner->groups[i]->loads[j].node->primitive == NODE_INPUT)
                readers[planner->groups[i]->loads[j].node->port] = i + 1;
    return readers;
}

static bool reads_only_its_own(const struct group *group, const struct sink *sink,
                               const struct overlap *overlap) {
    bool own =
        overlap->exact && !sink->scatter && (!group->anchor || traits_of(group->kind)->reorders);
    for (size_t i = 0; i < group->load_count; i++)
        own &= !is_input(group->loads[i].node, overlap->input) || !group->loads[i].route->from;
    return own;
}

const struct node *sink_find_choice(const struct group *group, const struct sink *sink) {
    const struct node *node = sink->node;
    while (node->primitive == NODE_SCALAR && node->scalar == SCALAR_KEEP &&
           !group_loads(group, node))
        node = node->operands[0];
    bool chooses = node->primitive == NODE_SCALAR && node->scalar == SCALAR_WHERE;
    return chooses && !group_loads(group, node) ? node : NULL;
}

/* A scatter of a few rows into a large tensor then moves only those. */
static void find_choice(const struct group *group, struct sink *sink, size_t input) {
    const struct node *node = sink_find_choice(group, sink);
    for (int old = 1; node && old <= 2; old++) {
        if (is_input(node->operands[old], input)) {
            sink->choice = node;
            sink->new_operand = 3 - old;
        }
    }
}

static void defer(struct planner *planner, struct sink *sink) {
    struct node *waiting = NEW(planner->arena, struct node);
    size_t port = planner->plan->buffers[sink->buffer].port;
    *waiting = (struct node){.primitive = NODE_STORE,
                             .dtype = sink->node->dtype,
                             .count = sink->node->count,
                             .id = planner->builder.node_count + port,
                             .varying = true};

    struct group *copy = planner_add_group(planner, UNIT_MAP, waiting, SIZE_MAX);
    copy->ended = "it copies out a result that shares memory with an input";
    struct route *route = NEW(planner->arena, struct route);
    route->count = waiting->count;
    APPEND(planner->arena, copy->loads, copy->load_count,
           ((struct reach){.node = waiting, .route = route}));
    APPEND(planner->arena, copy->sinks, copy->sink_count,
           ((struct sink){.node = waiting, .buffer = sink->buffer}));
    sink->choice = NULL;
    sink->buffer = planner_add_buffer(planner, BUFFER_AUXILIARY, waiting);
    placement_of(planner, waiting)->buffer = sink->buffer;
}

static void resolve(struct planner *planner, const size_t *last_readers, size_t place,
                    struct sink *sink) {
    const struct plan_request *request = planner->request;
    const struct plan_buffer *buffer = &planner->plan->buffers[sink->buffer];
    struct group *group = planner->groups[place];
    for (size_t i = 0; i < request->overlap_count && buffer->aliased; i++) {
        const struct overlap *overlap = &request->overlaps[i];
        size_t last_reader = last_readers[overlap->input];
        if (overlap->output != buffer->port || last_reader <= place)
            continue;
        if (last_reader > place + 1 || !reads_only_its_own(group, sink, overlap)) {
            defer(planner, sink);
            return;
        }
        group->in_place = true;
        if (overlap->resident && request->scope != SCOPE_BATCH)
            find_choice(group, sink, overlap->input);
    }
}

void overlaps_resolve(struct planner *planner) {
    const size_t *last_readers = find_last_readers(planner);
    for (size_t place = 0, count = planner->group_count; place < count; place++)
        for (size_t i = 0; i < planner->groups[place]->sink_count; i++)
            resolve(planner, last_readers, place, &planner->groups[place]->sinks[i]);
}
