#include "daemon/runtime/models/executable.h"

#include "daemon/base/allocate.h"
#include "daemon/base/clock.h"
#include "proto/dtype.h"

struct plan *model_plan(const struct model *model, struct plan_request request,
                        struct gpufuse_error *error) {
    request.target = &model->engine->device->target;
    request.constants = (const void *const *)model->shape_constants;
    return plan_build(model->graph, &request, error);
}

static uint64_t buffer_bytes(const struct plan_buffer *buffer) {
    return (uint64_t)buffer->count.at_hand * dtype_size(buffer->dtype);
}

static struct weight *executable_weight(const struct executable *executable, size_t index) {
    const struct plan_buffer *buffer = &executable->plan->buffers[index];
    return buffer->role == BUFFER_CONSTANT ? executable->model->weights[buffer->port]
                                           : executable->weights[index];
}

static bool executable_upload_tables(struct executable *executable, struct gpufuse_error *error) {
    const struct model *model = executable->model;
    for (size_t i = 0; i < executable->plan->buffer_count; i++) {
        const struct plan_buffer *buffer = &executable->plan->buffers[i];
        if (buffer->role == BUFFER_TABLE &&
            !(executable->weights[i] = weight_upload(model->engine->weights, model->owner,
                                                     buffer->data, buffer_bytes(buffer), error)))
            return false;
    }
    return true;
}

static bool executable_gather_weights(struct executable *executable, const struct unit *unit,
                                      struct weight_set *set, struct gpufuse_error *error) {
    for (size_t i = 0; i < unit->access_count; i++) {
        size_t index = unit->accesses[i].buffer;
        struct weight *weight = executable_weight(executable, index);
        if (weight &&
            !weight_set_add(set, weight, &executable->pinned_places[PLACE_BUFFERS + index].memory,
                            error))
            return false;
    }
    return true;
}

/* The prepare stage */

/* Names what the unit writes to `output` by all that decides it: the kernels, their values, what
 * they read, and which of their arguments it is. */
static struct key prepared_key(const struct executable *executable, const struct unit *unit,
                               const struct kernel_set *set, size_t output) {
    struct hasher hasher;
    hasher_start(&hasher, "prepared");
    hasher_add_number(&hasher, executable->model->owner->user);
    hasher_add_number(&hasher, buffer_bytes(&executable->plan->buffers[output]));
    kernel_set_hash(set, true, &hasher);
    for (const struct kernel *kernel = set->kernels; kernel < set->kernels + set->count; kernel++) {
        for (size_t i = 0; i < kernel->argument_count; i++) {
            if (kernel->arguments[i].kind != ARGUMENT_BUFFER)
                continue;
            size_t buffer = kernel->arguments[i].buffer;
            bool written = false;
            for (size_t j = 0; j < unit->access_count; j++)
                written |= unit->accesses[j].buffer == buffer && unit->accesses[j].writes;
            hasher_add_number(&hasher, written + (buffer == output));
            if (!written)
                hasher_add(&hasher, &executable_weight(executable, buffer)->entry.key,
                           sizeof(struct key));
        }
    }
    return hasher_finish(&hasher);
}

struct preparing {
    struct executable *executable;
    struct launcher *launcher;
    struct weight_set weights;
    bool is_pinned;
};

static bool preparing_furnish(void *context, struct gpufuse_error *error) {
    const struct preparing *preparing = context;
    const struct model *model = preparing->executable->model;
    uint64_t bytes = preparing->launcher->scratch_bytes.at_hand;
    return bytes == 0 ||
           (preparing->executable->pinned_places[PLACE_SCRATCH].memory =
                memory_allocate(model->engine->allocator, model->owner->quota, bytes, error));
}

