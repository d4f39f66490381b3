#include "daemon/runtime/dispatch/command.h"

#include "daemon/base/clock.h"
#include "daemon/runtime/dispatch/staging.h"

#include <math.h>

/* Slices are whole multiples of these, so that each fills the device or moves whole pages. */
#define SLICE_GROUPS_PER_UNIT 8
#define SLICE_BYTES 65536

#define PROVEN_FACTOR 4 /* a run proves a kernel for jobs of up to so many times its size */

#define PROBE_GROWTH 3

static size_t job_launch_count(const struct job *job) {
    return job->routine ? job->routine->launch_count : 0;
}

size_t job_command_count(const struct job *job) {
    return job->before_count + job->upload_count + job_launch_count(job) + job->download_count +
           job->after_count + (job->may_fault ? 2 : 0);
}

bool job_is_empty(const struct job *job) {
    return job_command_count(job) == 0;
}

struct command job_command(const struct job *job, size_t index) {
    struct memory *fault = job->may_fault ? job->places[PLACE_FAULT].memory : NULL;
    if (fault && index-- == 0)
        return (struct command){
            .transfer = {.kind = TRANSFER_CLEAR, .memory = fault, .bytes = sizeof job->fault}};
    if (index < job->before_count)
        return (struct command){.transfer = job->before[index]};
    index -= job->before_count;
    if (index < job->upload_count)
        return (struct command){.transfer = parcel_transfer(&job->parcels[index], TRANSFER_UPLOAD)};
    index -= job->upload_count;
    if (index < job_launch_count(job))
        return (struct command){.launch = job->routine->launches[index],
                                .figures = job->figures,
                                .shared =
                                    job->shared_launches ? &job->shared_launches[index] : NULL,
                                .rows = job->rows};
    index -= job_launch_count(job);
    if (index < job->download_count)
        return (struct command){.transfer =
                                    parcel_transfer(&job_downloads(job)[index], TRANSFER_DOWNLOAD)};
    index -= job->download_count;
    if (index < job->after_count)
        return (struct command){.transfer = job->after[index]};
    return (struct command){
        .transfer = {.kind = TRANSFER_DOWNLOAD, .memory = fault, .bytes = sizeof job->fault},
        .reads_fault = true};
}

uint64_t command_size(const struct command *command) {
    const struct launch *launch = command->launch;
    if (command->shared)
        return command->shared->work_groups;
    return launch ? (uint64_t)size_in(launch->work_groups, command->figures)
                  : command->transfer.bytes;
}

double command_guess(const struct command *command, const struct device *device) {
    if (command->shared)
        return command->shared->guess;
    if (command->launch)
        return launch_guess(command->launch, device, command->figures);
    const struct transfer *transfer = &command->transfer;
    double bytes_each_nanosecond = 8;
    if (!device->is_cpu && (transfer->kind == TRANSFER_COPY || transfer->kind == TRANSFER_CLEAR))
        bytes_each_nanosecond = 10.0 * (device->target.compute_units + 1);
    else if (!device->is_cpu && transfer->pinned)
        bytes_each_nanosecond = 50;
    return COMMAND_OVERHEAD + (double)transfer->bytes / bytes_each_nanosecond;
}

double command_pace(const struct command *command) {
    return command->launch ? command->launch->pace : 1;
}

double command_estimate(const struct command *command, const struct device *device) {
    return command_guess(command, device) * command_pace(command);
}

int64_t command_bytes_moved(const struct command *command) {
    if (command->shared)
        return command->shared->bytes_moved;
    return size_in(command->launch->unit->bytes_moved, command->figures);
}

bool command_is_unproven(const struct command *command) {
    return command->launch &&
           command_bytes_moved(command) > PROVEN_FACTOR * command->launch->program->proven_bytes;
}

void command_count(const struct command *command, const struct stream *stream,
                   struct dispatch_counts *counts) {
    if (command->launch && stream->kind == STREAM_CLIENT)
        counts->launches++;
}

static double job_sum(const struct job *job, const struct device *device,
                      double (*time_of)(const struct command *, const struct device *)) {
    double total = 0;
    for (size_t i = 0, count = job_command_count(job); i < count; i++) {
        struct command command = job_command(job, i);
        total += time_of(&command, device);
    }
    return total;
}

double job_guess(const struct job *job, const struct device *device) {
    return job_sum(job, device, command_guess);
}

double job_estimate(const struct job *job, const struct device *device) {
    return job_sum(job, device, command_estimate);
}

/* A launch's pace falls quickly and rises with caution, since any one sighting may be late. */
void job_learn(const struct job *job, size_t first, size_t last, double seen) {
    for (size_t i = first; i <= last; i++) {
        struct launch *launch = job_command(job, i).launch;
        if (launch)
            launch->pace = fmax((launch->pace + fmin(seen, 4 * launch->pace)) / 2, 0.02);
    }
}

/* The guessed time of a probe's first slice. */
static double probe_time(const struct device *device) {
    return device->is_cpu ? 1 * MILLISECOND : 100 * MICROSECOND;
}

bool command_needs_probe(const struct command *command, const struct device *device) {
    return command_is_unproven(command) && command_guess(command, device) > 10 * probe_time(device);
}

uint64_t command_piece(const struct command *command, const struct device *device, uint64_t done,
                       int64_t slice, bool probes) {
    uint64_t size = command_size(command), left = size - done;
    double slices = round(command_estimate(command, device) / (double)slice);
    double wanted = (double)size / fmax(slices, 1);
    if (probes) {
        double first = (double)size * probe_time(device) / command_guess(command, device);
        wanted = fmin(wanted, fmax(first, PROBE_GROWTH * (double)done));
    }
    uint64_t grain = SLICE_BYTES;
    if (command->launch && command->launch->slice_grain)
        grain = (uint64_t)command->launch->slice_grain;
    else if (command->launch)
        grain =
            (uint64_t)device->target.compute_units * (device->is_cpu ? 2 : SLICE_GROUPS_PER_UNIT);
    uint64_t piece = ((uint64_t)wanted / grain + 1) * grain;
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

static cl_int launch_enqueue(cl_command_queue queue, cl_mem counters, const struct command *command,
                             const struct place *places, uint64_t done, uint64_t groups,
                             cl_event *event) {
    struct launch *launch = command->launch;
    cl_int status = launch_set_arguments(launch, places, command->figures, command->rows, counters);
    size_t local[] = {launch->local_size, 1};
    size_t offset[] = {done * local[0], 0},
           size[] = {groups * local[0], divide_up(command->rows, launch->stacked_jobs)};
    if (status != CL_SUCCESS)
        return status;
    return clEnqueueNDRangeKernel(queue, launch->kernel, command->shared ? 2 : 1,
                                  done ? offset : NULL, size, local, 0, NULL, event);
}

cl_int command_enqueue(const struct command *command, cl_command_queue queue, cl_mem counters,
                       const struct place *places, uint64_t done, uint64_t piece, cl_event *event) {
    if (command->launch)
        return launch_enqueue(queue, counters, command, places, done, piece, event);
    return transfer_enqueue(queue, &command->transfer, done, piece, event);
}
