/* Describes a submission that has its plan and its workspace as a job for the device thread. An
 * operand that the device cannot reach becomes a parcel, and where that goes is not decided here.
 */
#pragma once

#include "daemon/server/jobs/submission.h"

bool submission_write_job(struct submission *submission, struct gpufuse_error *error);
