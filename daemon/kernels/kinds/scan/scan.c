/* Running sums. A team goes along its row in turns. In each, a member sums a run of `repeat`
 * vectors, the members' totals are scanned in local memory, and what came before is added. That is
 * kept in two sums, of whole stretches and of the current one, so that a long row stays accurate.
 *
 * Few rows, or long ones, are split into parts. A first kernel leaves the total of each part in
 * scratch memory, and the second starts each part from the sum of those before it. That reads the
 * operand twice, but no work-group waits for another, and the order of additions is fixed.
 *
 * Places along a row count in the order of summing, so from its end if the scan is reversed.
 * Elements that make no whole vector come last, and are left to one work-item. */
#include "daemon/kernels/kinds/reduce/team.h"

#include <math.h>

#define MAX_REPEAT 16
#define MAX_WRITTEN_SIZE 1024 /* nodes, over all the repeats */
#define MAX_PARTS 4096
#define MAX_SCRATCH_BYTES (1 << 28)
#define LEAST_STRETCH 16 /* turns */

/* A work-group cannot be interrupted, so rows are split until it does no more than this. */
#define MAX_WORK_GROUP_WORK (1 << 25)
#define MAX_TURNS 2048
#define MAX_LONE_TURNS 8192 /* they have no barriers */

struct scan {
    struct code *code;
    const struct node *node;
    struct team team;
    int row_lanes;              /* those of a vector that lie along one row */
    struct size vectors, loose; /* of a row: whole vectors, and the elements left over */
    struct size parts;
    struct value zero;
};

/* A loop over `at`, which adds to `current`. The sum so far is `whole` and that. */
struct walk {
    struct value whole, current;
};

static struct walk walk_open(struct scan *scan, struct value whole, const char *begin,
                             const char *end, const char *stride, const char *stretch) {
    struct code *code = scan->code;
    emit(code, "for (index from = %s; from < %s; from += %s) {", begin, end, stretch);
    struct value current = value_variable(code, "current", scan->zero, whole.lanes);
    emit(code, "for (index at = from; at < min(from + %s, %s); at += %s) {", stretch, end, stride);
    return (struct walk){.whole = whole, .current = current};
}

/* Each turn of the loop adds `more`. */
static void walk_close(struct code *code, struct walk walk, struct value more) {
    value_assign(code, walk.current, COMPUTE(code, ADD, walk.current, more));
    emit(code, "}");
    value_assign(code, walk.whole, COMPUTE(code, ADD, walk.whole, walk.current));
    emit(code, "}");
}

/* The positions of `lanes` elements of a row, from place `first` on, in their order in memory. */
static const struct index *position_of(struct scan *scan, const struct index *first, int lanes) {
    struct code *code = scan->code;
    const struct reduction *reduction = scan->node->reduction;
    if (reduction->reverse)
        first =
            index_scale_add(code, first, -1, index_constant(code, MINUS(reduction->length, lanes)));
    const struct index *spread = index_lanes(code, index_constant(code, 0), lanes);
    return team_position(code, &scan->team, index_scale_add(code, first, 1, spread));
}

static const struct index *declare_vector(struct scan *scan, const char *text) {
    struct code *code = scan->code;
    const struct index *vector = index_declare(code, "column", scan->vectors, text);
    const struct index *first =
        index_scale_add(code, vector, scan->row_lanes, index_constant(code, 0));
    return position_of(scan, first, scan->row_lanes);
}

static const struct index *part_position(struct scan *scan, const char *part) {
    struct code *code = scan->code;
    return index_scale_add(code, index_variable(code, part, scan->parts, 1),
                           scan->node->reduction->row_count, scan->team.row);
}

