/* Which of its ways a map or a window takes, and with how many vectors. */
#include "daemon/kernels/kinds/map/map.h"

#define MAX_WRITTEN_SIZE 1024 /* nodes, over all the repeats */
#define MAX_PATCH_SIZE 4096   /* the same; a patch's vectors share most of theirs */
#define TILE 32
#define MANY_ELEMENTS (1 << 22)
#define MANY_TAPS 25
#define MANY_CHANNELS 16
#define PATCH_ITEMS 128 /* of a work-group; and each compute unit should have one */

static bool tile_fits(const struct subject *subject, const struct schedule *schedule) {
    const struct group *group = subject->group;
    int side = schedule->tile_m, lanes = schedule->lanes;
    size_t bytes = 0;
    for (size_t i = 0; i < group->turned_count; i++)
        bytes +=
            (size_t)side * (side + 1) * dtype_size(dtype_computed(group->turned[i].node->dtype));
    return is_power_of_two(side) && is_power_of_two(schedule->work_group) && side >= lanes &&
           side <= schedule->work_group && SURELY_DIVIDES(lanes, group->down.extent) &&
           SURELY_DIVIDES(lanes, group->down.stride) &&
           (int64_t)side * side >= lanes * schedule->work_group && bytes > 0 &&
           bytes <= subject->target->local_bytes && AT_MOST_AT_HAND(side, group->down.extent) &&
           AT_MOST_AT_HAND(side, group->down.stride);
}

static bool patch_fits(const struct group *group, const struct schedule *schedule) {
    int64_t vectors = (int64_t)schedule->repeat * schedule->columns;
    return map_goes_down(group, schedule) && !SAME(group->columns, 1) && !group->in_place &&
           vectors <= MAX_PATCH && vectors * group->size <= MAX_PATCH_SIZE &&
           SURELY_DIVIDES(schedule->lanes, OVER(group->down.stride, group->columns)) &&
           AT_MOST_AT_HAND(schedule->repeat, group->down.extent) &&
           AT_MOST_AT_HAND(schedule->columns, group->columns);
}

static bool map_fits(const struct subject *subject, const struct schedule *schedule) {
    const struct group *group = subject->group;
    if (schedule->tile_m)
        return tile_fits(subject, schedule);
    if (schedule->columns)
        return patch_fits(group, schedule);
    if (schedule->repeat == 1)
        return true;
    if (map_goes_down(group, schedule) && (!SURELY_DIVIDES(schedule->lanes, group->down.stride) ||
                                           !AT_MOST_AT_HAND(schedule->repeat, group->down.extent)))
        return false;
    return schedule->repeat > 0 && schedule->repeat <= MAX_REPEAT && !group->in_place &&
           schedule->repeat * group->size <= MAX_WRITTEN_SIZE;
}

/* Large tiles move longer lines, if there are enough of them to fill the device. */
static struct schedule guess_tiles(const struct subject *subject, struct schedule flat) {
    struct axis down = subject->group->down;
    int lanes = size_alignment(down.stride, size_alignment(down.extent, MIN(flat.lanes, 4)));
    struct schedule large = {.work_group = flat.work_group, .lanes = lanes, .tile_m = 2 * TILE};
    int64_t tiles =
        size_estimate(subject->group->sinks[0].node->count) / large.tile_m / large.tile_m;
    if (tiles >= 16 * subject->target->compute_units && tile_fits(subject, &large))
        return large;
    return (struct schedule){.work_group = flat.work_group, .lanes = lanes, .tile_m = TILE};
}

struct schedule map_guess_flat(const struct subject *subject) {
    return (struct schedule){.work_group = subject_work_group(subject, 256),
                             .lanes =
                                 map_lanes_within_seams(subject->group, subject_lanes(subject)),
                             .repeat = 1};
}

