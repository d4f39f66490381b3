/* The requests that load and release workloads. */
#pragma once

#include "daemon/server/requests/call.h"

/* Gives the client a handle, and writes the reply to `load` or `open`. */
bool workload_hand_out(struct workload *workload, struct client *client, struct writer *reply,
                       struct gpufuse_error *error);

handler handle_load, handle_workload_release;
