#include "daemon/server/jobs/run.h"

#include "daemon/base/allocate.h"
#include "daemon/server/objects/geometry.h"

#include <inttypes.h>

/* Each turn draws anew, and unlike the next job. */
#define SEED_STRIDE UINT64_C(0x9e3779b97f4a7c15)
#define LEAST_DONATED_BYTES (256 * KIB) /* fewer are not worth another plan */
#define MOST_MOVES 1024 /* with no errand among them, before other clients get a turn */

bool run_refuse(struct run *run, const struct operation *operation, enum gpufuse_code code,
                const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    error_set_list(run->error, code, format, arguments);
    va_end(arguments);
    operation_blame(operation, run->error);
    return false;
}

/* Slots */

struct client_tensor *run_make(struct run *run, const struct view *whole, bool on_host) {
    const struct queue *queue = run->submission->queue;
    return client_tensor_make(queue->queues->engine, &queue->client->user->storages, whole, on_host,
                              queue->client->quota, run->error);
}

bool run_keep(struct operand *slot, struct client_tensor *tensor) {
    if (!tensor)
        return false;
    operand_clear(slot);
    operand_set(slot, tensor);
    client_tensor_release(tensor);
    return true;
}

void run_move(struct run *run, struct graph_value *const *to, struct graph_value *const *from,
              size_t count) {
    for (size_t i = 0; i < count; i++)
        if (to[i] && to[i]->slot)
            operand_copy(&run->spare[to[i]->slot], run_slot(run, from[i]));
    for (size_t i = 0; i < count; i++) {
        if (to[i] && to[i]->slot) {
            operand_copy(run_slot(run, to[i]), &run->spare[to[i]->slot]);
            operand_clear(&run->spare[to[i]->slot]);
        }
    }
}

/* Errands */

static struct submission *errand_create(struct run *run, enum submission_kind kind,
                                        size_t input_count, size_t output_count,
                                        void (*then)(struct submission *)) {
    struct submission *errand =
        submission_create(run->submission->queue, kind, input_count, output_count, run->error);
    if (!errand)
        return NULL;
    errand->is_errand = true;
    errand->moment = run->submission->moment;
    errand->seed = run->submission->seed + run->turns * SEED_STRIDE;
    errand->context = run;
    errand->then = then;
    run->moves = 0;
    run->submission->is_away = true;
    list_append(&run->submission->link, &errand->link); /* just before it */
    client_stir(errand->queue->client);
    return errand;
}

/* Whether the run can use what it did. */
static bool errand_end(const struct submission *errand) {
    struct run *run = errand->context;
    run->submission->is_away = false;
    if (errand->job.error.code != GPUFUSE_OK)
        *run->error = errand->job.error;
    return errand->job.error.code == GPUFUSE_OK && !run->submission->withdrawal;
}

static void relocation_end(struct submission *errand) {
    struct run *run = errand->context;
    if (errand_end(errand))
        operand_copy(run->target, &errand->operands.list[1]);
}

void run_relocate(struct run *run, struct operand *slot, struct client_tensor *tensor) {
    struct submission *errand =
        tensor ? errand_create(run, SUBMISSION_COPY, 1, 1, relocation_end) : NULL;
    if (!errand) {
        client_tensor_release(tensor);
        return;
    }
    struct operand *from = errand->operands.list, *to = from + 1;
    operand_copy(from, slot);
    from->position = slot->tensor->memory_offset + slot->view.offset;
    *to =
        (struct operand){.tensor = tensor,
                         .view = slot->view,
                         .extent.end = slot->extent.end - slot->extent.begin,
                         .origin = tensor->is_shared ? TENSOR_MADE_ON_HOST : TENSOR_MADE_RESIDENT};
    to->position = to->view.offset -= slot->extent.begin;
    run->target = slot;
}

bool run_read(struct run *run, const struct operation *reader, const struct graph_value *value,
              const char *what, int64_t *number) {
    struct operand *slot = run_slot(run, value);
    uint64_t count = view_element_count(&slot->view);
    if (count != 1)
        return run_refuse(run, reader, GPUFUSE_ERROR_INVALID,
                          "%s must be a single element, but has %" PRIu64, what, count);
    if (!slot->tensor->is_shared) {
        struct view whole = {.dtype = slot->view.dtype, .shape = slot->view.shape};
        run_relocate(run, slot, run_make(run, &whole, true));
        return false;
    }
    *number = element_load(slot->view.dtype, slot->tensor->host + slot->view.offset, 0).integer;
    return true;
}

/* Stages */

static struct operand *client_output(const struct run *run, size_t place) {
    const struct operands *operands = &run->submission->operands;
    return &operands->list[operands->input_count + place];
}

static void client_output_take(struct run *run, size_t place, const struct operand *made) {
    operand_copy(client_output(run, place), made);
    client_output(run, place)->origin = made->origin;
}

static void stage_end(struct submission *errand) {
    struct run *run = errand->context;
    if (run->submission->last_job) {
        run->submission->last_job = NULL;
        run->submission->job.state = JOB_STARTED;
    }
    if (!errand_end(errand))
        return;
    if (run->submission->watch)
        run->submission->watch(run->submission, errand);
    const struct operands *operands = &errand->operands;
    const struct consignment *consignment = run->frame->act->consignments;
    for (size_t i = operands->input_count; i < operands->count; i++, consignment++) {
        const struct operand *output = &operands->list[i];
        if (output->origin == TENSOR_BOUND)
            continue;
        if (consignment->destination == TO_STACK)
            stack_begin(run, consignment->place, output);
        else if (consignment->destination == TO_CLIENT)
            client_output_take(run, consignment->place, output);
        else
            operand_copy(run_slot(run, consignment->value), output);
    }
    run_end_act(run);
}