struct schedule map_guess_downwards(const struct subject *subject, int lanes, int depth) {
    while (depth > 1 && !AT_MOST_AT_HAND(depth, subject->group->down.extent))
        depth--;
    struct schedule downwards = {
        .work_group = subject_work_group(subject, 128), .lanes = lanes, .repeat = depth};
    return map_fits(subject, &downwards) ? downwards : map_guess_flat(subject);
}

/* The length of the fewest equal blocks, of at most `most`, that cover an extent. */
static int even_blocks(struct size extent, int most) {
    int64_t length = size_estimate(extent);
    return (int)divide_up(length, divide_up(length, most));
}

struct schedule map_patch(const struct subject *subject, int lanes, int high, int wide) {
    const struct group *group = subject->group;
    return (struct schedule){.work_group = subject_work_group(subject, PATCH_ITEMS),
                             .lanes =
                                 size_alignment(OVER(group->down.stride, group->columns), lanes),
                             .repeat = even_blocks(group->down.extent, high),
                             .columns = even_blocks(group->columns, wide)};
}

static bool repeats_input(const struct node *node) {
    if (node->primitive != NODE_VIEW || !node->operands[0]->varying)
        return false;
    for (int axis = 0; axis < node->layout->shape.rank; axis++)
        if (SAME(node->layout->strides[axis], 0))
            return true;
    return false;
}

/* As the filters of a group do. Those are loaded one by one, and a patch of them takes nearly all
 * the registers. */
static bool lanes_share_inputs(const struct node *window) {
    const struct node *terms = window->operands[0];
    return terms->operand_count == 2 &&
           (repeats_input(terms->operands[0]) || repeats_input(terms->operands[1]));
}

/* The more taps there are, the more a patch gains by its width, and the fewer lanes it has room
 * for. Zeros if patches would be too few, or their work-items too far apart. */
static struct schedule guess_patch(const struct subject *subject, int widest) {
    const struct group *group = subject->group;
    if (SAME(group->columns, 1) || lanes_share_inputs(group->windows[0].node) ||
        size_estimate(OVER(group->down.stride, group->columns)) < MANY_CHANNELS)
        return (struct schedule){0};
    bool is_large = group->windows[0].node->window->taps >= MANY_TAPS;
    int64_t enough = (int64_t)subject->target->compute_units * PATCH_ITEMS;
    for (int high = 4; high > 1; high /= 2) {
        struct schedule patch = is_large ? map_patch(subject, 2, high, 7)
                                         : map_patch(subject, MAX(widest / 2, 1), high, 4);
        int each = patch.lanes * patch.repeat * patch.columns;
        if (size_estimate(group->sinks[0].node->count) / each >= enough &&
            patch_fits(group, &patch))
            return patch;
    }
    return (struct schedule){0};
}

/* Whether the lanes of a vector would each load by themselves. */
static bool scatters_lanes(const struct node *node, int lanes) {
    if (node->primitive == NODE_GATHER)
        return SURELY_AT_MOST(node->gathering->stride, 16); /* it steps over taps alone */
    if (node->primitive != NODE_VIEW ||
        size_estimate(node->count) <= size_estimate(node->operands[0]->count))
        return false;
    const struct layout *layout = node->layout;
    for (int axis = 0; axis < layout->shape.rank; axis++)
        if (SAME(layout->strides[axis], 0) ||
            (axis < layout->shape.rank - 1 && SAME(layout->strides[axis], 1) &&
             SURELY_DIVIDES(lanes, layout->shape.dims[axis])))
            return false;
    return true;
}

static bool window_scatters_lanes(const struct group *group) {
    for (size_t i = 0; group->kind == UNIT_WINDOW && i < group->node_count; i++)
        if (scatters_lanes(group->nodes[i], 2))
            return true;
    return false;
}

