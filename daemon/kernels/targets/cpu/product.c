/* Products with a CPU's matrix step, whose panels are of the right factor.
 *
 * Weights are prepared as panels and read where they lie. Any other right factor is packed, a strip
 * of panels at a time. A tile's sides are arguments, so all tilings share one general kernel. */
#include "daemon/kernels/kinds/product/product.h"

#include "daemon/kernels/targets/cpu/kinds.h"
#include "daemon/kernels/targets/cpu/matrix_step.h"

#include <math.h>

#define GAP 16         /* after each packed row, to spread the rows over the cache's sets */
#define LONG_FINISH 12 /* nodes; such pointwise work gains by longer vectors */

/* What the arrays in local memory can hold. */
struct capacity {
    int rows, columns, depth, strip;
};

static const struct capacity capacities[] = {
    {144, 256, 256, 64}, {72, 128, 256, 64}, {48, 64, 128, 32}, {24, 64, 64, 32}, {12, 32, 32, 32}};

/* The largest that the device has; NULL if none. */
static const struct capacity *find_capacity(const struct target *target,
                                            const struct group *group) {
    for (const struct capacity *capacity = capacities;
         capacity < capacities + sizeof capacities / sizeof *capacities; capacity++) {
        size_t elements = capacity->rows * (capacity->depth + GAP + capacity->columns) +
                          capacity->depth * capacity->strip;
        if (elements * dtype_size(dtype_computed(group->anchor->dtype)) <= target->local_bytes)
            return capacity;
    }
    return NULL;
}

bool cpu_product_suits(const struct subject *subject) {
    return find_capacity(subject->target, subject->group);
}

/* Factors in memory */

/* The buffer of a factor that is no more than views of one; else NO_BUFFER. */
static size_t find_buffer(const struct group *group, const struct factor_block *block) {
    const struct node *node = block->factor.node;
    while (!group_loads(group, node) && node->primitive == NODE_VIEW)
        node = node->operands[0];
    return group_loads(group, node) ? group->placements[node->id].buffer : NO_BUFFER;
}

static bool needs_no_widening(const struct code *code, const struct factor_block *block) {
    size_t buffer = find_buffer(code->group, block);
    return buffer != NO_BUFFER &&
           code->plan->buffers[buffer].dtype == dtype_computed(code->group->anchor->dtype);
}

/* Of an element of such a factor. */
static const struct index *place_of(struct code *code, const struct factor_block *block,
                                    const struct index *outer, const struct index *depth) {
    struct location location;
    locate(code, block->factor.node,
           factor_position(code, &block->factor, block->batch, outer, depth), &location);
    return location.place;
}

static const char *address_of(struct code *code, const struct factor_block *block,
                              const struct index *outer, const struct index *depth) {
    const char *buffer = code_buffer(code, find_buffer(code->group, block), false);
    return PRINT(code, "%s + %s", buffer, index_text(code, place_of(code, block, outer, depth)));
}

/* Whether it lies as the step reads it: `width` elements of its outer axis for each depth in turn.
 */
static bool lies_ready(struct code *code, const struct factor_block *block, int width) {
    if (!needs_no_widening(code, block) || !SURELY_DIVIDES(width, block->factor.outer))
        return false;
    const struct index *zero = index_constant(code, 0);
    const struct index *lane = width > 1 ? index_variable(code, "lane", width, 1) : zero;
    const struct index *depth = index_variable(code, "depth", block->factor.depth, 1);
    const struct index *line = index_variable(code, "line", OVER(block->factor.outer, width), 1);
    const struct index *first =
        place_of(code, block, index_scale_add(code, line, width, zero), zero);
    return place_of(code, block, index_scale_add(code, line, width, lane), depth) ==
           index_scale_add(code, index_scale_add(code, depth, width, lane), 1, first);
}

/* A place along an axis, or its last. */
static const struct index *declare_within(struct code *code, const char *stem, struct size extent,
                                          const char *place) {
    const char *last = code_size(code, "last", MINUS(extent, 1));
    return index_declare(code, stem, extent, PRINT(code, "min((index)(%s), %s)", place, last));
}

/* Sweeping */

