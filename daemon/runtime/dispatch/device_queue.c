#include "daemon/runtime/dispatch/device_queue.h"

#include "daemon/base/clock.h"
#include "daemon/base/log.h"
#include "proto/error.h"

/* A packet ends at whichever comes first. */
#define PACKET_COMMANDS 64
#define PACKET_TIME (500 * MICROSECOND)

#define FLUSH_COMMANDS                                                                             \
    16 /* after which the device should start on a packet that is not complete                     \
        */

bool device_queue_open(struct device_queue *queue, const struct dispatch_context *context,
                       bool profiled, struct gpufuse_error *error) {
    const struct device *device = context->device;
    cl_int status;
    queue->context = context;
    queue->watch = watch_claim(context->watchdog, WATCH_SLICE);
    queue->handle = clCreateCommandQueue(device->context, device->id,
                                         profiled ? CL_QUEUE_PROFILING_ENABLE : 0, &status);
    static char zeros[MAX_BATCH_JOBS * CONVOY_COUNTER_BYTES];
    if (status == CL_SUCCESS && device->target.has_convoys)
        queue->counters =
            clCreateBuffer(device->context, CL_MEM_COPY_HOST_PTR, sizeof zeros, zeros, &status);
    return driver_check(status, "creating a queue", error) &&
           pin_create(device, queue->handle, NULL, DEVICE_QUEUE_DEPTH * sizeof(uint32_t),
                      &queue->fault_words, error) &&
           (!device->is_intels_cpu || (queue->waiter = workers_create("waiter", 1, error)));
}

void device_queue_close(struct device_queue *queue) {
    if (!queue->handle)
        return;
    workers_free(queue->waiter);
    pin_free(queue->handle, &queue->fault_words);
    if (queue->counters)
        clReleaseMemObject(queue->counters);
    clReleaseCommandQueue(queue->handle);
}

struct packet *device_queue_oldest(struct device_queue *queue) {
    return queue->count > 0 ? &queue->packets[queue->head] : NULL;
}

static uint32_t *device_queue_fault_word(struct device_queue *queue, const struct packet *packet) {
    return (uint32_t *)queue->fault_words.pointer + (packet - queue->packets);
}

bool device_queue_accepts(const struct device_queue *queue, const struct job *job) {
    if (queue->count == 0)
        return true;
    struct command next = job_command(job, job->command);
    return queue->count < DEVICE_QUEUE_DEPTH && !queue->packets[queue->head].probation &&
           !command_is_unproven(&next);
}

void device_queue_fail(struct device_queue *queue, struct job *job, cl_int status,
                       const char *what) {
    struct gpufuse_error error;
    driver_check(status, what, &error);
    log_write(LOG_WARNING, "%s", error.message);
    if (job->error.code == GPUFUSE_OK)
        job->error = error;
    if (clEnqueueMarkerWithWaitList(queue->handle, 0, NULL, NULL) != CL_SUCCESS ||
        clFinish(queue->handle) != CL_SUCCESS)
        watchdog_report_loss(queue->context->watchdog, &error);
}

/* Whether the packet should end with the command that was just added to it. */
static bool packet_is_full(const struct packet *packet, const struct device_queue *queue,
                           int64_t slice) {
    const struct job *job = packet->job;
    if (!packet->ends_command || packet->probation || job->timed || queue->context->trace->active ||
        packet->last + 1 == job_command_count(job))
        return true;
    struct command next = job_command(job, packet->last + 1);
    return packet->last + 1 - packet->first == PACKET_COMMANDS || packet->estimate >= PACKET_TIME ||
           command_is_unproven(&next) ||
           command_estimate(&next, queue->context->device) > (double)slice;
}

/* Enqueues the next command, or a slice of it. The packet is complete once it has an event. */
static cl_int packet_extend(struct packet *packet, struct device_queue *queue, int64_t slice) {
    const struct device *device = queue->context->device;
    struct job *job = packet->job;
    struct command command = job_command(job, job->command);
    bool probes = !job->timed && command_needs_probe(&command, device);
    uint64_t done = job->progress, piece = command_piece(&command, device, done, slice, probes);
    packet->shows_pace = probes && done > 0;
    double guess = command_guess(&command, device) * (double)piece / (double)command_size(&command);
    packet->guess += guess;
    packet->estimate += (int64_t)(guess * command_pace(&command));
    packet->last = job->command;
    packet->ends_command = done + piece == command_size(&command);
    job->command += packet->ends_command;
    job->progress = packet->ends_command ? 0 : done + piece;
    if (command.reads_fault)
        command.transfer.host = device_queue_fault_word(queue, packet);
    cl_event *event = packet_is_full(packet, queue, slice) ? &packet->event : NULL;
    command_count(&command, job->stream, queue->context->counts);
    cl_int status =
        command_enqueue(&command, queue->handle, queue->counters, job->places, done, piece, event);
    bool flushes = !event && (job->command - packet->first) % FLUSH_COMMANDS == 0;
    return status == CL_SUCCESS && flushes ? clFlush(queue->handle) : status;
}

