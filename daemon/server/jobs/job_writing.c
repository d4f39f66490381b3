#include "daemon/server/jobs/job_writing.h"

#include "daemon/base/allocate.h"
#include "daemon/runtime/dispatch/staging.h"
#include "daemon/server/objects/geometry.h"
#include "proto/dtype.h"
#include "proto/error.h"

#include <string.h>

/* The most that a batch copies of one operand. */
#define MOST_SHARED_BYTES (4 * MIB)
#define MOST_RESIDENT_BYTES MIB

static struct memory *operand_memory(const struct operands *operands,
                                     const struct operand *operand) {
    if (operand->slot)
        return operands->slots[operand->slot].memory;
    return operand->tensor ? operand->tensor->memory : NULL;
}

/* The extent of `shared`, with its first element at `position` in `memory`. */
static struct parcel operand_parcel(const struct operand *shared, struct memory *memory,
                                    uint64_t position) {
    const struct client_tensor *tensor = shared->tensor;
    char *host =
        tensor->pin.pointer ? (char *)tensor->pin.pointer + tensor->memory_offset : tensor->host;
    uint64_t first_element = shared->view.offset - shared->extent.begin;
    return (struct parcel){.host = host + shared->extent.begin,
                           .bytes = shared->extent.end - shared->extent.begin,
                           .pinned = tensor->pin.pointer != NULL,
                           .memory = memory,
                           .offset = position - first_element,
                           .first_element = first_element};
}

static void parcel_add(struct submission *submission, struct operand *operand) {
    struct memory *memory = operand_memory(&submission->operands, operand);
    struct parcel value = {
        .host = submission->value, .bytes = sizeof submission->value, .memory = memory};
    operand->parcel = &submission->job.parcels[submission->job.parcel_count++];
    *operand->parcel = operand->tensor ? operand_parcel(operand, memory, operand->position) : value;
    operand->parcel->element_size = dtype_size(operand->view.dtype);
}

/* An output with gaps goes up too: what comes down in them must be the client's own. */
static void parcels_write(struct submission *submission) {
    struct job *job = &submission->job;
    struct operand *inputs = submission->operands.list;
    struct operand *outputs = inputs + submission->operands.input_count;
    struct operand *end = inputs + submission->operands.count;
    for (struct operand *each = inputs; each < outputs; each++)
        if (each->slot)
            parcel_add(submission, each);
    size_t input_count = job->parcel_count;
    for (struct operand *each = outputs; each < end; each++)
        if (each->slot && !view_fills(&each->view, each->extent))
            parcel_add(submission, each);
    job->upload_count = job->parcel_count;
    for (struct operand *each = outputs; each < end; each++)
        if (each->slot && !each->parcel)
            parcel_add(submission, each);
    job->download_count = job->parcel_count - input_count;
}

/* Of a dense view that is not empty. Between the host and the device it needs no slot. */
static struct transfer direct_transfer(const struct submission *submission) {
    const struct operands *operands = &submission->operands;
    const struct operand *source = operands->list, *target = source + operands->input_count;
    struct memory *from = operand_memory(operands, source), *to = operand_memory(operands, target);
    bool clears = submission->kind == SUBMISSION_CLEAR;
    if (clears || (from && to))
        return (struct transfer){.kind = clears ? TRANSFER_CLEAR : TRANSFER_COPY,
                                 .memory = to,
                                 .offset = target->position,
                                 .bytes = target->extent.end - target->extent.begin,
                                 .source = from,
                                 .source_offset = source->position};
    struct parcel parcel = from ? operand_parcel(target, from, source->position)
                                : operand_parcel(source, to, target->position);
    return parcel_transfer(&parcel, from ? TRANSFER_DOWNLOAD : TRANSFER_UPLOAD);
}

/* NULL unless the buffer is an input or an output. */
static struct operand *buffer_operand(const struct operands *operands,
                                      const struct plan_buffer *buffer) {
    if (buffer->role != BUFFER_INPUT && buffer->role != BUFFER_OUTPUT)
        return NULL;
    return &operands
                ->list[(buffer->role == BUFFER_OUTPUT ? operands->input_count : 0) + buffer->port];
}

