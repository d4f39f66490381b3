/* The server is the event loop. The loop never waits for the
 * device, the compiler or the disk: whatever might takes a detour through a pool.
 *
 * Events only mark a client as stirred. At the end of each turn of the loop, the stirred clients
 * start the jobs that can start and send their replies, several at a time. */
#pragma once

#include "daemon/runtime/runtime.h"

#include <sys/un.h>

struct server_options {
    struct sockaddr_un address;
    const char *configuration_path; /* may be NULL */
    const char *tune;               /* if not NULL, it overrides the file */
    int leave_after;                /* seconds without a client; 0 for never */
    struct runtime_options runtime;
};

/* Serves until a signal stops it, or `leave_after` does. If the device is lost, the process exits
 * from within. */
bool server_run(const struct server_options *options, struct gpufuse_error *error);
