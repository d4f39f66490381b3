/* `status` and `trace`. The daemon's own user and root see every connection; others, their own. */
#pragma once

#include "daemon/server/requests/call.h"

const char *priority_name(enum priority priority);

/* Cuts short the traces of `client`, or of all if that is NULL. */
void traces_end(struct list *traces, const struct client *client);

handler handle_status, handle_trace;
