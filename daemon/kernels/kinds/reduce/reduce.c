/* Reductions, with the pointwise work before, between and after them. Those that need no result of
 * one another share a *pass* along the row. On a GPU, so do the two of a softmax or a variance
 * whose row is too long for registers: see accumulator.h.
 *
 * A member of the row's team takes `repeat` vectors at a time. If that covers the row, the passes
 * are straight code and what one has loaded stays in registers for the next. Otherwise each pass is
 * a loop. A few long rows are split into parts; then each pass is a kernel of its own, which leaves
 * one result for each part in scratch memory. Where a pass takes less time than a launch, there is
 * one kernel instead, whose parts all *repeat* the passes and share out only the work after them.
 *
 * If lanes do not divide their axis, a CPU lets the last vector overlap its neighbour. A GPU needs
 * its vectors aligned, so there the row is *peeled*: the loose elements at its ends go one to a
 * member.
 */
#include "daemon/kernels/kinds/reduce/reduce.h"

#include "daemon/kernels/kinds/reduce/accumulator.h"
#include "daemon/kernels/writer/functions.h"

#include <math.h>

struct reduce {
    struct code *code;
    struct team team;
    bool cached, peeled;
    struct result {
        struct accumulator accumulator; /* its kind, with no values */
        int pass;
        struct size region; /* of scratch memory */
    } * results;
    size_t result_count;
    int pass_count;
    struct size scratch_bytes;
    struct chunk chunks[MAX_CHUNKS], loose;
};

static int passes_before(struct reduce *reduce, const struct node *node) {
    const int *passes = code_recall(reduce->code, node, reduce);
    return passes ? *passes : 0;
}

/* A pivot saves reading the row again, which gains nothing from registers or a CPU's cache. */
static struct result plan_result(struct reduce *reduce, const struct node *node) {
    struct result result = {.accumulator = {.node = node},
                            .pass = passes_before(reduce, node->operands[0]),
                            .region = reduce->scratch_bytes};
    struct deviations deviations = deviations_of(node);
    if (deviations.summand != SUMMAND_OTHER && !reduce->cached &&
        !reduce->code->family->caches_rows &&
        passes_before(reduce, deviations.x) == result.pass - 1) {
        result.accumulator.deviations = deviations;
        result.pass--;
    }
    return result;
}

static void order_passes(struct reduce *reduce) {
    struct code *code = reduce->code;
    const struct group *group = code->group;
    int *passes = NEW_ARRAY(code->arena, int, group->node_count);
    for (size_t i = group->node_count; i-- > 0;) {
        const struct node *node = group->nodes[i];
        for (int j = 0; j < node->operand_count; j++)
            passes[i] = MAX(passes[i], passes_before(reduce, node->operands[j]));
        if (node->primitive == NODE_REDUCE) {
            struct result result = plan_result(reduce, node);
            APPEND(code->arena, reduce->results, reduce->result_count, result);
            reduce->scratch_bytes =
                PLUS(reduce->scratch_bytes, accumulator_scratch_bytes(code, &result.accumulator));
            passes[i] = result.pass + 1;
            reduce->pass_count = MAX(reduce->pass_count, passes[i]);
        }
        code_remember(code, node, reduce, &passes[i]);
    }
}

/* Leaves out the lanes that belong to the vector before. */
static void overlap_chunk(struct reduce *reduce, struct chunk *chunk, const struct index *vector) {
    struct code *code = reduce->code;
    struct ragged_vector overlap = team_ragged_vector(code, vector);
    struct value is_fresh =
        COMPUTE(code, AT_MOST, index_value(code, overlap.fresh), index_value(code, overlap.place));
    chunk->position = team_position(code, &reduce->team, overlap.lanes);
    chunk->inside = chunk->inside.text ? COMPUTE(code, AND, chunk->inside, is_fresh) : is_fresh;
}

