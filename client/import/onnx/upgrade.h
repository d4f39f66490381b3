/* How each operator has changed between opsets, as a table of rules that rewrite it to ours.
 *
 * Most changes added an attribute, an input or a type, and need no rule: old nodes mean what they
 * did. A test walks ONNX's schemas, and runs each version with each of its attributes. */
#pragma once

#include "client/import/onnx/rewrite.h"

/* Appends `node`, and whatever it takes to say the same in a workload. */
void onnx_node_upgrade(struct onnx_node *node);
