/* The project's one error type is struct gpufuse_error: a code and a sentence. */
#pragma once

#include <gpufuse/types.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>

/* Fills in `error`, which may be NULL. Returns false, so that a failing function can end with
 * `return error_set(...)`. */
bool error_set(struct gpufuse_error *error, enum gpufuse_code code, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
bool error_set_list(struct gpufuse_error *error, enum gpufuse_code code, const char *format,
                    va_list arguments) __attribute__((format(printf, 3, 0)));

/* Says where an error arose: its sentence becomes "PLACE: sentence". Returns false. */
bool error_prefix(struct gpufuse_error *error, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

/* The sentence becomes "WHAT: the text of errno". Returns false. */
bool error_from_errno(struct gpufuse_error *error, const char *format, ...)
    __attribute__((format(printf, 2, 3)));
bool error_out_of_memory(struct gpufuse_error *error);

/* Codes travel by name. One that a later release added reads as GPUFUSE_ERROR_SYSTEM. */
const char *error_code_name(enum gpufuse_code code);
enum gpufuse_code error_code_parse(const char *name, size_t length);
