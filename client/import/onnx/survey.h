/* We run neither subgraphs nor a model's own functions. A refusal still says what else they would
 * need, so that it is the whole list. */
#pragma once

#include "client/import/onnx/translation.h"

/* Notes what is missing within the model's subgraphs, and the functions that it calls. This leaves
 * the workload unusable. */
void onnx_model_survey(struct translation *translation, const Onnx__ModelProto *model);
