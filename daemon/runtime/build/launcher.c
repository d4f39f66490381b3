#include "daemon/runtime/build/launcher.h"

#include "daemon/base/allocate.h"
#include "daemon/kernels/writer/family.h"

#include <string.h>

#define NEVER_SET (UINT64_C(1) << 63)

/* A first guess, from one compute unit's usual share of bandwidth and arithmetic. */
double launch_guess(const struct launch *launch, const struct device *device,
                    const int64_t *figures) {
    double bytes = (double)size_in(launch->unit->bytes_moved, figures);
    double units = device->target.compute_units > 0 ? device->target.compute_units : 1;
    double bytes_each = device->is_cpu ? 5 : 20, work_each = device->is_cpu ? 10 : 400;
    return COMMAND_OVERHEAD +
           (bytes / bytes_each + unit_work(launch->unit, figures) / work_each) / units;
}

static struct launcher *launcher_of_set(struct programs *programs, struct kernel_set *set,
                                        const struct unit *unit, enum urgency urgency,
                                        struct origin origin, struct gpufuse_error *error) {
    struct launcher *launcher =
        allocate(1, sizeof *launcher + set->count * sizeof(struct launch), error);
    if (!launcher) {
        kernel_set_free(set);
        return NULL;
    }
    *launcher = (struct launcher){.references = 1,
                                  .set = set,
                                  .scratch_bytes = set->scratch_bytes,
                                  .launch_count = set->count,
                                  .programs = programs,
                                  .urgency = urgency,
                                  .origin = origin};
    for (size_t i = 0; i < set->count; i++) {
        const struct kernel *kernel = &set->kernels[i];
        launcher->launches[i] = (struct launch){
            .program = program_request(programs, kernel, urgency, origin, error),
            .unit = unit,
            .work_groups = kernel->work_groups,
            .local_size = kernel->local_size,
            .slice_grain = kernel->slice_grain,
            .stacked_jobs = kernel->stacked_jobs,
            .has_crews = kernel->has_crews,
            .pace = 1,
        };
        if (!launcher->launches[i].program) {
            launcher_release(launcher);
            return NULL;
        }
    }
    return launcher;
}

struct launcher *launcher_start(struct programs *programs, const struct plan *plan,
                                const struct unit *unit, const struct schedule *schedule,
                                enum tier tier, enum urgency urgency, struct origin origin,
                                struct gpufuse_error *error) {
    struct kernel_set *set = kernel_set_write(plan, unit, schedule, tier, error);
    struct launcher *launcher =
        set ? launcher_of_set(programs, set, unit, urgency, origin, error) : NULL;
    if (launcher) {
        launcher->schedule = *schedule;
        launcher->tier = tier;
    }
    return launcher;
}

struct launcher *launcher_start_convoy(struct programs *programs, struct convoy *convoy,
                                       enum urgency urgency, struct origin origin,
                                       struct gpufuse_error *error) {
    struct launcher *launcher =
        launcher_of_set(programs, &convoy->set, NULL, urgency, origin, error);
    if (launcher) {
        launcher->whole = convoy->whole;
        launcher->is_convoy = true;
        launcher->launches[0].unit = &launcher->whole;
    }
    return launcher;
}

static struct slot slot_of(const struct argument *argument) {
    static const struct slot by_kind[] = {
        [ARGUMENT_BUFFER] = {.source = SLOT_MEMORY, .place = PLACE_BUFFERS},
        [ARGUMENT_OFFSET] = {.source = SLOT_OFFSET, .place = PLACE_BUFFERS},
        [ARGUMENT_SCRATCH] = {.source = SLOT_MEMORY, .place = PLACE_SCRATCH},
        [ARGUMENT_SCRATCH_OFFSET] = {.source = SLOT_OFFSET, .place = PLACE_SCRATCH},
        [ARGUMENT_FAULT] = {.source = SLOT_MEMORY, .place = PLACE_FAULT},
        [ARGUMENT_FAULT_OFFSET] = {.source = SLOT_OFFSET, .place = PLACE_FAULT},
        [ARGUMENT_SEED] = {.source = SLOT_OFFSET, .place = PLACE_SEED},
        [ARGUMENT_VALUE] = {.source = SLOT_FIGURE},
        [ARGUMENT_TABLE] = {.source = SLOT_MEMORY, .place = PLACE_TABLE},
        [ARGUMENT_COLUMN_COUNT] = {.source = SLOT_COLUMN_COUNT},
        [ARGUMENT_JOB_COUNT] = {.source = SLOT_JOB_COUNT},
        [ARGUMENT_COUNTERS] = {.source = SLOT_COUNTERS},
    };
    struct slot slot = by_kind[argument->kind];
    slot.place += argument->buffer;
    slot.figure = argument->value;
    slot.last = NEVER_SET;
    slot.in_table = argument->in_table;
    slot.bytes = argument_bytes(argument);
    return slot;
}

