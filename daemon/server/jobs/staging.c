#include "daemon/server/jobs/staging.h"

#include "daemon/server/objects/geometry.h"
#include "proto/dtype.h"
#include "proto/error.h"

#include <string.h>

#define MAX_LINKED 8 /* a job with more transfers is too long for a convoy */

static struct memory *operand_memory(const struct operands *operands,
                                     const struct operand *operand) {
    if (operand->slot)
        return operands->slots[operand->slot].memory;
    return operand->tensor ? operand->tensor->memory : NULL;
}

/* Moves the extent of `shared`, on the host, to or from `position` in `memory`. */
static struct transfer host_transfer(enum transfer_kind kind, const struct operand *shared,
                                     struct memory *memory, uint64_t position) {
    const struct client_tensor *tensor = shared->tensor;
    char *host =
        tensor->pin.pointer ? (char *)tensor->pin.pointer + tensor->memory_offset : tensor->host;
    return (struct transfer){kind,
                             memory,
                             position - (shared->view.offset - shared->extent.begin),
                             shared->extent.end - shared->extent.begin,
                             host + shared->extent.begin,
                             .pinned = tensor->pin.pointer != NULL};
}

/* An output with gaps goes up too: what comes down in them must be the client's own. */
static size_t uploads_write(struct submission *submission, struct transfer *transfers) {
    const struct operands *operands = &submission->operands;
    size_t count = 0;
    for (size_t i = 0; i < operands->count; i++) {
        const struct operand *operand = &operands->list[i];
        struct memory *memory = operand_memory(operands, operand);
        if (!operand->slot)
            continue;
        if (!operand->tensor)
            transfers[count++] = (struct transfer){
                TRANSFER_UPLOAD, memory, 0, sizeof submission->value, .host = submission->value};
        else if (i < operands->input_count || !view_fills(&operand->view, operand->extent))
            transfers[count++] = host_transfer(TRANSFER_UPLOAD, operand, memory, operand->position);
    }
    return count;
}

static size_t downloads_write(const struct operands *operands, struct transfer *transfers) {
    size_t count = 0;
    for (size_t i = operands->input_count; i < operands->count; i++) {
        const struct operand *operand = &operands->list[i];
        if (operand->slot)
            transfers[count++] = host_transfer(
                TRANSFER_DOWNLOAD, operand, operand_memory(operands, operand), operand->position);
    }
    return count;
}

/* Of a dense view that is not empty. Between the host and the device it needs no slot. */
static struct transfer direct_transfer(const struct submission *submission) {
    const struct operands *operands = &submission->operands;
    const struct operand *source = operands->list, *target = source + operands->input_count;
    struct memory *from = operand_memory(operands, source), *to = operand_memory(operands, target);
    uint64_t bytes = target->extent.end - target->extent.begin;
    if (submission->kind == SUBMISSION_CLEAR)
        return (struct transfer){TRANSFER_CLEAR, to, target->position, .bytes = bytes};
    if (!from)
        return host_transfer(TRANSFER_UPLOAD, source, to, target->position);
    if (!to)
        return host_transfer(TRANSFER_DOWNLOAD, target, from, source->position);
    return (struct transfer){TRANSFER_COPY,    to,
                             target->position, bytes,
                             .source = from,   .source_offset = source->position};
}

/* NULL unless the buffer is an input or an output. */
static const struct operand *buffer_operand(const struct operands *operands,
                                            const struct plan_buffer *buffer) {
    if (buffer->role != BUFFER_INPUT && buffer->role != BUFFER_OUTPUT)
        return NULL;
    return &operands
                ->list[(buffer->role == BUFFER_OUTPUT ? operands->input_count : 0) + buffer->port];
}

static void places_write(const struct submission *submission, struct place *places) {
    const struct operands *operands = &submission->operands;
    const struct executable *executable = submission->executable;
    memcpy(places, executable->places, executable->place_count * sizeof *places);
    places[PLACE_SCRATCH].memory = operands->slots[SLOT_SCRATCH].memory;
    places[PLACE_FAULT].memory = operands->slots[SLOT_FAULT].memory;
    for (size_t i = 0; i < executable->plan->buffer_count; i++) {
        const struct plan_buffer *buffer = &executable->plan->buffers[i];
        if (buffer->role == BUFFER_AUXILIARY)
            places[PLACE_BUFFERS + i].memory = operands->slots[SLOT_ARENA].memory;
        const struct operand *operand = buffer_operand(operands, buffer);
        if (operand)
            places[PLACE_BUFFERS + i] =
                (struct place){operand_memory(operands, operand),
                               (int64_t)(operand->position / dtype_size(buffer->dtype))};
    }
}

/* Tells each transfer of a job which place it serves. They are in the order of the operands, unless
 * an output with gaps has two: then this fails. */
static bool transfers_link(const struct submission *submission, struct transfer *transfers,
                           struct place *places) {
    const struct operands *operands = &submission->operands;
    const struct plan *plan = submission->executable->plan;
    size_t count = 0;
    for (size_t i = 0; i < operands->count; i++)
        count += operands->list[i].slot != 0;
    if (count > MAX_LINKED || count != submission->job.before_count + submission->job.after_count)
        return false;
    for (size_t i = 0; i < operands->count; i++) {
        if (!operands->list[i].slot)
            continue;
        for (size_t j = 0; j < plan->buffer_count; j++)
            if (buffer_operand(operands, &plan->buffers[j]) == &operands->list[i])
                transfers->place = &places[PLACE_BUFFERS + j];
        transfers++->element_size = dtype_size(operands->list[i].view.dtype);
    }
    return true;
}

bool submission_stage(struct submission *submission, struct gpufuse_error *error) {
    struct job *job = &submission->job;
    size_t most = 2 * submission->operands.count + 1;
    size_t place_count = submission->executable ? submission->executable->place_count : 0;
    if (!buffer_reserve(&submission->staging,
                        most * sizeof(struct transfer) + place_count * sizeof(struct place)))
        return error_out_of_memory(error);
    struct transfer *transfers = (struct transfer *)submission->staging.data;
    struct place *places = (struct place *)(transfers + most);
    job->before = transfers;
    job->before_count = uploads_write(submission, transfers);
    if (submission->executable) {
        places_write(submission, places);
        job->places = places;
    } else if (view_element_count(&submission->operands.list->view) > 0) {
        transfers[job->before_count++] = direct_transfer(submission);
    }
    job->after = transfers + job->before_count;
    job->after_count = downloads_write(&submission->operands, transfers + job->before_count);
    job->movable = submission->executable && transfers_link(submission, transfers, places);
    return true;
}
