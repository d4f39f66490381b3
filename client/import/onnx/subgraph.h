/* If, Loop and Scan. Their subgraphs become the workload's, which have no constants of their own.
 *
 * What a subgraph captures from around it is an input of its node in all but name. So once a graph
 * is *opened*, those names follow the node's own inputs, where ordering and the search for unused
 * initializers find them. */
#pragma once

#include "client/import/onnx/rewrite.h"

/* Decodes the subgraphs, at every depth. Adds to `constant_count` how many they can have. */
bool onnx_subgraphs_open(struct translation *translation, Onnx__GraphProto *graph,
                         ProtobufCAllocator *allocator, size_t *constant_count);

bool onnx_node_has_subgraphs(const Onnx__NodeProto *node);
/* For such a node of an opened graph, once its other attributes are translated. */
bool onnx_subgraphs_translate(struct onnx_node *node, const Onnx__NodeProto *source);

/* The name under which the workload is to declare a constant. In a subgraph that is a new one, and
 * an operator passes it on as `name`. NULL on failure. */
const char *onnx_constant_hoist(struct translation *translation, const char *name);