/* Every part but the last is whole turns, and no other's total is needed. */
static void write_part_total(struct scan *scan) {
    struct code *code = scan->code;
    struct value whole = value_variable(code, "whole", scan->zero, code->schedule.lanes);
    struct walk walk = walk_open(scan, whole, "begin + member", "end", "REPEAT * team", "stretch");
    struct value sum = scan->zero;
    for (int i = 0; i < code->schedule.repeat; i++) {
        const struct index *position = declare_vector(scan, PRINT(code, "at + %d * team", i));
        sum = COMPUTE(code, ADD, sum, evaluate(code, scan->node->operands[0], position));
    }
    walk_close(code, walk, sum);
    struct value total = team_combine(code, &scan->team, SCALAR_ADD, whole);
    emit(code, "if (has_row && member == 0) {");
    scratch_store(code, SIZE(0), part_position(scan, "part"), total);
    emit(code, "}");
}

static struct value sum_earlier_parts(struct scan *scan) {
    struct code *code = scan->code;
    struct value carry = value_variable(code, "carry", scan->zero, (int)scan->team.row->lanes);
    struct walk walk = walk_open(scan, carry, "member", "part", "team", "64 * team");
    walk_close(code, walk,
               scratch_load(code, SIZE(0), scan->node->dtype, part_position(scan, "at")));
    return team_combine(code, &scan->team, SCALAR_ADD, carry);
}

/* Moves the lanes so many places on along their row, with zeros in behind. */
static struct value shift_lanes(struct scan *scan, struct value value, int places) {
    struct code *code = scan->code;
    const char *parts[MAX_LANES];
    if (places >= scan->row_lanes)
        return scan->zero;
    for (int lane = 0; lane < scan->row_lanes; lane++) {
        int from = scan->node->reduction->reverse ? lane + places : lane - places;
        parts[lane] =
            (from >= 0 && from < scan->row_lanes ? value_part(code, value, from, 1) : scan->zero)
                .text;
    }
    const char *type = type_name(code, value.dtype, scan->row_lanes);
    return value_define(code, value.dtype, scan->row_lanes, "%s",
                        vector_text(code, type, parts, scan->row_lanes));
}

/* Adds a vector to `total`, and returns the results for its lanes. */
static struct value scan_vector(struct scan *scan, struct value sums, const char *inside,
                                struct value *total) {
    struct code *code = scan->code;
    const struct reduction *reduction = scan->node->reduction;
    struct value before = *total;
    sums.dtype = scan->node->dtype;
    for (int places = 1; places < scan->row_lanes; places *= 2)
        sums = COMPUTE(code, ADD, sums, shift_lanes(scan, sums, places));
    struct value last = sums;
    if (scan->row_lanes > 1)
        last = value_part(code, sums, reduction->reverse ? 0 : scan->row_lanes - 1, 1);
    struct value counts = value_define(code, GPUFUSE_BOOL, 1, "-(%s)", inside);
    *total = COMPUTE(code, ADD, before, COMPUTE(code, WHERE, counts, last, scan->zero));
    return COMPUTE(code, ADD, before, reduction->exclusive ? shift_lanes(scan, sums, 1) : sums);
}

/* Leaves the total of the members before this one in `before`, and the team's in `total`. */
static void scan_members(struct code *code, struct value total, struct value before) {
    const char *shared = team_exchange(code, total);
    emit(code,
         "%s[item] = %s;\n"
         "barrier(CLK_LOCAL_MEM_FENCE);\n"
         "for (int back = 1; back < team; back *= 2) {",
         shared, total.text);
    struct value earlier = value_define(code, total.dtype, total.lanes,
                                        "%s[item - (member >= back) * back * apart]", shared);
    emit(code, "barrier(CLK_LOCAL_MEM_FENCE);\nif (member >= back) {");
    value_assign(code, total, COMPUTE(code, ADD, earlier, total));
    emit(code,
         "%s[item] = %s;\n"
         "}\n"
         "barrier(CLK_LOCAL_MEM_FENCE);\n"
         "}\n"
         "if (member > 0)\n"
         "    %s = %s[item - apart];\n"
         "%s = %s[item + (team - 1 - member) * apart];\n"
         "barrier(CLK_LOCAL_MEM_FENCE);",
         shared, total.text, before.text, shared, total.text, shared);
}

