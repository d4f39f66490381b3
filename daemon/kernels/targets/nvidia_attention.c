/* With few queries the time goes in waiting for keys and values, so a large work-group asks for
 * hundreds at once, and its warps meet only at the end. A team of neighbours has a vector each of
 * TURNS keys and their values. It adds its products up so that each member is left with one key's,
 * and so each score and weight is worked out about once. A warp's keys lie together, so that it can
 * leave out a last round. */
#include "daemon/kernels/targets/nvidia_attention.h"

#include "daemon/fusion/few_rows.h"
#include "daemon/kernels/kinds/attention/attention.h"
#include "daemon/kernels/kinds/map/map.h"
#include "daemon/kernels/targets/tensor_cores/halves.h"
#include "daemon/kernels/targets/tensor_cores/tensor_cores.h"
#include "daemon/kernels/writer/body.h"
#include "daemon/kernels/writer/functions.h"

#define MAX_QUERIES 4 /* of a work-group */
#define MAX_TURNS 8
#define PREFETCHED_ROUNDS 4

static const char spread_products[] = //
    "#pragma unroll\n"
    "for (int step = TURNS / 2; step > 0; step /= 2) {\n"
    "#pragma unroll\n"
    "for (int j = 0; j < step; j++) {\n"
    "const float lower = products[j], upper = products[j + step];\n"
    "products[j] = (member & step ? upper : lower) + swap(member & step ? lower : upper, step);\n"
    "}\n"
    "}\n"
    "#pragma unroll\n"
    "for (int step = TURNS; step < TEAM; step *= 2)\n"
    "    products[0] += swap(products[0], step);";

/* A warp has one greatest score. */
static const char weigh[] = //
    "const float score = own_key < end ? ${score} : -INFINITY;\n"
    "float top = fmax(tops[i], score);\n"
    "#pragma unroll\n"
    "for (int step = 1; step < 32; step *= 2)\n"
    "    top = step < TURNS || step >= TEAM ? fmax(top, swap(top, step)) : top;\n"
    "const float level = top == -INFINITY ? 0.0f : top;\n"
    "const float fade = ${exp}(tops[i] - level), weight = ${exp}(score - level);\n"
    "tops[i] = top;\n"
    "totals[i] = fma(totals[i], fade, weight);\n"
    "sums[i] *= fade;\n"
    "#pragma unroll\n"
    "for (int j = 0; j < TURNS; j++)\n"
    "    weights[i][j] = swap(weight, turn ^ j);";

static const char leave_sums[] = //
    "#pragma unroll\n"
    "for (int step = 1; step < 32; step *= 2) {\n"
    "if (step < TURNS || step >= TEAM)\n"
    "    totals[i] += swap(totals[i], step);\n"
    "if (step >= TEAM)\n"
    "    sums[i] += ${swapped};\n"
    "}\n"
    "if (item % 32 < TEAM)\n"
    "    warp_sums[item / 32][i][member] = sums[i];\n"
    "if (item % 32 == 0)\n"
    "    warp_totals[item / 32][i] = (float2)(tops[i], totals[i]);";

static const char join_warps[] = //
    "float top = -INFINITY, weight = 0, sum = 0;\n"
    "#pragma unroll\n"
    "for (int warp = 0; warp < GROUP / 32; warp++)\n"
    "    top = fmax(top, warp_totals[warp][i].x);\n"
    "const float level = top == -INFINITY ? 0.0f : top;\n"
    "#pragma unroll\n"
    "for (int warp = 0; warp < GROUP / 32; warp++) {\n"
    "const float fade = ${exp}(warp_totals[warp][i].x - level);\n"
    "weight = fma(warp_totals[warp][i].y, fade, weight);\n"
    "sum = fma(((local float *)warp_sums[warp][i])[column], fade, sum);\n"
    "}";