/* A launch that has never run begins its packet. False if it is in quarantine. */
static bool packet_start_watch(struct packet *packet, struct device_queue *queue) {
    struct command first = job_command(packet->job, packet->first);
    if (!command_is_unproven(&first)) {
        if (queue->count == 0)
            watch_start(queue->watch, NULL);
        return true;
    }
    const struct launch *launch = packet->probation = first.launch;
    const struct program *program = launch->program;
    struct hasher hasher;
    hasher_start(&hasher, "launch");
    hasher_add(&hasher, &program->entry.key, sizeof program->entry.key);
    hasher_add_number(&hasher, command_size(&first) * launch->local_size);
    hasher_add_number(&hasher, command_bytes_moved(&first));
    queue->on_probation = hasher_finish(&hasher);
    if (!watchdog_allows(queue->context->watchdog, &queue->on_probation, &packet->job->error))
        return error_prefix(&packet->job->error, "%s, at this size", program->name);
    watch_start_first_run(queue->watch, program->proven_bytes ? NULL : &program->entry.key,
                          &queue->on_probation);
    return true;
}

struct packet *device_queue_enqueue(struct device_queue *queue, struct job *job, int64_t slice) {
    struct packet *packet = &queue->packets[(queue->head + queue->count) % DEVICE_QUEUE_DEPTH];
    *packet = (struct packet){.job = job, .enqueued_at = clock_now(), .first = job->command};
    if (!packet_start_watch(packet, queue))
        return NULL;
    cl_int status = CL_SUCCESS;
    while (status == CL_SUCCESS && !packet->event)
        status = packet_extend(packet, queue, slice);
    job->enqueued = job->command == job_command_count(job);
    if (status != CL_SUCCESS) {
        device_queue_fail(queue, job, status, "starting a kernel or copy");
        if (queue->count == 0)
            watch_stop(queue->watch);
        return NULL;
    }
    queue->count++;
    queue->unflushed = true;
    return packet;
}

/* The packets' events tell of any failure. */
static void device_queue_wait(struct task *task) {
    struct device_queue *queue = CONTAINER_OF(task, struct device_queue, wait);
    queue->will_wait = false;
    clFinish(queue->handle);
}

void device_queue_flush(struct device_queue *queue) {
    if (!queue->unflushed)
        return;
    queue->unflushed = false;
    cl_int status = clFlush(queue->handle);
    struct packet *newest = &queue->packets[(queue->head + queue->count - 1) % DEVICE_QUEUE_DEPTH];
    if (status != CL_SUCCESS)
        device_queue_fail(queue, newest->job, status, "flushing the queue");
    else if (queue->waiter && !atomic_exchange(&queue->will_wait, true))
        workers_post(queue->waiter, &queue->wait, device_queue_wait);
}

bool device_queue_poll(struct device_queue *queue) {
    struct packet *packet = device_queue_oldest(queue);
    if (!packet)
        return false;
    cl_int state;
    cl_int status = clGetEventInfo(packet->event, CL_EVENT_COMMAND_EXECUTION_STATUS, sizeof state,
                                   &state, NULL);
    if (status == CL_SUCCESS && state == CL_RUNNING)
        watch_see_running(queue->watch);
    if (status == CL_SUCCESS && state >= CL_COMPLETE)
        return state == CL_COMPLETE;
    /* What becomes of the commands after a failed one is up to the driver, so trust none. */
    cl_int cause = status != CL_SUCCESS ? status : state;
    device_queue_fail(queue, packet->job, cause, "running a kernel or copy");
    for (size_t i = 1; i < queue->count; i++)
        driver_check(cause, "running an earlier job",
                     &queue->packets[(queue->head + i) % DEVICE_QUEUE_DEPTH].job->error);
    return true;
}

static int64_t packet_profile(const struct packet *packet) {
    cl_ulong start = 0, end = 0;
    cl_int status = clGetEventProfilingInfo(packet->event, CL_PROFILING_COMMAND_START, sizeof start,
                                            &start, NULL);
    if (status == CL_SUCCESS)
        status = clGetEventProfilingInfo(packet->event, CL_PROFILING_COMMAND_END, sizeof end, &end,
                                         NULL);
    driver_check(status, "timing a kernel", &packet->job->error);
    return (int64_t)(end - start);
}

void device_queue_retire(struct device_queue *queue, int64_t start, int64_t end) {
    static const char *const transfer_names[] = {"upload", "download", "copy", "clear"};
    struct packet *packet = device_queue_oldest(queue);
    struct job *job = packet->job;
    struct command last = job_command(job, packet->last);
    if (last.reads_fault)
        job->fault = *device_queue_fault_word(queue, packet);
    if (packet->probation && packet->ends_command && job->error.code == GPUFUSE_OK) {
        int64_t *proven = &packet->probation->program->proven_bytes;
        *proven = MAX(*proven, command_bytes_moved(&last));
    }
    if (job->timed)
        job->device_time += last.launch ? packet_profile(packet) : 0;
    else
        job->device_time += end - start;
    double seen = (double)(end - start) / packet->guess;
    if (packet->probation && packet->shows_pace)
        packet->probation->pace = seen;
    else
        job_learn(job, packet->first, packet->last, seen);
    trace_record(queue->context->trace, job->stream->origin, last.launch ? "kernel" : "copy",
                 last.launch ? last.launch->program->name : transfer_names[last.transfer.kind],
                 start, end);
    clReleaseEvent(packet->event);
    queue->head = (queue->head + 1) % DEVICE_QUEUE_DEPTH;
    if (--queue->count > 0)
        watch_start(queue->watch, NULL);
    else
        watch_stop(queue->watch);
}
