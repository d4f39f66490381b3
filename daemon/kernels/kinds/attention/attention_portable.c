/* The usual portable form of attention: a work-item has one query, and keeps it in
 * registers. Schedules with a `team` are those of attention_team.c. */
#include "daemon/kernels/kinds/attention/attention.h"
#include "daemon/kernels/writer/functions.h"

#define MAX_KEYS 16 /* in a block */

static int padded(struct size size) {
    return 8 * (int)size_pin(OVER_UP(size, 8));
}

static void stage_block(struct code *code, struct factor_block block, const char *element) {
    block.lanes = factor_lanes(&block.factor, MIN(code->schedule.tile_k, 4));
    block_open(code, &block, NULL);
    block_put(code, &block, element, block_value(code, &block, block_fetch(code, &block)));
    emit(code, "}");
}

static void load_query(struct code *code, const struct attention *attention,
                       const struct index *query) {
    struct factor factor = factor_of(code->group, 0);
    code_declare_size(code, "query_depth", factor.depth);
    emit(code, "#pragma unroll\nfor (int i = 0; i < DEPTH; i++) {");
    const struct index *depth =
        index_declare(code, "depth", factor.depth, "min((index)i, query_depth - 1)");
    struct value value =
        evaluate(code, factor.node, factor_position(code, &factor, attention->batch, query, depth));
    emit(code, "query[i] = i < query_depth ? %s : 0.0f;\n}", value.text);
}

static void weigh_block(struct code *code, const struct attention *attention,
                        const struct index *query) {
    emit(code, "float scores[KEYS] = {0}, next_top = top;\n"
               "#pragma unroll\nfor (int i = 0; i < DEPTH; i++) {\n"
               "#pragma unroll\n"
               "for (int j = 0; j < KEYS; j++)\n"
               "    scores[j] = fma(query[i], key_block[j][i], scores[j]);\n"
               "}\n"
               "#pragma unroll\nfor (int j = 0; j < KEYS; j++) {");
    const struct index *key =
        index_declare(code, "key", attention->sizes->k, "min(first_key + j, keys - 1)");
    struct value score = attention_score(code, attention, query, key,
                                         value_define(code, GPUFUSE_F32, 1, "scores[j]"), false);
    const char *exp = function_of(code, SCALAR_EXP, GPUFUSE_F32, 1);
    emit(code,
         "scores[j] = first_key + j < keys ? %s : -INFINITY;\n"
         "next_top = scores[j] > next_top ? scores[j] : next_top;\n"
         "}\n"
         "const float level = next_top == -INFINITY ? 0.0f : next_top, fade = %s(top - level);\n"
         "float added = 0;\n"
         "#pragma unroll\n"
         "for (int j = 0; j < KEYS; j++)\n"
         "    added += scores[j] = %s(scores[j] - level);\n"
         "top = next_top;\n"
         "weight = fma(weight, fade, added);\n"
         "#pragma unroll\nfor (int i = 0; i < WIDTH; i++) {\n"
         "float sum = 0;\n"
         "#pragma unroll\n"
         "for (int j = 0; j < KEYS; j++)\n"
         "    sum = fma(scores[j], value_block[j][i], sum);\n"
         "sums[i] = fma(sums[i], fade, sum);\n"
         "}",
         score.text, exp, exp);
}

/* The last work-items repeat the last queries, and store the same bits again. */
static struct outline write_attention(struct code *code, int phase) {
    if (phase > 0)
        return attention_join_parts(code);
    if (code->schedule.team)
        return attention_team_write(code);
    struct attention attention = attention_declare(code);
    const struct contraction *sizes = attention.sizes;
    int keys = code->schedule.tile_k;
    int depth = padded(sizes->depth);
    int width = padded(sizes->n);
    code_define(code, "DEPTH", depth);
    code_define(code, "WIDTH", width);
    emit_first(code, "local float key_block[KEYS][DEPTH], value_block[KEYS][WIDTH];");

    const struct index *query =
        index_declare(code, "row", sizes->m, "min(first_query + item, queries - 1)");
    emit(code, "float query[DEPTH], sums[WIDTH] = {0}, top = -INFINITY, weight = 0;");
    load_query(code, &attention, query);
    emit(code, "for (index first_key = begin; first_key < end; first_key += KEYS) {");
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
    weigh_block(code, &attention, query);
    emit(code, "barrier(CLK_LOCAL_MEM_FENCE);\n}");
    struct value top = value_define(code, GPUFUSE_F32, 1, "top");
    struct attention_row totals =
        attention_row_of(code, top, value_define(code, GPUFUSE_F32, 1, "weight"));
    emit(code, "#pragma unroll\nfor (int i = 0; i < WIDTH; i++) {\nif (i < width) {");
    const struct index *column = index_declare(code, "column", sizes->n, "i");
    attention_finish(code, &attention, query, column, value_define(code, GPUFUSE_F32, 1, "sums[i]"),
                     totals);
    emit(code, "}\n}");
    return attention.outline;
}

static struct schedule schedule_of(int work_group, int keys) {
    return (struct schedule){
        .work_group = work_group, .lanes = 1, .tile_m = work_group, .tile_k = keys};
}

static bool has_room(const struct subject *subject, int keys) {
    const struct contraction *sizes = subject->group->anchor->contraction;
    return sizeof(float) * keys * (padded(sizes->depth) + padded(sizes->n)) <=
           subject->target->local_bytes;
}

static bool attention_fits(const struct subject *subject, const struct schedule *schedule) {
    if (schedule->tile_n || !is_power_of_two(schedule->tile_k) ||
        !attention_parts_fit(subject, schedule))
        return false;
    if (schedule->team)
        return attention_team_fits(subject, schedule);
    return schedule->lanes == 1 && schedule->tile_m == schedule->work_group &&
           schedule->tile_k <= MAX_KEYS && has_room(subject, schedule->tile_k);
}

static struct schedule guess_attention(const struct subject *subject) {
    int work_group = subject_work_group(subject, 64);
    if (attention_wants_team(subject) || !has_room(subject, 1))
        return attention_team_guess(subject, work_group);
    int keys = 8;
    while (keys > 1 && !has_room(subject, keys))
        keys /= 2;
    return attention_split(subject, schedule_of(work_group, keys), 2);
}

static void propose_attention(struct candidates *candidates) {
    const struct subject *subject = candidates->subject;
    struct schedule first = candidates->first;
    for (int keys = MAX_KEYS; keys >= 8 && !first.team; keys /= 2) {
        struct schedule shapes[] = {schedule_of(first.work_group, keys),
                                    schedule_of(2 * first.work_group, keys),
                                    schedule_of(first.work_group / 2, keys)};
        for (size_t i = 0; i < sizeof shapes / sizeof *shapes; i++)
            if (shapes[i].tile_m > 0)
                offer(candidates, attention_split(subject, shapes[i], 2));
    }
    for (int items = first.work_group; items <= 4 * first.work_group; items *= 2)
        offer(candidates, attention_team_guess(subject, items));
}

const struct kind attention_kind = {.guess = guess_attention,
                                    .fits = attention_fits,
                                    .propose = propose_attention,
                                    .bound = attention_bound,
                                    .write = write_attention};
