#include "client/import/onnx/order.h"

#include "proto/error.h"

/* A search in depth, whose stack is the chain of `reader`s. */
struct visit {
    enum { UNSEEN, WAITING, PLACED } state;
    size_t inputs_seen;
    struct visit *reader;
};

struct ordering {
    const Onnx__GraphProto *graph;
    json_t *producers; /* for each result, the place of its node */
    struct visit *visits;
    size_t *order, placed;
};

/* Places a node, after all that it needs. */
static bool node_place(struct ordering *ordering, struct visit *visit,
                       struct gpufuse_error *error) {
    while (visit && visit->state != PLACED) {
        size_t place = (size_t)(visit - ordering->visits);
        const Onnx__NodeProto *node = ordering->graph->node[place];
        visit->state = WAITING;
        if (visit->inputs_seen == node->n_input) {
            visit->state = PLACED;
            ordering->order[ordering->placed++] = place;
            visit = visit->reader;
            continue;
        }
        const char *name = node->input[visit->inputs_seen++];
        json_t *producer = json_object_get(ordering->producers, name);
        struct visit *needed = producer ? &ordering->visits[json_integer_value(producer)] : NULL;
        if (needed && needed->state == WAITING)
            return error_set(error, GPUFUSE_ERROR_INVALID,
                             "its nodes form a cycle: \"%s\" depends on itself", name);
        if (needed && needed->state == UNSEEN) {
            needed->reader = visit;
            visit = needed;
        }
    }
    return true;
}

const size_t *onnx_nodes_order(struct translation *translation, const Onnx__GraphProto *graph) {
    msgpack_zone *zone = &translation->import->zone;
    struct ordering ordering = {
        .graph = graph,
        .producers = json_object(),
        .visits = zone_allocate(zone, graph->n_node * sizeof(struct visit), translation->error),
        .order = zone_allocate(zone, graph->n_node * sizeof(size_t), translation->error)};
    bool done = ordering.visits && ordering.order;
    for (size_t i = 0; done && i < graph->n_node; i++) {
        ordering.visits[i] = (struct visit){.state = UNSEEN};
        for (size_t j = 0; j < graph->node[i]->n_output; j++) {
            const char *name = graph->node[i]->output[j];
            if (*name && !json_object_get(ordering.producers, name))
                translation_set(translation, ordering.producers, name, json_integer((json_int_t)i));
        }
    }
    for (size_t i = 0; done && i < graph->n_node; i++)
        done = node_place(&ordering, &ordering.visits[i], translation->error);
    json_decref(ordering.producers);
    return done ? ordering.order : NULL;
}
