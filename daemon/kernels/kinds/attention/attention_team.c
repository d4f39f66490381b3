/* The portable form of attention for few queries, which would leave work-items idle, and for heads
 * too wide for one work-item's registers. The whole work-group shares a few queries. For the scores
 * of a block its work-items take a key each, and for the sums some columns each; in between, the
 * block's weights lie in local memory. Lanes go along a key or a value. */
#include "daemon/kernels/kinds/attention/attention.h"
#include "daemon/kernels/writer/functions.h"

#define MAX_QUERIES 8
#define LEAST_KEYS 64     /* in a block */
#define FEW_QUERIES 16    /* fewer fill no vector of a CPU, nor half a warp */
#define MAX_REGISTERS 256 /* for a query and its sums */

#define EACH_QUERY "#pragma unroll\nfor (int i = 0; i < QUERIES; i++) {"

static const struct index *declare_query(struct code *code, const struct attention *attention) {
    return index_declare(code, "row", attention->sizes->m, "min(first_query + i, queries - 1)");
}

static const struct index *declare_key(struct code *code, const struct attention *attention) {
    return index_declare(code, "key", attention->sizes->k, "min(first_key + j, keys - 1)");
}

static struct value fetch(struct code *code, const struct attention *attention, int which,
                          const struct index *outer, const struct index *depth) {
    struct factor factor = factor_of(code->group, which);
    return evaluate(code, factor.node,
                    factor_position(code, &factor, attention->batch, outer, depth));
}

static struct value add_lanes(struct code *code, struct value x) {
    while (x.lanes > 1)
        x = value_define(code, GPUFUSE_F32, x.lanes / 2, "%s.lo + %s.hi", x.text, x.text);
    return x;
}

static void make_scores(struct code *code, const struct attention *attention) {
    int lanes = size_alignment(attention->sizes->depth, code->schedule.lanes);
    struct size vectors = OVER(attention->sizes->depth, lanes);
    const char *type = type_name(code, GPUFUSE_F32, lanes);
    code_declare_size(code, "depth_vectors", vectors);
    emit(code, "for (int j = item; j < KEYS; j += GROUP) {\n%s products[QUERIES] = {(%s)0};", type,
         type);
    const struct index *key = declare_key(code, attention);
    emit(code, "#pragma unroll 4\nfor (index at = 0; at < depth_vectors; at++) {");
    const struct index *depth = index_lanes(code, index_variable(code, "at", vectors, 1), lanes);
    struct value of_key = fetch(code, attention, 1, key, depth);
    emit(code, EACH_QUERY);
    struct value of_query = fetch(code, attention, 0, declare_query(code, attention), depth);
    emit(code, "products[i] = fma((%s)%s, (%s)%s, products[i]);\n}\n}\n" EACH_QUERY, type,
         of_query.text, type, of_key.text);
    struct value product = add_lanes(code, value_define(code, GPUFUSE_F32, lanes, "products[i]"));
    struct value score =
        attention_score(code, attention, declare_query(code, attention), key, product, false);
    emit(code, "block[j][i] = first_key + j < keys ? %s : -INFINITY;\n}\n}", score.text);
}

static void make_weights(struct code *code) {
    const char *exp = function_of(code, SCALAR_EXP, GPUFUSE_F32, 1);
    emit(code,
         "barrier(CLK_LOCAL_MEM_FENCE);\n"
         "float levels[QUERIES];\n" EACH_QUERY "\n"
         "float next_top = tops[i];\n"
         "for (int j = 0; j < KEYS; j++)\n"
         "    next_top = block[j][i] > next_top ? block[j][i] : next_top;\n"
         "levels[i] = next_top == -INFINITY ? 0.0f : next_top;\n"
         "const float fade = %s(tops[i] - levels[i]);\n"
         "tops[i] = next_top;\n"
         "totals[i] *= fade;\n"
         "for (int turn = 0; turn < TURNS; turn++)\n"
         "    sums[turn][i] *= fade;\n"
         "}\n"
         "barrier(CLK_LOCAL_MEM_FENCE);\n"
         "for (int j = item; j < KEYS; j += GROUP) {\n" EACH_QUERY "\n"
         "block[j][i] = %s(block[j][i] - levels[i]);\n"
         "}\n}\n"
         "barrier(CLK_LOCAL_MEM_FENCE);",
         exp, exp);
}

/* Opens a loop over a work-item's vectors of columns. Those past the last repeat it. */
static const struct index *open_columns(struct code *code, struct size vectors, int lanes) {
    emit(code, "%sfor (int turn = 0; turn < TURNS; turn++) {",
         code->family->prefers_loops ? "" : "#pragma unroll\n");
    const char *vector = "min((index)(turn * GROUP + item), width_vectors - 1)";
    return index_lanes(code, index_declare(code, "column", vectors, vector), lanes);
}

