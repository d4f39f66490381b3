#include "daemon/cache/database.h"

#include "proto/error.h"

#include <stdarg.h>
#include <stdio.h>

#define APPLICATION_ID 0x67707566 /* "gpuf" */
#define OPERATOR_PATIENCE_MS 5000

/* Entry N takes a cache from version N to N + 1. Released entries never change. The large columns
 * come last, where reading the others does not have to pass over them. */
static const char *const migrations[] = {
    "CREATE TABLE stored_kernels ("
    "  key TEXT PRIMARY KEY NOT NULL, name TEXT NOT NULL, device TEXT NOT NULL,"
    "  driver TEXT NOT NULL, options TEXT NOT NULL, bytes INTEGER NOT NULL,"
    "  build_ms REAL NOT NULL, created INTEGER NOT NULL, last_used REAL NOT NULL,"
    "  hits INTEGER NOT NULL, checksum TEXT NOT NULL, source TEXT NOT NULL, binary BLOB NOT NULL);"
    "CREATE INDEX kernels_by_use ON stored_kernels (last_used, bytes);"
    "CREATE TABLE stored_tunings ("
    "  key TEXT PRIMARY KEY NOT NULL, family TEXT NOT NULL, kernel TEXT NOT NULL,"
    "  name TEXT NOT NULL, kind TEXT NOT NULL, device TEXT NOT NULL, driver TEXT NOT NULL,"
    "  level TEXT NOT NULL, schedule TEXT NOT NULL, bytes_moved INTEGER NOT NULL,"
    "  before_us REAL NOT NULL, after_us REAL NOT NULL, created INTEGER NOT NULL);"
    "CREATE INDEX tunings_by_family ON stored_tunings (family);"
    "CREATE INDEX tunings_by_kernel ON stored_tunings (kernel);"
    "CREATE TABLE stored_proofs ("
    "  key TEXT PRIMARY KEY NOT NULL, name TEXT NOT NULL, passed INTEGER NOT NULL);"
    "CREATE TRIGGER tunings_go_with_kernels AFTER DELETE ON stored_kernels"
    "  BEGIN DELETE FROM stored_tunings WHERE kernel = old.key; END;"
    "CREATE VIEW kernels AS SELECT key, name, device, driver, options, bytes, build_ms, created,"
    "  CAST(last_used AS INTEGER) AS last_used, hits, source FROM stored_kernels;"
    "CREATE VIEW tunings AS SELECT key, family, kernel, name, kind, device, driver, level,"
    "  schedule, bytes_moved, before_us, after_us, created FROM stored_tunings;",
};

#define SCHEMA_VERSION ((int64_t)(sizeof migrations / sizeof *migrations))

bool database_run(sqlite3 *database, const char *sql) {
    return sqlite3_exec(database, sql, NULL, NULL, NULL) == SQLITE_OK;
}

static int statement_bind(sqlite3_stmt *statement, int index, char type, va_list *values) {
    char text[KEY_TEXT_SIZE];
    switch (type) {
    case 'k':
        key_format(va_arg(*values, const struct key *), text);
        return sqlite3_bind_text(statement, index, text, -1, SQLITE_TRANSIENT);
    case 't':
        return sqlite3_bind_text(statement, index, va_arg(*values, const char *), -1, NULL);
    case 'i':
        return sqlite3_bind_int64(statement, index, va_arg(*values, int64_t));
    case 'r':
        return sqlite3_bind_double(statement, index, va_arg(*values, double));
    default: {
        const void *data = va_arg(*values, const void *);
        return sqlite3_bind_blob64(statement, index, data, va_arg(*values, size_t), NULL);
    }
    }
}

sqlite3_stmt *statement_create(sqlite3 *database, const char *sql, const char *types, ...) {
    sqlite3_stmt *statement;
    int status = sqlite3_prepare_v2(database, sql, -1, &statement, NULL);
    va_list values;
    va_start(values, types);
    for (int i = 0; status == SQLITE_OK && types[i]; i++)
        status = statement_bind(statement, i + 1, types[i], &values);
    va_end(values);
    if (status == SQLITE_OK)
        return statement;
    sqlite3_finalize(statement);
    return NULL;
}

bool statement_finish(sqlite3_stmt *statement) {
    bool done = statement && sqlite3_step(statement) == SQLITE_DONE;
    sqlite3_finalize(statement);
    return done;
}

void statement_write_row(sqlite3_stmt *statement, struct writer *writer, const char *key) {
    writer_map(writer, key);
    for (int i = 0; i < sqlite3_column_count(statement); i++) {
        const char *name = sqlite3_column_name(statement, i);
        int type = sqlite3_column_type(statement, i);
        if (type == SQLITE_INTEGER)
            writer_signed(writer, name, sqlite3_column_int64(statement, i));
        else if (type == SQLITE_FLOAT)
            writer_real(writer, name, sqlite3_column_double(statement, i));
        else if (type == SQLITE_BLOB)
            writer_binary(writer, name, sqlite3_column_blob(statement, i),
                          (size_t)sqlite3_column_bytes(statement, i));
        else
            writer_text(writer, name, (const char *)sqlite3_column_text(statement, i));
    }
    writer_end(writer);
}

