#include "daemon/kernels/kinds/attention/attention.h"

#include "daemon/graph/primitives/attend.h"
#include "daemon/kernels/writer/functions.h"

#define MAX_WORK 0x1p28       /* products and nodes, in one work-group */
#define LEAST_SPLIT_KEYS 1024 /* fewer take less time than a second launch */
#define LEAST_PART_KEYS 128

static struct size slice_count(const struct contraction *sizes, const struct schedule *schedule) {
    return schedule->tile_n ? OVER_UP(sizes->n, schedule->tile_n) : SIZE(1);
}

struct size attention_tile_count(const struct group *group, const struct schedule *schedule) {
    const struct contraction *sizes = group->anchor->contraction;
    return TIMES(TIMES(sizes->batch, OVER_UP(sizes->m, schedule->tile_m)),
                 TIMES(slice_count(sizes, schedule), MAX(schedule->parts, 1)));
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
    int64_t tiles = size_estimate(attention_tile_count(subject->group, &schedule));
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

/* The tile's keys lie within the least margins, and its clear ones within the greatest. */
static void read_margins(struct code *code, const struct attention *attention, const char *swap) {
    const struct contraction *sizes = attention->sizes;
    emit(code,
         "uint2 least = (uint)keys, most = 0;\n"
         "for (int i = %s; i < QUERIES; i += %d) {",
         swap ? "item % 32" : "0", swap ? 32 : 1);
    const struct index *query =
        index_declare(code, "row", sizes->m, "min(first_query + i, queries - 1)");
    const char *word = evaluate(code, code->group->anchor->operands[4],
                                index_scale_add(code, attention->batch, sizes->m, query))
                           .text;
    emit(code,
         "const uint2 margins = (uint2)((uint)(%s >> 32) %% (1u << %d), (uint)%s);\n"
         "least = min(least, margins);\n"
         "most = max(most, %s >> %d ? margins : (uint2)((uint)keys));\n"
         "}",
         word, MARGINS_CLEAR_BIT - 32, word, word, MARGINS_CLEAR_BIT);
    if (swap)
        emit(code,
             "#pragma unroll\n"
             "for (int step = 1; step < 32; step *= 2) {\n"
             "least = min(least, (uint2)(%s(least.x, step), %s(least.y, step)));\n"
             "most = max(most, (uint2)(%s(most.x, step), %s(most.y, step)));\n"
             "}",
             swap, swap, swap, swap);
    emit(code, "begin = least.x / KEYS * KEYS;\n"
               "end = max(keys - (index)least.y, begin);\n"
               "clear_begin = most.x;\n"
               "clear_end = keys - (index)most.y;");
}

struct attention attention_open(struct code *code) {
    const struct schedule *schedule = &code->schedule;
    const struct contraction *sizes = code->group->anchor->contraction;
    bool is_split = schedule->parts > 1;
    code_define(code, "QUERIES", schedule->tile_m);
    code_define(code, "KEYS", schedule->tile_k);
    code_declare_size(code, "queries", sizes->m);
    code_declare_size(code, "keys", sizes->k);
    code_declare_size(code, "width", sizes->n);
    if (is_split)
        code_declare_size(code, "parts", schedule->parts);
    if (schedule->tile_n)
        code_declare_size(code, "slices", slice_count(sizes, schedule));
    emit_work_item(code);
    return (struct attention){
        .sizes = sizes,
        .outline = {.work_groups = attention_tile_count(code->group, schedule),
                    .more = is_split,
                    .scratch_bytes = is_split ? regions_of(code).end : SIZE(0)}};
}

/* Under a causal mask a head's last tiles take longest, so they come first. For work-groups that
 * stay, they alternate with its first, so that each pair takes as long. */
void attention_place(struct code *code, struct attention *attention, const char *number) {
    const struct schedule *schedule = &code->schedule;
    emit(code, "index tile = %s, first_column = 0;", number);
    if (schedule->parts > 1)
        emit(code, "const index part = tile %% parts;\ntile /= parts;");
    if (schedule->tile_n)
        emit(code, "first_column = tile %% slices * %d;\ntile /= slices;", schedule->tile_n);
    emit(code,
         "const index high = (queries + QUERIES - 1) / QUERIES;\n"
         "const index batch = tile / high, rank = tile %% high;\n"
         "const index first_query = (%s) * QUERIES;",
         schedule->repeat > 1 ? "rank % 2 ? rank / 2 : high - 1 - rank / 2" : "high - 1 - rank");
    attention->batch = index_variable(code, "batch", attention->sizes->batch, 1);
}

void attention_find_keys(struct code *code, const struct attention *attention, const char *swap) {
    emit(code, "index begin = 0, end = keys, clear_begin = 0, clear_end = 0;");
    if (attention_has_margins(code->group))
        read_margins(code, attention, swap);
    if (code->schedule.parts > 1)
        emit(code, "const index blocks = (end - begin + KEYS - 1) / KEYS;\n"
                   "const index each = blocks / parts, longer_parts = blocks %% parts;\n"
                   "begin += (part * each + min(part, longer_parts)) * KEYS;\n"
                   "end = min(begin + (each + (part < longer_parts)) * KEYS, end);");
}

struct attention attention_declare(struct code *code) {
    struct attention attention = attention_open(code);
    attention_place(code, &attention, "group");
    attention_find_keys(code, &attention, NULL);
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
                             struct value products, bool is_clear) {
    code->products = products;
    return evaluate(code, code->group->anchor->operands[is_clear ? 5 : 3],
                    attention_score_position(code, attention, query, key));
}

struct attention_row attention_row_of(struct code *code, struct value top, struct value weight) {
    struct value inverse = COMPUTE(code, DIVIDE, value_number(code, GPUFUSE_F32, 1), weight);
    return (struct attention_row){.top = top, .weight = weight, .inverse = inverse};
}

static void store_results(struct code *code, const struct index *position, struct value sums,
                          struct attention_row totals) {
    const struct node *anchor = code->group->anchor;
    struct value zero = value_number(code, GPUFUSE_F32, 0), weight = totals.weight;
    struct value result = COMPUTE(code, MULTIPLY, sums, totals.inverse);
    if (anchor->contraction->guarded) {
        result = COMPUTE(code, WHERE, COMPUTE(code, EQUAL, weight, zero), sums, result);
        result = COMPUTE(code, WHERE, COMPUTE(code, IS_NAN, weight), zero, result);
    }
    supply(code, anchor, position, result);
    sinks_store(code, anchor->count, position);
}

void attention_finish(struct code *code, const struct attention *attention,
                      const struct index *query, const struct index *column, struct value sums,
                      struct attention_row totals) {
    const struct contraction *sizes = attention->sizes;
    const struct index *position = position_in_row(code, attention, query, sizes->n, column);
    if (!attention->outline.more) {
        store_results(code, position, sums, totals);
        return;
    }
    scratch_store(code, SIZE(0), in_part(code, code->group->anchor->count, position), sums);
    const struct index *row = in_part(code, TIMES(sizes->batch, sizes->m),
                                      index_scale_add(code, attention->batch, sizes->m, query));
    emit(code, "if (%s == 0) {", value_part(code, index_value(code, column), 0, 1).text);
    scratch_store(code, regions_of(code).tops, row, totals.top);
    scratch_store(code, regions_of(code).weights, row, totals.weight);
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
    struct value top = value_define(code, GPUFUSE_F32, 1, "top");
    struct attention_row totals =
        attention_row_of(code, top, value_define(code, GPUFUSE_F32, 1, "weight"));
    store_results(code, position, value_define(code, GPUFUSE_F32, 1, "sum"), totals);
    return (struct outline){.work_groups = OVER_UP(anchor->count, code->schedule.work_group)};
}
