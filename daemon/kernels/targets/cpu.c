/* CPUs. A work-group runs on one core, whose caches do the work of local memory, and whose vectors
 * need no alignment. So each work-item has a whole row, or a whole tile, to itself. */
#include "daemon/kernels/kinds/attention/attention.h"
#include "daemon/kernels/kinds/map/map.h"
#include "daemon/kernels/kinds/product/product.h"
#include "daemon/kernels/kinds/reduce/reduce.h"
#include "daemon/kernels/targets/cpu_functions.h"
#include "daemon/kernels/targets/targets.h"
#include "daemon/kernels/writer/functions.h"

/* The matrix step packs blocks of both factors so that they stay in the cache, and sweeps them with
 * six rows by two vectors of sums in registers. */

#define ROWS 6
#define LANES 8
#define ALIGNED "__attribute__((aligned(64)))"

static const struct schedule shapes[] = {
#define TILES(m, n, k)                                                                             \
    { .work_group = 1, .lanes = LANES, .repeat = ROWS, .tile_m = (m), .tile_n = (n), .tile_k = (k) }
    TILES(96, 128, 128), TILES(192, 256, 128), TILES(48, 64, 128),   TILES(96, 256, 128),
    TILES(192, 64, 128), TILES(96, 128, 256),  TILES(192, 128, 128), TILES(12, 32, 32),
#undef TILES
};

static bool has_room(const struct subject *subject, const struct schedule *shape) {
    size_t elements = (size_t)shape->tile_k * (shape->tile_m + shape->tile_n) +
                      (size_t)shape->tile_m * shape->tile_n;
    return elements * dtype_size(dtype_computed(subject->group->anchor->dtype)) <=
           subject->target->local_bytes;
}

static const struct repertoire repertoire = {
    .shapes = shapes,
    .count = sizeof shapes / sizeof *shapes,
    .usual = 1,
    .has_room = has_room,
    .speed = {.products_per_cycle = 14, .elements_per_cycle = 1}};

/* Along the factor's lines in memory, so that what an index owes to the line is worked out once. */
static void pack_block(struct code *code, struct factor_block *block, const char *extent,
                       const char *element) {
    bool by_depth = block->factor.depth_is_fast;
    const char *loops[] = {PRINT(code, "for (int outer = 0; outer < %s; outer += %d) {", extent,
                                 by_depth ? 1 : block->lanes),
                           PRINT(code, "for (int depth = 0; depth < deep; depth += %d) {",
                                 by_depth ? block->lanes : 1)};
    block->first_depth = "at";
    emit(code, "%s\n%s", loops[!by_depth], loops[by_depth]);
    struct fetch fetch = block_fetch(code, block);
    fetch.inside.text = NULL;
    struct value value = block_value(code, block, fetch);
    if (block->lanes > 1 && by_depth == block->factor.on_left)
        emit(code, "vstore%d(%s, 0, &%s);", block->lanes, value.text,
             template_fill(code, element, (struct value[]){{.text = "outer"}, {.text = "depth"}},
                           2));
    else
        block_put(code, block, element, value);
    emit(code, "}\n}");
}

static void sweep_blocks(struct code *code, enum gpufuse_dtype dtype, int lanes) {
    struct value sums[ROWS][2], halves[2];
    emit(code, "for (int column = 0; column < columns; column += PANEL) {\n"
               "for (int row = 0; row < rows; row += 6) {");
    for (int i = 0; i < 2 * ROWS; i++)
        sums[i / 2][i % 2] = value_variable(code, "sum", value_number(code, dtype, 0), lanes);
    emit(code, "for (int depth = 0; depth < deep; depth++) {");
    for (int half = 0; half < 2; half++)
        halves[half] = value_define(code, dtype, lanes, "vload%d(%d, right[column / PANEL][depth])",
                                    lanes, half);
    for (int row = 0; row < ROWS; row++) {
        struct value a = value_define(code, dtype, 1, "left[row + %d][depth]", row);
        for (int half = 0; half < 2; half++)
            value_assign(code, sums[row][half],
                         value_multiply_add(code, a, halves[half], sums[row][half]));
    }
    emit(code, "}");
    for (int i = 0; i < 2 * ROWS; i++) {
        const char *place = PRINT(code, "%d, &sums[row + %d][column]", i % 2, i / 2);
        struct value before =
            value_define(code, dtype, lanes, "at > begin ? vload%d(%s) : 0", lanes, place);
        emit(code, "vstore%d(%s, %s);", lanes, COMPUTE(code, ADD, before, sums[i / 2][i % 2]).text,
             place);
    }
    emit(code, "}\n}");
}

static struct outline write_product(struct code *code, int phase) {
    if (phase > 0)
        return product_add_parts(code);
    struct product product = product_declare(code, LANES);
    enum gpufuse_dtype dtype = code->group->anchor->dtype;
    const char *type = type_name(code, dtype, 1);
    bool is_wide = code->target->float_lanes >= 2 * LANES && dtype_size(dtype) <= 4;
    int register_lanes = is_wide ? 2 * LANES : LANES;
    code_define(code, "PANEL", 2 * register_lanes);
    emit_first(code, "local %s left[TILE_M][TILE_K] " ALIGNED ";", type);
    emit_first(code, "local %s right[TILE_N / PANEL][TILE_K][PANEL] " ALIGNED ";", type);
    emit_first(code, "local %s sums[TILE_M][TILE_N] " ALIGNED ";", type);
    emit(code,
         "const int rows = min((m - first_m + 5) / 6 * 6, (index)TILE_M);\n"
         "const int columns = min((n - first_n + PANEL - 1) / PANEL * PANEL, (index)TILE_N);\n"
         "for (index at = begin; at < end; at += TILE_K) {\n"
         "const int deep = min(end - at, (index)TILE_K);");
    if (!product.left.factor.depth_is_fast)
        product.left.lanes = MIN(product.left.lanes, 4);
    pack_block(code, &product.left, "rows", "left[$a][$b]");
    pack_block(code, &product.right, "columns",
               "right[outer / PANEL][$b][($a) - outer / PANEL * PANEL]");
    sweep_blocks(code, dtype, register_lanes);
    emit(code, "}");

