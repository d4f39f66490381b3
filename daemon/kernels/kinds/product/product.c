#include "daemon/kernels/kinds/product/product.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define USUAL_PARTS 1024 /* at most, unless MAX_WORK calls for more */
#define MAX_WORK 0x1p31  /* products in one work-group */
#define LONGEST_PLAIN_SUM 16384
#define MAX_SHAPES 32
#define LIGHT_WEIGHT 64    /* of pointwise work */
#define PARTS_IN_FLIGHT 16 /* loads of the kernel that adds many parts */

/* In cycles: to fill and drain a tile's pipeline, to launch a second kernel, and to load. */
#define TILE_LATENCY 1500
#define LAUNCH_LATENCY 6000
#define LOAD_LATENCY 1000
#define RESIDENT_ITEMS 512 /* of a compute unit */

/* It takes this much of a gain for a first choice to have two kernels, by a rough model and by a
 * fitted one; and this much for a class of sizes to have a kernel that few others will share. */
#define ROUGH_SPLIT_CAUTION 3
#define SPLIT_CAUTION 1.3
#define RARE_CAUTION 1.3

struct size product_tiles_over(const struct group *group, const struct schedule *schedule,
                               struct size rows) {
    const struct contraction *sizes = group->anchor->contraction;
    return TIMES(TIMES(group_sibling_count(group), sizes->batch),
                 TIMES(OVER_UP(rows, schedule->tile_m), OVER_UP(sizes->n, schedule->tile_n)));
}

struct size product_tile_count(const struct group *group, const struct schedule *schedule) {
    return product_tiles_over(group, schedule, group->anchor->contraction->m);
}

static struct size sum_count(const struct group *group) {
    return TIMES(group_sibling_count(group), group->anchor->count);
}

static size_t weights_buffer(const struct group *group) {
    return group->placements[group_weights(group)->id].buffer;
}

/* Declares `sibling`, and `work`, the place of that number among the sibling's own. */
static void declare_sibling(struct code *code, const char *number, struct size work_groups) {
    if (!code->group->sibling) {
        emit(code, "const index work = %s;", number);
        return;
    }
    code_declare_size(code, "share", OVER(work_groups, group_sibling_count(code->group)));
    emit(code, "const index sibling = %s / share, work = %s %% share;", number, number);
}

void product_choose_weights(struct code *code) {
    const struct group *first = code->group;
    if (!first->sibling)
        return;
    emit(code, "global const %s *weights = %s;", storage_name(code, group_weights(first)->dtype, 1),
         code_buffer(code, weights_buffer(first), false));
    int number = 1;
    for (const struct group *other = first->sibling; other; other = other->sibling)
        emit(code, "if (sibling == %d)\n    weights = %s;", number++,
             code_buffer(code, weights_buffer(other), false));
    code_redirect(code, weights_buffer(first), "weights");
}

