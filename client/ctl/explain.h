/* The parts of `gpufusectl explain`. A plan is the object that daemon/kernels/explain.h describes.
 */
#pragma once

#include "client/ctl/session.h"

/* Runs the compiler in this process, for a named target. The session owns the plan. */
json_t *explain_offline(struct session *session, const char *path, const char *target_name);

/* Prints the plan in Graphviz's language. */
void explain_draw(struct session *session, const json_t *plan);
