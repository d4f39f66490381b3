/* The requests that join a connection's queue. A job that is refused joins it all the same, so that
 * its outputs become invalid, and the jobs sent after it do not run on what it never wrote. */
#pragma once

#include "daemon/server/jobs/submission.h"
#include "daemon/server/requests/call.h"

/* A submission of the call's "workload", with its "inputs" bound, and its "outputs" unless it is a
 * barrier. NULL only if memory ran out or a list is malformed; other faults are in `job.error`. */
struct submission *submission_read(const struct call *call, enum submission_kind kind,
                                   struct gpufuse_error *error);

/* The call is answered when the submission ends. */
void call_queue(struct call *call, struct submission *submission);
/* Makes it a job of the copier for that size of element and that rank. */
bool submission_take_copier(struct submission *submission, struct workloads *workloads,
                            enum gpufuse_dtype dtype, int rank, struct gpufuse_error *error);

handler handle_submit, handle_copy, handle_fill, handle_sync, handle_cancel, handle_tensor_offer;
