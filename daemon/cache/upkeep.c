/* Listing, showing, verifying and pruning, for `gpufusectl cache`. */
#include "daemon/cache/database.h"

#include "proto/error.h"

bool cache_list(struct cache *cache, struct writer *reply, struct gpufuse_error *error) {
    sqlite3 *database = database_borrow(cache, error);
    if (!database)
        return false;
    writer_text(reply, "path", cache->path);
    sqlite3_stmt *rows = statement_create(
        database,
        "SELECT key, name, device, driver, options, bytes, build_ms, created, last_used, hits"
        "  FROM kernels ORDER BY last_used DESC, key",
        "");
    return database_return(database, statement_write_rows(rows, reply, "kernels") >= 0, error);
}

static bool show_kernel(sqlite3 *database, const char *prefix, struct writer *reply,
                        struct gpufuse_error *error) {
    sqlite3_stmt *rows = statement_create(
        database, "SELECT * FROM kernels WHERE key >= lower(?1) AND key < lower(?1) || '~'", "t",
        prefix);
    int status = sqlite3_step(rows);
    if (status == SQLITE_DONE)
        error_set(error, GPUFUSE_ERROR_NOT_FOUND, "no kernel's key starts with \"%s\"", prefix);
    bool found = status == SQLITE_ROW;
    if (found) {
        statement_write_row(rows, reply, "kernel");
        status = sqlite3_step(rows);
    }
    if (status == SQLITE_ROW)
        error_set(error, GPUFUSE_ERROR_INVALID, "several kernels' keys start with \"%s\"", prefix);
    sqlite3_finalize(rows);
    return found && status == SQLITE_DONE;
}

bool cache_show(struct cache *cache, const char *prefix, struct writer *reply,
                struct gpufuse_error *error) {
    static const char tunings[] =
        "SELECT * FROM tunings WHERE kernel >= lower(?1) AND kernel < lower(?1) || '~'";
    sqlite3 *database = database_borrow(cache, error);
    if (!database)
        return false;
    bool shown = show_kernel(database, prefix, reply, error) &&
                 statement_write_rows(statement_create(database, tunings, "t", prefix), reply,
                                      "tunings") >= 0;
    return database_return(database, shown, error);
}

static bool verify_structure(sqlite3 *database, struct gpufuse_error *error) {
    sqlite3_stmt *row = statement_create(
        database, "SELECT integrity_check = 'ok', integrity_check FROM pragma_integrity_check", "");
    bool read = sqlite3_step(row) == SQLITE_ROW;
    bool sound = read && sqlite3_column_int(row, 0);
    if (read && !sound)
        error_set(error, GPUFUSE_ERROR_SYSTEM, "the cache's file is damaged: %s",
                  sqlite3_column_text(row, 1));
    sqlite3_finalize(row);
    return sound;
}

static bool verify_binaries(sqlite3 *database, struct writer *reply) {
    sqlite3_stmt *rows = statement_create(
        database, "SELECT key, checksum = checksum(key, binary) FROM stored_kernels", "");
    uint64_t checked = 0;
    int status;
    writer_array(reply, "damaged");
    for (; (status = sqlite3_step(rows)) == SQLITE_ROW; checked++)
        if (!sqlite3_column_int(rows, 1))
            writer_text(reply, NULL, (const char *)sqlite3_column_text(rows, 0));
    writer_end(reply);
    writer_unsigned(reply, "checked", checked);
    sqlite3_finalize(rows);
    return status == SQLITE_DONE;
}

bool cache_verify(struct cache *cache, struct writer *reply, struct gpufuse_error *error) {
    sqlite3 *database = database_borrow(cache, error);
    if (!database)
        return false;
    bool verified = verify_structure(database, error) && verify_binaries(database, reply);
    return database_return(database, verified, error);
}

struct totals {
    int64_t kernels, bytes;
};

static bool totals_read(sqlite3 *database, struct totals *totals) {
    sqlite3_stmt *row = statement_create(database, "SELECT count(*), sum(bytes) FROM kernels", "");
    bool read = sqlite3_step(row) == SQLITE_ROW;
    if (read)
        *totals = (struct totals){sqlite3_column_int64(row, 0), sqlite3_column_int64(row, 1)};
    sqlite3_finalize(row);
    return read;
}

bool cache_prune(struct cache *cache, uint64_t max_bytes, uint64_t unused_seconds,
                 struct writer *reply, struct gpufuse_error *error) {
    static const char unused[] = "DELETE FROM stored_kernels"
                                 "  WHERE CAST(last_used AS INTEGER) <= " SQL_NOW " - ?";
    sqlite3 *database = database_borrow(cache, error);
    if (!database)
        return false;
    struct totals before, after;
    bool pruned =
        database_run(database, "BEGIN IMMEDIATE") && totals_read(database, &before) &&
        statement_finish(statement_create(database, unused, "r", (double)unused_seconds)) &&
        database_evict(database, max_bytes) && totals_read(database, &after) &&
        database_run(database, "COMMIT");
    if (pruned) {
        writer_signed(reply, "removed", before.kernels - after.kernels);
        writer_signed(reply, "freed_bytes", before.bytes - after.bytes);
    }
    return database_return(database, pruned, error);
}