int64_t statement_write_rows(sqlite3_stmt *statement, struct writer *writer, const char *key) {
    int64_t count = 0;
    int status;
    writer_array(writer, key);
    for (; (status = sqlite3_step(statement)) == SQLITE_ROW; count++)
        statement_write_row(statement, writer, NULL);
    writer_end(writer);
    sqlite3_finalize(statement);
    return status == SQLITE_DONE ? count : -1;
}

bool database_evict(sqlite3 *database, uint64_t max_bytes) {
    return statement_finish(statement_create(
        database,
        "DELETE FROM stored_kernels WHERE rowid IN (SELECT id FROM ("
        "  SELECT rowid AS id, sum(bytes) OVER (ORDER BY last_used DESC ROWS UNBOUNDED PRECEDING)"
        "  AS kept FROM stored_kernels) WHERE kept > ?)",
        "i", (int64_t)(max_bytes < INT64_MAX ? max_bytes : INT64_MAX)));
}

/* It covers the key too, so a whole binary is still refused under another kernel's name. */
static void checksum_function(sqlite3_context *context, int count, sqlite3_value **values) {
    struct hasher hasher;
    hasher_start(&hasher, "binary");
    for (int i = 0; i < count; i++) {
        const void *data = sqlite3_value_blob(values[i]);
        hasher_add(&hasher, data, data ? (size_t)sqlite3_value_bytes(values[i]) : 0);
    }
    struct key sum = hasher_finish(&hasher);
    char text[KEY_TEXT_SIZE];
    sqlite3_result_text(context, key_format(&sum, text), -1, SQLITE_TRANSIENT);
}

/* Fails with `error` unset if SQLite does. */
static bool schema_read_version(sqlite3 *database, int64_t *version, struct gpufuse_error *error) {
    sqlite3_stmt *row = statement_create(database,
                                         "SELECT user_version, application_id,"
                                         "  (SELECT count(*) FROM sqlite_master)"
                                         "  FROM pragma_user_version, pragma_application_id",
                                         "");
    bool read = sqlite3_step(row) == SQLITE_ROW;
    bool empty = read && sqlite3_column_int(row, 2) == 0;
    bool ours = read && sqlite3_column_int(row, 1) == APPLICATION_ID;
    *version = ours ? sqlite3_column_int64(row, 0) : 0;
    sqlite3_finalize(row);
    if (read && ((!ours && !empty) || *version < 0))
        return error_set(error, GPUFUSE_ERROR_SYSTEM, "it is another program's database");
    if (*version > SCHEMA_VERSION)
        return error_set(error, GPUFUSE_ERROR_UNSUPPORTED,
                         "a newer release made it (schema %d; this release has %d)", (int)*version,
                         (int)SCHEMA_VERSION);
    return read;
}

static bool schema_update(sqlite3 *database, struct gpufuse_error *error) {
    int64_t version;
    if (!schema_read_version(database, &version, error))
        return false;
    if (version == SCHEMA_VERSION)
        return true;
    /* Another daemon may have got there between the first look and the lock. */
    if (!database_run(database, "PRAGMA auto_vacuum = FULL; PRAGMA journal_mode = WAL;"
                                "BEGIN IMMEDIATE") ||
        !schema_read_version(database, &version, error))
        return false;
    for (; version < SCHEMA_VERSION; version++)
        if (!database_run(database, migrations[version]))
            return false;
    char stamp[96];
    snprintf(stamp, sizeof stamp, "PRAGMA application_id = %d; PRAGMA user_version = %d; COMMIT",
             APPLICATION_ID, (int)SCHEMA_VERSION);
    return database_run(database, stamp);
}

enum opening database_open(const char *path, int patience_ms, sqlite3 **database,
                           struct gpufuse_error *error) {
    error->code = GPUFUSE_OK;
    int flags = SQLITE_OPEN_READWRITE | SQLITE_OPEN_CREATE | SQLITE_OPEN_NOMUTEX;
    if (sqlite3_open_v2(path, database, flags, NULL) == SQLITE_OK &&
        sqlite3_busy_timeout(*database, patience_ms) == SQLITE_OK &&
        sqlite3_create_function(*database, "checksum", 2, SQLITE_UTF8 | SQLITE_DETERMINISTIC, NULL,
                                checksum_function, NULL, NULL) == SQLITE_OK &&
        schema_update(*database, error) && database_run(*database, "PRAGMA synchronous = NORMAL"))
        return OPENING_DONE;
    int status = sqlite3_errcode(*database);
    if (error->code == GPUFUSE_OK)
        error_set(error, GPUFUSE_ERROR_SYSTEM, "%s", sqlite3_errmsg(*database));
    sqlite3_close(*database);
    *database = NULL;
    return status == SQLITE_CORRUPT || status == SQLITE_NOTADB ? OPENING_DAMAGED : OPENING_FAILED;
}

sqlite3 *database_borrow(const struct cache *cache, struct gpufuse_error *error) {
    sqlite3 *database;
    if (database_open(cache->path, OPERATOR_PATIENCE_MS, &database, error) != OPENING_DONE)
        error_prefix(error, "cannot use the cache %s", cache->path);
    return database;
}

bool database_return(sqlite3 *database, bool succeeded, struct gpufuse_error *error) {
    if (!succeeded && error->code == GPUFUSE_OK)
        error_set(error, GPUFUSE_ERROR_SYSTEM, "the cache failed: %s", sqlite3_errmsg(database));
    sqlite3_close(database);
    return succeeded;
}