static cl_int slot_set_number(struct launch *launch, const struct slot *slot, uint64_t number) {
    uint32_t narrow = (uint32_t)number;
    const void *bytes = slot->bytes == sizeof narrow ? (void *)&narrow : &number;
    if (!slot->is_packed)
        return clSetKernelArg(launch->kernel, slot->argument, slot->bytes, bytes);
    memcpy(launch->pieces + slot->argument, bytes, slot->bytes);
    launch->stale_pieces |= UINT64_C(1) << slot->argument / PIECE_BYTES |
                            UINT64_C(1) << (slot->argument + slot->bytes - 1) / PIECE_BYTES;
    return CL_SUCCESS;
}

static bool launch_fits(struct launcher *launcher, const struct launch *launch,
                        struct gpufuse_error *error) {
    const struct device *device = programs_device(launcher->programs);
    size_t most;
    if (device->target.family->understates_work_groups ||
        clGetKernelWorkGroupInfo(launch->kernel, device->id, CL_KERNEL_WORK_GROUP_SIZE, sizeof most,
                                 &most, NULL) != CL_SUCCESS ||
        launch->local_size <= most)
        return true;
    launcher->work_group_limit = (int)most;
    return error_set(error, GPUFUSE_ERROR_LIMIT,
                     "%s has work-groups of %zu, but the device can run it with %zu at most",
                     launch->program->name, launch->local_size, most);
}

static bool launch_finish(struct launch *launch, const struct kernel *kernel,
                          struct gpufuse_error *error) {
    size_t slot_bytes = kernel->argument_count * sizeof *launch->slots;
    launch->slots = allocate(1, slot_bytes + kernel->piece_count * PIECE_BYTES, error);
    if (!launch->slots || !program_await(launch->program, error))
        return false;
    launch->pieces = (unsigned char *)launch->slots + slot_bytes;
    cl_int status;
    launch->kernel = clCreateKernel(launch->program->handle, kernel->name, &status);
    launch->stale_pieces = (UINT64_C(1) << kernel->piece_count) - 1;
    for (size_t i = 0, packed_bytes = 0; status == CL_SUCCESS && i < kernel->argument_count; i++) {
        const struct argument *argument = &kernel->arguments[i];
        struct slot slot = slot_of(argument);
        slot.is_packed = i >= kernel->argument_count - kernel->packed_count;
        slot.argument = (cl_uint)(slot.is_packed ? packed_bytes : kernel->piece_count + i);
        packed_bytes += slot.is_packed ? slot.bytes : 0;
        if (argument->kind == ARGUMENT_NO_MEMORY)
            status = clSetKernelArg(launch->kernel, slot.argument, sizeof(cl_mem), NULL);
        else if (argument->kind == ARGUMENT_VALUE && !argument->value.formula &&
                 !argument->in_table)
            status = slot_set_number(launch, &slot, argument->value.at_hand);
        else
            launch->slots[launch->slot_count++] = slot;
    }
    return driver_check(status, "setting up a kernel", error);
}

bool launcher_finish(struct launcher *launcher, struct gpufuse_error *error) {
    for (size_t i = 0; i < launcher->launch_count; i++)
        if (!launch_finish(&launcher->launches[i], &launcher->set->kernels[i], error) ||
            !launch_fits(launcher, &launcher->launches[i], error))
            return false;
    kernel_set_free(launcher->set);
    launcher->set = NULL;
    return true;
}

static bool launcher_replace(struct launcher **launcher, const struct plan *plan,
                             const struct unit *unit, const struct schedule *schedule,
                             struct gpufuse_error *error) {
    struct launcher *old = *launcher;
    struct launcher *new = launcher_start(old->programs, plan, unit, schedule, TIER_GENERAL,
                                          old->urgency, old->origin, error);
    if (!new)
        return false;
    launcher_release(old);
    *launcher = new;
    return launcher_finish(new, error);
}

