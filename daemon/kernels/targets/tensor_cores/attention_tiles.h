/* What the two forms of attention on tensor cores share: attention.c, whose work-items fetch the
 * keys themselves, and persistent_attention.c, whose schedules have a `repeat`. */
#pragma once

#include "daemon/kernels/targets/tensor_cores/softmax.h"

#define LEDGER_BYTES 768 /* that the persistent form needs after the tiles */

/* A ring of stages, each with keys and then values; and after it the queries. */
struct attention_tiles {
    struct local_tile queries, keys, values;
    int stage_bytes, bytes;
};

static inline void attention_tiles_turn(struct code *code, struct attention_tiles *tiles,
                                        const char *stage) {
    tiles->keys.offset = stage;
    tiles->values.offset = PRINT(code, "%s + %d", stage, tile_bytes(&tiles->keys));
}

/* `at_once` work-groups run together on the device. */
void persistent_attention_write(struct code *code, struct attention *attention,
                                struct attention_tiles *tiles, int at_once);
