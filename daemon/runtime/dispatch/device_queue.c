#include "daemon/runtime/dispatch/device_queue.h"

#include "daemon/base/clock.h"
#include "daemon/base/log.h"
#include "proto/error.h"

/* A batch ends at whichever comes first. */
#define BATCH_COMMANDS 16
#define BATCH_TIME (500 * MICROSECOND)

bool lane_open(struct lane *lane, struct runtime *runtime, bool profiled,
               struct gpufuse_error *error) {
    const struct device *device = &runtime->device;
    cl_int status;
    lane->runtime = runtime;
    lane->watch = watch_claim(runtime->watchdog, WATCH_SLICE);
    lane->queue = clCreateCommandQueue(device->context, device->id,
                                       profiled ? CL_QUEUE_PROFILING_ENABLE : 0, &status);
    return driver_check(status, "creating a queue", error) &&
           pin_create(device, lane->queue, NULL, LANE_DEPTH * sizeof(uint32_t), &lane->fault_words,
                      error);
}

void lane_close(struct lane *lane) {
    if (!lane->queue)
        return;
    pin_free(lane->queue, &lane->fault_words);
    clReleaseCommandQueue(lane->queue);
}

struct batch *lane_oldest(struct lane *lane) {
    return lane->count > 0 ? &lane->batches[lane->head] : NULL;
}

static uint32_t *lane_fault_word(struct lane *lane, const struct batch *batch) {
    return (uint32_t *)lane->fault_words.pointer + (batch - lane->batches);
}

bool lane_accepts(const struct lane *lane, const struct job *job) {
    if (lane->count == 0)
        return true;
    struct command next = job_command(job, job->command);
    return lane->count < LANE_DEPTH && !lane->batches[lane->head].probation &&
           !command_is_unproven(&next);
}

void lane_fail(struct lane *lane, struct job *job, cl_int status, const char *what) {
    struct gpufuse_error error;
    driver_check(status, what, &error);
    log_write(LOG_WARNING, "%s", error.message);
    if (job->error.code == GPUFUSE_OK)
        job->error = error;
    if (clEnqueueMarkerWithWaitList(lane->queue, 0, NULL, NULL) != CL_SUCCESS ||
        clFinish(lane->queue) != CL_SUCCESS)
        watchdog_report_loss(lane->runtime->watchdog, &error);
}

/* Whether the batch should end with the command that was just added to it. */
static bool batch_is_full(const struct batch *batch, const struct lane *lane, int64_t slice) {
    const struct job *job = batch->job;
    if (!batch->ends_command || batch->probation || job->timed || lane->runtime->trace.active ||
        batch->last + 1 == job_command_count(job))
        return true;
    struct command next = job_command(job, batch->last + 1);
    return batch->last + 1 - batch->first == BATCH_COMMANDS || batch->estimate >= BATCH_TIME ||
           command_is_unproven(&next) ||
           command_estimate(&next, &lane->runtime->device) > (double)slice;
}

/* Enqueues the next command, or a slice of it. The batch is complete once it has an event. */
static cl_int batch_extend(struct batch *batch, struct lane *lane, int64_t slice) {
    const struct device *device = &lane->runtime->device;
    struct job *job = batch->job;
    struct command command = job_command(job, job->command);
    uint64_t done = job->progress, piece = command_piece(&command, device, done, slice);
    double guess = command_guess(&command, device) * (double)piece / (double)command_size(&command);
    batch->guess += guess;
    batch->estimate += (int64_t)(guess * command_pace(&command));
    batch->last = job->command;
    batch->ends_command = done + piece == command_size(&command);
    job->command += batch->ends_command;
    job->progress = batch->ends_command ? 0 : done + piece;
    if (command_is_unproven(&command)) {
        batch->probation = command.launch;
        watch_start(lane->watch, &command.launch->program->entry.key);
    }
    if (command.reads_fault)
        command.transfer.host = lane_fault_word(lane, batch);
    cl_event *event = batch_is_full(batch, lane, slice) ? &batch->event : NULL;
    return command_enqueue(&command, lane->queue, job->places, done, piece, event);
}