/* OpenCL's own prefetch does nothing in PoCL, and may not be given an address past the end. */
static const char look_ahead[] = //
    "#if defined __clang__ && (defined __x86_64__ || defined __aarch64__)\n"
    "#define look_ahead(address) __builtin_prefetch((const void *)(size_t)(address), 0, 2)\n"
    "#else\n"
    "#define look_ahead(address)\n"
    "#endif";

struct sweep {
    struct product product;
    const char *type;
    int panel;
    bool packs_left;
    const char
        *pace; /* by which `ahead` passes over what is needed next, for each depth; or NULL */
};

static void pack_left(struct code *code, const struct sweep *sweep) {
    cpu_declare_array(
        code, sweep->type, "left",
        PRINT(code, "[%d][TILE_K + %d]", find_capacity(code->target, code->group)->rows, GAP));
    block_pack(code, (struct packing){.factor = sweep->product.left.factor,
                                      .batch = sweep->product.left.batch,
                                      .outer = {"first_m", "rows", 1},
                                      .depth = {"at", "deep", code->schedule.tile_k},
                                      .element = "left[$a][$b]",
                                      .by_depth = true});
}

/* Returns the form of an element of the step's rows. */
static const char *find_rows(struct code *code, const struct sweep *sweep) {
    const struct factor_block *left = &sweep->product.left;
    if (sweep->packs_left)
        return "(left + row)[$a][$b]";
    for (int i = 0; i < ROWS; i++) {
        const struct index *row =
            declare_within(code, "row", left->factor.outer, PRINT(code, "first_m + row + %d", i));
        emit(code, "global const %s *left%d = %s + at;", sweep->type, i,
             address_of(code, left, row, index_constant(code, 0)));
    }
    return "left$a[$b]";
}

/* `panel` points at it. */
static void sweep_panel(struct code *code, const struct sweep *sweep) {
    enum gpufuse_dtype dtype = code->group->anchor->dtype;
    int lanes = sweep->panel / 2;
    emit(code, "for (int row = 0; row < rows; row += %d) {", ROWS);
    struct step step = {.panel = "panel", .depths = "deep", .element = find_rows(code, sweep)};
    if (sweep->pace) {
        code_add_function(code, look_ahead);
        emit(code, "const size_t pace = %s;", sweep->pace);
        step.meanwhile = "look_ahead(ahead);\nahead += pace;";
    }
    struct value sums[2 * ROWS];
    step_multiply(code, step, sums);
    const char *type = type_name(code, dtype, lanes);
    emit(code, "local %s *totals = (local %s *)sums[column / PANEL][row];\nif (at > begin) {", type,
         type);
    for (int i = 0; i < 2 * ROWS; i++)
        value_assign(
            code, sums[i],
            COMPUTE(code, ADD, value_define(code, dtype, lanes, "totals[%d]", i), sums[i]));
    emit(code, "}");
    for (int i = 0; i < 2 * ROWS; i++)
        emit(code, "totals[%d] = %s;", i, sums[i].text);
    emit(code, "}");
}

/* Declares `ahead`, the address of the panel that comes `distance` columns later. */
static void aim_ahead(struct code *code, const struct sweep *sweep, const char *distance) {
    const struct factor_block *right = &sweep->product.right;
    emit(code, "const int later = column + %s, wraps = later >= columns;", distance);
    const struct index *column =
        declare_within(code, "column", right->factor.outer, "first_n + later - wraps * columns");
    const struct index *depth =
        declare_within(code, "depth", right->factor.depth, "at + wraps * TILE_K");
    emit(code, "size_t ahead = (size_t)(%s);", address_of(code, right, column, depth));
}

static void sweep_stored(struct code *code, struct sweep sweep) {
    const struct factor_block *right = &sweep.product.right;
    emit(code,
         "const uint share = (PANEL * sizeof(%s) * %d + rows - 1) / rows;\n"
         "for (int column = 0; column < columns; column += PANEL) {",
         sweep.type, ROWS);
    const struct index *zero = index_constant(code, 0);
    const struct index *number = index_declare(
        code, "panel", OVER(right->factor.outer, sweep.panel), "(first_n + column) / PANEL");
    emit(code, "global const %s *panel = %s + (long)at * PANEL;", sweep.type,
         address_of(code, right, index_scale_add(code, number, sweep.panel, zero), zero));
    aim_ahead(code, &sweep, "PANEL");
    sweep.pace = "share";
    sweep_panel(code, &sweep);
    emit(code, "}");
}

