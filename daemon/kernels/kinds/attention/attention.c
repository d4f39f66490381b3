#include "daemon/kernels/kinds/attention/attention.h"

#include "daemon/kernels/writer/functions.h"

#define MAX_WORK 0x1p28       /* products and nodes, in one work-group */
#define LEAST_SPLIT_KEYS 1024 /* fewer take less time than a second launch */
#define LEAST_PART_KEYS 128

static struct size slice_count(const struct contraction *sizes, const struct schedule *schedule) {
    return schedule->tile_n ? OVER_UP(sizes->n, schedule->tile_n) : SIZE(1);
}

static struct size tile_count(const struct contraction *sizes, const struct schedule *schedule) {
    return TIMES(TIMES(sizes->batch, OVER_UP(sizes->m, schedule->tile_m)),
                 slice_count(sizes, schedule));
}

void attention_bound(const struct subject *subject, struct schedule *schedule) {
    const struct group *group = subject->group;
    const struct contraction *sizes = group->anchor->contraction;
    double work = (double)size_estimate(sizes->k) * schedule->tile_m *
                  (double)(size_estimate(PLUS(sizes->depth, sizes->n)) + group->size);
    int parts = MAX(parts_for_work(work, MAX_WORK, group->anchor->count), schedule->parts);
    schedule->parts = parts > 1 ? parts : 0;
}

bool attention_parts_fit(const struct subject *subject, const struct schedule *schedule) {
    const struct node *anchor = subject->group->anchor;
    double keys = (double)size_estimate(anchor->contraction->k);
    return schedule->parts <= parts_for_work(keys, schedule->tile_k, anchor->count);
}

struct schedule attention_split(const struct subject *subject, struct schedule schedule, int each) {
    const struct node *anchor = subject->group->anchor;
    int64_t keys = size_estimate(anchor->contraction->k);
    int64_t tiles = size_estimate(tile_count(anchor->contraction, &schedule));
    int64_t wanted = MIN((int64_t)each * subject->target->compute_units / tiles,
                         keys / MAX(LEAST_PART_KEYS, schedule.tile_k));
    if (keys >= LEAST_SPLIT_KEYS && wanted > 1)
        schedule.parts = parts_for_work((double)wanted, 1, anchor->count);
    return schedule;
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

/* Takes the least margins of the tile's queries off its keys. */
static void leave_out_margins(struct code *code, const struct attention *attention,
                              const char *swap) {
    const struct contraction *sizes = attention->sizes;
    emit(code,
         "uint front = keys, back = keys;\n"
         "for (int i = %s; i < QUERIES; i += %d) {",
         swap ? "item % 32" : "0", swap ? 32 : 1);
    const struct index *query =
        index_declare(code, "row", sizes->m, "min(first_query + i, queries - 1)");
    struct value margins = evaluate(code, code->group->anchor->operands[4],
                                    index_scale_add(code, attention->batch, sizes->m, query));
    emit(code, "front = min(front, (uint)(%s >> 32));\nback = min(back, (uint)%s);\n}",
         margins.text, margins.text);
    if (swap)
        emit(code,
             "#pragma unroll\n"
             "for (int step = 1; step < 32; step *= 2) {\n"
             "front = min(front, %s(front, step));\n"
             "back = min(back, %s(back, step));\n"
             "}",
             swap, swap);
    emit(code, "begin = front / KEYS * KEYS;\nend = max(keys - (index)back, begin);");
}

/* A head's last tiles come first, since under a causal mask they take longest. */
struct attention attention_declare(struct code *code, const char *swap) {
    const struct schedule *schedule = &code->schedule;
    const struct contraction *sizes = code->group->anchor->contraction;
    bool is_split = schedule->parts > 1;
    code_define(code, "QUERIES", schedule->tile_m);
    code_define(code, "KEYS", schedule->tile_k);
    code_declare_size(code, "queries", sizes->m);
    code_declare_size(code, "keys", sizes->k);
    code_declare_size(code, "width", sizes->n);
    emit_work_item(code);
    struct attention attention = {
        .sizes = sizes,
        .batch = index_variable(code, "batch", sizes->batch, 1),
        .outline = {.work_groups = TIMES(tile_count(sizes, schedule), MAX(schedule->parts, 1)),
                    .more = is_split,
                    .scratch_bytes = is_split ? regions_of(code).end : SIZE(0)}};
    emit(code, "index tile = group, first_column = 0, begin = 0, end = keys;");
    if (is_split) {
        code_declare_size(code, "parts", schedule->parts);
        emit(code, "const index part = tile %% parts;\ntile /= parts;");
    }
    if (schedule->tile_n) {
        code_declare_size(code, "slices", slice_count(sizes, schedule));
        emit(code, "first_column = tile %% slices * %d;\ntile /= slices;", schedule->tile_n);
    }
    emit(code, "const index tiles_high = (queries + QUERIES - 1) / QUERIES;\n"
               "const index batch = tile / tiles_high;\n"
               "const index first_query = (tiles_high - 1 - tile %% tiles_high) * QUERIES;");
    if (code->group->anchor->operands[4])
        leave_out_margins(code, &attention, swap);
    if (is_split)
        emit(code, "const index blocks = (end - begin + KEYS - 1) / KEYS;\n"
                   "const index each = blocks / parts, longer_parts = blocks %% parts;\n"
                   "begin += (part * each + min(part, longer_parts)) * KEYS;\n"
                   "end = min(begin + (each + (part < longer_parts)) * KEYS, end);");
    return attention;
}

static const struct index *position_in_row(struct code *code, const struct attention *attention,
                                           const struct index *query, struct size length,
                                           const struct index *column) {
    const struct index *row = index_scale_add(code, attention->batch, attention->sizes->m, query);
    return index_scale_add(code, row, length, column);
}

const struct index *attention_score_position(struct code *code, const struct attention *attention,
                                             const struct index *query, const struct index *key) {
    return position_in_row(code, attention, query, attention->sizes->k, key);
}

struct value attention_score(struct code *code, const struct attention *attention,
                             const struct index *query, const struct index *key,
                             struct value products) {
    code->products = products;
    return evaluate(code, code->group->anchor->operands[3],
                    attention_score_position(code, attention, query, key));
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
    emit(code, "#pragma unroll 8\nfor (index part = 0; part < parts; part++) {");
    emit(code, "top = fmax(top, %s);\n}", scratch_load(code, regions.tops, GPUFUSE_F32, row).text);
    emit(code, "const float level = top == -INFINITY ? 0.0f : top;\n"
               "#pragma unroll 8\n"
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