static struct value shift_in_warp(struct code *code, struct value value, const char *back) {
    return value_define(code, value.dtype, 1, "as_%s(shift_in_warp(as_uint(%s), %s))",
                        type_name(code, value.dtype, 1), value.text, back);
}

/* The same for members that are neighbours. Only each warp's total passes through local memory. */
static void scan_warps(struct code *code, struct value total, struct value before) {
    const char *shared = team_exchange(code, total);
    code_add_function(code, code->family->warp_functions);
    emit(code, "#pragma unroll\nfor (int back = 1; back < 32; back *= 2) {");
    struct value sum = COMPUTE(code, ADD, shift_in_warp(code, total, "back"), total);
    emit(code, "if (member %% 32 >= back)\n    %s = %s;\n}", total.text, sum.text);
    emit(code, "if (member %% 32 > 0)\n    %s = %s;", before.text,
         shift_in_warp(code, total, "1").text);
    emit(code,
         "%s[item] = %s;\n"
         "barrier(CLK_LOCAL_MEM_FENCE);\n"
         "%s = %s[item - member + min(team, 32) - 1];\n"
         "for (int other = 32; other < team; other += 32) {",
         shared, total.text, total.text, shared);
    emit(code, "if (other == member / 32 * 32)\n    %s = %s;", before.text,
         COMPUTE(code, ADD, total, before).text);
    team_combine_into(code, SCALAR_ADD, total,
                      PRINT(code, "%s[item - member + other + 31]", shared));
    emit(code, "}\nbarrier(CLK_LOCAL_MEM_FENCE);");
}

static bool has_warps(const struct scan *scan) {
    return scan->code->family->warp_functions && !scan->team.across &&
           scan->code->schedule.work_group >= 32 && dtype_size(scan->node->dtype) <= 4;
}

static void store_results(struct scan *scan, const struct index *position, struct value results) {
    supply(scan->code, scan->node, position, results);
    sinks_store(scan->code, scan->node->count, position);
}

/* Returns the turn's total. A vector past the end reads the last again, and counts for nothing. */
static struct value write_turn(struct scan *scan, struct walk walk) {
    struct code *code = scan->code;
    int repeat = code->schedule.repeat;
    const struct index *positions[MAX_REPEAT];
    struct value results[MAX_REPEAT], run = scan->zero;
    emit(code, "const index first = at + member * REPEAT;");
    for (int i = 0; i < repeat; i++) {
        positions[i] = declare_vector(scan, PRINT(code, "min(first + %d, end - 1)", i));
        results[i] = scan_vector(scan, evaluate(code, scan->node->operands[0], positions[i]),
                                 PRINT(code, "first + %d < end", i), &run);
    }
    struct value total = value_variable(code, "total", run, walk.whole.lanes);
    struct value before = value_variable(code, "before", scan->zero, walk.whole.lanes);
    if (!scan->team.alone)
        (has_warps(scan) ? scan_warps : scan_members)(code, total, before);
    before = COMPUTE(code, ADD, walk.current, before);
    for (int i = 0; i < repeat; i++) {
        emit(code, "if (has_row && first + %d < end) {", i);
        store_results(scan, positions[i],
                      COMPUTE(code, ADD, walk.whole, COMPUTE(code, ADD, before, results[i])));
        emit(code, "}");
    }
    return total;
}

static void write_loose_elements(struct scan *scan, struct value whole) {
    struct code *code = scan->code;
    struct size length = scan->node->reduction->length;
    code_declare_size(code, "elements", length);
    emit(code, "if (has_row && member == 0 && end == length) {");
    emit(code, "for (index at = length * %d; at < elements; at++) {", scan->row_lanes);
    const struct index *position = position_of(scan, index_variable(code, "at", length, 1), 1);
    struct value sum = COMPUTE(code, ADD, whole, evaluate(code, scan->node->operands[0], position));
    store_results(scan, position, scan->node->reduction->exclusive ? whole : sum);
    value_assign(code, whole, sum);
    emit(code, "}\n}");
}

