#include "daemon/server/objects/storage.h"

#include "daemon/base/allocate.h"

#include <string.h>

struct tensor_storage *storage_acquire(struct storages *storages, const struct stat *memfd,
                                       struct gpufuse_error *error) {
    struct key key = {0};
    if (memfd) {
        uint64_t identity[] = {memfd->st_ino, memfd->st_dev};
        memcpy(key.bytes, identity, sizeof identity);
        struct table_entry *entry = table_find(&storages->memfds, &key);
        if (entry) {
            CONTAINER_OF(entry, struct tensor_storage, entry)->references++;
            return CONTAINER_OF(entry, struct tensor_storage, entry);
        }
    }
    struct tensor_storage *storage = allocate(1, sizeof *storage, error);
    if (!storage)
        return NULL;
    *storage = (struct tensor_storage){.entry.key = key,
                                       .table = memfd ? &storages->memfds : NULL,
                                       .references = 1,
                                       .damage.total = &storages->damaged_runs};
    if (storage->table)
        table_insert(storage->table, &storage->entry);
    return storage;
}

void storage_release(struct tensor_storage *storage) {
    if (!storage || --storage->references > 0)
        return;
    if (storage->table)
        table_remove(storage->table, &storage->entry);
    damage_clear(&storage->damage);
    free(storage);
}
