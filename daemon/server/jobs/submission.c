/* A submission's making, and its stages. */
#include "daemon/server/jobs/submission.h"

#include "daemon/base/allocate.h"
#include "daemon/base/clock.h"
#include "daemon/server/jobs/company.h"
#include "daemon/server/jobs/foresight.h"
#include "daemon/server/jobs/homes.h"
#include "daemon/server/jobs/job_writing.h"
#include "daemon/server/jobs/run.h"
#include "daemon/server/jobs/unbound.h"
#include "daemon/server/objects/planning.h"

#include <string.h>

#define MAX_SPARE 512
#define MAX_SPARE_BYTES (128 * KIB)

struct submission *submission_create(struct queue *queue, enum submission_kind kind,
                                     size_t input_count, size_t output_count,
                                     struct gpufuse_error *error) {
    struct queues *queues = queue->queues;
    struct list *spare = list_take(&queues->spare);
    struct submission *submission = spare ? CONTAINER_OF(spare, struct submission, link)
                                          : allocate(1, sizeof *submission, error);
    if (!submission)
        return NULL;
    queues->spare_count -= spare != NULL;
    *submission =
        (struct submission){.queue = queue,
                            .kind = kind,
                            .operands = submission->operands,
                            .deadline = INT64_MAX,
                            .seed = queue->next_seed++,
                            .moment = queue->client->notices.request_moment,
                            .failure = submission->failure,
                            .fitting.room = submission->fitting.room,
                            .batch_fitting.room = submission->batch_fitting.room,
                            .tables = submission->tables,
                            .job = {.stream = &queue->client->stream, .submitted = clock_now()}};
    list_init(&submission->request.link);
    queue->client->references++;
    if (!submission->failure && (submission->failure = allocate(1, sizeof(struct failure), error)))
        failure_retain(submission->failure);
    if (submission->failure &&
        operands_reserve(&submission->operands, input_count, output_count, error))
        return submission;
    submission_free(submission);
    return NULL;
}

static void submission_destroy(struct submission *submission) {
    failure_release(submission->failure);
    operands_free(&submission->operands);
    buffer_free(&submission->tables);
    buffer_free(&submission->fitting.room);
    buffer_free(&submission->batch_fitting.room);
    free(submission);
}

void submission_free(struct submission *submission) {
    struct queues *queues = submission->queue->queues;
    submission->queue->client->references--;
    receipt_refund(&submission->receipt);
    run_free(submission->run);
    operands_clear(&submission->operands);
    if (submission->failure && submission->failure->references > 1) {
        failure_release(submission->failure);
        submission->failure = NULL;
    }
    fitting_clear(&submission->fitting);
    company_leave(submission);
    state_release(submission->carrying.state);
    workload_release(submission->workload);
    size_t bytes = submission->operands.block.capacity + submission->tables.capacity +
                   submission->fitting.room.capacity + submission->batch_fitting.room.capacity;
    if (queues->spare_count == MAX_SPARE || bytes > MAX_SPARE_BYTES) {
        submission_destroy(submission);
        return;
    }
    list_append(queues->spare.next, &submission->link); /* at the front */
    queues->spare_count++;
}

void submissions_free_spare(struct queues *queues) {
    for (struct list *link; (link = list_take(&queues->spare));)
        submission_destroy(CONTAINER_OF(link, struct submission, link));
}

void submission_return(struct detour *detour) {
    submission_of(detour)->is_away = false;
    client_stir(submission_of(detour)->queue->client);
}

void submission_leave(struct submission *submission, struct gate *gate,
                      void (*work)(struct detour *), void (*resume)(struct detour *)) {
    submission->is_away = true;
    detour_start(&submission->detour, gate, work, resume);
}

/* Shapes */

static void shapes_read(struct detour *detour) {
    struct submission *submission = submission_of(detour);
    operands_read_shapes(&submission->operands, submission->workload->model->graph,
                         &submission->queue->client->user->account.chores, &submission->job.error);
}

static void submission_read_shapes(struct submission *submission) {
    if (operands_have_resident_shapes(&submission->operands, submission->workload->model->graph))
        submission_leave(submission, &submission->queue->client->user->errands, shapes_read,
                         submission_return);
    else
        shapes_read(&submission->detour);
}

/* The plan */