/* As in a thin product of one row: the step's diagonal has the sums of four neighbours. */
static const char multiply_two_keys[] = //
    "{\n"
    "const uint4 a = ${first}, b = ${second};\n"
    "float diagonal[4] = {0};\n"
    "multiply(diagonal, (uint4)(a.x, b.x, a.y, b.y), own_queries[i].lo);\n"
    "multiply(diagonal, (uint4)(a.z, b.z, a.w, b.w), own_queries[i].hi);\n"
    "const bool has_sum = item % 4 == item % 32 / 8, is_odd = item / 4 % 2;\n"
    "products[${turn}] = has_sum ? is_odd ? diagonal[1] : diagonal[0] : 0;\n"
    "products[${turn} + 1] = has_sum ? is_odd ? diagonal[3] : diagonal[2] : 0;\n"
    "}";

#define EACH_QUERY "#pragma unroll\nfor (int i = 0; i < QUERIES; i++) {"

static int turns_of(const struct schedule *schedule) {
    return schedule->tile_k / (schedule->work_group / schedule->team);
}

static const struct index *declare_query(struct code *code, const struct attention *attention) {
    return index_declare(code, "row", attention->sizes->m, "min(first_query + i, queries - 1)");
}

static const struct index *declare_key(struct code *code, const struct attention *attention,
                                       const char *turn) {
    return index_declare(
        code, "key", attention->sizes->k,
        PRINT(code, "min(first_key + %s * TEAMS + item %% 32 / TEAM, end - 1)", turn));
}

/* A member's vector of a head. Those past its end have the last again. */
static const struct index *declare_vector(struct code *code, struct size length) {
    struct size vectors = OVER(length, code->schedule.lanes);
    const char *text = PRINT(code, "min(member, %d)", (int)vectors.at_hand - 1);
    return index_lanes(code, index_declare(code, "vector", vectors, text), code->schedule.lanes);
}

/* Whether tensor cores multiply the queries and the keys, which then stay as words. */
static bool keeps_halves(const struct code *code) {
    struct node *const *factors = code->group->anchor->operands;
    return code->target->matrix != MATRIX_PORTABLE && dtype_is_half(factors[0]->dtype) &&
           factors[0]->dtype == factors[1]->dtype && code->schedule.team >= 4 &&
           turns_of(&code->schedule) > 1;
}

/* Zeros for a member past the head's end. */
static struct value fetch_words(struct code *code, const struct attention *attention, int which,
                                const struct index *position) {
    const struct node *node = code->group->anchor->operands[which];
    const char *name = code_name(code, "run");
    int members = (int)attention->sizes->depth.at_hand / HALVES_EACH;
    struct value inside = {
        .text = members < code->schedule.team ? PRINT(code, "-(member < %d)", members) : NULL};
    emit(code, "halves %s;", name);
    halves_fetch(code, name, node, position, which > 0 ? code->family->load_once : NULL);
    return halves_part(code, name, node, position, 0, inside);
}

static struct value fetch(struct code *code, const struct attention *attention, int which,
                          const struct index *outer, const struct index *depth) {
    struct factor factor = factor_of(code->group, which);
    const struct index *position = factor_position(code, &factor, attention->batch, outer, depth);
    if (which < 2 && keeps_halves(code))
        return fetch_words(code, attention, which, position);
    return value_spread(code,
                        (which > 0 ? evaluate_streaming : evaluate)(code, factor.node, position),
                        code->schedule.lanes);
}

static void multiply_words(struct code *code, const struct value *keys) {
    for (int turn = 0; turn < turns_of(&code->schedule); turn += 2)
        emit(code, "%s",
             FILL(code, multiply_two_keys, "first", keys[turn].text, "second", keys[turn + 1].text,
                  "turn", NUMBER(code, turn)));
}

