#include "daemon/graph/support/arena.h"

#include "proto/error.h"

#include <setjmp.h>
#include <stdalign.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define FIRST_BLOCK_BYTES 8192
#define LARGEST_BLOCK_BYTES (1 << 20)

struct block {
    struct block *previous;
    max_align_t bytes[];
};

struct arena {
    struct block *blocks;
    char *next;
    size_t left, total;
    jmp_buf escape;
    struct gpufuse_error *error;
};

struct arena *arena_new(struct gpufuse_error *error) {
    struct arena *arena = calloc(1, sizeof *arena);
    if (!arena)
        error_out_of_memory(error);
    return arena;
}

void arena_free(struct arena *arena) {
    while (arena && arena->blocks) {
        struct block *block = arena->blocks;
        arena->blocks = block->previous;
        free(block);
    }
    free(arena);
}

size_t arena_bytes(const struct arena *arena) {
    return sizeof *arena + arena->total;
}

bool arena_run(struct arena *arena, void (*body)(void *context), void *context,
               struct gpufuse_error *error) {
    arena->error = error;
    if (setjmp(arena->escape))
        return false;
    body(context);
    return true;
}

void arena_fail(struct arena *arena, enum gpufuse_code code, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    error_set_list(arena->error, code, format, arguments);
    va_end(arguments);
    longjmp(arena->escape, 1);
}

static noreturn void run_out(struct arena *arena) {
    error_out_of_memory(arena->error);
    longjmp(arena->escape, 1);
}

/* Blocks grow with the arena, so that a small plan stays small. */
static void add_block(struct arena *arena, size_t needed) {
    size_t size = arena->total < LARGEST_BLOCK_BYTES ? arena->total : LARGEST_BLOCK_BYTES;
    size = needed + (size > 0 ? size : FIRST_BLOCK_BYTES);
    struct block *block = malloc(sizeof *block + size);
    if (!block)
        run_out(arena);
    block->previous = arena->blocks;
    arena->blocks = block;
    arena->next = (char *)block->bytes;
    arena->left = size;
    arena->total += size;
}

void *arena_allocate(struct arena *arena, size_t count, size_t size) {
    size_t bytes;
    if (__builtin_mul_overflow(count, size, &bytes) || bytes > SIZE_MAX / 2)
        run_out(arena);
    bytes = (bytes + alignof(max_align_t) - 1) & ~(alignof(max_align_t) - 1);
    if (bytes >= arena->left)
        add_block(arena, bytes);
    void *memory = arena->next;
    arena->next += bytes;
    arena->left -= bytes;
    return memset(memory, 0, bytes);
}

void *arena_copy(struct arena *arena, const void *data, size_t size) {
    void *copy = arena_allocate(arena, 1, size);
    return size > 0 ? memcpy(copy, data, size) : copy;
}

const char *arena_print_list(struct arena *arena, const char *format, va_list arguments) {
    va_list again;
    va_copy(again, arguments);
    size_t size = (size_t)vsnprintf(NULL, 0, format, again) + 1;
    va_end(again);
    char *string = arena_allocate(arena, 1, size);
    vsnprintf(string, size, format, arguments);
    return string;
}

const char *arena_print(struct arena *arena, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    const char *string = arena_print_list(arena, format, arguments);
    va_end(arguments);
    return string;
}

/* An array's capacity is its count rounded up to a power of two, so it need not be kept. */
void *arena_grow(struct arena *arena, void *items, size_t count, size_t size) {
    if (count & (count - 1))
        return items;
    void *grown = arena_allocate(arena, count > 0 ? 2 * count : 1, size);
    return count > 0 ? memcpy(grown, items, count * size) : grown;
}

void text_append(struct arena *arena, struct text *text, const char *bytes, size_t length) {
    if (text->length + length >= text->capacity) {
        text->capacity = 2 * (text->length + length) + 16;
        char *grown = arena_allocate(arena, 1, text->capacity);
        text->bytes = memcpy(grown, text_string(text), text->length);
    }
    memcpy(text->bytes + text->length, bytes, length);
    text->length += length;
}

void text_print(struct arena *arena, struct text *text, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    const char *string = arena_print_list(arena, format, arguments);
    va_end(arguments);
    text_append(arena, text, string, strlen(string));
}

const char *text_string(const struct text *text) {
    return text->bytes ? text->bytes : "";
}
