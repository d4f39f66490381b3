/* Safetensors files. The reader takes a path, since it reads only the tensor that is asked for. */
#include "client/import/safetensors.h"
#include "tests/fuzz/fuzz.h"

#include <sys/mman.h>
#include <unistd.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static const char *const names[] = {NULL, "a", "b"};
    int file = memfd_create("input", 0);
    require(write(file, data, size) == (ssize_t)size, "the input is written");
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", file);
    struct safetensors_reader reader = {.zone = msgpack_zone_new(1)};
    for (size_t i = 0; i < sizeof names / sizeof *names; i++) {
        struct gpufuse_error error = {0};
        struct gpufuse_array array = {0};
        if (explained(safetensors_read(&reader, path, names[i], &array, &error), &error))
            check_array(&array);
    }
    safetensors_close(&reader);
    msgpack_zone_free(reader.zone);
    close(file);
    return 0;
}
