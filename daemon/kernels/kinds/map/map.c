/* Maps and windows: each work-item computes `repeat` vectors of results on its own. They are
 *
 *   - anywhere in the flat run of elements, as a rule;
 *   - one below another, where windows slide or channels interleave, so that loads are shared;
 *   - in a square tile, where some operands are transposed. Those pass through local memory, so
 *     that both they and the others move in whole lines. */
#include "daemon/kernels/kinds/map/map.h"

#define MAX_REPEAT 16
#define MAX_WRITTEN_SIZE 1024 /* nodes, over all the repeats */
#define TILE 32
#define MANY_ELEMENTS (1 << 22)
#define RUN_GRAIN 32 /* work-items that take a branch together */

static bool is_first_of_its_count(const struct group *group, size_t sink) {
    for (size_t i = 0; i < sink; i++)
        if (SAME(group->sinks[i].node->count, group->sinks[sink].node->count))
            return false;
    return true;
}

/* Each run of work-items takes `id` from 0, and leaves it for the next. */
static const struct index *open_run(struct code *code, struct size items, const char **size) {
    *size = code_size(code, "items", items);
    emit(code, "if (id < %s) {", *size);
    return index_variable(code, "id", items, 1);
}

static void close_run(struct code *code, const char *size) {
    emit(code, "return;\n}\nid -= %s;", size);
}

static void write_results(struct code *code, struct size count, const struct index **positions,
                          int repeat) {
    for (int i = 0; i < repeat; i++)
        sinks_compute(code, count, positions[i]);
    for (int i = 0; i < repeat; i++)
        sinks_store(code, count, positions[i]);
}

/* Work-items past the end repeat the last vector: they store the same bits again. */
static struct size write_flat(struct code *code, struct size count) {
    int lanes = code->schedule.lanes, repeat = code->schedule.repeat;
    struct size vectors = OVER(count, lanes), items = OVER_UP(vectors, repeat);
    struct size tail = MODULO(count, lanes);
    const char *size;
    const struct index *id = open_run(code, items, &size), *positions[MAX_REPEAT];
    for (int i = 0; i < repeat; i++) {
        const struct index *vector = index_offset(code, id, TIMES(i, items));
        positions[i] =
            index_lanes(code, index_clamp(code, vector, SIZE(0), last_below(vectors)), lanes);
    }
    write_results(code, count, positions, repeat);
    close_run(code, size);

    bool any_length = code->tier == TIER_GENERAL && code->group->kind == UNIT_MAP;
    if (lanes > 1 && (!SAME(tail, 0) || any_length)) {
        open_run(code, tail, &size);
        const char *text = PRINT(code, "%s + id", code_size(code, "tail", MINUS(count, tail)));
        sinks_store(code, count, index_declare(code, "position", count, text));
        close_run(code, size);
    }
    return PLUS(items, tail);
}

/* Where block number `block` starts. The last one overlaps its neighbour so as to be whole. */
static const struct index *block_start(struct code *code, const struct index *block, int size,
                                       struct size extent) {
    code_rely_on(code, size, extent);
    const struct index *start = index_scale_add(code, block, size, index_constant(code, 0));
    return index_clamp(code, start, SIZE(0), MINUS(extent, size));
}

struct map_tile map_locate_tile(struct code *code, const char *name, struct size elements) {
    struct axis down = code->group->down;
    int side = code->schedule.tile_m;
    struct size wide = OVER_UP(down.stride, side), high = OVER_UP(down.extent, side);
    struct size sheets = OVER(elements, TIMES(down.extent, down.stride));
    struct size count = TIMES(sheets, TIMES(wide, high));
    struct division column = index_divide(code, index_variable(code, name, count, 1), wide);
    struct division row = index_divide(code, column.quotient, high);
    return (struct map_tile){row.quotient, row.remainder, column.remainder, count};
}

const struct index *map_position(struct code *code, const struct index *outer,
                                 const struct index *down, const struct index *across) {
    struct axis axis = code->group->down;
    return index_scale_add(code, index_scale_add(code, outer, axis.extent, down), axis.stride,
                           across);
}

