/* Writes the legs, and decides where one convoy ends and the next begins. */
#include "daemon/kernels/kinds/convoy/legs.h"

#include <string.h>

#define MOST_SOURCE_BYTES (768 << 10) /* of the bodies, which bounds the time to build */
#define NO_BODY SIZE_MAX
#define MOST_ARGUMENT_BYTES 4096
#define MOST_BYTES (8 << 20) /* that a convoy moves, for each compute unit */

struct muster {
    struct fleet fleet;
    const struct formation *formation;
    struct kernel_set *sets; /* by unit; one that cannot be in a convoy has no kernels */
    struct leg *legs;
    size_t leg_count;
    struct convoys *convoys;
};

/* Jobs that have one crew must agree on the number of tickets. */
static void write_legs(struct muster *muster, size_t index) {
    const struct plan *plan = muster->fleet.plan;
    struct kernel_set set = {.arena = muster->fleet.arena};
    struct schedule schedule = {0};
    if (!formation_schedule(muster->formation, plan, &plan->units[index], &schedule))
        return;
    bool must_agree = plan->scope == SCOPE_BATCH && !muster->fleet.has_crews;
    kernel_set_write_bodies(&set, plan, &plan->units[index], &schedule);
    for (const struct kernel *kernel = set.kernels; kernel < set.kernels + set.count; kernel++)
        if (!kernel->source || (must_agree && kernel->work_groups.formula))
            return;
    muster->sets[index] = set;
}

static bool bodies_are_same(const struct kernel *a, const struct kernel *b) {
    const char **one = a->functions, **other = b->functions;
    while (*one && *other && strcmp(*one, *other) == 0)
        one++, other++;
    return !*one && !*other && strcmp(a->source, b->source) == 0;
}

/* NO_BODY if there is no room for it. */
static size_t find_body(struct fleet *fleet, const struct kernel *kernel) {
    size_t bytes = strlen(kernel->source);
    for (size_t i = 0; i < fleet->body_count; i++) {
        if (bodies_are_same(fleet->bodies[i].kernel, kernel))
            return i;
        bytes += strlen(fleet->bodies[i].kernel->source);
    }
    if (bytes > MOST_SOURCE_BYTES)
        return NO_BODY;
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
            has_room &= find_body(fleet, &set->kernels[i]) != NO_BODY;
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
    return (manifest->memory_count + 4) * sizeof(uint64_t) <= bytes / 4 &&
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
        size_t first = next;
        struct convoy convoy = form_convoy(muster, &next, manifest);
        if (convoy.count < LEAST_UNITS)
            continue;
        struct kernel *kernel = convoy.set.kernels;
        int work_groups = formation_count_work_groups(muster->formation, fleet->plan,
                                                      muster->legs + first, next - first);
        *kernel = (struct kernel){.name = "convoy_kernel",
                                  .work_groups = SIZE(work_groups),
                                  .local_size = (size_t)fleet->work_group,
                                  .stacked_jobs = kernel->stacked_jobs,
                                  .has_crews = fleet->has_crews,
                                  .slice_grain = work_groups};
        APPEND(fleet->arena, convoys->list, convoys->count, convoy);
        fleet->memory_count = MAX(fleet->memory_count, manifest->memory_count);
        fleet->piece_count = MAX(fleet->piece_count, piece_count(manifest));
    }
    const char *source = convoys->count > 0 ? fleet_source(fleet) : NULL;
    for (size_t i = 0; i < convoys->count; i++) {
        convoys->list[i].set.kernels->source = source;
        manifest_close(fleet, &manifests[i], convoys->list[i].set.kernels);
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
        count = formation_count_run(plan, muster->formation, i);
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
    const struct formation *formation = formation_choose(plan);
    int items = formation_work_group(formation, plan);
    struct muster muster = {.fleet = {.arena = arena,
                                      .plan = plan,
                                      .work_group = items,
                                      .has_crews = formation_has_crews(formation, plan)},
                            .formation = formation};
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
