#include "daemon/server/jobs/homes.h"

#include "daemon/base/allocate.h"
#include "daemon/runtime/dispatch/scheduler.h"
#include "proto/error.h"

#define ALIGNMENT 256
/* A short state has room for so many more rows, as far as these bytes allow. */
#define FEW_ROWS 64
#define FEW_BYTES (512 * KIB)

/* A member that is in place, as a job has it. */
struct tenant {
    const struct state_member *member;
    struct operand *input, *output;
};

/* Goes on to the next. It starts as zeros. */
static bool tenant_next(const struct submission *submission, struct tenant *tenant) {
    const struct client_state *state = submission->carrying.state;
    const struct operands *operands = &submission->operands;
    const struct state_member *member = tenant->member ? tenant->member + 1 : state->members;
    for (; member < state->members + state->count; member++) {
        if (submission->fitting.executable->plan->carriages[member->input]) {
            *tenant = (struct tenant){member, &operands->list[member->input],
                                      &operands->list[operands->input_count + member->output]};
            return true;
        }
    }
    return false;
}

static bool submission_runs_state(const struct submission *submission) {
    return submission->kind == SUBMISSION_RUN && submission->carrying.use == STATE_RUN;
}

static uint64_t operand_bytes(const struct operand *operand) {
    return operand->extent.end - operand->extent.begin;
}

static uint64_t largest_buffer(const struct submission *submission) {
    return submission->queue->queues->engine->device->target.max_buffer_bytes / ALIGNMENT *
           ALIGNMENT;
}

