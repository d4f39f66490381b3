/* Translates an ONNX model of any opset into a workload, which speaks opset 23. */
#pragma once

#include "client/import/imported.h"
#include "client/import/onnx/external.h"
#include "client/import/onnx/translation.h"

bool onnx_import(struct gpufuse_import *import, struct bytes file, struct onnx_origin origin,
                 struct gpufuse_error *error);
/* The same for a model that is decoded already. It may change the graph's list of nodes. */
bool onnx_model_translate(struct gpufuse_import *import, const Onnx__ModelProto *model,
                          struct onnx_origin origin, struct gpufuse_error *error);

/* Appends a graph's operators to the translation's. Only the model's own has inputs to declare. */
bool onnx_graph_translate(struct translation *translation, const Onnx__GraphProto *graph);