/* As a row and a column, for operands that have only one of the two; yet known to be aligned. */
static struct chunk peeled_chunk(struct reduce *reduce, const char *vector) {
    struct code *code = reduce->code;
    int lanes = code->schedule.lanes;
    const struct team *team = &reduce->team;
    const char *name = code_name(code, "column");
    emit(code, "const index %s = (first_vector + min((index)%s, length - 1)) * LANES - row_start;",
         name, vector);
    const struct index *start = team_position(code, team, index_constant(code, 0));
    const struct index *first =
        index_completing(code, name, MINUS(team->reduction->length, lanes - 1), start, lanes);
    const struct index *column =
        index_scale_add(code, first, 1, index_lanes(code, index_constant(code, 0), lanes));
    return (struct chunk){.position = team_position(code, team, column),
                          .inside = value_define(code, GPUFUSE_BOOL, 1, "-(%s < end)", vector)};
}

/* A vector past the end reads the last one again, and counts for nothing. */
static void declare_chunks(struct reduce *reduce, const char *start, int count) {
    struct code *code = reduce->code;
    const struct schedule *schedule = &code->schedule;
    const struct team *team = &reduce->team;
    int64_t stride = (int64_t)schedule->team * schedule->repeat * schedule->parts;
    for (int i = 0; i < count; i++) {
        const char *vector = i ? PRINT(code, "(%s + %d * team)", start, i) : start;
        if (reduce->peeled) {
            reduce->chunks[i] = peeled_chunk(reduce, vector);
            continue;
        }
        bool within = reduce->cached ? SURELY_AT_MOST((i + 1) * schedule->team, team->length)
                                     : SURELY_DIVIDES(stride, team->length);
        struct chunk chunk = {0};
        if (!within || !team_is_fixed(code)) {
            chunk.inside = value_define(code, GPUFUSE_BOOL, 1, "-(%s < end)", vector);
            vector = PRINT(code, "min((index)%s, length - 1)", vector);
        }
        const struct index *column = index_declare(code, "column", team->length, vector);
        int lanes = team->across ? 1 : schedule->lanes;
        if (rows_are_ragged(code->group, lanes))
            overlap_chunk(reduce, &chunk, column);
        else
            chunk.position = team_position(code, team, index_lanes(code, column, lanes));
        reduce->chunks[i] = chunk;
    }
}

/* One for each result; those of other passes have no node. */
static const struct accumulator *start_accumulators(struct reduce *reduce, int pass,
                                                    const char *stem, int lanes) {
    struct accumulator *accumulators =
        NEW_ARRAY(reduce->code->arena, struct accumulator, reduce->result_count);
    for (size_t i = 0; i < reduce->result_count; i++)
        if (reduce->results[i].pass == pass)
            accumulators[i] =
                accumulator_start(reduce->code, reduce->results[i].accumulator, stem, lanes);
    return accumulators;
}

static void add_chunks(struct reduce *reduce, const struct accumulator *accumulators,
                       const struct chunk *chunks, int count) {
    for (size_t i = 0; i < reduce->result_count; i++)
        if (accumulators[i].node)
            accumulator_add_chunks(reduce->code, &reduce->team, &accumulators[i], chunks, count);
}

static void walk_stretch(struct reduce *reduce, const struct accumulator *accumulators,
                         const char *from, const char *to) {
    emit(reduce->code, "for (index at = %s; at < %s; at += REPEAT * team) {", from, to);
    declare_chunks(reduce, "at", reduce->code->schedule.repeat);
    add_chunks(reduce, accumulators, reduce->chunks, reduce->code->schedule.repeat);
    emit(reduce->code, "}");
}

static bool are_extremes(const struct reduce *reduce, const struct accumulator *accumulators) {
    for (size_t i = 0; i < reduce->result_count; i++)
        if (accumulators[i].node && !accumulator_is_extreme(&accumulators[i]))
            return false;
    return true;
}