static void multiply_reals(struct code *code, const struct attention *attention,
                           const struct value *keys) {
    int lanes = code->schedule.lanes;
    struct value query = value_define(code, GPUFUSE_F32, lanes, "own_queries[i]");
    for (int turn = 0; turn < turns_of(&code->schedule); turn++) {
        struct value sum = value_number(code, GPUFUSE_F32, 0);
        for (int lane = 0; lane < lanes; lane++)
            sum = value_multiply_add(code, value_part(code, query, lane, 1),
                                     value_part(code, keys[turn], lane, 1), sum);
        emit(code, "products[%d] = member < %d ? %s : 0;", turn,
             (int)attention->sizes->depth.at_hand / lanes, sum.text);
    }
}

static void attend_block(struct code *code, const struct attention *attention,
                         const struct index *depth, const struct index *column) {
    struct value keys[MAX_TURNS] = {0}, values[MAX_TURNS] = {0};
    int turns = turns_of(&code->schedule);
    for (int turn = 0; turn < turns; turn++) {
        const struct index *key = declare_key(code, attention, NUMBER(code, turn));
        keys[turn] = fetch(code, attention, 1, key, depth);
        values[turn] = fetch(code, attention, 2, column, key);
    }
    emit(code, "const index own_key = first_key + turn * TEAMS + item %% 32 / TEAM;\n"
               "float weights[QUERIES][TURNS];");
    const struct index *key = declare_key(code, attention, "turn");
    emit(code, EACH_QUERY "\nfloat products[TURNS];");
    if (keeps_halves(code))
        multiply_words(code, keys);
    else
        multiply_reals(code, attention, keys);
    emit(code, "%s", spread_products);
    const struct index *query = declare_query(code, attention);
    struct value product = value_define(code, GPUFUSE_F32, 1, "products[0]");
    struct value score = attention_score(code, attention, query, key, product, false);
    emit(code, "%s\n}",
         FILL(code, weigh, "score", score.text, "exp",
              function_of(code, SCALAR_EXP, GPUFUSE_F32, 1)));
    for (int turn = 0; turn < turns; turn++)
        emit(code, EACH_QUERY "\nsums[i] = fma((real)weights[i][%d], %s, sums[i]);\n}", turn,
             values[turn].text);
}

static void finish_queries(struct code *code, const struct attention *attention) {
    int lanes = code->schedule.lanes, width = (int)attention->sizes->n.at_hand;
    const char *swapped[MAX_LANES];
    for (int lane = 0; lane < lanes; lane++)
        swapped[lane] = PRINT(code, "swap(sums[i].s%d, step)", lane);
    emit_first(code, "local %s warp_sums[GROUP / 32][QUERIES][TEAM];",
               type_name(code, GPUFUSE_F32, lanes));
    emit_first(code, "local float2 warp_totals[GROUP / 32][QUERIES];");
    emit(code, EACH_QUERY "\n%s\n}\nbarrier(CLK_LOCAL_MEM_FENCE);",
         FILL(code, leave_sums, "swapped", vector_text(code, "real", swapped, lanes)));

    emit(code,
         "for (int spot = item; spot < min(queries - first_query, (index)QUERIES) * %d; "
         "spot += GROUP) {\n"
         "const int i = spot / %d, column = spot %% %d;\n%s",
         width, width, width,
         FILL(code, join_warps, "exp", function_of(code, SCALAR_EXP, GPUFUSE_F32, 1)));
    const struct index *query = declare_query(code, attention);
    struct value top = value_define(code, GPUFUSE_F32, 1, "top");
    struct attention_row totals =
        attention_row_of(code, top, value_define(code, GPUFUSE_F32, 1, "weight"));
    attention_finish(code, attention, query, index_variable(code, "column", width, 1),
                     value_define(code, GPUFUSE_F32, 1, "sum"), totals);
    emit(code, "}");
}

