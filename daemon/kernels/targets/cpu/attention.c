/* Attention with a CPU's matrix step. A tile's queries are its panels, so scores and sums have a
 * query in each lane, and the softmax needs no work across lanes. Each block of keys and values is
 * packed once for all the panels. */
#include "daemon/kernels/kinds/attention/attention.h"

#include "daemon/kernels/targets/cpu/kinds.h"
#include "daemon/kernels/targets/cpu/matrix_step.h"
#include "daemon/kernels/writer/functions.h"

#define LEAST_KEYS 16
#define MOST_KEYS 128
#define USUAL_QUERIES 64

#define EACH_PANEL "for (int panel = 0; panel < panels; panel++) {"

static int padded(struct size size) {
    return LANES * (int)size_pin(OVER_UP(size, LANES));
}

/* The step may go past the last value's end. */
static int padded_width(const struct contraction *sizes) {
    return padded(sizes->n) + LANES;
}

static void pack_queries(struct code *code, const struct attention *attention) {
    int panel = panel_width(code->target, code->group);
    block_pack(code, (struct packing){
                         .factor = factor_of(code->group, 0),
                         .batch = attention->batch,
                         .outer = {"first_query", "(panels * PANEL)", panel},
                         .depth = {"0", "query_depth", INT32_C(1) << 30},
                         .element = "query_block[(uint)($a) / PANEL][$b][(uint)($a) % PANEL]"});
}

static void pack_keys_and_values(struct code *code, const struct attention *attention) {
    struct side all = {.first = "0", .count = "query_depth", .grain = INT32_C(1) << 30};
    block_pack(code, (struct packing){.factor = factor_of(code->group, 1),
                                      .batch = attention->batch,
                                      .outer = {"first_key", "key_rows", LANES},
                                      .depth = all,
                                      .element = "key_block[$a][$b]",
                                      .by_depth = true});
    all.count = "value_rows";
    all.grain = LANES;
    block_pack(code, (struct packing){.factor = factor_of(code->group, 2),
                                      .batch = attention->batch,
                                      .outer = all,
                                      .depth = {"first_key", "block_keys", LANES},
                                      .element = "value_block[$b][$a]"});
}

static void multiply_keys(struct code *code) {
    struct value sums[2 * ROWS];
    emit(code, "for (int row = 0; row < block_keys; row += %d) {", ROWS);
    step_multiply(code,
                  (struct step){.panel = "query_block[panel][0]",
                                .depths = "query_depth",
                                .element = "(key_block + row)[$a][$b]"},
                  sums);
    for (int i = 0; i < 2 * ROWS; i++)
        emit(code, "(scores + row)[%d][%d] = %s;", i / 2, i % 2, sums[i].text);
    emit(code, "}");
}

static void make_scores(struct code *code, const struct attention *attention,
                        const struct index *query, bool is_clear) {
    emit(code, "for (int j = 0; j < block_keys; j++) {");
    const struct index *key = index_declare(code, "key", attention->sizes->k, "first_key + j");
    struct value products = value_define(code, GPUFUSE_F32, (int)query->lanes, "scores[j][side]");
    emit(code,
         "const real score = scores[j][side] = %s;\n"
         "top = score > top ? score : top;\n"
         "}",
         attention_score(code, attention, query, key, products, is_clear).text);
}

