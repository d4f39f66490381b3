/* NPY files. Whatever is read must survive being written and read again. */
#include "client/import/npy.h"
#include "tests/fuzz/fuzz.h"

/* The bytes get an allocation of their own, so that reading past them is seen. */
static bool decode(msgpack_zone *zone, const void *data, size_t size, struct gpufuse_array *array) {
    struct gpufuse_error error = {0};
    struct bytes file = {calloc(size + 1, 1), size};
    require(file.data && msgpack_zone_push_finalizer(zone, free, file.data), "there is memory");
    memcpy(file.data, data, size);
    return npy_recognise(file) && explained(npy_decode(zone, file, array, &error), &error);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    msgpack_zone *zone = msgpack_zone_new(1);
    struct gpufuse_array array = {0}, again = {0};
    if (decode(zone, data, size, &array)) {
        check_array(&array);
        struct bytes saved;
        FILE *stream = open_memstream(&saved.data, &saved.size);
        npy_write(stream, &array);
        fclose(stream);
        require(decode(zone, saved.data, saved.size, &again) && again.dtype == array.dtype &&
                    again.shape.rank == array.shape.rank && again.size == array.size &&
                    memcmp(again.data, array.data, array.size) == 0,
                "an array is read back as it was written");
        free(saved.data);
    }
    msgpack_zone_free(zone);
    return 0;
}
