/* Pictures: PNG and JPEG in, PNG out. A picture is height x width x channels, upright as its EXIF
 * orientation has it, with the channels that its file has (a palette counts as the colours it
 * stands for). It is u8, or u16 from a PNG of 16 bits. */
#include "client/import/picture.h"

#include "proto/dtype.h"
#include "proto/error.h"

#include <libexif/exif-data.h>
#include <limits.h>
#include <png.h>
#include <stb_image.h>
#include <stb_image_write.h>

enum { MAX_CHANNELS = 4, MAX_WRITTEN_BYTES = 1 << 29 /* stb counts in int, and doubles buffers */ };

/* EXIF's orientations, as the way from the upright picture to the stored one. */
static const struct orientation {
    bool transposed, from_bottom, from_right;
} orientations[] = {
    [2] = {.from_right = true},
    [3] = {.from_bottom = true, .from_right = true},
    [4] = {.from_bottom = true},
    [5] = {.transposed = true},
    [6] = {.transposed = true, .from_bottom = true},
    [7] = {.transposed = true, .from_bottom = true, .from_right = true},
    [8] = {.transposed = true, .from_right = true},
};

/* From a JPEG file or its EXIF segment. 0 if the picture is upright already. */
static size_t orientation_find(const void *bytes, size_t size) {
    ExifData *exif = exif_data_new_from_data(bytes, (unsigned)size);
    if (!exif)
        return 0;
    const ExifEntry *entry = exif_content_get_entry(exif->ifd[EXIF_IFD_0], EXIF_TAG_ORIENTATION);
    bool found = entry && entry->format == EXIF_FORMAT_SHORT && entry->size >= sizeof(ExifShort);
    size_t number = found ? exif_get_short(entry->data, exif_data_get_byte_order(exif)) : 0;
    exif_data_unref(exif);
    return number > 1 && number < sizeof orientations / sizeof *orientations ? number : 0;
}

static bool picture_turn(msgpack_zone *zone, struct gpufuse_array *array, struct orientation way,
                         struct gpufuse_error *error) {
    int64_t *dims = array->shape.dims;
    size_t height = (size_t)dims[0], width = (size_t)dims[1], pixel = array->size / height / width;
    const char *stored = array->data;
    char *next = zone_allocate(zone, array->size, error);
    if (!next)
        return false;
    array->data = next;
    dims[0] = (int64_t)(way.transposed ? width : height);
    dims[1] = (int64_t)(way.transposed ? height : width);
    for (size_t y = 0; y < (size_t)dims[0]; y++) {
        for (size_t x = 0; x < (size_t)dims[1]; x++) {
            size_t row = way.transposed ? x : y, column = way.transposed ? y : x;
            row = way.from_bottom ? height - 1 - row : row;
            column = way.from_right ? width - 1 - column : column;
            next = mempcpy(next, stored + (row * width + column) * pixel, pixel);
        }
    }
    return true;
}

static bool decode_jpeg(msgpack_zone *zone, struct bytes file, struct gpufuse_array *array,
                        size_t *orientation, struct gpufuse_error *error) {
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
    *array = (struct gpufuse_array){.dtype = GPUFUSE_U8,
                                    .shape = {.rank = 3, .dims = {height, width, channels}},
                                    .data = pixels};
    *orientation = orientation_find(file.data, file.size);
    return array_measure(array, error);
}

static void on_png_error(png_struct *png, const char *message) {
    error_set(png_get_error_ptr(png), GPUFUSE_ERROR_INVALID, "cannot decode the picture (%s)",
              message);
    png_longjmp(png, 1);
}

static void on_png_warning(png_struct *png, const char *message) {
    (void)png, (void)message;
}

static void on_png_read(png_struct *png, png_byte *data, size_t size) {
    struct bytes *left = png_get_io_ptr(png);
    if (size > left->size)
        png_error(png, "the file is cut short");
    memcpy(data, left->data, size);
    left->data += size;
    left->size -= size;
}

