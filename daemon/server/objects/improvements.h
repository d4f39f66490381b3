/* What the daemon does for its plans unasked, while jobs go on with those that it has.
 *
 *   - A job that a plan merely serves has one made that suits it.
 *   - A plan that has had so many jobs is made again with convoys, if it could have them.
 *   - A shape is hot once it has had so many jobs, and a fair part of its class's. It gets a plan
 * of its own, with specialised kernels. Heat is kept apart from the plans, so that it builds up
 * over clients that each run one job and leave.
 *   - A class is hot once it has had many more jobs of shapes that are not. Its general kernels are
 *     tuned, at the size of the job that made it so. */
#pragma once

#include "daemon/server/objects/plans.h"
#include "daemon/server/objects/user.h"

#define HEAT_SLOTS 2048

struct improvements {
    struct gate tuning; /* to the idle tuner */
    atomic_bool stopping;
    struct list under_way;
    size_t count;
    struct heat {
        uint32_t tag, jobs;
        uint64_t class_jobs;   /* when `jobs` was 0 */
        uint64_t promoted_for; /* the serial of a workload */
    } heat[HEAT_SLOTS];
};

/* Has a plan made for the request in the background, unless one for its kin is under way. */
void improvements_plan(struct workload *workload, struct user *user,
                       const struct plan_request *request);

/* A plan has just been made for the job, with all that the cache had for its shape. */
void improvements_note_plan(struct workload *workload, const struct plan_request *request);

/* `fitting` is what plans_find has just given for the job. */
void improvements_count_job(struct workload *workload, struct user *user,
                            const struct plan_request *request, const struct fitting *fitting);
