/* A stream of bytes through a real socket, cut into frames, and each frame read as a request with
 * every getter. The first byte sets how much arrives at a time, and whether descriptors do. */
#include "proto/channel.h"
#include "proto/message.h"
#include "tests/fuzz/fuzz.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <unistd.h>

enum { MAX_BODY_BYTES = 1 << 16 };

static void read_binding(const msgpack_object *binding) {
    struct gpufuse_error error = {0};
    struct view view = {.dtype = GPUFUSE_F32, .shape = {2, {16, 16}}};
    struct extent extent;
    uint64_t handle;
    if (explained(view_read_handle(binding, &handle, &error) && view_read(binding, &view, &error) &&
                      view_check(&view, 1024, &extent, &error),
                  &error))
        require(extent.begin <= extent.end && extent.end <= 1024, "a view lies in its tensor");
}

static void read_fields(const msgpack_object *request) {
    struct gpufuse_error error;
    struct gpufuse_shape shape = {0};
    enum gpufuse_dtype dtype = GPUFUSE_U8;
    msgpack_object_array bindings = {0};
    msgpack_object_bin binary;
    uint64_t number;
    char label[64];
    message_check(request, FIELDS("type", "id", "label", "dtype", "shape", "inputs"), &error);
    message_unsigned(request, "id", FIELD_REQUIRED, &number, &error);
    message_text(request, "label", FIELD_OPTIONAL, label, sizeof label, &error);
    message_binary(request, "workload", FIELD_OPTIONAL, &binary, &error);
    if (message_dtype(request, "dtype", FIELD_OPTIONAL, &dtype, &error) &&
        message_shape(request, "shape", FIELD_OPTIONAL, &shape, &error))
        view_dense_bytes(dtype, &shape, &number, &error);
    message_array(request, "inputs", FIELD_OPTIONAL, &bindings, &error);
    for (uint32_t i = 0; i < bindings.size; i++)
        read_binding(&bindings.ptr[i]);
}

static void read_frame(const struct frame *frame) {
    struct gpufuse_error error = {0};
    msgpack_object request;
    msgpack_zone *zone = msgpack_zone_new(MSGPACK_ZONE_CHUNK_SIZE);
    require(frame->size <= MAX_BODY_BYTES, "a frame is within the limit");
    require(frame->descriptor < 0 || close(frame->descriptor) == 0, "a descriptor is open");
    if (explained(message_parse(frame->body, frame->size, zone, &request, &error), &error))
        read_fields(&request);
    msgpack_zone_free(zone);
}

static void send_piece(int socket, const uint8_t *data, size_t size, bool with_descriptor) {
    struct channel sender;
    channel_open(&sender, socket, 0);
    buffer_append(&sender.output, data, size); /* raw bytes, in place of a frame */
    sender.departing = with_descriptor ? STDERR_FILENO : -1;
    require(channel_flush(&sender, NULL) == CHANNEL_DONE, "a small piece fits the socket");
    buffer_free(&sender.output);
}

static int count_descriptors(void) {
    int count = 0;
    for (int descriptor = 0; descriptor < 16; descriptor++)
        count += fcntl(descriptor, F_GETFD) >= 0;
    return count;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    int ends[2], open_before = count_descriptors();
    if (size == 0 || socketpair(AF_UNIX, SOCK_STREAM, 0, ends) < 0)
        return 0;
    struct channel channel;
    struct gpufuse_error error = {0};
    channel_open(&channel, ends[0], MAX_BODY_BYTES);
    size_t piece = 1 + (data[0] & 127) * 8;
    enum channel_status status = CHANNEL_AGAIN;
    for (size_t at = 1; at < size && status == CHANNEL_AGAIN; at += piece) {
        send_piece(ends[1], data + at, size - at < piece ? size - at : piece, data[0] & 128);
        status = channel_receive(&channel, false, &error);
        struct frame frame;
        while (status == CHANNEL_DONE &&
               (status = channel_next(&channel, &frame, &error)) == CHANNEL_DONE)
            read_frame(&frame);
    }
    explained(status != CHANNEL_FAILED, &error);
    channel_close(&channel);
    close(ends[1]);
    require(count_descriptors() == open_before, "no descriptor is left open");
    return 0;
}
