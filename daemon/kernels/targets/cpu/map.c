/* Maps and windows on a CPU. As a rule a work-group takes `tile_n` elements in order, as runs
 * (writer/run.h), and singly what lies too near a seam. Where operands are transposed it takes a
 * square of `tile_m`, and first copies their lines to where the cache holds them all. Any other
 * schedule is a portable one. */
#include "daemon/kernels/kinds/map/map.h"

#include "daemon/kernels/targets/cpu/kinds.h"
#include "daemon/kernels/targets/cpu/table.h"
#include "daemon/kernels/writer/run.h"

#define SPAN 4096
#define TABLE_SPAN 65536 /* at least, for a work-group to fill a table */
#define SIDE 128
#define MANY_ELEMENTS 0x1p16
#define LONG_WORK 24 /* additions, for each element */

static void write_elements(struct code *code, const struct index *position) {
    sinks_store(code, code->group->sinks[0].node->count, position);
}

/* One side of a square. The last overlaps its neighbour so as to be whole, as its last vector does.
 */
struct edge {
    const char *length; /* the name of that variable */
    const struct index *first;
    struct size extent;
};

static struct edge declare_edge(struct code *code, const char *name, const struct index *block,
                                struct size extent) {
    code_rely_on(code, code->schedule.lanes, extent);
    const char *whole = code_size(code, "extent", extent);
    emit(code, "const int %s = min(%s, (index)SIDE);", name, whole);
    const char *first =
        PRINT(code, "min((index)%s * SIDE, %s - %s)", index_text(code, block), whole, name);
    return (struct edge){name, index_declare(code, "corner", extent, first), extent};
}

/* Opens loops over a square's lines and their vectors, which declare `line` and `spot`. */
static const struct index *open_square(struct code *code, const struct index *outer,
                                       const struct edge edges[2], bool downwards) {
    struct edge slow = edges[downwards], fast = edges[!downwards];
    int lanes = code->schedule.lanes;
    emit(code,
         "for (int line = 0; line < %s; line++) {\n"
         "#pragma nounroll\n"
         "for (int next = 0; next < %s; next += LANES) {\n"
         "const int spot = min(next, %s - LANES);",
         slow.length, fast.length, fast.length);
    const struct index *line = index_declare(
        code, "line", slow.extent, PRINT(code, "%s + line", index_text(code, slow.first)));
    const struct index *spot =
        index_declare(code, "spot", MINUS(fast.extent, lanes - 1),
                      PRINT(code, "%s + spot", index_text(code, fast.first)));
    spot = index_scale_add(code, spot, 1, index_lanes(code, index_constant(code, 0), lanes));
    return map_position(code, outer, downwards ? spot : line, downwards ? line : spot);
}

static struct size write_square(struct code *code, struct size count) {
    const struct group *group = code->group;
    int lanes = code->schedule.lanes, side = code->schedule.tile_m;
    code_define(code, "SIDE", side);
    code_define(code, "LANES", lanes);
    emit(code, "const index id = get_global_id(0);");
    struct map_tile tile = map_locate_tile(code, "id", count);
    struct edge edges[2];
    edges[0] = declare_edge(code, "height", tile.row, group->down.extent);
    edges[1] = declare_edge(code, "width", tile.column, group->down.stride);

    const struct index *position = open_square(code, tile.sheet, edges, true);
    for (size_t i = 0; i < group->turned_count; i++) {
        struct reach load = group->turned[i];
        struct value value = evaluate(code, load.node, map_follow(code, load.route, position));
        cpu_declare_array(code, type_name(code, load.node->dtype, 1), PRINT(code, "square%zu", i),
                          "[SIDE][SIDE + LANES]");
        emit(code, "vstore%d(%s, 0, &square%zu[line][spot]);", lanes,
             value_spread(code, value, lanes).text, i);
    }
    emit(code, "}\n}");

    position = open_square(code, tile.sheet, edges, false);
    for (size_t i = 0; i < group->turned_count; i++) {
        struct reach load = group->turned[i];
        const struct index *source = map_follow(code, load.route, position);
        int width = (int)source->lanes;
        const char *parts[MAX_LANES];
        for (int lane = 0; lane < width; lane++)
            parts[lane] = PRINT(code, "(square%zu + spot)[%d][line]", i, lane);
        const char *text =
            vector_text(code, type_name(code, load.node->dtype, width), parts, width);
        supply(code, load.node, source, value_define(code, load.node->dtype, width, "%s", text));
    }
    sinks_store(code, count, position);
    emit(code, "}\n}");
    return tile.count;
}

