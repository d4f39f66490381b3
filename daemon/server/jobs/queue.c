#include "daemon/server/jobs/queue.h"

#include "daemon/base/clock.h"
#include "daemon/server/jobs/submission.h"
#include "proto/error.h"

#define MAX_RUNNING 64

static void withdrawal_describe(enum gpufuse_code code, struct gpufuse_error *error) {
    error_set(error, code, "%s",
              code == GPUFUSE_ERROR_DEADLINE ? "the job had not started by its deadline"
                                             : "the job was cancelled");
}

static void submission_answer(struct submission *submission, const struct gpufuse_error *error) {
    struct client *client = submission->queue->client;
    if (submission->kind != SUBMISSION_BARRIER) {
        client->jobs++;
        submission->queue->queues->jobs++;
        submission->queue->queues->failed_jobs += error->code != GPUFUSE_OK;
    }
    request_answer(&submission->request, NULL, error);
}

static void submission_answer_early(struct submission *submission,
                                    const struct gpufuse_error *error) {
    submission->is_answered_early = true;
    submission->queue->client->answered_jobs++;
    receipt_refund(&submission->receipt);
    operands_return(&submission->operands, error);
    submission_answer(submission, error);
}

/* The damage that one of the inputs suffers from, if any. */
static const struct damage *submission_check_inputs(struct submission *submission) {
    for (size_t i = 0; i < submission->operands.input_count; i++) {
        const struct operand *input = &submission->operands.list[i];
        if (!input->tensor || !damage_touches(&input->tensor->damage, &input->view))
            continue;
        const struct damage *damage = &input->tensor->damage;
        const struct workload *workload = submission->workload;
        error_set(
            &submission->job.error, damage->code,
            "the input \"%s\" is invalid until it is rewritten, since an earlier job failed: %s",
            workload ? workload->model->graph->inputs[i].name : "source", damage->cause);
        return damage;
    }
    return NULL;
}

static void submission_judge(struct submission *submission) {
    struct gpufuse_error *error = &submission->job.error, cause;
    const struct damage *inherited = NULL;
    if (submission->withdrawal)
        withdrawal_describe(submission->withdrawal, error);
    else if (!submission->is_answered_early)
        inherited = submission_check_inputs(submission);
    if (error->code == GPUFUSE_OK && submission->job.fault)
        plan_describe_fault(submission->executable->plan, submission->job.fault, error);
    if (error->code != GPUFUSE_OK)
        error_set(&cause, error->code, "%s", inherited ? inherited->cause : error->message);
    const struct operands *operands = &submission->operands;
    for (size_t i = operands->input_count; i < operands->count; i++) {
        const struct operand *output = &operands->list[i];
        if (error->code == GPUFUSE_OK)
            damage_mend(&output->tensor->damage, &output->view, output->extent);
        else if (output->tensor && !output->is_returned)
            damage_add(&output->tensor->damage, &output->view, output->extent, cause.code,
                       cause.message);
    }
}

static void submission_end(struct submission *submission) {
    struct client *client = submission->queue->client;
    list_remove(&submission->link);
    submission_judge(submission);
    client->device_time += submission->job.device_time;
    client->answered_jobs -= submission->is_answered_early;
    if (submission->then)
        submission->then(submission);
    if (!request_is_answered(&submission->request))
        submission_answer(submission, &submission->job.error);
    submission_free(submission); /* samples damaged tensors, so the reply must not leave first */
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
        bool is_idle =
            submission->kind == SUBMISSION_BARRIER || submission->job.error.code != GPUFUSE_OK;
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
        !job_withdraw(&submission->job))
        return;
    struct gpufuse_error error;
    submission->withdrawal = code;
    withdrawal_describe(code, &error);
    submission_answer_early(submission, &error);
    scheduler_wake(submission->queue->queues->engine->scheduler);
}

void queue_cancel(struct queue *queue, uint64_t id) {
    struct list *lists[] = {&queue->running, &queue->waiting};
    for (size_t i = 0; i < 2; i++) {
        LIST_EACH(link, lists[i]) {
            struct submission *submission = CONTAINER_OF(link, struct submission, link);
            if (submission->request.id == id && !request_is_answered(&submission->request)) {
                submission_withdraw(submission, GPUFUSE_ERROR_CANCELLED);
                return;
            }
        }
    }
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
    list_append(&queues->all, &queue->link);
    list_init(&queue->waiting);
    list_init(&queue->running);
}

void queue_close(struct queue *queue) {
    list_remove(&queue->link);
    buffer_free(&queue->workspace);
}
