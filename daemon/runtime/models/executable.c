#include "daemon/runtime/models/executable.h"

#include "daemon/base/allocate.h"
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

static const struct weight *executable_weight(const struct executable *executable, size_t index) {
    const struct plan_buffer *buffer = &executable->plan->buffers[index];
    return buffer->role == BUFFER_CONSTANT ? executable->model->weights[buffer->port]
                                           : executable->weights[index];
}

static bool executable_place_buffers(struct executable *executable, struct gpufuse_error *error) {
    const struct model *model = executable->model;
    for (size_t i = 0; i < executable->plan->buffer_count; i++) {
        const struct plan_buffer *buffer = &executable->plan->buffers[i];
        struct place *place = &executable->places[PLACE_BUFFERS + i];
        if (buffer->role == BUFFER_TABLE) {
            executable->weights[i] = weight_upload(model->engine->weights, model->owner,
                                                   buffer->data, buffer_bytes(buffer), error);
            if (!executable->weights[i])
                return false;
        }
        if (buffer->role == BUFFER_TABLE || buffer->role == BUFFER_CONSTANT)
            place->memory = executable_weight(executable, i)->memory;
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

static bool executable_run_launcher(struct executable *executable, struct launcher *launcher,
                                    struct gpufuse_error *error) {
    const struct engine *engine = executable->model->engine;
    struct account *owner = executable->model->owner;
    struct job job = {.stream = &owner->chores, .places = executable->places};
    if (!(job.routine = routine_create(engine->errands, &launcher, 1, error)))
        return false;
    struct memory **scratch = &executable->places[PLACE_SCRATCH].memory;
    uint64_t scratch_bytes = launcher->scratch_bytes.at_hand;
    if (scratch_bytes > 0)
        *scratch = memory_allocate(engine->allocator, owner->quota, scratch_bytes, error);
    bool ran =
        (*scratch || scratch_bytes == 0) && scheduler_run(engine->scheduler, &job, NULL, error);
    memory_release(*scratch);
    *scratch = NULL;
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
        executable->places[PLACE_BUFFERS + index].memory = weight ? weight->memory : NULL;
        sound = weight != NULL;
        to_run |= to_fill[i];
    }
    sound =
        sound && (!to_run || (launcher_finish_or_replace(launcher, executable->plan, unit, error) &&
                              executable_run_launcher(executable, *launcher, error)));
    for (size_t i = 0; i < unit->access_count; i++)
        if (to_fill[i])
            weight_settle(executable->weights[unit->accesses[i].buffer], sound);
    free(to_fill);
    return sound;
}

/* Building */

static struct launcher *executable_start_general(const struct executable *executable,
                                                 const struct unit *unit, struct origin origin,
                                                 struct gpufuse_error *error) {
    struct schedule schedule = schedule_default(executable->plan, unit);
    return launcher_start(executable->model->engine->programs, executable->plan, unit, &schedule,
                          TIER_GENERAL, URGENCY_JOB, origin, error);
}

static struct launcher *executable_start_tuned(const struct executable *executable,
                                               const struct unit *unit, struct origin origin) {
    const struct engine *engine = executable->model->engine;
    const struct plan *plan = executable->plan;
    struct gpufuse_error ignored;
    struct key key;
    struct schedule schedule;
    if (unit->stage != STAGE_RUN ||
        !unit_key(engine->device, plan, unit, TIER_SPECIALISED, &key, &ignored) ||
        !cache_find_schedule(engine->cache, &key, &schedule) ||
        !schedule_fits(plan, unit, &schedule))
        return NULL;
    return launcher_start(engine->programs, plan, unit, &schedule, TIER_SPECIALISED, URGENCY_JOB,
                          origin, &ignored);
}

/* Every build is started before any is waited for. */
static bool executable_build(struct executable *executable, struct launcher **launchers,
                             struct origin origin, struct gpufuse_error *error) {
    const struct plan *plan = executable->plan;
    size_t count = plan->unit_count;
    for (size_t i = 0; i < count; i++) {
        launchers[i] = executable_start_tuned(executable, &plan->units[i], origin);
        if (!launchers[i])
            launchers[i] = executable_start_general(executable, &plan->units[i], origin, error);
        if (!launchers[i])
            return false;
    }
    if (!executable_place_buffers(executable, error))
        return false;
    size_t first = 0;
    for (size_t i = 0; i < count; i++) {
        const struct unit *unit = &plan->units[i];
        first += unit->stage == STAGE_PREPARE;
        if (unit->stage == STAGE_PREPARE
                ? !executable_prepare(executable, unit, &launchers[i], error)
                : !launcher_finish_or_replace(&launchers[i], plan, unit, error))
            return false;
    }
    executable->first_run_unit = first;
    executable->routine =
        routine_create(executable->model->engine->errands, launchers + first, count - first, error);
    return executable->routine != NULL;
}

struct executable *executable_create(struct model *model, struct plan *plan, struct origin origin,
                                     struct gpufuse_error *error) {
    struct executable *executable = allocate(1, sizeof *executable, error);
    if (!executable) {
        plan_free(plan);
        return NULL;
    }
    model->references++;
    model->readers++;
    executable->references = executable->readers = 1;
    executable->model = model;
    executable->plan = plan;
    executable->place_count = PLACE_BUFFERS + plan->buffer_count;
    pthread_mutex_init(&executable->lock, NULL);
    executable->places = allocate(executable->place_count, sizeof *executable->places, error);
    executable->weights = allocate(plan->buffer_count, sizeof *executable->weights, error);
    struct launcher **launchers = allocate(plan->unit_count, sizeof *launchers, error);
    bool built = executable->places && executable->weights && launchers &&
                 executable_build(executable, launchers, origin, error);
    for (size_t i = 0; launchers && i < plan->unit_count; i++)
        launcher_release(launchers[i]);
    free(launchers);
    if (built)
        return executable;
    executable_release(executable);
    return NULL;
}

void executable_stop_reading(struct executable *executable) {
    if (--executable->readers > 0)
        return;
    routine_release(executable->routine);
    plan_free(executable->plan);
    model_stop_reading(executable->model);
    free(executable);
}

static void executable_free(struct task *task) {
    struct executable *executable = CONTAINER_OF(task, struct executable, freeing);
    for (size_t i = 0; executable->weights && i < executable->plan->buffer_count; i++)
        weight_release(executable->weights[i]);
    model_release(executable->model);
    free(executable->weights);
    free(executable->places);
    executable_stop_reading(executable);
}

void executable_release(struct executable *executable) {
    if (executable && --executable->references == 0)
        workers_post(executable->model->engine->errands, &executable->freeing, executable_free);
}

struct routine *executable_routine(struct executable *executable) {
    pthread_mutex_lock(&executable->lock);
    struct routine *routine = executable->routine;
    routine->references++;
    pthread_mutex_unlock(&executable->lock);
    return routine;
}

bool executable_replace(struct executable *executable, size_t index, struct launcher *launcher,
                        struct gpufuse_error *error) {
    size_t count = executable->plan->unit_count - executable->first_run_unit;
    struct launcher **launchers = allocate(count, sizeof *launchers, error);
    if (!launchers)
        return false;
    pthread_mutex_lock(&executable->lock);
    struct routine *old = executable->routine;
    for (size_t i = 0; i < count; i++)
        launchers[i] = i == index ? launcher : old->launchers[i];
    struct routine *routine =
        routine_create(executable->model->engine->errands, launchers, count, error);
    executable->routine = routine ? routine : old;
    pthread_mutex_unlock(&executable->lock);
    if (routine)
        routine_release(old);
    free(launchers);
    return routine != NULL;
}
