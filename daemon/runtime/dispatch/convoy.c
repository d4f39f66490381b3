#include "daemon/runtime/dispatch/convoy.h"

#include "daemon/base/allocate.h"
#include "daemon/runtime/dispatch/staging.h"

#define JOB_BYTES (64 * KIB) /* each way; more would take longer to copy than the calls save */
#define HALF_BYTES (CONVOY_JOBS * JOB_BYTES)
#define HATCH_BYTES (64 * KIB)         /* both ways together */
#define LONGEST_TIME (1 * MILLISECOND) /* that others may have to wait for one convoy */
#define SERIAL (UINT64_C(1) << 62)     /* which the allocator never reaches */

bool convoy_open(struct convoy *convoy, struct device_queue *queue, struct gpufuse_error *error) {
    const struct device *device = queue->context->device;
    cl_int status;
    convoy->queue = queue;
    convoy->memory.serial = SERIAL;
    convoy->memory.handle = clCreateBuffer(device->context, 0, 2 * HALF_BYTES, NULL, &status);
    if (!driver_check(status, "allocating device memory", error) ||
        !pin_create(device, queue->handle, NULL, 2 * HALF_BYTES, &convoy->pin, error) ||
        !pin_create_for_kernels(device, queue->handle, HATCH_BYTES, &convoy->hatch, error))
        return false;
    convoy->hatch_memory = (struct memory){.handle = convoy->hatch.buffer, .serial = SERIAL + 1};
    return true;
}

void convoy_close(struct convoy *convoy) {
    if (!convoy->memory.handle)
        return;
    pin_free(convoy->queue->handle, &convoy->hatch);
    pin_free(convoy->queue->handle, &convoy->pin);
    clReleaseMemObject(convoy->memory.handle);
}

/* Each read of the hatch crosses the bus. A small map makes few, and all at once. */
static bool job_suits_hatch(const struct job *job) {
    const struct routine *routine = job->routine;
    uint64_t room = job_upload_room(job) + job_download_room(job);
    return room > 0 && room <= HATCH_BYTES && routine->launcher_count == 1 &&
           routine->launches[0]->unit->kind == UNIT_MAP &&
           (uint64_t)size_in(routine->launches[0]->unit->bytes_moved, job->figures) <=
               2 * HATCH_BYTES;
}

/* A stream's second job may not upload: that might be what its first has yet to download. A small
 * map's counts are trusted over its timings, which a busy host can stretch. */
bool convoy_accepts(const struct convoy *convoy, const struct job *job) {
    const struct dispatch_context *context = convoy->queue->context;
    const atomic_bool *abandoned = job->stream->abandoned;
    if (convoy->count == CONVOY_JOBS || convoy->estimate >= LONGEST_TIME)
        return false;
    if (job->stream->kind != STREAM_CLIENT || job->timed || !job_suits_holds(job) ||
        job_is_empty(job) || job->places[PLACE_FAULT].memory || job->command > 0 ||
        job->progress > 0 || job->error.code != GPUFUSE_OK || (abandoned && *abandoned) ||
        context->trace->active || (job->upload_count > 0 && job->stream->packet_count > 0) ||
        job_upload_room(job) > JOB_BYTES || job_download_room(job) > JOB_BYTES)
        return false;
    for (size_t i = 0; i < job->routine->launch_count; i++)
        if (command_is_unproven(
                &(struct command){.launch = job->routine->launches[i], .figures = job->figures}))
            return false;
    return job_estimate(job, context->device) < BRIEF_TIME ||
           (job_suits_hatch(job) && job_guess(job, context->device) < BRIEF_TIME);
}

int64_t convoy_add(struct convoy *convoy, struct job *job) {
    int64_t estimate = (int64_t)job_estimate(job, convoy->queue->context->device);
    job->enqueued = true;
    convoy->jobs[convoy->count] = job;
    convoy->estimates[convoy->count++] = estimate;
    convoy->estimate += estimate;
    return estimate;
}

static cl_int convoy_enqueue(const struct convoy *convoy, struct command command,
                             const struct place *places) {
    uint64_t size = command_size(&command);
    return size ? command_enqueue(&command, convoy->queue->handle, places, 0, size, NULL)
                : CL_SUCCESS;
}

