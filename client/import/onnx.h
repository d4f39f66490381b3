/* Translates an ONNX model of any opset into a workload, which speaks opset 23. */
#pragma once

#include "client/import/import.h"

#include <onnx.pb-c.h>

/* Where external data may come from. Either may be NULL. */
struct onnx_origin {
    const char *directory;
    const char *path; /* of the model's own file */
};

bool onnx_import(struct gpufuse_import *import, struct bytes file, struct onnx_origin origin,
                 struct gpufuse_error *error);

/* The rest is shared by the translator's own files. */

struct translation {
    struct gpufuse_import *import;
    struct onnx_origin origin;
    int64_t opset;
    json_t *inputs, *constants, *ops, *outputs;
    json_t *known;   /* for each input and constant: its dtype, shape and, if inline, data */
    json_t *used;    /* as keys, the names that a node or an output reads */
    json_t *missing; /* as keys, what keeps us from running the model */
    size_t temporary_count;
    bool broken; /* jansson refused something: see translation_append */
    struct gpufuse_error *error;
};

/* These take `value`, which may be the NULL of a failure; that is reported once, at the end. */
void translation_append(struct translation *translation, json_t *list, json_t *value);
void translation_set(struct translation *translation, json_t *map, const char *key, json_t *value);
/* Adds to the list of what is missing. Translation goes on, so that the list is whole. */
void translation_lack(struct translation *translation, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

/* False, with the type noted as missing, if we have no such type. */
bool onnx_dtype(struct translation *translation, int64_t type, enum gpufuse_dtype *dtype);
/* A tensor of a missing type is no failure, but its `data` stays NULL. */
bool onnx_tensor_read(struct translation *translation, const Onnx__TensorProto *tensor,
                      struct gpufuse_array *array);
/* As {"dtype", "shape", "data"}; NULL if JSON cannot hold its elements. */
json_t *onnx_tensor_inline(const struct gpufuse_array *array);

/* An operator on its way into the workload. The lists and the map are the operator's own. */
struct node {
    struct translation *translation;
    const char *type;
    json_t *operation, *in, *out, *attributes;
    const char *const *words; /* of the rule being applied, up to a NULL */
};

/* Appends `node`, and whatever it takes to say the same in opset 23. */
void onnx_node_upgrade(struct node *node);
