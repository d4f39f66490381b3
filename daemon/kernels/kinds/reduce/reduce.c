/* Reductions, with the pointwise work before, between and after them. Those that need no result of
 * one another share a *pass* along the row. On a GPU, so do the two of a softmax or a variance
 * whose row is too long for registers: see total.h.
 *
 * A member of the row's team takes `repeat` vectors at a time. If that covers the row, the passes
 * are straight code and what one has loaded stays in registers for the next. Otherwise each pass is
 * a loop. A few long rows are split into parts; then each pass is a kernel of its own, which leaves
 * one result for each part in scratch memory.
 *
 * If lanes do not divide a row, a CPU lets the last vector overlap its neighbour. A GPU needs its
 * vectors aligned, so there the row is *peeled*: the loose elements at its ends go one to a member.
 */
#include "daemon/kernels/kinds/reduce/accumulator.h"

#include <math.h>

#define MAX_REPEAT 64
#define MAX_WRITTEN_SIZE 1024 /* nodes, over all the repeats */
#define MAX_PARTS 2048
#define MAX_SCRATCH_BYTES (1 << 28)
#define LONG_ROW 64 /* vectors */

struct reduce {
    struct code *code;
    struct team team;
    bool cached, peeled;
    struct result {
        struct total total; /* its kind, with no values */
        int pass;
        int64_t region; /* of scratch memory */
    } * results;
    size_t result_count;
    int pass_count;
    int64_t scratch_bytes;
    struct chunk chunks[MAX_REPEAT], loose;
};

static bool is_ragged(const struct group *group, int lanes) {
    return team_lane_extent(group) % lanes != 0;
}

static int passes_before(struct reduce *reduce, const struct node *node) {
    const int *passes = code_recall(reduce->code, node, reduce);
    return passes ? *passes : 0;
}

/* A pivot saves reading the row again, which gains nothing from registers or a CPU's cache. */
static struct result plan_result(struct reduce *reduce, const struct node *node) {
    struct result result = {
        {node}, passes_before(reduce, node->operands[0]), reduce->scratch_bytes};
    struct deviations deviations = deviations_of(node);
    if (deviations.summand != SUMMAND_OTHER && !reduce->cached &&
        !target_is_cpu(reduce->code->target) &&
        passes_before(reduce, deviations.x) == result.pass - 1) {
        result.total.deviations = deviations;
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
            reduce->scratch_bytes += total_scratch_bytes(code, &result.total);
            passes[i] = result.pass + 1;
            reduce->pass_count = MAX(reduce->pass_count, passes[i]);
        }
        code_remember(code, node, reduce, &passes[i]);
    }
}

/* The last vector of a row that lanes do not divide overlaps the one before it. */
static struct chunk ragged_chunk(struct reduce *reduce, const char *vector) {
    struct code *code = reduce->code;
    int lanes = code->schedule.lanes;
    int64_t length = reduce->team.reduction->length;
    const char *last = code_size(code, "last", length - lanes);
    const struct index *first = index_declare(code, "column", length - lanes + 1,
                                              PRINT(code, "min(%s * LANES, %s)", vector, last));
    const struct index *column =
        index_scale_add(code, first, 1, index_lanes(code, index_constant(code, 0), lanes));
    struct value fresh = value_define(code, code_index_dtype(code), 1,
                                      "%s < end ? %s * LANES : length * LANES", vector, vector);
    return (struct chunk){team_position(code, &reduce->team, column),
                          COMPUTE(code, AT_MOST, fresh, index_value(code, column))};
}

static struct chunk peeled_chunk(struct reduce *reduce, const char *vector) {
    struct code *code = reduce->code;
    int lanes = code->schedule.lanes;
    const struct index *whole =
        index_declare(code, "vector", code->group->anchor->operands[0]->count / lanes,
                      PRINT(code, "first_vector + min((index)%s, length - 1)", vector));
    return (struct chunk){index_lanes(code, whole, lanes),
                          value_define(code, GPUFUSE_BOOL, 1, "-(%s < end)", vector)};
}

/* A vector past the end reads the last one again, and counts for nothing. */
static void declare_chunks(struct reduce *reduce, const char *start) {
    struct code *code = reduce->code;
    const struct schedule *schedule = &code->schedule;
    const struct team *team = &reduce->team;
    int64_t stride = (int64_t)schedule->team * schedule->repeat * schedule->parts;
    for (int i = 0; i < schedule->repeat; i++) {
        const char *vector = i ? PRINT(code, "(%s + %d * team)", start, i) : start;
        if (is_ragged(code->group, schedule->lanes)) {
            reduce->chunks[i] = (reduce->peeled ? peeled_chunk : ragged_chunk)(reduce, vector);
            continue;
        }
        bool within =
            reduce->cached ? (i + 1) * schedule->team <= team->length : team->length % stride == 0;
        struct chunk chunk = {0};
        if (!within || code->tier == TIER_GENERAL) {
            chunk.inside = value_define(code, GPUFUSE_BOOL, 1, "-(%s < end)", vector);
            vector = PRINT(code, "min((index)%s, length - 1)", vector);
        }
        const struct index *column = index_declare(code, "column", team->length, vector);
        chunk.position = team_position(
            code, team, index_lanes(code, column, team->across ? 1 : schedule->lanes));
        reduce->chunks[i] = chunk;
    }
}

