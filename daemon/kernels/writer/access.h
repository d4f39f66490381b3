/* Loads and stores. Lanes that are neighbours in memory move together, 16 aligned bytes at a time
 * where the index proves that possible; others move one by one. Single bytes that lie close
 * together, such as the channels and taps of a picture, are cut from a few words. */
#pragma once

#include "daemon/kernels/writer/index.h"
#include "daemon/kernels/writer/value.h"

#define ACCESS_BYTES 16

/* Where the element at `position` lies, counted from the buffer's first. */
const struct index *buffer_place(struct code *code, size_t buffer, const struct index *position);
/* How many of the lanes at `place` can move in one access. */
int buffer_access_lanes(struct code *code, size_t buffer, const struct index *place);

struct value buffer_load(struct code *code, size_t buffer, const struct index *position);
void buffer_store(struct code *code, size_t buffer, const struct index *position,
                  struct value value);

/* Scratch memory holds values as they are computed. `region` counts bytes, and the lanes of
 * `position` are neighbours. */
struct value scratch_load(struct code *code, struct size region, enum gpufuse_dtype dtype,
                          const struct index *position);
void scratch_store(struct code *code, struct size region, const struct index *position,
                   struct value value);
