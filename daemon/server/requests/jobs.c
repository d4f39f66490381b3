#include "daemon/server/requests/jobs.h"

#include "daemon/base/clock.h"
#include "daemon/server/connections/handles.h"
#include "daemon/server/objects/geometry.h"
#include "proto/dtype.h"
#include "proto/error.h"

#include <string.h>

#define MAX_OPERANDS 262144
#define LONGEST_DEADLINE_MS UINT64_C(1000000000000)

/* Binds all that it can, and keeps the first fault. */
static void submission_bind(struct submission *submission, size_t index,
                            const msgpack_object *binding, const char *role, const char *name) {
    struct gpufuse_error *error = &submission->job.error;
    bool is_first = error->code == GPUFUSE_OK;
    if (!operand_bind(&submission->operands.list[index], submission->queue->client, binding,
                      is_first ? error : NULL) &&
        is_first)
        error_prefix(error, "%s \"%s\"", role, name);
}

/* Lists of the wrong length are refused later. */
static void operands_mark_carried(struct operands *operands, const struct client_state *state) {
    for (const struct state_member *each = state->members; each < state->members + state->count;
         each++) {
        if (each->input < operands->input_count)
            operands->list[each->input].is_carried = true;
        if (operands->input_count + each->output < operands->count)
            operands->list[operands->input_count + each->output].is_carried = true;
    }
}

static void submission_take_state(struct submission *submission, const struct call *call) {
    struct gpufuse_error *error = submission->workload ? &submission->job.error : NULL;
    struct handle *handle = call_handle_of(call, HANDLE_STATE, error);
    if (!handle)
        return;
    struct client_state *state = handle->object;
    state->references++;
    submission->carrying = (struct carrying){.state = state, .use = STATE_RUN};
    if (state->workload != submission->workload)
        error_set(error, GPUFUSE_ERROR_INVALID, "the state was made for another workload");
    else
        operands_mark_carried(&submission->operands, state);
}

static void submission_bind_list(struct submission *submission, size_t first,
                                 msgpack_object_array list, const char *role,
                                 const struct graph_port *ports, size_t port_count) {
    if (list.size != port_count && submission->job.error.code == GPUFUSE_OK)
        error_set(&submission->job.error, GPUFUSE_ERROR_INVALID,
                  "the workload has %zu %s%s, but %u %s bound", port_count, role,
                  port_count == 1 ? "" : "s", list.size, list.size == 1 ? "is" : "are");
    for (size_t i = 0; i < list.size; i++) {
        const char *name = i < port_count ? ports[i].name : "";
        bool is_nil = list.ptr[i].type == MSGPACK_OBJECT_NIL;
        if (is_nil && first + i >= submission->operands.input_count)
            submission->operands.list[first + i].origin = TENSOR_MADE_RESIDENT;
        else if (submission->job.error.code != GPUFUSE_OK ||
                 !submission->operands.list[first + i].is_carried)
            submission_bind(submission, first + i, &list.ptr[i], role, name);
        else if (!is_nil)
            error_set(&submission->job.error, GPUFUSE_ERROR_INVALID,
                      "the %s \"%s\" is the state's, and so must be nil", role, name);
    }
}

struct submission *submission_read(const struct call *call, enum submission_kind kind,
                                   struct gpufuse_error *error) {
    static const struct graph no_graph;
    msgpack_object_array inputs, outputs = {0};
    bool runs = kind == SUBMISSION_RUN;
    if (!message_array(call->fields, "inputs", FIELD_REQUIRED, &inputs, error) ||
        (runs && !message_array(call->fields, "outputs", FIELD_REQUIRED, &outputs, error)))
        return NULL;
    if ((size_t)inputs.size + outputs.size > MAX_OPERANDS) {
        error_set(error, GPUFUSE_ERROR_LIMIT, "a job may bind %d tensors at most", MAX_OPERANDS);
        return NULL;
    }
    struct gpufuse_error fault;
    struct handle *handle = call_handle_of(call, HANDLE_WORKLOAD, &fault);
    struct workload *workload = handle ? handle->object : NULL;
    const struct graph *graph = workload ? workload->model->graph : &no_graph;
    size_t unbound = !runs && graph->script ? graph->output_count : 0;
    struct submission *submission =
        submission_create(call->queue, graph->script ? SUBMISSION_SCRIPT : kind, inputs.size,
                          outputs.size + unbound, error);
    if (!submission)
        return NULL;
    if ((submission->workload = workload))
        workload->references++;
    else
        submission->job.error = fault;
    if (message_find(call->fields, "state"))
        submission_take_state(submission, call);
    for (size_t i = 0; i < unbound; i++)
        submission->operands.list[inputs.size + i].origin = TENSOR_MADE_RESIDENT;
    submission_bind_list(submission, 0, inputs, "input", graph->inputs, graph->input_count);
    submission_bind_list(submission, inputs.size, outputs, "output", graph->outputs,
                         runs ? graph->output_count : 0);
    if (submission->job.error.code == GPUFUSE_OK && !submission->carrying.state)
        operands_arrange(&submission->operands, graph, &submission->job.error);
    return submission;
}

