/* A job's failure, as the tensors that it spoilt remember it.
 *
 * Moments count the times that a client was told of one. A job has the moment at which it was sent,
 * so it came before the error could be known exactly if that is less than `known_at`. */
#pragma once

#include "daemon/base/list.h"

#include <gpufuse/types.h>
#include <stdlib.h>

#define NOT_YET UINT64_MAX

struct failure {
    size_t references;
    enum gpufuse_code code;
    char cause[256];
    uint64_t serial;   /* in the order of the replies */
    uint64_t known_at; /* a moment, or NOT_YET */

    /* While its reply waits to be sent. */
    struct list link;
    uint64_t reply_end; /* in the connection's stream of bytes */
};

static inline struct failure *failure_retain(struct failure *failure) {
    failure->references++;
    return failure;
}

/* Accepts NULL. */
static inline void failure_release(struct failure *failure) {
    if (failure && --failure->references == 0)
        free(failure);
}