    int lanes = product_lanes(code, LANES);
    emit(code,
         "for (int row = 0; row < rows; row++) {\n"
         "for (int column = 0; column < columns; column += %d) {",
         lanes);
    const char *sums =
        lanes > 1 ? PRINT(code, "vload%d(0, &sums[row][column])", lanes) : "sums[row][column]";
    product_finish(code, &product, "row", "column", value_define(code, dtype, lanes, "%s", sums));
    emit(code, "}\n}");
    return product.outline;
}

static bool fits_product(const struct subject *subject, const struct schedule *schedule) {
    return product_fits(subject, &repertoire, schedule);
}

static struct schedule guess_product(const struct subject *subject) {
    struct schedule usual = product_guess(subject, &repertoire), tall = usual;
    const struct contraction *sizes = subject->group->anchor->contraction;
    tall.tile_m *= 2; /* it packs the right factor half as often */
    int64_t tiles = size_estimate(sizes->batch) * divide_up(size_estimate(sizes->m), tall.tile_m) *
                    divide_up(size_estimate(sizes->n), tall.tile_n);
    bool gains = size_estimate(sizes->m) > usual.tile_m && tiles > subject->target->compute_units;
    return gains && fits_product(subject, &tall) ? tall : usual;
}

static void propose_product(struct candidates *candidates) {
    product_propose(candidates, &repertoire);
}

static const struct kind packed_product_kind = {.guess = guess_product,
                                                .fits = fits_product,
                                                .propose = propose_product,
                                                .write = write_product};

static const struct kind *choose_kind(const struct subject *subject, const struct kind *portable) {
    bool packs = portable == &product_kind && repertoire_suits(subject, &repertoire);
    return packs ? &packed_product_kind : portable;
}

/* Default schedules. */

#define MANY_ELEMENTS 0x1p16
#define LONG_WORK 24 /* additions, for each element */

static struct schedule guess_map(const struct subject *subject) {
    struct axis down = subject->group->down;
    struct schedule flat = map_guess_flat(subject);
    double count = (double)size_estimate(subject->group->sinks[0].node->count);
    if (SAME(down.extent, 0) && flat.lanes == LANES && count >= MANY_ELEMENTS &&
        subject->group->work >= LONG_WORK * count)
        flat.lanes *= 2; /* a long chain waits for each result, however many lanes it has */
    int lanes = size_alignment(down.stride, flat.lanes);
    if (SAME(down.extent, 0) || 2 * lanes < flat.lanes)
        return flat;
    return map_guess_downwards(subject, lanes, subject->group->kind == UNIT_MAP ? 8 : 4);
}

/* Going across, a work-group sweeps a band of few rows of the tensor, so that it reads in order. */
static struct schedule guess_reduce(const struct subject *subject) {
    struct schedule schedule = reduce_guess_alone(subject);
    schedule.work_group = 1;
    struct team team = team_measure(subject->group, &schedule);
    if (size_estimate(team.row_vectors) < 256)
        return reduce_split_for(subject, schedule, 4 * subject->target->compute_units, 1024);
    schedule.work_group = subject_work_group(subject, team.across ? 256 : 16);
    return team.across ? reduce_split_for(subject, schedule, INT32_MAX, 4) : schedule;
}

static struct schedule guess(const struct subject *subject, const struct kind *kind) {
    if (kind == &map_kind)
        return guess_map(subject);
    if (kind == &reduce_kind)
        return guess_reduce(subject);
    if (kind == &attention_kind)
        return attention_guess(
            subject, 1, AT_MOST_AT_HAND(16, subject->group->anchor->contraction->m) ? 16 : 1);
    return kind->guess(subject);
}

static const char *exp2_by_exp(struct code *code, int lanes) {
    function_of_polynomial_exp(code, lanes);
    return function_add(code, "exp2",
                        "$T exp2_$T($T x) {\n"
                        "return exp_$T(x * 0.693147181f);\n"
                        "}",
                        GPUFUSE_F32, lanes);
}

/* Two multiply-adds of whole vectors. */
static double peak(const struct subject *subject) {
    return 4.0 * subject->target->float_lanes;
}

static bool claims(const struct identity *identity, const struct target *limits) {
    (void)limits;
    return identity->is_cpu;
}

static const struct model_device models[] = {
    {.name = "cpu",
     .limits = {.compute_units = 8,
                .max_work_group = 256,
                .local_bytes = 512 << 10,
                .argument_bytes = 1024,
                .max_buffer_bytes = 16ULL << 30,
                .has_f64 = true}},
    {.name = NULL},
};

const struct family cpu_family = {
    .claims = claims,
    .models = models,
    .vector_lanes = LANES,
    .unaligned_vectors = true,
    .lone_teams = true,
    .caches_rows = true,
    .prefers_loops = true,
    .shares_memory = true,
    .peak = peak,
    .function = cpu_function,
    .exp2 = exp2_by_exp,
    .choose_kind = choose_kind,
    .guess = guess,
};
