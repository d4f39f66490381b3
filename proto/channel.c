#include "proto/channel.h"

#include "proto/error.h"

#include <endian.h>
#include <errno.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

enum { FLAG_DESCRIPTOR = 1, READ_BYTES = 8192, BELLS_EACH_READ = 1024, IDLE_BYTES = 4096 };

enum bell { BELL_WAKE, BELL_LEAVE /* the rest of the stream follows on the socket */ };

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
    rings_unmap(channel->rings);
    buffer_free(&channel->input);
    buffer_free(&channel->output);
    channel_open(channel, -1, channel->max_body_bytes);
}

struct rings *rings_map(int memfd, struct gpufuse_error *error) {
    void *rings = mmap(NULL, sizeof(struct rings), PROT_READ | PROT_WRITE, MAP_SHARED, memfd, 0);
    if (rings != MAP_FAILED)
        return rings;
    error_from_errno(error, "cannot map the rings");
    return NULL;
}

void rings_unmap(struct rings *rings) {
    if (rings)
        munmap(rings, sizeof *rings);
}

void channel_use_rings(struct channel *channel, struct rings *rings, bool is_daemon) {
    channel->rings = rings;
    channel->incoming = (struct ring){.memory = is_daemon ? &rings->requests : &rings->replies,
                                      .role = RING_READER};
    channel->outgoing = (struct ring){.memory = is_daemon ? &rings->replies : &rings->requests,
                                      .role = RING_WRITER};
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

/* Adds the number of bytes read to `*count`. */
static enum channel_status socket_read(struct channel *channel, struct iovec space, bool block,
                                       size_t *count, struct gpufuse_error *error) {
    union control control;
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
    *count += (size_t)size;
    return size > 0 ? CHANNEL_DONE : CHANNEL_CLOSED;
}

static ssize_t socket_write(int socket, struct iovec bytes, int descriptor) {
    struct msghdr message = {.msg_iov = &bytes, .msg_iovlen = 1};
    union control control = {.bytes = {0}};
    if (descriptor >= 0) {
        message.msg_control = &control;
        message.msg_controllen = sizeof control;
        control.align.cmsg_len = CMSG_LEN(sizeof(int));
        control.align.cmsg_level = SOL_SOCKET;
        control.align.cmsg_type = SCM_RIGHTS;
        memcpy(control.bytes + CMSG_LEN(0), &descriptor, sizeof(int));
    }
    return sendmsg(socket, &message, MSG_DONTWAIT | MSG_NOSIGNAL);
}

static bool send_bell(const struct channel *channel, char bell, int descriptor) {
    return socket_write(channel->socket, (struct iovec){&bell, 1}, descriptor) == 1;
}

static bool make_room(struct channel *channel, size_t size, struct gpufuse_error *error) {
    drop_front(&channel->input, &channel->consumed);
    return buffer_reserve(&channel->input, size) || error_out_of_memory(error);
}

static bool check_available(size_t size, struct gpufuse_error *error) {
    return size <= RING_BYTES ||
           error_set(error, GPUFUSE_ERROR_INVALID, "a ring's count of bytes is impossible");
}

enum channel_status channel_receive_ring(struct channel *channel, struct gpufuse_error *error) {
    size_t size = channel->incoming.memory ? ring_available(&channel->incoming) : 0;
    if (size == 0)
        return CHANNEL_AGAIN;
    if (!check_available(size, error) || !make_room(channel, size, error))
        return CHANNEL_FAILED;
    if (ring_read(&channel->incoming, channel->input.data + channel->input.size, size))
        send_bell(channel, BELL_WAKE, -1);
    channel->input.size += size;
    return CHANNEL_DONE;
}

enum channel_status channel_receive_bells(struct channel *channel, struct gpufuse_error *error) {
    char bells[BELLS_EACH_READ];
    return socket_read(channel, (struct iovec){bells, sizeof bells}, false, &(size_t){0}, error);
}

/* The socket comes first, so that the ring is seen to hold all that was written before its end. */
static enum channel_status receive_both(struct channel *channel, bool block,
                                        struct gpufuse_error *error) {
    char bells[BELLS_EACH_READ];
    size_t count = 0;
    enum channel_status heard = socket_read(channel, (struct iovec){bells, sizeof bells},
                                            block && channel_doze(channel), &count, error);
    enum channel_status status =
        heard == CHANNEL_FAILED ? heard : channel_receive_ring(channel, error);
    const char *leave = memchr(bells, BELL_LEAVE, count);
    if (!leave || status == CHANNEL_FAILED)
        return status == CHANNEL_AGAIN && heard == CHANNEL_CLOSED ? heard : status;
    channel->incoming.memory = NULL;
    if (buffer_append(&channel->input, leave + 1, (size_t)(bells + count - leave - 1)))
        return CHANNEL_DONE;
    error_out_of_memory(error);
    return CHANNEL_FAILED;
}

enum channel_status channel_receive(struct channel *channel, bool block,
                                    struct gpufuse_error *error) {
    struct buffer *input = &channel->input;
    if (channel->incoming.memory)
        return receive_both(channel, block, error);
    if (!make_room(channel, READ_BYTES, error))
        return CHANNEL_FAILED;
    struct iovec space = {input->data + input->size, input->capacity - input->size};
    return socket_read(channel, space, block, &input->size, error);
}

bool channel_doze(struct channel *channel) {
    return !channel->incoming.memory || ring_doze(&channel->incoming);
}

void channel_rouse(struct channel *channel) {
    if (channel->incoming.memory)
        ring_rouse(&channel->incoming);
}

size_t channel_unread_bytes(const struct channel *channel) {
    size_t received = channel->input.size - channel->consumed;
    if (channel->incoming.memory) {
        size_t size = ring_available(&channel->incoming);
        return received + (size <= RING_BYTES ? size : 0);
    }
    int size = 0;
    ioctl(channel->socket, FIONREAD, &size);
    return received + (size_t)size;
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
    /* Its descriptor was sent first, and a read goes on up to a descriptor. */
    if (header.flags & FLAG_DESCRIPTOR && channel->incoming.memory && channel->arrived_count == 0 &&
        channel_receive_bells(channel, error) == CHANNEL_FAILED)
        return CHANNEL_FAILED;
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

static void count_sent(struct channel *channel, size_t size) {
    channel->sent += size;
    drop_front(&channel->output, &channel->sent);
}

static enum channel_status flush_to_socket(struct channel *channel, struct gpufuse_error *error) {
    while (channel_unsent_bytes(channel) > 0) {
        struct iovec bytes = {channel->output.data + channel->sent, channel_unsent_bytes(channel)};
        ssize_t size = socket_write(channel->socket, bytes, channel->departing);
        if (size < 0)
            return status_from_errno("write to", error);
        channel->departing = -1;
        count_sent(channel, (size_t)size);
    }
    return CHANNEL_DONE;
}

static enum channel_status fill_ring(struct channel *channel, struct gpufuse_error *error) {
    size_t room = ring_available(&channel->outgoing), unsent = channel_unsent_bytes(channel);
    if (!check_available(room, error))
        return CHANNEL_FAILED;
    size_t size = unsent < room ? unsent : room;
    bool wakes =
        size > 0 && ring_write(&channel->outgoing, channel->output.data + channel->sent, size);
    count_sent(channel, size);
    /* A socket that is full has bells enough. */
    if (wakes && !send_bell(channel, BELL_WAKE, -1) && errno != EAGAIN)
        return status_from_errno("write to", error);
    return size == unsent ? CHANNEL_DONE : CHANNEL_AGAIN;
}

enum channel_status channel_flush(struct channel *channel, struct gpufuse_error *error) {
    if (!channel->outgoing.memory || channel_unsent_bytes(channel) == 0)
        return flush_to_socket(channel, error);
    if (channel->departing >= 0 && !send_bell(channel, BELL_WAKE, channel->departing))
        return status_from_errno("write to", error);
    channel->departing = -1;
    enum channel_status status = fill_ring(channel, error);
    return status != CHANNEL_AGAIN || ring_doze(&channel->outgoing) ? status
                                                                    : fill_ring(channel, error);
}

void channel_flush_last(struct channel *channel) {
    enum channel_status status = channel_flush(channel, NULL);
    if (status == CHANNEL_AGAIN && channel->outgoing.memory && send_bell(channel, BELL_LEAVE, -1)) {
        channel->outgoing.memory = NULL;
        flush_to_socket(channel, NULL);
    }
}

static void trim(struct buffer *buffer) {
    if (buffer->size == 0 && buffer->capacity > IDLE_BYTES)
        buffer_free(buffer);
}

void channel_trim(struct channel *channel) {
    trim(&channel->input);
    trim(&channel->output);
}

void channel_drop_unsent(struct channel *channel) {
    buffer_clear(&channel->output);
    channel->sent = 0;
    channel->departing = -1;
}

size_t channel_unsent_bytes(const struct channel *channel) {
    return channel->output.size - channel->sent;
}