static bool preparing_run(struct preparing *preparing, const struct unit *unit,
                          struct gpufuse_error *error) {
    struct executable *executable = preparing->executable;
    const struct engine *engine = executable->model->engine;
    struct job job = {.stream = &executable->model->owner->chores,
                      .places = executable->pinned_places};
    if (!(job.routine = routine_create(engine->errands, &preparing->launcher, 1, error)))
        return false;
    preparing->is_pinned =
        executable_gather_weights(executable, unit, &preparing->weights, error) &&
        weight_set_pin(&preparing->weights, preparing_furnish, preparing, error);
    bool ran = preparing->is_pinned && scheduler_run(engine->scheduler, &job, NULL, error);
    memory_release(executable->pinned_places[PLACE_SCRATCH].memory);
    executable->pinned_places[PLACE_SCRATCH].memory = NULL;
    routine_release(job.routine);
    return ran;
}

/* If only some of its results are at hand, the unit writes the same again over those. */
static bool executable_prepare(struct executable *executable, const struct unit *unit,
                               struct launcher **launcher, struct gpufuse_error *error) {
    const struct model *model = executable->model;
    bool *to_fill = allocate(unit->access_count, sizeof *to_fill, error);
    if (!to_fill)
        return false;
    bool sound = true, to_run = false;
    for (size_t i = 0; sound && i < unit->access_count; i++) {
        size_t index = unit->accesses[i].buffer;
        if (!unit->accesses[i].writes || executable->weights[index])
            continue;
        struct key key = prepared_key(executable, unit, (*launcher)->set, index);
        struct weight *weight = executable->weights[index] =
            weight_acquire(model->engine->weights, model->owner, &key,
                           buffer_bytes(&executable->plan->buffers[index]), &to_fill[i], error);
        sound = weight != NULL;
        to_run |= to_fill[i];
    }
    sound =
        sound && (!to_run || launcher_finish_or_replace(launcher, executable->plan, unit, error));
    struct preparing preparing = {.executable = executable, .launcher = *launcher};
    sound = sound && (!to_run || preparing_run(&preparing, unit, error));
    for (size_t i = 0; i < unit->access_count; i++)
        if (to_fill[i])
            weight_settle(executable->weights[unit->accesses[i].buffer], sound);
    if (preparing.is_pinned)
        weight_set_unpin(&preparing.weights);
    weight_set_clear(&preparing.weights);
    free(to_fill);
    return sound;
}

/* Building */

static struct choice find_choice(const struct engine *engine, const struct plan *plan,
                                 const struct unit *unit) {
    struct choice choice = {.tier = tier_to_tune(plan)};
    struct key key;
    bool is_known = unit->stage == STAGE_RUN &&
                    tuning_key(engine->device, plan, unit, &key, NULL) &&
                    cache_find_schedule(engine->cache, &key, &choice.schedule);
    return is_known ? choice : (struct choice){0};
}

static struct plan *plan_if_tuned(const struct model *model, struct plan_request request) {
    struct gpufuse_error ignored;
    request.scope = SCOPE_SHAPE;
    struct plan *plan = model_plan(model, request, &ignored);
    for (size_t i = 0; plan && i < plan->unit_count; i++)
        if (find_choice(model->engine, plan, &plan->units[i]).schedule.work_group)
            return plan;
    plan_free(plan);
    return NULL;
}

static struct plan *plan_for_order(const struct executable_order *order,
                                   struct gpufuse_error *error) {
    struct plan *plan = model_plan(order->model, *order->request, error), *tuned = NULL;
    if (plan && plan->scope == SCOPE_CLASS && order->urgency == URGENCY_JOB)
        tuned = plan_if_tuned(order->model, *order->request);
    if (tuned)
        plan_free(plan);
    return tuned ? tuned : plan;
}

