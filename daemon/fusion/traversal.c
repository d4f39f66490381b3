/* Which way do a group's operands lie in memory? This probes a few positions of the job at hand to
 * find out. The answers only steer the order of work, so a wrong one costs time and nothing else.
 */
#include "daemon/fusion/planner.h"

#include <stdlib.h>

#define FEW_CHANNELS 4

static bool is_long(struct size size) {
    return size_estimate(size) > 1;
}

static bool has_only_views(const struct route *route) {
    return !route->from || (route->node->primitive == NODE_VIEW && has_only_views(route->from));
}

static int64_t follow(const struct route *route, int64_t position) {
    return route->from ? layout_probe(route->node->layout, follow(route->from, position))
                       : position;
}

/* The layout that the group's own positions meet first, or NULL. */
static const struct layout *first_layout(const struct route *route, const struct layout *last) {
    return route->from ? first_layout(route->from, route->node->layout) : last;
}

/* The axis of the group whose neighbours are `distance` apart in the node; of extent 0 if none. */
static struct axis find_axis(const struct route *route, const struct layout *last,
                             int64_t distance) {
    const struct layout *first = first_layout(route, last);
    struct layout own = layout_dense(first ? first->shape : (struct shape){0});
    for (int i = 0; i < own.shape.rank; i++) {
        int64_t from = follow(route, 0), to = follow(route, own.strides[i].at_hand);
        if (llabs(last ? layout_probe(last, to) - layout_probe(last, from) : to - from) == distance)
            return (struct axis){.stride = own.strides[i], .extent = own.shape.dims[i]};
    }
    return (struct axis){0};
}

static void find_slide(struct group *group, const struct reach *reach) {
    const struct window *window = reach->node->window;
    if (!reach->route->from) {
        group->down = (struct axis){.stride = window->slide_stride, .extent = window->slide_extent};
        return;
    }
    struct axis channels = find_axis(reach->route, NULL, 1);
    bool interleaved = is_long(channels.stride) && is_long(channels.extent) &&
                       SURELY_AT_MOST(channels.extent, FEW_CHANNELS);
    group->down =
        interleaved ? channels : find_axis(reach->route, NULL, window->slide_stride.at_hand);
}

static void find_turned_loads(struct planner *planner, struct group *group) {
    for (size_t i = 0; i < group->load_count; i++) {
        struct reach load = group->loads[i];
        if (!has_only_views(load.route) ||
            size_estimate(load.node->count) < size_estimate(group->sinks[0].node->count))
            continue;
        size_t buffer = placement_of(planner, load.node)->buffer;
        struct axis axis = find_axis(load.route, planner->plan->buffers[buffer].layout, 1);
        if (is_long(axis.stride) && group->turned_count == 0)
            group->down = axis;
        if (is_long(axis.stride) && SAME(axis.stride, group->down.stride))
            APPEND(planner->arena, group->turned, group->turned_count, load);
    }
}

static void choose_down(struct planner *planner, struct group *group) {
    for (size_t i = 1; i < group->sink_count; i++)
        if (!SAME(group->sinks[i].node->count, group->sinks[0].node->count))
            return;
    if (group->window_count == 0)
        find_turned_loads(planner, group);
    else if (has_only_views(group->windows[0].route))
        find_slide(group, &group->windows[0]);
    if (!is_long(group->down.extent) || !is_long(group->down.stride))
        group->down = (struct axis){0};
    const struct window *window = group->window_count ? group->windows[0].node->window : NULL;
    if (window && SAME(group->down.stride, window->slide_stride))
        group->columns = window->columns;
}

/* Where a factor's element lies in its buffer, as if the padding were stored too. */
static int64_t find_place(const struct planner *planner, const struct node *node,
                          int64_t position) {
    size_t buffer = placement_of(planner, node)->buffer;
    if (buffer != NO_BUFFER) {
        const struct layout *layout = planner->plan->buffers[buffer].layout;
        return layout ? layout_probe(layout, position) : position;
    }
    if (node->primitive == NODE_VIEW)
        return find_place(planner, node->operands[0], layout_probe(node->layout, position));
    return position;
}

static bool is_depth_fast(const struct planner *planner, const struct node *factor,
                          struct factor_strides strides) {
    int64_t start = find_place(planner, factor, 0);
    int64_t distance = llabs(find_place(planner, factor, strides.depth) - start);
    int64_t other = llabs(find_place(planner, factor, strides.other) - start);
    return distance > 0 && (other == 0 || distance <= other);
}

void traversal_choose(struct planner *planner, struct group *group) {
    const struct traits *traits = traits_of(group->kind);
    const struct node *anchor = group->anchor;
    group->columns = SIZE(1);
    if (!anchor) {
        if (!group->in_place)
            choose_down(planner, group);
        return;
    }
    for (int i = 0; i < traits->factor_count; i++)
        group->depth_is_fast[i] =
            is_depth_fast(planner, anchor->operands[i], traits->factor_strides(anchor, i));
}
