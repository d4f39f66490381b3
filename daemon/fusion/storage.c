/* Works from the outputs back to the inputs. By the time a node is reached, every kernel that needs
 * it has said so, and how often. That decides whether it is inlined in them all or stored once.
 *
 * The cost rule: a value is recomputed if it is cheap, or if the extra arithmetic is less than that
 * of a trip through memory and one more launch. Costs are counted in additions. */
#include "daemon/fusion/planner.h"

#define CHEAP_COST 12
#define TRIP_COST 40
#define LAUNCH_COST (1 << 18)
#define SPREAD_TRIP_COST 320 /* of a node so large that its buffer would dwarf all the others */
#define SPARSE 8             /* a reader of less than this part of a node reads it sparsely */

#define MAX_USES 8
#define SMALL_CONE 4    /* nodes */
#define ANCHOR_COPIES 2 /* such kernels write their pointwise work out several times */

#define LAST_RANK (SIZE_MAX / 2)

struct use {
    struct group *group;
    const struct route *route;
    double evaluations;
    int copies;  /* of its text */
    bool factor; /* it is tiled for a matrix product, which reads each element many times */
    struct use *next;
};

struct storage {
    struct planner *planner;
    struct map routes;
    struct group *last; /* it computes the outputs that no other group does */
    struct group *open; /* the newest map, if those of its rank are bounded by their bulk */
};

static const struct route *route_of(struct storage *storage, struct route route) {
    return map_intern(storage->planner->arena, &storage->routes, &route, sizeof route);
}

/* A use at the positions of the group itself. */
static struct use direct_use(struct storage *storage, struct group *group, struct size count) {
    return (struct use){.group = group,
                        .route = route_of(storage, (struct route){.count = count}),
                        .evaluations = (double)size_estimate(count),
                        .copies = group->anchor ? ANCHOR_COPIES : 1};
}

static void **asked_slot(struct planner *planner, const struct group *group,
                         const struct node *node, const struct route *route) {
    const void *key[] = {node, group, route};
    return map_slot(planner->arena, &planner->asked, key, sizeof key);
}

bool storage_has_asked(struct planner *planner, const struct group *group,
                       const struct node *node) {
    return placement_of(planner, node)->uses && *asked_slot(planner, group, node, NULL);
}

static bool is_new(struct storage *storage, const struct node *node, struct group *group,
                   const struct route *route) {
    void **slot = asked_slot(storage->planner, group, node, route);
    bool unseen = !*slot;
    *slot = group;
    return unseen;
}

/* True if the group had no use of the node before. Until the node is settled, it might be a buffer.
 */
static bool demand(struct storage *storage, const struct node *node, struct use use) {
    struct placement *placement = placement_of(storage->planner, node);
    if (node->primitive == NODE_LITERAL || !is_new(storage, node, use.group, use.route))
        return false;
    use.next = placement->uses;
    placement->uses = arena_copy(storage->planner->arena, &use, sizeof use);
    placement->use_count++;
    return is_new(storage, node, use.group, NULL);
}

static struct use operand_use(struct storage *storage, const struct node *node, int operand,
                              struct use use) {
    const struct node *source = node->operands[operand];
    const struct traits *traits = traits_of_anchor(node);
    if (traits && traits->factor_count == 0 && !traits->reorders)
        return direct_use(storage, use.group, source->count);
    if (traits) {
        use.factor = operand < traits->factor_count;
        use.evaluations = (double)size_estimate(source->count);
    }
    switch (node->primitive) {
    case NODE_SCALAR:
    case NODE_STORE:
        return use;
    case NODE_WINDOW:
        use.evaluations *= (double)node->window->taps;
        use.copies *= (int)node->window->taps;
        break;
    case NODE_SEARCH:
        use.evaluations *= operand == 0 ? SEARCH_TURNS : 1;
        break;
    case NODE_STRETCH: /* stretches do not overlap */
        use.evaluations = operand == 0 ? (double)size_estimate(source->count) : use.evaluations;
        break;
    case NODE_CONCAT:
        use.evaluations *=
            (double)size_estimate(source->count) / (double)size_estimate(node->count);
        break;
    default:
        break;
    }
    use.route =
        route_of(storage, (struct route){.from = use.route, .node = node, .operand = operand});
    return use;
}

