/* Which nodes of a graph we take, and in which partitions.
 *
 * No table says so: nodes are ours if the importer translates them and the daemon loads the result.
 * We try all at once, and halve whatever is refused, down to the nodes at fault. */
#pragma once

#include "client/provider/link.h"

/* Says in the log what it left, and why. With no daemon, that is everything. */
bool graph_claim(const struct host *host, struct link *link, const OrtGraph *graph,
                 OrtEpGraphSupportInfo *support, struct gpufuse_error *error);
