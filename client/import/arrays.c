/* Chooses the format of an array's file. NPY files and pictures are known by their first bytes,
 * whatever they are called; safetensors has no signature, so it is known by its suffix. */
#include "client/import/arrays.h"

#include "client/import/npy.h"
#include "client/import/picture.h"
#include "proto/error.h"

struct owned_array {
    struct gpufuse_array array; /* first, so that the two pointers convert */
    msgpack_zone zone;
};

bool array_read(struct safetensors_reader *reader, const char *path, const char *name,
                struct gpufuse_array *array, struct gpufuse_error *error) {
    *array = (struct gpufuse_array){0};
    if (path_has_suffix(path, ".safetensors"))
        return safetensors_read(reader, path, name, array, error);
    struct bytes file;
    if (!bytes_read(reader->zone, path, &file, error))
        return false;
    if (npy_recognise(file))
        return npy_decode(reader->zone, file, array, error);
    if (picture_recognise(file))
        return picture_decode(reader->zone, file, array, error);
    return error_set(error, GPUFUSE_ERROR_INVALID,
                     "expected an NPY, PNG or JPEG file, or one named *.safetensors");
}

struct gpufuse_array *gpufuse_array_read(const char *path, const char *name,
                                         struct gpufuse_error *error) {
    struct owned_array *owned = malloc(sizeof *owned);
    if (!owned || !msgpack_zone_init(&owned->zone, MSGPACK_ZONE_CHUNK_SIZE)) {
        free(owned);
        error_out_of_memory(error);
        return NULL;
    }
    struct safetensors_reader reader = {.zone = &owned->zone};
    bool done = array_read(&reader, path, name, &owned->array, error);
    safetensors_close(&reader);
    if (done)
        return &owned->array;
    gpufuse_array_free(&owned->array);
    error_prefix(error, "%s", path);
    return NULL;
}

void gpufuse_array_free(struct gpufuse_array *array) {
    if (array)
        msgpack_zone_destroy(&((struct owned_array *)array)->zone);
    free(array);
}

/* Whoever opened an NPY file of such a name would be misled. */
static bool path_names_other_format(const char *path) {
    static const char *const suffixes[] = {
        ".jpg",  ".jpeg",    ".jxl", ".jp2",         ".tif",  ".tiff", ".bmp", ".gif",  ".webp",
        ".avif", ".heic",    ".tga", ".exr",         ".hdr",  ".pbm",  ".pgm", ".ppm",  ".pnm",
        ".pfm",  ".svg",     ".pdf", ".wav",         ".csv",  ".tsv",  ".txt", ".json", ".msgpack",
        ".xlsx", ".parquet", ".npz", ".safetensors", ".pt",   ".pth",  ".pkl", ".pb",   ".onnx",
        ".h5",   ".hdf5",    ".mat", ".nc",          ".fits", ".raw",  ".gz",  ".zip"};
    for (size_t i = 0; i < sizeof suffixes / sizeof *suffixes; i++)
        if (path_has_suffix(path, suffixes[i]))
            return true;
    return false;
}

static bool array_save(const char *path, const struct gpufuse_array *array,
                       struct gpufuse_error *error) {
    if (path_has_suffix(path, ".png"))
        return picture_save(path, array, error);
    if (path_names_other_format(path))
        return error_set(error, GPUFUSE_ERROR_UNSUPPORTED, "arrays are written as .npy or .png");
    FILE *stream = stream_create(path, error);
    if (!stream)
        return false;
    npy_write(stream, array);
    return stream_finish(stream, error);
}

bool gpufuse_array_write(const char *path, enum gpufuse_dtype dtype,
                         const struct gpufuse_shape *shape, const void *data,
                         struct gpufuse_error *error) {
    struct gpufuse_array array = {.dtype = dtype, .shape = *shape, .data = data ? data : ""};
    return (array_measure(&array, error) && array_save(path, &array, error)) ||
           error_prefix(error, "%s", path);
}
