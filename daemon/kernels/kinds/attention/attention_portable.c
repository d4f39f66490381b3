/* The usual portable form of attention: two small matrix products for each block of
 * keys, whose factors are in local memory. A team of eight shares a few queries. For the scores its
 * members take every eighth key, and for the sums every eighth vector of columns. In between, the
 * weights lie where the keys were.
 *
 * Schedules whose team is the whole work-group are those of attention_team.c. */
#include "daemon/kernels/kinds/attention/attention.h"
#include "daemon/kernels/writer/functions.h"

#define TEAM 8
#define LANES 4
#define USUAL_GROUP 128
#define MAX_ROWS 4 /* queries of one work-item */
#define MAX_KEYS 64
#define LEAST_KEYS 16
#define MOST_BYTES (72 << 10) /* so that work-groups share a compute unit */

#define EACH_ROW "#pragma unroll\nfor (int i = 0; i < ROWS; i++) {\n"
#define EACH_KEY "#pragma unroll\nfor (int j = 0; j < KEYS / 8; j++) {\n"
#define EACH_VECTOR "#pragma unroll\nfor (int j = 0; j < WIDTH / 32; j++) {\n"

static const char multiply_keys[] = //
    "float scores[ROWS][KEYS / 8] = {{0}};\n"
    "#pragma unroll 4\n"
    "for (int at = 0; at < DEPTH / 4; at++) {\n" EACH_KEY //
    "const float4 b = key_block[8 * j + member][at];\n" EACH_ROW
    "const float4 a = query_block[i * TEAMS + team][at];\n"
    "scores[i][j] = fma(a.w, b.w, fma(a.z, b.z, fma(a.y, b.y, fma(a.x, b.x, scores[i][j]))));\n"
    "}\n}\n}";

/* Each member keeps the total of its own weights, until the end. */
static const char weigh[] = //
    EACH_ROW "float top = tops[i];\n"
             "#pragma unroll\n"
             "for (int other = 0; other < 8; other++)\n"
             "    top = fmax(top, shared[i * TEAMS + team][other]);\n"
             "const float level = top == -INFINITY ? 0.0f : top;\n"
             "float total = 0;\n" EACH_KEY //
             "const float weight = ${exp}(scores[i][j] - level);\n"
             "((local float *)weights[i * TEAMS + team])[8 * j + member] = weight;\n"
             "total += weight;\n"
             "}\n"
             "fades[i] = ${exp}(tops[i] - level);\n"
             "totals[i] = fma(totals[i], fades[i], total);\n"
             "tops[i] = top;\n"
             "}";

static const char add_values[] = //
    "float4 added[ROWS][WIDTH / 32] = {{(float4)0}};\n"
    "#pragma unroll 4\n"
    "for (int at = 0; at < KEYS / 4; at++) {\n" EACH_VECTOR //
    "local const float4 *b = &value_block[4 * at][8 * j + member];\n" EACH_ROW
    "const float4 a = weights[i * TEAMS + team][at];\n"
    "added[i][j] = fma(a.xxxx, b[0], added[i][j]);\n"
    "added[i][j] = fma(a.yyyy, b[WIDTH / 4], added[i][j]);\n"
    "added[i][j] = fma(a.zzzz, b[2 * WIDTH / 4], added[i][j]);\n"
    "added[i][j] = fma(a.wwww, b[3 * WIDTH / 4], added[i][j]);\n"
    "}\n}\n}\n" EACH_ROW EACH_VECTOR //
    "sums[i][j] = fma(sums[i][j], (float4)fades[i], added[i][j]);\n"
    "}\n}";

static int rounded_up(struct size size, int grain) {
    return grain * (int)size_pin(OVER_UP(size, grain));
}

/* The gaps after their lines keep neighbours out of each other's banks. Sizes are in vectors. */
struct blocks {
    int depth, width;
    int query_line, weight_line;
    int keys_or_weights;
};

static struct blocks blocks_of(const struct group *group, const struct schedule *schedule) {
    const struct contraction *sizes = group->anchor->contraction;
    struct blocks blocks = {.depth = rounded_up(sizes->depth, 2 * LANES) / LANES,
                            .width = rounded_up(sizes->n, TEAM * LANES) / LANES,
                            .weight_line = schedule->tile_k / LANES + 2};
    blocks.query_line = blocks.depth + 1;
    blocks.keys_or_weights =
        MAX(schedule->tile_k * blocks.query_line, schedule->tile_m * blocks.weight_line);
    return blocks;
}

