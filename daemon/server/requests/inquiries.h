/* Requests about a workload at one set of shapes: `shapes`, `explain` and `tune`. If an input sets
 * a shape, the inquiry first waits its turn in the queue, since an earlier job may be writing it.
 */
#pragma once

#include "daemon/server/requests/call.h"

handler handle_shapes, handle_explain, handle_tune;
