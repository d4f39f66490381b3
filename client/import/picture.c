/* Pictures, through stb: PNG and JPEG in, PNG out. A picture is u8, height x width x channels,
 * with the channels that its file has (a palette counts as the colours it stands for). */
#include "client/import/arrays.h"

#include "proto/dtype.h"
#include "proto/error.h"

#include <limits.h>
#include <stb_image.h>
#include <stb_image_write.h>

enum { MAX_CHANNELS = 4, MAX_WRITTEN_BYTES = 1 << 29 /* stb counts in int, and doubles buffers */ };

/* stb reads more formats than these two, but we offer only them. */
bool picture_recognise(struct bytes file) {
    return strncmp(file.data, "\x89PNG", 4) == 0 || strncmp(file.data, "\xff\xd8\xff", 3) == 0;
}

bool picture_decode(msgpack_zone *zone, struct bytes file, struct gpufuse_array *array,
                    struct gpufuse_error *error) {
    if (file.size > INT_MAX)
        return error_set(error, GPUFUSE_ERROR_LIMIT, "a picture's file may have at most 2 GiB");
    int width = 0;
    int height = 0;
    int channels = 0;
    stbi_uc *pixels = stbi_load_from_memory((const stbi_uc *)file.data, (int)file.size, &width,
                                            &height, &channels, 0);
    if (!pixels)
        return error_set(error, GPUFUSE_ERROR_INVALID, "cannot decode the picture (%s)",
                         stbi_failure_reason());
    if (!msgpack_zone_push_finalizer(zone, stbi_image_free, pixels)) {
        stbi_image_free(pixels);
        return error_out_of_memory(error);
    }
    *array = (struct gpufuse_array){
        .dtype = GPUFUSE_U8, .shape = {3, {height, width, channels}}, .data = pixels};
    return array_measure(array, error);
}

static void stream_append(void *stream, void *data, int size) {
    (void)fwrite(data, 1, (size_t)size, stream);
}

bool picture_save(const char *path, const struct gpufuse_array *array,
                  struct gpufuse_error *error) {
    const struct gpufuse_shape *shape = &array->shape;
    int64_t channels = shape->rank == 3 ? shape->dims[2] : 1;
    if (array->dtype != GPUFUSE_U8)
        return error_set(error, GPUFUSE_ERROR_INVALID, "a picture must be u8, not %s",
                         dtype_name(array->dtype));
    if (shape->rank < 2 || shape->rank > 3 || channels > MAX_CHANNELS || array->size == 0)
        return error_set(error, GPUFUSE_ERROR_INVALID,
                         "a picture must be height x width, or height x width x 1 to 4 channels, "
                         "and not empty");
    if (array->size > MAX_WRITTEN_BYTES)
        return error_set(error, GPUFUSE_ERROR_LIMIT, "a picture may have at most 512 MiB");

    FILE *stream = stream_create(path, error);
    if (!stream)
        return false;
    bool encoded = stbi_write_png_to_func(stream_append, stream, (int)shape->dims[1],
                                          (int)shape->dims[0], (int)channels, array->data, 0);
    return stream_finish(stream, error) && (encoded || error_out_of_memory(error));
}
