/* The cache keeps program binaries and tunings in one SQLite file, across restarts. It is only ever
 * a shortcut: when the file is locked, full, damaged or too new, reads miss and writes are dropped,
 * with one warning, and jobs go on.
 *
 * Any thread but the event loop may call. Calls take turns on one connection, so there is one
 * writer, and what a job stored is committed by the time that it runs. */
#pragma once

#include "daemon/base/key.h"
#include "daemon/base/settings.h"
#include "daemon/kernels/schedule.h"
#include "proto/writer.h"

/* `device` and `driver` label what is stored. The strings must outlive the cache. Fails only for
 * want of memory. */
struct cache *cache_open(const char *path, const char *device, const char *driver,
                         const struct settings *settings, struct gpufuse_error *error);
void cache_close(struct cache *cache);

/* Whether the last write was dropped, and why. It waits for no one, so the event loop may call. */
bool cache_fault(struct cache *cache, struct gpufuse_error *fault);

struct cached_kernel {
    struct key key;
    const char *name, *source, *options;
    const void *binary;
    size_t size;
    double build_ms;
};

/* The binary, for the caller to free; NULL unless it is there and its checksum is right. */
unsigned char *cache_load_binary(struct cache *cache, const struct key *key, size_t *size);
bool cache_has_kernel(struct cache *cache, const struct key *key); /* whole or not */
void cache_store_kernel(struct cache *cache, const struct cached_kernel *kernel);

struct tuning {
    struct key key;    /* of a unit at one shape */
    struct key family; /* of the same unit at any shape */
    struct key kernel;
    const char *name, *kind, *level;
    struct schedule schedule;
    uint64_t bytes_moved;
    double before_us, after_us;
};

bool cache_find_schedule(struct cache *cache, const struct key *key, struct schedule *schedule);

/* The schedule of the family's tuned shape that moves most nearly as many bytes. */
bool cache_nearest_schedule(struct cache *cache, const struct key *family, uint64_t bytes_moved,
                            struct schedule *schedule);
void cache_store_tuning(struct cache *cache, const struct tuning *tuning);

/* The outcomes of self-tests. */
bool cache_find_proof(struct cache *cache, const struct key *key, bool *passed);
void cache_store_proof(struct cache *cache, const struct key *key, const char *name, bool passed);

/* The operator's requests. Each adds the fields that docs/protocol.md lists to the open map
 * `reply`, and has a connection of its own, so that jobs do not wait for it. */
bool cache_list(struct cache *cache, struct writer *reply, struct gpufuse_error *error);
bool cache_show(struct cache *cache, const char *prefix, struct writer *reply,
                struct gpufuse_error *error);
bool cache_verify(struct cache *cache, struct writer *reply, struct gpufuse_error *error);
bool cache_prune(struct cache *cache, uint64_t max_bytes, uint64_t unused_seconds,
                 struct writer *reply, struct gpufuse_error *error);
bool cache_export(struct cache *cache, struct writer *bundle, struct writer *reply,
                  struct gpufuse_error *error);
bool cache_import(struct cache *cache, const void *bundle, size_t size, struct writer *reply,
                  struct gpufuse_error *error);