/* Turns a panel's products into weights, and leaves in `fades` what its earlier sums are worth. */
static void weigh(struct code *code, const struct attention *attention, int lanes) {
    struct size m = attention->sizes->m;
    emit(code, "real fades[2];\n"
               "#pragma nounroll\n"
               "for (int side = 0; side < 2; side++) {\n"
               "real top = tops[panel][side], added = 0;");
    const struct index *first =
        index_declare(code, "row", PLUS(m, 2 * lanes),
                      PRINT(code, "first_query + panel * PANEL + side * %d", lanes));
    const struct index *query = index_clamp(
        code, index_scale_add(code, first, 1, index_lanes(code, index_constant(code, 0), lanes)),
        SIZE(0), MINUS(m, 1));
    if (attention_has_margins(code->group)) {
        emit(code, "if (clear_begin <= first_key && first_key + block_keys <= clear_end) {");
        make_scores(code, attention, query, true);
        emit(code, "} else {");
    }
    make_scores(code, attention, query, false);
    if (attention_has_margins(code->group))
        emit(code, "}");
    const char *exp = function_of(code, SCALAR_EXP, GPUFUSE_F32, lanes);
    emit(code,
         "const real level = top == -INFINITY ? (real)0 : top;\n"
         "#pragma unroll 2\n"
         "for (int j = 0; j < block_keys; j++)\n"
         "    added += scores[j][side] = %s(scores[j][side] - level);\n"
         "fades[side] = %s(tops[panel][side] - level);\n"
         "tops[panel][side] = top;\n"
         "weights[panel][side] = fma(weights[panel][side], fades[side], added);\n"
         "}",
         exp, exp);
}

static void add_values(struct code *code) {
    struct value sums[2 * ROWS];
    emit(code, "for (int row = 0; row < value_rows; row += %d) {", ROWS);
    step_multiply(code,
                  (struct step){.panel = "(local const float *)scores",
                                .depths = "block_keys",
                                .element = "(value_block[$b] + row)[$a]"},
                  sums);
    emit(code, "local real *totals = sums[panel][row];");
    for (int i = 0; i < 2 * ROWS; i++)
        emit(code, "totals[%d] = fma(totals[%d], fades[%d], %s);", i, i, i % 2, sums[i].text);
    emit(code, "}");
}

static void finish_tile(struct code *code, const struct attention *attention) {
    const struct contraction *sizes = attention->sizes;
    int lanes = size_alignment(sizes->n, LANES);
    emit(code, "for (int i = 0; i < min(queries - first_query, (index)QUERIES); i++) {\n"
               "local const float *own = (local float *)sums[i / PANEL] + i %% PANEL;");
    const struct index *query = index_declare(code, "row", sizes->m, "first_query + i");
    struct value top = value_define(code, GPUFUSE_F32, 1, "((local float *)tops)[i]");
    struct attention_row totals = attention_row_of(
        code, top, value_define(code, GPUFUSE_F32, 1, "((local float *)weights)[i]"));
    emit(code, "for (int at = 0; at < width / %d; at++, own += %d * PANEL) {", lanes, lanes);
    const char *parts[LANES];
    for (int lane = 0; lane < lanes; lane++)
        parts[lane] = PRINT(code, "own[%d * PANEL]", lane);
    const char *sums = vector_text(code, type_name(code, GPUFUSE_F32, lanes), parts, lanes);
    attention_finish(code, attention, query,
                     index_lanes(code, index_variable(code, "at", OVER(sizes->n, lanes), 1), lanes),
                     value_define(code, GPUFUSE_F32, lanes, "%s", sums), totals);
    emit(code, "}\n}");
}

static struct outline write_attention(struct code *code, int phase) {
    if (phase > 0)
        return attention_join_parts(code);
    struct attention attention = attention_declare(code);
    int lanes = panel_width(code->target, code->group) / 2;
    code_define(code, "PANEL", 2 * lanes);
    code_define(code, "KEY_ROWS", code->schedule.tile_k + LANES);
    code_define(code, "DEPTH", padded(attention.sizes->depth));
    code_define(code, "WIDTH", padded_width(attention.sizes));
    code_declare_size(code, "query_depth", attention.sizes->depth);
    code_declare_size(code, "value_rows", TIMES(OVER_UP(attention.sizes->n, ROWS), ROWS));
    code_add_function(code, PRINT(code, "typedef %s real;", type_name(code, GPUFUSE_F32, lanes)));
    cpu_declare_array(code, "float", "query_block", "[QUERIES / PANEL][DEPTH][PANEL]");
    cpu_declare_array(code, "float", "key_block", "[KEY_ROWS][DEPTH]");
    cpu_declare_array(code, "float", "value_block", "[KEYS][WIDTH]");
    cpu_declare_array(code, "real", "scores", "[KEY_ROWS][2]");
    cpu_declare_array(code, "real", "sums", "[QUERIES / PANEL][WIDTH][2]");
    cpu_declare_array(code, "real", "tops", "[QUERIES / PANEL][2]");
    cpu_declare_array(code, "real", "weights", "[QUERIES / PANEL][2]");