static struct size write_downwards(struct code *code, struct size count) {
    struct axis down = code->group->down;
    int lanes = code->schedule.lanes, repeat = code->schedule.repeat;
    struct size blocks = OVER_UP(down.extent, repeat);
    struct size items = TIMES(OVER(OVER(count, down.extent), lanes), blocks);
    const char *size;
    struct division across =
        index_divide(code, open_run(code, items, &size), OVER(down.stride, lanes));
    struct division block = index_divide(code, across.quotient, blocks);
    const struct index *top = block_start(code, block.remainder, repeat, down.extent);
    const struct index *positions[MAX_REPEAT];
    for (int i = 0; i < repeat; i++)
        positions[i] = map_position(code, block.quotient, index_offset(code, top, i),
                                    index_lanes(code, across.remainder, lanes));
    write_results(code, count, positions, repeat);
    emit(code, "}");
    return items;
}

const struct index *map_follow(struct code *code, const struct route *route,
                               const struct index *position) {
    if (!route->from)
        return position;
    return index_locate(code, route->node->layout, map_follow(code, route->from, position));
}

/* Of a tile. It is counted in vectors, both ways. */
struct corner {
    const struct index *outer, *top, *left;
};

/* Opens a loop over a tile's vectors, whose lanes run down it or across. */
static const struct index *open_tile_loop(struct code *code, struct corner corner, bool downwards) {
    int lanes = code->schedule.lanes, side = code->schedule.tile_m;
    emit(code, "#pragma unroll\n"
               "for (int pass = 0; pass < TILE * TILE / LANES / GROUP; pass++) {\n"
               "const index line = (pass * GROUP + item) / (TILE / LANES);\n"
               "const index spot = item %% (TILE / LANES);");
    const struct index *line = index_variable(code, "line", side, 1);
    const struct index *spot = index_variable(code, "spot", side / lanes, 1);
    const struct index *fast = index_lanes(
        code, index_scale_add(code, spot, 1, downwards ? corner.top : corner.left), lanes);
    const struct index *slow =
        index_scale_add(code, downwards ? corner.left : corner.top, lanes, line);
    return map_position(code, corner.outer, downwards ? fast : slow, downwards ? slow : fast);
}

static struct size write_tiled(struct code *code, struct size count) {
    const struct group *group = code->group;
    int lanes = code->schedule.lanes, side = code->schedule.tile_m;
    code_define(code, "LANES", lanes);
    code_define(code, "TILE", side);
    emit_work_item(code);
    struct map_tile tile = map_locate_tile(code, "group", count);
    struct corner corner = {
        .outer = tile.sheet,
        .top = block_start(code, tile.row, side / lanes, OVER(group->down.extent, lanes)),
        .left = block_start(code, tile.column, side / lanes, OVER(group->down.stride, lanes))};

    const struct index *position = open_tile_loop(code, corner, true);
    for (size_t i = 0; i < group->turned_count; i++) {
        struct reach load = group->turned[i];
        emit_first(code, "local %s tile%zu[TILE][TILE + 1];", type_name(code, load.node->dtype, 1),
                   i);
        struct value value = evaluate(code, load.node, map_follow(code, load.route, position));
        for (int lane = 0; lane < lanes; lane++)
            emit(code, "tile%zu[spot * LANES + %d][line] = %s;", i, lane,
                 value_part(code, value, lane, 1).text);
    }
    emit(code, "}\nbarrier(CLK_LOCAL_MEM_FENCE);");

    position = open_tile_loop(code, corner, false);
    for (size_t i = 0; i < group->turned_count; i++) {
        struct reach load = group->turned[i];
        const struct index *source = map_follow(code, load.route, position);
        const char *form = source->lanes > 1 ? PRINT(code, "vload%d(spot, tile%zu[line])", lanes, i)
                                             : PRINT(code, "tile%zu[line][spot * LANES]", i);
        supply(code, load.node, source,
               value_define(code, load.node->dtype, (int)source->lanes, "%s", form));
    }
    sinks_store(code, count, position);
    emit(code, "}");
    return tile.count;
}

