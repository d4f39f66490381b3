/* Operators that are compositions of ours: ONNX Runtime's own, and ONNX's quantised products. Each
 * is a row of compositions.def, in a small language that this module writes out as operators. */
#pragma once

#include "client/import/onnx/rewrite.h"

struct composition;

/* NULL if there is none. */
const struct composition *onnx_composition_find(const char *domain, const char *type);
/* Appends the operators that `node` stands for. */
void onnx_composition_apply(const struct composition *composition, struct onnx_node *node);