void call_queue(struct call *call, struct submission *submission) {
    call_put_off(call, &submission->request);
    queue_add(submission);
}

bool handle_submit(struct call *call, struct gpufuse_error *error) {
    struct submission *submission = submission_read(call, SUBMISSION_RUN, error);
    if (!submission)
        return false;
    uint64_t wait = UINT64_MAX;
    message_unsigned(call->fields, "deadline_ms", FIELD_OPTIONAL, &wait, &submission->job.error);
    message_unsigned(call->fields, "seed", FIELD_OPTIONAL, &submission->seed,
                     &submission->job.error);
    if (wait < LONGEST_DEADLINE_MS)
        submission->deadline = submission->job.submitted + (int64_t)wait * MILLISECOND;
    call_queue(call, submission);
    return true;
}

/* Copies and fills */

/* It moves bits, so only the size of the type matters. */
bool submission_take_copier(struct submission *submission, struct workloads *workloads,
                            enum gpufuse_dtype dtype, int rank, struct gpufuse_error *error) {
    static const enum gpufuse_dtype by_size[] = {
        [1] = GPUFUSE_U8, [2] = GPUFUSE_U16, [4] = GPUFUSE_U32, [8] = GPUFUSE_U64};
    struct binding *bindings = submission->operands.bindings;
    bindings[0].dtype = bindings[1].dtype = by_size[dtype_size(dtype)];
    submission->kind = SUBMISSION_RUN;
    submission->uses_copier = true;
    submission->workload = copier_find(workloads, bindings->dtype, rank, error);
    if (submission->workload)
        submission->workload->references++;
    return submission->workload != NULL;
}

/* Views that have no order to keep become rows, which all share one kernel. */
static bool submission_use_copier(struct submission *submission, struct workloads *workloads,
                                  bool flatten, struct gpufuse_error *error) {
    struct binding *bindings = submission->operands.bindings;
    int64_t count = (int64_t)view_element_count(&submission->operands.list[1].view);
    for (size_t i = 0; flatten && i < 2; i++)
        bindings[i].shape = (struct gpufuse_shape){.rank = 1, .dims = {count}};
    return submission_take_copier(submission, workloads, bindings->dtype, bindings->shape.rank,
                                  error);
}

static bool copy_arrange(struct submission *submission, const struct call *call,
                         struct gpufuse_error *error) {
    struct operands *operands = &submission->operands;
    struct operand *source = &operands->list[0], *target = &operands->list[1];
    struct view a = {.dtype = source->view.dtype, .shape = source->view.shape};
    struct view b = {.dtype = target->view.dtype, .shape = target->view.shape};
    if (!views_equal(&a, &b))
        return error_set(error, GPUFUSE_ERROR_INVALID,
                         "a copy's source and destination must have one type and shape");
    if (!operands_arrange(operands, NULL, error))
        return false;
    bool dense = !source->view.strided && !target->view.strided;
    if (!dense || operands->overlaps.size > 0)
        return submission_use_copier(submission, &call->services->workloads, dense, error);
    /* With one end on the device, the other needs no staging; with neither, one slot will do. */
    struct operand *direct = source->slot ? source : target;
    operands->slots[direct->slot].bytes = 0;
    direct->slot = 0;
    if (direct->tensor->memory)
        direct->position = direct->tensor->memory_offset + direct->view.offset;
    return true;
}