/* Asks for the first rounds of a factor, each line of the cache once. */
static void prefetch(struct code *code, const struct attention *attention, int which) {
    struct factor factor = factor_of(code->group, which);
    struct size length = which == 1 ? factor.depth : factor.outer;
    int each = LINE_BYTES / (int)dtype_size(factor.node->dtype);
    int lines = (int)divide_up(length.at_hand, each);
    emit(code,
         "for (index at = item; at < min(end - begin, (index)(%d * KEYS)) * %d; at += GROUP) {",
         PREFETCHED_ROUNDS, lines);
    const struct index *key =
        index_declare(code, "key", attention->sizes->k, PRINT(code, "begin + at / %d", lines));
    const struct index *along =
        index_declare(code, "along", length, PRINT(code, "at %% %d * %d", lines, each));
    const struct index *position = factor_position(
        code, &factor, attention->batch, which == 1 ? key : along, which == 1 ? along : key);
    struct location location;
    if (locate(code, factor.node, position, &location)) {
        const char *place = index_text(code, location.place);
        emit(code, "%s(%s + %s);", function_of_prefetch(code),
             code_buffer(code, location.buffer, false), place);
    }
    emit(code, "}");
}

/* Before anything waits, the keys and values are on their way. */
static void begin(struct code *code, const struct attention *attention) {
    const struct group *group = code->group;
    code->rereads = true;
    for (size_t i = 0; group->prologue && i < group->prologue->sink_count; i++)
        code_buffer(code, group->prologue->sinks[i].buffer, true);
    code->rereads = false;
    if (!attention_has_margins(group))
        attention_find_keys(code, attention, NULL);
    if (!attention_is_long(group) && !attention_has_margins(group)) {
        prefetch(code, attention, 1);
        prefetch(code, attention, 2);
    }
    body_await_turn(code);
    if (group->prologue)
        map_write_whole(code, group->prologue);
}

static struct outline write_attention(struct code *code, int phase) {
    if (phase > 0)
        return attention_join_parts(code);
    const struct schedule *schedule = &code->schedule;
    struct attention attention = attention_open(code);
    code->spells_constants = true; /* most are those of a head, which the text has anyway */
    const char *swap = function_of_swap(code);
    code_add_function(code,
                      PRINT(code, "#define swap(x, step) as_float(%s(as_uint(x), step))", swap));
    if (keeps_halves(code)) {
        function_of_multiply(code, code->group->anchor->operands[0]->dtype);
        halves_add_type(code);
    }
    code_define(code, "TEAM", schedule->team);
    code_define(code, "TEAMS", WARP / schedule->team);
    code_define(code, "TURNS", turns_of(schedule));
    attention_place(code, &attention, "group");
    begin(code, &attention);
    emit_first(code, "typedef %s real;", type_name(code, GPUFUSE_F32, schedule->lanes));
    emit(code,
         "const int member = item %% TEAM, turn = item %% TURNS;\n"
         "%s own_queries[QUERIES];\nreal sums[QUERIES] = {(real)0};\n"
         "float tops[QUERIES], totals[QUERIES] = {0};",
         keeps_halves(code) ? "uint4" : "real");
    const struct index *depth = declare_vector(code, attention.sizes->depth);
    const struct index *column = declare_vector(code, attention.sizes->n);
    emit(code, EACH_QUERY "\ntops[i] = -INFINITY;");
    emit(code, "own_queries[i] = %s;\n}",
         fetch(code, &attention, 0, declare_query(code, &attention), depth).text);
    if (attention_has_margins(code->group))
        attention_find_keys(code, &attention, NULL);
    emit(code, "for (index first_key = begin + item / 32 * TEAMS * TURNS; first_key < end;\n"
               "     first_key += KEYS) {");
    attend_block(code, &attention, depth, column);
    emit(code, "}");
    finish_queries(code, &attention);
    return attention.outline;
}

/* The vectors and the team, which follow from the heads. */
static struct schedule team_for(const struct group *group) {
    const struct contraction *sizes = group->anchor->contraction;
    int64_t longer = MAX(sizes->depth.at_hand, sizes->n.at_hand);
    int lanes = dtype_is_half(group->anchor->operands[1]->dtype) || longer > 4 * WARP ? 8 : 4;
    return (struct schedule){.lanes = lanes, .team = (int)power_of_two_from(longer / lanes)};
}