struct batch *lane_enqueue(struct lane *lane, struct job *job, int64_t slice) {
    struct batch *batch = &lane->batches[(lane->head + lane->count) % LANE_DEPTH];
    *batch = (struct batch){.job = job, .enqueued_at = clock_now(), .first = job->command};
    if (lane->count == 0)
        watch_start(lane->watch, NULL);
    cl_int status = CL_SUCCESS;
    while (status == CL_SUCCESS && !batch->event)
        status = batch_extend(batch, lane, slice);
    job->enqueued = job->command == job_command_count(job);
    if (status != CL_SUCCESS) {
        lane_fail(lane, job, status, "starting a kernel or copy");
        if (lane->count == 0)
            watch_stop(lane->watch);
        return NULL;
    }
    lane->count++;
    lane->unflushed = true;
    return batch;
}

void lane_flush(struct lane *lane) {
    if (!lane->unflushed)
        return;
    lane->unflushed = false;
    cl_int status = clFlush(lane->queue);
    struct batch *newest = &lane->batches[(lane->head + lane->count - 1) % LANE_DEPTH];
    if (status != CL_SUCCESS)
        lane_fail(lane, newest->job, status, "flushing the queue");
}

bool lane_poll(struct lane *lane) {
    struct batch *batch = lane_oldest(lane);
    if (!batch)
        return false;
    cl_int state;
    cl_int status =
        clGetEventInfo(batch->event, CL_EVENT_COMMAND_EXECUTION_STATUS, sizeof state, &state, NULL);
    if (status == CL_SUCCESS && state >= CL_COMPLETE)
        return state == CL_COMPLETE;
    /* What becomes of the commands after a failed one is up to the driver, so trust none. */
    cl_int cause = status != CL_SUCCESS ? status : state;
    lane_fail(lane, batch->job, cause, "running a kernel or copy");
    for (size_t i = 1; i < lane->count; i++)
        driver_check(cause, "running an earlier job",
                     &lane->batches[(lane->head + i) % LANE_DEPTH].job->error);
    return true;
}

static int64_t batch_profile(const struct batch *batch) {
    cl_ulong start = 0, end = 0;
    cl_int status = clGetEventProfilingInfo(batch->event, CL_PROFILING_COMMAND_START, sizeof start,
                                            &start, NULL);
    if (status == CL_SUCCESS)
        status =
            clGetEventProfilingInfo(batch->event, CL_PROFILING_COMMAND_END, sizeof end, &end, NULL);
    driver_check(status, "timing a kernel", &batch->job->error);
    return (int64_t)(end - start);
}

void lane_retire(struct lane *lane, int64_t start, int64_t end) {
    static const char *const transfer_names[] = {"upload", "download", "copy", "clear"};
    struct batch *batch = lane_oldest(lane);
    struct job *job = batch->job;
    struct command last = job_command(job, batch->last);
    if (last.reads_fault)
        job->fault = *lane_fault_word(lane, batch);
    if (batch->probation && batch->ends_command && job->error.code == GPUFUSE_OK)
        batch->probation->proven = true;
    if (job->timed)
        job->device_time += last.launch ? batch_profile(batch) : 0;
    else
        job->device_time += end - start;
    job_learn(job, batch->first, batch->last, (double)(end - start) / batch->guess);
    trace_record(&lane->runtime->trace, job->stream->origin, last.launch ? "kernel" : "copy",
                 last.launch ? last.launch->program->name : transfer_names[last.transfer.kind],
                 start, end);
    clReleaseEvent(batch->event);
    lane->head = (lane->head + 1) % LANE_DEPTH;
    if (--lane->count > 0)
        watch_start(lane->watch, NULL);
    else
        watch_stop(lane->watch);
}