bool launcher_finish_or_replace(struct launcher **launcher, const struct plan *plan,
                                const struct unit *unit, struct gpufuse_error *error) {
    if (launcher_finish(*launcher, error))
        return true;
    struct schedule schedule = schedule_default(plan, unit);
    if ((*launcher)->tier == TIER_SPECIALISED &&
        launcher_replace(launcher, plan, unit, &schedule, error))
        return true;
    /* The smaller kernel is another, and may have a lower limit still. */
    for (int most; (most = (*launcher)->work_group_limit) > 0;) {
        (*launcher)->work_group_limit = 0;
        if (schedule_shrink(plan, unit, most, &schedule) &&
            launcher_replace(launcher, plan, unit, &schedule, error))
            return true;
    }
    return false;
}

void launcher_release(struct launcher *launcher) {
    if (!launcher || --launcher->references > 0)
        return;
    for (size_t i = 0; i < launcher->launch_count; i++) {
        struct launch *launch = &launcher->launches[i];
        if (launch->kernel)
            clReleaseKernel(launch->kernel);
        program_release(launch->program);
        free(launch->slots);
    }
    if (launcher->set)
        kernel_set_free(launcher->set);
    free(launcher);
}

void kernel_set_hash(const struct kernel_set *set, bool with_values, struct hasher *hasher) {
    for (const struct kernel *kernel = set->kernels; kernel < set->kernels + set->count; kernel++) {
        hasher_add_text(hasher, kernel->source);
        if (!with_values)
            continue;
        hasher_add_number(hasher, size_estimate(kernel->work_groups));
        hasher_add_number(hasher, kernel->local_size);
        for (size_t i = 0; i < kernel->argument_count; i++)
            if (kernel->arguments[i].kind == ARGUMENT_VALUE)
                hasher_add_number(hasher, size_estimate(kernel->arguments[i].value));
    }
}

static bool unit_key(const struct device *device, const struct plan *plan, const struct unit *unit,
                     bool is_family, struct key *key, struct gpufuse_error *error) {
    struct schedule schedule = schedule_default(plan, unit);
    struct kernel_set *set = kernel_set_write(plan, unit, &schedule,
                                              is_family ? TIER_GENERAL : tier_to_tune(plan), error);
    if (!set)
        return false;
    struct hasher hasher;
    device_start_key(device, &hasher, "unit");
    hasher_add_number(&hasher, plan->graph->reproducible);
    kernel_set_hash(set, !is_family, &hasher);
    *key = hasher_finish(&hasher);
    kernel_set_free(set);
    return true;
}

bool tuning_key(const struct device *device, const struct plan *plan, const struct unit *unit,
                struct key *key, struct gpufuse_error *error) {
    return unit_key(device, plan, unit, false, key, error);
}

bool family_key(const struct device *device, const struct plan *plan, const struct unit *unit,
                struct key *key, struct gpufuse_error *error) {
    return unit_key(device, plan, unit, true, key, error);
}

static uint64_t slot_value(const struct slot *slot, const struct place *places,
                           const int64_t *figures) {
    if (slot->source == SLOT_FIGURE)
        return (uint64_t)size_in(slot->figure, figures);
    const struct place *place = &places[slot->place];
    return slot->source == SLOT_OFFSET ? (uint64_t)place->offset
           : place->memory             ? place->memory->serial
                                       : 0;
}

static cl_int launch_set_pieces(struct launch *launch) {
    for (; launch->stale_pieces; launch->stale_pieces &= launch->stale_pieces - 1) {
        size_t piece = (size_t)__builtin_ctzll(launch->stale_pieces);
        cl_int status = clSetKernelArg(launch->kernel, (cl_uint)piece, PIECE_BYTES,
                                       launch->pieces + piece * PIECE_BYTES);
        if (status != CL_SUCCESS)
            return status;
    }
    return CL_SUCCESS;
}

