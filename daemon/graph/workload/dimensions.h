/* Symbolic dimensions: the names in a graph's input shapes, which each job gives sizes. */
#pragma once

#include "daemon/graph/support/arena.h"
#include "daemon/graph/workload/graph.h"

/* Refuses inputs whose types or shapes differ from those declared, or disagree on a symbol. */
void dimensions_check(struct arena *arena, const struct graph *graph, const struct binding *inputs);
