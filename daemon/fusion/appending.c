/* An output that carries an input on may be that input with rows appended. Both have their rows
 * along the slowest axis, so the one is then the beginning of the other, and they can be one
 * memory: the plan writes only the new rows, and whoever reads the whole loads it from there. What
 * the input holds is never written, so a job that fails has harmed nothing. */
#include "daemon/fusion/planner.h"

#define MANY_ARGUMENT_BYTES 2048

static bool is_input(const struct node *node, size_t port) {
    return node->primitive == NODE_INPUT && node->port == port;
}

static bool appends_to(const struct planner *planner, const struct node *node, size_t input) {
    return node->primitive == NODE_CONCAT && is_input(node->operands[0], input) &&
           SAME(node->concatenation->left, node->operands[0]->count) &&
           SAME(node->concatenation->right, node->operands[1]->count) &&
           placement_of(planner, node)->output_count == 1;
}

static void forget_output(struct placement *placement, size_t port) {
    for (size_t i = 0; i < placement->output_count; i++)
        if (placement->outputs[i] == port)
            placement->outputs[i] = placement->outputs[--placement->output_count];
}

static bool can_append(struct planner *planner, size_t port, const struct node *node) {
    size_t input = planner->request->outputs[port].carries_on;
    const struct binding *past = &planner->request->inputs[input];
    struct placement *placement = placement_of(planner, node);
    if (SAME(shape_count(planner->input_shapes[input]), 0))
        return true;
    if (past->strided || past->unaligned)
        return false;
    if (!is_input(node, input))
        return placement->is_appended = appends_to(planner, node, input);
    forget_output(placement, port);
    return true;
}

void appending_find(struct planner *planner, struct node *const *outputs) {
    struct plan *plan = planner->plan;
    const struct binding *bindings = planner->request->outputs;
    size_t input_count = plan->graph->input_count;
    plan->is_in_place = NEW_ARRAY(planner->arena, bool, input_count + plan->graph->output_count);
    for (size_t port = 0; bindings && port < plan->graph->output_count; port++) {
        if (!bindings[port].is_carried || !outputs[port] ||
            !can_append(planner, port, outputs[port]))
            continue;
        plan->is_in_place[bindings[port].carries_on] = plan->is_in_place[input_count + port] = true;
        if (plan->scope == SCOPE_BATCH)
            plan->home_count = plan->target.argument_bytes < MANY_ARGUMENT_BYTES ? 16 : 32;
    }
    planner->max_buffers -= (int)plan->home_count / 2;
}
