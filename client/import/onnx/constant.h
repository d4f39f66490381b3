/* Weights become named constants, which travel in shared memory and never enter a kernel's source.
 * Small values that are really part of the graph (exponents, shapes, axes) stay inline, where the
 * compiler can simplify on them. Nothing else depends on how a constant was stored. */
#pragma once

#include "client/import/onnx/translation.h"

/* The dense ones and the sparse. */
bool onnx_initializers_translate(struct translation *translation, const Onnx__GraphProto *graph);
bool onnx_constant_translate(struct translation *translation, const Onnx__NodeProto *source);
/* Fills the translation's `weights`, from the constants that it has so far. */
void onnx_weights_note(struct translation *translation);