/* A part is a whole number of turns, so there may be fewer than the schedule allows. */
static void declare_bounds(struct scan *scan) {
    struct code *code = scan->code;
    int64_t stride = (int64_t)code->schedule.team * code->schedule.repeat;
    code_rely_on(code, 1, scan->vectors);
    struct size turns = OVER_UP(OVER_UP(scan->vectors, stride), code->schedule.parts);
    scan->parts = code->schedule.parts > 1 ? OVER_UP(scan->vectors, TIMES(turns, stride)) : SIZE(1);
    code_define(code, "REPEAT", code->schedule.repeat);
    code_declare_size(code, "length", scan->vectors);
    code_declare_size(code, "span", TIMES(turns, stride));
    code_declare_size(code, "stretch",
                      stride * MAX((int64_t)sqrt((double)size_estimate(turns)), LEAST_STRETCH));
    emit(code, "const index begin = part * span, end = min(begin + span, length);");
}

static struct outline write_scan(struct code *code, int phase) {
    const struct node *node = code->group->anchor;
    struct scan scan = {.code = code, .node = node, .team = team_declare(code)};
    scan.zero = value_number(code, node->dtype, 0);
    scan.row_lanes = scan.team.across ? 1 : code->schedule.lanes;
    scan.vectors = OVER(node->reduction->length, scan.row_lanes);
    scan.loose = MODULO(node->reduction->length, scan.row_lanes);
    declare_bounds(&scan);

    bool split = IS_LESS(1, scan.parts);
    if (split && phase == 0) {
        write_part_total(&scan);
        struct size totals = TIMES(scan.parts, node->reduction->row_count);
        return (struct outline){.work_groups = TIMES(scan.team.blocks, MINUS(scan.parts, 1)),
                                .more = true,
                                .scratch_bytes =
                                    TIMES(totals, dtype_size(dtype_computed(node->dtype)))};
    }
    struct value whole = value_variable(code, "whole", split ? sum_earlier_parts(&scan) : scan.zero,
                                        (int)scan.team.row->lanes);
    struct walk walk = walk_open(&scan, whole, "begin", "end", "REPEAT * team", "stretch");
    walk_close(code, walk, write_turn(&scan, walk));
    if (!SAME(scan.loose, 0))
        write_loose_elements(&scan, whole);
    return (struct outline){.work_groups = TIMES(scan.team.blocks, scan.parts)};
}

static int most_repeats(const struct group *group) {
    return CLAMP(MAX_WRITTEN_SIZE / group->size, 1, MAX_REPEAT);
}

static int64_t turns_of(const struct subject *subject, const struct schedule *schedule) {
    return divide_up(size_estimate(team_measure(subject->group, schedule).length),
                     (int64_t)schedule->team * schedule->repeat);
}

static int most_parts(const struct subject *subject, const struct schedule *schedule) {
    int64_t room =
        MAX_SCRATCH_BYTES / 8 / size_estimate(subject->group->anchor->reduction->row_count);
    return (int)CLAMP(MIN(room, turns_of(subject, schedule)), 1, MAX_PARTS);
}

static int least_parts(const struct subject *subject, const struct schedule *schedule) {
    int64_t work =
        (int64_t)subject->unit->work / size_estimate(team_measure(subject->group, schedule).blocks);
    int64_t turns = subject->family->lone_teams ? MAX_LONE_TURNS : MAX_TURNS;
    int64_t parts =
        MAX(divide_up(work, MAX_WORK_GROUP_WORK), divide_up(turns_of(subject, schedule), turns));
    return (int)CLAMP(parts, 1, most_parts(subject, schedule));
}