static void places_write(const struct submission *submission, struct place *places) {
    const struct operands *operands = &submission->operands;
    const struct executable *executable = submission->fitting.executable;
    memcpy(places, executable->pinned_places, executable->place_count * sizeof *places);
    places[PLACE_SCRATCH].memory = operands->slots[SLOT_SCRATCH].memory;
    places[PLACE_FAULT].memory = operands->slots[SLOT_FAULT].memory;
    places[PLACE_SEED].offset = (int64_t)submission->seed;
    for (size_t i = 0; i < executable->plan->buffer_count; i++) {
        const struct plan_buffer *buffer = &executable->plan->buffers[i];
        const struct operand *operand = buffer_operand(operands, buffer);
        struct place *place = &places[PLACE_BUFFERS + i];
        if (buffer->role == BUFFER_AUXILIARY)
            *place =
                (struct place){.memory = operands->slots[SLOT_ARENA].memory,
                               .offset = size_in(buffer->arena_offset, submission->job.figures) >>
                                         __builtin_ctzll(dtype_size(buffer->dtype))};
        else if (operand && operand->parcel)
            operand->parcel->place = place;
        else if (operand)
            *place =
                (struct place){.memory = operand_memory(operands, operand),
                               .offset = (int64_t)(operand->position / dtype_size(buffer->dtype))};
    }
}

bool submission_write_job(struct submission *submission, struct gpufuse_error *error) {
    struct job *job = &submission->job;
    size_t most = submission->operands.count;
    size_t place_count =
        submission->fitting.executable ? submission->fitting.executable->place_count : 0;
    if (!buffer_reserve(&submission->tables,
                        2 * most * sizeof(struct parcel) + place_count * sizeof(struct place)))
        return error_out_of_memory(error);
    job->parcels = (struct parcel *)submission->tables.data;
    parcels_write(submission);
    if (submission->fitting.executable) {
        struct place *places = (struct place *)(job->parcels + 2 * most);
        places_write(submission, places);
        job->places = places;
        job->may_fault = places[PLACE_FAULT].memory != NULL;
    } else if (view_element_count(&submission->operands.list->view) > 0) {
        submission->transfer = direct_transfer(submission);
        job->before = &submission->transfer;
        job->before_count = 1;
    }
    return true;
}

/* A copy on the device costs as much as a launch, so there must be few beside those saved. */
static bool resident_copies_pay(const struct submission *submission) {
    size_t count = 0;
    const enum carriage *carriages = submission->fitting.executable->plan->carriages;
    for (size_t i = 0; i < submission->operands.count; i++)
        count += !submission->operands.list[i].tensor->is_shared && !carriages[i];
    return 2 * count <= submission->fitting.executable->routine->launch_count;
}

const struct parcel *submission_write_batch_operands(struct submission *submission,
                                                     struct memory **home) {
    const struct operands *operands = &submission->operands;
    struct parcel *parcels = submission->job.parcels + operands->count;
    bool copies_pay = resident_copies_pay(submission);
    for (size_t i = 0; i < operands->count; i++) {
        const struct operand *operand = &operands->list[i];
        const struct client_tensor *tensor = operand->tensor;
        uint64_t bytes = operand->extent.end - operand->extent.begin;
        uint64_t first_element = operand->view.offset - operand->extent.begin;
        bool is_output = i >= operands->input_count;
        struct parcel *parcel = &parcels[i];
        *parcel = (struct parcel){0};
        if (bytes == 0)
            continue;
        if (tensor->is_shared)
            *parcel = operand_parcel(operand, NULL, operand->position);
        else
            *parcel = (struct parcel){.bytes = bytes,
                                      .offset = operand->position - first_element,
                                      .first_element = first_element};
        parcel->element_size = dtype_size(operand->view.dtype);
        if (submission->fitting.executable->plan->carriages[i]) {
            if (*home && *home != tensor->memory)
                return NULL;
            *home = tensor->memory;
            parcel->stays = true;
            continue;
        }
        parcel->memory = operand->slot ? NULL : tensor->memory;
        parcel->stays = tensor->is_shared ? bytes > MOST_SHARED_BYTES
                                          : bytes > MOST_RESIDENT_BYTES || !copies_pay;
        if ((parcel->stays && (is_output || !parcel->memory)) ||
            (is_output && !view_fills(&operand->view, operand->extent)))
            return NULL;
    }
    return parcels;
}
