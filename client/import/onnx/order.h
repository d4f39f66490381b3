/* ONNX asks for each node to come after those that it reads. Converters in wide use append theirs
 * at the end, and ONNX Runtime takes any order, so we do too. */
#pragma once

#include "client/import/onnx/translation.h"

/* The places of the graph's nodes, in an order in which they can run: their own, if that is one.
 * It lives in the import's zone. NULL on failure. */
const size_t *onnx_nodes_order(struct translation *translation, const Onnx__GraphProto *graph);
