/* How the rows of a reduction are shared out: among lanes, teams and parts. */
#include "daemon/kernels/kinds/reduce/reduce.h"

#include <math.h>

#define MAX_WRITTEN_SIZE 1024 /* nodes, over all the repeats */
#define USUAL_WRITTEN_SIZE 256
#define MAX_PARTS 2048
#define MAX_WORK 0x1p26             /* nodes computed by one work-group */
#define MAX_REPEATED_WORK (1 << 20) /* additions: a compute unit takes about a launch for them */
#define LONG_ROW 64                 /* vectors */

/* Whether a row is one run in memory, and longer than this. */
static bool rows_run_past(const struct group *group, int64_t length) {
    const struct reduction *reduction = group->anchor->reduction;
    return reduction->columns.shape.rank == 1 && SAME(reduction->columns.strides[0], 1) &&
           !AT_MOST_AT_HAND(reduction->length, length);
}

static bool lanes_fit(const struct subject *subject, const struct schedule *schedule) {
    int lanes = schedule->lanes;
    if (!rows_are_ragged(subject->group, lanes))
        return true;
    if (subject->family->unaligned_vectors)
        return !AT_MOST_AT_HAND(team_lane_extent(subject->group), lanes);
    return rows_run_past(subject->group, 2 * lanes) && schedule->team >= 2 * lanes;
}

static int most_parts(const struct group *group) {
    return (int)MAX(MIN(MAX_SCRATCH_BYTES / 8 / size_estimate(group->anchor->count), MAX_PARTS), 1);
}

/* A team past the last row repeats that row, unless it is alone. */
static int least_parts(const struct subject *subject, const struct schedule *schedule) {
    const struct group *group = subject->group;
    struct team team = team_measure(group, schedule);
    int64_t teams = schedule->work_group / schedule->team;
    if (subject->family->lone_teams)
        teams = MIN(teams, size_estimate(team.row_vectors));
    double work =
        (double)teams * (double)size_estimate(team.length) * schedule->lanes * group->size;
    return parts_for_work(work, MAX_WORK, group->anchor->count);
}

static void bound_reduce(const struct subject *subject, struct schedule *schedule) {
    schedule->parts = MAX(schedule->parts, least_parts(subject, schedule));
}

static int most_repeats(const struct group *group) {
    return MAX(MIN(MAX_WRITTEN_SIZE / group->size, MAX_CHUNKS), 1);
}

static bool stores_elements(const struct group *group) {
    for (size_t i = 0; i < group->sink_count; i++)
        if (!SAME(group->sinks[i].node->count, group->anchor->count))
            return true;
    return false;
}

/* Repeated passes use compute units that would be idle, and a batch leaves none so. */
static bool may_repeat_passes(const struct subject *subject, int lanes) {
    const struct group *group = subject->group;
    int64_t cost = 2; /* of a load */
    for (size_t i = 0; i < group->node_count; i++) {
        const struct node *terms = group->nodes[i]->operands[0];
        if (group->nodes[i]->primitive == NODE_REDUCE)
            cost += 1 + (group_loads(group, terms) ? 0 : group->placements[terms->id].cost);
    }
    return SAME(group->anchor->count, 1) && stores_elements(group) &&
           !rows_are_ragged(group, lanes) && !subject->family->lone_teams &&
           subject->plan->scope != SCOPE_BATCH && !subject->plan->graph->reproducible &&
           size_estimate(group->anchor->reduction->length) <= MAX_REPEATED_WORK / cost;
}

static bool reduce_fits(const struct subject *subject, const struct schedule *schedule) {
    if (parts_repeat_passes(schedule) && !may_repeat_passes(subject, schedule->lanes))
        return false;
    return team_fits(subject, schedule) && lanes_fit(subject, schedule) && schedule->repeat > 0 &&
           schedule->repeat <= most_repeats(subject->group) && schedule->parts > 0 &&
           schedule->parts <= MAX(most_parts(subject->group), least_parts(subject, schedule));
}

struct schedule reduce_split_for(const struct subject *subject, struct schedule schedule,
                                 int64_t work_groups, int least_rounds) {
    struct team team = team_measure(subject->group, &schedule);
    int64_t rounds = size_estimate(team.length) / ((int64_t)schedule.team * schedule.repeat);
    int64_t parts = MIN(MIN(work_groups / size_estimate(team.blocks), rounds / least_rounds),
                        most_parts(subject->group));
    if (stores_elements(subject->group)) /* every part then reads the results of all */
        parts = MIN(parts, (int64_t)sqrt((double)size_estimate(team.length) / 8));
    schedule.parts = parts >= 4 || (parts > 1 && rounds > 64) ? (int)parts : 1;
    return schedule;
}

/* Each choice here is one more general kernel to build, so a small reduction has few. */
static int guess_lanes(const struct subject *subject) {
    int lanes = subject_lanes(subject);
    if (!rows_are_ragged(subject->group, lanes))
        return size_estimate(team_lane_extent(subject->group)) > lanes ? lanes : 1;
    if (subject->family->unaligned_vectors)
        return AT_MOST_AT_HAND(team_lane_extent(subject->group), lanes) ? 1 : lanes;
    bool peels = rows_run_past(subject->group, LONG_ROW * lanes) &&
                 team_work_group(subject, lanes, 256) >= 2 * lanes;
    if (peels)
        return lanes;
    return rows_are_many(subject->group) ? size_alignment(team_lane_extent(subject->group), lanes)
                                         : 1;
}

