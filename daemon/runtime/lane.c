#include "daemon/runtime/lane.h"

#include "daemon/base/clock.h"
#include "daemon/base/log.h"
#include "proto/error.h"

#include <math.h>

/* A batch ends at whichever comes first. */
#define BATCH_COMMANDS 16
#define BATCH_TIME (500 * MICROSECOND)

#define BRIEF_TIME (40 * MICROSECOND)

/* Slices are whole multiples of these, so that each fills the device or moves whole pages. */
#define SLICE_GROUPS_PER_UNIT 8
#define SLICE_BYTES 65536

/* One of a job's commands, in order: clearing the fault word, the transfers before, the launches,
 * the transfers after, and reading the fault word. */
struct command {
    struct launch *launch; /* NULL for a transfer */
    struct transfer transfer;
    bool reads_fault;
};

static struct memory *job_fault_memory(const struct job *job) {
    return job->places ? job->places[PLACE_FAULT].memory : NULL;
}

static size_t job_launch_count(const struct job *job) {
    return job->routine ? job->routine->launch_count : 0;
}

static size_t job_command_count(const struct job *job) {
    return job->before_count + job_launch_count(job) + job->after_count +
           (job_fault_memory(job) ? 2 : 0);
}

bool job_is_empty(const struct job *job) {
    return job_command_count(job) == 0;
}

static struct command job_command(const struct job *job, size_t index) {
    struct memory *fault = job_fault_memory(job);
    if (fault && index-- == 0)
        return (struct command){.transfer = {TRANSFER_CLEAR, fault, .bytes = sizeof job->fault}};
    if (index < job->before_count)
        return (struct command){.transfer = job->before[index]};
    index -= job->before_count;
    if (index < job_launch_count(job))
        return (struct command){.launch = job->routine->launches[index]};
    index -= job_launch_count(job);
    if (index < job->after_count)
        return (struct command){.transfer = job->after[index]};
    return (struct command){.transfer = {TRANSFER_DOWNLOAD, fault, .bytes = sizeof job->fault},
                            .reads_fault = true};
}

/* In work-groups or bytes. */
static uint64_t command_size(const struct command *command) {
    const struct launch *launch = command->launch;
    return launch ? launch->global_size / launch->local_size : command->transfer.bytes;
}

static double command_guess(const struct command *command, const struct device *device) {
    if (command->launch)
        return command->launch->guess;
    const struct transfer *transfer = &command->transfer;
    double bytes_each_nanosecond = 8;
    if (!device->is_cpu && (transfer->kind == TRANSFER_COPY || transfer->kind == TRANSFER_CLEAR))
        bytes_each_nanosecond = 10.0 * (device->target.compute_units + 1);
    else if (!device->is_cpu && transfer->pinned)
        bytes_each_nanosecond = 50;
    return 4000 + (double)transfer->bytes / bytes_each_nanosecond;
}

static double command_pace(const struct command *command) {
    return command->launch ? command->launch->pace : 1;
}

static double command_estimate(const struct command *command, const struct device *device) {
    return command_guess(command, device) * command_pace(command);
}

static bool command_is_unproven(const struct command *command) {
    return command->launch && !command->launch->proven;
}

double job_estimate(const struct job *job, const struct device *device) {
    double total = 0;
    for (size_t i = 0, count = job_command_count(job); i < count; i++) {
        struct command command = job_command(job, i);
        total += command_estimate(&command, device);
    }
    return total;
}

bool job_is_brief(const struct job *job, const struct runtime *runtime) {
    size_t count = job_command_count(job);
    bool brief = count <= BATCH_COMMANDS && job->command == 0 && job->progress == 0 &&
                 !job->timed && !runtime->trace.active;
    for (size_t i = 0; brief && i < job_launch_count(job); i++)
        brief = job->routine->launches[i]->proven;
    return brief && job_estimate(job, &runtime->device) < BRIEF_TIME;
}

/* How much of the command, from `done` on, to enqueue at once. */
static uint64_t command_piece(const struct command *command, const struct device *device,
                              uint64_t done, int64_t slice) {
    uint64_t size = command_size(command), left = size - done;
    double slices = round(command_estimate(command, device) / (double)slice);
    if (slices < 2)
        return left;
    uint64_t grain = SLICE_BYTES;
    if (command->launch)
        grain =
            (uint64_t)device->target.compute_units * (device->is_cpu ? 2 : SLICE_GROUPS_PER_UNIT);
    uint64_t piece = ((uint64_t)((double)size / slices) / grain + 1) * grain;
    return piece < left ? piece : left;
}

static cl_int transfer_enqueue(cl_command_queue queue, const struct transfer *transfer,
                               uint64_t done, uint64_t bytes, cl_event *event) {
    static const cl_uint zeros[4] = {0};
    /* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): it takes a launch for NULL */
    cl_mem handle = transfer->memory->handle;
    size_t offset = transfer->offset + done;
    switch (transfer->kind) {
    case TRANSFER_UPLOAD:
        return clEnqueueWriteBuffer(queue, handle, CL_FALSE, offset, bytes,
                                    (char *)transfer->host + done, 0, NULL, event);
    case TRANSFER_DOWNLOAD:
        return clEnqueueReadBuffer(queue, handle, CL_FALSE, offset, bytes,
                                   (char *)transfer->host + done, 0, NULL, event);
    case TRANSFER_COPY:
        return clEnqueueCopyBuffer(queue, transfer->source->handle, handle,
                                   transfer->source_offset + done, offset, bytes, 0, NULL, event);
    default: {
        size_t pattern = sizeof zeros;
        while ((offset | bytes) % pattern != 0)
            pattern /= 2;
        return clEnqueueFillBuffer(queue, handle, zeros, pattern, offset, bytes, 0, NULL, event);
    }
    }
}

