/* A session is a client that is being served: its frames go to their handlers, and its jobs through
 * its queue. */
#pragma once

#include "daemon/server/requests/services.h"

/* Takes the socket. A surplus one is only told so. */
void session_accept(struct services *services, int socket, bool is_surplus);

void session_dispatch(struct client *client, const struct frame *frame);

/* For a client that was stirred: starts its jobs and sends its replies. That may free it. */
void session_attend(struct client *client);