static bool scan_fits(const struct subject *subject, const struct schedule *schedule) {
    struct size extent = team_lane_extent(subject->group);
    return team_fits(subject, schedule) && schedule->repeat > 0 &&
           schedule->repeat <= most_repeats(subject->group) &&
           AT_MOST_AT_HAND(schedule->lanes, extent) &&
           (!team_measure(subject->group, schedule).across ||
            SURELY_DIVIDES(schedule->lanes, extent)) &&
           schedule->parts >= least_parts(subject, schedule) &&
           schedule->parts <= most_parts(subject, schedule);
}

/* Each part sums the totals before it, so past the root of a row's length more of them is a loss.
 */
static struct schedule split_rows(const struct subject *subject, struct schedule schedule) {
    struct team team = team_measure(subject->group, &schedule);
    bool lone = subject->family->lone_teams;
    int64_t units = subject->target->compute_units, parts = 1;
    int64_t blocks = size_estimate(team.blocks);
    if (blocks < (lone ? units / 2 : 2 * units) &&
        turns_of(subject, &schedule) >= (lone ? 1024 : 8))
        parts = MIN((lone ? 4 : 16) * units / blocks,
                    (int64_t)sqrt((double)size_estimate(team.length)));
    schedule.parts =
        (int)CLAMP(parts, least_parts(subject, &schedule), most_parts(subject, &schedule));
    return schedule;
}

static int guess_lanes(const struct subject *subject, bool across) {
    struct size extent = team_lane_extent(subject->group);
    int lanes = subject_lanes(subject);
    if (across) /* a CPU takes a whole line of its cache; a team's lanes pass through local memory
                 */
        return size_alignment(extent, subject->family->lone_teams ? MAX_LANES : MIN(lanes, 4));
    bool is_long = size_estimate(extent) > 8 * lanes && AT_MOST_AT_HAND(lanes, extent);
    return SURELY_DIVIDES(lanes, extent) || is_long ? lanes : 1;
}

static struct schedule guess_scan(const struct subject *subject) {
    struct schedule schedule = {.work_group = 1, .lanes = 1, .repeat = 1, .team = 1};
    schedule.lanes = guess_lanes(subject, team_measure(subject->group, &schedule).across);
    struct team team = team_measure(subject->group, &schedule);
    int64_t rows = size_estimate(team.row_vectors),
            enough = 8 * (int64_t)subject->target->compute_units;
    if (subject->family->lone_teams) {
        schedule.work_group = subject_work_group(subject, rows >= 16 * enough ? 16 : 1);
        return split_rows(subject, schedule);
    }
    schedule.work_group = subject_work_group(subject, 256);
    schedule.repeat = MIN(team.across || schedule.lanes == 1 ? 4 : 1, most_repeats(subject->group));
    int64_t members = power_of_two_from(divide_up(size_estimate(team.length), schedule.repeat));
    /* Across, wide bands if they fill the device, else the narrowest that read well. */
    int64_t neighbours =
        team.across ? MIN(power_of_two_from(rows), CLAMP(power_of_two_from(rows / enough), 8, 256))
                    : MIN(power_of_two_from(rows / enough / 4), 8);
    schedule.team = (int)CLAMP(schedule.work_group / neighbours, 1, members);
    return split_rows(subject, schedule);
}

static void propose_scan(struct candidates *candidates) {
    const struct subject *subject = candidates->subject;
    struct schedule first = candidates->first, other = first;
    for (other.repeat = 1; other.repeat <= 8; other.repeat *= 2)
        offer(candidates, split_rows(subject, other));
    for (other = first, other.parts *= 2; other.parts > 0; other.parts /= 4)
        offer(candidates, other);
    for (other = first; other.team > 1;) {
        other.team /= 2;
        offer(candidates, split_rows(subject, other));
    }
}

const struct kind scan_kind = {
    .guess = guess_scan, .fits = scan_fits, .propose = propose_scan, .write = write_scan};