/* The first rows to sweep a panel look ahead at its place in the next strip. */
static void sweep_strips(struct code *code, struct sweep sweep) {
    const struct factor_block *right = &sweep.product.right;
    code_define(code, "STRIP", find_capacity(code->target, code->group)->strip);
    cpu_declare_array(code, sweep.type, "right", "[STRIP / PANEL][TILE_K][PANEL]");
    emit(code, "for (int strip = 0; strip < columns; strip += STRIP) {\n"
               "const int strip_width = min(columns - strip, STRIP);");
    block_pack(code,
               (struct packing){.factor = right->factor,
                                .batch = right->batch,
                                .outer = {"(first_n + strip)", "strip_width", sweep.panel},
                                .depth = {"at", "deep", code->schedule.tile_k},
                                .element = "right[(uint)($a) / PANEL][$b][(uint)($a) % PANEL]"});
    emit(code,
         "for (int column = strip; column < strip + strip_width; column += PANEL) {\n"
         "local const %s *panel = right[(column - strip) / PANEL][0];",
         sweep.type);
    if (find_buffer(code->group, right) != NO_BUFFER && !right->factor.depth_is_fast) {
        const struct index *zero = index_constant(code, 0);
        aim_ahead(code, &sweep, "STRIP");
        const char *first = address_of(code, right, zero, zero);
        sweep.pace = PRINT(code, "row == 0 ? (size_t)(%s) - (size_t)(%s) : 0",
                           address_of(code, right, zero, index_constant(code, 1)), first);
    }
    sweep_panel(code, &sweep);
    emit(code, "}\n}");
}

static void finish_tile(struct code *code, const struct product *product, int panel) {
    enum gpufuse_dtype dtype = code->group->anchor->dtype;
    int lanes = product_lanes(code, LANES);
    bool is_turned = product_is_turned(code);
    if (lanes == LANES && panel > LANES && !is_turned && code->group->size >= LONG_FINISH)
        lanes = product_lanes(code, 2 * LANES);
    const char *loops[] = {
        "for (int row = 0; row < rows; row++) {",
        PRINT(code, "for (int column = 0; column < columns; column += %d) {", lanes)};
    emit(code, "%s\n%s", loops[is_turned], loops[!is_turned]);
    struct value sums = value_define(
        code, dtype, lanes, "*(local %s *)&sums[(uint)column / PANEL][row][(uint)column %% PANEL]",
        type_name(code, dtype, lanes));
    product_finish(code, product, &(struct tile_vector){"row", "column", sums}, 1);
    emit(code, "}\n}");
}

/* The least multiple of `grain` that covers `length` in as few tiles as `most` does. */
static int64_t even_side(int64_t length, int64_t most, int64_t grain) {
    length = CLAMP(length, 1, MAX_ELEMENTS);
    return divide_up(divide_up(length, divide_up(length, most)), grain) * grain;
}

static int64_t even_height(int64_t m, int64_t most) {
    return even_side(m, most, ROWS);
}

static struct outline write_product(struct code *code, int phase) {
    if (phase > 0)
        return product_add_parts(code);
    const struct node *anchor = code->group->anchor;
    const struct capacity *capacity = find_capacity(code->target, code->group);
    const char *type = type_name(code, anchor->dtype, 1);
    int panel = panel_width(code->target, code->group);
    code_define(code, "PANEL", panel);
    code_define(code, "TILE_K", capacity->depth);
    code_declare_size(code, "TILE_M",
                      size_apply(even_height, anchor->contraction->m, SIZE(code->schedule.tile_m)));
    code_declare_size(code, "TILE_N", code->schedule.tile_n);
    emit_work_item(code);
    struct sweep sweep = {
        .product = product_place_tile(code, "group", code->group->anchor->contraction->m, LANES),
        .type = type,
        .panel = panel};
    product_choose_weights(code);
    sweep.packs_left = !lies_ready(code, &sweep.product.left, 1);
    cpu_declare_array(code, type, "sums",
                      PRINT(code, "[%d / PANEL][%d][PANEL]", capacity->columns, capacity->rows));
    emit(code,
         "const int rows = min((m - first_m + %d) / %d * %d, TILE_M);\n"
         "const int columns = min((n - first_n + PANEL - 1) / PANEL * PANEL, TILE_N);\n"
         "for (index at = begin; at < end; at += TILE_K) {\n"
         "const int deep = min(end - at, (index)TILE_K);",
         ROWS - 1, ROWS, ROWS);
    if (sweep.packs_left)
        pack_left(code, &sweep);
    if (lies_ready(code, &sweep.product.right, panel))
        sweep_stored(code, sweep);
    else
        sweep_strips(code, sweep);
    emit(code, "}");
    finish_tile(code, &sweep.product, panel);
    return sweep.product.outline;
}

