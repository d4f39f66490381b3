/* ONNX's tensors, whose elements may be raw bytes, a typed list, part of another file, or sparse.
 */
#pragma once

#include "client/import/onnx/translation.h"

/* False, with the type noted as missing, if we have no such type. */
bool onnx_dtype(struct translation *translation, int64_t type, enum gpufuse_dtype *dtype);
/* A tensor of a missing type is no failure, but its `data` stays NULL. So it does in a survey. */
bool onnx_tensor_read(struct translation *translation, const Onnx__TensorProto *tensor,
                      struct gpufuse_array *array);
/* The same, with its zeros written out. */
bool onnx_sparse_read(struct translation *translation, const Onnx__SparseTensorProto *sparse,
                      struct gpufuse_array *array);
/* As {"dtype", "shape", "data"}; NULL if JSON cannot hold its elements. */
json_t *onnx_tensor_inline(const struct gpufuse_array *array);
