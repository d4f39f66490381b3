#include "proto/channel.h"

#include "proto/error.h"

#include <endian.h>
#include <errno.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

enum { FLAG_DESCRIPTOR = 1, READ_BYTES = 8192 };

struct header {
    uint32_t size, flags;
};

union control {
    struct cmsghdr align;
    char bytes[CMSG_SPACE(sizeof(int))];
};

void channel_open(struct channel *channel, int socket, size_t max_body_bytes) {
    *channel =
        (struct channel){.socket = socket, .max_body_bytes = max_body_bytes, .departing = -1};
}

void channel_close(struct channel *channel) {
    for (int i = 0; i < channel->arrived_count; i++)
        if (channel->arrived[i] >= 0)
            close(channel->arrived[i]);
    if (channel->socket >= 0)
        close(channel->socket);
    buffer_free(&channel->input);
    buffer_free(&channel->output);
    channel_open(channel, -1, channel->max_body_bytes);
}

/* Forgets the first `*done` bytes, once they outnumber those that would have to move. */
static void drop_front(struct buffer *buffer, size_t *done) {
    size_t left = buffer->size - *done;
    if (*done < left)
        return;
    if (left == 0)
        buffer_clear(buffer);
    else
        memmove(buffer->data, buffer->data + *done, left);
    buffer->size = left;
    *done = 0;
}

static enum channel_status status_from_errno(const char *action, struct gpufuse_error *error) {
    if (errno == EAGAIN || errno == EINTR)
        return CHANNEL_AGAIN;
    if (errno == EPIPE || errno == ECONNRESET)
        return CHANNEL_CLOSED;
    error_from_errno(error, "cannot %s the socket", action);
    return CHANNEL_FAILED;
}

static bool keep_descriptor(struct channel *channel, int descriptor) {
    if (channel->arrived_count < CHANNEL_MAX_DESCRIPTORS) {
        channel->arrived[channel->arrived_count++] = descriptor;
        return true;
    }
    if (descriptor >= 0)
        close(descriptor);
    return false;
}

/* A descriptor that the kernel dropped for want of room keeps its place in the line, as -1. */
static bool keep_descriptors(struct channel *channel, struct msghdr *message) {
    const struct cmsghdr *control = CMSG_FIRSTHDR(message);
    if (!control || control->cmsg_level != SOL_SOCKET || control->cmsg_type != SCM_RIGHTS)
        return !(message->msg_flags & MSG_CTRUNC) || keep_descriptor(channel, -1);
    size_t count = (control->cmsg_len - CMSG_LEN(0)) / sizeof(int);
    bool kept = count == 1;
    for (size_t i = 0; i < count; i++) {
        int descriptor;
        memcpy(&descriptor, CMSG_DATA(control) + i * sizeof descriptor, sizeof descriptor);
        kept &= keep_descriptor(channel, descriptor);
    }
    return kept;
}

enum channel_status channel_receive(struct channel *channel, bool block,
                                    struct gpufuse_error *error) {
    struct buffer *input = &channel->input;
    drop_front(input, &channel->consumed);
    if (!buffer_reserve(input, READ_BYTES)) {
        error_out_of_memory(error);
        return CHANNEL_FAILED;
    }
    union control control;
    struct iovec space = {.iov_base = input->data + input->size,
                          .iov_len = input->capacity - input->size};
    struct msghdr message = {.msg_iov = &space,
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = sizeof control};
    ssize_t size =
        recvmsg(channel->socket, &message, MSG_CMSG_CLOEXEC | (block ? 0 : MSG_DONTWAIT));
    if (size < 0)
        return status_from_errno("read", error);
    if (!keep_descriptors(channel, &message)) {
        error_set(error, GPUFUSE_ERROR_INVALID, "more descriptors arrived than frames announced");
        return CHANNEL_FAILED;
    }
    input->size += (size_t)size;
    return size > 0 ? CHANNEL_DONE : CHANNEL_CLOSED;
}

