/* A state that grows a little with each job will come to lengths that its plan does not serve. Now
 * and then its job is imagined half as long again, and a plan for that is made in the background,
 * so that no later job waits for one. */
#pragma once

#include "daemon/server/jobs/submission.h"

/* For any submission whose outputs have their shapes. */
void foresight_look(const struct submission *submission);
