/* A bundle carries one device's and driver's part of a cache to other machines. It is a msgpack map
 * whose lists hold rows, by column name: see docs/cache.md. It is imported whole or not at all. */
#include "daemon/cache/database.h"

#include "proto/error.h"
#include "proto/message.h"

#include <string.h>

#define BUNDLE_FORMAT "gpufuse-bundle"
#define BUNDLE_VERSION 1

static const struct {
    const char *list, *select, *insert;
} parts[] = {
    {"kernels",
     "SELECT key, name, options, build_ms, created, checksum, source, binary FROM stored_kernels"
     "  WHERE device = ? AND driver = ? AND checksum = checksum(key, binary)",
     "REPLACE INTO stored_kernels (device, driver, key, name, options, build_ms, created, checksum,"
     "  source, binary, bytes, last_used, hits)"
     "  SELECT ?, ?, :key, :name, :options, :build_ms, :created, :checksum, :source, :binary,"
     "  length(:source) + length(:binary), " SQL_NOW ", 0"
     "  WHERE :checksum = checksum(:key, :binary)"},
    {"tunings",
     "SELECT key, family, kernel, name, kind, level, schedule, bytes_moved, before_us, after_us,"
     "  created FROM stored_tunings WHERE device = ? AND driver = ?",
     "REPLACE INTO stored_tunings (device, driver, key, family, kernel, name, kind, level,"
     "  schedule, bytes_moved, before_us, after_us, created)"
     "  VALUES (?, ?, :key, :family, :kernel, :name, :kind, :level, :schedule, :bytes_moved,"
     "  :before_us, :after_us, :created)"},
};

#define PART_COUNT (sizeof parts / sizeof *parts)

bool cache_export(struct cache *cache, struct writer *bundle, struct writer *reply,
                  struct gpufuse_error *error) {
    sqlite3 *database = database_borrow(cache, error);
    if (!database)
        return false;
    writer_map(bundle, NULL);
    writer_text(bundle, "format", BUNDLE_FORMAT);
    writer_unsigned(bundle, "version", BUNDLE_VERSION);
    writer_text(bundle, "device", cache->device);
    writer_text(bundle, "driver", cache->driver);
    bool read = database_run(database, "BEGIN");
    for (size_t i = 0; read && i < PART_COUNT; i++) {
        sqlite3_stmt *rows =
            statement_create(database, parts[i].select, "tt", cache->device, cache->driver);
        int64_t count = statement_write_rows(rows, bundle, parts[i].list);
        writer_signed(reply, parts[i].list, count);
        read = count >= 0;
    }
    return database_return(database, read && writer_finish(bundle, error), error);
}

static bool bundle_check(const struct cache *cache, const msgpack_object *bundle,
                         struct gpufuse_error *error) {
    uint64_t version;
    char device[512], driver[512];
    const msgpack_object *format = message_find(bundle, "format");
    if (!format || !message_text_is(format, BUNDLE_FORMAT))
        return error_set(error, GPUFUSE_ERROR_INVALID, "that is not a cache bundle");
    if (!message_unsigned(bundle, "version", FIELD_REQUIRED, &version, error))
        return false;
    if (version > BUNDLE_VERSION)
        return error_set(error, GPUFUSE_ERROR_UNSUPPORTED, "a newer release made the bundle");
    if (!message_text(bundle, "device", FIELD_REQUIRED, device, sizeof device, error) ||
        !message_text(bundle, "driver", FIELD_REQUIRED, driver, sizeof driver, error))
        return false;
    if (strcmp(device, cache->device) != 0 || strcmp(driver, cache->driver) != 0)
        return error_set(error, GPUFUSE_ERROR_UNSUPPORTED,
                         "the bundle is for %s (%s), but this daemon has %s (%s)", device, driver,
                         cache->device, cache->driver);
    return true;
}

static int column_bind(sqlite3_stmt *statement, int index, const msgpack_object *value) {
    switch (value ? value->type : MSGPACK_OBJECT_NIL) {
    case MSGPACK_OBJECT_POSITIVE_INTEGER:
        return sqlite3_bind_int64(statement, index, value->via.i64);
    case MSGPACK_OBJECT_FLOAT32:
    case MSGPACK_OBJECT_FLOAT64:
        return sqlite3_bind_double(statement, index, value->via.f64);
    case MSGPACK_OBJECT_STR:
        return sqlite3_bind_text64(statement, index, value->via.str.ptr, value->via.str.size, NULL,
                                   SQLITE_UTF8);
    case MSGPACK_OBJECT_BIN:
        return sqlite3_bind_blob64(statement, index, value->via.bin.ptr, value->via.bin.size, NULL);
    default:
        return SQLITE_MISMATCH;
    }
}

static bool row_insert(sqlite3_stmt *insert, const msgpack_object *row,
                       struct gpufuse_error *error) {
    bool bound = sqlite3_reset(insert) == SQLITE_OK;
    for (int i = 3; bound && i <= sqlite3_bind_parameter_count(insert); i++) {
        const char *column = sqlite3_bind_parameter_name(insert, i) + 1;
        bound = column_bind(insert, i, message_find(row, column)) == SQLITE_OK;
    }
    if (bound && sqlite3_step(insert) != SQLITE_DONE)
        return false;
    if (!bound || sqlite3_changes(sqlite3_db_handle(insert)) == 0)
        return error_set(error, GPUFUSE_ERROR_INVALID, "the bundle is damaged");
    return true;
}

static bool bundle_insert(const struct cache *cache, sqlite3 *database,
                          const msgpack_object *bundle, struct writer *reply,
                          struct gpufuse_error *error) {
    bool inserted = database_run(database, "BEGIN IMMEDIATE");
    for (size_t i = 0; inserted && i < PART_COUNT; i++) {
        msgpack_object_array rows;
        if (!message_array(bundle, parts[i].list, FIELD_REQUIRED, &rows, error))
            return false;
        sqlite3_stmt *insert =
            statement_create(database, parts[i].insert, "tt", cache->device, cache->driver);
        inserted = insert != NULL;
        for (size_t row = 0; inserted && row < rows.size; row++)
            inserted = row_insert(insert, &rows.ptr[row], error);
        sqlite3_finalize(insert);
        writer_unsigned(reply, parts[i].list, rows.size);
    }
    return inserted && database_evict(database, cache->settings->cache_size) &&
           database_run(database, "COMMIT");
}

bool cache_import(struct cache *cache, const void *bundle, size_t size, struct writer *reply,
                  struct gpufuse_error *error) {
    msgpack_zone zone;
    if (!msgpack_zone_init(&zone, MSGPACK_ZONE_CHUNK_SIZE))
        return error_out_of_memory(error);
    msgpack_object map;
    sqlite3 *database = NULL;
    if (!message_parse(bundle, size, &zone, &map, error))
        error_prefix(error, "that is not a whole cache bundle");
    else if (bundle_check(cache, &map, error))
        database = database_borrow(cache, error);
    bool imported =
        database &&
        database_return(database, bundle_insert(cache, database, &map, reply, error), error);
    msgpack_zone_destroy(&zone);
    return imported;
}
