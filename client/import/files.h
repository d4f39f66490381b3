/* What every file format needs: paths, whole files, and memory for elements.
 *
 * Readers take all their memory from a msgpack zone, which the array or import being read owns, so
 * none of them has anything to release when it fails. Their errors do not name the file: the public
 * function that was given the path does. */
#pragma once

#include <gpufuse/import.h>
#include <msgpack.h>
#include <stdio.h>

struct bytes {
    char *data;
    size_t size;
};

struct named_array {
    const char *name;
    struct gpufuse_array array;
};

bool path_has_suffix(const char *path, const char *suffix); /* in either case */

/* `name` taken relative to `directory`, which may be NULL: that is an error. */
const char *path_resolve(msgpack_zone *zone, const char *directory, const char *name,
                         struct gpufuse_error *error);

/* Reads to the end, of a pipe too. The bytes are 8-aligned, and a zero follows them. */
bool bytes_read(msgpack_zone *zone, const char *path, struct bytes *bytes,
                struct gpufuse_error *error);

/* Reads exactly `size` bytes at `offset` of a regular file. */
void *bytes_read_range(msgpack_zone *zone, const char *path, uint64_t offset, uint64_t size,
                       struct gpufuse_error *error);

FILE *stream_create(const char *path, struct gpufuse_error *error);
/* Closes `stream`, and reports whether everything written to it arrived. */
bool stream_finish(FILE *stream, struct gpufuse_error *error);

void *zone_allocate(msgpack_zone *zone, size_t size, struct gpufuse_error *error);
char *zone_copy_text(msgpack_zone *zone, const char *text, size_t length,
                     struct gpufuse_error *error);

/* Sets `size` from the type and shape, refusing those that no array can have. */
bool array_measure(struct gpufuse_array *array, struct gpufuse_error *error);
size_t array_count(const struct gpufuse_array *array);
/* Appends one dimension to the shape. */
bool array_add_axis(struct gpufuse_array *array, int64_t size, struct gpufuse_error *error);