static void add_values(struct code *code, const struct attention *attention, struct size vectors,
                       int lanes) {
    emit(code,
         "real added[TURNS][QUERIES] = {{(real)0}};\n"
         "float weights[QUERIES] = {0};\n"
         "%sfor (int j = 0; j < KEYS; j++) {\n" EACH_QUERY "\n"
         "weights[i] += block[j][i];\n"
         "}",
         code->family->prefers_loops ? "" : "#pragma unroll 8\n");
    const struct index *key = declare_key(code, attention);
    struct value value = fetch(code, attention, 2, open_columns(code, vectors, lanes), key);
    emit(code,
         EACH_QUERY "\n"
                    "added[turn][i] = fma((real)block[j][i], (real)%s, added[turn][i]);\n"
                    "}\n}\n}\n" EACH_QUERY "\n"
                    "totals[i] += weights[i];\n"
                    "for (int turn = 0; turn < TURNS; turn++)\n"
                    "    sums[turn][i] += added[turn][i];\n"
                    "}",
         value.text);
}

struct outline attention_team_write(struct code *code) {
    struct attention attention = attention_declare(code);
    int items = code->schedule.work_group, lanes = code->schedule.lanes;
    while (lanes > 1 && size_estimate(attention.sizes->n) < (int64_t)lanes * items)
        lanes /= 2;
    lanes = size_alignment(attention.sizes->n, lanes);
    struct size vectors = OVER(attention.sizes->n, lanes);
    code_define(code, "TURNS", size_pin(OVER_UP(vectors, items)));
    code_declare_size(code, "width_vectors", vectors);
    emit_first(code, "typedef %s real;", type_name(code, GPUFUSE_F32, lanes));
    emit_first(code, "local float block[KEYS][QUERIES];");
    emit(code, "real sums[TURNS][QUERIES] = {{(real)0}};\n"
               "float tops[QUERIES], totals[QUERIES] = {0};\n" EACH_QUERY "\n"
               "tops[i] = -INFINITY;\n"
               "}\n"
               "for (index first_key = begin; first_key < end; first_key += KEYS) {");
    make_scores(code, &attention);
    make_weights(code);
    add_values(code, &attention, vectors, lanes);
    emit(code, "barrier(CLK_LOCAL_MEM_FENCE);\n}");

    const struct index *column = open_columns(code, vectors, lanes);
    emit(code,
         EACH_QUERY "\nif (first_query + i < queries && turn * GROUP + item < width_vectors) {");
    const struct index *query = declare_query(code, &attention);
    struct value top = value_define(code, GPUFUSE_F32, 1, "tops[i]");
    struct attention_row totals =
        attention_row_of(code, top, value_define(code, GPUFUSE_F32, 1, "totals[i]"));
    attention_finish(code, &attention, query, column,
                     value_define(code, GPUFUSE_F32, lanes, "sums[turn][i]"), totals);
    emit(code, "}\n}\n}");
    return attention.outline;
}

/* Where loops stay loops, a work-item's arrays are in its cache, which has room for any head. */
bool attention_wants_team(const struct subject *subject) {
    const struct contraction *sizes = subject->group->anchor->contraction;
    return size_estimate(sizes->m) < FEW_QUERIES ||
           (!subject->family->prefers_loops &&
            size_estimate(PLUS(sizes->depth, sizes->n)) > MAX_REGISTERS);
}

bool attention_team_fits(const struct subject *subject, const struct schedule *schedule) {
    return schedule->team == schedule->work_group && schedule->tile_m > 0 &&
           schedule->tile_m <= MAX_QUERIES &&
           sizeof(float) * schedule->tile_m * schedule->tile_k <= subject->target->local_bytes;
}

struct schedule attention_team_guess(const struct subject *subject, int work_group) {
    int64_t queries = size_estimate(subject->group->anchor->contraction->m);
    struct schedule schedule = {.work_group = work_group,
                                .team = work_group,
                                .lanes = subject->family->vector_lanes ? subject_lanes(subject) : 4,
                                .tile_m = (int)divide_up(queries, divide_up(queries, MAX_QUERIES)),
                                .tile_k = MAX(work_group, LEAST_KEYS)};
    while (schedule.tile_k > 1 && !attention_team_fits(subject, &schedule))
        schedule.tile_k /= 2;
    return attention_split(subject, schedule, work_group > 1 ? 8 : 2);
}