bool handle_copy(struct call *call, struct gpufuse_error *error) {
    struct submission *submission = submission_create(call->queue, SUBMISSION_COPY, 1, 1, error);
    if (!submission)
        return false;
    submission_bind(submission, 0, message_find(call->fields, "source"), "copy's", "source");
    submission_bind(submission, 1, message_find(call->fields, "destination"), "copy's",
                    "destination");
    if (submission->job.error.code == GPUFUSE_OK)
        copy_arrange(submission, call, &submission->job.error);
    call_queue(call, submission);
    return true;
}

/* A fill is a copy from a view of one element, with strides of zero. */
static bool fill_arrange(struct submission *submission, const struct call *call,
                         struct gpufuse_error *error) {
    struct operands *operands = &submission->operands;
    struct operand *source = &operands->list[0], *target = &operands->list[1];
    msgpack_object_bin value;
    size_t size = dtype_size(target->view.dtype);
    if (!message_binary(call->fields, "value", FIELD_REQUIRED, &value, error))
        return false;
    if (value.size != size)
        return error_set(error, GPUFUSE_ERROR_INVALID, "a value of %s has %zu bytes, not %u",
                         dtype_name(target->view.dtype), size, value.size);
    memcpy(submission->value, value.ptr, size);
    source->view =
        (struct view){.dtype = target->view.dtype, .shape = target->view.shape, .strided = true};
    if (!operands_arrange(operands, NULL, error))
        return false;
    if (view_element_count(&target->view) == 0 ||
        (!target->view.strided && sodium_is_zero(submission->value, size)))
        return true;
    source->slot = operands->slot_count++;
    operands->slots[source->slot].bytes = sizeof submission->value;
    return submission_use_copier(submission, &call->services->workloads, !target->view.strided,
                                 error);
}

bool handle_fill(struct call *call, struct gpufuse_error *error) {
    struct submission *submission = submission_create(call->queue, SUBMISSION_CLEAR, 1, 1, error);
    if (!submission)
        return false;
    submission_bind(submission, 1, message_find(call->fields, "destination"), "fill's",
                    "destination");
    if (submission->job.error.code == GPUFUSE_OK)
        fill_arrange(submission, call, &submission->job.error);
    call_queue(call, submission);
    return true;
}

/* Order */

bool handle_sync(struct call *call, struct gpufuse_error *error) {
    struct submission *submission = submission_create(call->queue, SUBMISSION_BARRIER, 0, 0, error);
    if (submission)
        call_queue(call, submission);
    return submission != NULL;
}

bool handle_cancel(struct call *call, struct gpufuse_error *error) {
    uint64_t id;
    if (!message_unsigned(call->fields, "job", FIELD_REQUIRED, &id, error))
        return false;
    queue_cancel(call->queue, id);
    reply_start(call->reply, call->id); /* the job's own reply went through the same writer */
    return true;
}

static void fence_pass(struct submission *fence) {
    fence->operands.list->tensor->fences++;
    LIST_EACH(link, &fence->queue->client->clients->all)
    client_stir(CONTAINER_OF(link, struct client, link));
}

bool handle_tensor_offer(struct call *call, struct gpufuse_error *error) {
    struct handle *handle = call_handle_of(call, HANDLE_TENSOR, error);
    if (!handle)
        return false;
    struct client_tensor *tensor = handle->object;
    if (tensor->is_shared)
        return error_set(
            error, GPUFUSE_ERROR_INVALID,
            "only a resident tensor can be offered; pass a shared one's memfd instead");
    struct submission *fence = submission_create(call->queue, SUBMISSION_BARRIER, 1, 0, error);
    if (!fence)
        return false;
    if (!quota_charge(call->client->quota, RESOURCE_JOBS, 1, &fence->receipt, error)) {
        submission_free(fence);
        return false;
    }
    operand_set(fence->operands.list, tensor);
    fence->then = fence_pass;
    queue_add(fence);
    tensor->offers++;
    unsigned char ticket[TICKET_BYTES];
    handle_offer(handle, ticket);
    writer_binary(call->reply, "ticket", ticket, sizeof ticket);
    return true;
}