/* Tiles are taken in bands of eight rows, so that those at work together share their factors. */
struct product product_place_tile(struct code *code, const char *number, struct size rows,
                                  int most_lanes) {
    const struct schedule *schedule = &code->schedule;
    const struct node *anchor = code->group->anchor;
    const struct contraction *sizes = anchor->contraction;
    code_declare_size(code, "m", sizes->m);
    code_declare_size(code, "n", sizes->n);
    code_declare_size(code, "k", sizes->k);
    struct size work_groups =
        TIMES(product_tiles_over(code->group, schedule, rows), schedule->parts);
    declare_sibling(code, number, work_groups);
    emit(code, "const index high = (%s + TILE_M - 1) / TILE_M, wide = (n + TILE_N - 1) / TILE_N;",
         SAME(rows, sizes->m) ? "m" : code_size(code, "rows", rows));
    if (sizes->batch_inside) { /* groups of channels share their lines of memory */
        code_declare_size(code, "sheets", TIMES(sizes->batch, schedule->parts));
        emit(code, "const index sheet = work %% sheets, tile = work / sheets;");
    } else {
        emit(code, "const index sheet = work / (high * wide), tile = work %% (high * wide);");
    }
    emit(code, "const index band = tile / (8 * wide), spot = tile %% (8 * wide);\n"
               "const index band_height = min(high - 8 * band, (index)8);\n"
               "const index first_m = (8 * band + spot %% band_height) * TILE_M;\n"
               "const index first_n = spot / band_height * TILE_N;");
    if (schedule->parts > 1) {
        code_declare_size(code, "parts", schedule->parts);
        emit(code, "const index batch = sheet / parts, part = sheet %% parts;");
        emit_part_bounds(code, sizes->k, "k", schedule->tile_k);
    } else {
        emit(code, "const index batch = sheet, begin = 0, end = k;");
    }

    const struct index *batch = !SAME(sizes->batch, 1)
                                    ? index_variable(code, "batch", sizes->batch, 1)
                                    : index_constant(code, 0);
    struct factor left = factor_of(code->group, 0), right = factor_of(code->group, 1);
    struct size scratch =
        TIMES(sum_count(code->group), schedule->parts * dtype_size(dtype_computed(anchor->dtype)));
    return (struct product){.left = {.factor = left,
                                     .outer = schedule->tile_m,
                                     .depth = schedule->tile_k,
                                     .lanes = factor_lanes(&left, most_lanes),
                                     .batch = batch,
                                     .first_outer = "first_m"},
                            .right = {.factor = right,
                                      .outer = schedule->tile_n,
                                      .depth = schedule->tile_k,
                                      .lanes = factor_lanes(&right, most_lanes),
                                      .batch = batch,
                                      .first_outer = "first_n"},
                            .outline = {.work_groups = work_groups,
                                        .more = schedule->parts > 1,
                                        .scratch_bytes = schedule->parts > 1 ? scratch : SIZE(0)}};
}

void product_define_tile(struct code *code) {
    code_define(code, "TILE_M", code->schedule.tile_m);
    code_define(code, "TILE_N", code->schedule.tile_n);
    code_define(code, "TILE_K", code->schedule.tile_k);
}

struct product product_declare(struct code *code, int most_lanes) {
    product_define_tile(code);
    emit_work_item(code);
    struct product product =
        product_place_tile(code, "group", code->group->anchor->contraction->m, most_lanes);
    product_choose_weights(code);
    return product;
}

static bool is_strided(const struct layout *layout) {
    struct layout own = layout ? layout_collapse(layout) : (struct layout){0};
    return own.shape.rank > 1 && !SAME(own.strides[own.shape.rank - 1], 1);
}

bool product_is_turned(const struct code *code) {
    bool is_turned = true;
    for (size_t i = 0; i < code->group->sink_count; i++) {
        const struct sink *sink = &code->group->sinks[i];
        is_turned &=
            is_strided(sink->scatter) != is_strided(code->plan->buffers[sink->buffer].layout);
    }
    return is_turned && !code->group->sibling;
}

int product_lanes(const struct code *code, int most) {
    int lanes = size_alignment(code->group->anchor->contraction->n, most);
    return 2 * lanes >= most ? lanes : 1;
}

static const struct index *part_position(struct code *code, const struct index *position) {
    const struct group *group = code->group;
    if (group->sibling)
        position =
            index_scale_add(code, index_variable(code, "sibling", group_sibling_count(group), 1),
                            group->anchor->count, position);
    return index_scale_add(code, index_variable(code, "part", code->schedule.parts, 1),
                           sum_count(group), position);
}

/* Whole sums at a position, which count only where `condition` holds. */
struct whole_sums {
    const struct index *position;
    struct value sums;
    const char *condition;
};

/* For the group's own product, and not its siblings. */
static void store_own_results(struct code *code, const struct whole_sums *results, int count) {
    const struct node *anchor = code->group->anchor;
    for (int i = 0; i < count; i++) {
        supply(code, anchor, results[i].position, results[i].sums);
        sinks_compute(code, anchor->count, results[i].position);
    }
    for (int i = 0; i < count; i++)
        sinks_store_if(code, results[i].condition, anchor->count, results[i].position);
}

