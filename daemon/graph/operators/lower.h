/* Lowering: a graph and the shapes of one job become primitives. Shapes are checked on the way. */
#pragma once

#include "daemon/graph/primitives/tensor.h"

/* `builder` has its arena, graph and options set, and is otherwise zeroed; the other arguments are
 * as for graph_output_shapes. Inputs count as dense, whatever their strides. Returns a tensor for
 * each output, whose node has that output's type.
 *
 * `shapes` may be NULL. Else it has each input's shape, and then for each input a list of its
 * elements, which is empty unless they are variables.
 *
 * If it fails, builder->operation is the operation to blame, or NULL. Afterwards that is NULL. */
struct tensor *graph_lower(struct builder *builder, const struct binding *inputs,
                           const struct shape *shapes, const void *const *constants);

/* For the lowerings of operators that have subgraphs. Lowering a block overwrites builder->in and
 * builder->out. */
void block_lower(struct builder *builder, const struct graph_block *block);
void value_set(struct builder *builder, const struct graph_value *value, struct tensor x);
struct tensor value_get(struct builder *builder, const struct graph_value *value);