/* A long sum is added in stretches, so that its error grows with the root of its length. */
static const struct accumulator *walk_row(struct reduce *reduce, int pass) {
    struct code *code = reduce->code;
    const struct accumulator *accumulators =
        start_accumulators(reduce, pass, "sum", code->schedule.lanes);
    if (reduce->peeled)
        add_chunks(reduce, accumulators, &reduce->loose, 1);
    if (reduce->cached) {
        add_chunks(reduce, accumulators, reduce->chunks, code->schedule.repeat);
        return accumulators;
    }
    if (are_extremes(reduce, accumulators)) {
        walk_stretch(reduce, accumulators, "begin + member", "end");
        return accumulators;
    }
    emit(code, "for (index from = begin + member; from < end; from += stretch) {");
    const struct accumulator *sums =
        start_accumulators(reduce, pass, "stretch_sum", code->schedule.lanes);
    walk_stretch(reduce, sums, "from", "min(from + stretch, end)");
    for (size_t i = 0; i < reduce->result_count; i++)
        if (accumulators[i].node)
            accumulator_add(code, &reduce->team, &accumulators[i], sums[i]);
    emit(code, "}");
    return accumulators;
}

static const struct index *part_position(struct reduce *reduce, const char *part) {
    struct code *code = reduce->code;
    return index_scale_add(code, index_variable(code, part, code->schedule.parts, 1),
                           reduce->team.reduction->row_count, reduce->team.row);
}

static const struct accumulator *walk_parts(struct reduce *reduce, int pass) {
    struct code *code = reduce->code;
    const struct accumulator *accumulators =
        start_accumulators(reduce, pass, "sum", (int)reduce->team.row->lanes);
    emit(code, "for (index other = member; other < parts; other += team) {");
    const struct index *position = part_position(reduce, "other");
    for (size_t i = 0; i < reduce->result_count; i++)
        if (accumulators[i].node)
            accumulator_add(
                code, &reduce->team, &accumulators[i],
                accumulator_load(code, accumulators[i], reduce->results[i].region, position));
    emit(code, "}");
    return accumulators;
}

static void store_part(struct reduce *reduce, const struct accumulator *accumulators) {
    struct code *code = reduce->code;
    for (size_t i = 0; i < reduce->result_count; i++) {
        if (!accumulators[i].node)
            continue;
        struct accumulator part = accumulator_combine(code, &reduce->team, accumulators[i]);
        emit(code, "if (has_row && member == 0) {");
        accumulator_store(code, part, reduce->results[i].region, part_position(reduce, "part"));
        emit(code, "}");
    }
}

static void finish_pass(struct reduce *reduce, const struct accumulator *accumulators) {
    for (size_t i = 0; i < reduce->result_count; i++)
        if (accumulators[i].node)
            supply(reduce->code, accumulators[i].node, reduce->team.row,
                   accumulator_finish(reduce->code, &reduce->team, accumulators[i]));
}

static bool has_sinks(const struct group *group, struct size count) {
    for (size_t i = 0; i < group->sink_count; i++)
        if (SAME(group->sinks[i].node->count, count))
            return true;
    return false;
}

static void store_chunk(struct code *code, struct size count, struct chunk chunk) {
    const char *inside = chunk.inside.text;
    emit(code, "if (has_row%s) {",
         inside ? PRINT(code, " && %s(%s)",
                        function_of_builtin(code, "any", GPUFUSE_I32, chunk.inside.lanes), inside)
                : "");
    sinks_store(code, count, chunk.position);
    emit(code, "}");
}

static void store_elements(struct reduce *reduce, struct size count) {
    struct code *code = reduce->code;
    if (reduce->peeled)
        store_chunk(code, count, reduce->loose);
    bool is_shared = parts_repeat_passes(&code->schedule);
    int chunks = is_shared ? 1 : code->schedule.repeat;
    if (!reduce->cached) {
        emit(code, is_shared
                       ? "for (index at = part * team + member; at < end; at += parts * team) {"
                       : "for (index at = begin + member; at < end; at += REPEAT * team) {");
        declare_chunks(reduce, "at", chunks);
    }
    for (int i = 0; i < chunks; i++)
        sinks_compute(code, count, reduce->chunks[i].position);
    for (int i = 0; i < chunks; i++)
        store_chunk(code, count, reduce->chunks[i]);
    if (!reduce->cached)
        emit(code, "}");
}

