/* What the files of the cache share: the schema, and a thin layer over SQLite's statements. No
 * SQL, stored or run, may need more than SQLite 3.25, which brought window functions. */
#pragma once

#include "daemon/cache/cache.h"

#include <pthread.h>
#include <sqlite3.h>

#define SQL_NOW "CAST(strftime('%s', 'now') AS INTEGER)"

struct cache {
    const char *path, *device, *driver;
    const struct settings *settings;
    pthread_mutex_t lock;
    sqlite3 *database; /* NULL: there is none that we can use */
    bool warned;
    pthread_mutex_t fault_lock;
    struct gpufuse_error fault;
};

enum opening { OPENING_DONE, OPENING_DAMAGED, OPENING_FAILED };

/* Connects, and creates or migrates the schema. A file that is newer or not ours is left as it is.
 * Connections have the SQL function checksum(key, binary). */
enum opening database_open(const char *path, int patience_ms, sqlite3 **database,
                           struct gpufuse_error *error);

/* A connection for one of the operator's requests. NULL on failure. */
sqlite3 *database_borrow(const struct cache *cache, struct gpufuse_error *error);

/* Closes that connection and returns `succeeded`. If `error` has no code yet, it gets SQLite's. */
bool database_return(sqlite3 *database, bool succeeded, struct gpufuse_error *error);

bool database_run(sqlite3 *database, const char *sql);

/* Binds a value for each letter of `types`: k a key's address, t text, i an int64_t, r a double,
 * and b a pointer and a size_t. NULL on failure, which sqlite3_step and sqlite3_finalize both
 * accept. */
sqlite3_stmt *statement_create(sqlite3 *database, const char *sql, const char *types, ...);

/* Runs a statement that returns nothing, and frees it. */
bool statement_finish(sqlite3_stmt *statement);

/* The current row, as a map of its columns. */
void statement_write_row(sqlite3_stmt *statement, struct writer *writer, const char *key);

/* Every row, as a list of maps; frees the statement. Returns how many, or -1. */
int64_t statement_write_rows(sqlite3_stmt *statement, struct writer *writer, const char *key);

/* Drops the least recently used kernels until at most `max_bytes` are left. */
bool database_evict(sqlite3 *database, uint64_t max_bytes);
