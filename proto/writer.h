/* Writes msgpack without counting entries beforehand or checking each step.
 *
 *     writer_map(&writer, NULL);
 *     writer_unsigned(&writer, "id", 7);
 *     writer_array(&writer, "names");
 *     writer_text(&writer, NULL, "x");
 *     writer_end(&writer);
 *     if (writer_finish(&writer, error)) use(writer.bytes.data, writer.bytes.size);
 *
 * Each value takes its key, which is NULL in an array and at the top. A zeroed writer is ready. */
#pragma once

#include "proto/buffer.h"

#include <gpufuse/types.h>
#include <msgpack.h>

#define WRITER_MAX_DEPTH 16

struct writer {
    struct buffer bytes;
    bool failed; /* memory ran out, or the nesting was too deep */
    int depth;
    struct {
        size_t start;
        uint32_t count;
    } open[WRITER_MAX_DEPTH];
    msgpack_packer packer;
};

void writer_map(struct writer *writer, const char *key);
void writer_array(struct writer *writer, const char *key);
void writer_end(struct writer *writer);

void writer_nil(struct writer *writer, const char *key);
void writer_bool(struct writer *writer, const char *key, bool value);
void writer_unsigned(struct writer *writer, const char *key, uint64_t value);
void writer_signed(struct writer *writer, const char *key, int64_t value);
void writer_real(struct writer *writer, const char *key, double value);
void writer_text(struct writer *writer, const char *key, const char *text); /* NULL is nil */
void writer_binary(struct writer *writer, const char *key, const void *data, size_t size);
void writer_integers(struct writer *writer, const char *key, const int64_t *values, size_t count);
void writer_dtype(struct writer *writer, const char *key, enum gpufuse_dtype dtype);
/* `symbols` may be NULL. Where it names an axis, the name is written in place of the dimension. */
void writer_shape(struct writer *writer, const char *key, const struct gpufuse_shape *shape,
                  const char *const *symbols);
void writer_error(struct writer *writer, const char *key, const struct gpufuse_error *error);
/* One value that is msgpack already. */
void writer_encoded(struct writer *writer, const char *key, const void *data, size_t size);
/* A packer on which the caller must pack exactly one value. */
msgpack_packer *writer_value(struct writer *writer, const char *key);
/* Adds all the entries of `map` to the open map. */
void writer_entries(struct writer *writer, const msgpack_object *map);

/* Ends whatever is still open, and reports any failure along the way. */
bool writer_finish(struct writer *writer, struct gpufuse_error *error);
/* Empties the writer for its next use. */
void writer_reset(struct writer *writer);
void writer_free(struct writer *writer);
