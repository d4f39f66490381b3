#include "client/provider/attribute.h"

#include "client/import/files.h"

void *reading_allocate(const struct reading *reading, size_t count, size_t size) {
    void *memory = zone_allocate(reading->zone, count * size, reading->error);
    return memory ? memset(memory, 0, count * size) : NULL;
}

char *reading_copy(const struct reading *reading, const char *text) {
    return zone_copy_text(reading->zone, text ? text : "", text ? strlen(text) : 0, reading->error);
}

Onnx__TensorProto *tensor_read(const struct reading *reading, const OrtValue *value,
                               size_t most_copied) {
    struct host_tensor *source = reading_allocate(reading, 1, sizeof *source);
    Onnx__TensorProto *tensor = reading_allocate(reading, 1, sizeof *tensor);
    if (!source || !tensor || !host_tensor_read(reading->host, value, source, reading->error))
        return NULL;
    if (source->size > 0 && source->size <= most_copied &&
        !(source->data = zone_copy_text(reading->zone, source->data, source->size, reading->error)))
        return NULL;
    onnx__tensor_proto__init(tensor);
    tensor->has_data_type = tensor->has_raw_data = true;
    tensor->data_type = (int32_t)source->type;
    tensor->dims = source->shape.dims;
    tensor->n_dims = (size_t)source->shape.rank;
    tensor->raw_data = (ProtobufCBinaryData){.len = source->size, .data = (uint8_t *)source->data};
    return tensor;
}

/* The first call has no room, and fails with the size that it needs. */
static void *list_read(const struct reading *reading, const OrtOpAttr *source, OrtOpAttrType type,
                       size_t width, size_t *count) {
    size_t size = 0;
    HOST_CALL(reading->host, NULL, ReadOpAttr, source, type, NULL, 0, &size);
    void *items = reading_allocate(reading, size + 1, 1);
    if (!items ||
        !HOST_CALL(reading->host, reading->error, ReadOpAttr, source, type, items, size, &size))
        return NULL;
    *count = size / width;
    return items;
}

/* Each is followed by a zero. */
static bool strings_read(const struct reading *reading, const OrtOpAttr *source,
                         Onnx__AttributeProto *attribute) {
    size_t size = 0;
    char *text = list_read(reading, source, ORT_OP_ATTR_STRINGS, 1, &size);
    if (!text ||
        !(attribute->strings = reading_allocate(reading, size, sizeof *attribute->strings)))
        return false;
    for (char *at = text; at < text + size; at += strlen(at) + 1)
        attribute->strings[attribute->n_strings++] =
            (ProtobufCBinaryData){.len = strlen(at), .data = (uint8_t *)at};
    return true;
}

static bool content_read(const struct reading *reading, const OrtOpAttr *source, OrtOpAttrType type,
                         Onnx__AttributeProto *attribute) {
    const struct host *host = reading->host;
    struct gpufuse_error *error = reading->error;
    OrtValue *value = NULL;
    size_t size;
    switch (type) {
    case ORT_OP_ATTR_INT:
        attribute->type = ONNX__ATTRIBUTE_PROTO__ATTRIBUTE_TYPE__INT;
        attribute->has_i = true;
        return HOST_CALL(host, error, ReadOpAttr, source, type, &attribute->i, sizeof(int64_t),
                         &size);
    case ORT_OP_ATTR_FLOAT:
        attribute->type = ONNX__ATTRIBUTE_PROTO__ATTRIBUTE_TYPE__FLOAT;
        attribute->has_f = true;
        return HOST_CALL(host, error, ReadOpAttr, source, type, &attribute->f, sizeof(float),
                         &size);
    case ORT_OP_ATTR_INTS:
        attribute->type = ONNX__ATTRIBUTE_PROTO__ATTRIBUTE_TYPE__INTS;
        attribute->ints = list_read(reading, source, type, sizeof(int64_t), &attribute->n_ints);
        return attribute->ints != NULL;
    case ORT_OP_ATTR_FLOATS:
        attribute->type = ONNX__ATTRIBUTE_PROTO__ATTRIBUTE_TYPE__FLOATS;
        attribute->floats = list_read(reading, source, type, sizeof(float), &attribute->n_floats);
        return attribute->floats != NULL;
    case ORT_OP_ATTR_STRING:
        attribute->type = ONNX__ATTRIBUTE_PROTO__ATTRIBUTE_TYPE__STRING;
        attribute->has_s = true;
        attribute->s.data = list_read(reading, source, type, 1, &attribute->s.len);
        return attribute->s.data != NULL;
    case ORT_OP_ATTR_STRINGS:
        attribute->type = ONNX__ATTRIBUTE_PROTO__ATTRIBUTE_TYPE__STRINGS;
        return strings_read(reading, source, attribute);
    case ORT_OP_ATTR_TENSOR:
        attribute->type = ONNX__ATTRIBUTE_PROTO__ATTRIBUTE_TYPE__TENSOR;
        if (!HOST_CALL(host, error, OpAttr_GetTensorAttributeAsOrtValue, source, &value))
            return false;
        attribute->t = tensor_read(reading, value, SIZE_MAX);
        host->api->ReleaseValue(value);
        return attribute->t != NULL;
    case ORT_OP_ATTR_GRAPH:
        attribute->type = ONNX__ATTRIBUTE_PROTO__ATTRIBUTE_TYPE__GRAPH;
        return true;
    default:
        return error_set(error, GPUFUSE_ERROR_UNSUPPORTED, "attribute %s is of a new kind",
                         attribute->name);
    }
}

Onnx__AttributeProto *attribute_read(const struct reading *reading, const OrtOpAttr *source) {
    Onnx__AttributeProto *attribute = reading_allocate(reading, 1, sizeof *attribute);
    const char *name;
    OrtOpAttrType type;
    if (!attribute)
        return NULL;
    onnx__attribute_proto__init(attribute);
    attribute->has_type = true;
    bool done = HOST_CALL(reading->host, reading->error, OpAttr_GetName, source, &name) &&
                HOST_CALL(reading->host, reading->error, OpAttr_GetType, source, &type) &&
                (attribute->name = reading_copy(reading, name)) &&
                content_read(reading, source, type, attribute);
    return done ? attribute : NULL;
}
