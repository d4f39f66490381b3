/* A workload has no sequences. Exporters use them round a Loop in two ways, which need none.
 *
 * A list that is split from a tensor stays that tensor, with the bounds of its pieces. A list that
 * is built up to be concatenated is kept as its concatenation so far, which is of shape [0] while
 * it is empty. For that, all of a model's lists must be concatenated alike. */
#pragma once

#include "client/import/onnx/rewrite.h"

/* For every node of the model, before any is translated. */
void onnx_lists_note(struct translation *translation, const Onnx__NodeProto *node);

typedef void list_rewrite(struct onnx_node *node);
/* What appends the operators that stand for a node of this type; NULL if it is no such type. */
list_rewrite *onnx_list_rewrite(const char *type);
