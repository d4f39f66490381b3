#include "proto/error.h"

#include <stdio.h>
#include <string.h>

/* Truncation must not leave half a UTF-8 character: messages travel as msgpack strings. */
static void drop_last_character(char *text) {
    size_t end = strlen(text);
    while (end > 0 && (text[end - 1] & 0xc0) == 0x80)
        end--;
    text[end > 0 ? end - 1 : 0] = '\0';
}

bool error_set_list(struct gpufuse_error *error, enum gpufuse_code code, const char *format,
                    va_list arguments) {
    if (!error)
        return false;
    error->code = code;
    int length = vsnprintf(error->message, sizeof error->message, format, arguments);
    if (length >= (int)sizeof error->message)
        drop_last_character(error->message);
    return false;
}

bool error_set(struct gpufuse_error *error, enum gpufuse_code code, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    error_set_list(error, code, format, arguments);
    va_end(arguments);
    return false;
}

bool error_prefix(struct gpufuse_error *error, const char *format, ...) {
    if (!error)
        return false;
    struct gpufuse_error cause = *error;
    struct gpufuse_error place;
    va_list arguments;
    va_start(arguments, format);
    error_set_list(&place, cause.code, format, arguments);
    va_end(arguments);
    return error_set(error, cause.code, "%s: %s", place.message, cause.message);
}