static double work_of(const struct node *node, const struct use *use) {
    const struct traits *traits = traits_of_anchor(node);
    if (traits)
        return traits->work(node);
    if (node->primitive == NODE_SEARCH || node->primitive == NODE_STRETCH)
        return use->evaluations * 4 * SEARCH_TURNS;
    if (node->primitive == NODE_SCALAR)
        return use->evaluations * scalar_rules[node->scalar].cost;
    return node->primitive == NODE_WINDOW ? (double)size_estimate(node->operands[0]->count) : 0;
}

/* Has the group of `use` compute the node. Returns how many operands are new to that group. */
static int compute(struct storage *storage, const struct node *node, const struct use *use) {
    struct arena *arena = storage->planner->arena;
    struct group *group = use->group;
    if (group->node_count == 0 || group->nodes[group->node_count - 1] != node)
        APPEND(arena, group->nodes, group->node_count, node);
    if (node->primitive == NODE_WINDOW)
        APPEND(arena, group->windows, group->window_count,
               ((struct reach){.node = node, .route = use->route}));
    group->work += work_of(node, use);

    int added = 0;
    for (int i = 0; i < node->operand_count; i++)
        added += demand(storage, node->operands[i], operand_use(storage, node, i, *use));
    return added;
}

static void add_sink(struct storage *storage, struct group *group, struct sink sink) {
    APPEND(storage->planner->arena, group->sinks, group->sink_count, sink);
    group->buffers++;
}

static bool has_room(const struct storage *storage, const struct group *group) {
    return group->stage == STAGE_RUN && group->size < MAX_KERNEL_SIZE &&
           group->weight < MAX_KERNEL_WEIGHT &&
           group->buffers + MAX_OPERANDS < storage->planner->max_buffers;
}

/* The home of the sink's node; or that of what the node only reorders, which the sink then takes.
 */
static struct group *find_maker(struct storage *storage, struct sink *sink) {
    struct planner *planner = storage->planner;
    const struct node *node = sink->node;
    struct group *group = placement_of(planner, node)->home;
    if (group || node->primitive != NODE_VIEW)
        return group;
    const struct node *source = node->operands[0];
    group = placement_of(planner, source)->home;
    if (!group || !has_room(storage, group) || !layout_is_permutation(node->layout, source->count))
        return NULL;
    struct layout inverse = layout_invert(node->layout);
    sink->node = source;
    sink->scatter = arena_copy(planner->arena, &inverse, sizeof inverse);
    return group;
}

/* An output goes to a group that has the value at hand anyway, or else to the last one. */
static void place_output(struct storage *storage, const struct node *node, size_t port) {
    struct planner *planner = storage->planner;
    const struct placement *placement = placement_of(planner, node);
    struct sink sink = {.node = node, .buffer = planner_add_output(planner, port, node)};
    struct group *group = find_maker(storage, &sink);
    for (const struct use *use = placement->uses; use && !group; use = use->next)
        if (!use->route->from && SAME(use->route->count, node->count) &&
            has_room(storage, use->group))
            group = use->group;
    if (!group || !has_room(storage, group)) {
        if (!storage->last || !has_room(storage, storage->last)) {
            storage->last = planner_add_group(planner, UNIT_MAP, node, LAST_RANK);
            storage->last->stage = STAGE_RUN;
        }
        group = storage->last;
    }
    add_sink(storage, group, sink);
    group->buffers += demand(storage, sink.node, direct_use(storage, group, node->count));
}

static bool only_moves(const struct node *node) {
    return node->primitive == NODE_VIEW ||
           (node->primitive == NODE_PAD && node->operands[1]->primitive == NODE_LITERAL);
}

/* NULL if there is none. What is too small for a kernel of its own may pass the bounds a little. */
static const char *find_excess(const struct storage *storage, const struct use *use,
                               struct bulk bulk) {
    const struct group *group = use->group;
    int slack = bulk.size <= SMALL_CONE ? 2 : 1;
    if (group->size + use->copies * bulk.size > slack * MAX_KERNEL_SIZE ||
        group->weight + use->copies * bulk.weight > slack * MAX_KERNEL_WEIGHT)
        return "its user is as large as one kernel may be";
    if (group->buffers + bulk.buffers - 1 > storage->planner->max_buffers)
        return "its user has as many arguments as the device allows";
    return NULL;
}

/* A node is inlined only if its whole cone has room, or else the cone's fringe would be stored in
 * many pieces. But a move, or the taps of a window, would be larger in memory than their source. */