static void store_results(struct code *code, const struct whole_sums *results, int count) {
    const struct group *first = code->group;
    for (int number = 0; code->group; number++, code->group = code->group->sibling) {
        if (first->sibling)
            emit(code, "%sif (sibling == %d) {", number ? "} else " : "", number);
        store_own_results(code, results, count);
    }
    if (first->sibling)
        emit(code, "}");
    code->group = first;
}

/* Places outside the result load what the edge loads, so that no branch holds the loads back. */
static struct whole_sums place_vector(struct code *code, const struct product *product,
                                      struct tile_vector vector) {
    const struct contraction *sizes = code->group->anchor->contraction;
    const struct index *batch = product->left.batch;
    int lanes = vector.sums.lanes;
    const struct index *down =
        index_declare(code, "row", sizes->m, PRINT(code, "min(first_m + %s, m - 1)", vector.row));
    const struct index *across = index_declare(
        code, "column", OVER(sizes->n, lanes),
        PRINT(code, "min(first_n + %s, n - 1) >> %d", vector.column, __builtin_ctz(lanes)));
    const struct index *line = sizes->batch_inside
                                   ? index_scale_add(code, down, sizes->batch, batch)
                                   : index_scale_add(code, batch, sizes->m, down);
    const char *inside = code_name(code, "inside");
    emit(code, "const bool %s = first_m + %s < m && first_n + %s < n;", inside, vector.row,
         vector.column);
    return (struct whole_sums){
        .position = index_scale_add(code, line, sizes->n, index_lanes(code, across, lanes)),
        .sums = vector.sums,
        .condition = inside};
}

/* Heavy work has enough to do while it waits, and takes long to build. */
int product_vectors_at_once(const struct code *code, int lanes, int passes) {
    return MIN(passes, code->group->weight > LIGHT_WEIGHT ? 2 : lanes > 1 ? 4 : MAX_TILE_VECTORS);
}

void product_finish(struct code *code, const struct product *product,
                    const struct tile_vector *vectors, int count) {
    struct whole_sums results[MAX_TILE_VECTORS];
    for (int i = 0; i < count; i++)
        results[i] = place_vector(code, product, vectors[i]);
    if (code->schedule.parts == 1) {
        store_results(code, results, count);
        return;
    }
    for (int i = 0; i < count; i++) {
        emit(code, "if (%s) {", results[i].condition);
        scratch_store(code, SIZE(0), part_position(code, results[i].position), results[i].sums);
        emit(code, "}");
    }
}

struct outline product_add_parts(struct code *code) {
    const struct node *anchor = code->group->anchor;
    int lanes = product_lanes(code, 4);
    struct size vectors = OVER(anchor->count, lanes);
    code_declare_size(code, "parts", code->schedule.parts);
    code_declare_size(code, "vectors", vectors);
    struct size work_groups =
        TIMES(group_sibling_count(code->group), OVER_UP(vectors, code->schedule.work_group));
    emit_work_item(code);
    declare_sibling(code, "group", work_groups);
    emit(code, "const index id = min(work * GROUP + item, vectors - 1);");
    const struct index *position = index_lanes(code, index_variable(code, "id", vectors, 1), lanes);
    struct value sum = value_variable(code, "sum", value_number(code, anchor->dtype, 0), lanes);
    emit(code, "#pragma unroll %d\nfor (index part = 0; part < parts; part++) {",
         code->schedule.parts < 2 * PARTS_IN_FLIGHT ? 4 : PARTS_IN_FLIGHT);
    struct value more = scratch_load(code, SIZE(0), anchor->dtype, part_position(code, position));
    value_assign(code, sum, COMPUTE(code, ADD, sum, more));
    emit(code, "}");
    store_results(code, &(struct whole_sums){position, sum, "work * GROUP + item < vectors"}, 1);
    return (struct outline){.work_groups = work_groups};
}

static bool repertoire_has(const struct repertoire *repertoire, const struct schedule *schedule) {
    struct schedule shape = *schedule;
    shape.parts = 0;
    for (int i = 0; i < repertoire->count; i++)
        if (memcmp(&shape, &repertoire->shapes[i], sizeof shape) == 0)
            return true;
    return false;
}

