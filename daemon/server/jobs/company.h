/* Whether a job might share its launches. The device thread decides that, among those that are
 * ready together; here a job is given its batch form, and is told from those that it must follow.
 *
 * That takes a plan for batches, which is made in the background once a workload's jobs have met a
 * few times. So a client that runs one job at a time pays for no build, and looks up no second
 * plan.
 */
#pragma once

#include "daemon/server/jobs/submission.h"

/* Its job is written, and about to go to the device thread. */
void company_join(struct submission *submission);
/* For any submission. */
void company_leave(struct submission *submission);
