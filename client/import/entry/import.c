/* Reads a workload of any format into one tree. Importing only translates: whether the workload
 * makes sense is for the daemon to say, so that every client gets the same errors. */
#include "client/import/constants.h"
#include "client/import/document.h"
#include "client/import/entry/decoded.h"
#include "client/import/onnx/model.h"
#include "proto/error.h"
#include "proto/message.h"

#include <libgen.h>

static bool import_json(struct gpufuse_import *import, struct bytes file,
                        struct gpufuse_error *error) {
    json_t *document = document_parse(file.data, file.size, error);
    bool done = document && document_to_object(&import->zone, document, &import->tree, error);
    json_decref(document);
    return done;
}

static bool import_msgpack(struct gpufuse_import *import, struct bytes file,
                           struct gpufuse_error *error) {
    return message_parse(file.data, file.size, &import->zone, &import->tree, error);
}

static bool import_pack(struct gpufuse_import *import, struct gpufuse_error *error) {
    msgpack_packer packer;
    msgpack_packer_init(&packer, &import->wire, msgpack_sbuffer_write);
    msgpack_sbuffer_clear(&import->wire);
    return msgpack_pack_object(&packer, import->tree) == 0 || error_out_of_memory(error);
}

static bool import_translate(struct gpufuse_import *import, enum gpufuse_format format,
                             struct bytes file, struct onnx_origin origin,
                             struct gpufuse_error *error) {
    if (text_starts_with(file.data, file.size, "version https://git-lfs."))
        return error_set(error, GPUFUSE_ERROR_INVALID,
                         "it is only a Git LFS pointer; fetch the file with `git lfs pull`");
    if (format == GPUFUSE_FORMAT_ONNX)
        return onnx_import(import, file, origin, error);
    if (format != GPUFUSE_FORMAT_JSON && format != GPUFUSE_FORMAT_MSGPACK)
        return error_set(error, GPUFUSE_ERROR_UNSUPPORTED, "there is no format %d", (int)format);
    if (!(format == GPUFUSE_FORMAT_JSON ? import_json : import_msgpack)(import, file, error))
        return false;
    if (import->tree.type != MSGPACK_OBJECT_MAP)
        return error_set(error, GPUFUSE_ERROR_INVALID,
                         "a workload is a map of \"version\", \"inputs\", \"ops\" and \"outputs\"");
    return constants_extract(import, origin.directory, error);
}

static struct gpufuse_import *import_new(struct gpufuse_error *error) {
    struct gpufuse_import *import = calloc(1, sizeof *import);
    if (import && msgpack_zone_init(&import->zone, MSGPACK_ZONE_CHUNK_SIZE))
        return import;
    free(import);
    error_out_of_memory(error);
    return NULL;
}

void gpufuse_import_free(struct gpufuse_import *import) {
    if (!import)
        return;
    msgpack_sbuffer_destroy(&import->wire);
    msgpack_zone_destroy(&import->zone);
    free(import);
}

struct gpufuse_import *gpufuse_import_memory(enum gpufuse_format format, const void *bytes,
                                             size_t size, const char *directory,
                                             struct gpufuse_error *error) {
    struct gpufuse_import *import = import_new(error);
    if (!import)
        return NULL;
    struct bytes file = {.data = zone_copy_text(&import->zone, size ? bytes : "", size, error),
                         .size = size};
    if (file.data &&
        import_translate(import, format, file, (struct onnx_origin){.directory = directory},
                         error) &&
        import_pack(import, error))
        return import;
    gpufuse_import_free(import);
    return NULL;
}

struct gpufuse_import *import_decoded(const Onnx__ModelProto *model, struct gpufuse_error *error) {
    struct gpufuse_import *import = import_new(error);
    if (import && onnx_model_translate(import, model, (struct onnx_origin){0}, error) &&
        import_pack(import, error))
        return import;
    gpufuse_import_free(import);
    return NULL;
}

static bool import_read(struct gpufuse_import *import, const char *path,
                        struct gpufuse_error *error) {
    struct bytes file;
    char *copy = zone_copy_text(&import->zone, path, strlen(path), error);
    if (!copy || !bytes_read(&import->zone, path, &file, error))
        return false;
    enum gpufuse_format format = GPUFUSE_FORMAT_JSON;
    if (path_has_suffix(path, ".onnx"))
        format = GPUFUSE_FORMAT_ONNX;
    if (path_has_suffix(path, ".msgpack"))
        format = GPUFUSE_FORMAT_MSGPACK;
    return import_translate(import, format, file,
                            (struct onnx_origin){.directory = dirname(copy), .path = path},
                            error) &&
           import_pack(import, error);
}

struct gpufuse_import *gpufuse_import_file(const char *path, struct gpufuse_error *error) {
    struct gpufuse_import *import = import_new(error);
    if (import && import_read(import, path, error))
        return import;
    gpufuse_import_free(import);
    error_prefix(error, "%s", path);
    return NULL;
}

bool gpufuse_import_set_precision(struct gpufuse_import *import, const char *precision,
                                  struct gpufuse_error *error) {
    return tree_set_text(&import->zone, &import->tree, "precision", precision, error) &&
           import_pack(import, error);
}

const void *gpufuse_import_workload(const struct gpufuse_import *import, size_t *size) {
    *size = import->wire.size;
    return import->wire.data;
}

size_t gpufuse_import_constant_count(const struct gpufuse_import *import) {
    return import->constant_count;
}

const char *gpufuse_import_constant_name(const struct gpufuse_import *import, size_t index) {
    return index < import->constant_count ? import->constants[index].name : NULL;
}

const struct gpufuse_array *gpufuse_import_constant(const struct gpufuse_import *import,
                                                    size_t index) {
    return index < import->constant_count ? &import->constants[index].array : NULL;
}
