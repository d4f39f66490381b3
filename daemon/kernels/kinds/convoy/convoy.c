/* Which units go in convoys, and where one convoy ends and the next begins. */
#include "daemon/kernels/kinds/convoy/legs.h"

#include <string.h>

#define WORK_GROUP 512
#define LEAST_UNITS 4 /* of a convoy */
#define MAX_BODIES 16 /* which bounds the time to build */
#define MOST_ARGUMENT_BYTES 4096

/* For each compute unit: the most that a convoy moves, a thin product in one, and any other leg. */
#define MOST_BYTES (8 << 20)
#define THIN_BYTES (2 << 20)
#define SMALL_BYTES (64 << 10)
#define SMALL_WORK (1 << 17)

struct muster {
    struct fleet fleet;
    struct kernel_set *sets; /* by unit; one that cannot be in a convoy has no kernels */
    struct leg *legs;
    size_t leg_count;
    struct convoys *convoys;
};

static bool is_thin(const struct unit *unit) {
    return node_is_thin_product(unit->group->anchor);
}

/* With one work-group on each compute unit, other kinds do not keep memory busy. */
static bool unit_is_small(const struct plan *plan, const struct unit *unit) {
    int64_t units = plan->target.compute_units, bytes = size_estimate(unit->bytes_moved);
    if (is_thin(unit))
        return bytes <= units * THIN_BYTES;
    return bytes <= units * SMALL_BYTES && unit->work <= (double)(units * SMALL_WORK);
}

static int work_group_of(const struct plan *plan) {
    return MIN(WORK_GROUP, plan->target.max_work_group);
}

/* False if it cannot be a leg. */
static bool schedule_leg(const struct plan *plan, const struct unit *unit,
                         struct schedule *schedule) {
    if (unit->stage != STAGE_RUN || !unit_is_small(plan, unit))
        return false;
    struct subject subject = subject_of(plan, unit);
    const struct kind *kind = kind_of(&subject);
    if (kind->guess_leg) {
        *schedule = kind->guess_leg(&subject, work_group_of(plan));
    } else if (kind == &map_kind || kind == &reduce_kind) {
        *schedule = schedule_default(plan, unit);
        schedule->work_group = work_group_of(plan);
    } else {
        return false;
    }
    return schedule->work_group == work_group_of(plan) && schedule_fits(plan, unit, schedule);
}

/* A batch's launches serve many jobs anyway, but for those that stack them. */
static bool plan_allows_convoys(const struct plan *plan) {
    bool stacks = false;
    for (size_t i = 0; i < plan->unit_count; i++)
        stacks |= plan->units[i].can_stack;
    return plan->target.has_convoys && plan->graph->fuse && !plan->graph->reproducible &&
           (plan->scope != SCOPE_BATCH || stacks);
}

/* How many units from `first` on could be legs. */
static size_t count_candidates(const struct plan *plan, size_t first) {
    struct schedule schedule;
    size_t end = first;
    while (end < plan->unit_count && schedule_leg(plan, &plan->units[end], &schedule))
        end++;
    return end - first;
}

bool plan_suits_convoys(const struct plan *plan) {
    if (!plan_allows_convoys(plan))
        return false;
    for (size_t i = 0, count; i < plan->unit_count; i += count + 1)
        if ((count = count_candidates(plan, i)) >= LEAST_UNITS)
            return true;
    return false;
}

/* The jobs of a batch must agree on the number of tickets. */
static void write_legs(struct muster *muster, size_t index) {
    const struct plan *plan = muster->fleet.plan;
    struct kernel_set set = {.arena = muster->fleet.arena};
    struct schedule schedule;
    schedule_leg(plan, &plan->units[index], &schedule);
    kernel_set_write_bodies(&set, plan, &plan->units[index], &schedule);
    for (const struct kernel *kernel = set.kernels; kernel < set.kernels + set.count; kernel++)
        if (!kernel->source || (plan->scope == SCOPE_BATCH && kernel->work_groups.formula))
            return;
    muster->sets[index] = set;
}

/* MAX_BODIES if there is no room for it. */
static size_t find_body(struct fleet *fleet, const struct kernel *kernel) {
    for (size_t i = 0; i < fleet->body_count; i++)
        if (strcmp(fleet->bodies[i].kernel->source, kernel->source) == 0)
            return i;
    if (fleet->body_count == MAX_BODIES)
        return MAX_BODIES;
    struct body body = {.kernel = kernel,
                        .in_row = NEW_ARRAY(fleet->arena, bool, kernel->argument_count)};
    return APPEND(fleet->arena, fleet->bodies, fleet->body_count, body);
}

/* Takes the legs of as many units from `first` on as it can, if those are enough. */
static size_t take_legs(struct muster *muster, size_t first) {
    struct fleet *fleet = &muster->fleet;
    size_t end = first, leg_count = muster->leg_count, body_count = fleet->body_count;
    for (; end < fleet->plan->unit_count && muster->sets[end].count > 0; end++) {
        const struct kernel_set *set = &muster->sets[end];
        bool has_room = true;
        for (size_t i = 0; i < set->count; i++)
            has_room &= find_body(fleet, &set->kernels[i]) < MAX_BODIES;
        if (!has_room)
            break;
        for (const struct kernel *kernel = set->kernels; kernel < set->kernels + set->count;
             kernel++)
            APPEND(fleet->arena, muster->legs, muster->leg_count,
                   ((struct leg){&fleet->plan->units[end], kernel, find_body(fleet, kernel)}));
    }
    if (end - first < LEAST_UNITS) {
        muster->leg_count = leg_count;
        fleet->body_count = body_count;
    }
    return end - first;
}