    emit(
        code,
        "const int panels = (min(queries - first_query, (index)QUERIES) + PANEL - 1) / PANEL;\n" EACH_PANEL
        "\n"
        "tops[panel][0] = tops[panel][1] = -INFINITY;\n"
        "weights[panel][0] = weights[panel][1] = 0;\n"
        "for (int row = 0; row < value_rows; row++)\n"
        "    sums[panel][row][0] = sums[panel][row][1] = 0;\n"
        "}");
    pack_queries(code, &attention);
    emit(code,
         "for (index first_key = begin; first_key < end; first_key += KEYS) {\n"
         "const int block_keys = min(end - first_key, (index)KEYS);\n"
         "const int key_rows = (block_keys + %d) / %d * %d;",
         ROWS - 1, ROWS, ROWS);
    pack_keys_and_values(code, &attention);
    emit(code, EACH_PANEL);
    multiply_keys(code);
    weigh(code, &attention, lanes);
    add_values(code);
    emit(code, "}\n}");
    finish_tile(code, &attention);
    return attention.outline;
}

static struct schedule schedule_of(int queries, int keys) {
    return (struct schedule){.work_group = 1, .lanes = LANES, .tile_m = queries, .tile_k = keys};
}

static bool has_room(const struct subject *subject, struct schedule schedule) {
    const struct contraction *sizes = subject->group->anchor->contraction;
    size_t each =
        padded(sizes->depth) + padded_width(sizes) + panel_width(subject->target, subject->group);
    return sizeof(float) * each * (schedule.tile_m + schedule.tile_k + LANES) <=
           subject->target->local_bytes;
}

bool cpu_attention_suits(const struct subject *subject) {
    return !attention_wants_team(subject) &&
           has_room(subject, schedule_of(panel_width(subject->target, subject->group), LEAST_KEYS));
}

static bool fits_attention(const struct subject *subject, const struct schedule *schedule) {
    return schedule->work_group == 1 && !schedule->team && !schedule->tile_n && !schedule->repeat &&
           schedule->tile_m > 0 &&
           schedule->tile_m % panel_width(subject->target, subject->group) == 0 &&
           schedule->tile_k >= LEAST_KEYS && is_power_of_two(schedule->tile_k) &&
           has_room(subject, *schedule) && attention_parts_fit(subject, schedule);
}

static struct schedule guess_attention(const struct subject *subject) {
    struct schedule schedule = schedule_of(USUAL_QUERIES, MOST_KEYS);
    while (!has_room(subject, schedule) && schedule.tile_k > LEAST_KEYS)
        schedule.tile_k /= 2;
    while (!has_room(subject, schedule))
        schedule.tile_m /= 2;
    return attention_split(subject, schedule, 2);
}

static void propose_attention(struct candidates *candidates) {
    struct schedule first = candidates->first;
    struct schedule shapes[] = {schedule_of(2 * first.tile_m, first.tile_k),
                                schedule_of(first.tile_m / 2, first.tile_k),
                                schedule_of(4 * first.tile_m, first.tile_k),
                                schedule_of(2 * first.tile_m, first.tile_k / 2)};
    for (size_t i = 0; i < sizeof shapes / sizeof *shapes; i++)
        offer(candidates, attention_split(candidates->subject, shapes[i], 2));
}

const struct kind cpu_attention_kind = {.guess = guess_attention,
                                        .fits = fits_attention,
                                        .propose = propose_attention,
                                        .bound = attention_bound,
                                        .write = write_attention};
