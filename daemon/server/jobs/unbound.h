/* Outputs that a job leaves unbound. The daemon makes them once the plan has given their shapes. A
 * client gets them in its reply, as resident tensors; a script keeps them in its slots. */
#pragma once

#include "daemon/server/jobs/submission.h"

/* Makes those that have no tensor, and gives memory to all. It may send the submission away, or
 * fail it. */
void unbound_make(struct submission *submission);

/* Gives the client a handle for each, and writes the reply that carries them, if there are any.
 * False: the job has failed after all. */
bool unbound_hand_out(struct submission *submission, struct writer **reply);