static size_t piece_count(const struct manifest *manifest) {
    return manifest->word_count * sizeof(uint32_t) / PIECE_BYTES + 1;
}

/* Memories may have a quarter of the arguments, and the table the rest. */
static bool manifest_fits(const struct manifest *manifest, const struct target *target) {
    size_t bytes = MIN(target->argument_bytes, (size_t)MOST_ARGUMENT_BYTES);
    return (manifest->memory_count + 2) * sizeof(uint64_t) <= bytes / 4 &&
           piece_count(manifest) * PIECE_BYTES <= bytes / 4 * 3;
}

static void convoy_add_unit(struct convoy *convoy, const struct unit *unit,
                            const struct kernel_set *set) {
    struct kernel *kernel = convoy->set.kernels;
    convoy->count++;
    convoy->whole.bytes_moved = size_keep(PLUS(convoy->whole.bytes_moved, unit->bytes_moved));
    convoy->whole.work += unit->work;
    convoy->set.scratch_bytes = size_keep(GREATER(convoy->set.scratch_bytes, set->scratch_bytes));
    for (size_t i = 0; i < set->count; i++)
        kernel->stacked_jobs = MAX(kernel->stacked_jobs, set->kernels[i].stacked_jobs);
}

/* Takes whole units from leg `*next` on, while they follow one another and fit. */
static struct convoy form_convoy(const struct muster *muster, size_t *next,
                                 struct manifest *manifest) {
    const struct fleet *fleet = &muster->fleet;
    const struct plan *plan = fleet->plan;
    struct convoy convoy = {.first = (size_t)(muster->legs[*next].unit - plan->units),
                            .whole = {.stage = STAGE_RUN, .volume = SIZE(1)},
                            .set = {.kernels = NEW(fleet->arena, struct kernel), .count = 1}};
    *manifest = manifest_start(fleet);
    for (const struct unit *unit = &plan->units[convoy.first];
         *next < muster->leg_count && muster->legs[*next].unit == unit; unit++) {
        const struct kernel_set *set = &muster->sets[unit - plan->units];
        struct manifest longer = *manifest;
        for (size_t i = *next; i < *next + set->count; i++)
            manifest_add(fleet, &longer, &muster->legs[i]);
        int64_t bytes = size_estimate(PLUS(convoy.whole.bytes_moved, unit->bytes_moved));
        if (!manifest_fits(&longer, &plan->target) ||
            bytes > (int64_t)MOST_BYTES * plan->target.compute_units)
            break;
        *manifest = longer;
        *next += set->count;
        convoy_add_unit(&convoy, unit, set);
    }
    if (convoy.count == 0)
        *next += muster->sets[convoy.first].count;
    return convoy;
}

static void form_convoys(struct muster *muster) {
    struct fleet *fleet = &muster->fleet;
    struct convoys *convoys = muster->convoys;
    struct manifest *manifests = NEW_ARRAY(fleet->arena, struct manifest, muster->leg_count);
    for (size_t next = 0; next < muster->leg_count;) {
        struct manifest *manifest = &manifests[convoys->count];
        struct convoy convoy = form_convoy(muster, &next, manifest);
        if (convoy.count < LEAST_UNITS)
            continue;
        APPEND(fleet->arena, convoys->list, convoys->count, convoy);
        fleet->memory_count = MAX(fleet->memory_count, manifest->memory_count);
        fleet->piece_count = MAX(fleet->piece_count, piece_count(manifest));
    }
    const char *source = convoys->count > 0 ? fleet_source(fleet) : NULL;
    int work_groups = fleet->plan->target.compute_units;
    for (size_t i = 0; i < convoys->count; i++) {
        struct kernel *kernel = convoys->list[i].set.kernels;
        *kernel = (struct kernel){.name = "convoy_kernel",
                                  .source = source,
                                  .work_groups = SIZE(work_groups),
                                  .local_size = (size_t)fleet->work_group,
                                  .stacked_jobs = kernel->stacked_jobs,
                                  .slice_grain = work_groups};
        manifest_close(fleet, &manifests[i], kernel);
    }
}

static void muster_run(void *context) {
    struct muster *muster = context;
    struct fleet *fleet = &muster->fleet;
    const struct plan *plan = fleet->plan;
    muster->convoys = NEW(fleet->arena, struct convoys);
    muster->convoys->arena = fleet->arena;
    muster->sets = NEW_ARRAY(fleet->arena, struct kernel_set, plan->unit_count);
    for (size_t i = 0, count; i < plan->unit_count; i += count + 1) {
        count = count_candidates(plan, i);
        for (size_t j = 0; count >= LEAST_UNITS && j < count; j++)
            write_legs(muster, i + j);
    }
    for (size_t i = 0; i < plan->unit_count; i++)
        i += take_legs(muster, i);
    for (size_t i = 0; i < muster->leg_count; i++)
        body_take_leg(fleet, &muster->legs[i]);
    form_convoys(muster);
}

struct convoys *convoys_write(const struct plan *plan, struct gpufuse_error *error) {
    struct arena *arena = arena_new(error);
    struct muster muster = {
        .fleet = {.arena = arena, .plan = plan, .work_group = work_group_of(plan)}};
    if (arena && arena_run(arena, muster_run, &muster, error) &&
        algebra_check(plan->algebra, error))
        return muster.convoys;
    arena_free(arena);
    return NULL;
}

void convoys_free(struct convoys *convoys) {
    if (convoys)
        arena_free(convoys->arena);
}
