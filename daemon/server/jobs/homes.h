/* The tensors of a state that its jobs append to lie in one buffer, its *home*, each with room for
 * half as much again. Before a job that would outgrow it, or leave most of it empty, they are
 * copied to a new one, which is the state's if the job succeeds. Only a state that passes the
 * device's largest buffer has several. */
#pragma once

#include "daemon/server/jobs/submission.h"

/* For any submission that has its plan. Binds the outputs that are in place. It may send the
 * submission away, fail it, or have it wait for solitude and come to this stage again. */
void homes_furnish(struct submission *submission);

/* The room that the member has in a new tensor of the submission's. */
uint64_t homes_room(const struct submission *submission, const struct state_member *member);

/* For any submission that has failed. What it may have overwritten is spoilt as any output is. */
void homes_note_failure(struct submission *submission);
