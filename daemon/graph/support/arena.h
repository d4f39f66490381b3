/* One arena serves one compilation: everything is allocated from it and freed with it.
 *
 * Since a compilation owns nothing else, it can be abandoned at any point. arena_fail, which a
 * failed allocation calls too, jumps straight back to arena_run, and the passes in between need no
 * error paths. */
#pragma once

#include <gpufuse/types.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdnoreturn.h>

struct arena;

struct arena *arena_new(struct gpufuse_error *error);
void arena_free(struct arena *arena);
size_t arena_bytes(const struct arena *arena);

/* Calls `body`, the only place where the functions below may be used. False if it failed. */
bool arena_run(struct arena *arena, void (*body)(void *context), void *context,
               struct gpufuse_error *error);
noreturn void arena_fail(struct arena *arena, enum gpufuse_code code, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
#define arena_refuse(arena, ...) arena_fail(arena, GPUFUSE_ERROR_INVALID, __VA_ARGS__)

/* Zeroed, and aligned for any type. */
void *arena_allocate(struct arena *arena, size_t count, size_t size)
    __attribute__((returns_nonnull));
void *arena_copy(struct arena *arena, const void *data, size_t size);
const char *arena_print(struct arena *arena, const char *format, ...)
    __attribute__((format(printf, 2, 3)));
const char *arena_print_list(struct arena *arena, const char *format, va_list arguments)
    __attribute__((format(printf, 2, 0)));

#define NEW(arena, type) ((type *)arena_allocate(arena, 1, sizeof(type)))
#define NEW_ARRAY(arena, type, count) ((type *)arena_allocate(arena, count, sizeof(type)))

/* Appends to an array that starts out as NULL, and counts the new item. */
#define APPEND(arena, items, count, item)                                                          \
    ((items) = arena_grow(arena, items, count, sizeof *(items)), (items)[count] = (item), (count)++)
void *arena_grow(struct arena *arena, void *items, size_t count, size_t size)
    __attribute__((returns_nonnull));

/* A growing string. A zeroed one is empty. */
struct text {
    char *bytes;
    size_t length, capacity;
};

void text_append(struct arena *arena, struct text *text, const char *bytes, size_t length);
void text_print(struct arena *arena, struct text *text, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
const char *text_string(const struct text *text);
