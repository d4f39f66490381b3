#include "client/import/onnx/constant.h"

#include "client/import/constants.h"
#include "client/import/document.h"
#include "client/import/onnx/subgraph.h"
#include "client/import/onnx/tensor.h"
#include "proto/dtype.h"
#include "proto/error.h"

enum {
    MOST_INLINE_INDICES = 2 * GPUFUSE_MAX_RANK, /* the pads of Pad */
    MOST_INLINE_ELEMENTS = 64,
};

static void constant_add(struct translation *translation, const char *name,
                         const struct gpufuse_array *array, bool keep_inline) {
    if (!array->data || translation->surveying || !json_object_get(translation->used, name))
        return;
    json_t *value = keep_inline ? onnx_tensor_inline(array) : NULL;
    if (value) {
        translation_append(translation, translation->ops,
                           json_pack("{s:s, s:[], s:[s], s:{s:o}}", "op", "Constant", "in", "out",
                                     name, "attrs", "value", value));
        return;
    }
    name = onnx_constant_hoist(translation, name);
    translation_append(
        translation, translation->constants,
        json_pack("{s:s, s:s, s:o}", "name", name, "dtype", dtype_name(array->dtype), "shape",
                  document_from_integers(array->shape.dims, (size_t)array->shape.rank)));
    struct gpufuse_import *import = translation->import;
    struct gpufuse_array bound = *array;
    array_bind_as_bytes(&bound);
    import->constants[import->constant_count++] =
        (struct named_array){.name = name, .array = bound};
}

void onnx_weights_note(struct translation *translation) {
    for (size_t i = 0; i < translation->import->constant_count; i++) {
        const struct named_array *weights = &translation->import->constants[i];
        const char *bytes = weights->array.data;
        size_t size = weights->array.size;
        bool is_zero = size > 0 && !*bytes && memcmp(bytes, bytes + 1, size - 1) == 0;
        json_t *dtype = json_object_get(json_array_get(translation->constants, i), "dtype");
        translation_set(translation, translation->weights, weights->name,
                        json_pack("{s:O, s:b}", "dtype", dtype, "is_zero", is_zero));
    }
}

static bool initializer_is_structural(const struct gpufuse_array *array) {
    bool indices = array->dtype == GPUFUSE_I64 && array->shape.rank == 1;
    return array_count(array) <= (indices ? MOST_INLINE_INDICES : 1);
}

/* `sparse` is NULL, or the tensor whose values are `tensor`. */
static bool initializer_translate(struct translation *translation, const Onnx__TensorProto *tensor,
                                  const Onnx__SparseTensorProto *sparse) {
    const char *name = text_or_empty(tensor ? tensor->name : NULL);
    struct gpufuse_array array;
    translation_set(translation, translation->declared, name, json_null());
    if (!tensor || !(translation->surveying || json_object_get(translation->used, name)))
        return true;
    if (sparse ? !onnx_sparse_read(translation, sparse, &array)
               : !onnx_tensor_read(translation, tensor, &array))
        return error_prefix(translation->error, "initializer \"%s\"", name);
    constant_add(translation, name, &array, initializer_is_structural(&array));
    return true;
}

bool onnx_initializers_translate(struct translation *translation, const Onnx__GraphProto *graph) {
    for (size_t i = 0; i < graph->n_initializer; i++) {
        if (!initializer_translate(translation, graph->initializer[i], NULL))
            return false;
    }
    for (size_t i = 0; i < graph->n_sparse_initializer; i++) {
        const Onnx__SparseTensorProto *sparse = graph->sparse_initializer[i];
        if (!initializer_translate(translation, sparse->values, sparse))
            return false;
    }
    return true;
}

static struct gpufuse_array array_of(enum gpufuse_dtype dtype, int rank, const void *data,
                                     size_t count) {
    return (struct gpufuse_array){.dtype = dtype,
                                  .shape = {.rank = rank, .dims = {(int64_t)count}},
                                  .data = count ? data : "",
                                  .size = count * dtype_size(dtype)};
}

bool onnx_constant_translate(struct translation *translation, const Onnx__NodeProto *source) {
    if (source->n_attribute != 1 || source->n_output != 1)
        return error_set(translation->error, GPUFUSE_ERROR_INVALID,
                         "it needs one attribute and one output");
    const Onnx__AttributeProto *value = source->attribute[0];
    const char *kind = text_or_empty(value->name);
    struct gpufuse_array array = {0};
    if (strcmp(kind, "value_float") == 0)
        array = array_of(GPUFUSE_F32, 0, &value->f, 1);
    else if (strcmp(kind, "value_floats") == 0)
        array = array_of(GPUFUSE_F32, 1, value->floats, value->n_floats);
    else if (strcmp(kind, "value_int") == 0)
        array = array_of(GPUFUSE_I64, 0, &value->i, 1);
    else if (strcmp(kind, "value_ints") == 0)
        array = array_of(GPUFUSE_I64, 1, value->ints, value->n_ints);
    else if (!value->t && !value->sparse_tensor)
        translation_lack(translation, "attribute %s of Constant", kind);
    else if (value->t ? !onnx_tensor_read(translation, value->t, &array)
                      : !onnx_sparse_read(translation, value->sparse_tensor, &array))
        return false;
    constant_add(translation, source->output[0], &array,
                 array_count(&array) <= MOST_INLINE_ELEMENTS);
    return true;
}
