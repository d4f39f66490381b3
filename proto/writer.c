#include "proto/writer.h"

#include "proto/dtype.h"
#include "proto/error.h"

#include <endian.h>
#include <string.h>

/* Containers always take msgpack's widest header, whose count is filled in when they end. */
enum { ARRAY_32 = 0xdd, MAP_32 = 0xdf };

static int append(void *context, const char *data, size_t size) {
    struct writer *writer = context;
    if (!writer->failed && !buffer_append(&writer->bytes, data, size))
        writer->failed = true;
    return 0;
}

static void pack_text(msgpack_packer *packer, const char *text) {
    msgpack_pack_str_with_body(packer, text, strlen(text));
}

msgpack_packer *writer_value(struct writer *writer, const char *key) {
    msgpack_packer_init(&writer->packer, writer, append);
    if (writer->depth > 0)
        writer->open[writer->depth - 1].count++;
    if (key)
        pack_text(&writer->packer, key);
    return &writer->packer;
}

static void begin(struct writer *writer, const char *key, unsigned char marker) {
    const unsigned char header[5] = {marker};
    writer_encoded(writer, key, header, sizeof header);
    if (writer->depth == WRITER_MAX_DEPTH) {
        writer->failed = true;
        return;
    }
    writer->open[writer->depth].start = writer->bytes.size;
    writer->open[writer->depth++].count = 0;
}

void writer_map(struct writer *writer, const char *key) {
    begin(writer, key, MAP_32);
}

void writer_array(struct writer *writer, const char *key) {
    begin(writer, key, ARRAY_32);
}

void writer_end(struct writer *writer) {
    if (writer->depth == 0)
        return;
    writer->depth--;
    uint32_t count = htobe32(writer->open[writer->depth].count);
    if (!writer->failed)
        memcpy(writer->bytes.data + writer->open[writer->depth].start - sizeof count, &count,
               sizeof count);
}

void writer_nil(struct writer *writer, const char *key) {
    msgpack_pack_nil(writer_value(writer, key));
}

void writer_bool(struct writer *writer, const char *key, bool value) {
    (value ? msgpack_pack_true : msgpack_pack_false)(writer_value(writer, key));
}

void writer_unsigned(struct writer *writer, const char *key, uint64_t value) {
    msgpack_pack_uint64(writer_value(writer, key), value);
}

void writer_signed(struct writer *writer, const char *key, int64_t value) {
    msgpack_pack_int64(writer_value(writer, key), value);
}

void writer_real(struct writer *writer, const char *key, double value) {
    msgpack_pack_double(writer_value(writer, key), value);
}

void writer_text(struct writer *writer, const char *key, const char *text) {
    if (text)
        pack_text(writer_value(writer, key), text);
    else
        writer_nil(writer, key);
}

void writer_binary(struct writer *writer, const char *key, const void *data, size_t size) {
    writer->failed |= size > UINT32_MAX;
    msgpack_pack_bin_with_body(writer_value(writer, key), data, size);
}

void writer_integers(struct writer *writer, const char *key, const int64_t *values, size_t count) {
    msgpack_packer *packer = writer_value(writer, key);
    msgpack_pack_array(packer, count);
    for (size_t i = 0; i < count; i++)
        msgpack_pack_int64(packer, values[i]);
}

void writer_dtype(struct writer *writer, const char *key, enum gpufuse_dtype dtype) {
    writer_text(writer, key, dtype_name(dtype));
}

void writer_shape(struct writer *writer, const char *key, const struct gpufuse_shape *shape,
                  const char *const *symbols) {
    msgpack_packer *packer = writer_value(writer, key);
    msgpack_pack_array(packer, (size_t)shape->rank);
    for (int axis = 0; axis < shape->rank; axis++) {
        if (symbols && symbols[axis])
            pack_text(packer, symbols[axis]);
        else
            msgpack_pack_int64(packer, shape->dims[axis]);
    }
}

void writer_error(struct writer *writer, const char *key, const struct gpufuse_error *error) {
    writer_map(writer, key);
    writer_text(writer, "code", error_code_name(error->code));
    writer_text(writer, "message", error->message);
    writer_end(writer);
}

void writer_encoded(struct writer *writer, const char *key, const void *data, size_t size) {
    writer_value(writer, key);
    append(writer, data, size);
}

void writer_entries(struct writer *writer, const msgpack_object *map) {
    for (uint32_t i = 0; i < map->via.map.size; i++) {
        msgpack_packer *packer = writer_value(writer, NULL);
        msgpack_pack_object(packer, map->via.map.ptr[i].key);
        msgpack_pack_object(packer, map->via.map.ptr[i].val);
    }
}

bool writer_finish(struct writer *writer, struct gpufuse_error *error) {
    while (writer->depth > 0)
        writer_end(writer);
    return !writer->failed || error_out_of_memory(error);
}

void writer_reset(struct writer *writer) {
    buffer_clear(&writer->bytes);
    writer->failed = false;
    writer->depth = 0;
}

void writer_free(struct writer *writer) {
    buffer_free(&writer->bytes);
    writer_reset(writer);
}