static void declare_blocks(struct code *code) {
    const struct schedule *schedule = &code->schedule;
    struct blocks blocks = blocks_of(code->group, schedule);
    code_define(code, "DEPTH", (int64_t)blocks.depth * LANES);
    code_define(code, "WIDTH", (int64_t)blocks.width * LANES);
    code_define(code, "TEAMS", schedule->work_group / TEAM);
    code_define(code, "ROWS", schedule->tile_m / (schedule->work_group / TEAM));
    emit_first(code, "local float4 query_block[QUERIES][%d], value_block[KEYS][WIDTH / 4];",
               blocks.query_line);
    emit_first(code, "local float4 keys_or_weights[%d];", blocks.keys_or_weights);
    emit_first(code, "local float shared[QUERIES][8] __attribute__((aligned(16)));");
    emit(code,
         "local float4 (*key_block)[%d] = (local void *)keys_or_weights;\n"
         "local float4 (*weights)[%d] = (local void *)keys_or_weights;",
         blocks.query_line, blocks.weight_line);
}

/* A line of `name` has one query, one key or one value. */
static void stage(struct code *code, const struct attention *attention, int which,
                  const char *name) {
    struct blocks blocks = blocks_of(code->group, &code->schedule);
    int lines = which == 0 ? code->schedule.tile_m : code->schedule.tile_k;
    const char *first = which == 0 ? "first_query" : "first_key";
    bool by_depth = which < 2;
    struct factor_block block = {.factor = factor_of(code->group, which),
                                 .outer = by_depth ? lines : blocks.width * LANES,
                                 .depth = by_depth ? blocks.depth * LANES : lines,
                                 .batch = attention->batch,
                                 .first_outer = by_depth ? first : "0",
                                 .first_depth = by_depth ? "0" : first};
    block.lanes = factor_lanes(&block.factor, LANES);
    block_open(code, &block, "unroll 4");
    struct value value = block_value(code, &block, block_fetch(code, &block));
    if (block.lanes == LANES && block.factor.depth_is_fast == by_depth)
        emit(code, "%s%s = %s;", name, by_depth ? "[outer][depth / 4]" : "[depth][outer / 4]",
             value.text);
    else
        block_put(code, &block,
                  PRINT(code, "((local float *)%s%s", name, by_depth ? "[$a])[$b]" : "[$b])[$a]"),
                  value);
    emit(code, "}");
}

static const struct index *declare_query(struct code *code, const struct attention *attention) {
    return index_declare(code, "row", attention->sizes->m,
                         "min(first_query + i * TEAMS + team, queries - 1)");
}

static void make_scores(struct code *code, const struct attention *attention) {
    emit(code, "%s\n" EACH_ROW "float top = -INFINITY;", multiply_keys);
    const struct index *query = declare_query(code, attention);
    emit(code, EACH_KEY "const index own_key = first_key + 8 * j + member;");
    const struct index *key =
        index_declare(code, "key", attention->sizes->k, "min(own_key, keys - 1)");
    struct value product = value_define(code, GPUFUSE_F32, 1, "scores[i][j]");
    emit(code,
         "scores[i][j] = own_key < keys ? %s : -INFINITY;\n"
         "top = fmax(top, scores[i][j]);\n"
         "}\n"
         "shared[i * TEAMS + team][member] = top;\n"
         "}",
         attention_score(code, attention, query, key, product, false).text);
}

static void finish_queries(struct code *code, const struct attention *attention) {
    int lanes = size_alignment(attention->sizes->n, LANES) == LANES ? LANES : 1;
    emit(code, EACH_ROW "shared[i * TEAMS + team][member] = totals[i];\n"
                        "}\n"
                        "barrier(CLK_LOCAL_MEM_FENCE);\n" EACH_ROW "float total = 0;\n"
                        "#pragma unroll\n"
                        "for (int other = 0; other < 8; other++)\n"
                        "    total += shared[i * TEAMS + team][other];");
    const struct index *query = declare_query(code, attention);
    struct value top = value_define(code, GPUFUSE_F32, 1, "tops[i]");
    struct attention_row totals =
        attention_row_of(code, top, value_define(code, GPUFUSE_F32, 1, "total"));
    emit(code,
         EACH_VECTOR "const float4 sum = sums[i][j];\n"
                     "for (int lane = 0; lane < 4; lane += %d) {\n"
                     "const int across = 32 * j + 4 * member + lane;\n"
                     "if (first_query + i * TEAMS + team < queries && across < width) {",
         lanes);
    const struct index *column = index_declare(code, "column", OVER(attention->sizes->n, lanes),
                                               PRINT(code, "across / %d", lanes));
    struct value sums = value_define(
        code, GPUFUSE_F32, lanes, "%s",
        lanes > 1 ? "sum" : "lane < 2 ? (lane ? sum.y : sum.x) : (lane < 3 ? sum.z : sum.w)");
    attention_finish(code, attention, query, index_lanes(code, column, lanes), sums, totals);
    emit(code, "}\n}\n}\n}");
}

static bool is_one_team(const struct schedule *schedule) {
    return schedule->team == schedule->work_group;
}