static bool check_header(const struct channel *channel, struct header header,
                         struct gpufuse_error *error) {
    if (header.flags & ~(uint32_t)FLAG_DESCRIPTOR)
        return error_set(error, GPUFUSE_ERROR_INVALID, "a frame has the unknown flags %#x",
                         header.flags);
    if (header.size > channel->max_body_bytes)
        return error_set(error, GPUFUSE_ERROR_LIMIT,
                         "a message of %u bytes is over the limit of %zu", header.size,
                         channel->max_body_bytes);
    return true;
}

static int take_descriptor(struct channel *channel) {
    if (channel->arrived_count == 0)
        return -1;
    int descriptor = channel->arrived[0];
    channel->arrived_count--;
    memmove(channel->arrived, channel->arrived + 1, (size_t)channel->arrived_count * sizeof(int));
    return descriptor;
}

enum channel_status channel_next(struct channel *channel, struct frame *frame,
                                 struct gpufuse_error *error) {
    size_t available = channel->input.size - channel->consumed;
    struct header header;
    if (available < sizeof header) {
        drop_front(&channel->input, &channel->consumed);
        return CHANNEL_AGAIN;
    }
    const char *start = channel->input.data + channel->consumed;
    memcpy(&header, start, sizeof header);
    header = (struct header){.size = le32toh(header.size), .flags = le32toh(header.flags)};
    if (!check_header(channel, header, error))
        return CHANNEL_FAILED;
    if (available - sizeof header < header.size)
        return CHANNEL_AGAIN;
    channel->consumed += sizeof header + header.size;
    *frame = (struct frame){.body = start + sizeof header,
                            .size = header.size,
                            .descriptor =
                                header.flags & FLAG_DESCRIPTOR ? take_descriptor(channel) : -1};
    return CHANNEL_DONE;
}

bool channel_queue(struct channel *channel, const void *body, size_t size, int descriptor,
                   struct gpufuse_error *error) {
    if (size > UINT32_MAX)
        return error_set(error, GPUFUSE_ERROR_LIMIT, "%zu bytes do not fit in a frame", size);
    struct header header = {.size = htole32((uint32_t)size),
                            .flags = htole32(descriptor >= 0 ? FLAG_DESCRIPTOR : 0)};
    if (!buffer_reserve(&channel->output, sizeof header + size))
        return error_out_of_memory(error);
    buffer_append(&channel->output, &header, sizeof header);
    buffer_append(&channel->output, body, size);
    if (descriptor >= 0)
        channel->departing = descriptor;
    return true;
}

static ssize_t send_once(const struct channel *channel) {
    struct iovec bytes = {.iov_base = channel->output.data + channel->sent,
                          .iov_len = channel_unsent_bytes(channel)};
    struct msghdr message = {.msg_iov = &bytes, .msg_iovlen = 1};
    union control control = {.bytes = {0}};
    if (channel->departing >= 0) {
        message.msg_control = &control;
        message.msg_controllen = sizeof control;
        control.align.cmsg_len = CMSG_LEN(sizeof(int));
        control.align.cmsg_level = SOL_SOCKET;
        control.align.cmsg_type = SCM_RIGHTS;
        memcpy(control.bytes + CMSG_LEN(0), &channel->departing, sizeof(int));
    }
    return sendmsg(channel->socket, &message, MSG_DONTWAIT | MSG_NOSIGNAL);
}

enum channel_status channel_flush(struct channel *channel, struct gpufuse_error *error) {
    while (channel_unsent_bytes(channel) > 0) {
        ssize_t size = send_once(channel);
        if (size < 0)
            return status_from_errno("write to", error);
        channel->departing = -1;
        channel->sent += (size_t)size;
        drop_front(&channel->output, &channel->sent);
    }
    return CHANNEL_DONE;
}

void channel_drop_unsent(struct channel *channel) {
    buffer_clear(&channel->output);
    channel->sent = 0;
    channel->departing = -1;
}

size_t channel_unsent_bytes(const struct channel *channel) {
    return channel->output.size - channel->sent;
}
