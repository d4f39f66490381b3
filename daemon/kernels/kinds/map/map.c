/* Maps and windows: each work-item computes `repeat` vectors of results on its own. They are
 *
 *   - anywhere in the flat run of elements, as a rule;
 *   - one below another, where windows slide or channels interleave, so that loads are shared;
 *   - in a *patch* of several such columns, where windows slide both ways over channels that lie
 *     last;
 *   - in a square tile, where some operands are transposed. Those pass through local memory, so
 *     that both they and the others move in whole lines. */
#include "daemon/kernels/kinds/map/map.h"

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

const struct index *map_follow(struct code *code, const struct route *route,
                               const struct index *position) {
    if (!route->from)
        return position;
    return index_locate(code, route->node->layout, map_follow(code, route->from, position));
}

static void compute_patch(struct code *code, const struct index **positions, int count) {
    struct reach window = code->group->windows[0];
    const struct index *places[MAX_PATCH];
    for (int i = 0; i < count; i++)
        places[i] = map_follow(code, window.route, positions[i]);
    evaluate_windows(code, window.node, places, count);
}

static struct size write_downwards(struct code *code, struct size count) {
    struct axis down = code->group->down;
    int lanes = code->schedule.lanes, high = code->schedule.repeat;
    int wide = MAX(code->schedule.columns, 1);
    struct size columns = wide > 1 ? code->group->columns : SIZE(1);
    struct size depth = OVER(down.stride, columns), vectors = OVER(depth, lanes);
    struct size blocks = OVER_UP(down.extent, high), strips = OVER_UP(columns, wide);
    struct size sheets = OVER(count, TIMES(down.extent, down.stride));
    struct size items = TIMES(TIMES(sheets, vectors), TIMES(blocks, strips));
    const char *size;
    struct division vector = index_divide(code, open_run(code, items, &size), vectors);
    struct division strip = index_divide(code, vector.quotient, strips);
    struct division block = index_divide(code, strip.quotient, blocks);
    const struct index *top = block_start(code, block.remainder, high, down.extent);
    const struct index *left = block_start(code, strip.remainder, wide, columns);
    const struct index *positions[MAX_PATCH];
    for (int i = 0; i < high * wide; i++)
        positions[i] = map_position(code, block.quotient, index_offset(code, top, i / wide),
                                    index_scale_add(code, index_offset(code, left, i % wide), depth,
                                                    index_lanes(code, vector.remainder, lanes)));
    if (code->schedule.columns)
        compute_patch(code, positions, high * wide);
    write_results(code, count, positions, high * wide);
    emit(code, "}");
    return items;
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

struct outline map_write(struct code *code, int phase) {
    (void)phase;
    const struct group *group = code->group;
    struct size items = {0}, count = group->sinks[0].node->count;
    if (code->schedule.tile_m)
        return (struct outline){.work_groups = write_tiled(code, count)};
    emit(code, "index id = get_global_id(0);");
    if (map_goes_down(group, &code->schedule))
        items = write_downwards(code, count);
    else
        for (size_t i = 0; i < group->sink_count; i++)
            if (is_first_of_its_count(group, i))
                items = PLUS(items, write_flat(code, group->sinks[i].node->count));
    return (struct outline){.work_groups = OVER_UP(items, code->schedule.work_group)};
}

/* Lanes that straddle the seam of a concatenation would each need both of its sides. */
int map_lanes_within_seams(const struct group *group, int lanes) {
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
        int lanes = size_alignment(count, map_lanes_within_seams(map, code->schedule.lanes));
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
