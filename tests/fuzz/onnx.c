/* ONNX models, translated. With no directory given, external data is refused and no file is read.
 */
#include "proto/message.h"
#include "tests/fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    struct gpufuse_error error = {0};
    struct gpufuse_import *import =
        gpufuse_import_memory(GPUFUSE_FORMAT_ONNX, data, size, NULL, &error);
    if (!explained(import != NULL, &error))
        return 0;
    for (size_t i = 0; i < gpufuse_import_constant_count(import); i++)
        check_array(gpufuse_import_constant(import, i));
    msgpack_zone *zone = msgpack_zone_new(MSGPACK_ZONE_CHUNK_SIZE);
    msgpack_object workload;
    const void *encoded = gpufuse_import_workload(import, &size);
    require(message_parse(encoded, size, zone, &workload, NULL) && message_find(&workload, "ops"),
            "a translation is a workload");
    msgpack_zone_free(zone);
    gpufuse_import_free(import);
    return 0;
}
