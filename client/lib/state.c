#include "client/lib/state.h"

#include "client/lib/tensor.h"
#include "client/lib/workload.h"
#include "proto/error.h"
#include "proto/message.h"

#include <stdlib.h>
#include <string.h>

static struct gpufuse_state *state_new(struct gpufuse_connection *connection, size_t input_count,
                                       size_t output_count, struct gpufuse_error *error) {
    struct gpufuse_state *state =
        calloc(1, sizeof *state + (input_count + output_count) * sizeof *state->carries);
    if (!state) {
        error_out_of_memory(error);
        return NULL;
    }
    state->connection = connection_retain(connection);
    state->input_count = input_count;
    state->output_count = output_count;
    return state;
}

void gpufuse_state_free(struct gpufuse_state *state) {
    if (!state)
        return;
    if (state->handle.number)
        remote_release(state->connection, "state_release", "state", &state->handle);
    connection_release(state->connection);
    free(state);
}

static bool state_read_pairs(struct gpufuse_state *state, const struct reply *reply,
                             struct gpufuse_error *error) {
    msgpack_object_array pairs = {0};
    if (!message_array(&reply->map, "pairs", FIELD_OPTIONAL, &pairs, error))
        return false;
    for (size_t i = 0; i < pairs.size; i++) {
        uint64_t input, output;
        if (!message_unsigned(&pairs.ptr[i], "input", FIELD_REQUIRED, &input, error) ||
            !message_unsigned(&pairs.ptr[i], "output", FIELD_REQUIRED, &output, error))
            return false;
        if (input >= state->input_count || output >= state->output_count)
            return error_set(error, GPUFUSE_ERROR_INVALID, "the daemon paired unknown ports");
        state->carries[input] = state->carries[state->input_count + output] = true;
    }
    return true;
}

/* Sends the request that has been begun, whose reply has the handle. On failure, frees `state`. */
static struct gpufuse_state *state_obtain(struct gpufuse_state *state,
                                          struct gpufuse_error *error) {
    struct reply reply;
    state->handle.generation = state->connection->generation;
    bool made =
        request_call(state->connection, -1, &reply, error) &&
        message_unsigned(&reply.map, "state", FIELD_REQUIRED, &state->handle.number, error) &&
        state_read_pairs(state, &reply, error);
    reply_free(&reply);
    if (made)
        return state;
    gpufuse_state_free(state);
    return NULL;
}

struct gpufuse_state *gpufuse_state_new(struct gpufuse_workload *workload,
                                        const struct gpufuse_pair *pairs, size_t pair_count,
                                        const struct gpufuse_capacity *capacities,
                                        size_t capacity_count, struct gpufuse_error *error) {
    if (!workload)
        return NULL;
    struct gpufuse_state *state =
        state_new(workload->connection, workload->inputs.count, workload->outputs.count, error);
    struct writer *request = state ? workload_begin_request(workload, "state_create", error) : NULL;
    if (!request) {
        gpufuse_state_free(state);
        return NULL;
    }
    writer_map(request, "pairs");
    for (size_t i = 0; i < pair_count; i++)
        writer_text(request, pairs[i].input, pairs[i].output);
    writer_end(request);
    writer_map(request, "capacity");
    for (size_t i = 0; i < capacity_count; i++)
        writer_signed(request, capacities[i].dimension, capacities[i].size);
    writer_end(request);
    return state_obtain(state, error);
}

bool gpufuse_state_has_input(const struct gpufuse_state *state, size_t index) {
    return state && index < state->input_count && state->carries[index];
}

bool gpufuse_state_has_output(const struct gpufuse_state *state, size_t index) {
    return state && index < state->output_count && state->carries[state->input_count + index];
}

bool state_bind(const struct gpufuse_state *state, struct gpufuse_connection *connection,
                struct gpufuse_error *error) {
    writer_unsigned(&connection->request, "state", state->handle.number);
    if (state->connection != connection)
        error_set(error, GPUFUSE_ERROR_INVALID, "the state belongs to another connection");
    else if (remote_check(connection, state->handle, "state", error))
        return true;
    request_drop(connection);
    return false;
}

static struct writer *state_begin_request(const struct gpufuse_state *state, const char *type,
                                          struct gpufuse_error *error) {
    struct writer *request = state ? request_begin(state->connection, type, error) : NULL;
    return request && state_bind(state, state->connection, error) ? request : NULL;
}

struct gpufuse_state *gpufuse_state_copy(struct gpufuse_state *state, struct gpufuse_error *error) {
    struct gpufuse_state *copy =
        state ? state_new(state->connection, state->input_count, state->output_count, error) : NULL;
    if (!copy || !state_begin_request(state, "state_copy", error)) {
        gpufuse_state_free(copy);
        return NULL;
    }
    memcpy(copy->carries, state->carries,
           (state->input_count + state->output_count) * sizeof *copy->carries);
    return state_obtain(copy, error);
}

struct gpufuse_tensor *gpufuse_state_read(struct gpufuse_state *state, const char *input,
                                          struct gpufuse_error *error) {
    struct writer *request = state_begin_request(state, "state_read", error);
    if (!request)
        return NULL;
    writer_text(request, "input", input);
    struct gpufuse_job *job = request_send(state->connection, -1, NULL, error);
    struct gpufuse_tensor *tensor = gpufuse_job_output(job, 0, error);
    gpufuse_job_free(job);
    return tensor;
}

struct gpufuse_job *gpufuse_state_set(struct gpufuse_state *state, const char *input,
                                      struct gpufuse_tensor *source, struct gpufuse_error *error) {
    struct writer *request = source ? state_begin_request(state, "state_set", error) : NULL;
    if (!request)
        return NULL;
    writer_text(request, "input", input);
    if (tensor_bind(source, state->connection, "source", error))
        return request_send(state->connection, -1, NULL, error);
    request_drop(state->connection);
    return NULL;
}

struct gpufuse_job *gpufuse_state_cut(struct gpufuse_state *state, const char *dimension,
                                      int64_t length, struct gpufuse_error *error) {
    struct writer *request = state_begin_request(state, "state_cut", error);
    if (!request)
        return NULL;
    writer_text(request, "dimension", dimension);
    writer_signed(request, "length", length);
    return request_send(state->connection, -1, NULL, error);
}
