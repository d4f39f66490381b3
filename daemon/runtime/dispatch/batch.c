#include "daemon/runtime/dispatch/batch.h"

#include "daemon/base/clock.h"
#include "proto/dtype.h"
#include "proto/error.h"

#include <string.h>

#define SERIAL (UINT64_C(1) << 62) /* which the allocator never reaches */

#define LAUNCH_TIME (6 * MICROSECOND) /* of the device thread */
#define LONGEST_PATIENCE (300 * MICROSECOND)
#define STATE_PATIENCE_FACTOR 3

bool batches_open(struct batches *batches, const struct device_queue *queue,
                  struct fair_shares *shares, struct gpufuse_error *error) {
    const struct device *device = queue->context->device;
    cl_int status;
    batches->context = queue->context;
    batches->queue = queue->handle;
    batches->shares = shares;
    batches->commons.serial = SERIAL;
    batches->commons.handle = clCreateBuffer(device->context, 0, LIKENESS_BYTES, NULL, &status);
    if (!driver_check(status, "allocating device memory", error) ||
        !pin_create_for_kernels(device, queue->handle, HATCH_BYTES, &batches->hatch, error))
        return false;
    batches->hatch_memory = (struct memory){.handle = batches->hatch.buffer, .serial = SERIAL + 1};
    for (struct batch *batch = batches->all; batch <= batches->all + MAX_BATCHES; batch++) {
        batch->batches = batches;
        if (!pin_create(device, queue->handle, NULL, LIKENESS_BYTES, &batch->likeness, error))
            return false;
    }
    struct hold *brief = &batches->all[MAX_BATCHES].hold; /* so that its first allocates nothing */
    return hold_reserve(brief, &(struct room){.parcel_count = 64}) || error_out_of_memory(error);
}

void batches_close(struct batches *batches) {
    if (!batches->commons.handle)
        return;
    for (struct batch *batch = batches->all; batch <= batches->all + MAX_BATCHES; batch++) {
        pin_free(batches->queue, &batch->likeness);
        buffer_free(&batch->shared_launches);
        buffer_free(&batch->places);
        buffer_free(&batch->hold.lists);
    }
    pin_free(batches->queue, &batches->hatch);
    clReleaseMemObject(batches->commons.handle);
}

/* Jobs with their own launches */

void room_add_job(struct room *room, const struct hold *hold, const struct job *job) {
    for (size_t i = 0; i < job->parcel_count; i++)
        room_add_parcel(room, hold, &job->parcels[i], i >= job->upload_count);
    room_add_bytes(room, HOLD_FAULTS, job->may_fault ? sizeof job->fault : 0);
}

static void batch_stage_jobs(struct batch *batch) {
    for (size_t i = 0; i < batch->count; i++) {
        struct job *job = batch->jobs[i];
        for (size_t j = 0; j < job->parcel_count; j++) {
            const struct parcel *parcel = &job->parcels[j];
            struct place place =
                hold_take_parcel(&batch->hold, job, parcel, j >= job->upload_count);
            if (parcel->place)
                *parcel->place = place;
        }
        if (job->may_fault)
            job->places[PLACE_FAULT] = hold_take_fault_word(&batch->hold);
        batch->fault_words[i] = job->may_fault ? job->places[PLACE_FAULT].offset : -1;
    }
}

/* Jobs that share launches */

static uint64_t form_arena_bytes(const struct batch_form *form) {
    return (uint64_t)size_in(form->plan->arena_bytes, form->figures);
}

void room_add_form(struct room *room, const struct hold *hold, const struct batch_form *form) {
    for (size_t i = 0; i < form_operand_count(form); i++)
        if (form->operands[i].bytes > 0 && !form->operands[i].stays)
            room_add_parcel(room, hold, &form->operands[i], i >= form->plan->graph->input_count);
    room_add_bytes(room, HOLD_UP, form->routine->column_count * sizeof(uint64_t));
    room_add_bytes(room, HOLD_FAULTS, form->plan->may_fault ? sizeof(uint32_t) : 0);
    room_add_bytes(room, HOLD_REST, form_arena_bytes(form));
    room_add_bytes(room, HOLD_REST, routine_scratch_bytes(form->routine, form->figures));
}

/* A kernel has one argument for an operand, so all the jobs' must be in one buffer. */
static bool batch_leaves_operand(const struct batch *batch, size_t operand) {
    const struct memory *memory = batch->jobs[0]->batched.operands[operand].memory;
    for (size_t i = 1; memory && i < batch->count; i++)
        if (batch->jobs[i]->batched.operands[operand].memory != memory)
            return false;
    return memory != NULL;
}