/* Declares `first_vector` and `length`, the aligned vectors within the row. */
static void peel_row(struct reduce *reduce) {
    struct code *code = reduce->code;
    struct size count = code->group->anchor->operands[0]->count;
    code_bound_size(code, count, INT32_MAX / 2);
    code_rely_on(code, 2 * code->schedule.lanes, reduce->team.reduction->length);
    code_declare_size(code, "elements", reduce->team.reduction->length);
    emit(code, "const index row_start = row * elements, row_end = row_start + elements;\n"
               "const index first_vector = (row_start + LANES - 1) / LANES;\n"
               "const index length = row_end / LANES - first_vector;\n"
               "const bool in_front = row_start + member < first_vector * LANES;\n"
               "const index loose = row_start + member + (in_front ? 0 : length * LANES);");
    reduce->loose.position = index_declare(code, "position", count, "min(loose, row_end - 1)");
    reduce->loose.inside = value_define(code, GPUFUSE_BOOL, 1, "-(part == 0 && loose < row_end)");
}

static void declare_bounds(struct reduce *reduce) {
    struct code *code = reduce->code;
    const struct schedule *schedule = &code->schedule;
    int parts = parts_repeat_passes(schedule) ? 1 : schedule->parts;
    struct size span = OVER_UP(reduce->team.length, parts);
    int64_t stride = schedule->team * schedule->repeat;
    code_define(code, "LANES", schedule->lanes);
    code_define(code, "REPEAT", schedule->repeat);
    if (reduce->peeled)
        peel_row(reduce);
    else
        code_declare_size(code, "length", reduce->team.length);
    code_bound_size(code, reduce->team.reduction->length, INT32_MAX / 2);
    if (schedule->parts > 1)
        code_declare_size(code, "parts", schedule->parts);
    if (parts > 1) {
        code_declare_size(code, "span", span);
        emit(code, "const index begin = part * span, end = min(begin + span, length);");
    } else {
        emit(code, "const index begin = 0, end = length;");
    }
    if (reduce->cached)
        declare_chunks(reduce, "member", schedule->repeat);
    else
        code_declare_size(
            code, "stretch",
            stride *
                MAX((int64_t)sqrt((double)size_estimate(span) / stride / schedule->repeat), 8));
}

/* If the general kernel with vectors loops over short rows too, that saves two builds. */
static bool keeps_row_in_registers(const struct code *code, const struct team *team) {
    const struct schedule *schedule = &code->schedule;
    if (code->family->prefers_loops && code->tier == TIER_GENERAL && schedule->lanes > 1)
        return false;
    return schedule->parts == 1 &&
           CAN_ASSUME_AT_MOST(team->length, schedule->team * schedule->repeat);
}

struct outline reduce_write(struct code *code, int phase) {
    const struct schedule *schedule = &code->schedule;
    struct reduce reduce = {.code = code, .team = team_declare(code)};
    bool split = schedule->parts > 1 && !parts_repeat_passes(schedule);
    reduce.cached = keeps_row_in_registers(code, &reduce.team);
    reduce.peeled =
        rows_are_ragged(code->group, schedule->lanes) && !code->family->unaligned_vectors;
    order_passes(&reduce);
    declare_bounds(&reduce);

    struct outline outline = {.work_groups = TIMES(reduce.team.blocks, schedule->parts),
                              .more = split && phase < reduce.pass_count,
                              .scratch_bytes = split ? reduce.scratch_bytes : SIZE(0)};
    for (int pass = 0; pass < (split ? phase : reduce.pass_count); pass++)
        finish_pass(&reduce, split ? walk_parts(&reduce, pass) : walk_row(&reduce, pass));
    if (outline.more) {
        store_part(&reduce, walk_row(&reduce, phase));
        return outline;
    }

    const struct node *anchor = code->group->anchor;
    if (has_sinks(code->group, anchor->operands[0]->count))
        store_elements(&reduce, anchor->operands[0]->count);
    else
        outline.work_groups = reduce.team.blocks;
    if (has_sinks(code->group, anchor->count)) {
        emit(code, "if (has_row && member + part == 0) {");
        sinks_store(code, anchor->count, reduce.team.row);
        emit(code, "}");
    }
    return outline;
}