/* A window gains more by sharing its loads than by wide ones, which take many registers. */
static struct schedule guess_map(const struct subject *subject) {
    struct axis down = subject->group->down;
    struct schedule flat = map_guess_flat(subject);
    struct schedule patch = guess_patch(subject, flat.lanes);
    if (patch.work_group)
        return patch;
    struct schedule single = {.work_group = flat.work_group, .lanes = 1, .repeat = 4};
    bool loads_too_little = flat.lanes == 1 && SAME(down.extent, 0) &&
                            size_estimate(subject->group->sinks[0].node->count) >= MANY_ELEMENTS;
    if ((loads_too_little || window_scatters_lanes(subject->group)) && map_fits(subject, &single))
        return single;
    if (SAME(down.extent, 0))
        return flat;
    struct schedule tiled = guess_tiles(subject, flat);
    if (tile_fits(subject, &tiled))
        return tiled;
    if (subject->group->kind == UNIT_WINDOW) {
        int lanes = size_alignment(down.stride, MIN(flat.lanes, 4));
        return map_guess_downwards(subject, lanes, lanes < 4 ? 8 : 4);
    }
    int lanes = size_alignment(down.stride, flat.lanes);
    return 2 * lanes < flat.lanes ? flat : map_guess_downwards(subject, lanes, 4);
}

static void propose_tiles(struct candidates *candidates) {
    int lanes = candidates->first.lanes;
    for (int side = 2 * TILE; side >= TILE / 2; side /= 2)
        for (int items = 256; items >= 64; items /= 2) {
            offer(candidates,
                  (struct schedule){.work_group = items, .lanes = lanes, .tile_m = side});
            offer(candidates,
                  (struct schedule){.work_group = items, .lanes = 2 * lanes, .tile_m = side});
        }
}

static void propose_patches(struct candidates *candidates) {
    const struct subject *subject = candidates->subject;
    int lanes = candidates->first.lanes, wide = candidates->first.columns;
    offer(candidates, map_patch(subject, lanes, 2, wide));
    offer(candidates, map_patch(subject, MAX(lanes / 2, 1), 4, wide));
    offer(candidates, map_patch(subject, 2 * lanes, 2, 4));
    for (int high = 4; high >= 2; high /= 2)
        for (wide = 2; wide <= 8; wide *= 2)
            offer(candidates, map_patch(subject, lanes, high, wide));
}

static void propose_map(struct candidates *candidates) {
    static const int work_groups[] = {128, 512, 256, 64, 1024};
    static const int repeats[] = {2, 4, 8, 14, 1, 7, 3};
    struct schedule first = candidates->first;
    if (first.tile_m) {
        propose_tiles(candidates);
        return;
    }
    if (first.columns)
        propose_patches(candidates);
    bool slides = !SAME(candidates->subject->group->down.extent, 0);
    int singles = SAME(candidates->subject->group->down.extent, 3) ? 3 : 4; /* a pixel's colours */
    const int widths[] = {first.lanes, first.lanes / 2, 2 * first.lanes, first.lanes / 4};
    if (!candidates->subject->family->unaligned_vectors) /* vectors may straddle odd rows */
        offer(candidates,
              (struct schedule){.work_group = first.work_group, .lanes = 1, .repeat = singles});
    for (int width = 0; width < 4; width++) {
        offer(candidates, (struct schedule){.work_group = first.work_group,
                                            .lanes = widths[width],
                                            .repeat = first.repeat});
        for (int i = 0; i < 2; i++)
            offer(candidates, (struct schedule){.work_group = work_groups[i],
                                                .lanes = widths[width],
                                                .repeat = first.repeat});
        for (int i = 0; i < (slides ? 5 : 2); i++)
            offer(candidates, (struct schedule){.work_group = first.work_group,
                                                .lanes = widths[width],
                                                .repeat = repeats[i]});
    }
    for (int i = 0; i < 7; i++)
        for (int j = 0; j < 5; j++)
            offer(candidates, (struct schedule){.work_group = work_groups[j],
                                                .lanes = first.lanes,
                                                .repeat = repeats[i]});
}

const struct kind map_kind = {
    .guess = guess_map, .fits = map_fits, .propose = propose_map, .write = map_write};
