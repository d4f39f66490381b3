/* The project's one error type is struct gpufuse_error: a code and a sentence. */
#pragma once

#include <gpufuse/types.h>
#include <stdarg.h>
#include <stdbool.h>

/* Fills in `error`, which may be NULL. Returns false, so that a failing function can end with
 * `return error_set(...)`. */
bool error_set(struct gpufuse_error *error, enum gpufuse_code code, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
bool error_set_list(struct gpufuse_error *error, enum gpufuse_code code, const char *format,
                    va_list arguments) __attribute__((format(printf, 3, 0)));

/* Says where an error arose: its sentence becomes "PLACE: sentence". Returns false. */
bool error_prefix(struct gpufuse_error *error, const char *format, ...)
    __attribute__((format(printf, 2, 3)));