bool warps_take_attention(const struct subject *subject) {
    const struct group *group = subject->group;
    return group->prologue || (attention_has_few_queries(group) && group->depth_is_fast[1] &&
                               !group->depth_is_fast[2] &&
                               !(attention_is_long(group) && tensor_cores_take_attention(subject)));
}

static bool fits_attention(const struct subject *subject, const struct schedule *schedule) {
    struct schedule team = team_for(subject->group);
    if (schedule->lanes != team.lanes || schedule->team != team.team || schedule->tile_n ||
        schedule->repeat || !is_power_of_two(schedule->work_group) || schedule->work_group < WARP)
        return false;
    size_t bytes = sizeof(float) * (schedule->work_group / WARP) * schedule->tile_m *
                   (team.team * team.lanes + 2);
    return is_power_of_two(schedule->tile_k) && turns_of(schedule) > 0 &&
           turns_of(schedule) <= MIN(MAX_TURNS, team.team) && schedule->tile_m > 0 &&
           schedule->tile_m <= MAX_QUERIES && bytes <= subject->target->local_bytes &&
           attention_parts_fit(subject, schedule);
}

static struct schedule shaped(const struct subject *subject, int items, int queries, int turns) {
    struct schedule schedule = team_for(subject->group);
    schedule.work_group = subject_work_group(subject, items);
    schedule.tile_m = queries;
    schedule.tile_k = schedule.work_group / schedule.team * MIN(turns, schedule.team);
    return attention_is_long(subject->group) ? attention_split(subject, schedule, 2) : schedule;
}

/* Queries share their keys only once the device is full. They then leave registers for fewer. */
static struct schedule guess_attention(const struct subject *subject) {
    const struct contraction *sizes = subject->group->anchor->contraction;
    int64_t m = size_estimate(sizes->m), rows = m * size_estimate(sizes->batch);
    bool is_full = rows > subject->target->compute_units || attention_is_long(subject->group);
    int queries = is_full ? (int)divide_up(m, divide_up(m, MAX_QUERIES)) : 1;
    return is_full ? shaped(subject, 256, queries, MAX_TURNS)
                   : shaped(subject, 1024, queries, MAX_TURNS / 2);
}

/* A leg that joins parts costs about as much as a block does. So keys are split if they take many
 * blocks, or if that can be done finely and leave compute units to fetch the next leg's weights. */
static struct schedule guess_leg(const struct subject *subject, int items) {
    int queries = guess_attention(subject).tile_m;
    if (queries > 1)
        return shaped(subject, items, queries, MAX_TURNS / 2);
    struct schedule whole = shaped(subject, items, 1, MAX_TURNS);
    struct schedule fine = attention_split(subject, shaped(subject, items, 1, MAX_TURNS / 4), 1);
    int64_t keys = size_estimate(subject->group->anchor->contraction->k);
    int64_t tiles = size_estimate(attention_tile_count(subject->group, &fine));
    if (fine.parts > 1 && 3 * tiles <= 2 * (int64_t)subject->target->compute_units)
        return fine;
    return keys > 3 * (int64_t)whole.tile_k ? attention_split(subject, whole, 1) : whole;
}

static void propose_attention(struct candidates *candidates) {
    static const int work_groups[] = {512, 256, 1024, 128};
    int64_t m = size_estimate(candidates->subject->group->anchor->contraction->m);
    for (int i = 0; i < 4; i++)
        for (int turns = MAX_TURNS; turns >= MAX_TURNS / 2; turns /= 2)
            for (int queries = 1; queries < 2 * m; queries *= 2)
                offer(candidates,
                      shaped(candidates->subject, work_groups[i], (int)MIN(queries, m), turns));
}

const struct kind warp_attention_kind = {.guess = guess_attention,
                                         .guess_leg = guess_leg,
                                         .fits = fits_attention,
                                         .propose = propose_attention,
                                         .bound = attention_bound,
                                         .write = write_attention};
