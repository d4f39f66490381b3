/* A storage is where bytes are, whichever tensor names them: a user may share one memfd many times,
 * on any of its connections. Overlap and damage are therefore a storage's, not a tensor's. */
#pragma once

#include "daemon/base/table.h"
#include "daemon/server/objects/damage.h"

#include <sys/stat.h>

/* One user's. All zeros is none. */
struct storages {
    struct table memfds;
    size_t damaged_runs;
};

struct tensor_storage {
    struct table_entry entry;
    struct table *table; /* NULL unless it is a memfd */
    size_t references;
    struct damage damage;
};

/* A reference to the storage of `memfd`, or if that is NULL to a new one. */
struct tensor_storage *storage_acquire(struct storages *storages, const struct stat *memfd,
                                       struct gpufuse_error *error);

/* Accepts NULL. */
void storage_release(struct tensor_storage *storage);
