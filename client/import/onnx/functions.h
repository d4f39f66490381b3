/* A model's own functions are written out where they are called, before anything is translated. */
#pragma once

#include "client/import/onnx/translation.h"

/* Replaces the nodes of the model's graph with ones that live in the import's zone. */
bool onnx_functions_inline(struct translation *translation, const Onnx__ModelProto *model,
                           ProtobufCAllocator *allocator);