static void convoy_enqueue_job(const struct convoy *convoy, struct job *job, bool with_transfers) {
    for (size_t i = 0; i < job_command_count(job) && job->error.code == GPUFUSE_OK; i++) {
        struct command command = job_command(job, i);
        cl_int status = command.launch || with_transfers
                            ? convoy_enqueue(convoy, command, job->places)
                            : CL_SUCCESS;
        if (status != CL_SUCCESS)
            device_queue_fail(convoy->queue, job, status, "starting a kernel or copy");
    }
}

/* `status` is that of the calls that all the jobs depend on. */
static void convoy_await(const struct convoy *convoy, cl_int status) {
    if (status == CL_SUCCESS)
        status = clFinish(convoy->queue->handle);
    for (size_t i = 0; i < convoy->count && status != CL_SUCCESS; i++)
        device_queue_fail(convoy->queue, convoy->jobs[i], status, "running a kernel or copy");
}

/* Waits for the outputs to reach `pin`, and hands them out. What a failed job has not written is
 * someone else's, so it gets nothing. */
static void convoy_unload(const struct convoy *convoy, const struct pin *pin, cl_int status) {
    for (size_t i = 0; i < convoy->count; i++)
        job_claim_outputs(convoy->jobs[i]);
    convoy_await(convoy, status);
    for (size_t i = 0; i < convoy->count; i++)
        if (convoy->jobs[i]->error.code == GPUFUSE_OK)
            job_unload(convoy->jobs[i], pin->pointer);
}

static cl_int convoy_move(const struct convoy *convoy, const struct hold *hold,
                          enum transfer_kind kind) {
    return convoy_enqueue(convoy, (struct command){.transfer = hold_transfer(hold, kind)}, NULL);
}

static void convoy_drive_together(struct convoy *convoy) {
    struct hold up = {.memory = &convoy->memory, .host = convoy->pin.pointer}, down = up;
    down.begin = HALF_BYTES;
    for (size_t i = 0; i < convoy->count; i++)
        job_stage_in_holds(convoy->jobs[i], &up, &down);
    cl_int status = convoy_move(convoy, &up, TRANSFER_UPLOAD);
    for (size_t i = 0; i < convoy->count && status == CL_SUCCESS; i++)
        convoy_enqueue_job(convoy, convoy->jobs[i], false);
    if (status == CL_SUCCESS)
        status = convoy_move(convoy, &down, TRANSFER_DOWNLOAD);
    convoy_unload(convoy, &convoy->pin, status);
}

static void convoy_drive_through_hatch(struct convoy *convoy, struct job *job) {
    cl_command_queue queue = convoy->queue->handle;
    struct hold hatch = {.memory = &convoy->hatch_memory, .host = convoy->hatch.pointer};
    job_stage_in_holds(job, &hatch, &hatch);
    cl_int status = pin_unmap(queue, &convoy->hatch);
    if (status == CL_SUCCESS) {
        convoy_enqueue_job(convoy, job, false);
        status = pin_map(queue, &convoy->hatch);
    }
    convoy_unload(convoy, &convoy->hatch, status);
}

/* A hatch that the driver has once refused to map stays shut. */
static void convoy_drive(struct convoy *convoy) {
    struct job *first = convoy->jobs[0];
    if (convoy->count > 1) {
        convoy_drive_together(convoy);
    } else if (convoy->hatch.pointer && job_suits_hatch(first)) {
        convoy_drive_through_hatch(convoy, first);
    } else {
        job_stage_alone(first);
        convoy_enqueue_job(convoy, first, true);
        convoy_await(convoy, CL_SUCCESS);
    }
}

/* The time is shared out as the estimates are. */
static void convoy_account(const struct convoy *convoy, int64_t elapsed) {
    const struct device *device = convoy->queue->context->device;
    double total = 1 + (double)convoy->estimate;
    for (size_t i = 0; i < convoy->count; i++) {
        struct job *job = convoy->jobs[i];
        job->device_time = (int64_t)((double)elapsed * (double)convoy->estimates[i] / total);
        job_learn(job, 0, job_command_count(job) - 1,
                  (double)job->device_time / job_guess(job, device));
    }
}

size_t convoy_run(struct convoy *convoy) {
    size_t count = convoy->count;
    if (count == 0)
        return 0;
    int64_t start = clock_now();
    watch_start(convoy->queue->watch, NULL);
    convoy_drive(convoy);
    watch_stop(convoy->queue->watch);
    convoy_account(convoy, clock_now() - start);
    convoy->count = 0;
    convoy->estimate = 0;
    return count;
}