/* One for each result; those of other passes have no node. */
static const struct total *start_totals(struct reduce *reduce, int pass, const char *stem,
                                        int lanes) {
    struct total *totals = NEW_ARRAY(reduce->code->arena, struct total, reduce->result_count);
    for (size_t i = 0; i < reduce->result_count; i++)
        if (reduce->results[i].pass == pass)
            totals[i] = total_start(reduce->code, reduce->results[i].total, stem, lanes);
    return totals;
}

static void add_chunks(struct reduce *reduce, const struct total *totals,
                       const struct chunk *chunks, int count) {
    for (size_t i = 0; i < reduce->result_count; i++)
        if (totals[i].node)
            total_add_chunks(reduce->code, &reduce->team, &totals[i], chunks, count);
}

/* A long sum is added in stretches, so that its error grows with the root of its length. */
static const struct total *walk_row(struct reduce *reduce, int pass) {
    struct code *code = reduce->code;
    const struct total *totals = start_totals(reduce, pass, "sum", code->schedule.lanes);
    if (reduce->peeled)
        add_chunks(reduce, totals, &reduce->loose, 1);
    if (reduce->cached) {
        add_chunks(reduce, totals, reduce->chunks, code->schedule.repeat);
        return totals;
    }
    emit(code, "for (index from = begin + member; from < end; from += stretch) {");
    const struct total *sums = start_totals(reduce, pass, "stretch_sum", code->schedule.lanes);
    emit(code, "for (index at = from; at < min(from + stretch, end); at += REPEAT * team) {");
    declare_chunks(reduce, "at");
    add_chunks(reduce, sums, reduce->chunks, code->schedule.repeat);
    emit(code, "}");
    for (size_t i = 0; i < reduce->result_count; i++)
        if (totals[i].node)
            total_add(code, &reduce->team, &totals[i], sums[i]);
    emit(code, "}");
    return totals;
}

static const struct index *part_position(struct reduce *reduce, const char *part) {
    struct code *code = reduce->code;
    return index_scale_add(code, index_variable(code, part, code->schedule.parts, 1),
                           reduce->team.reduction->row_count, reduce->team.row);
}

static const struct total *walk_parts(struct reduce *reduce, int pass) {
    struct code *code = reduce->code;
    const struct total *totals = start_totals(reduce, pass, "sum", (int)reduce->team.row->lanes);
    emit(code, "for (index other = member; other < parts; other += team) {");
    const struct index *position = part_position(reduce, "other");
    for (size_t i = 0; i < reduce->result_count; i++)
        if (totals[i].node)
            total_add(code, &reduce->team, &totals[i],
                      total_load(code, totals[i], reduce->results[i].region, position));
    emit(code, "}");
    return totals;
}

static void store_part(struct reduce *reduce, const struct total *totals) {
    struct code *code = reduce->code;
    for (size_t i = 0; i < reduce->result_count; i++) {
        if (!totals[i].node)
            continue;
        struct total part = total_combine(code, &reduce->team, totals[i]);
        emit(code, "if (has_row && member == 0) {");
        total_store(code, part, reduce->results[i].region, part_position(reduce, "part"));
        emit(code, "}");
    }
}

static void finish_pass(struct reduce *reduce, const struct total *totals) {
    for (size_t i = 0; i < reduce->result_count; i++)
        if (totals[i].node)
            supply(reduce->code, totals[i].node, reduce->team.row,
                   total_finish(reduce->code, &reduce->team, totals[i]));
}

static bool has_sinks(const struct group *group, int64_t count) {
    for (size_t i = 0; i < group->sink_count; i++)
        if (group->sinks[i].node->count == count)
            return true;
    return false;
}

static void store_chunk(struct code *code, int64_t count, struct chunk chunk) {
    const char *inside = chunk.inside.text;
    emit(code, "if (has_row%s) {", inside ? PRINT(code, " && any(%s)", inside) : "");
    sinks_store(code, count, chunk.position);
    emit(code, "}");
}