/* Schedules */

static bool has_room(const struct subject *subject, const struct schedule *shape) {
    const struct capacity *capacity = find_capacity(subject->target, subject->group);
    return shape->tile_m > 0 && shape->tile_m <= capacity->rows && shape->tile_m % ROWS == 0 &&
           shape->tile_n > 0 && shape->tile_n <= capacity->columns &&
           shape->tile_n % panel_width(subject->target, subject->group) == 0;
}

static struct schedule shape_of(const struct subject *subject, int64_t height, int64_t width) {
    return (struct schedule){.work_group = 1,
                             .lanes = LANES,
                             .repeat = ROWS,
                             .tile_m = (int)height,
                             .tile_n = (int)width,
                             .tile_k = find_capacity(subject->target, subject->group)->depth};
}

/* What all products share then chooses among its splits of the depth. */
static struct repertoire repertoire_of(const struct schedule *shape) {
    return (struct repertoire){.shapes = shape,
                               .count = 1,
                               .usual = 1,
                               .has_room = has_room,
                               .speed = {.products_per_cycle = 14, .elements_per_cycle = 1}};
}

static bool fits_product(const struct subject *subject, const struct schedule *schedule) {
    struct schedule shape = shape_of(subject, schedule->tile_m, schedule->tile_n);
    struct repertoire repertoire = repertoire_of(&shape);
    return product_fits(subject, &repertoire, schedule);
}

/* In products, for each depth. Fetching an element takes as long as several, and cores seldom run
 * so evenly that none waits for a part of the last tile. */
static double estimate_time(const struct subject *subject, const struct schedule *shape) {
    const struct contraction *sizes = subject->group->anchor->contraction;
    double height = (double)even_height(size_estimate(sizes->m), shape->tile_m);
    double width = shape->tile_n;
    double tiles = (double)size_estimate(product_tile_count(subject->group, shape));
    return (ceil(tiles / subject->target->compute_units) + 0.125) * (height + 6) * (width + 6);
}

/* The largest sides are cut in ever smaller parts, for as long as there may be a core to gain. */
static struct schedule guess_product(const struct subject *subject) {
    const struct capacity *capacity = find_capacity(subject->target, subject->group);
    int64_t n = size_estimate(subject->group->anchor->contraction->n);
    int panel = panel_width(subject->target, subject->group);
    struct schedule best = shape_of(subject, capacity->rows, capacity->columns);
    for (int height = capacity->rows; height >= 2 * ROWS; height = height * 3 / 4 / ROWS * ROWS)
        for (int width = capacity->columns; width >= panel; width = width * 3 / 4 / panel * panel) {
            struct schedule shape = shape_of(subject, height, even_side(n, width, panel));
            if (estimate_time(subject, &shape) < estimate_time(subject, &best))
                best = shape;
        }
    struct repertoire repertoire = repertoire_of(&best);
    return product_guess(subject, &repertoire);
}

static void propose_product(struct candidates *candidates) {
    static const int halvings[][2] = {{1, 0}, {0, 1}, {-1, 0}, {0, -1}, {0, 0}, {-1, 1}, {1, -1}};
    struct schedule first = candidates->first;
    for (size_t i = 0; i < sizeof halvings / sizeof *halvings; i++) {
        const struct subject *subject = candidates->subject;
        int panel = panel_width(subject->target, subject->group);
        struct schedule shape =
            shape_of(subject, divide_up(2 * first.tile_m >> (1 + halvings[i][0]), ROWS) * ROWS,
                     divide_up(2 * first.tile_n >> (1 + halvings[i][1]), panel) * panel);
        struct repertoire repertoire = repertoire_of(&shape);
        product_propose(candidates, &repertoire);
    }
}

const struct kind cpu_product_kind = {.guess = guess_product,
                                      .fits = fits_product,
                                      .propose = propose_product,
                                      .write = write_product};