static const char *find_lack_of_room(const struct storage *storage, const struct node *node,
                                     const struct use *use) {
    if (only_moves(node) || use->copies > ANCHOR_COPIES)
        return find_excess(storage, use, bulk_alone(node));
    if (!find_excess(storage, use, placement_of(storage->planner, node)->bulk))
        return NULL;
    return find_excess(storage, use, bulk_measure(storage->planner, use->group, node));
}

/* NULL if its users can all take it in. */
static const char *find_crowding(const struct storage *storage, const struct node *node) {
    const struct placement *placement = placement_of(storage->planner, node);
    if (placement->cut)
        return "it is as large as one kernel may be";
    for (const struct use *use = placement->uses; use; use = use->next) {
        const char *lack = find_lack_of_room(storage, node, use);
        if (lack)
            return lack;
    }
    bool is_popular =
        placement->use_count > MAX_USES && node->primitive != NODE_VIEW && !node->unpacking;
    return is_popular ? "its result is read in many places" : NULL;
}

bool storage_pays(const struct node *node, int cost, double evaluations) {
    double count = (double)size_estimate(node->count);
    double trip = node_is_spread(node) ? SPREAD_TRIP_COST : TRIP_COST;
    return !only_moves(node) && !node->unpacking && cost > CHEAP_COST &&
           (evaluations - count) * cost > trip * count + LAUNCH_COST;
}

/* NULL if the node is better inlined, where there is room. */
static const char *reason_to_store(const struct storage *storage, const struct node *node) {
    const struct placement *placement = placement_of(storage->planner, node);
    if (node->primitive == NODE_STORE)
        return node->builder->stores_all ? "fusion is off"
               : node_is_fixed(node)     ? "it repacks weights"
                                         : "it is laid out for a kernel that reads it many times";

    bool is_free = only_moves(node) || node->unpacking;
    double evaluations = 0;
    for (const struct use *use = placement->uses; use; use = use->next) {
        const struct group *group = use->group;
        evaluations += use->evaluations;
        if (!is_free && node_is_fixed(node) && group->stage == STAGE_RUN)
            return "its result depends on constants alone";
        if (!is_free && use->factor)
            return "a matrix product reads its result many times";
        if (!only_moves(node) && placement->slides && group->kind == UNIT_REDUCE)
            return "its windows share their loads only in a kernel of their own";
    }
    return storage_pays(node, placement->cost, evaluations)
               ? "its result is cheaper to store than to compute again"
               : NULL;
}

static void inline_in_users(struct storage *storage, const struct node *node) {
    for (const struct use *use = placement_of(storage->planner, node)->uses; use; use = use->next) {
        struct group *group = use->group;
        if (group_owns(group, node))
            continue;
        bool again = group->node_count > 0 && group->nodes[group->node_count - 1] == node;
        group->size += use->copies;
        group->weight += use->copies * bulk_weight(node);
        group->buffers += compute(storage, node, use) - !again;
    }
}

/* Other kernels may read an output, if it is laid out as any other buffer and stays unchanged. */
static size_t find_readable_output(const struct storage *storage, const struct group *group,
                                   const struct node *node) {
    for (size_t i = 0; i < group->sink_count; i++) {
        const struct sink *sink = &group->sinks[i];
        const struct plan_buffer *buffer = &storage->planner->plan->buffers[sink->buffer];
        if (sink->node == node && !sink->scatter && !buffer->layout && !buffer->unaligned &&
            !buffer->aliased)
            return sink->buffer;
    }
    return NO_BUFFER;
}

static void load_in_users(struct storage *storage, const struct node *node) {
    struct planner *planner = storage->planner;
    struct placement *placement = placement_of(planner, node);
    struct group *home = placement->home;
    for (const struct use *use = placement->uses; use; use = use->next) {
        struct group *group = use->group;
        if (group == home)
            continue;
        APPEND(planner->arena, group->loads, group->load_count,
               ((struct reach){.node = node, .route = use->route}));
        if (placement->buffer == NO_BUFFER)
            placement->buffer = home ? find_readable_output(storage, home, node)
                                     : planner_add_source(planner, node);
        if (home && placement->buffer == NO_BUFFER) {
            enum buffer_role role = home->stage == STAGE_RUN ? BUFFER_AUXILIARY : BUFFER_PREPARED;
            placement->buffer = planner_add_buffer(planner, role, node);
            APPEND(planner->arena, home->sinks, home->sink_count,
                   ((struct sink){.node = node, .buffer = placement->buffer}));
        }
    }
}

/* Pointwise work along a reduction's rows need not be stored for those who pick few elements of it.
 * They can compute those from the rows' results. */
