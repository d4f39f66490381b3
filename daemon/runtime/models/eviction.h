/* More weights than fit. Those that are used together form a set, which is pinned while they are in
 * use. When device memory runs out, the sets that were pinned least recently give up their claims,
 * and weights that no set claims are copied to the host, only as many as make room.
 *
 * One thread at a time moves weights. If pinned sets are in its way, it lets no more be pinned and
 * waits. So whoever holds a pin must wait for nothing but the device, and must have its other
 * memory already. Then every wait ends, and each set that comes in is used before it can leave. */
#pragma once

#include "daemon/runtime/models/weights.h"
#include "proto/buffer.h"

/* Zeros are an empty set. It borrows its weights, and must be cleared before they are released. */
struct weight_set {
    struct weights *weights;
    struct buffer members;
    struct list link;
    bool has_claims;
    size_t pins;
};

/* Only before it is first pinned. While it is pinned, `*memory` is where the weight is. */
bool weight_set_add(struct weight_set *set, struct weight *weight, struct memory **memory,
                    struct gpufuse_error *error);
void weight_set_clear(struct weight_set *set);

/* Never blocks. False if the set is not all on the device, or someone is waiting for room. */
bool weight_set_try_pin(struct weight_set *set);

/* Blocks. `furnish`, which may be NULL, allocates what else the work needs: the set has come by
 * then, and is not evicted for it. */
bool weight_set_pin(struct weight_set *set, bool (*furnish)(void *context, struct gpufuse_error *),
                    void *context, struct gpufuse_error *error);
void weight_set_unpin(struct weight_set *set);

/* Has a weight that only served to prepare others evicted soon, unless a set claims it. */
void weight_spend(struct weight *weight);
