/* The workload that a model is becoming, and the list of what keeps us from running it. */
#pragma once

#include "client/import/imported.h"
#include "client/import/onnx/external.h"

#include <jansson.h>
#include <onnx.pb-c.h>

/* How the model concatenates its sequences: see lists.h. */
struct list_joining {
    bool is_known, stacks;
    int64_t axis;
};

struct translation {
    struct gpufuse_import *import;
    struct onnx_origin origin;
    int64_t opset;
    json_t *inputs, *constants, *ops, *outputs, *subgraphs;
    int depth; /* of the subgraph whose operators `ops` are */
    /* Sets of names, as the keys of maps. */
    json_t *declared; /* the inputs and initializers */
    json_t *used;     /* what a node or an output reads */
    json_t *missing;  /* what keeps us from running the model */
    json_t *weights;  /* what is known of the main graph's named initializers */
    json_t *splits;   /* what stands for each sequence that was split from a tensor */
    struct list_joining joining;
    size_t temporary_count;
    size_t densified_bytes; /* of sparse tensors */
    bool surveying;         /* the model will be refused, so no elements are read */
    bool broken;            /* jansson refused something: see translation_append */
    struct gpufuse_error *error;
};

/* These take `value`, which may be the NULL of a failure; that is reported once, at the end. */
void translation_append(struct translation *translation, json_t *list, json_t *value);
void translation_set(struct translation *translation, json_t *map, const char *key, json_t *value);
/* Adds to the list of what is missing. Translation goes on, so that the list is whole. */
void translation_lack(struct translation *translation, const char *format, ...)
    __attribute__((format(printf, 2, 3)));
/* Makes that list the error, and returns false. */
bool translation_refuse(const struct translation *translation);
/* Takes the version of ONNX's own domain from a model's or a function's imports, if it is there. */
void translation_choose_opset(struct translation *translation,
                              Onnx__OperatorSetIdProto *const *imports, size_t count);

bool domain_is_standard(const char *domain);

/* protobuf-c gives NULL for a string that is absent. */
static inline const char *text_or_empty(const char *text) {
    return text ? text : "";
}