uint64_t homes_room(const struct submission *submission, const struct state_member *member) {
    if (!submission_runs_state(submission) ||
        !submission->fitting.executable->plan->carriages[member->input])
        return 0;
    const struct operands *operands = &submission->operands;
    const struct operand *output = &operands->list[operands->input_count + member->output];
    uint64_t bytes = operand_bytes(output), room = bytes;
    int64_t capacity = member->capacities[member->row_axis];
    if (capacity >= 0) {
        uint64_t rows = (uint64_t)output->view.shape.dims[member->row_axis], each = bytes / rows;
        uint64_t few = MIN(FEW_ROWS, FEW_BYTES / submission->carrying.state->count / each);
        room += each * MIN(MAX(rows / 2, few), (uint64_t)capacity - rows);
    }
    room = MAX(bytes, MIN(room, largest_buffer(submission)));
    return (room + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
}

static void operand_lodge(struct operand *operand, struct client_tensor *home, uint64_t offset) {
    home->references++;
    client_tensor_release(operand->tensor);
    operand->tensor = home;
    operand->extent = (struct extent){offset, offset + operand_bytes(operand)};
    operand->position = operand->view.offset = offset;
}

/* Moving */

/* For `first` and as many after it as fit. It is left at the last of them. */
static bool home_make(struct submission *submission, struct tenant *first) {
    struct client *client = submission->queue->client;
    struct tenant last = *first;
    uint64_t bytes = homes_room(submission, first->member);
    for (struct tenant next = last; tenant_next(submission, &next); last = next) {
        uint64_t room = homes_room(submission, next.member);
        if (bytes + room > largest_buffer(submission))
            break;
        bytes += room;
    }
    struct view whole = {.dtype = GPUFUSE_U8, .shape = {.rank = 1, .dims = {(int64_t)bytes}}};
    struct client_tensor *home =
        client_tensor_make(submission->queue->queues->engine, &client->user->storages, &whole,
                           false, client->quota, &submission->job.error);
    if (!home)
        return false;
    for (uint64_t offset = 0;; tenant_next(submission, first)) {
        operand_lodge(first->output, home, offset);
        offset += homes_room(submission, first->member);
        if (first->member == last.member)
            break;
    }
    client_tensor_release(home);
    return true;
}

/* Rows past the length are never read, so a new home is not cleared. */
static void homes_move(struct detour *detour) {
    struct submission *submission = submission_of(detour);
    struct client *client = submission->queue->client;
    const struct engine *engine = submission->queue->queues->engine;
    struct gpufuse_error *error = &submission->job.error;
    struct transfer *copies = allocate(submission->carrying.state->count, sizeof *copies, error);
    struct job job = {.stream = &client->user->account.chores, .before = copies};
    for (struct tenant each = {0}; copies && tenant_next(submission, &each);) {
        struct client_tensor *home = each.output->tensor;
        if (!home->memory &&
            !(home->memory = memory_allocate(engine->allocator, client->quota, home->bytes, error)))
            break;
        if (operand_bytes(each.input) > 0)
            copies[job.before_count++] = (struct transfer){.kind = TRANSFER_COPY,
                                                           .memory = home->memory,
                                                           .offset = each.output->position,
                                                           .bytes = operand_bytes(each.input),
                                                           .source = each.input->tensor->memory,
                                                           .source_offset = each.input->position};
    }
    if (error->code == GPUFUSE_OK && job.before_count > 0)
        scheduler_run(engine->scheduler, &job, NULL, error);
    free(copies);
}

static void homes_move_in(struct detour *detour) {
    struct submission *submission = submission_of(detour);
    for (struct tenant each = {0}; tenant_next(submission, &each);)
        operand_lodge(each.input, each.output->tensor, each.output->position);
    submission_return(detour);
}

/* Staying */

static bool tenant_measure(struct submission *submission, const struct tenant *tenant) {
    const struct plan *plan = submission->fitting.executable->plan;
    struct operand *output = tenant->output;
    size_t port = tenant->member->output;
    output->view =
        (struct view){.dtype = plan->graph->outputs[port].dtype,
                      .shape = shape_in(plan->output_shapes[port], submission->fitting.figures)};
    return state_admits(submission->carrying.state, tenant->member, &output->view,
                        &submission->job.error) &&
           view_check(&output->view, INT64_MAX, &output->extent, &submission->job.error);
}

static bool tenant_overwrites(const struct submission *submission, const struct tenant *tenant) {
    return submission->fitting.executable->plan->carriages[tenant->member->input] ==
           CARRIAGE_OVERWRITES;
}

/* A move would hide the damage. */
static bool tenant_is_sound(struct submission *submission, const struct tenant *tenant) {
    const struct failure *failure = operand_find_failure(tenant->input, submission->moment);
    return !failure || error_set(&submission->job.error, failure->code, "%s", failure->cause);
}

static bool tenant_can_stay(const struct submission *submission, const struct tenant *tenant) {
    uint64_t room = tenant->member->room;
    return !(tenant->member->is_lent && tenant_overwrites(submission, tenant)) &&
           operand_bytes(tenant->output) <= room &&
           room / 5 * 3 <= homes_room(submission, tenant->member);
}

/* A move is a chore, which has no order with the connection's jobs. */
void homes_furnish(struct submission *submission) {
    if (!submission_runs_state(submission))
        return;
    bool stays = true;
    for (struct tenant each = {0}; tenant_next(submission, &each);) {
        if (!tenant_is_sound(submission, &each) || !tenant_measure(submission, &each))
            return;
        stays &= tenant_can_stay(submission, &each);
    }
    if (stays) {
        for (struct tenant each = {0}; tenant_next(submission, &each);)
            operand_lodge(each.output, each.input->tensor, each.input->view.offset);
    } else if (submission->queue->running_count > 0) {
        submission->wants_solitude = true;
        submission->stage = AT_STATE;
    } else {
        for (struct tenant each = {0}; tenant_next(submission, &each);)
            if (!home_make(submission, &each))
                return;
        submission_leave(submission, &submission->queue->client->user->errands, homes_move,
                         homes_move_in);
    }
}

void homes_note_failure(struct submission *submission) {
    const struct job *job = &submission->job;
    bool is_early = job->fault != FAULT_LOOP_CUT && job->fault & FAULT_EARLY;
    if (!submission_runs_state(submission) || !job->places || job->state != JOB_STARTED || is_early)
        return;
    for (struct tenant each = {0}; tenant_next(submission, &each);)
        each.output->is_carried = !tenant_overwrites(submission, &each);
}
