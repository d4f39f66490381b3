#include "daemon/server/jobs/company.h"

#include "daemon/runtime/dispatch/boarding.h"
#include "daemon/server/jobs/job_writing.h"

#include <string.h>

#define LONG_LULL (10 * SECOND)

static bool submission_is_independent(const struct submission *submission) {
    const struct list *running = &submission->queue->running;
    for (const struct list *link = running->previous; link != running; link = link->previous)
        if (operands_conflict(&submission->operands,
                              &CONTAINER_OF(link, struct submission, link)->operands))
            return false;
    return true;
}

/* Jobs of all sizes take the newest plan, so that one should be made for the largest. */
static bool fitting_is_outgrown(const struct fitting *fitting) {
    if (fitting->fit == FIT_SUITS)
        return false;
    const struct plan *plan = fitting->executable->plan;
    double own = 0, usual = 0;
    for (const struct unit *unit = plan->units; unit < plan->units + plan->unit_count; unit++) {
        own += unit->stage == STAGE_RUN ? unit_work(unit, fitting->figures) : 0;
        usual += unit->stage == STAGE_RUN ? unit->work : 0;
    }
    return own > 1.01 * usual;
}

static void submission_seek_batch(struct submission *submission) {
    struct workload *workload = submission->workload;
    struct fitting *fitting = &submission->batch_fitting;
    const struct engine *engine = submission->queue->queues->engine;
    struct memory *home = NULL;
    const struct parcel *operands = submission_write_batch_operands(submission, &home);
    if (!operands || !routine_is_worth_batching(submission->fitting.executable->routine,
                                                submission->job.figures, engine->device))
        return;
    struct plan_request request = operands_plan_request(&submission->operands);
    request.scope = SCOPE_BATCH;
    bool found = plans_find(workload, &request, fitting);
    if (!found || fitting_is_outgrown(fitting))
        improvements_plan(workload, submission->queue->client->user, &request);
    found = found && memcmp(fitting->executable->plan->carriages,
                            submission->fitting.executable->plan->carriages,
                            submission->operands.count * sizeof(enum carriage)) == 0;
    if (found && !fitting_try_pin(fitting))
        executable_recall(fitting->executable);
    else if (found)
        submission->job.batched = (struct batch_form){.routine = fitting->executable->routine,
                                                      .plan = fitting->executable->plan,
                                                      .places = fitting->executable->pinned_places,
                                                      .figures = fitting->figures,
                                                      .operands = operands,
                                                      .home = home};
}

/* The copiers are everyone's, and so have no batches. */
void company_join(struct submission *submission) {
    struct workload *workload = submission->workload;
    struct job *job = &submission->job;
    if (submission->kind != SUBMISSION_RUN || submission->uses_copier)
        return;
    const struct settings *settings = workload->workloads->plans.settings;
    if (settings->batch_jobs <= 1)
        return;
    job->is_independent = submission_is_independent(submission);
    if (job->submitted > workload->company.until)
        workload->company.meetings = 0;
    if (workload->company.running++ > 0 && job->is_independent) {
        workload->company.meetings++;
        workload->company.until = job->submitted + LONG_LULL;
    }
    submission->is_in_company = true;
    if (workload->company.meetings >= MAX(settings->hot_jobs, 1))
        submission_seek_batch(submission);
}

void company_leave(struct submission *submission) {
    fitting_clear(&submission->batch_fitting);
    if (submission->is_in_company)
        submission->workload->company.running--;
}
