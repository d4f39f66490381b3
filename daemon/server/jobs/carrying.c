#include "daemon/server/jobs/carrying.h"

#include "daemon/server/jobs/homes.h"
#include "daemon/server/jobs/submission.h"
#include "proto/error.h"

#include <string.h>

/* NULL if the submission does not read the member. */
static struct operand *member_input(const struct submission *submission,
                                    const struct state_member *member) {
    const struct carrying *carrying = &submission->carrying;
    if (carrying->use == STATE_RUN)
        return &submission->operands.list[member->input];
    return carrying->use == STATE_READ && member == carrying->member ? submission->operands.list
                                                                     : NULL;
}

/* NULL if it does not replace it. */
static struct operand *member_output(const struct submission *submission,
                                     const struct state_member *member) {
    const struct carrying *carrying = &submission->carrying;
    struct operand *outputs = submission->operands.list + submission->operands.input_count;
    if (carrying->use == STATE_RUN)
        return &outputs[member->output];
    return carrying->use == STATE_SET && member == carrying->member ? outputs : NULL;
}

/* Zeros */

/* As the inputs that are bound have it, or else 0. */
static int64_t dimension_size(const struct submission *submission, const char *dimension) {
    const struct graph *graph = submission->workload->model->graph;
    for (size_t i = 0; submission->carrying.use == STATE_RUN && i < graph->input_count; i++) {
        const struct graph_port *port = &graph->inputs[i];
        const struct operand *input = &submission->operands.list[i];
        for (int axis = 0; input->tensor && axis < port->shape.rank; axis++)
            if (port->symbols[axis] && strcmp(port->symbols[axis], dimension) == 0)
                return axis < input->view.shape.rank ? input->view.shape.dims[axis] : 0;
    }
    return 0;
}

static bool zeros_bind(struct submission *submission, const struct state_member *member,
                       struct operand *input) {
    const struct graph_port *port = state_port(submission->carrying.state, member);
    struct client *client = submission->queue->client;
    struct view whole = {.dtype = port->dtype, .shape = port->shape};
    for (int axis = 0; axis < whole.shape.rank; axis++)
        if (port->symbols[axis])
            whole.shape.dims[axis] =
                member->capacities[axis] < 0 ? dimension_size(submission, port->symbols[axis]) : 0;
    struct client_tensor *tensor =
        client_tensor_make(submission->queue->queues->engine, &client->user->storages, &whole,
                           false, client->quota, &submission->job.error);
    if (!tensor) {
        error_prefix(&submission->job.error, "the state's \"%s\"", port->name);
        return false;
    }
    operand_set(input, tensor);
    client_tensor_release(tensor);
    return true;
}

static bool zeros_lack_memory(const struct client_tensor *tensor) {
    return !tensor->is_shared && tensor->bytes > 0 && !tensor->memory;
}

static void zeros_allocate(struct detour *detour) {
    struct submission *submission = submission_of(detour);
    struct client *client = submission->queue->client;
    for (size_t i = 0; i < submission->operands.input_count; i++) {
        struct client_tensor *tensor = submission->operands.list[i].tensor;
        if (zeros_lack_memory(tensor) &&
            !client_tensor_allocate(tensor, client->quota, &client->user->account.chores,
                                    &submission->job.error))
            return;
    }
}

/* Inputs */

/* False if it has failed or gone away. */
static bool carrying_bind(struct submission *submission) {
    const struct client_state *state = submission->carrying.state;
    bool has_memory = true;
    for (size_t i = 0; i < state->count; i++) {
        const struct state_member *member = &state->members[i];
        struct operand *input = member_input(submission, member);
        if (!input || input->tensor)
            continue;
        if (member->tensor) {
            operand_set(input, member->tensor);
            input->view = member->view;
            if (!view_check(&input->view, input->tensor->bytes, &input->extent,
                            &submission->job.error))
                return false;
        } else if (!zeros_bind(submission, member, input)) {
            return false;
        }
        has_memory &= !zeros_lack_memory(input->tensor);
    }
    if (!has_memory)
        submission_leave(submission, &submission->queue->client->user->errands, zeros_allocate,
                         submission_return);
    return has_memory;
}

static void carrying_describe(struct submission *submission) {
    const struct carrying *carrying = &submission->carrying;
    struct operands *operands = &submission->operands;
    struct binding *inputs = operands->bindings, *outputs = inputs + operands->input_count;
    if (carrying->use == STATE_RUN)
        state_describe(carrying->state, inputs, outputs);
    else
        (carrying->use == STATE_READ ? inputs : outputs)->row_axis = carrying->member->row_axis;
}

/* A barrier may be about to fill the state, as the copy of another. */
bool carrying_must_wait(const struct submission *submission) {
    const struct list *running = &submission->queue->running;
    for (const struct list *link = running->next; link != running; link = link->next) {
        const struct submission *other = CONTAINER_OF(link, struct submission, link);
        if (other->carrying.state == submission->carrying.state ||
            other->kind == SUBMISSION_BARRIER)
            return true;
    }
    return false;
}

void carrying_prepare(struct submission *submission) {
    struct carrying *carrying = &submission->carrying;
    struct gpufuse_error *error = &submission->job.error;
    const struct failure *failure = state_find_failure(carrying->state, submission->moment);
    if (failure) {
        error_set(error, failure->code, "%s", failure->cause);
    } else if (submission->kind == SUBMISSION_BARRIER) {
        carrying->is_prepared = true;
        if (carrying->use == STATE_CUT)
            state_cut(carrying->state, carrying->dimension, carrying->length, error);
    } else if (carrying_bind(submission)) {
        const struct graph *graph = submission->workload->model->graph;
        carrying->is_prepared = operands_arrange(&submission->operands, graph, error);
        carrying_describe(submission);
        if (submission->uses_copier)
            submission->operands.bindings->dtype = graph->inputs->dtype;
    }
}

/* Outputs */

bool carrying_check(struct submission *submission) {
    const struct client_state *state = submission->carrying.state;
    for (size_t i = 0; state && i < state->count; i++) {
        const struct operand *output = member_output(submission, &state->members[i]);
        if (output &&
            !state_admits(state, &state->members[i], &output->view, &submission->job.error))
            return false;
    }
    return true;
}

bool carrying_claim(struct submission *submission) {
    const struct client_state *state = submission->carrying.state;
    if (submission->kind == SUBMISSION_SCRIPT && !carrying_check(submission))
        return false;
    for (size_t i = 0; state && i < state->count; i++) {
        struct operand *output = member_output(submission, &state->members[i]);
        if (output)
            output->origin = TENSOR_BOUND;
    }
    return true;
}

void carrying_conclude(struct submission *submission, struct failure *failure) {
    struct client_state *state = submission->carrying.state;
    if (!carrying_changes_state(&submission->carrying))
        return;
    if (failure) {
        state_note_failure(state, failure);
        homes_note_failure(submission);
        return;
    }
    for (size_t i = 0; i < state->count; i++) {
        struct state_member *member = &state->members[i];
        const struct operand *output = member_output(submission, member);
        if (!output)
            continue;
        if (output->tensor != member->tensor) {
            member->room = homes_room(submission, member);
            member->is_lent = false;
        }
        state_member_hold(member, output->tensor, &output->view);
    }
}