/* Only a tensor that the run has made will do, if no more than its slot and the stage hold it. */
static void stage_bind_donor(struct run *run, const struct consignment *consignment,
                             struct operand *output) {
    struct operand *slot = run_slot(run, consignment->value);
    const struct operand *donor = &run->slots[consignment->donor];
    operand_clear(slot); /* it may still have that tensor, from the turn before */
    if (!donor->tensor || donor->tensor->references > 2 || donor->tensor->is_shared ||
        donor->view.strided || donor->extent.end - donor->extent.begin < LEAST_DONATED_BYTES)
        return;
    operand_copy(slot, donor);
    operand_copy(output, donor);
}

static void stage_bind_output(struct run *run, struct submission *errand,
                              const struct consignment *consignment, struct operand *output) {
    if (consignment->destination == TO_STACK) {
        stack_bind(run, consignment->place, output);
    } else if (consignment->destination == TO_CLIENT) {
        operand_copy(output, client_output(run, consignment->place));
        run->submission->last_job = &errand->job;
    } else if (consignment->donor) {
        stage_bind_donor(run, consignment, output);
    }
    if (!output->tensor)
        output->origin =
            consignment->destination == TO_HOST ? TENSOR_MADE_ON_HOST : TENSOR_MADE_RESIDENT;
}

static void stage_start(struct run *run, const struct act *act) {
    struct workload *workload = run->submission->workload->stages[act->stage];
    const struct graph *stage = workload->model->graph;
    for (size_t i = 0; i < stage->output_count; i++)
        if (act->consignments[i].destination == TO_STACK &&
            !stack_grow(run, act->consignments[i].place))
            return;
    struct submission *errand =
        errand_create(run, SUBMISSION_RUN, stage->input_count, stage->output_count, stage_end);
    if (!errand)
        return;
    errand->workload = workload;
    workload->references++;
    struct operand *operand = errand->operands.list;
    for (size_t i = 0; i < stage->input_count; i++)
        operand_copy(operand++, run_slot(run, stage->inputs[i].value));
    for (size_t i = 0; i < stage->output_count; i++)
        stage_bind_output(run, errand, &act->consignments[i], operand++);
    operands_arrange(&errand->operands, stage, &errand->job.error);
}

/* Acts */

void run_enter(struct run *run, size_t block) {
    const struct act *owner = run->frame->act;
    *++run->frame = (struct run_frame){.script = owner->scripts[block],
                                       .act = owner->scripts[block]->acts,
                                       .owner = owner,
                                       .block = owner->operation->blocks[block]};
}

void run_end_act(struct run *run) {
    const struct act *act = run->frame->act++;
    for (size_t i = 0; i < act->drop_count; i++)
        operand_clear(&run->slots[act->drops[i]]);
}

static void act_start(struct run *run, const struct act *act) {
    const struct operation *operation = act->operation;
    int64_t holds = 0;
    if (!operation)
        stage_start(run, act);
    else if (operation->rule->on_host)
        host_work_start(run);
    else if (operation->rule->control != CONTROL_IF)
        loop_enter(run, operation);
    else if (run_read(run, operation, operation->inputs[0], "the condition", &holds))
        run_enter(run, holds ? 0 : 1);
}

static void branch_end(struct run *run) {
    const struct operation *operation = run->frame->owner->operation;
    run_move(run, operation->outputs, run->frame->block->results, operation->output_count);
    run->frame--;
    run_end_act(run);
}

static void run_begin(struct submission *submission) {
    const struct graph *graph = submission->workload->model->graph;
    struct gpufuse_error *error = &submission->job.error;
    if (!graph_check_inputs(graph, submission->operands.bindings, error))
        return;
    struct run *run = submission->run =
        allocate(1, sizeof *run + 2 * graph->slot_count * sizeof *run->slots, error);
    if (!run)
        return;
    run->submission = submission;
    run->graph = graph;
    run->error = error;
    run->spare = run->slots + graph->slot_count;
    run->frame = run->frames;
    *run->frame = (struct run_frame){.script = graph->script, .act = graph->script->acts};
    for (size_t i = 0; i < graph->input_count; i++)
        operand_copy(run_slot(run, graph->inputs[i].value), &submission->operands.list[i]);
}

static void do_nothing(struct detour *detour) {
    (void)detour;
}

bool run_advance(struct submission *submission) {
    struct run *run = submission->run;
    if (!run) {
        run_begin(submission);
        return false;
    }
    const struct run_frame *frame = run->frame;
    const struct script *script = frame->script;
    if (++run->moves % MOST_MOVES == 0)
        submission_leave(submission, &submission->queue->client->user->errands, do_nothing,
                         submission_return);
    else if (script->act_count > 0 && frame->act < script->acts + script->act_count)
        act_start(run, frame->act);
    else if (!frame->owner)
        return true;
    else if (frame->owner->operation->rule->control == CONTROL_IF)
        branch_end(run);
    else
        loop_end_turn(run);
    return false;
}

void run_free(struct run *run) {
    for (size_t i = 0; run && i < run->graph->slot_count; i++)
        operand_clear(&run->slots[i]);
    free(run);
}
