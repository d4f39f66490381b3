/* Saves an imported workload, with its constants in a safetensors file beside it. */
#include "client/import/constants.h"
#include "client/import/document.h"
#include "client/import/safetensors.h"
#include "proto/error.h"
#include "proto/message.h"

/* Points each extracted constant of `tree`, a copy of the import's own, at `file`. */
static bool tree_refer_to(const struct gpufuse_import *import, msgpack_zone *zone,
                          msgpack_object *tree, const char *file, struct gpufuse_error *error) {
    msgpack_object_array list = constants_list(tree);
    size_t next = 0;
    for (uint32_t i = 0; i < list.size && next < import->constant_count; i++) {
        const char *wanted = import->constants[next].name;
        if (!message_text_is(message_find(&list.ptr[i], "name"), wanted))
            continue;
        if (!tree_set_text(zone, &list.ptr[i], "file", file, error))
            return false;
        next++;
    }
    return true;
}

/* A line for each input, constant and operator: short enough to read, and kind to diff. */
static void member_write(FILE *stream, const char *key, const json_t *value) {
    json_t *name = json_string(key);
    (void)fputs("\n  ", stream);
    json_dumpf(name, stream, JSON_ENCODE_ANY);
    json_decref(name);
    (void)fputs(": ", stream);
    if (!json_is_object(json_array_get(value, 0))) {
        json_dumpf(value, stream, JSON_ENCODE_ANY);
        return;
    }
    for (size_t i = 0; i < json_array_size(value); i++) {
        (void)fputs(i == 0 ? "[\n    " : ",\n    ", stream);
        json_dumpf(json_array_get(value, i), stream, JSON_ENCODE_ANY);
    }
    (void)fputs("\n  ]", stream);
}

static bool tree_save_json(const msgpack_object *tree, const char *path,
                           struct gpufuse_error *error) {
    json_t *document = document_from_object(tree);
    if (!document)
        return error_set(error, GPUFUSE_ERROR_UNSUPPORTED,
                         "the workload holds a value that JSON cannot (a u64 of 2^63 or more, or "
                         "text that is not UTF-8); save it as .msgpack");
    FILE *stream = stream_create(path, error);
    if (stream) {
        const char *separator = "";
        (void)fputs("{", stream);
        for (void *at = json_object_iter(document); at; at = json_object_iter_next(document, at)) {
            (void)fputs(separator, stream);
            member_write(stream, json_object_iter_key(at), json_object_iter_value(at));
            separator = ",";
        }
        (void)fputs("\n}\n", stream);
    }
    json_decref(document);
    return stream && stream_finish(stream, error);
}

static int stream_write(void *stream, const char *data, size_t size) {
    return fwrite(data, 1, size, stream) == size ? 0 : -1;
}

static bool tree_save_msgpack(const msgpack_object *tree, const char *path,
                              struct gpufuse_error *error) {
    FILE *stream = stream_create(path, error);
    if (!stream)
        return false;
    msgpack_packer packer;
    msgpack_packer_init(&packer, stream, stream_write);
    msgpack_pack_object(&packer, *tree);
    return stream_finish(stream, error);
}

static bool import_save(const struct gpufuse_import *import, msgpack_zone *zone, const char *path,
                        struct gpufuse_error *error) {
    bool json = path_has_suffix(path, ".json");
    if (!json && !path_has_suffix(path, ".msgpack"))
        return error_set(error, GPUFUSE_ERROR_INVALID, "a workload is saved as .json or .msgpack");
    size_t size = strlen(path) + sizeof ".safetensors";
    char *weights = zone_allocate(zone, size, error);
    msgpack_object tree;
    if (!weights || !message_parse(import->wire.data, import->wire.size, zone, &tree, error))
        return false;
    (void)snprintf(weights, size, "%s.safetensors", path);
    const char *slash = strrchr(weights, '/');
    if (!tree_refer_to(import, zone, &tree, slash ? slash + 1 : weights, error))
        return false;
    if (import->constant_count > 0 &&
        !safetensors_save(weights, import->constants, import->constant_count, error))
        return error_prefix(error, "%s", weights);
    return (json ? tree_save_json : tree_save_msgpack)(&tree, path, error);
}

bool gpufuse_import_save(const struct gpufuse_import *import, const char *path,
                         struct gpufuse_error *error) {
    msgpack_zone *zone = msgpack_zone_new(MSGPACK_ZONE_CHUNK_SIZE);
    bool done = zone ? import_save(import, zone, path, error) : error_out_of_memory(error);
    msgpack_zone_free(zone);
    return done || error_prefix(error, "%s", path);
}