static bool is_read_sparsely(const struct placement *placement, const struct node *node) {
    const struct group *home = placement->home;
    double evaluations = 0;
    for (const struct use *use = placement->uses; use; use = use->next)
        evaluations += use->group == home ? 0 : use->evaluations;
    return traits_of(home->kind)->shares_rows && !SAME(node->count, home->anchor->count) &&
           evaluations * SPARSE < (double)size_estimate(node->count);
}

/* The operand is the smaller; or so a norm begins, and it needs the operand itself too. */
static bool widens_or_squares(const struct node *node) {
    if (node->scalar == SCALAR_KEEP || node->scalar == SCALAR_CAST)
        return dtype_size(node->dtype) > dtype_size(node->operands[0]->dtype);
    return node->scalar == SCALAR_MULTIPLY && node->operands[0] == node->operands[1] &&
           dtype_is_float(node->dtype);
}

/* Whether other kernels had better compute a member from its operands than load it. */
static bool is_left_to_readers(const struct storage *storage, const struct node *node) {
    const struct placement *placement = placement_of(storage->planner, node);
    if (node->primitive != NODE_SCALAR || !node->varying || placement->output_count > 0 ||
        placement->home->buffers + MAX_OPERANDS >= storage->planner->max_buffers)
        return false;
    for (const struct use *use = placement->uses; use; use = use->next)
        if (use->group != placement->home &&
            (use->factor || find_excess(storage, use, bulk_alone(node))))
            return false;
    return widens_or_squares(node) || is_read_sparsely(placement, node);
}

/* A member that is a view spreads each row's result over the row. Others do that for themselves. */
static void settle_member(struct storage *storage, const struct node *node) {
    const struct placement *placement = placement_of(storage->planner, node);
    struct group *home = placement->home;
    struct use use = direct_use(storage, home, node->count);
    int added = compute(storage, node, &use);
    if (!home->anchor)
        home->buffers += added;
    if (home->anchor && (node->primitive == NODE_VIEW || is_left_to_readers(storage, node)))
        inline_in_users(storage, node);
    else
        load_in_users(storage, node);
}

/* `group` must be a map that runs before every other reader of the node. */
static bool can_join(struct storage *storage, const struct group *group, const struct node *node) {
    const struct placement *placement = placement_of(storage->planner, node);
    if (!node->varying || !has_room(storage, group) || group->rank != placement->latest + 1 ||
        !SAME(group->sinks[0].node->count, node->count))
        return false;
    for (const struct use *use = placement->uses; use; use = use->next)
        if (use->group == group && use->route->from)
            return false;
    /* A cone that ran out of arguments would leave a fringe; one too long is only cut lower. */
    return group->buffers + bulk_measure(storage->planner, group, node).buffers <
           storage->planner->max_buffers;
}

/* The map that reads a node before any other kernel does, if there is one. */
static struct group *find_first_reader(const struct placement *placement) {
    struct group *first = NULL;
    for (const struct use *use = placement->uses; use; use = use->next) {
        if (use->group->rank > placement->latest + 1)
            continue;
        if (first && first != use->group)
            return NULL;
        first = use->group;
    }
    return first && !first->anchor && !first->in_place && first->window_count == 0 ? first : NULL;
}

/* Where a wide graph is cut, the values that cross the cut share a kernel, and their common work:
 * the newest map runs before all others of its rank. Any other value may be stored by a reader. */
static struct group *find_host(struct storage *storage, const struct node *node, bool is_crowded) {
    if (storage->open && node->primitive == NODE_SCALAR && can_join(storage, storage->open, node))
        return storage->open;
    struct group *reader = find_first_reader(placement_of(storage->planner, node));
    return reader && !is_crowded && node->primitive != NODE_STORE && can_join(storage, reader, node)
               ? reader
               : NULL;
}

static void choose_home(struct storage *storage, const struct node *node) {
    struct placement *placement = placement_of(storage->planner, node);
    const char *reason = reason_to_store(storage, node), *crowding = find_crowding(storage, node);
    if (!reason && !crowding)
        return;
    struct group *host = placement->home = find_host(storage, node, crowding);
    if (host) {
        host->buffers += !storage_has_asked(storage->planner, host, node);
        host->size++;
        host->weight += bulk_weight(node);
    } else {
        placement->home =
            planner_add_group(storage->planner, UNIT_MAP, node, placement->latest + 1);
        placement->home->ended = reason ? reason : crowding;
        placement->home->buffers = 1;
        bool bounds = crowding || (storage->open && storage->open->rank == placement->home->rank);
        storage->open = bounds && placement->uses ? placement->home : NULL;
    }
}

