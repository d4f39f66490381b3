/* Published workloads: each user's own, and those of the configuration, which are for everyone.
 *
 * The daemon reads no model files. For each entry of the configuration it runs `gpufusectl
 * publish`, and knows that process by its pid when it connects. Meanwhile, requests to open the
 * name wait. */
#pragma once

#include "daemon/server/requests/call.h"
#include "daemon/server/setup/configuration.h"

void publications_clear(struct list *publications);

/* Writes the names that the user can open, as "published". */
void publications_write(struct publishing *publishing, struct user *user, struct writer *reply);

/* Makes the names for everyone those of `configuration`, whose text it cuts up. A failure costs a
 * line in the log. */
void publishers_start(struct publishing *publishing, struct configuration *configuration);
void publishers_stop(struct publishing *publishing);

handler handle_open, handle_publish, handle_unpublish;