static struct place batch_place_operand(struct batch *batch, const struct job *job, size_t operand,
                                        bool stays) {
    const struct parcel *parcel = &job->batched.operands[operand];
    if (parcel->bytes == 0)
        return (struct place){0};
    if (stays || parcel->stays)
        return parcel_place(parcel, parcel->memory, parcel->offset);
    return hold_take_parcel(&batch->hold, job, parcel,
                            operand >= job->batched.plan->graph->input_count);
}

static void batch_place_buffers(struct batch *batch, const struct batch_form *form,
                                const struct place *operands, struct place *places) {
    struct hold *hold = &batch->hold;
    const struct plan *plan = form->plan;
    int64_t arena = (int64_t)hold_take(hold, HOLD_REST, form_arena_bytes(form));
    uint64_t scratch_bytes = routine_scratch_bytes(form->routine, form->figures);
    places[PLACE_SCRATCH] = (struct place){
        .memory = hold->memory, .offset = (int64_t)hold_take(hold, HOLD_REST, scratch_bytes)};
    if (plan->may_fault)
        places[PLACE_FAULT] = hold_take_fault_word(hold);
    for (size_t i = 0; i < plan->buffer_count; i++) {
        const struct plan_buffer *buffer = &plan->buffers[i];
        struct place *place = &places[PLACE_BUFFERS + i];
        if (buffer->role == BUFFER_INPUT)
            *place = operands[buffer->port];
        else if (buffer->role == BUFFER_OUTPUT)
            *place = operands[plan->graph->input_count + buffer->port];
        else if (buffer->role == BUFFER_AUXILIARY)
            *place =
                (struct place){.memory = hold->memory,
                               .offset = (arena + size_in(buffer->arena_offset, form->figures)) >>
                                         __builtin_ctzll(dtype_size(buffer->dtype))};
    }
}

/* Returns the last job's places. Their memory is the same for all, and the rest is in the table. */
static struct place *batch_stage_forms(struct batch *batch) {
    const struct batch_form *first = &batch->jobs[0]->batched;
    size_t columns = first->routine->column_count, operand_count = form_operand_count(first);
    struct place *places = (struct place *)batch->places.data;
    struct place *operands = places + form_place_count(first);
    bool *stays = (bool *)(operands + operand_count);
    struct place *homes = operands - first->plan->home_count;
    memcpy(places, first->places, (size_t)(homes - places) * sizeof *places);
    for (size_t i = 0; i < first->plan->home_count; i++)
        homes[i].memory = i < batch->count ? batch->jobs[i]->batched.home : NULL;
    places[PLACE_TABLE].memory = batch->hold.memory;
    hold_take(&batch->hold, HOLD_UP, batch->count * columns * sizeof(uint64_t));
    for (size_t j = 0; j < operand_count; j++)
        stays[j] = batch_leaves_operand(batch, j);
    for (size_t i = 0; i < batch->count; i++) {
        const struct batch_form *form = &batch->jobs[i]->batched;
        for (size_t j = 0; j < operand_count; j++)
            operands[j] = batch_place_operand(batch, batch->jobs[i], j, stays[j]);
        batch_place_buffers(batch, form, operands, places);
        places[PLACE_SEED] = batch->jobs[i]->places[PLACE_SEED];
        batch->fault_words[i] = form->plan->may_fault ? places[PLACE_FAULT].offset : -1;
        routine_write_row(form->routine, places, form->figures,
                          (uint64_t *)batch->hold.likeness + i * columns);
    }
    return places;
}

/* Ending */

/* The time is shared out as the estimates are. */
static int64_t batch_share_of(const struct batch *batch, size_t job, int64_t elapsed) {
    return (int64_t)((double)elapsed * (double)batch->estimates[job] / (double)batch->estimate);
}

/* They are awaited for no longer than it takes to make the launches once more. Those with states
 * have a token to choose first, and one that is left behind stays so at every turn: the wait is
 * longer, and those that are waiting already do not count towards it. */
