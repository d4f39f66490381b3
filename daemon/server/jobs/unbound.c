#include "daemon/server/jobs/unbound.h"

#include "daemon/server/connections/handles.h"
#include "proto/error.h"

static unsigned shape_loose_axes(const struct shape *shape) {
    unsigned axes = 0;
    for (int axis = 0; axis < shape->rank; axis++)
        if (shape->dims[axis].formula && !SURELY_DIVIDES(NARROWEST_GRAIN, shape->dims[axis]))
            axes |= 1U << axis;
    return axes;
}

static bool output_make(struct submission *submission, size_t port) {
    struct client *client = submission->queue->client;
    struct operands *operands = &submission->operands;
    struct operand *output = &operands->list[operands->input_count + port];
    const struct plan *plan = submission->fitting.executable->plan;
    enum origin_of_tensor origin = output->origin;
    struct view whole = {.dtype = plan->graph->outputs[port].dtype,
                         .shape = shape_in(plan->output_shapes[port], submission->fitting.figures)};
    if (submission->uses_copier) /* whose own type is only of the right size */
        whole.dtype = operands->list->view.dtype;
    struct client_tensor *tensor =
        client_tensor_make(submission->queue->queues->engine, &client->user->storages, &whole,
                           origin == TENSOR_MADE_ON_HOST, client->quota, &submission->job.error);
    if (!tensor)
        return error_prefix(&submission->job.error, "output \"%s\"",
                            plan->graph->outputs[port].name);
    tensor->loose_axes = shape_loose_axes(&plan->output_shapes[port]);
    operand_set(output, tensor);
    client_tensor_release(tensor);
    output->origin = origin;
    if (tensor->is_shared && tensor->bytes > 0) {
        output->slot = operands->slot_count++;
        operands->slots[output->slot].bytes = tensor->bytes;
    }
    return true;
}

static bool lacks_memory(const struct operand *output) {
    return output->origin == TENSOR_MADE_RESIDENT && output->tensor && output->tensor->bytes > 0 &&
           !output->tensor->memory;
}

static void outputs_allocate(struct detour *detour) {
    struct submission *submission = submission_of(detour);
    const struct operands *operands = &submission->operands;
    for (size_t i = operands->input_count; i < operands->count; i++) {
        struct client_tensor *tensor = operands->list[i].tensor;
        if (lacks_memory(&operands->list[i]) &&
            !(tensor->memory =
                  memory_allocate(tensor->engine->allocator, submission->queue->client->quota,
                                  tensor->bytes, &submission->job.error)))
            return;
    }
}

/* A job writes every element, and one that fails hands nothing out, so nothing need be cleared. */
void unbound_make(struct submission *submission) {
    struct client *client = submission->queue->client;
    const struct operands *operands = &submission->operands;
    bool whole = true;
    for (size_t i = operands->input_count; i < operands->count; i++) {
        const struct operand *output = &operands->list[i];
        if (output->origin != TENSOR_BOUND && !output->tensor &&
            !output_make(submission, i - operands->input_count))
            return;
        struct client_tensor *tensor = output->tensor;
        if (lacks_memory(output))
            tensor->memory =
                memory_from_pool(tensor->engine->allocator, client->quota, tensor->bytes);
        whole &= !lacks_memory(output);
    }
    if (!whole)
        submission_leave(submission, &client->user->errands, outputs_allocate, submission_return);
}

bool unbound_hand_out(struct submission *submission, struct writer **reply) {
    struct client *client = submission->queue->client;
    const struct operands *operands = &submission->operands;
    const struct operand *outputs = operands->list + operands->input_count;
    const struct operand *end = operands->list + operands->count, *first = outputs;
    while (first < end && first->origin == TENSOR_BOUND)
        first++;
    if (first == end)
        return true;
    struct list *last_before = client->handle_list.previous;
    *reply = reply_start(&client->clients->reply, submission->request.id);
    writer_array(*reply, "outputs");
    for (const struct operand *output = outputs; output < end; output++) {
        if (output->origin == TENSOR_BOUND) {
            writer_nil(*reply, NULL);
            continue;
        }
        writer_map(*reply, NULL);
        writer_dtype(*reply, "dtype", output->view.dtype);
        writer_shape(*reply, "shape", &output->view.shape, NULL);
        if (!handle_create(client, HANDLE_TENSOR, output->tensor, *reply, &submission->job.error)) {
            while (client->handle_list.previous != last_before)
                handle_free(CONTAINER_OF(client->handle_list.previous, struct handle, link));
            return false;
        }
        writer_end(*reply);
    }
    return true;
}
