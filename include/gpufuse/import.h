/* libgpufuse-import: files to and from workloads and arrays. It talks to no daemon.
 *
 * A function that fails returns NULL or false and fills in `error`, which may be NULL. Objects may
 * be read from any number of threads at once. The `free` functions accept NULL. */
#ifndef GPUFUSE_IMPORT_H
#define GPUFUSE_IMPORT_H

#include <gpufuse/types.h>
#include <stdbool.h>
#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Dense, row-major, little-endian elements on the host. Only the library makes these, and later
 * versions may append members. */
struct gpufuse_array {
    enum gpufuse_dtype dtype;
    struct gpufuse_shape shape;
    const void *data; /* never NULL; aligned for its type */
    size_t size;      /* in bytes */
};

/* Reads an NPY file (either order, either endianness; bf16 is the descriptor "<V2", as ml_dtypes
 * saves it), a PNG or JPEG picture (height x width x channels, upright by its EXIF orientation; u8,
 * or u16 from a PNG of 16 bits), or from a safetensors file the tensor called `name`. `name` may be
 * NULL if the file holds one array. */
GPUFUSE_API struct gpufuse_array *gpufuse_array_read(const char *path, const char *name,
                                                     struct gpufuse_error *error);
GPUFUSE_API void gpufuse_array_free(struct gpufuse_array *array);

/* Writes dense elements as a PNG picture if `path` ends in ".png" (u8; height x width, or height x
 * width x 1 to 4 channels), else as NPY. The suffix of another well-known format is refused. */
GPUFUSE_API bool gpufuse_array_write(const char *path, enum gpufuse_dtype dtype,
                                     const struct gpufuse_shape *shape, const void *data,
                                     struct gpufuse_error *error);

/* A workload in its wire form, and the elements of the constants that travel beside it. */
struct gpufuse_import;

/* Reads a .msgpack or .onnx file, or any other as JSON, and every file that it names. */
GPUFUSE_API struct gpufuse_import *gpufuse_import_file(const char *path,
                                                       struct gpufuse_error *error);

enum gpufuse_format { GPUFUSE_FORMAT_JSON, GPUFUSE_FORMAT_MSGPACK, GPUFUSE_FORMAT_ONNX };

/* The same from memory, which is not kept. Files that it names are relative to `directory`; if that
 * is NULL, naming one is an error. */
GPUFUSE_API struct gpufuse_import *gpufuse_import_memory(enum gpufuse_format format,
                                                         const void *bytes, size_t size,
                                                         const char *directory,
                                                         struct gpufuse_error *error);
GPUFUSE_API void gpufuse_import_free(struct gpufuse_import *import);

/* Sets the workload's "precision", such as "f16". The daemon checks the value. */
GPUFUSE_API bool gpufuse_import_set_precision(struct gpufuse_import *import, const char *precision,
                                              struct gpufuse_error *error);

/* The msgpack workload, ready to load. Valid until `import` is changed or freed. */
GPUFUSE_API const void *gpufuse_import_workload(const struct gpufuse_import *import, size_t *size);

/* The constants to bind by name when the workload is loaded, owned by `import`. A constant that
 * has neither data nor a file is not among them: the caller supplies it. */
GPUFUSE_API size_t gpufuse_import_constant_count(const struct gpufuse_import *import);
GPUFUSE_API const char *gpufuse_import_constant_name(const struct gpufuse_import *import,
                                                     size_t index);
GPUFUSE_API const struct gpufuse_array *gpufuse_import_constant(const struct gpufuse_import *import,
                                                                size_t index);

/* Saves the workload as .json or .msgpack. The constants above, if there are any, go to a file
 * named as `path` with ".safetensors" appended, to which the workload refers. */
GPUFUSE_API bool gpufuse_import_save(const struct gpufuse_import *import, const char *path,
                                     struct gpufuse_error *error);

#ifdef __cplusplus
}
#endif
#endif