static cl_int launch_enqueue(cl_command_queue queue, struct launch *launch,
                             const struct place *places, uint64_t done, uint64_t groups,
                             cl_event *event) {
    cl_int status = launch_set_places(launch, places);
    size_t offset = done * launch->local_size, size = groups * launch->local_size;
    if (status != CL_SUCCESS)
        return status;
    return clEnqueueNDRangeKernel(queue, launch->kernel, 1, done ? &offset : NULL, &size,
                                  &launch->local_size, 0, NULL, event);
}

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

static size_t lane_place(const struct lane *lane, size_t age) {
    return (lane->head + age) % LANE_DEPTH;
}

bool lane_is_open(const struct lane *lane) {
    return lane->unflushed && !lane->batches[lane_place(lane, lane->count - 1)].event;
}

struct batch *lane_herald(struct lane *lane) {
    for (size_t age = 0; age < lane->count; age++)
        if (lane->batches[lane_place(lane, age)].event)
            return &lane->batches[lane_place(lane, age)];
    return NULL;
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

/* Fails the job, and waits for the queue: which both keeps the job's memory safe to free, and tells
 * a passing refusal from a lost device. */
static void lane_fail(struct lane *lane, struct job *job, cl_int status, const char *what) {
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

/* Enqueues the next command, or a slice of it. */
static cl_int batch_extend(struct batch *batch, struct lane *lane, int64_t slice, bool leave_open) {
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
    batch->is_full = batch_is_full(batch, lane, slice);
    cl_event *event = batch->is_full && !leave_open ? &batch->event : NULL;
    if (command.launch)
        return launch_enqueue(lane->queue, command.launch, job->places, done, piece, event);
    return transfer_enqueue(lane->queue, &command.transfer, done, piece, event);
}

struct batch *lane_enqueue(struct lane *lane, struct job *job, int64_t slice, bool leave_open) {
    struct batch *batch = &lane->batches[lane_place(lane, lane->count)];
    *batch = (struct batch){.job = job, .enqueued_at = clock_now(), .first = job->command};
    if (lane->count == 0)
        watch_start(lane->watch, NULL);
    cl_int status = CL_SUCCESS;
    while (status == CL_SUCCESS && !batch->is_full)
        status = batch_extend(batch, lane, slice, leave_open);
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

/* What becomes of the commands around a failed one is up to the driver, so this trusts none. */
static void lane_fail_all(struct lane *lane, cl_int status, const char *what) {
    lane_fail(lane, lane_oldest(lane)->job, status, what);
    for (size_t age = 0; age < lane->count; age++) {
        struct batch *batch = &lane->batches[lane_place(lane, age)];
        batch->has_ended = true;
        if (batch->job->error.code == GPUFUSE_OK)
            driver_check(status, "running another job", &batch->job->error);
    }
}

void lane_flush(struct lane *lane) {
    if (!lane->unflushed)
        return;
    cl_int status = CL_SUCCESS;
    struct batch *newest = &lane->batches[lane_place(lane, lane->count - 1)];
    if (!newest->event)
        status = clEnqueueMarkerWithWaitList(lane->queue, 0, NULL, &newest->event);
    if (status == CL_SUCCESS)
        status = clFlush(lane->queue);
    lane->unflushed = false;
    if (status != CL_SUCCESS)
        lane_fail_all(lane, status, "flushing the queue");
}

void lane_finish(struct lane *lane) {
    cl_int status = clFinish(lane->queue);
    lane->unflushed = false;
    for (size_t age = 0; age < lane->count; age++)
        lane->batches[lane_place(lane, age)].has_ended = true;
    if (status != CL_SUCCESS)
        lane_fail_all(lane, status, "running a kernel or copy");
}

bool lane_poll(struct lane *lane) {
    struct batch *batch = lane_oldest(lane);
    if (!batch || batch->has_ended)
        return batch != NULL;
    const struct batch *herald = lane_herald(lane);
    if (!herald)
        return false;
    cl_int state = CL_QUEUED;
    cl_int status = clGetEventInfo(herald->event, CL_EVENT_COMMAND_EXECUTION_STATUS, sizeof state,
                                   &state, NULL);
    if (status != CL_SUCCESS || state < CL_COMPLETE)
        lane_fail_all(lane, status != CL_SUCCESS ? status : state, "running a kernel or copy");
    for (size_t age = 0; !herald->has_ended && state == CL_COMPLETE; age++)
        lane->batches[lane_place(lane, age)].has_ended = true;
    return batch->has_ended;
}

/* A launch's pace falls quickly and rises with caution, since any one sighting may be late. */
static void batch_learn(const struct batch *batch, int64_t elapsed) {
    double seen = (double)elapsed / batch->guess;
    for (size_t i = batch->first; i <= batch->last; i++) {
        struct launch *launch = job_command(batch->job, i).launch;
        if (launch)
            launch->pace = fmax((launch->pace + fmin(seen, 4 * launch->pace)) / 2, 0.02);
    }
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
    batch_learn(batch, end - start);
    trace_record(&lane->runtime->trace, job->stream->origin, last.launch ? "kernel" : "copy",
                 last.launch ? last.launch->program->name : transfer_names[last.transfer.kind],
                 start, end);
    if (batch->event)
        clReleaseEvent(batch->event);
    lane->head = (lane->head + 1) % LANE_DEPTH;
    if (--lane->count > 0)
        watch_start(lane->watch, NULL);
    else
        watch_stop(lane->watch);
}