static struct launcher *executable_start_unit(struct executable *executable,
                                              const struct executable_order *order, size_t index,
                                              struct gpufuse_error *error) {
    const struct engine *engine = executable->model->engine;
    const struct plan *plan = executable->plan;
    const struct unit *unit = &plan->units[index];
    struct choice choice = order->choices ? order->choices[index] : (struct choice){0};
    if (!choice.schedule.work_group)
        choice = find_choice(engine, plan, unit);
    struct gpufuse_error ignored;
    struct launcher *launcher = NULL;
    if (choice.schedule.work_group && schedule_fits(plan, unit, &choice.schedule))
        launcher = launcher_start(engine->programs, plan, unit, &choice.schedule, choice.tier,
                                  order->urgency, order->origin, &ignored);
    if (launcher)
        return launcher;
    executable->is_tuned &= unit->stage == STAGE_PREPARE;
    struct schedule schedule = schedule_default(plan, unit);
    return launcher_start(engine->programs, plan, unit, &schedule, TIER_GENERAL, order->urgency,
                          order->origin, error);
}

/* Jobs can do without them, so a failure counts only if it loses a guard. */
static void executable_start_convoys(struct executable *executable,
                                     const struct executable_order *order) {
    bool suits = plan_suits_convoys(executable->plan);
    executable->lacks_convoys = suits && !order->wants_convoys;
    if (suits && order->wants_convoys)
        executable->convoys = convoys_write(executable->plan, NULL);
    for (size_t i = 0; executable->convoys && i < executable->convoys->count; i++) {
        struct launcher *launcher = launcher_start_convoy(executable->model->engine->programs,
                                                          &executable->convoys->list[i],
                                                          order->urgency, order->origin, NULL);
        if (!launcher)
            break;
        executable->launchers[executable->launcher_count++] = launcher;
    }
}

static void executable_drop_launchers(struct executable *executable) {
    for (size_t i = 0; executable->launchers && i < executable->launcher_count; i++)
        launcher_release(executable->launchers[i]);
    free(executable->launchers);
    executable->launchers = NULL;
    convoys_free(executable->convoys);
    executable->convoys = NULL;
}

static void executable_free(struct task *task) {
    struct executable *executable = CONTAINER_OF(task, struct executable, freeing);
    executable_drop_launchers(executable);
    routine_release(executable->routine);
    routine_release(executable->in_convoys);
    weight_set_clear(&executable->weight_set);
    for (size_t i = 0; executable->weights && i < executable->plan->buffer_count; i++)
        weight_release(executable->weights[i]);
    plan_free(executable->plan);
    model_release(executable->model);
    free(executable->weights);
    free(executable->pinned_places);
    free(executable);
}

struct executable *executable_start(const struct executable_order *order,
                                    struct gpufuse_error *error) {
    struct plan *plan = plan_for_order(order, error);
    struct executable *executable = plan ? allocate(1, sizeof *executable, error) : NULL;
    if (!executable) {
        plan_free(plan);
        return NULL;
    }
    order->model->references++;
    *executable = (struct executable){
        .references = 1,
        .model = order->model,
        .plan = plan,
        .is_tuned = true,
        .pinned_places = allocate(PLACE_BUFFERS + plan->buffer_count, sizeof(struct place), error),
        .place_count = PLACE_BUFFERS + plan->buffer_count,
        .weights = allocate(plan->buffer_count, sizeof(struct weight *), error),
        .launchers = allocate(2 * plan->unit_count, sizeof(struct launcher *), error),
        .launcher_count = plan->unit_count,
    };
    bool started = executable->pinned_places && executable->weights && executable->launchers;
    for (size_t i = 0; started && i < plan->unit_count; i++)
        started =
            (executable->launchers[i] = executable_start_unit(executable, order, i, error)) != NULL;
    if (started)
        executable_start_convoys(executable, order);
    if (started && algebra_check(plan->algebra, error))
        return executable;
    executable_free(&executable->freeing);
    return NULL;
}

bool executable_notify(struct executable *executable, struct program_notice *notice) {
    for (; executable->built_count < executable->launcher_count; executable->built_count++) {
        const struct launcher *launcher = executable->launchers[executable->built_count];
        for (size_t i = 0, count = launcher->launch_count; i < count; i++)
            if (program_notify(launcher->launches[i].program, notice))
                return true;
    }
    return false;
}