static bool shape_fits(const struct subject *subject, const struct repertoire *repertoire,
                       const struct schedule *shape) {
    return shape->work_group <= subject->target->max_work_group &&
           repertoire->has_room(subject, shape);
}

bool repertoire_suits(const struct subject *subject, const struct repertoire *repertoire) {
    return shape_fits(subject, repertoire, &repertoire->shapes[repertoire->count - 1]);
}

/* A small tile counts as 32 by 32, since fetching takes most of its time. */
static int least_parts(const struct subject *subject, const struct schedule *shape) {
    double k = (double)size_estimate(subject->group->anchor->contraction->k);
    return parts_for_work(k * MAX(shape->tile_m * shape->tile_n, 32 * 32), MAX_WORK,
                          sum_count(subject->group));
}

static bool parts_fit(const struct subject *subject, const struct schedule *schedule) {
    const struct contraction *sizes = subject->group->anchor->contraction;
    int least = least_parts(subject, schedule);
    if (schedule->parts <= least)
        return schedule->parts == least;
    return schedule->parts <= USUAL_PARTS &&
           size_estimate(sum_count(subject->group)) <= MAX_SCRATCH_BYTES / 8 / schedule->parts &&
           schedule->parts <= divide_up(size_estimate(sizes->k), schedule->tile_k) &&
           AT_MOST_AT_HAND(schedule->parts, OVER_UP(sizes->k, schedule->tile_k));
}

bool product_fits(const struct subject *subject, const struct repertoire *repertoire,
                  const struct schedule *schedule) {
    return repertoire_has(repertoire, schedule) && shape_fits(subject, repertoire, schedule) &&
           parts_fit(subject, schedule);
}

struct estimate {
    struct schedule schedule;
    double cycles;
};

static double part_depth(const struct subject *subject, const struct schedule *schedule) {
    int64_t k = size_estimate(subject->group->anchor->contraction->k);
    return (double)divide_up(divide_up(k, schedule->tile_k), schedule->parts) * schedule->tile_k;
}

static double rough_cycles(const struct subject *subject, const struct step_speed *speed,
                           const struct schedule *schedule) {
    int units = subject->target->compute_units;
    double area = schedule->tile_m * schedule->tile_n;
    double depth = part_depth(subject, schedule);
    double per_depth = fmax(area / speed->products_per_cycle,
                            (schedule->tile_m + schedule->tile_n) / speed->elements_per_cycle);
    double waves = ceil((double)size_estimate(product_tile_count(subject->group, schedule)) *
                        schedule->parts / units);
    double cycles = waves * (depth * per_depth + area / 8) + sqrt(waves) * TILE_LATENCY;
    if (speed->awaits_loads)
        cycles += ceil(waves * schedule->work_group / RESIDENT_ITEMS) * depth / schedule->tile_k *
                  LOAD_LATENCY;
    if (schedule->parts > 1 && waves > 4 * schedule->parts)
        cycles *= 1.25; /* a full device gains less from a split than whole waves suggest */
    if (schedule->parts > 1)
        cycles += LAUNCH_LATENCY +
                  (double)size_estimate(sum_count(subject->group)) * schedule->parts / units / 4;
    return cycles;
}

/* A sum that is too long to be accurate counts as slow. */
static double estimate_cycles(const struct subject *subject, const struct repertoire *repertoire,
                              const struct schedule *schedule) {
    double cycles = repertoire->cycles ? repertoire->cycles(subject, schedule)
                                       : rough_cycles(subject, &repertoire->speed, schedule);
    cycles += floor((double)schedule->parts / PARTS_IN_FLIGHT) * LOAD_LATENCY;
    return cycles * fmax(part_depth(subject, schedule) / LONGEST_PLAIN_SUM, 1);
}

double product_rarity(const struct subject *subject, bool is_common) {
    bool varies = subject->group->anchor->count.formula;
    return !is_common && varies ? RARE_CAUTION : 1;
}

