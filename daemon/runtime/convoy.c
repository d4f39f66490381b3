#include "daemon/runtime/convoy.h"

#include "daemon/base/allocate.h"

#include <string.h>

#define JOB_BYTES (64 * KIB) /* each way; more would take longer to copy than the calls save */
#define HALF_BYTES (CONVOY_JOBS * JOB_BYTES)
#define LONGEST_TIME (1 * MILLISECOND) /* that others may have to wait for one convoy */
#define ALIGNMENT 256
#define SERIAL (UINT64_C(1) << 62) /* which the allocator never reaches */

bool convoy_open(struct convoy *convoy, struct lane *lane, struct gpufuse_error *error) {
    const struct device *device = &lane->runtime->device;
    cl_int status;
    convoy->lane = lane;
    convoy->memory.serial = SERIAL;
    convoy->memory.handle = clCreateBuffer(device->context, 0, 2 * HALF_BYTES, NULL, &status);
    return driver_check(status, "allocating device memory", error) &&
           pin_create(device, lane->queue, NULL, 2 * HALF_BYTES, &convoy->pin, error);
}

void convoy_close(struct convoy *convoy) {
    if (!convoy->memory.handle)
        return;
    pin_free(convoy->lane->queue, &convoy->pin);
    clReleaseMemObject(convoy->memory.handle);
}

/* A transfer keeps its offset, and so its alignment. */
static uint64_t transfer_room(const struct transfer *transfer) {
    return (transfer->offset + transfer->bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
}

static uint64_t transfers_room(const struct transfer *transfers, size_t count) {
    uint64_t room = 0;
    for (size_t i = 0; i < count; i++)
        room += transfer_room(&transfers[i]);
    return room;
}

/* A stream's second job may not upload: that might be what its first has yet to download. */
bool convoy_accepts(const struct convoy *convoy, const struct job *job) {
    const struct runtime *runtime = convoy->lane->runtime;
    const atomic_bool *abandoned = job->stream->abandoned;
    if (convoy->count == CONVOY_JOBS || convoy->estimate >= LONGEST_TIME)
        return false;
    if (!job->movable || job_is_empty(job) || job->places[PLACE_FAULT].memory || job->command > 0 ||
        job->progress > 0 || job->error.code != GPUFUSE_OK || (abandoned && *abandoned) ||
        runtime->trace.active || (job->before_count > 0 && job->stream->batch_count > 0) ||
        transfers_room(job->before, job->before_count) > JOB_BYTES ||
        transfers_room(job->after, job->after_count) > JOB_BYTES)
        return false;
    for (size_t i = 0; i < job->routine->launch_count; i++)
        if (!job->routine->launches[i]->proven)
            return false;
    return job_estimate(job, &runtime->device) < BRIEF_TIME;
}

int64_t convoy_add(struct convoy *convoy, struct job *job) {
    int64_t estimate = (int64_t)job_estimate(job, &convoy->lane->runtime->device);
    job->enqueued = true;
    convoy->jobs[convoy->count] = job;
    convoy->estimates[convoy->count++] = estimate;
    convoy->estimate += estimate;
    return estimate;
}

/* Gives the transfers room at the end of `whole`, and points the kernels there. */
static void convoy_stow(struct convoy *convoy, struct transfer *whole,
                        const struct transfer *transfers, size_t count) {
    for (const struct transfer *each = transfers; each < transfers + count; each++) {
        if (each->kind == TRANSFER_UPLOAD)
            memcpy((char *)whole->host + whole->bytes + each->offset, each->host, each->bytes);
        if (each->place) {
            each->place->memory = &convoy->memory;
            each->place->offset += (int64_t)((whole->offset + whole->bytes) / each->element_size);
        }
        whole->bytes += transfer_room(each);
    }
}

/* What a failed job has not written is someone else's, so it gets nothing. */
static void convoy_unload(const struct convoy *convoy, const char *from) {
    for (size_t i = 0; i < convoy->count; i++) {
        const struct job *job = convoy->jobs[i];
        for (const struct transfer *each = job->after; each < job->after + job->after_count;
             each++) {
            if (job->error.code == GPUFUSE_OK)
                memcpy(each->host, from + each->offset, each->bytes);
            from += transfer_room(each);
        }
    }
}

static cl_int convoy_enqueue(const struct convoy *convoy, struct command command,
                             const struct place *places) {
    uint64_t size = command_size(&command);
    return size ? command_enqueue(&command, convoy->lane->queue, places, 0, size, NULL)
                : CL_SUCCESS;
}

static void convoy_enqueue_job(const struct convoy *convoy, struct job *job, bool with_transfers) {
    for (size_t i = 0; i < job_command_count(job) && job->error.code == GPUFUSE_OK; i++) {
        struct command command = job_command(job, i);
        cl_int status = command.launch || with_transfers
                            ? convoy_enqueue(convoy, command, job->places)
                            : CL_SUCCESS;
        if (status != CL_SUCCESS)
            lane_fail(convoy->lane, job, status, "starting a kernel or copy");
    }
}

/* One job alone is sooner done with its own copies. */
static void convoy_drive(struct convoy *convoy) {
    char *host = convoy->pin.pointer;
    struct transfer up = {TRANSFER_UPLOAD, &convoy->memory, .host = host};
    struct transfer down = {TRANSFER_DOWNLOAD, &convoy->memory, HALF_BYTES,
                            .host = host + HALF_BYTES};
    bool alone = convoy->count == 1;
    for (size_t i = 0; i < convoy->count && !alone; i++) {
        convoy_stow(convoy, &up, convoy->jobs[i]->before, convoy->jobs[i]->before_count);
        convoy_stow(convoy, &down, convoy->jobs[i]->after, convoy->jobs[i]->after_count);
    }

    cl_int status = convoy_enqueue(convoy, (struct command){.transfer = up}, NULL);
    for (size_t i = 0; i < convoy->count && status == CL_SUCCESS; i++)
        convoy_enqueue_job(convoy, convoy->jobs[i], alone);
    if (status == CL_SUCCESS)
        status = convoy_enqueue(convoy, (struct command){.transfer = down}, NULL);
    if (status == CL_SUCCESS)
        status = clFinish(convoy->lane->queue);
    for (size_t i = 0; i < convoy->count && status != CL_SUCCESS; i++)
        lane_fail(convoy->lane, convoy->jobs[i], status, "running a kernel or copy");
    if (!alone)
        convoy_unload(convoy, down.host);
}

/* The time is shared out as the estimates are. */
static void convoy_account(const struct convoy *convoy, int64_t elapsed) {
    const struct device *device = &convoy->lane->runtime->device;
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
    watch_start(convoy->lane->watch, NULL);
    convoy_drive(convoy);
    watch_stop(convoy->lane->watch);
    convoy_account(convoy, clock_now() - start);
    convoy->count = 0;
    convoy->estimate = 0;
    return count;
}
