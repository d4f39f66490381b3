/* Reports as people read them. Names and labels come from files and from other clients, so all of
 * them pass through text_write, and none can drive the terminal. */
#pragma once

#include <gpufuse/types.h>
#include <jansson.h>
#include <stdio.h>

/* A short text, returned by value so that it can be an argument of printf. */
struct phrase {
    char text[256];
};

struct phrase phrase_bytes(double bytes);
struct phrase phrase_duration(double microseconds);
/* Such as "f32 [rows, 4]". `symbols` may be NULL. */
struct phrase phrase_tensor(enum gpufuse_dtype dtype, const struct gpufuse_shape *shape,
                            const char *const *symbols);
/* "1 kernel", "2 kernels". */
struct phrase phrase_count(double count, const char *noun);

/* Writes control characters as \xNN. Returns the width; with a NULL `file`, only that. */
int text_write(FILE *file, const char *text);
/* A string, a number, or a list of them with commas between. */
void text_print_value(const json_t *value);

/* A missing field reads as "" or 0. */
const char *field_text(const json_t *object, const char *key);
double field_number(const json_t *object, const char *key);

enum cell_format {
    CELL_TEXT,
    CELL_KEY, /* the start of a cache key */
    CELL_DATE,
    /* Aligned to the right: */
    CELL_INTEGER,
    CELL_DECIMAL,
    CELL_BYTES,
    CELL_MICROSECONDS,
    CELL_MILLISECONDS,
};

struct column {
    const char *title, *key;
    enum cell_format format;
};

/* A row for each object of `rows`. `columns` ends with a zeroed one. */
void text_print_table(const json_t *rows, const struct column *columns);
/* A line for each field of `object` that is neither null nor made of objects. The end of a key
 * says what unit it has, so fields that a later daemon adds are shown too. */
void text_print_fields(const json_t *object);
