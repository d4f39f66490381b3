/* Describes a submission that has its plan and its workspace as a job for the device thread. An
 * operand that the device cannot reach becomes a parcel, and where that goes is not decided here.
 */
#pragma once

#include "daemon/server/jobs/submission.h"

bool submission_write_job(struct submission *submission, struct gpufuse_error *error);

/* Of a written job that runs a workload: its operands as a batch form has them, and its home if it
 * has one. NULL if no batch could take them. */
const struct parcel *submission_write_batch_operands(struct submission *submission,
                                                     struct memory **home);
