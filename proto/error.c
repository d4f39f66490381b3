#include "proto/error.h"

#include <errno.h>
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

bool error_from_errno(struct gpufuse_error *error, const char *format, ...) {
    int number = errno;
    struct gpufuse_error place;
    va_list arguments;
    va_start(arguments, format);
    error_set_list(&place, GPUFUSE_OK, format, arguments);
    va_end(arguments);
    char text[128];
    return error_set(error, number == ENOMEM ? GPUFUSE_ERROR_MEMORY : GPUFUSE_ERROR_SYSTEM,
                     "%s: %s", place.message, strerror_r(number, text, sizeof text));
}

bool error_out_of_memory(struct gpufuse_error *error) {
    return error_set(error, GPUFUSE_ERROR_MEMORY, "out of memory");
}

static const char *const code_names[] = {
    [GPUFUSE_OK] = "ok",
    [GPUFUSE_ERROR_INVALID] = "invalid",
    [GPUFUSE_ERROR_UNSUPPORTED] = "unsupported",
    [GPUFUSE_ERROR_LIMIT] = "limit",
    [GPUFUSE_ERROR_MEMORY] = "memory",
    [GPUFUSE_ERROR_INDEX] = "index",
    [GPUFUSE_ERROR_DEVICE] = "device",
    [GPUFUSE_ERROR_CONNECTION] = "connection",
    [GPUFUSE_ERROR_STALE] = "stale",
    [GPUFUSE_ERROR_NOT_FOUND] = "not_found",
    [GPUFUSE_ERROR_DENIED] = "denied",
    [GPUFUSE_ERROR_TIMEOUT] = "timeout",
    [GPUFUSE_ERROR_CANCELLED] = "cancelled",
    [GPUFUSE_ERROR_DEADLINE] = "deadline",
    [GPUFUSE_ERROR_SYSTEM] = "system",
};
#define CODE_COUNT (sizeof code_names / sizeof *code_names)

const char *error_code_name(enum gpufuse_code code) {
    return code_names[(size_t)code < CODE_COUNT ? code : GPUFUSE_ERROR_SYSTEM];
}

enum gpufuse_code error_code_parse(const char *name, size_t length) {
    for (size_t i = GPUFUSE_ERROR_INVALID; i < CODE_COUNT; i++)
        if (strlen(code_names[i]) == length && memcmp(code_names[i], name, length) == 0)
            return (enum gpufuse_code)i;
    return GPUFUSE_ERROR_SYSTEM;
}