/* How much longer than its estimate a first choice is taken to be. */
static double caution_for(const struct subject *subject, const struct repertoire *repertoire,
                          int shape, int parts) {
    double caution = product_rarity(subject, !repertoire->common || shape < repertoire->common);
    if (parts == 1 || size_estimate(subject->group->anchor->contraction->k) > LONGEST_PLAIN_SUM)
        return caution;
    if (repertoire->speed.awaits_loads)
        return caution * SPLIT_CAUTION * product_rarity(subject, false);
    return caution * (repertoire->cycles ? SPLIT_CAUTION : ROUGH_SPLIT_CAUTION);
}

static int compare_estimates(const void *left, const void *right) {
    const struct estimate *a = left, *b = right;
    return (a->cycles > b->cycles) - (a->cycles < b->cycles);
}

/* Gives each shape that fits its two best splits, and sorts them all. Returns how many there are.
 */
static size_t rank_shapes(const struct subject *subject, const struct repertoire *repertoire,
                          int count, bool is_cautious, struct estimate ranked[2 * MAX_SHAPES]) {
    size_t found = 0;
    for (int i = 0; i < count; i++) {
        struct schedule schedule = repertoire->shapes[i];
        struct estimate splits[20];
        size_t split_count = 0;
        int least = least_parts(subject, &schedule);
        for (schedule.parts = least; schedule.parts <= MAX(USUAL_PARTS, least);
             schedule.parts +=
             schedule.parts < 4 ? 1 : (int)power_of_two_from(schedule.parts + 1) / 4)
            if (product_fits(subject, repertoire, &schedule))
                splits[split_count++] = (struct estimate){
                    .schedule = schedule,
                    .cycles =
                        estimate_cycles(subject, repertoire, &schedule) *
                        (is_cautious ? caution_for(subject, repertoire, i, schedule.parts) : 1)};
        qsort(splits, split_count, sizeof *splits, compare_estimates);
        for (size_t j = 0; j < MIN(split_count, 2); j++)
            if (splits[j].cycles < 1.5 * splits[0].cycles)
                ranked[found++] = splits[j];
    }
    qsort(ranked, found, sizeof *ranked, compare_estimates);
    return found;
}

struct schedule product_guess(const struct subject *subject, const struct repertoire *repertoire) {
    struct estimate ranked[2 * MAX_SHAPES];
    if (rank_shapes(subject, repertoire, repertoire->usual, true, ranked) > 0 ||
        rank_shapes(subject, repertoire, repertoire->count - repertoire->spare, true, ranked) > 0 ||
        rank_shapes(subject, repertoire, repertoire->count, true, ranked) > 0)
        return ranked[0].schedule;
    struct schedule last = repertoire->shapes[repertoire->count - 1];
    last.parts = least_parts(subject, &last);
    return last;
}

void product_propose(struct candidates *candidates, const struct repertoire *repertoire) {
    struct estimate ranked[2 * MAX_SHAPES];
    size_t count = rank_shapes(candidates->subject, repertoire,
                               repertoire->count - repertoire->spare, false, ranked);
    for (size_t i = 0; i < count; i++)
        offer(candidates, ranked[i].schedule);
}

struct schedule product_guess_leg(const struct subject *subject,
                                  const struct repertoire *repertoire, int items) {
    struct schedule shapes[MAX_SHAPES];
    struct repertoire own = *repertoire;
    own.shapes = shapes;
    own.count = own.spare = 0;
    for (const struct schedule *shape = repertoire->shapes;
         shape < repertoire->shapes + repertoire->count; shape++)
        if (shape->work_group == items && shape_fits(subject, repertoire, shape))
            shapes[own.count++] = *shape;
    own.usual = own.count;
    if (own.count == 0)
        return (struct schedule){0};
    struct schedule leg = product_guess(subject, &own), alone = product_guess(subject, repertoire);
    double loss =
        estimate_cycles(subject, repertoire, &leg) - estimate_cycles(subject, repertoire, &alone);
    return loss < LAUNCH_LATENCY ? leg : (struct schedule){0};
}
