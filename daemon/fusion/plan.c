#include "daemon/fusion/planner.h"
#include "proto/error.h"

/* Some of a kernel's arguments are kept for sizes and scalars. */
#define SPARE_BUFFERS 20
#define MAX_BUFFERS 120

static const struct planning_pass {
    const char *name;
    void (*run)(struct planner *planner);
    void (*invariants)(const struct planner *planner); /* that hold from here on */
} passes[] = {
    {.name = "lower", .run = nodes_lower, .invariants = invariants_of_nodes},
    {.name = "anchors", .run = anchors_grow, .invariants = invariants_of_anchors},
    {.name = "bulk", .run = bulk_bound},
    {.name = "storage", .run = storage_choose, .invariants = invariants_of_groups},
    {.name = "order", .run = groups_order},
    {.name = "overlaps", .run = overlaps_resolve},
    {.name = "siblings", .run = siblings_merge},
    {.name = "riders", .run = riders_merge},
    {.name = "heirs", .run = heirs_find},
    {.name = "early", .run = carried_mark_early},
    {.name = "units", .run = units_make, .invariants = invariants_of_units},
    {.name = "lifetimes", .run = lifetimes_pack, .invariants = invariants_of_arena},
};

struct group *planner_add_group(struct planner *planner, enum unit_kind kind,
                                const struct node *first, size_t rank) {
    struct group *group = NEW(planner->arena, struct group);
    *group = (struct group){.id = planner->group_count,
                            .kind = kind,
                            .stage = first->varying ? STAGE_RUN : STAGE_PREPARE,
                            .rank = rank,
                            .placements = planner->placements};
    APPEND(planner->arena, planner->groups, planner->group_count, group);
    return group;
}

static void run_pass(struct planner *planner, const struct planning_pass *pass) {
    struct plan *plan = planner->plan;
    planner->pass = pass->name;
    pass->run(planner);
    for (const struct planning_pass *done = passes; GPUFUSE_CHECK_PASSES && done <= pass; done++)
        if (done->invariants)
            done->invariants(planner);
    if (planner->request->dumps_passes) {
        struct pass_dump dump = {.pass = pass->name, .text = planner_dump(planner)};
        APPEND(planner->arena, plan->dumps, plan->dump_count, dump);
    }
}

static void run_passes(void *context) {
    struct planner *planner = context;
    const struct target *target = planner->request->target;
    const struct graph *graph = planner->builder.graph;
    if (graph->uses_f64 && !target->has_f64)
        arena_fail(planner->arena, GPUFUSE_ERROR_UNSUPPORTED, "this device has no f64");
    planner->plan = NEW(planner->arena, struct plan);
    *planner->plan = (struct plan){.graph = graph,
                                   .target = *target,
                                   .job_target = *target,
                                   .scope = planner->request->scope,
                                   .arena = planner->arena};
    /* A reproducible workload's choices must be those of its class, whatever the plan is for. */
    if (planner->request->scope == SCOPE_BATCH && !graph->reproducible)
        planner->plan->job_target.compute_units = MAX(target->compute_units / USUAL_BATCH, 1);
    bool has_class = planner->request->scope != SCOPE_SHAPE || graph->reproducible;
    if (has_class && !(planner->plan->algebra = algebra_new(NULL)))
        arena_fail(planner->arena, GPUFUSE_ERROR_MEMORY, "out of memory");
    for (size_t i = 0; i < sizeof passes / sizeof *passes; i++)
        run_pass(planner, &passes[i]);
}

struct plan *plan_build(const struct graph *graph, const struct plan_request *request,
                        struct gpufuse_error *error) {
    struct arena *arena = arena_new(error);
    if (!arena)
        return NULL;
    const struct target *target = request->target;
    size_t buffers = target->argument_bytes / BUFFER_ARGUMENT_BYTES - SPARE_BUFFERS;
    struct planner planner = {
        .arena = arena,
        .request = request,
        .builder = {.arena = arena,
                    .graph = graph,
                    .has_tensor_cores = target->matrix != MATRIX_PORTABLE,
                    .panel_bytes = target->panel_bytes,
                    .packs_channels = target->packs_channels,
                    .loops_can_fail = target->cuts_loops,
                    .local_bytes = target_tile_bytes(target),
                    .stores_all = !graph->fuse},
        .max_buffers = (int)MIN(buffers, MAX_BUFFERS),
    };
    if (arena_run(arena, run_passes, &planner, error) &&
        algebra_check(planner.plan->algebra, error))
        return planner.plan;
    if (planner.builder.operation)
        operation_blame(planner.builder.operation, error);
    algebra_free(planner.plan ? planner.plan->algebra : NULL);
    arena_free(arena);
    return NULL;
}

void plan_free(struct plan *plan) {
    if (!plan)
        return;
    algebra_free(plan->algebra);
    arena_free(plan->arena);
}

size_t plan_host_bytes(const struct plan *plan) {
    return arena_bytes(plan->arena) + algebra_bytes(plan->algebra);
}

/* For a bad index, the fault word is one more than the operator's place in the workload. */
void plan_describe_fault(const struct plan *plan, uint32_t fault, struct gpufuse_error *error) {
    if (fault == FAULT_LOOP_CUT) {
        error_set(
            error, GPUFUSE_ERROR_LIMIT,
            "a sum is too long for this driver, which ends a kernel's loops after 65,535 turns");
        return;
    }
    fault &= ~FAULT_EARLY;
    error_set(error, GPUFUSE_ERROR_INDEX, "an index is out of range");
    if (fault - 1 < plan->graph->operation_count)
        operation_blame(&plan->graph->operations[fault - 1], error);
}
