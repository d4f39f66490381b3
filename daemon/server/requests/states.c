#include "daemon/server/requests/states.h"

#include "daemon/server/requests/jobs.h"

struct client_state *state_read_fields(struct workload *workload, const msgpack_object *fields,
                                       struct gpufuse_error *error) {
    msgpack_object_map pairs = {0}, capacities = {0};
    if (!message_map(fields, "pairs", FIELD_OPTIONAL, &pairs, error) ||
        !message_map(fields, "capacity", FIELD_OPTIONAL, &capacities, error))
        return NULL;
    return state_create(workload, pairs, capacities, error);
}

bool handle_state_create(struct call *call, struct gpufuse_error *error) {
    struct handle *workload = call_handle_of(call, HANDLE_WORKLOAD, error);
    struct client_state *state =
        workload ? state_read_fields(workload->object, call->fields, error) : NULL;
    if (!state)
        return false;
    writer_array(call->reply, "pairs");
    for (size_t i = 0; i < state->count; i++) {
        writer_map(call->reply, NULL);
        writer_unsigned(call->reply, "input", state->members[i].input);
        writer_unsigned(call->reply, "output", state->members[i].output);
        writer_end(call->reply);
    }
    writer_end(call->reply);
    bool made = handle_create(call->client, HANDLE_STATE, state, call->reply, error) != NULL;
    state_release(state);
    return made;
}

bool handle_state_release(struct call *call, struct gpufuse_error *error) {
    struct handle *handle = call_handle_of(call, HANDLE_STATE, error);
    if (handle)
        handle_free(handle);
    return handle != NULL;
}

/* It is a barrier, unless it is to copy a member. */
static struct submission *state_submission(const struct call *call, enum state_use use,
                                           struct gpufuse_error *error) {
    bool copies = use == STATE_READ || use == STATE_SET;
    struct handle *handle = call_handle_of(call, HANDLE_STATE, error);
    struct submission *submission =
        handle ? submission_create(call->queue, SUBMISSION_BARRIER, copies, copies, error) : NULL;
    if (submission) {
        submission->carrying = (struct carrying){.state = handle->object, .use = use};
        submission->carrying.state->references++;
    }
    return submission;
}

static void copy_fill(struct submission *submission) {
    state_assign(submission->context, submission->carrying.state);
    state_release(submission->context);
}

/* The handle is good at once: whatever uses it comes later in the queue. */
bool handle_state_copy(struct call *call, struct gpufuse_error *error) {
    struct submission *submission = state_submission(call, STATE_UNCHANGED, error);
    if (!submission)
        return false;
    struct client_state *copy = state_create_like(submission->carrying.state, error);
    if (!copy ||
        !quota_charge(call->client->quota, RESOURCE_JOBS, 1, &submission->receipt, error) ||
        !handle_create(call->client, HANDLE_STATE, copy, call->reply, error)) {
        state_release(copy);
        submission_free(submission);
        return false;
    }
    submission->context = copy;
    submission->then = copy_fill;
    queue_add(submission);
    return true;
}

static bool cut_read(struct carrying *carrying, const msgpack_object *fields,
                     struct gpufuse_error *error) {
    msgpack_object_str name;
    if (!message_unsigned(fields, "length", FIELD_REQUIRED, &carrying->length, error) ||
        !message_string(fields, "dimension", FIELD_OPTIONAL, &name, error))
        return false;
    carrying->dimension =
        state_find_dimension(carrying->state, message_find(fields, "dimension"), error);
    return carrying->dimension != NULL;
}

bool handle_state_cut(struct call *call, struct gpufuse_error *error) {
    struct submission *submission = state_submission(call, STATE_CUT, error);
    if (!submission)
        return false;
    cut_read(&submission->carrying, call->fields, &submission->job.error);
    call_queue(call, submission);
    return true;
}

static bool member_copy_read(struct submission *submission, const struct call *call,
                             struct gpufuse_error *error) {
    struct carrying *carrying = &submission->carrying;
    struct operand *source = submission->operands.list;
    msgpack_object_str name;
    if (!message_string(call->fields, "input", FIELD_REQUIRED, &name, error))
        return false;
    carrying->member =
        state_find_member(carrying->state, message_find(call->fields, "input"), error);
    if (!carrying->member)
        return false;
    if (carrying->use == STATE_SET &&
        !(operand_bind(source, call->client, message_find(call->fields, "source"), error) &&
          state_admits(carrying->state, carrying->member, &source->view, error)))
        return false;
    const struct graph_port *port = state_port(carrying->state, carrying->member);
    submission->operands.list[1].origin = TENSOR_MADE_RESIDENT;
    return submission_take_copier(submission, &call->services->workloads, port->dtype,
                                  port->shape.rank, error);
}

static bool member_copy_start(struct call *call, enum state_use use, struct gpufuse_error *error) {
    struct submission *submission = state_submission(call, use, error);
    if (!submission)
        return false;
    member_copy_read(submission, call, &submission->job.error);
    call_queue(call, submission);
    return true;
}

bool handle_state_read(struct call *call, struct gpufuse_error *error) {
    return member_copy_start(call, STATE_READ, error);
}

bool handle_state_set(struct call *call, struct gpufuse_error *error) {
    return member_copy_start(call, STATE_SET, error);
}
