/* A way in for this project's own code, which holds an ONNX model as messages and not as bytes. */
#pragma once

#include <gpufuse/import.h>
#include <onnx.pb-c.h>

/* The import's constants are the model's own elements, which must outlive it. */
struct gpufuse_import *import_decoded(const Onnx__ModelProto *model, struct gpufuse_error *error);
