/* A submission is a job on its way through a connection's queue.
 *
 * The first of those waiting is made ready a stage at a time: its shapes read, its plan found, its
 * workspace gathered and its weights pinned. A repeated job passes them all at once; any stage that
 * could block takes a detour, while the others wait behind. Then it runs. Submissions end strictly
 * in order, even those that failed or were answered early, and only then do their outputs become
 * valid or invalid.
 *
 * The jobs of a connection never overlap on the device, so they all use one workspace, which goes
 * back to the pool whenever the queue is empty. */
#pragma once

#include "daemon/server/jobs/carrying.h"
#include "daemon/server/jobs/operands.h"
#include "daemon/server/jobs/queue.h"
#include "daemon/server/objects/workload.h"

enum submission_kind {
    SUBMISSION_RUN,     /* of a workload, be it only a copier */
    SUBMISSION_COPY,    /* between dense views, with no kernel */
    SUBMISSION_CLEAR,   /* of a dense view */
    SUBMISSION_BARRIER, /* does nothing, in its turn */
    SUBMISSION_SCRIPT,  /* of a workload with stages: other submissions do its work (run.h) */
};

enum submission_stage { AT_SHAPES, AT_PLAN, AT_STATE, AT_OUTPUTS, AT_WORKSPACE, AT_START };

struct submission {
    struct list link;
    struct queue *queue;
    struct request request;
    struct receipt receipt;
    enum submission_kind kind;
    struct workload *workload; /* a reference; may be NULL */
    bool uses_copier;
    struct operands operands;
    struct carrying carrying;
    unsigned char value[8]; /* of a fill */
    int64_t deadline;
    uint64_t seed;
    uint64_t moment; /* at which it was sent: see failure.h */

    /* Called as it ends: for a barrier, when its turn has come, with its shapes read. May be NULL.
     */
    void (*then)(struct submission *submission);
    /* For a script: called with each stage that has run. May be NULL. */
    void (*watch)(struct submission *submission, struct submission *stage);
    void *context;
    bool is_errand; /* of a script, whose own submission answers for it */

    /* Private to the queue. */
    enum submission_stage stage;
    bool is_away, is_answered_early, wants_solitude;
    enum gpufuse_code withdrawal;
    struct failure *failure; /* made ahead, so that failing needs no memory */
    struct detour detour;
    struct receipt build;

    struct fitting fitting, batch_fitting;
    bool is_in_company; /* its workload counts it as running */

    struct run *run;         /* of a script, once it has begun */
    struct job *last_job;    /* the same, while the errand that writes its outputs is queued */
    atomic_bool is_unwanted; /* for work on the host to see */

    struct buffer tables;     /* its job's parcels and places */
    struct transfer transfer; /* of a copy or a clearing */
    struct task ending;
    struct job job;
};

/* It must then be given to queue_add. A fault found meanwhile goes in `job.error`. */
struct submission *submission_create(struct queue *queue, enum submission_kind kind,
                                     size_t input_count, size_t output_count,
                                     struct gpufuse_error *error);
void submission_free(struct submission *submission);
void submissions_free_spare(struct queues *queues);

/* Takes it through as many stages as it can. True: it is ready for the device, or has failed. */
bool submission_prepare(struct submission *submission);

/* It waits, and all behind it, until `work` is done on a pool and `resume` has called the next. */
void submission_leave(struct submission *submission, struct gate *gate,
                      void (*work)(struct detour *), void (*resume)(struct detour *));
void submission_return(struct detour *detour);

static inline struct submission *submission_of(struct detour *detour) {
    return CONTAINER_OF(detour, struct submission, detour);
}

/* Gives the workspace back. */
void workspace_clear(struct queue *queue);
