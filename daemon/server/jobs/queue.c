#include "daemon/server/jobs/queue.h"

#include "daemon/base/clock.h"
#include "daemon/server/jobs/submission.h"
#include "daemon/server/jobs/unbound.h"
#include "proto/error.h"

#include <string.h>

#define MAX_RUNNING 64
/* A quick error would race the jobs that are sent right behind its own, so it waits for them. */
#define PIPELINE_GRACE (5 * MILLISECOND)

static void withdrawal_describe(const struct submission *submission, struct gpufuse_error *error) {
    enum gpufuse_code code = submission->withdrawal;
    if (code == GPUFUSE_ERROR_DEADLINE)
        error_set(error, code, "the job had not started%s by its deadline",
                  submission->run ? " its last stage" : "");
    else
        error_set(error, code, "the job was cancelled");
}

/* Long causes are cut between characters. */
static void submission_note_failure(struct submission *submission, enum gpufuse_code code,
                                    const char *cause) {
    struct failure *failure = submission->failure;
    *failure = (struct failure){.references = 1,
                                .code = code,
                                .serial = ++submission->queue->queues->last_failure,
                                .known_at = NOT_YET};
    size_t length = strnlen(cause, sizeof failure->cause - 1);
    while (length > 0 && (cause[length] & 0xc0) == 0x80)
        length--;
    memcpy(failure->cause, cause, length);
}

static void submission_answer(struct submission *submission, struct writer *reply,
                              const struct gpufuse_error *error) {
    struct queue *queue = submission->queue;
    bool failed = error->code != GPUFUSE_OK;
    if (submission->kind != SUBMISSION_BARRIER) {
        compilers_note_job(programs_compilers(queue->queues->engine->programs), queue->client->id);
        queue->client->jobs++;
        latencies_add(&queue->client->latencies, clock_now() - submission->job.submitted);
        queue->queues->jobs++;
        queue->queues->failed_jobs += failed;
    }
    request_answer(&submission->request, reply, error);
    if (failed && (operands_have_shared_output(&submission->operands) ||
                   carrying_changes_state(&submission->carrying)))
        client_give_notice(queue->client, submission->failure,
                           submission->withdrawal ? 0 : submission->job.submitted + PIPELINE_GRACE);
}

static void submission_answer_early(struct submission *submission,
                                    const struct gpufuse_error *error) {
    submission->is_answered_early = true;
    submission->queue->client->answered_jobs++;
    receipt_refund(&submission->receipt);
    submission_note_failure(submission, error->code, error->message);
    submission_answer(submission, NULL, error);
}

/* Fails it, with the first cause, if one of its inputs is spoilt. */
static bool submission_inherit_failure(struct submission *submission) {
    for (size_t i = 0; i < submission->operands.input_count; i++) {
        const struct operand *input = &submission->operands.list[i];
        const struct failure *failure = operand_find_failure(input, submission->moment);
        if (!failure)
            continue;
        const struct workload *workload = submission->workload;
        error_set(&submission->job.error, failure->code,
                  "the input \"%s\" is invalid%s, since an earlier job failed: %s",
                  workload ? workload->model->graph->inputs[i].name : "source",
                  input->tensor->is_shared ? "" : " until it is rewritten", failure->cause);
        submission_note_failure(submission, failure->code, failure->cause);
        return true;
    }
    return false;
}

/* The state is sound, but is not what the client thought it would be. */
static bool submission_inherit_from_state(struct submission *submission) {
    const struct client_state *state = submission->carrying.state;
    const struct failure *failure = state ? state_find_failure(state, submission->moment) : NULL;
    if (!failure)
        return false;
    error_set(&submission->job.error, failure->code,
              "it was sent behind a job that failed to change the state: %s", failure->cause);
    submission_note_failure(submission, failure->code, failure->cause);
    return true;
}

/* Whether it has failed, for its own reasons or another's. */
static bool submission_judge(struct submission *submission) {
    struct gpufuse_error *error = &submission->job.error;
    if (submission->is_answered_early || submission_inherit_from_state(submission) ||
        submission_inherit_failure(submission))
        return true;
    if (error->code == GPUFUSE_OK && submission->job.fault)
        plan_describe_fault(submission->fitting.executable->plan, submission->job.fault, error);
    if (error->code != GPUFUSE_OK)
        submission_note_failure(submission, error->code, error->message);
    return error->code != GPUFUSE_OK;
}

static void submission_end(struct submission *submission) {
    struct client *client = submission->queue->client;
    list_remove(&submission->link);
    bool failed = submission_judge(submission);
    struct writer *reply = NULL;
    if (!failed && !request_is_answered(&submission->request) &&
        !(carrying_claim(submission) && unbound_hand_out(submission, &reply)))
        failed = submission_judge(submission);
    carrying_conclude(submission, failed ? submission->failure : NULL);
    if (!submission->is_errand)
        operands_record_outcome(&submission->operands, failed ? submission->failure : NULL);
    client->device_time += submission->job.device_time;
    client->answered_jobs -= submission->is_answered_early;
    if (submission->then)
        submission->then(submission);
    if (!request_is_answered(&submission->request))
        submission_answer(submission, reply, &submission->job.error);
    submission_free(submission);
    client_stir(client);
}