/* What no run unit reads has done its part. */
static bool executable_sort_weights(struct executable *executable, struct gpufuse_error *error) {
    const struct plan *plan = executable->plan;
    bool *is_read = allocate(plan->buffer_count, sizeof *is_read, error), sorted = is_read != NULL;
    for (size_t i = 0; sorted && i < plan->unit_count; i++) {
        const struct unit *unit = &plan->units[i];
        for (size_t j = 0; unit->stage == STAGE_RUN && j < unit->access_count; j++)
            is_read[unit->accesses[j].buffer] = true;
        sorted = unit->stage == STAGE_PREPARE ||
                 executable_gather_weights(executable, unit, &executable->weight_set, error);
    }
    if (sorted && weight_set_try_pin(&executable->weight_set)) /* which claims them */
        weight_set_unpin(&executable->weight_set);
    for (size_t i = 0; sorted && i < plan->buffer_count; i++)
        if (!is_read[i] && executable_weight(executable, i))
            weight_spend(executable_weight(executable, i));
    free(is_read);
    return sorted;
}

/* Of the units from `first` on. NULL if it has no convoys, or anything fails. */
static struct routine *executable_route_convoys(struct executable *executable, size_t first) {
    size_t unit_count = executable->plan->unit_count, count = 0;
    size_t convoy_count = executable->launcher_count - unit_count;
    struct launcher **list = convoy_count > 0 ? allocate(unit_count, sizeof *list, NULL) : NULL;
    bool finished = list != NULL;
    for (size_t i = first, next = 0; finished && i < unit_count; count++) {
        const struct convoy *convoy = &executable->convoys->list[next];
        bool begins = next < convoy_count && convoy->first == i;
        list[count] = executable->launchers[begins ? unit_count + next++ : i];
        finished = !begins || launcher_finish(list[count], NULL);
        i += begins ? convoy->count : 1;
    }
    struct routine *routine =
        finished ? routine_create(executable->model->engine->errands, list, count, NULL) : NULL;
    free(list);
    return routine;
}

bool executable_finish(struct executable *executable, struct gpufuse_error *error) {
    const struct plan *plan = executable->plan;
    struct launcher **launchers = executable->launchers;
    if (!executable_upload_tables(executable, error))
        return false;
    size_t first = 0;
    for (size_t i = 0; i < plan->unit_count; i++) {
        const struct unit *unit = &plan->units[i];
        first += unit->stage == STAGE_PREPARE;
        if (unit->stage == STAGE_PREPARE
                ? !executable_prepare(executable, unit, &launchers[i], error)
                : !launcher_finish_or_replace(&launchers[i], plan, unit, error))
            return false;
    }
    *(plan->scope == SCOPE_BATCH ? &executable->routine : &executable->in_convoys) =
        executable_route_convoys(executable, first);
    if (!executable->routine)
        executable->routine = routine_create(executable->model->engine->errands, launchers + first,
                                             plan->unit_count - first, error);
    executable_drop_launchers(executable);
    return executable->routine && executable_sort_weights(executable, error);
}

static void executable_come_back(struct task *task) {
    struct executable *executable = CONTAINER_OF(task, struct executable, recalling);
    struct gpufuse_error ignored;
    if (weight_set_pin(&executable->weight_set, NULL, NULL, &ignored))
        weight_set_unpin(&executable->weight_set);
    executable->next_recall = clock_now() + SECOND;
    executable_release(executable);
}

void executable_recall(struct executable *executable) {
    if (clock_now() < executable->next_recall)
        return;
    executable->next_recall = INT64_MAX;
    executable->references++;
    workers_post(executable->model->engine->errands, &executable->recalling, executable_come_back);
}

void executable_release(struct executable *executable) {
    if (executable && --executable->references == 0)
        workers_post(executable->model->engine->errands, &executable->freeing, executable_free);
}
