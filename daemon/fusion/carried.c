/* An output that carries an input on to the next job can often lie in the same memory, so that only
 * what is new is written, and whoever reads the whole loads it from there. Both have their rows
 * along the slowest axis.
 *
 * It may be the input with rows *appended*. What the input holds is then never written.
 *
 * Or it may *overwrite* the input: it chooses between something new and the input, perhaps padded
 * with rows, and nothing else reads that. Such a kernel stores nothing once the job has a fault, so
 * one that is met before the first of them leaves the input as it was. */
#include "daemon/fusion/planner.h"

#define MANY_ARGUMENT_BYTES 2048

static bool is_input(const struct node *node, size_t port) {
    return node->primitive == NODE_INPUT && node->port == port;
}

static bool appends_to(const struct node *node, size_t input) {
    return node->primitive == NODE_CONCAT && is_input(node->operands[0], input) &&
           SAME(node->concatenation->left, node->operands[0]->count) &&
           SAME(node->concatenation->right, node->operands[1]->count);
}

static bool pads_at_end(const struct padding *padding) {
    bool is_slowest = true, does = padding->mode == PAD_CONSTANT;
    for (int i = 0; i < padding->source.rank; i++) {
        does &= SAME(padding->before.dims[i], 0) &&
                (is_slowest || SAME(padding->source.dims[i], padding->padded.dims[i]));
        is_slowest &= SAME(padding->padded.dims[i], 1);
    }
    return does;
}

static bool has_one_user(const struct planner *planner, const struct node *node) {
    return placement_of(planner, node)->users == 1;
}

static bool only_shows(const struct planner *planner, const struct node *node, size_t input) {
    if (node->primitive == NODE_PAD && pads_at_end(node->padding) && has_one_user(planner, node))
        node = node->operands[0];
    return is_input(node, input) && has_one_user(planner, node);
}

static bool is_scalar(const struct node *node, enum scalar scalar) {
    return node->primitive == NODE_SCALAR && node->scalar == scalar;
}

static bool find_overwriting(struct planner *planner, const struct node *node, size_t input) {
    const struct node *choice = node;
    if (is_scalar(node, SCALAR_KEEP) && has_one_user(planner, node->operands[0]))
        choice = node->operands[0];
    for (int old = 1; is_scalar(choice, SCALAR_WHERE) && old <= 2; old++) {
        if (!only_shows(planner, choice->operands[old], input))
            continue;
        struct sink sink = {
            .node = node, .choice = choice, .new_operand = 3 - old, .overwrites = true};
        placement_of(planner, node)->in_place = arena_copy(planner->arena, &sink, sizeof sink);
        return true;
    }
    return false;
}

static void forget_output(struct placement *placement, size_t port) {
    for (size_t i = 0; i < placement->output_count; i++)
        if (placement->outputs[i] == port)
            placement->outputs[i] = placement->outputs[--placement->output_count];
}

static enum carriage find_carriage(struct planner *planner, size_t port, const struct node *node) {
    size_t input = planner->request->outputs[port].carries_on;
    const struct binding *past = &planner->request->inputs[input];
    struct placement *placement = placement_of(planner, node);
    if (SAME(shape_count(planner->input_shapes[input]), 0))
        return CARRIAGE_APPENDS;
    if (past->strided || past->unaligned)
        return CARRIAGE_NONE;
    if (is_input(node, input)) {
        forget_output(placement, port);
        return CARRIAGE_APPENDS;
    }
    if (placement->output_count > 1)
        return CARRIAGE_NONE;
    if (!appends_to(node, input))
        return find_overwriting(planner, node, input) ? CARRIAGE_OVERWRITES : CARRIAGE_NONE;
    struct sink sink = {.node = node->operands[1], .whole = node};
    placement->in_place = arena_copy(planner->arena, &sink, sizeof sink);
    return CARRIAGE_APPENDS;
}

void carried_find(struct planner *planner, struct node *const *outputs) {
    struct plan *plan = planner->plan;
    const struct binding *bindings = planner->request->outputs;
    size_t input_count = plan->graph->input_count;
    plan->carriages =
        NEW_ARRAY(planner->arena, enum carriage, input_count + plan->graph->output_count);
    for (size_t port = 0; bindings && port < plan->graph->output_count; port++) {
        if (!bindings[port].is_carried || !outputs[port])
            continue;
        enum carriage carriage = find_carriage(planner, port, outputs[port]);
        plan->carriages[bindings[port].carries_on] = plan->carriages[input_count + port] = carriage;
        if (carriage && plan->scope == SCOPE_BATCH)
            plan->home_count = plan->target.argument_bytes < MANY_ARGUMENT_BYTES ? 16 : 32;
    }
    planner->max_buffers -= (int)plan->home_count / 2;
}

static bool overwrites(const struct group *group) {
    bool does = false;
    for (size_t i = 0; i < group->sink_count; i++)
        does |= group->sinks[i].overwrites;
    return does;
}

static void mark_early(struct group *group) {
    for (; group; group = group->sibling) {
        group->is_early = true;
        mark_early(group->prologue);
    }
}

void carried_mark_early(struct planner *planner) {
    size_t first = 0;
    while (first < planner->group_count && !overwrites(planner->groups[first]))
        first++;
    for (size_t i = 0; first < planner->group_count && i < first; i++)
        mark_early(planner->groups[i]);
}