static void store_elements(struct reduce *reduce, int64_t count) {
    struct code *code = reduce->code;
    if (reduce->peeled)
        store_chunk(code, count, reduce->loose);
    if (!reduce->cached) {
        emit(code, "for (index at = begin + member; at < end; at += REPEAT * team) {");
        declare_chunks(reduce, "at");
    }
    for (int i = 0; i < code->schedule.repeat; i++)
        sinks_compute(code, count, reduce->chunks[i].position);
    for (int i = 0; i < code->schedule.repeat; i++)
        store_chunk(code, count, reduce->chunks[i]);
    if (!reduce->cached)
        emit(code, "}");
}

/* Declares `first_vector` and `length`, the aligned vectors within the row. */
static void peel_row(struct reduce *reduce) {
    struct code *code = reduce->code;
    int64_t count = code->group->anchor->operands[0]->count;
    code->overflowed |= count > INT32_MAX / 2;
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
    int64_t span = divide_up(reduce->team.length, schedule->parts);
    int64_t stride = schedule->team * schedule->repeat;
    code_define(code, "LANES", schedule->lanes);
    code_define(code, "REPEAT", schedule->repeat);
    if (reduce->peeled)
        peel_row(reduce);
    else
        code_declare_size(code, "length", reduce->team.length);
    code->overflowed |= reduce->team.reduction->length > INT32_MAX / 2;
    if (schedule->parts > 1) {
        code_declare_size(code, "parts", schedule->parts);
        code_declare_size(code, "span", span);
        emit(code, "const index begin = part * span, end = min(begin + span, length);");
    } else {
        emit(code, "const index begin = 0, end = length;");
    }
    if (reduce->cached)
        declare_chunks(reduce, "member");
    else
        code_declare_size(code, "stretch",
                          stride * MAX((int64_t)sqrt((double)span / stride / schedule->repeat), 8));
}

/* On a CPU, the general kernel with vectors loops over short rows too: that saves two builds. */
static bool keeps_row_in_registers(const struct code *code, const struct team *team) {
    const struct schedule *schedule = &code->schedule;
    if (target_is_cpu(code->target) && code->tier == TIER_GENERAL && schedule->lanes > 1)
        return false;
    return schedule->parts == 1 && schedule->team * schedule->repeat >= team->length;
}

static struct launch write_reduce(struct code *code, int step) {
    const struct schedule *schedule = &code->schedule;
    struct reduce reduce = {.code = code, .team = team_declare(code)};
    bool split = schedule->parts > 1;
    reduce.cached = keeps_row_in_registers(code, &reduce.team);
    reduce.peeled = is_ragged(code->group, schedule->lanes) && !target_is_cpu(code->target);
    order_passes(&reduce);
    declare_bounds(&reduce);

    struct launch launch = {reduce.team.blocks * schedule->parts, split && step < reduce.pass_count,
                            split ? reduce.scratch_bytes : 0};
    for (int pass = 0; pass < (split ? step : reduce.pass_count); pass++)
        finish_pass(&reduce, split ? walk_parts(&reduce, pass) : walk_row(&reduce, pass));
    if (launch.more) {
        store_part(&reduce, walk_row(&reduce, step));
        return launch;
    }

    const struct node *anchor = code->group->anchor;
    if (has_sinks(code->group, anchor->operands[0]->count))
        store_elements(&reduce, anchor->operands[0]->count);
    else
        launch.groups = reduce.team.blocks;
    if (has_sinks(code->group, anchor->count)) {
        emit(code, "if (has_row && member + part == 0) {");
        sinks_store(code, anchor->count, reduce.team.row);
        emit(code, "}");
    }
    return launch;
}

/* Whether a row is one run in memory, and longer than this. */
static bool rows_run_past(const struct group *group, int64_t length) {
    const struct reduction *reduction = group->anchor->reduction;
    return reduction->columns.shape.rank == 1 && reduction->columns.strides[0] == 1 &&
           reduction->length > length;
}

static bool lanes_fit(const struct subject *subject, const struct schedule *schedule) {
    int lanes = schedule->lanes;
    if (!is_ragged(subject->group, lanes))
        return true;
    if (target_is_cpu(subject->target))
        return rows_run_past(subject->group, lanes);
    return rows_run_past(subject->group, 2 * lanes) && schedule->team >= 2 * lanes;
}

static int most_parts(const struct group *group) {
    return (int)MAX(MIN(MAX_SCRATCH_BYTES / 8 / group->anchor->count, MAX_PARTS), 1);
}

static int most_repeats(const struct group *group) {
    return MAX(MIN(MAX_WRITTEN_SIZE / group->size, MAX_REPEAT), 1);
}

static bool reduce_fits(const struct subject *subject, const struct schedule *schedule) {
    return team_fits(subject, schedule) && lanes_fit(subject, schedule) && schedule->repeat > 0 &&
           schedule->repeat <= most_repeats(subject->group) && schedule->parts > 0 &&
           schedule->parts <= most_parts(subject->group);
}

