/* How the lines and the depth of a thin product are shared out. */
#include "daemon/kernels/kinds/thin/thin.h"

#define LOADS_IN_FLIGHT 8 /* of a work-item */
#define BUSY_ITEMS 768    /* of a compute unit */
#define MOST_ITEMS 512
#define TILE_COST (32 << 10) /* bytes that could be read while a tile begins and ends */

struct thin_shape thin_shape_of(const struct thin_step *step, const struct schedule *schedule) {
    struct thin_shape shape = {.along = MIN(step->along, schedule->work_group)};
    shape.across = MIN(step->across, schedule->work_group / shape.along);
    shape.slices = schedule->work_group / shape.across;
    shape.lines = schedule->tile_n / shape.across;
    return shape;
}

int64_t thin_tile_count(const struct group *group, const struct schedule *schedule) {
    return divide_up(group->anchor->contraction->n.at_hand * (group->twin ? 2 : 1),
                     schedule->tile_n);
}

static int64_t work_group_count(const struct group *first, const struct schedule *schedule) {
    int64_t high = divide_up(size_estimate(first->anchor->contraction->m), schedule->tile_m);
    int64_t tiles = 0;
    for (const struct group *group = first; group; group = group->sibling)
        tiles += thin_tile_count(group, schedule);
    return tiles * high;
}

bool thin_fits(const struct subject *subject, const struct thin_step *step,
               const struct schedule *schedule) {
    struct thin_shape shape = thin_shape_of(step, schedule);
    size_t bytes =
        sizeof(float) * (shape.slices / step->pooled) * schedule->tile_m * (schedule->tile_n + 1);
    if (prologue_is_wanted(subject->plan, subject->group))
        bytes += prologue_local_bytes(subject->group, schedule);
    return is_power_of_two(schedule->work_group) && is_power_of_two(schedule->tile_n) &&
           schedule->team * schedule->tile_m == schedule->work_group && shape.lines >= 2 &&
           shape.lines <= MAX_LINES && schedule->repeat > 0 && schedule->repeat <= MAX_TURNS &&
           bytes <= subject->target->local_bytes;
}

static struct schedule sized(const struct thin_step *step, struct schedule schedule, int items,
                             int lines) {
    schedule.work_group = items;
    schedule.team = items / schedule.tile_m;
    schedule.tile_n = lines * thin_shape_of(step, &schedule).across;
    return schedule;
}

static int repeat_for(const struct thin_step *step, const struct schedule *schedule,
                      int64_t vectors) {
    struct thin_shape shape = thin_shape_of(step, schedule);
    int64_t turns = divide_up(vectors, shape.slices);
    return (int)divide_up(turns, divide_up(turns, LOADS_IN_FLIGHT / shape.lines));
}

/* More lines share the cost of the left factor, but there must be work-groups for all the device.
 */
struct schedule thin_guess(const struct subject *subject, const struct thin_step *step,
                           struct schedule schedule, int width) {
    const struct group *group = subject->group;
    int64_t units = subject->plan->target.compute_units;
    int64_t vectors = divide_up(group->anchor->contraction->k.at_hand, width);
    int items = subject_work_group(subject, 256), lines = 4;
    schedule.repeat = 1;
    schedule = sized(step, schedule, items, lines);
    if (work_group_count(group, &schedule) < (schedule.tile_m > 1 ? 2 : 6) * units)
        schedule = sized(step, schedule, items, lines = 2);
    if (work_group_count(group, &schedule) * items <
            BUSY_ITEMS * units / (group->prologue ? 3 : 1) &&
        vectors >= (int64_t)4 * thin_shape_of(step, &schedule).slices)
        schedule = sized(step, schedule, items = subject_work_group(subject, MOST_ITEMS), lines);
    while (items > schedule.tile_m && !thin_fits(subject, step, &schedule))
        schedule = sized(step, schedule, items /= 2, lines);
    schedule.repeat = repeat_for(step, &schedule, vectors);
    return schedule;
}

/* Of a leg, in bytes of weights: its waves of work-groups, each with its lines and a fixed cost. */
static int64_t leg_time(const struct subject *subject, const struct schedule *schedule) {
    const struct group *group = subject->group;
    int64_t tiles = work_group_count(group, schedule);
    int64_t waves = divide_up(tiles, subject->plan->target.compute_units);
    return waves * (size_estimate(subject->unit->bytes_moved) / tiles + TILE_COST);
}

struct schedule thin_guess_leg(const struct subject *subject, const struct thin_step *step,
                               struct schedule schedule, int width, int items) {
    int64_t vectors = divide_up(subject->group->anchor->contraction->k.at_hand, width);
    struct schedule best = {0};
    for (int lines = 2; lines <= MAX_LINES; lines *= 2) {
        schedule = sized(step, schedule, items, lines);
        schedule.repeat = repeat_for(step, &schedule, vectors);
        if (thin_fits(subject, step, &schedule) &&
            (!best.work_group || leg_time(subject, &schedule) < leg_time(subject, &best)))
            best = schedule;
    }
    return best;
}

void thin_propose(struct candidates *candidates) {
    static const int eighths[] = {8, 16, 4, 32};
    const struct schedule first = candidates->first;
    for (int sum = 1; sum <= 6; sum++) {
        for (int i = 0; i < 4 * 3 * 3; i++) {
            int items = i % 4, lines = i / 4 % 3, repeat = i / 12;
            struct schedule other = first;
            other.work_group = first.work_group * eighths[items] / 8;
            other.team = other.work_group / other.tile_m;
            other.tile_n = first.tile_n * eighths[lines] / 8;
            other.repeat = first.repeat * eighths[repeat] / 8;
            if (items + lines + repeat == sum)
                offer(candidates, other);
        }
    }
}
