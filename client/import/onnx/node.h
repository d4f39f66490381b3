/* Translates one node into the operators that say the same. */
#pragma once

#include "client/import/onnx/translation.h"

/* An operator that we lack is no failure: it is noted as missing. */
bool onnx_node_translate(struct translation *translation, const Onnx__NodeProto *source);