static void submission_come_back(struct task *task) {
    struct submission *submission = CONTAINER_OF(task, struct submission, ending);
    submission->queue->running_count--;
    submission_end(submission);
}

static void submission_on_finish(struct job *job) {
    struct submission *submission = CONTAINER_OF(job, struct submission, job);
    mailbox_post(submission->queue->queues->mailbox, &submission->ending, submission_come_back);
}

void queue_advance(struct queue *queue) {
    struct scheduler *scheduler = queue->queues->engine->scheduler;
    if (queue->client->closed && queue->running_count > 0)
        scheduler_wake(scheduler);
    LIST_EACH(link, &queue->waiting) {
        struct submission *submission = CONTAINER_OF(link, struct submission, link);
        if (queue->running_count == MAX_RUNNING || !submission_prepare(submission))
            return;
        bool is_idle = submission->kind == SUBMISSION_BARRIER ||
                       submission->kind == SUBMISSION_SCRIPT ||
                       submission->job.error.code != GPUFUSE_OK;
        if (is_idle && queue->running_count == 0) {
            submission_end(submission);
            continue;
        }
        list_remove(link);
        list_append(&queue->running, link);
        queue->running_count++;
        submission->job.finish = submission_on_finish;
        scheduler_submit(scheduler, &submission->job);
    }
    if (queue->running_count == 0)
        workspace_clear(queue);
}

static void queues_on_deadline(uv_timer_t *timer);

static void queue_expect(struct queue *queue, int64_t deadline) {
    struct queues *queues = queue->queues;
    if (deadline < queue->next_deadline)
        queue->next_deadline = deadline;
    if (deadline >= queues->next_deadline)
        return;
    int64_t wait = deadline - clock_now();
    queues->next_deadline = deadline;
    uv_timer_start(&queues->timer, queues_on_deadline,
                   wait > 0 ? (uint64_t)(wait / MILLISECOND) + 1 : 1, 0);
}

void queue_add(struct submission *submission) {
    struct queue *queue = submission->queue;
    struct gpufuse_error *error = &submission->job.error;
    list_append(&queue->waiting, &submission->link);
    submission->request.is_queued = true;
    client_stir(queue->client);
    if (request_is_answered(&submission->request))
        return;
    if (error->code == GPUFUSE_OK)
        quota_charge(queue->client->quota, RESOURCE_JOBS, 1, &submission->receipt, error);
    if (error->code != GPUFUSE_OK)
        submission_answer_early(submission, error);
    else
        queue_expect(queue, submission->deadline);
}

static void submission_withdraw(struct submission *submission, enum gpufuse_code code) {
    if (submission->kind == SUBMISSION_BARRIER || request_is_answered(&submission->request) ||
        !job_withdraw(submission->last_job ? submission->last_job : &submission->job))
        return;
    struct gpufuse_error error;
    submission->withdrawal = code;
    submission->is_unwanted = true;
    withdrawal_describe(submission, &error);
    submission_answer_early(submission, &error);
    scheduler_wake(submission->queue->queues->engine->scheduler);
}

void queue_cancel(struct queue *queue, uint64_t id) {
    struct request *request = request_find(queue->client, id);
    if (request && request->is_queued)
        submission_withdraw(CONTAINER_OF(request, struct submission, request),
                            GPUFUSE_ERROR_CANCELLED);
}

/* Fails the jobs whose deadline has passed, and expects the next. */
static void queue_expire(struct queue *queue, int64_t now) {
    struct list *lists[] = {&queue->running, &queue->waiting};
    int64_t next = queue->next_deadline;
    if (next <= now) {
        next = queue->next_deadline = INT64_MAX;
        for (size_t i = 0; i < 2; i++) {
            LIST_EACH(link, lists[i]) {
                struct submission *submission = CONTAINER_OF(link, struct submission, link);
                if (submission->deadline <= now)
                    submission_withdraw(submission, GPUFUSE_ERROR_DEADLINE);
                else if (submission->deadline < next)
                    next = submission->deadline;
            }
        }
    }
    queue_expect(queue, next);
}

static void queues_on_deadline(uv_timer_t *timer) {
    struct queues *queues = CONTAINER_OF(timer, struct queues, timer);
    queues->next_deadline = INT64_MAX;
    LIST_EACH(link, &queues->all)
    queue_expire(CONTAINER_OF(link, struct queue, link), clock_now());
}

void queues_open(struct queues *queues, const struct engine *engine, struct mailbox *mailbox,
                 uv_loop_t *loop) {
    *queues = (struct queues){.engine = engine, .mailbox = mailbox, .next_deadline = INT64_MAX};
    list_init(&queues->all);
    list_init(&queues->spare);
    uv_timer_init(loop, &queues->timer);
}

void queue_open(struct queue *queue, struct queues *queues, struct client *client) {
    *queue = (struct queue){.queues = queues, .client = client, .next_deadline = INT64_MAX};
    uv_random(NULL, NULL, &queue->next_seed, sizeof queue->next_seed, 0, NULL);
    list_append(&queues->all, &queue->link);
    list_init(&queue->waiting);
    list_init(&queue->running);
}

void queue_close(struct queue *queue) {
    compilers_note_leaving(programs_compilers(queue->queues->engine->programs), queue->client->id);
    list_remove(&queue->link);
    buffer_free(&queue->workspace);
}
