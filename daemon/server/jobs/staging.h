/* Turns a submission that has its plan and its workspace into a job for the device thread. */
#pragma once

#include "daemon/server/jobs/submission.h"

bool submission_stage(struct submission *submission, struct gpufuse_error *error);
