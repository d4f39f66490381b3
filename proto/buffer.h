/* A growing run of bytes. A zeroed one is empty. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

struct buffer {
    char *data;
    size_t size, capacity;
};

/* Makes room for `extra` more bytes. Both return false if memory ran out, and change nothing. */
bool buffer_reserve(struct buffer *buffer, size_t extra);
bool buffer_append(struct buffer *buffer, const void *data, size_t size);
/* Empties it, and gives the memory back unless it is little. */
void buffer_clear(struct buffer *buffer);
void buffer_free(struct buffer *buffer);
