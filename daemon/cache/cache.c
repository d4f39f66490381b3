#include "daemon/cache/database.h"

#include "daemon/base/allocate.h"
#include "daemon/base/log.h"

#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

/* How long a job waits for another process's lock, until that has once been in vain. */
#define PATIENCE_MS 250

static double wall_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

static void cache_set_fault(struct cache *cache, const char *reason) {
    pthread_mutex_lock(&cache->fault_lock);
    error_set(&cache->fault, *reason ? GPUFUSE_ERROR_SYSTEM : GPUFUSE_OK, "%s", reason);
    pthread_mutex_unlock(&cache->fault_lock);
}

bool cache_fault(struct cache *cache, struct gpufuse_error *fault) {
    pthread_mutex_lock(&cache->fault_lock);
    *fault = cache->fault;
    pthread_mutex_unlock(&cache->fault_lock);
    return fault->code != GPUFUSE_OK;
}

static void cache_warn(struct cache *cache, const char *reason) {
    cache_set_fault(cache, reason);
    if (!cache->warned)
        log_write(LOG_WARNING, "the cache %s is not being kept up: %s", cache->path, reason);
    cache->warned = true;
}

static bool cache_set_aside(const struct cache *cache) {
    char aside[PATH_MAX], from[PATH_MAX + 8], to[PATH_MAX + 8];
    int number = 1;
    do
        snprintf(aside, sizeof aside, "%s.corrupt-%d", cache->path, number++);
    while (access(aside, F_OK) == 0 && number < INT_MAX);
    if (rename(cache->path, aside) != 0)
        return false;
    static const char *const companions[] = {"-wal", "-shm"};
    for (size_t i = 0; i < 2; i++) {
        snprintf(from, sizeof from, "%s%s", cache->path, companions[i]);
        snprintf(to, sizeof to, "%s%s", aside, companions[i]);
        rename(from, to);
    }
    log_write(LOG_WARNING, "the cache was corrupt, and is set aside as %s", aside);
    return true;
}

static void cache_connect(struct cache *cache) {
    struct gpufuse_error error;
    int patience = cache->warned ? 0 : PATIENCE_MS;
    if (database_open(cache->path, patience, &cache->database, &error) == OPENING_DAMAGED &&
        cache_set_aside(cache))
        database_open(cache->path, patience, &cache->database, &error);
    if (!cache->database)
        cache_warn(cache, error.message);
}

/* The connection, to be given back with cache_leave; NULL if there is none. */
static sqlite3 *cache_enter(struct cache *cache) {
    pthread_mutex_lock(&cache->lock);
    if (!cache->database)
        cache_connect(cache);
    sqlite3 *database = cache->database;
    if (!database)
        pthread_mutex_unlock(&cache->lock);
    return database;
}

/* Looks at how the last statement went. */
static void cache_leave(struct cache *cache) {
    int status = sqlite3_errcode(cache->database);
    if (status == SQLITE_CORRUPT || status == SQLITE_NOTADB) {
        sqlite3_close(cache->database);
        cache->database = NULL;
        if (!cache_set_aside(cache))
            cache_warn(cache, "it is corrupt");
    } else if (status != SQLITE_OK && status != SQLITE_ROW && status != SQLITE_DONE) {
        cache_warn(cache, sqlite3_errmsg(cache->database));
        sqlite3_busy_timeout(cache->database, 0);
    }
    pthread_mutex_unlock(&cache->lock);
}

struct cache *cache_open(const char *path, const char *device, const char *driver,
                         const struct settings *settings, struct gpufuse_error *error) {
    struct cache *cache = allocate(1, sizeof *cache, error);
    if (!cache)
        return NULL;
    *cache = (struct cache){.path = path, .device = device, .driver = driver, .settings = settings};
    pthread_mutex_init(&cache->lock, NULL);
    pthread_mutex_init(&cache->fault_lock, NULL);
    cache_connect(cache);
    return cache;
}

void cache_close(struct cache *cache) {
    if (cache)
        sqlite3_close(cache->database);
    free(cache);
}

unsigned char *cache_load_binary(struct cache *cache, const struct key *key, size_t *size) {
    sqlite3 *database = cache_enter(cache);
    if (!database)
        return NULL;
    sqlite3_stmt *row = statement_create(
        database,
        "SELECT binary FROM stored_kernels WHERE key = ? AND checksum = checksum(key, binary)", "k",
        key);
    const void *stored = sqlite3_step(row) == SQLITE_ROW ? sqlite3_column_blob(row, 0) : NULL;
    *size = stored ? (size_t)sqlite3_column_bytes(row, 0) : 0;
    unsigned char *binary = stored ? malloc(*size) : NULL;
    if (binary)
        memcpy(binary, stored, *size);
    sqlite3_finalize(row);
    if (binary)
        statement_finish(statement_create(
            database, "UPDATE stored_kernels SET hits = hits + 1, last_used = ? WHERE key = ?",
            "rk", wall_seconds(), key));
    cache_leave(cache);
    return binary;
}