static bool outputs_suit(const struct plan_request *request, const struct fitting *fitting) {
    const struct plan *plan = fitting->executable->plan;
    for (size_t i = 0; i < plan->graph->output_count; i++) {
        const struct binding *bound = &request->outputs[i];
        const struct shape *shape = &plan->output_shapes[i];
        bool suits =
            bound->dtype == plan->graph->outputs[i].dtype && bound->shape.rank == shape->rank;
        for (int axis = 0; suits && axis < shape->rank; axis++)
            suits = bound->shape.dims[axis] == size_in(shape->dims[axis], fitting->figures);
        if (!suits && !bound->is_unbound)
            return false;
    }
    return true;
}

static bool submission_find_plan(struct submission *submission,
                                 const struct plan_request *request) {
    struct fitting *fitting = &submission->fitting;
    if (plans_find(submission->workload, request, fitting) && outputs_suit(request, fitting)) {
        improvements_count_job(submission->workload, submission->queue->client->user, request,
                               fitting);
        return true;
    }
    fitting_clear(fitting);
    return false;
}

struct awaited_plan {
    struct planning planning;
    struct plan_request request;
    struct submission *submission;
};

/* Whatever has become of the plans meanwhile, the new one has this job at hand. */
static void submission_take_plan(struct planning *planning) {
    struct awaited_plan *awaited = CONTAINER_OF(planning, struct awaited_plan, planning);
    struct submission *submission = awaited->submission;
    receipt_refund(&submission->build);
    improvements_note_plan(submission->workload, &awaited->request);
    if (!planning->executable)
        submission->job.error = planning->error;
    else if (submission_find_plan(submission, &awaited->request))
        executable_release(planning->executable);
    else
        submission->fitting.executable = planning->executable;
    free(awaited);
    submission_return(&submission->detour);
}

/* Outputs that do not suit a plan go to the planner too, which says what is wrong with them. */
static void submission_get_plan(struct submission *submission) {
    struct client *client = submission->queue->client;
    struct plan_request request = operands_plan_request(&submission->operands);
    struct gpufuse_error *error = &submission->job.error;
    if (submission_find_plan(submission, &request) ||
        !quota_charge(client->quota, RESOURCE_BUILDS, 1, &submission->build, error))
        return;
    struct awaited_plan *awaited = allocate(1, sizeof *awaited, error);
    if (!awaited) {
        receipt_refund(&submission->build);
        return;
    }
    *awaited = (struct awaited_plan){
        .planning = {.workload = submission->workload,
                     .order = {.request = &awaited->request, .origin = client->stream.origin},
                     .gate = &client->user->planning,
                     .done = submission_take_plan},
        .request = request,
        .submission = submission};
    submission->is_away = true;
    planning_start(&awaited->planning);
}

/* The workspace */

/* Last taken, first returned: so the next job finds the same buffers, and its arguments set. */
void workspace_clear(struct queue *queue) {
    struct memory **slots = (struct memory **)queue->workspace.data;
    for (size_t i = queue->workspace.size / sizeof *slots; i-- > 0;)
        memory_release(slots[i]);
    queue->workspace.size = 0;
}

static void workspace_keep(struct queue *queue, const struct operands *operands) {
    struct memory *none = NULL;
    for (size_t i = 0; i < operands->slot_count; i++) {
        if (queue->workspace.size == i * sizeof none &&
            !buffer_append(&queue->workspace, &none, sizeof none))
            return;
        struct memory **slot = (struct memory **)queue->workspace.data + i;
        struct memory *used = operands->slots[i].memory;
        if (used && used != *slot) {
            memory_release(*slot);
            *slot = memory_retain(used);
        }
    }
}

static bool workspace_furnish(void *context, struct gpufuse_error *error) {
    struct submission *submission = context;
    struct client *client = submission->queue->client;
    struct slot_use *slots = submission->operands.slots;
    for (struct slot_use *slot = slots; slot < slots + submission->operands.slot_count; slot++)
        if (slot->bytes > 0 && !slot->memory &&
            !(slot->memory = memory_allocate(submission->queue->queues->engine->allocator,
                                             client->quota, slot->bytes, error)))
            return false;
    return true;
}

static void workspace_allocate(struct detour *detour) {
    struct submission *submission = submission_of(detour);
    struct executable *executable = submission->fitting.executable;
    struct gpufuse_error *error = &submission->job.error;
    if (!executable)
        workspace_furnish(submission, error);
    else
        submission->fitting.is_pinned =
            weight_set_pin(&executable->weight_set, workspace_furnish, submission, error);
}

/* What was in the way may be the memory of the connection's earlier jobs, so try again after them.
 */
