/* Running sums. A team goes along its row in steps. In each, a member sums `repeat` elements in a
 * run, the members' totals are scanned in local memory, and what came before is added. That is kept
 * in two sums, of whole stretches and of the current one, so that a long row stays accurate. */
#include "daemon/kernels/kinds/reduce/team.h"

#include <math.h>

#define MAX_REPEAT 16

/* Leaves the total of the members before this one in `before`, and the team's in `total`. */
static void scan_members(struct code *code, struct value total, struct value before) {
    const char *shared = team_exchange(code, total);
    emit(code,
         "%s[item] = %s;\n"
         "barrier(CLK_LOCAL_MEM_FENCE);\n"
         "for (int step = 1; step < team; step *= 2) {",
         shared, total.text);
    struct value earlier = value_define(code, total.dtype, total.lanes,
                                        "%s[item - (member >= step) * step * apart]", shared);
    emit(code, "barrier(CLK_LOCAL_MEM_FENCE);\nif (member >= step) {");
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

/* Elements past the end repeat the last one. They spoil only sums that nothing stores. */
static void write_step(struct code *code, const struct team *team, struct value whole,
                       struct value current) {
    const struct node *scan = code->group->anchor;
    int repeat = code->schedule.repeat, lanes = code->schedule.lanes;
    struct value zero = value_number(code, scan->dtype, 0), sums[MAX_REPEAT];
    const struct index *positions[MAX_REPEAT];
    struct value total = value_variable(code, "total", zero, lanes);
    for (int i = 0; i < repeat; i++) {
        const char *text = PRINT(code, "min(at + member * REPEAT + %d, length - 1)", i);
        positions[i] = team_position(code, team, index_declare(code, "column", team->length, text));
        sums[i] = COMPUTE(code, ADD, total, evaluate(code, scan->operands[0], positions[i]));
        value_assign(code, total, sums[i]);
    }
    struct value before = value_variable(code, "before", zero, lanes);
    if (!team->alone)
        scan_members(code, total, before);
    before = COMPUTE(code, ADD, current, before);
    for (int i = 0; i < repeat; i++) {
        emit(code, "if (has_row && at + member * REPEAT + %d < length) {", i);
        supply(code, scan, positions[i],
               COMPUTE(code, ADD, whole, COMPUTE(code, ADD, before, sums[i])));
        sinks_store(code, scan->count, positions[i]);
        emit(code, "}");
    }
    value_assign(code, current, COMPUTE(code, ADD, current, total));
}

static struct outline write_scan(struct code *code, int phase) {
    (void)phase;
    const struct schedule *schedule = &code->schedule;
    struct team team = team_declare(code);
    int64_t stride = schedule->team * schedule->repeat;
    code_define(code, "REPEAT", schedule->repeat);
    code_declare_size(code, "length", team.length);
    code_declare_size(code, "stretch", stride * (int64_t)ceil(sqrt((double)team.length / stride)));

    struct value zero = value_number(code, code->group->anchor->dtype, 0);
    struct value whole = value_variable(code, "whole", zero, schedule->lanes);
    emit(code, "for (index from = 0; from < length; from += stretch) {");
    struct value current = value_variable(code, "current", zero, schedule->lanes);
    emit(code, "for (index at = from; at < min(from + stretch, length); at += REPEAT * team) {");
    write_step(code, &team, whole, current);
    emit(code, "}");
    value_assign(code, whole, COMPUTE(code, ADD, whole, current));
    emit(code, "}");
    return (struct outline){.work_groups = team.blocks};
}

static bool scan_fits(const struct subject *subject, const struct schedule *schedule) {
    return team_fits(subject, schedule) && schedule->parts == 0 && schedule->repeat > 0 &&
           schedule->repeat <= MAX_REPEAT &&
           (schedule->lanes == 1 || (team_measure(subject->group, schedule).across &&
                                     team_lane_extent(subject->group) % schedule->lanes == 0));
}

static struct schedule guess_scan(const struct subject *subject) {
    bool cpu = subject->family->lone_teams;
    struct schedule schedule = {.work_group = subject_work_group(subject, cpu ? 8 : 256),
                                .lanes = 1,
                                .repeat = 4,
                                .team = 1};
    struct team team = team_measure(subject->group, &schedule);
    int64_t neighbours = team.across ? MIN(power_of_two_from(team.row_vectors), 32) : 1;
    if (team.across && team_lane_extent(subject->group) % 4 == 0)
        schedule.lanes = 4;
    if (!cpu)
        schedule.team = (int)MIN(power_of_two_from(divide_up(team.length, schedule.repeat)),
                                 MAX(schedule.work_group / neighbours, 1));
    return schedule;
}

static void propose_scan(struct candidates *candidates) {
    struct schedule other = candidates->first;
    for (other.repeat = 4; other.repeat <= MAX_REPEAT; other.repeat *= 2)
        for (other.team = candidates->first.team; other.team > 0; other.team /= 4)
            offer(candidates, other);
}

const struct kind scan_kind = {
    .guess = guess_scan, .fits = scan_fits, .propose = propose_scan, .write = write_scan};