struct schedule reduce_guess_alone(const struct subject *subject) {
    int lanes = guess_lanes(subject);
    return (struct schedule){
        .work_group = team_work_group(subject, lanes, 256),
        .lanes = lanes,
        .repeat = MAX(MIN(lanes > 1 ? 4 : 8, USUAL_WRITTEN_SIZE / subject->group->size), 1),
        .team = 1,
        .parts = 1};
}

static struct schedule with_repeated_passes(const struct subject *subject,
                                            struct schedule schedule) {
    schedule.work_group = schedule.team = team_work_group(subject, schedule.lanes, 1024);
    int64_t length = size_estimate(team_measure(subject->group, &schedule).length);
    schedule.parts = (int)MIN(divide_up(length, schedule.team), subject->target->compute_units);
    schedule.stages = 1;
    return schedule;
}

/* A small reduction takes as long as one work-item does, so its teams are wide. */
static struct schedule guess_reduce(const struct subject *subject) {
    struct schedule schedule = reduce_guess_alone(subject);
    struct team team = team_measure(subject->group, &schedule);
    bool is_large = rows_are_many(subject->group);
    bool has_one_length = team.blocks.formula && !team.length.formula && !team.across;
    int64_t length = size_estimate(team.length);
    int64_t members =
        power_of_two_from(divide_up(length, has_one_length && !is_large ? 1 : schedule.repeat));
    int64_t enough = (int64_t)subject->target->compute_units * 8, neighbours = 1;
    if (team.across) {
        bool is_small = size_estimate(team.row_vectors) * length < enough * schedule.work_group * 2;
        neighbours = MIN(power_of_two_from(size_estimate(team.row_vectors)),
                         is_small                               ? 4
                         : size_estimate(team.blocks) >= enough ? 256
                                                                : 32);
    }
    schedule.team = (int)MAX(MIN(members, schedule.work_group / neighbours), 1);
    if (is_large || has_one_length)
        schedule.repeat = (int)MIN(divide_up(length, schedule.team), schedule.repeat);
    if (is_large && !team.across && rows_are_ragged(subject->group, schedule.lanes) &&
        stores_elements(subject->group) && length > (int64_t)schedule.team * schedule.repeat)
        schedule.repeat = MIN(schedule.repeat, 2); /* unaligned operands take many registers */
    schedule = reduce_split_for(subject, schedule, enough, 2);
    bool is_lone = SAME(team.row_vectors, 1) && !team.across &&
                   length >= 4 * (int64_t)schedule.team * schedule.repeat;
    if (is_lone && may_repeat_passes(subject, schedule.lanes))
        return with_repeated_passes(subject, schedule);
    if (is_lone && schedule.parts == 1)
        schedule.work_group = schedule.team = team_work_group(subject, schedule.lanes, 1024);
    return schedule;
}

/* With a team of this size: the row in registers if it fits there, else in a loop. */
static void propose_team(struct candidates *candidates, int items, int lanes, int members) {
    const struct subject *subject = candidates->subject;
    struct schedule schedule = {.work_group = MAX(items, members),
                                .lanes = lanes,
                                .repeat = 1,
                                .team = members,
                                .parts = 1};
    if (!lanes_fit(subject, &schedule))
        return;
    int64_t repeat =
        divide_up(size_estimate(team_measure(subject->group, &schedule).length), members);
    schedule.repeat = repeat * lanes <= 64 ? (int)repeat : candidates->first.repeat;
    if (repeat * lanes <= 64)
        offer(candidates, schedule);
    else
        offer(candidates,
              reduce_split_for(subject, schedule, 8 * subject->target->compute_units, 2));
}

static void propose_reduce(struct candidates *candidates) {
    static const int shifts[] = {0, 1, -1, -2, 2};
    struct schedule first = candidates->first, other = first;
    int dividing = size_alignment(team_lane_extent(candidates->subject->group),
                                  subject_lanes(candidates->subject));
    int widest = MAX(dividing, first.lanes);
    if (parts_repeat_passes(&first)) {
        other.stages = 0;
        offer(candidates, other);
    }
    if (dividing < widest) /* unpeeled, the row may fit in the registers of a large team */
        propose_team(candidates, 1024, dividing, MIN(8 * first.team, 1024));
    for (int i = 0; i < 5 && !candidates->subject->family->lone_teams; i++)
        propose_team(candidates, 128, widest, MAX(first.team << 2 >> (2 - shifts[i]), 1));
    for (other.parts = 4 * first.parts; other.parts >= MAX(first.parts / 4, 1); other.parts /= 2)
        offer(candidates, other);
    for (other = first, other.repeat = 2; other.repeat <= 16; other.repeat *= 2)
        offer(candidates, other);
    for (int lanes = 2 * widest; lanes >= MAX(widest / 2, 1); lanes /= 2)
        for (int items = 256; items <= 512; items *= 2)
            for (int i = 0; i < 5; i++)
                propose_team(candidates, items, lanes, MAX(first.team << 2 >> (2 - shifts[i]), 1));
}

const struct kind reduce_kind = {.guess = guess_reduce,
                                 .fits = reduce_fits,
                                 .propose = propose_reduce,
                                 .bound = bound_reduce,
                                 .write = reduce_write};