static void batch_note_regulars(const struct batch *batch) {
    struct batches *batches = batch->batches;
    const struct routine *routine = batch->jobs[0]->batched.routine;
    size_t count = 0;
    for (size_t i = 0; i < batch->count; i++)
        count += batch->jobs[i]->stream->jobs.next == &batch->jobs[i]->link; /* the first of each */
    bool have_states = batch->jobs[0]->batched.home;
    count += have_states ? batch->followers : 0;
    if (!(batch->shares_launches || (have_states && batch->count == 1)) || count < 2 ||
        device_uses_host_cores(batches->context->device))
        return;
    struct regulars *oldest = batches->regulars;
    for (struct regulars *each = oldest; each < batches->regulars + MAX_BATCHES; each++)
        oldest = each->awaited_until < oldest->awaited_until ? each : oldest;
    size_t steps = have_states ? batch->jobs[0]->batched.plan->unit_count : routine->launch_count;
    int64_t patience = MIN((int64_t)steps * LAUNCH_TIME, LONGEST_PATIENCE);
    patience *= have_states ? STATE_PATIENCE_FACTOR : 1;
    *oldest = (struct regulars){.routine = routine,
                                .count = count,
                                .have_states = have_states,
                                .awaited_until = clock_now() + patience};
}

/* What a failed job has not written is someone else's, so it gets nothing. */
static void batch_land(struct batch *batch) {
    const struct hold *hold = &batch->hold;
    const struct delivery *delivery = hold->deliveries, *end = delivery + hold->delivery_count;
    batch->state = BATCH_FREE;
    batch_note_regulars(batch);
    memory_release(batch->memory);
    batch->memory = NULL;
    for (size_t i = 0; i < batch->count; i++) {
        struct job *job = batch->jobs[i];
        bool ran = job->error.code == GPUFUSE_OK;
        if (ran && batch->fault_words[i] >= 0)
            job->fault = ((const uint32_t *)hold->likeness)[batch->fault_words[i]];
        for (; delivery < end && delivery->job == job; delivery++)
            if (ran)
                memcpy(delivery->host, hold->likeness + delivery->offset, delivery->bytes);
        job->packet_count--;
        job->stream->boarded_count--;
        stream_settle(job->stream);
    }
}

bool batches_land(struct batches *batches) {
    bool any = false;
    for (struct batch *batch = batches->all; batch <= batches->all + MAX_BATCHES; batch++) {
        if (batch->state == BATCH_ENDED && !watchdog_verdict(batches->context->watchdog)) {
            batch_land(batch);
            any = true;
        }
    }
    return any;
}

/* Sending */

/* The user has been charged through the carrier's stream. */
static void carrier_finish(struct job *carrier) {
    struct batch *batch = CONTAINER_OF(carrier, struct batch, carrier);
    for (size_t i = 0; i < batch->count; i++) {
        struct job *job = batch->jobs[i];
        job->device_time = batch_share_of(batch, i, carrier->device_time);
        job->stream->time += job->device_time;
        if (carrier->error.code != GPUFUSE_OK)
            job->error = carrier->error;
    }
    batch->state = BATCH_ENDED;
}

void batch_send(struct batch *batch, int64_t now) {
    const struct dispatch_context *context = batch->batches->context;
    const struct job *first = batch->jobs[0];
    struct hold *hold = &batch->hold;
    struct job *carrier = &batch->carrier;
    batch->state = BATCH_SENT;
    batch->stream =
        (struct stream){.kind = STREAM_CLIENT,
                        .priority = first->stream->priority,
                        .share = first->stream->share,
                        .origin = first->stream->origin,
                        .abandoned = batch->count == 1 ? first->stream->abandoned : NULL,
                        .weight = batch->count,
                        .time = first->stream->time - 1};
    *carrier = (struct job){.stream = &batch->stream,
                            .routine = first->routine,
                            .places = first->places,
                            .figures = first->figures,
                            .finish = carrier_finish,
                            .submitted = now};
    hold_start(hold, &batch->room, batch->memory, batch->likeness.pointer);
    if (batch->shares_launches) {
        carrier->routine = first->batched.routine;
        carrier->places = batch_stage_forms(batch);
        carrier->figures = first->batched.figures;
        carrier->shared_launches = (const struct shared_launch *)batch->shared_launches.data;
        carrier->rows = batch->count;
        context->counts->batches += batch->count > 1;
        context->counts->batched_jobs += batch->count > 1 ? batch->count : 0;
    } else {
        batch_stage_jobs(batch);
    }
    hold_close(hold);
    carrier->before = hold->before;
    carrier->before_count = hold->before_count;
    carrier->after = hold->after;
    carrier->after_count = hold->after_count;
    for (size_t i = 0; i < batch->count; i++)
        trace_record(context->trace, batch->jobs[i]->stream->origin, "queue", "waiting",
                     batch->jobs[i]->submitted, now);
    fair_shares_add(batch->batches->shares, carrier);
    stream_settle(&batch->stream);
}

/* Running */