cl_int launch_set_arguments(struct launch *launch, const struct place *places,
                            const int64_t *figures, size_t jobs, cl_mem counters) {
    for (struct slot *slot = launch->slots; slot < launch->slots + launch->slot_count; slot++) {
        bool names_column = slot->in_table || slot->source == SLOT_COLUMN_COUNT;
        uint64_t wanted = names_column                     ? slot->column
                          : slot->source == SLOT_JOB_COUNT ? jobs
                          : slot->source == SLOT_COUNTERS  ? (uintptr_t)counters
                                                           : slot_value(slot, places, figures);
        if (slot->last == wanted && wanted != NEVER_SET)
            continue;
        cl_mem handle = slot->source == SLOT_COUNTERS           ? counters
                        : slot->source == SLOT_MEMORY && wanted ? places[slot->place].memory->handle
                                                                : NULL;
        cl_int status = slot->source == SLOT_MEMORY || slot->source == SLOT_COUNTERS
                            ? clSetKernelArg(launch->kernel, slot->argument, sizeof handle, &handle)
                            : slot_set_number(launch, slot, wanted);
        slot->last = status == CL_SUCCESS ? wanted : NEVER_SET;
        if (status != CL_SUCCESS)
            return status;
    }
    return launch_set_pieces(launch);
}

static size_t launch_column_count(const struct launch *launch) {
    size_t count = 0;
    for (size_t i = 0; i < launch->slot_count; i++)
        count += launch->slots[i].in_table;
    return count;
}

/* Slots with the same meaning share a column. */
static size_t routine_column_for(struct routine *routine, const struct slot *slot) {
    for (size_t i = routine->column_count; i-- > 0;) {
        const struct slot *other = routine->columns[i];
        if (other->source == slot->source && other->place == slot->place &&
            size_same(other->figure, slot->figure))
            return i;
    }
    routine->columns[routine->column_count] = slot;
    return routine->column_count++;
}

static void routine_lay_out_table(struct routine *routine) {
    struct launch **end = routine->launches + routine->launch_count;
    for (struct launch **launch = routine->launches; launch < end; launch++)
        for (size_t i = 0; i < (*launch)->slot_count; i++)
            if ((*launch)->slots[i].in_table)
                (*launch)->slots[i].column = routine_column_for(routine, &(*launch)->slots[i]);
    for (struct launch **launch = routine->launches; launch < end; launch++)
        for (size_t i = 0; i < (*launch)->slot_count; i++)
            if ((*launch)->slots[i].source == SLOT_COLUMN_COUNT)
                (*launch)->slots[i].column = routine->column_count;
}

struct routine *routine_create(struct workers *errands, struct launcher *const *launchers,
                               size_t count, struct gpufuse_error *error) {
    size_t pointers = count;
    size_t launch_count = 0;
    for (size_t i = 0; i < count; i++) {
        launch_count += launchers[i]->launch_count;
        for (size_t j = 0; j < launchers[i]->launch_count; j++)
            pointers += 1 + launch_column_count(&launchers[i]->launches[j]);
    }
    struct routine *routine = allocate(1, sizeof *routine + pointers * sizeof(void *), error);
    if (!routine)
        return NULL;
    routine->references = 1;
    routine->errands = errands;
    routine->launchers = (struct launcher **)(routine + 1);
    routine->launches = (struct launch **)(routine->launchers + count);
    routine->columns = (const struct slot **)(routine->launches + launch_count);
    for (size_t i = 0; i < count; i++) {
        struct launcher *launcher = routine->launchers[routine->launcher_count++] = launchers[i];
        launcher->references++;
        routine->has_convoys |= launcher->is_convoy;
        for (size_t j = 0; j < launcher->launch_count; j++) {
            routine->launches[routine->launch_count++] = &launcher->launches[j];
            routine->stacked_jobs = MAX(routine->stacked_jobs, launcher->launches[j].stacked_jobs);
        }
    }
    routine_lay_out_table(routine);
    return routine;
}

void routine_write_row(const struct routine *routine, const struct place *places,
                       const int64_t *figures, uint64_t *row) {
    for (size_t i = 0; i < routine->column_count; i++)
        row[i] = slot_value(routine->columns[i], places, figures);
}

uint64_t routine_scratch_bytes(const struct routine *routine, const int64_t *figures) {
    int64_t most = 0;
    for (size_t i = 0; i < routine->launcher_count; i++)
        most = MAX(most, size_in(routine->launchers[i]->scratch_bytes, figures));
    return (uint64_t)most;
}

static void routine_free(struct task *task) {
    struct routine *routine = CONTAINER_OF(task, struct routine, freeing);
    for (size_t i = 0; i < routine->launcher_count; i++)
        launcher_release(routine->launchers[i]);
    free(routine);
}

void routine_release(struct routine *routine) {
    if (routine && --routine->references == 0)
        workers_post(routine->errands, &routine->freeing, routine_free);
}