static struct outline write_map(struct code *code, int phase) {
    if (!code->schedule.tile_m && !code->schedule.tile_n)
        return map_kind.write(code, phase);
    struct size count = code->group->sinks[0].node->count;
    if (code->schedule.tile_m)
        return (struct outline){.work_groups = write_square(code, count)};
    if (code->schedule.tile_n >= TABLE_SPAN)
        table_fill(code);
    return (struct outline){.work_groups = runs_write(code, count, write_elements)};
}

/* A seam may be found between two stores, and the first is then made again. */
static bool can_run(const struct group *group) {
    for (size_t i = 1; i < group->sink_count; i++)
        if (group->in_place || !SAME(group->sinks[i].node->count, group->sinks[0].node->count))
            return false;
    return true;
}

static struct schedule runs_of(int lanes, int span) {
    return (struct schedule){.work_group = 1, .lanes = lanes, .tile_n = span};
}

static struct schedule squares_of(int lanes, int side) {
    return (struct schedule){.work_group = 1, .lanes = lanes, .tile_m = side};
}

static bool square_fits(const struct subject *subject, const struct schedule *schedule) {
    const struct group *group = subject->group;
    int side = schedule->tile_m, lanes = schedule->lanes;
    size_t bytes = 0;
    for (size_t i = 0; i < group->turned_count; i++)
        bytes += (size_t)side * (side + lanes) *
                 dtype_size(dtype_computed(group->turned[i].node->dtype));
    return schedule->work_group == 1 && lanes > 1 && side >= lanes && bytes > 0 &&
           bytes <= subject->target->local_bytes && AT_MOST_AT_HAND(lanes, group->down.extent) &&
           AT_MOST_AT_HAND(lanes, group->down.stride);
}

static bool fits_map(const struct subject *subject, const struct schedule *schedule) {
    if (schedule->tile_m)
        return square_fits(subject, schedule);
    if (!schedule->tile_n)
        return map_kind.fits(subject, schedule);
    return can_run(subject->group) && schedule->work_group == 1 && schedule->lanes > 1 &&
           schedule->tile_n <= 4 * TABLE_SPAN;
}

static struct schedule guess_map(const struct subject *subject) {
    const struct group *group = subject->group;
    int lanes = subject_lanes(subject);
    for (struct schedule squares = squares_of(lanes, SIDE); squares.tile_m >= 4 * lanes;
         squares.tile_m /= 2)
        if (square_fits(subject, &squares))
            return squares;
    double count = (double)size_estimate(group->sinks[0].node->count);
    /* Each tap of a window has a place to find, which more lanes can share. */
    bool is_wide = group->kind == UNIT_WINDOW && count >= MANY_ELEMENTS;
    int aligned = size_alignment(group->down.stride, is_wide ? 2 * lanes : lanes);
    if (!SAME(group->columns, 1)) {
        struct schedule patch = map_patch(subject, aligned, 2, 2);
        if (2 * patch.lanes >= lanes && map_kind.fits(subject, &patch))
            return patch;
    }
    if (!SAME(group->down.extent, 0) && 2 * aligned >= lanes)
        return map_guess_downwards(subject, aligned, group->kind == UNIT_MAP ? 8 : 4);
    if (!can_run(group) || subject->target->cuts_loops)
        return map_guess_flat(subject);
    if (count >= TABLE_SPAN && table_pays(group))
        return runs_of(lanes, TABLE_SPAN);
    if (SAME(group->down.extent, 0) && count >= MANY_ELEMENTS && group->work >= LONG_WORK * count)
        lanes *= 2; /* a long chain waits for each result, however many lanes it has */
    return runs_of(lanes, SPAN);
}

static void propose_map(struct candidates *candidates) {
    int lanes = subject_lanes(candidates->subject);
    offer(candidates, runs_of(2 * lanes, SPAN));
    offer(candidates, runs_of(lanes, SPAN));
    if (candidates->first.tile_m) {
        offer(candidates, squares_of(lanes, 2 * SIDE));
        offer(candidates, squares_of(lanes, SIDE / 2));
        offer(candidates, map_guess_downwards(candidates->subject, lanes, 8));
        return;
    }
    if (!candidates->first.tile_n) {
        map_kind.propose(candidates);
        return;
    }
    offer(candidates, runs_of(candidates->first.lanes, 4 * candidates->first.tile_n));
    offer(candidates, runs_of(lanes / 2, SPAN));
    offer(candidates, map_guess_flat(candidates->subject));
}

const struct kind cpu_map_kind = {
    .guess = guess_map, .fits = fits_map, .propose = propose_map, .write = write_map};
