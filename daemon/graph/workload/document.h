/* Reads the pieces that a workload is made of out of msgpack. Each function refuses what it cannot
 * read, calling the piece by the `what` that it was given. */
#pragma once

#include "daemon/graph/workload/operation.h"

#define MAX_NAME_BYTES 4096

/* Refuses `word` as an unknown `kind` of thing, and suggests the nearest of the `known`. */
noreturn void document_refuse_unknown(struct arena *arena, const char *kind, const char *word,
                                      const char *const *known, size_t count);

/* Checks that `map` is a map, and its keys distinct and among the NULL-terminated `known`. */
void document_check_keys(struct arena *arena, const msgpack_object *map, const char *kind,
                         const char *const *known);
const msgpack_object *document_require(struct arena *arena, const msgpack_object *map,
                                       const char *key);

/* An absent list is empty. */
msgpack_object_array document_list(struct arena *arena, const msgpack_object *value,
                                   const char *what);
const char *document_text(struct arena *arena, const msgpack_object *value, const char *what);
bool document_flag(struct arena *arena, const msgpack_object *value, const char *what,
                   bool otherwise);
/* The place of the value among `choices`, which are written "a|b|c". */
int document_choice(struct arena *arena, const msgpack_object *value, const char *what,
                    const char *choices);
enum gpufuse_dtype document_dtype(struct arena *arena, const msgpack_object *value,
                                  const char *what);
/* `symbols` is NULL where only numbers are allowed. */
struct gpufuse_shape document_shape(struct arena *arena, const msgpack_object *value,
                                    const char **symbols);

/* A number that `dtype` can hold. */
union element document_number(struct arena *arena, const msgpack_object *value, const char *what,
                              enum gpufuse_dtype dtype);
/* The dense elements of a tensor, from a flat list or raw bytes. */
const void *document_data(struct arena *arena, const msgpack_object *value,
                          enum gpufuse_dtype dtype, const struct gpufuse_shape *shape);
/* A number or a list of numbers, as a tensor of rank 0 or 1. */
struct inline_tensor document_numbers(struct arena *arena, const msgpack_object *value,
                                      const char *what, enum gpufuse_dtype dtype);
/* {"dtype", "shape", "data"} */
struct inline_tensor document_tensor(struct arena *arena, const msgpack_object *value);
