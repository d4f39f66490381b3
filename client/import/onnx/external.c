#include "client/import/onnx/external.h"

#include "proto/error.h"

#include <libgen.h>
#include <limits.h>

static bool path_is_under(const char *path, const char *directory) {
    size_t length = strlen(directory);
    return strncmp(path, directory, length) == 0 && (path[length] == '/' || length == 1);
}

/* Whether `path` is within a folder "blobs" of `directory`, or of one of the folders above that. */
static bool path_is_in_blobs(const char *path, const char *directory) {
    for (const char *at = strstr(path, "/blobs/"); at; at = strstr(at + 1, "/blobs/")) {
        size_t length = (size_t)(at - path);
        if (strncmp(path, directory, length) == 0 &&
            (!directory[length] || directory[length] == '/'))
            return true;
    }
    return false;
}

/* Judged with links followed. A download cache keeps a model and its data as links: into one
 * folder, or into the "blobs" of the repository and those that all repositories share. */
static bool path_is_beside_model(const char *resolved, const char *location,
                                 struct onnx_origin origin) {
    char directory[PATH_MAX], model[PATH_MAX];
    if (location[0] == '/' || !realpath(origin.directory, directory))
        return false;
    if (path_is_under(resolved, directory))
        return true;
    if (!origin.path || !realpath(origin.path, model))
        return false;
    bool is_cached = path_is_in_blobs(model, directory) && !path_is_under(model, directory);
    return (is_cached && !strstr(location, "../") && path_is_in_blobs(resolved, directory)) ||
           path_is_under(resolved, dirname(model));
}

void *onnx_external_read(msgpack_zone *zone, struct onnx_origin origin, const char *location,
                         uint64_t offset, uint64_t size, struct gpufuse_error *error) {
    const char *path = path_resolve(zone, origin.directory, location, error);
    char resolved[PATH_MAX];
    if (!path)
        return NULL;
    if (!realpath(path, resolved))
        error_from_errno(error, "cannot find it");
    else if (!path_is_beside_model(resolved, location, origin))
        error_set(error, GPUFUSE_ERROR_INVALID,
                  "it must be a relative path that stays in the model's folder");
    else
        return bytes_read_range(zone, resolved, offset, size, error);
    return NULL;
}
