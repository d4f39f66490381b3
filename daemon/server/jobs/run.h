/* A run takes one job through its workload's script (graph/stages/script.h).
 *
 * The job's submission stays at the head of its queue, and sends *errands* ahead of itself, one at
 * a time: a stage, or a copy. An errand is an ordinary submission, so each stage has its own
 * classes, tuning and batches. What crosses between stages is in tensors that the daemon made, on
 * the device or, if the host is to read it, there. Only the last stage writes the job's outputs, so
 * until that starts the job can be withdrawn. */
#pragma once

#include "daemon/graph/stages/script.h"
#include "daemon/server/jobs/submission.h"

/* True once it has done all. Else it has failed, has gone away, or is to be called again. */
bool run_advance(struct submission *submission);
/* Accepts NULL. */
void run_free(struct run *run);

/* The rest is for its parts: run.c, run_loops.c and run_host.c. Those that return false have sent
 * the submission away or failed it. Whatever called them is then done over, and so must have
 * changed nothing yet. */

/* A block that has been entered. */
struct run_frame {
    const struct script *script;
    const struct act *act; /* its next */
    const struct act *owner;
    const struct graph_block *block;
    int64_t turn, turns; /* of a loop: how many it has taken, and may */
};

struct run {
    struct submission *submission;
    const struct graph *graph;
    struct gpufuse_error *error;
    struct run_frame frames[MAX_BLOCK_DEPTH + 1], *frame;
    uint64_t turns, moves;  /* of all its loops; since it last let the event loop go on */
    struct operand *target; /* of the copy that is under way */
    struct client_tensor *made[MAX_HOST_OPERANDS];
    struct operand *spare; /* as many as there are slots, for moving several at once */
    struct operand slots[];
};

/* A value that has no slot gets one that nothing reads. */
static inline struct operand *run_slot(struct run *run, const struct graph_value *value) {
    return &run->slots[value->slot];
}

/* Fails the job, blaming the operation. Returns false. */
bool run_refuse(struct run *run, const struct operation *operation, enum gpufuse_code code,
                const char *format, ...) __attribute__((format(printf, 4, 5)));
struct client_tensor *run_make(struct run *run, const struct view *whole, bool on_host);
/* Takes the tensor. False if it is NULL. */
bool run_keep(struct operand *slot, struct client_tensor *tensor);
/* Copies the slot's extent to the start of `tensor`, which it takes, and which then stands in. */
void run_relocate(struct run *run, struct operand *slot, struct client_tensor *tensor);
/* The one element of an integer or a bool. */
bool run_read(struct run *run, const struct operation *reader, const struct graph_value *value,
              const char *what, int64_t *number);
/* Each of `to` gets what its like in `from` had. */
void run_move(struct run *run, struct graph_value *const *to, struct graph_value *const *from,
              size_t count);
void run_enter(struct run *run, size_t block);
/* Goes on to the next act of the block at hand. */
void run_end_act(struct run *run);

void loop_enter(struct run *run, const struct operation *loop);
void loop_end_turn(struct run *run);
/* For the last stage of a body: the first makes room for this turn, the second binds it, and the
 * third keeps the first turn's output, which is left unbound. */
bool stack_grow(struct run *run, size_t place);
void stack_bind(struct run *run, size_t place, struct operand *output);
void stack_begin(struct run *run, size_t place, const struct operand *output);

void host_work_start(struct run *run);
