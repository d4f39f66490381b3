#include "daemon/kernels/kinds/product/product.h"

#define LIGHT_WEIGHT 64 /* of pointwise work */

struct size product_tiles_over(const struct group *group, const struct schedule *schedule,
                               struct size rows) {
    const struct contraction *sizes = group->anchor->contraction;
    return TIMES(TIMES(group_sibling_count(group), sizes->batch),
                 TIMES(OVER_UP(rows, schedule->tile_m), OVER_UP(sizes->n, schedule->tile_n)));
}

struct size product_tile_count(const struct group *group, const struct schedule *schedule) {
    return product_tiles_over(group, schedule, group->anchor->contraction->m);
}

struct size product_sum_count(const struct group *group) {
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
    struct size scratch = TIMES(product_sum_count(code->group),
                                schedule->parts * dtype_size(dtype_computed(anchor->dtype)));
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
                           product_sum_count(group), position);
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
    for (int number = 0; number < group_sibling_count(first); number++) {
        if (first->sibling)
            emit(code, "%sif (sibling == %d) {", number ? "} else " : "", number);
        store_own_results(code, results, count);
        code->group = code->group->sibling;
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