/* Splits rows until there are `groups` work-groups, while each member has enough left to do. */
static struct schedule split_for(const struct subject *subject, struct schedule schedule,
                                 int64_t groups, int least_steps) {
    struct team team = team_measure(subject->group, &schedule);
    int64_t steps = team.length / ((int64_t)schedule.team * schedule.repeat);
    int64_t parts = MIN(MIN(groups / team.blocks, steps / least_steps), most_parts(subject->group));
    schedule.parts = parts >= 4 || (parts > 1 && steps > 64) ? (int)parts : 1;
    return schedule;
}

/* Going across, a work-group sweeps a band of few rows of the tensor, so that it reads in order. */
static struct schedule guess_for_cpu(const struct subject *subject, struct schedule schedule) {
    schedule.group = schedule.team = 1;
    struct team team = team_measure(subject->group, &schedule);
    if (team.row_vectors < 256)
        return split_for(subject, schedule, 4 * subject->target->compute_units, 1024);
    schedule.group = subject_group(subject, team.across ? 256 : 16);
    return team.across ? split_for(subject, schedule, INT32_MAX, 4) : schedule;
}

/* Each choice here is one more general kernel to build, so there are few. */
static int guess_lanes(const struct subject *subject) {
    int lanes = subject_lanes(subject);
    if (!is_ragged(subject->group, lanes))
        return team_lane_extent(subject->group) > lanes ? lanes : 1;
    if (target_is_cpu(subject->target))
        return rows_run_past(subject->group, lanes) ? lanes : 1;
    bool peels = rows_run_past(subject->group, LONG_ROW * lanes) &&
                 subject->target->max_group_size >= 2 * lanes;
    return peels ? lanes : 1;
}

static struct schedule guess_reduce(const struct subject *subject) {
    int lanes = guess_lanes(subject);
    struct schedule schedule = {subject_group(subject, 256), lanes,
                                MIN(lanes > 1 ? 4 : 8, most_repeats(subject->group)), 1,
                                .parts = 1};
    if (target_is_cpu(subject->target))
        return guess_for_cpu(subject, schedule);

    struct team team = team_measure(subject->group, &schedule);
    int64_t members = power_of_two_from(divide_up(team.length, schedule.repeat));
    int64_t enough = (int64_t)subject->target->compute_units * 8, neighbours = 1;
    if (team.across)
        neighbours = MIN(power_of_two_from(team.row_vectors), team.blocks >= enough ? 256 : 32);
    schedule.team = (int)MAX(MIN(members, schedule.group / neighbours), 1);
    return split_for(subject, schedule, enough, 2);
}

/* With a team of this size: the row in registers if it fits there, else in a loop. */
static void propose_team(struct candidates *candidates, int group, int lanes, int members) {
    const struct subject *subject = candidates->subject;
    struct schedule schedule = {MAX(group, members), lanes, 1, members, .parts = 1};
    if (!lanes_fit(subject, &schedule))
        return;
    int64_t repeat = divide_up(team_measure(subject->group, &schedule).length, members);
    schedule.repeat = repeat * lanes <= 64 ? (int)repeat : candidates->first.repeat;
    if (repeat * lanes <= 64)
        offer(candidates, schedule);
    else
        offer(candidates, split_for(subject, schedule, 8 * subject->target->compute_units, 2));
}

static void propose_reduce(struct candidates *candidates) {
    static const int shifts[] = {0, 1, -1, -2, 2};
    struct schedule first = candidates->first, other = first;
    int dividing = dividing_lanes(team_lane_extent(candidates->subject->group),
                                  subject_lanes(candidates->subject));
    int widest = MAX(dividing, first.lanes);
    if (dividing < widest) /* unpeeled, the row may fit in the registers of a large team */
        propose_team(candidates, 1024, dividing, MIN(8 * first.team, 1024));
    for (int i = 0; i < 5 && !target_is_cpu(candidates->subject->target); i++)
        propose_team(candidates, 128, widest, MAX(first.team << 2 >> (2 - shifts[i]), 1));
    for (other.parts = 4 * first.parts; other.parts >= MAX(first.parts / 4, 1); other.parts /= 2)
        offer(candidates, other);
    for (other = first, other.repeat = 2; other.repeat <= 16; other.repeat *= 2)
        offer(candidates, other);
    for (int lanes = 2 * widest; lanes >= MAX(widest / 2, 1); lanes /= 2)
        for (int group = 256; group <= 512; group *= 2)
            for (int i = 0; i < 5; i++)
                propose_team(candidates, group, lanes, MAX(first.team << 2 >> (2 - shifts[i]), 1));
}

const struct kind reduce_kind = {guess_reduce, reduce_fits, propose_reduce, write_reduce};