bool cache_has_kernel(struct cache *cache, const struct key *key) {
    sqlite3 *database = cache_enter(cache);
    if (!database)
        return false;
    sqlite3_stmt *row =
        statement_create(database, "SELECT 1 FROM stored_kernels WHERE key = ?", "k", key);
    bool found = sqlite3_step(row) == SQLITE_ROW;
    sqlite3_finalize(row);
    cache_leave(cache);
    return found;
}

void cache_store_kernel(struct cache *cache, const struct cached_kernel *kernel) {
    sqlite3 *database = cache_enter(cache);
    if (!database)
        return;
    int64_t bytes = (int64_t)(strlen(kernel->source) + kernel->size);
    if (statement_finish(statement_create(
            database,
            "REPLACE INTO stored_kernels (key, name, device, driver, options, bytes, build_ms,"
            "  last_used, source, binary, created, hits, checksum)"
            "  VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, " SQL_NOW ", 0, checksum(?1, ?10))",
            "kttttirrtb", &kernel->key, kernel->name, cache->device, cache->driver, kernel->options,
            bytes, kernel->build_ms, wall_seconds(), kernel->source, kernel->binary,
            kernel->size)) &&
        database_evict(database, cache->settings->cache_size))
        cache_set_fault(cache, "");
    cache_leave(cache);
}

static bool cache_select_schedule(struct cache *cache, const char *sql, const char *types,
                                  const struct key *key, int64_t bytes, struct schedule *schedule) {
    sqlite3 *database = cache_enter(cache);
    if (!database)
        return false;
    sqlite3_stmt *row = statement_create(database, sql, types, key, bytes);
    const unsigned char *text =
        sqlite3_step(row) == SQLITE_ROW ? sqlite3_column_text(row, 0) : NULL;
    bool found = text && schedule_parse((const char *)text, schedule);
    sqlite3_finalize(row);
    cache_leave(cache);
    return found;
}

bool cache_find_schedule(struct cache *cache, const struct key *key, struct schedule *schedule) {
    return cache_select_schedule(cache, "SELECT schedule FROM stored_tunings WHERE key = ?", "k",
                                 key, 0, schedule);
}

bool cache_nearest_schedule(struct cache *cache, const struct key *family, uint64_t bytes_moved,
                            struct schedule *schedule) {
    return cache_select_schedule(cache,
                                 "SELECT schedule FROM stored_tunings WHERE family = ?1 ORDER BY"
                                 "  max(bytes_moved, ?2) / (min(bytes_moved, ?2) + 1.0) LIMIT 1",
                                 "ki", family, (int64_t)bytes_moved, schedule);
}

void cache_store_tuning(struct cache *cache, const struct tuning *tuning) {
    char schedule[SCHEDULE_TEXT_SIZE];
    schedule_format(&tuning->schedule, schedule);
    sqlite3 *database = cache_enter(cache);
    if (!database)
        return;
    statement_finish(statement_create(
        database,
        "REPLACE INTO stored_tunings (key, family, kernel, name, kind, device, driver, level,"
        "  schedule, bytes_moved, before_us, after_us, created)"
        "  VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, " SQL_NOW ")",
        "kkkttttttirr", &tuning->key, &tuning->family, &tuning->kernel, tuning->name, tuning->kind,
        cache->device, cache->driver, tuning->level, schedule, (int64_t)tuning->bytes_moved,
        tuning->before_us, tuning->after_us));
    cache_leave(cache);
}

bool cache_find_proof(struct cache *cache, const struct key *key, bool *passed) {
    sqlite3 *database = cache_enter(cache);
    if (!database)
        return false;
    sqlite3_stmt *row =
        statement_create(database, "SELECT passed FROM stored_proofs WHERE key = ?", "k", key);
    bool found = sqlite3_step(row) == SQLITE_ROW;
    *passed = found && sqlite3_column_int(row, 0);
    sqlite3_finalize(row);
    cache_leave(cache);
    return found;
}

void cache_store_proof(struct cache *cache, const struct key *key, const char *name, bool passed) {
    sqlite3 *database = cache_enter(cache);
    if (!database)
        return;
    statement_finish(statement_create(database, "REPLACE INTO stored_proofs VALUES (?, ?, ?)",
                                      "kti", key, name, (int64_t)passed));
    cache_leave(cache);
}
