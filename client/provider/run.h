/* One run of a partition, as one job: the runtime's inputs are copied into shared memory, and the
 * outputs out of it. Any number of threads may run one partition at once. */
#pragma once

#include "client/provider/partition.h"

bool partition_run(struct partition *partition, OrtKernelContext *context,
                   struct gpufuse_error *error);