static bool read_png(png_struct *png, png_info *info, msgpack_zone *zone,
                     struct gpufuse_array *array, size_t *orientation,
                     struct gpufuse_error *error) {
    png_read_info(png, info);
    png_set_expand(png);
    png_set_swap(png);
    int passes = png_set_interlace_handling(png);
    png_read_update_info(png, info);
    size_t height = png_get_image_height(png, info);
    *array = (struct gpufuse_array){
        .dtype = png_get_bit_depth(png, info) == 16 ? GPUFUSE_U16 : GPUFUSE_U8,
        .shape = {.rank = 3,
                  .dims = {(int64_t)height, png_get_image_width(png, info),
                           png_get_channels(png, info)}}};
    if (!array_measure(array, error))
        return false;
    if (array->size > INT_MAX)
        return error_set(error, GPUFUSE_ERROR_LIMIT, "a picture may have at most 2 GiB");
    png_byte *pixels = zone_allocate(zone, array->size, error);
    if (!pixels)
        return false;
    array->data = pixels;
    for (int pass = 0; pass < passes; pass++)
        for (size_t row = 0; row < height; row++)
            png_read_row(png, pixels + row * (array->size / height), NULL);
    png_read_end(png, info);

    static const char heading[] = "Exif\0"; /* which libexif expects, and PNG leaves out */
    png_uint_32 size = 0;
    png_byte *exif = NULL;
    if (!png_get_eXIf_1(png, info, &size, &exif))
        return true;
    char *segment = zone_allocate(zone, sizeof heading + size, error);
    if (!segment)
        return false;
    memcpy(mempcpy(segment, heading, sizeof heading), exif, size);
    *orientation = orientation_find(segment, sizeof heading + size);
    return true;
}

static bool try_read_png(png_struct *png, png_info *info, msgpack_zone *zone,
                         struct gpufuse_array *array, size_t *orientation,
                         struct gpufuse_error *error) {
    if (setjmp(png_jmpbuf(png)))
        return false;
    return read_png(png, info, zone, array, orientation, error);
}

static bool decode_png(msgpack_zone *zone, struct bytes file, struct gpufuse_array *array,
                       size_t *orientation, struct gpufuse_error *error) {
    png_struct *png =
        png_create_read_struct(PNG_LIBPNG_VER_STRING, error, on_png_error, on_png_warning);
    png_info *info = png_create_info_struct(png);
    png_set_read_fn(png, &file, on_png_read);
    png_set_user_limits(png, PNG_UINT_31_MAX >> 7,
                        PNG_UINT_31_MAX >> 7); /* the sides that stb takes */
    bool done = info ? try_read_png(png, info, zone, array, orientation, error)
                     : error_out_of_memory(error);
    png_destroy_read_struct(&png, &info, NULL);
    return done;
}

static bool is_png(struct bytes file) {
    return strncmp(file.data, "\x89PNG", 4) == 0;
}

bool picture_recognise(struct bytes file) {
    return is_png(file) || strncmp(file.data, "\xff\xd8\xff", 3) == 0;
}

bool picture_decode(msgpack_zone *zone, struct bytes file, struct gpufuse_array *array,
                    struct gpufuse_error *error) {
    if (file.size > INT_MAX)
        return error_set(error, GPUFUSE_ERROR_LIMIT, "a picture's file may have at most 2 GiB");
    size_t orientation = 0;
    return (is_png(file) ? decode_png : decode_jpeg)(zone, file, array, &orientation, error) &&
           (!orientation || picture_turn(zone, array, orientations[orientation], error));
}

static void stream_append(void *stream, void *data, int size) {
    (void)fwrite(data, 1, (size_t)size, stream);
}

bool picture_save(const char *path, const struct gpufuse_array *array,
                  struct gpufuse_error *error) {
    const struct gpufuse_shape *shape = &array->shape;
    int64_t channels = shape->rank == 3 ? shape->dims[2] : 1;
    if (array->dtype != GPUFUSE_U8)
        return error_set(error, GPUFUSE_ERROR_INVALID,
                         "a picture must be u8, not %s; write .npy instead",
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
