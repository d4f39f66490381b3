/* Published workloads: each user's own, and those of the configuration, which are for everyone.
 *
 * The daemon reads no model files. For each entry of the configuration it runs `gpufusectl
 * publish`, and knows that process by its pid when it connects. Meanwhile, requests to open the
 * name wait. */
#pragma once

#include "daemon/server/objects/workload.h"

void publications_clear(struct list *publications);

/* Writes the names that the client can open, as "published". */
void publications_write(const struct client *client, struct writer *reply);

/* Makes the names for everyone those of `configuration`. A failure costs a line in the log. */
void publishers_start(struct server *server, const struct configuration *configuration);
void publishers_stop(struct server *server);

handler handle_open, handle_publish, handle_unpublish;
