/* An operator that works on the host does so on a pool. */
#include "daemon/server/jobs/run.h"

#include <string.h>

static void host_compute(void *context) {
    struct host_call *call = context;
    call->operation->rule->on_host(call);
}

static bool output_keep(struct run *run, size_t place, const struct inline_tensor *result) {
    struct view whole = {.dtype = result->dtype, .shape = result->shape};
    struct client_tensor *tensor = run->made[place] = run_make(run, &whole, true);
    if (tensor && tensor->bytes > 0)
        memcpy(tensor->host, result->data, tensor->bytes);
    return tensor != NULL;
}

static void host_work(struct detour *detour) {
    struct run *run = submission_of(detour)->run;
    const struct operation *operation = run->frame->act->operation;
    struct inline_tensor in[MAX_HOST_OPERANDS] = {0}, out[MAX_HOST_OPERANDS] = {0};
    for (size_t i = 0; i < operation->input_count; i++) {
        const struct operand *slot =
            operation->inputs[i] ? run_slot(run, operation->inputs[i]) : NULL;
        if (slot)
            in[i] = (struct inline_tensor){slot->view.dtype, slot->view.shape, slot->tensor->host};
    }
    struct host_call call = {.arena = arena_new(run->error),
                             .operation = operation,
                             .in = in,
                             .out = out,
                             .stop = &run->submission->is_unwanted};
    if (!call.arena)
        return;
    bool done = arena_run(call.arena, host_compute, &call, run->error);
    for (size_t i = 0; done && i < operation->output_count; i++)
        if (operation->outputs[i] && operation->outputs[i]->slot)
            done = output_keep(run, i, &out[i]);
    if (!done)
        operation_blame(operation, run->error);
    arena_free(call.arena);
}

static void host_work_end(struct detour *detour) {
    struct run *run = submission_of(detour)->run;
    const struct operation *operation = run->frame->act->operation;
    for (size_t i = 0; i < operation->output_count; i++) {
        if (run->made[i])
            run_keep(run_slot(run, operation->outputs[i]), run->made[i]);
        run->made[i] = NULL;
    }
    run_end_act(run);
    submission_return(detour);
}

void host_work_start(struct run *run) {
    submission_leave(run->submission, &run->submission->queue->client->user->planning, host_work,
                     host_work_end);
}