static void workspace_resume(struct detour *detour) {
    struct submission *submission = submission_of(detour);
    struct operands *operands = &submission->operands;
    if (submission->job.error.code != GPUFUSE_OK && !submission->wants_solitude) {
        submission->job.error.code = GPUFUSE_OK;
        submission->wants_solitude = true;
        submission->stage = AT_WORKSPACE;
        workspace_clear(submission->queue);
        for (size_t i = 0; i < operands->slot_count; i++) {
            memory_release(operands->slots[i].memory);
            operands->slots[i].memory = NULL;
        }
    }
    submission_return(detour);
}

static void submission_gather_workspace(struct submission *submission) {
    struct client *client = submission->queue->client;
    struct slot_use *slots = submission->operands.slots;
    if (submission->fitting.executable && !submission->job.routine) {
        const struct plan *plan = submission->fitting.executable->plan;
        submission->job.routine = fitting_routine(&submission->fitting);
        submission->job.figures = submission->fitting.figures;
        slots[SLOT_ARENA].bytes = size_in(plan->arena_bytes, submission->job.figures);
        slots[SLOT_SCRATCH].bytes =
            routine_scratch_bytes(submission->job.routine, submission->job.figures);
        slots[SLOT_FAULT].bytes = plan->may_fault ? sizeof submission->job.fault : 0;
    }
    struct memory **kept = (struct memory **)submission->queue->workspace.data;
    size_t kept_count = submission->queue->workspace.size / sizeof *kept;
    bool has_weights = !submission->fitting.executable || fitting_try_pin(&submission->fitting);
    bool whole = has_weights;
    if (!has_weights) /* a workspace might be in their way */
        workspace_clear(submission->queue);
    for (size_t i = 0; has_weights && i < submission->operands.slot_count; i++) {
        if (slots[i].bytes == 0)
            continue;
        if (i < kept_count && kept[i] && kept[i]->bytes >= slots[i].bytes)
            slots[i].memory = memory_retain(kept[i]);
        else
            slots[i].memory = memory_from_pool(submission->queue->queues->engine->allocator,
                                               client->quota, slots[i].bytes);
        whole &= slots[i].memory != NULL;
    }
    if (whole)
        return;
    fitting_unpin(&submission->fitting);
    submission_leave(submission, &client->user->errands, workspace_allocate, workspace_resume);
}

static bool submission_awaits_fence(const struct submission *submission) {
    const struct operands *operands = &submission->operands;
    for (const struct operand *each = operands->list; each < operands->list + operands->count;
         each++)
        if (each->tensor && each->tensor->fences < each->offers)
            return true;
    return false;
}

bool submission_prepare(struct submission *submission) {
    struct queue *queue = submission->queue;
    struct gpufuse_error *error = &submission->job.error;
    if (queue->client->closed)
        submission->is_unwanted = true;
    if (submission_awaits_fence(submission))
        return false;
    while (!submission->is_away) {
        if (error->code == GPUFUSE_OK &&
            (submission->withdrawal || submission->queue->client->closed))
            error_set(error, GPUFUSE_ERROR_CANCELLED, "the job was cancelled");
        if (error->code != GPUFUSE_OK)
            return true;
        if (submission->carrying.state && !submission->carrying.is_prepared) {
            if (carrying_must_wait(submission))
                return false;
            carrying_prepare(submission);
            continue;
        }
        if (submission->kind == SUBMISSION_SCRIPT) {
            if (queue->running_count > 0)
                return false;
            if (run_advance(submission))
                return true;
            continue;
        }
        bool reads_shapes = submission->stage == AT_SHAPES && submission->workload &&
                            submission->workload->has_shape_inputs;
        if ((reads_shapes || submission->wants_solitude) && queue->running_count > 0)
            return false;
        switch (submission->stage++) {
        case AT_SHAPES:
            if (reads_shapes)
                submission_read_shapes(submission);
            break;
        case AT_PLAN:
            if (submission->kind == SUBMISSION_BARRIER)
                return true;
            if (submission->kind == SUBMISSION_RUN)
                submission_get_plan(submission);
            break;
        case AT_STATE:
            homes_furnish(submission);
            break;
        case AT_OUTPUTS:
            unbound_make(submission);
            break;
        case AT_WORKSPACE:
            if (carrying_check(submission))
                submission_gather_workspace(submission);
            break;
        case AT_START:
            foresight_look(submission);
            workspace_keep(queue, &submission->operands);
            if (submission_write_job(submission, error))
                company_join(submission);
            return true;
        }
    }
    return false;
}