static struct outline write_attention(struct code *code, int phase) {
    if (phase > 0)
        return attention_join_parts(code);
    if (is_one_team(&code->schedule))
        return attention_team_write(code);
    struct attention attention = attention_declare(code);
    declare_blocks(code);
    emit(code,
         "const int team = item / 8, member = item %% 8;\n"
         "float4 sums[ROWS][WIDTH / 32] = {{(float4)0}};\n"
         "float tops[ROWS], fades[ROWS], totals[ROWS] = {0};\n" EACH_ROW "tops[i] = -INFINITY;\n"
         "}");
    stage(code, &attention, 0, "query_block");
    emit(code, "for (index first_key = begin; first_key < end; first_key += KEYS) {");
    stage(code, &attention, 1, "key_block");
    stage(code, &attention, 2, "value_block");
    emit(code, "barrier(CLK_LOCAL_MEM_FENCE);");
    make_scores(code, &attention);
    emit(code,
         "barrier(CLK_LOCAL_MEM_FENCE);\n%s\n"
         "barrier(CLK_LOCAL_MEM_FENCE);\n%s\n"
         "barrier(CLK_LOCAL_MEM_FENCE);\n}",
         FILL(code, weigh, "exp", function_of(code, SCALAR_EXP, GPUFUSE_F32, 1)), add_values);
    finish_queries(code, &attention);
    return attention.outline;
}

static bool tiles_fit(const struct subject *subject, const struct schedule *schedule) {
    int teams = schedule->work_group / TEAM;
    if (schedule->team != TEAM || schedule->lanes != LANES || schedule->repeat ||
        !is_power_of_two(schedule->work_group) || teams < LANES ||
        !is_power_of_two(schedule->tile_m) || schedule->tile_m < teams ||
        schedule->tile_m > MAX_ROWS * teams || schedule->tile_k < LEAST_KEYS ||
        schedule->tile_k > MAX_KEYS)
        return false;
    struct blocks blocks = blocks_of(subject->group, schedule);
    size_t vectors = (size_t)schedule->tile_m * (blocks.query_line + TEAM / LANES) +
                     (size_t)schedule->tile_k * blocks.width + blocks.keys_or_weights;
    return vectors * ACCESS_BYTES <= MIN(target_tile_bytes(subject->target), MOST_BYTES);
}

static bool attention_fits(const struct subject *subject, const struct schedule *schedule) {
    return !schedule->tile_n && is_power_of_two(schedule->tile_k) &&
           attention_parts_fit(subject, schedule) &&
           (is_one_team(schedule) ? attention_team_fits : tiles_fit)(subject, schedule);
}

static struct schedule shaped(const struct subject *subject, int items, int rows, int keys) {
    struct schedule schedule = {.work_group = subject_work_group(subject, items),
                                .lanes = LANES,
                                .team = TEAM,
                                .tile_k = keys};
    schedule.tile_m = MAX(schedule.work_group / TEAM, 1) * rows;
    return attention_split(subject, schedule, 2);
}

/* Work-items take several queries each only once that leaves work for the whole device. */
static struct schedule guess_attention(const struct subject *subject) {
    int one_team = subject_work_group(subject, 64);
    if (attention_wants_team(subject))
        return attention_team_guess(subject, one_team);
    struct schedule schedule = shaped(subject, USUAL_GROUP, MAX_ROWS, MAX_KEYS);
    bool is_full = size_estimate(attention_tile_count(subject->group, &schedule)) >=
                   subject->target->compute_units;
    for (int rows = is_full ? MAX_ROWS : 1; rows > 0; rows /= 2) {
        for (int keys = MAX_KEYS; keys >= (rows > 1 ? 2 : 1) * LEAST_KEYS; keys /= 2) {
            schedule = shaped(subject, USUAL_GROUP, rows, keys);
            if (tiles_fit(subject, &schedule))
                return schedule;
        }
    }
    return attention_team_guess(subject, one_team);
}

static struct schedule guess_leg(const struct subject *subject, int items) {
    struct schedule schedule = guess_attention(subject);
    return schedule.work_group == items ? schedule : (struct schedule){0};
}

static void propose_attention(struct candidates *candidates) {
    const struct subject *subject = candidates->subject;
    struct schedule first = candidates->first;
    if (is_one_team(&first)) {
        for (int items = first.work_group; items <= 4 * first.work_group; items *= 2)
            offer(candidates, attention_team_guess(subject, items));
        return;
    }
    for (int items = USUAL_GROUP; items <= 2 * USUAL_GROUP; items *= 2)
        for (int rows = MAX_ROWS; rows > 0; rows /= 2)
            for (int keys = MAX_KEYS; keys >= MAX_KEYS / 2; keys /= 2)
                offer(candidates, shaped(subject, items, rows, keys));
}

const struct kind attention_kind = {.guess = guess_attention,
                                    .guess_leg = guess_leg,
                                    .has_tiles = true,
                                    .fits = attention_fits,
                                    .propose = propose_attention,
                                    .bound = attention_bound,
                                    .write = write_attention};
