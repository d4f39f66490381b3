#include "daemon/kernels/kinds/attention/attention.h"

#include "daemon/kernels/writer/functions.h"

#define DEPTH_MULTIPLE 8

struct attention attention_declare(struct code *code) {
    const struct contraction *sizes = code->group->anchor->contraction;
    code_define(code, "QUERIES", code->schedule.tile_m);
    code_define(code, "KEYS", code->schedule.tile_k);
    code_declare_size(code, "queries", sizes->m);
    code_declare_size(code, "keys", sizes->k);
    code_declare_size(code, "width", sizes->n);
    emit_work_item(code);
    emit(code,
         "const index tiles_high = (queries + QUERIES - 1) / QUERIES;\n"
         "const index batch = group / tiles_high, first_query = group %% tiles_high * QUERIES;");
    return (struct attention){
        .sizes = sizes,
        .batch = index_variable(code, "batch", sizes->batch, 1),
        .outline = {.work_groups = sizes->batch * divide_up(sizes->m, code->schedule.tile_m)}};
}

static const struct index *position_in_row(struct code *code, const struct attention *attention,
                                           const struct index *query, int64_t length,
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

void attention_finish(struct code *code, const struct attention *attention,
                      const struct index *query, const struct index *column, struct value sums,
                      struct value weight) {
    const struct node *anchor = code->group->anchor;
    struct value zero = value_number(code, GPUFUSE_F32, 0),
                 one = value_number(code, GPUFUSE_F32, 1);
    struct value result = COMPUTE(code, MULTIPLY, sums, COMPUTE(code, DIVIDE, one, weight));
    if (attention->sizes->guarded) {
        result = COMPUTE(code, WHERE, COMPUTE(code, EQUAL, weight, zero), sums, result);
        result = COMPUTE(code, WHERE, COMPUTE(code, IS_NAN, weight), zero, result);
    }
    const struct index *position =
        position_in_row(code, attention, query, attention->sizes->n, column);
    supply(code, anchor, position, result);
    sinks_store(code, anchor->count, position);
}

/* The portable form: a work-item has one query in each lane, and keeps it in registers. */

static void stage_block(struct code *code, struct factor_block block, const char *element) {
    block.lanes = factor_lanes(&block.factor, 4);
    block_open(code, &block, NULL);
    block_put(code, &block, element, block_value(code, &block, block_fetch(code, &block)));
    emit(code, "}");
}

static void load_query(struct code *code, const struct attention *attention,
                       const struct index *query, const char *unrolling) {
    struct factor factor = factor_of(code->group, 0);
    code_declare_size(code, "query_depth", factor.depth);
    emit(code, "%sfor (int i = 0; i < DEPTH; i++) {", unrolling);
    const struct index *depth =
        index_declare(code, "depth", factor.depth, "min((index)i, query_depth - 1)");
    struct value value =
        evaluate(code, factor.node, factor_position(code, &factor, attention->batch, query, depth));
    emit(code, "query[i] = i < query_depth ? %s : 0.0f;\n}", value.text);
}

static void weigh_block(struct code *code, const struct attention *attention,
                        const struct index *query, const char *unrolling) {
    int lanes = code->schedule.lanes;
    emit(code,
         "real scores[KEYS] = {(real)0}, next_top = top;\n"
         "%sfor (int i = 0; i < DEPTH; i++) {\n"
         "#pragma unroll\n"
         "for (int j = 0; j < KEYS; j++)\n"
         "    scores[j] = fma(query[i], (real)key_block[j][i], scores[j]);\n"
         "}\n"
         "%sfor (int j = 0; j < KEYS; j++) {",
         unrolling, unrolling);
    const struct index *key =
        index_declare(code, "key", attention->sizes->k, "min(first_key + j, keys - 1)");
    struct value score = attention_score(code, attention, query, key,
                                         value_define(code, GPUFUSE_F32, lanes, "scores[j]"));
    const char *exp = function_of(code, SCALAR_EXP, GPUFUSE_F32, lanes);
    emit(code,
         "scores[j] = first_key + j < keys ? %s : -INFINITY;\n"
         "next_top = scores[j] > next_top ? scores[j] : next_top;\n"
         "}\n"
         "const real level = next_top == -INFINITY ? (real)0 : next_top, fade = %s(top - level);\n"
         "real added = 0;\n"
         "#pragma unroll\n"
         "for (int j = 0; j < KEYS; j++)\n"
         "    added += scores[j] = %s(scores[j] - level);\n"
         "top = next_top;\n"
         "weight = fma(weight, fade, added);\n"
         "%sfor (int i = 0; i < WIDTH; i++) {\n"
         "real sum = 0;\n"
         "#pragma unroll\n"
         "for (int j = 0; j < KEYS; j++)\n"
         "    sum = fma(scores[j], (real)value_block[j][i], sum);\n"
         "sums[i] = fma(sums[i], fade, sum);\n"
         "}",
         score.text, exp, exp, unrolling);
}

/* The last work-items repeat the last queries, and store the same bits again. */
static struct outline write_attention(struct code *code, int phase) {
    (void)phase;
    struct attention attention = attention_declare(code);
    const struct contraction *sizes = attention.sizes;
    int lanes = code->schedule.lanes, keys = code->schedule.tile_k;
    int depth = DEPTH_MULTIPLE * (int)divide_up(sizes->depth, DEPTH_MULTIPLE);
    int width = DEPTH_MULTIPLE * (int)divide_up(sizes->n, DEPTH_MULTIPLE);
    const char *unrolling = code->family->prefers_loops ? "" : "#pragma unroll\n";
    code_define(code, "DEPTH", depth);
    code_define(code, "WIDTH", width);
    emit_first(code, "typedef %s real;", type_name(code, GPUFUSE_F32, lanes));
    emit_first(code, "local float key_block[KEYS][DEPTH], value_block[KEYS][WIDTH];");

    const char *first = PRINT(code, "min(first_query + item * %d, queries - %d)", lanes, lanes);
    const struct index *query =
        index_scale_add(code, index_declare(code, "row", sizes->m - lanes + 1, first), 1,
                        index_lanes(code, index_constant(code, 0), lanes));
    emit(code, "real query[DEPTH], sums[WIDTH] = {(real)0}, top = -INFINITY, weight = 0;");
    load_query(code, &attention, query, unrolling);
    emit(code, "for (index first_key = 0; first_key < keys; first_key += KEYS) {");
    stage_block(code,
                (struct factor_block){.factor = factor_of(code->group, 1),
                                      .outer = keys,
                                      .depth = depth,
                                      .lanes = 1,
                                      .batch = attention.batch,
                                      .first_outer = "first_key",
                                      .first_depth = "0"},
                "key_block[$a][$b]");
    stage_block(code,
                (struct factor_block){.factor = factor_of(code->group, 2),
                                      .outer = width,
                                      .depth = keys,
                                      .lanes = 1,
                                      .batch = attention.batch,
                                      .first_outer = "0",
                                      .first_depth = "first_key"},
                "value_block[$b][$a]");
    emit(code, "barrier(CLK_LOCAL_MEM_FENCE);");
    weigh_block(code, &attention, query, unrolling);
    emit(code,
         "barrier(CLK_LOCAL_MEM_FENCE);\n}\n%sfor (int i = 0; i < WIDTH; i++) {\nif (i < width) {",
         unrolling);
    attention_finish(code, &attention, query, index_declare(code, "column", sizes->n, "i"),
                     value_define(code, GPUFUSE_F32, lanes, "sums[i]"),
                     (struct value){.text = "weight", .dtype = GPUFUSE_F32, .lanes = lanes});
    emit(code, "}\n}");
    return attention.outline;
}

struct schedule attention_schedule(int work_group, int lanes, int keys) {
    return (struct schedule){
        .work_group = work_group, .lanes = lanes, .tile_m = work_group * lanes, .tile_k = keys};
}

static bool attention_fits(const struct subject *subject, const struct schedule *schedule) {
    return schedule->lanes <= subject->group->anchor->contraction->m &&
           schedule->tile_m == schedule->work_group * schedule->lanes &&
           (schedule->tile_k == 8 || schedule->tile_k == 16);
}

static struct schedule guess_attention(const struct subject *subject) {
    return attention_schedule(subject_work_group(subject, 64), 1, 8);
}

static void propose_attention(struct candidates *candidates) {
    struct schedule first = candidates->first;
    for (int keys = 16; keys >= 8; keys /= 2) {
        offer(candidates, attention_schedule(first.work_group, first.lanes, keys));
        offer(candidates, attention_schedule(2 * first.work_group, first.lanes, keys));
        offer(candidates, attention_schedule(first.work_group, first.lanes / 2, keys));
        offer(candidates, attention_schedule(first.work_group / 2, first.lanes, keys));
    }
}

const struct kind attention_kind = {.guess = guess_attention,
                                    .fits = attention_fits,
                                    .propose = propose_attention,
                                    .write = write_attention};
