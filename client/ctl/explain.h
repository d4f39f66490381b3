/* The parts of `gpufusectl explain`. A plan is the object that daemon/kernels/explain.h describes.
 */
#pragma once

#include "client/ctl/session.h"

/* Runs the compiler in this process, for a named target. The session owns the plan. */
json_t *explain_offline(struct session *session, const char *path, const char *target_name);

/* Prints the plan in Graphviz's language. */
void explain_draw(struct session *session, const json_t *plan);

/* explain_times.c */

/* Of a kernel that has been timed, with no end of line. */
void explain_print_time(const json_t *kernel);
/* The plan's timed kernels, each with its number, the slowest first. The session owns the list. */
json_t *explain_times(struct session *session, const json_t *plan);
void explain_print_times(const json_t *times);
