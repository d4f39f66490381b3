/* The work-groups of a plan's convoys, and which units they can do as fast as a launch would. */
#include "daemon/kernels/kinds/convoy/legs.h"

#include <math.h>

#define SPARE_BYTES 6144 /* of local memory, that a work-group takes beside its body's */
#define USUAL_PEAK 256   /* operations of a compute unit in a cycle */
#define CROWDING 1.2
#define NARROW_GAIN 1.5 /* in legs; so a decoder stays wide, though its attention be tiled */

/* Its numbers are for each compute unit. */
struct formation {
    int work_group, residents;
    bool takes_tiles;
    int64_t thin_bytes, other_bytes, cycles; /* the most for a leg; cycles at the peak rate */
};

/* Wide work-groups stream a decoder's weights best, and narrow ones suit small tiles. */
static const struct formation wide = {.work_group = 512,
                                      .residents = 1,
                                      .thin_bytes = 2 << 20,
                                      .other_bytes = 64 << 10,
                                      .cycles = 512};
static const struct formation narrow = {.work_group = 128,
                                        .residents = 2,
                                        .takes_tiles = true,
                                        .thin_bytes = 64 << 10,
                                        .other_bytes = 32 << 10,
                                        .cycles = 1200};

bool formation_has_crews(const struct formation *formation, const struct plan *plan) {
    return plan->scope == SCOPE_BATCH && formation == &narrow;
}

static bool kind_suits(const struct subject *subject, const struct formation *formation) {
    const struct kind *kind = kind_of(subject);
    return kind == &map_kind || kind == &reduce_kind ||
           (kind->guess_leg && (formation->takes_tiles || !kind->has_tiles));
}

/* With so few work-items on each compute unit, a larger one is faster by itself. */
static bool unit_suits(const struct plan *plan, const struct unit *unit,
                       const struct formation *formation) {
    int64_t units = plan->target.compute_units, bytes = size_estimate(unit->bytes_moved);
    struct subject subject = subject_of(plan, unit);
    bool has_crews = formation_has_crews(formation, plan);
    if (unit->stage != STAGE_RUN || !kind_suits(&subject, formation) ||
        (has_crews && unit->can_stack))
        return false;
    if (has_crews && !kind_of(&subject)->has_tiles)
        bytes *= 2; /* its launch would serve several jobs, at the memory's full rate */
    if (node_is_thin_product(unit->group->anchor))
        return bytes <= units * formation->thin_bytes;
    return bytes <= units * formation->other_bytes &&
           unit->work <= fmax(unit_peak(plan, unit), (double)(units * USUAL_PEAK)) *
                             (double)formation->cycles;
}

size_t formation_count_run(const struct plan *plan, const struct formation *formation,
                           size_t first) {
    size_t end = first;
    while (end < plan->unit_count && unit_suits(plan, &plan->units[end], formation))
        end++;
    return end - first;
}

static size_t count_legs(const struct plan *plan, const struct formation *formation) {
    size_t total = 0;
    for (size_t i = 0, count; i < plan->unit_count; i += count + 1)
        if ((count = formation_count_run(plan, formation, i)) >= LEAST_UNITS)
            total += count;
    return total;
}

/* A batch gains by wide work-groups only if they stack its jobs. */
const struct formation *formation_choose(const struct plan *plan) {
    bool may_be_wide = plan->scope != SCOPE_BATCH;
    for (size_t i = 0; i < plan->unit_count; i++)
        may_be_wide |= plan->units[i].can_stack;
    if (!plan->target.has_convoys || !plan->graph->fuse || plan->graph->reproducible)
        return NULL;
    size_t in_wide = may_be_wide ? count_legs(plan, &wide) : 0;
    if ((double)count_legs(plan, &narrow) > NARROW_GAIN * (double)in_wide)
        return &narrow;
    return in_wide > 0 ? &wide : NULL;
}

bool plan_suits_convoys(const struct plan *plan) {
    return formation_choose(plan) != NULL;
}

int formation_work_group(const struct formation *formation, const struct plan *plan) {
    return MIN(formation->work_group, plan->target.max_work_group);
}

bool formation_schedule(const struct formation *formation, const struct plan *plan,
                        const struct unit *unit, struct schedule *schedule) {
    struct subject subject = subject_of(plan, unit);
    const struct kind *kind = kind_of(&subject);
    struct target share = *subject.target;
    int items = formation_work_group(formation, plan);
    share.tile_bytes /= formation->residents;
    share.tile_bytes -= MIN(share.tile_bytes, (size_t)SPARE_BYTES);
    subject.target = &share;
    if (kind->guess_leg)
        *schedule = kind->guess_leg(&subject, items);
    else if (schedule_shrink(plan, unit, items, schedule))
        schedule->work_group = items;
    return schedule->work_group == items && schedule_fits(plan, unit, schedule);
}

/* More of them take a long leg in fewer waves, but slow one another down. */
int formation_count_work_groups(const struct formation *formation, const struct plan *plan,
                                const struct leg *legs, size_t count) {
    int few = plan->target.compute_units, many = few * formation->residents;
    if (formation_has_crews(formation, plan))
        return many;
    double waves_of_few = 0, waves_of_many = 0;
    for (const struct leg *leg = legs; leg < legs + count; leg++) {
        double tickets = (double)size_estimate(leg->kernel->work_groups);
        waves_of_few += ceil(tickets / few);
        waves_of_many += ceil(tickets / many);
    }
    return CROWDING * waves_of_many < waves_of_few ? many : few;
}