static bool goes_down(const struct group *group, const struct schedule *schedule) {
    return !SAME(group->down.extent, 0) && schedule->repeat > 1;
}

static struct outline write_map(struct code *code, int phase) {
    (void)phase;
    const struct group *group = code->group;
    struct size items = {0}, count = group->sinks[0].node->count;
    if (code->schedule.tile_m)
        return (struct outline){.work_groups = write_tiled(code, count)};
    emit(code, "index id = get_global_id(0);");
    if (goes_down(group, &code->schedule))
        items = write_downwards(code, count);
    else
        for (size_t i = 0; i < group->sink_count; i++)
            if (is_first_of_its_count(group, i))
                items = PLUS(items, write_flat(code, group->sinks[i].node->count));
    return (struct outline){.work_groups = OVER_UP(items, code->schedule.work_group)};
}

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

static bool map_fits(const struct subject *subject, const struct schedule *schedule) {
    const struct group *group = subject->group;
    if (schedule->tile_m)
        return tile_fits(subject, schedule);
    if (schedule->repeat == 1)
        return true;
    if (goes_down(group, schedule) && (!SURELY_DIVIDES(schedule->lanes, group->down.stride) ||
                                       !AT_MOST_AT_HAND(schedule->repeat, group->down.extent)))
        return false;
    return schedule->repeat > 0 && schedule->repeat <= MAX_REPEAT && !group->in_place &&
           schedule->repeat * group->size <= MAX_WRITTEN_SIZE;
}

/* Lanes that straddle the seam of a concatenation would each need both of its sides. */
static int lanes_within_seams(const struct group *group, int lanes) {
    for (size_t i = 0; i < group->node_count; i++) {
        const struct node *node = group->nodes[i];
        if (node->primitive == NODE_CONCAT)
            lanes = size_alignment(node->concatenation->left,
                                   size_alignment(node->concatenation->right, lanes));
    }
    return lanes;
}

/* Each run starts with the work-item after those of the last. */
void map_write_whole(struct code *code, const struct group *map) {
    const struct group *host = code->group;
    int64_t busy = 0;
    code->group = map;
    for (size_t i = 0; i < map->sink_count; i++) {
        if (!is_first_of_its_count(map, i))
            continue;
        struct size count = map->sinks[i].node->count;
        int lanes = size_alignment(count, lanes_within_seams(map, code->schedule.lanes));
        struct size vectors = OVER(count, lanes);
        emit(code, "for (index id = (item + %d) %% GROUP; id < %s; id += GROUP) {",
             code->schedule.work_group - (int)(busy % code->schedule.work_group),
             code_size(code, "items", vectors));
        sinks_store(code, count, index_lanes(code, index_variable(code, "id", vectors, 1), lanes));
        emit(code, "}");
        busy += divide_up(size_estimate(vectors), RUN_GRAIN) * RUN_GRAIN;
    }
    emit(code, "barrier(CLK_GLOBAL_MEM_FENCE);");
    code->group = host;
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
                             .lanes = lanes_within_seams(subject->group, subject_lanes(subject)),
                             .repeat = 1};
}

struct schedule map_guess_downwards(const struct subject *subject, int lanes, int depth) {
    while (depth > 1 && !AT_MOST_AT_HAND(depth, subject->group->down.extent))
        depth--;
    struct schedule downwards = {
        .work_group = subject_work_group(subject, 128), .lanes = lanes, .repeat = depth};
    return map_fits(subject, &downwards) ? downwards : map_guess_flat(subject);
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

static void propose_map(struct candidates *candidates) {
    static const int work_groups[] = {128, 512, 256, 64, 1024};
    static const int repeats[] = {2, 4, 8, 14, 1, 7, 3};
    struct schedule first = candidates->first;
    if (first.tile_m) {
        propose_tiles(candidates);
        return;
    }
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
    .guess = guess_map, .fits = map_fits, .propose = propose_map, .write = write_map};