/* The new rows are stored past the old by the group that makes them, or by a map of their own. */
static void settle_appended(struct storage *storage, const struct node *node) {
    struct planner *planner = storage->planner;
    struct placement *placement = placement_of(planner, node);
    placement->buffer = planner_add_output(planner, placement->outputs[0], node);
    struct sink sink = *placement->in_place;
    sink.buffer = placement->buffer;
    struct group *group = find_maker(storage, &sink);
    if (!group || !has_room(storage, group)) {
        group = planner_add_group(planner, UNIT_MAP, node, placement->latest + 1);
        group->ended = "it appends rows to a state";
        storage->open = NULL;
    }
    struct layout scatter = sink.scatter ? *sink.scatter : layout_dense(SHAPE(sink.node->count));
    scatter.offset = PLUS(scatter.offset, node->concatenation->left);
    sink.scatter = arena_copy(planner->arena, &scatter, sizeof scatter);
    add_sink(storage, group, sink);
    group->buffers += demand(storage, sink.node, direct_use(storage, group, sink.node->count));
    placement->home = group;
    load_in_users(storage, node);
}

static void settle_overwriting(struct storage *storage, const struct node *node) {
    struct planner *planner = storage->planner;
    struct placement *placement = placement_of(planner, node);
    struct group *group = placement->home =
        planner_add_group(planner, UNIT_MAP, node, placement->latest + 1);
    struct sink sink = *placement->in_place;
    sink.buffer = placement->buffer = planner_add_output(planner, placement->outputs[0], node);
    group->ended = "it writes into a state";
    group->in_place = true;
    storage->open = NULL;
    add_sink(storage, group, sink);
    settle_member(storage, node);
}

/* Whether products would read the view's rows in pieces, as they do the joined heads of attention,
 * and nothing else reads its operand. */
static bool is_read_in_pieces(const struct storage *storage, const struct node *view) {
    const struct placement *source = placement_of(storage->planner, view->operands[0]);
    int last = (int)view->layout->shape.rank - 1;
    bool is_so = source->users == 1 && last >= 0 && SAME(view->layout->strides[last], 1);
    for (const struct use *use = placement_of(storage->planner, view)->uses; use; use = use->next)
        is_so = is_so && use->group->kind == UNIT_CONTRACTION &&
                use->group->anchor->operands[0] == view &&
                !SURELY_DIVIDES(use->group->anchor->contraction->k, view->layout->shape.dims[last]);
    return is_so;
}

/* Such a view is stored in whole rows, by the kernel that makes its operand. */
static bool settle_as_rows(struct storage *storage, const struct node *node) {
    struct placement *placement = placement_of(storage->planner, node);
    if (node->primitive != NODE_VIEW || placement->home || !placement->uses || !node->varying ||
        placement->output_count > 0 || node->builder->stores_all ||
        !is_read_in_pieces(storage, node))
        return false;
    struct sink sink = {.node = node};
    struct group *group = placement->home = find_maker(storage, &sink);
    if (!group)
        return false;
    sink.whole = node;
    sink.buffer = placement->buffer = planner_add_buffer(storage->planner, BUFFER_AUXILIARY, node);
    add_sink(storage, group, sink);
    group->buffers += demand(storage, sink.node, direct_use(storage, group, node->count));
    load_in_users(storage, node);
    return true;
}

static void settle(struct storage *storage, const struct node *node) {
    struct placement *placement = placement_of(storage->planner, node);
    if (settle_as_rows(storage, node))
        return;
    if (placement->in_place) {
        (placement->in_place->overwrites ? settle_overwriting : settle_appended)(storage, node);
        return;
    }
    bool undecided = !placement->home && (placement->uses || node->primitive == NODE_STORE);
    if (undecided && placement->needed && !placement->pinned && !node_is_leaf(node))
        choose_home(storage, node);
    for (size_t i = 0; i < placement->output_count; i++)
        place_output(storage, node, placement->outputs[i]);

    if (!placement->uses)
        return;
    if (placement->home)
        settle_member(storage, node);
    else if (node->primitive <= NODE_TABLE)
        load_in_users(storage, node);
    else
        inline_in_users(storage, node);
}

void storage_choose(struct planner *planner) {
    struct storage storage = {.planner = planner};
    for (size_t id = planner->builder.node_count; id-- > 0;)
        settle(&storage, planner->builder.nodes[id]);
}
