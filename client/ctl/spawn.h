/* Runs gpufused as a child: the one beside this program, else the one on the PATH. Leaving OpenCL
 * to it means that gpufusectl starts at once, and works where no driver is installed. */
#pragma once

#include "client/ctl/session.h"

/* Starts the session's private daemon and connects to it. It ends when this process does. */
struct gpufuse_connection *spawn_private(struct session *session);
/* False if it did not end cleanly. */
bool spawn_stop(pid_t daemon);

/* {"devices": [...]}, which the session owns; or NULL, with the session's error. */
json_t *spawn_list_devices(struct session *session);
