#include "daemon/kernels/kinds/attention/attention.h"

#include "daemon/kernels/writer/functions.h"

#define MAX_WORK 0x1p28 /* products and nodes, in one work-group */

/* `parts` is 0 if there is one. */
void attention_bound(const struct subject *subject, struct schedule *schedule) {
    const struct group *group = subject->group;
    const struct contraction *sizes = group->anchor->contraction;
    double work = (double)size_estimate(sizes->k) * schedule->tile_m *
                  (double)(size_estimate(PLUS(sizes->depth, sizes->n)) + group->size);
    int parts = parts_for_work(work, MAX_WORK, group->anchor->count);

    schedule->parts = parts > 1 ? parts : 0;
}

/* Where each part's results are in scratch memory, in bytes. The sums come first. */
struct regions {
    struct size tops, weights, end;
};

static struct regions regions_of(const struct code *code) {
    const struct node *anchor = code->group->anchor;
    struct size sums = TIMES(anchor->count, code->schedule.parts),
                rows = OVER(sums, anchor->contraction->n);
    struct size tops = TIMES(OVER_UP(sums, 4), ACCESS_BYTES),
                plane = TIMES(OVER_UP(rows, 4), ACCESS_BYTES);
    return (struct regions){
        .tops = tops, .weights = PLUS(tops, plane), .end = PLUS(tops, TIMES(plane, 2))};
}

static const struct index *in_part(struct code *code, struct size count,
                                   const struct index *position) {
    return index_scale_add(code, index_variable(code, "part", code->schedule.parts, 1), count,
                           position);
}

struct attention attention_declare(struct code *code) {
    const struct contraction *sizes = code->group->anchor->contraction;
    code_define(code, "QUERIES", code->schedule.tile_m);
    code_define(code, "KEYS", code->schedule.tile_k);
    code_declare_size(code, "queries", sizes->m);
    code_declare_size(code, "keys", sizes->k);
    code_declare_size(code, "width", sizes->n);
    emit_work_item(code);
    struct attention attention = {
        .sizes = sizes,
        .batch = index_variable(code, "batch", sizes->batch, 1),
        .begin = "0",
        .end = "keys",
        .outline = {.work_groups = TIMES(sizes->batch, OVER_UP(sizes->m, code->schedule.tile_m))}};
    const char *tile = "group";
    int parts = code->schedule.parts;
    if (parts > 1) {
        code_declare_size(code, "parts", parts);
        emit(code, "const index tile = group / parts, part = group %% parts;");
        emit_part_bounds(code, sizes->k, "keys", code->schedule.tile_k);
        tile = "tile";
        attention.begin = "begin";
        attention.end = "end";
        attention.outline =
            (struct outline){.work_groups = TIMES(attention.outline.work_groups, parts),
                             .more = true,
                             .scratch_bytes = regions_of(code).end};
    }
    emit(code,
         "const index tiles_high = (queries + QUERIES - 1) / QUERIES;\n"
         "const index batch = %s / tiles_high, first_query = %s %% tiles_high * QUERIES;",
         tile, tile);
    return attention;
}

static const struct index *position_in_row(struct code *code, const struct attention *attention,
                                           const struct index *query, struct size length,
                                           const struct index *column) {
    const struct index *row = index_scale_add(code, attention->batch, attention->sizes->m, query);
    return index_scale_add(code, row, length, column);
}

struct value attention_score(struct code *code, const struct attention *attention,
                             const struct index *query, const struct index *key,
                             struct value products) {
    code->products = products;
    return evaluate(code, code->group->anchor->operands[3],
                    position_in_row(code, attention, query, attention->sizes->k, key));
}

static void store_results(struct code *code, const struct index *position, struct value sums,
                          struct value weight) {
    const struct node *anchor = code->group->anchor;
    struct value zero = value_number(code, GPUFUSE_F32, 0),
                 one = value_number(code, GPUFUSE_F32, 1);
    struct value result = COMPUTE(code, MULTIPLY, sums, COMPUTE(code, DIVIDE, one, weight));
    if (anchor->contraction->guarded) {
        result = COMPUTE(code, WHERE, COMPUTE(code, EQUAL, weight, zero), sums, result);
        result = COMPUTE(code, WHERE, COMPUTE(code, IS_NAN, weight), zero, result);
    }
    supply(code, anchor, position, result);
    sinks_store(code, anchor->count, position);
}

void attention_finish(struct code *code, const struct attention *attention,
                      const struct index *query, const struct index *column, struct value sums,
                      struct value top, struct value weight) {
    const struct contraction *sizes = attention->sizes;
    const struct index *position = position_in_row(code, attention, query, sizes->n, column);
    if (!attention->outline.more) {
        store_results(code, position, sums, weight);
        return;
    }
    scratch_store(code, SIZE(0), in_part(code, code->group->anchor->count, position), sums);
    const struct index *row = in_part(code, TIMES(sizes->batch, sizes->m),
                                      index_scale_add(code, attention->batch, sizes->m, query));
    emit(code, "if (%s == 0) {", value_part(code, index_value(code, column), 0, 1).text);
    scratch_store(code, regions_of(code).tops, row, top);
    scratch_store(code, regions_of(code).weights, row, weight);
    emit(code, "}");
}

/* A work-item has one element of the result. */
struct outline attention_join_parts(struct code *code) {
    const struct node *anchor = code->group->anchor;
    const struct contraction *sizes = anchor->contraction;
    struct regions regions = regions_of(code);
    code_declare_size(code, "parts", code->schedule.parts);
    code_declare_size(code, "count", anchor->count);
    emit(code, "const index id = get_global_id(0);\n"
               "if (id >= count)\n"
               "    return;\n"
               "float top = -INFINITY, weight = 0, sum = 0;");
    const struct index *position = index_variable(code, "id", anchor->count, 1);
    const struct index *row = in_part(code, TIMES(sizes->batch, sizes->m),
                                      index_divide(code, position, sizes->n).quotient);
    emit(code, "for (index part = 0; part < parts; part++) {");
    emit(code, "top = fmax(top, %s);\n}", scratch_load(code, regions.tops, GPUFUSE_F32, row).text);
    emit(code, "const float level = top == -INFINITY ? 0.0f : top;\n"
               "for (index part = 0; part < parts; part++) {");
    struct value its_top = scratch_load(code, regions.tops, GPUFUSE_F32, row);
    struct value its_weight = scratch_load(code, regions.weights, GPUFUSE_F32, row);
    struct value its_sum =
        scratch_load(code, SIZE(0), GPUFUSE_F32, in_part(code, anchor->count, position));
    emit(code,
         "const float fade = %s(%s - level);\n"
         "weight = fma(%s, fade, weight);\n"
         "sum = fma(%s, fade, sum);\n"
         "}",
         function_of(code, SCALAR_EXP, GPUFUSE_F32, 1), its_top.text, its_weight.text,
         its_sum.text);
    store_results(code, position, (struct value){.text = "sum", .dtype = GPUFUSE_F32, .lanes = 1},
                  (struct value){.text = "weight", .dtype = GPUFUSE_F32, .lanes = 1});
    return (struct outline){.work_groups = OVER_UP(anchor->count, code->schedule.work_group)};
}