/* Each read of the hatch crosses the bus. A small map makes few, and all at once. */
bool job_suits_hatch(const struct job *job) {
    const struct routine *routine = job->routine;
    if (job->may_fault || routine->launcher_count != 1)
        return false;
    const struct unit *unit = routine->launches[0]->unit;
    struct room room = {0};
    room_add_job(&room, &(struct hold){0}, job);
    return room_in_all(&room) > 0 && room_in_all(&room) <= HATCH_BYTES && unit->kind == UNIT_MAP &&
           (uint64_t)size_in(unit->bytes_moved, job->figures) <= 2 * HATCH_BYTES;
}

static cl_int queue_enqueue(struct device_queue *queue, struct command command,
                            const struct place *places) {
    return command_enqueue(&command, queue->handle, queue->counters, places, 0,
                           command_size(&command), NULL);
}

static cl_int queue_transfer(struct device_queue *queue, const struct transfer *transfers,
                             size_t count) {
    cl_int status = CL_SUCCESS;
    for (size_t i = 0; i < count && status == CL_SUCCESS; i++)
        status = queue_enqueue(queue, (struct command){.transfer = transfers[i]}, NULL);
    return status;
}

static void batch_launch_jobs(const struct batch *batch, struct device_queue *queue) {
    for (size_t i = 0; i < batch->count; i++) {
        struct job *job = batch->jobs[i];
        for (size_t j = 0; j < job->routine->launch_count && job->error.code == GPUFUSE_OK; j++) {
            struct command command = {.launch = job->routine->launches[j], .figures = job->figures};
            command_count(&command, job->stream, queue->context->counts);
            cl_int status = queue_enqueue(queue, command, job->places);
            if (status != CL_SUCCESS)
                device_queue_fail(queue, job, status, "starting a kernel or copy");
        }
    }
}

/* These return the status of the calls that all the jobs depend on. */

static cl_int batch_drive_through_hatch(struct batch *batch, struct device_queue *queue) {
    struct pin *hatch = &batch->batches->hatch;
    hold_start(&batch->hold, &batch->room, &batch->batches->hatch_memory, hatch->pointer);
    batch_stage_jobs(batch);
    cl_int status = pin_unmap(queue->handle, hatch);
    if (status != CL_SUCCESS)
        return status;
    batch_launch_jobs(batch, queue);
    status = pin_map(queue->handle, hatch);
    batch->hold.likeness = hatch->pointer;
    return status;
}

static cl_int batch_drive_through_commons(struct batch *batch, struct device_queue *queue) {
    struct hold *hold = &batch->hold;
    const struct job *first = batch->jobs[0];
    if (batch->count == 1 && first->upload_count <= 1 && first->download_count <= 1 &&
        !first->may_fault) { /* the likeness would save it no call */
        hold->large_bytes = 0;
        batch->room = (struct room){0};
        room_add_job(&batch->room, hold, first);
    }
    hold_start(hold, &batch->room, &batch->batches->commons, batch->likeness.pointer);
    batch_stage_jobs(batch);
    hold_close(hold);
    cl_int status = queue_transfer(queue, hold->before, hold->before_count);
    if (status != CL_SUCCESS)
        return status;
    batch_launch_jobs(batch, queue);
    bool is_lost = batch->count == 1 && first->error.code != GPUFUSE_OK;
    return queue_transfer(queue, hold->after, is_lost ? 0 : hold->after_count);
}

/* A hatch that the driver has once refused to map stays shut. */
void batch_run(struct batch *batch, struct device_queue *queue) {
    int64_t start = clock_now();
    watch_start(queue->watch, NULL);
    bool takes_hatch =
        batch->count == 1 && batch->batches->hatch.pointer && job_suits_hatch(batch->jobs[0]);
    cl_int status = takes_hatch ? batch_drive_through_hatch(batch, queue)
                                : batch_drive_through_commons(batch, queue);
    hold_claim_outputs(&batch->hold);
    if (status == CL_SUCCESS)
        status = clFinish(queue->handle);
    for (size_t i = 0; i < batch->count && status != CL_SUCCESS; i++)
        device_queue_fail(queue, batch->jobs[i], status, "running a kernel or copy");
    watch_stop(queue->watch);
    int64_t elapsed = clock_now() - start;
    for (size_t i = 0; i < batch->count; i++) {
        struct job *job = batch->jobs[i];
        job->device_time = batch_share_of(batch, i, elapsed);
        stream_charge(job->stream, job->device_time);
        job_learn(job, 0, job_command_count(job) - 1,
                  (double)job->device_time / job_guess(job, queue->context->device));
    }
    batch->state = BATCH_ENDED;
}
