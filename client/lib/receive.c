#include "client/lib/receive.h"

#include "proto/error.h"
#include "proto/message.h"

#include <poll.h>
#include <sched.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

/* A reply is prompt within the time for which the daemon itself polls, kept between these. */
#define LEAST_PROMPT_NS 100000
#define MOST_PROMPT_NS 1000000
#define CROWDED_FACTOR 20

void job_discard(struct gpufuse_job *job) {
    struct gpufuse_error *unreported = &job->connection->unreported;
    if (job->outcome.code != GPUFUSE_OK && !job->unheeded && unreported->code == GPUFUSE_OK)
        *unreported = job->outcome;
    for (size_t i = 0; i < job->output_count; i++) {
        struct remote handle = {.number = job->outputs[i].number, .generation = job->generation};
        if (handle.number) /* failing that, it goes with the connection */
            (void)buffer_append(&job->connection->orphans, &handle, sizeof handle);
    }
    free(job->outputs);
    free(job);
}

void job_notice(struct gpufuse_job *job) {
    if (TAILQ_EMPTY(&job->connection->noticed))
        eventfd_write(job->connection->bell, 1);
    TAILQ_INSERT_TAIL(&job->connection->noticed, job, link);
}

static void job_end(struct gpufuse_job *job) {
    TAILQ_REMOVE(&job->connection->pending, job, link);
    job->ended = true;
    if (job->bell >= 0)
        eventfd_write(job->bell, 1);
    if (job->watched)
        job_notice(job);
    if (job->abandoned)
        job_discard(job);
}

void receive_stop(struct gpufuse_connection *connection, const struct gpufuse_error *cause) {
    if (connection->loss.code != GPUFUSE_OK)
        return;
    connection->loss = *cause;
    if (connection->channel.socket >= 0)
        shutdown(connection->channel.socket, SHUT_RDWR); /* wakes the reader and the sender */
    struct gpufuse_job *next;
    for (struct gpufuse_job *job = TAILQ_FIRST(&connection->pending); job; job = next) {
        next = TAILQ_NEXT(job, link);
        job->outcome = *cause;
        job_end(job);
    }
    pthread_cond_broadcast(&connection->changed);
}

static bool read_error(const msgpack_object *map, struct gpufuse_error *error) {
    msgpack_object_str code = {.ptr = ""};
    msgpack_object_str sentence = {.ptr = ""};
    message_string(map, "code", FIELD_OPTIONAL, &code, NULL);
    message_string(map, "message", FIELD_OPTIONAL, &sentence, NULL);
    return error_set(error, error_code_parse(code.ptr, code.size), "%.*s", (int)sentence.size,
                     sentence.ptr);
}

/* Replies come in order, or answer what was just sent, so the search starts from both ends. */
static struct gpufuse_job *find_job(struct gpufuse_connection *connection, uint64_t id) {
    struct gpufuse_job *early = TAILQ_FIRST(&connection->pending);
    struct gpufuse_job *late = TAILQ_LAST(&connection->pending, job_list);
    for (; early; early = TAILQ_NEXT(early, link), late = TAILQ_PREV(late, job_list, link))
        if (early->id == id || late->id == id)
            return early->id == id ? early : late;
    return NULL;
}

static void read_outputs(struct gpufuse_job *job, const msgpack_object *reply) {
    msgpack_object_array list = {0};
    if (!message_array(reply, "outputs", FIELD_OPTIONAL, &list, NULL) || list.size == 0)
        return;
    if (!(job->outputs = calloc(list.size, sizeof *job->outputs))) {
        error_out_of_memory(&job->outcome);
        return;
    }
    job->output_count = list.size;
    for (size_t i = 0; i < list.size; i++) {
        struct made_output *made = &job->outputs[i];
        if (message_dtype(&list.ptr[i], "dtype", FIELD_REQUIRED, &made->dtype, NULL) &&
            message_shape(&list.ptr[i], "shape", FIELD_REQUIRED, &made->shape, NULL))
            message_unsigned(&list.ptr[i], "tensor", FIELD_REQUIRED, &made->number, NULL);
    }
}

/* False if the connection cannot go on. */
static bool deliver(struct gpufuse_connection *connection, const struct frame *frame,
                    struct gpufuse_error *error) {
    msgpack_object reply;
    uint64_t id = 0;
    if (frame->descriptor >= 0)
        close(frame->descriptor);
    msgpack_zone_clear(connection->zone);
    if (!message_parse(frame->body, frame->size, connection->zone, &reply, error) ||
        !message_unsigned(&reply, "id", FIELD_REQUIRED, &id, error))
        return error_prefix(error, "the daemon's reply is malformed");

    const msgpack_object *failure = message_find(&reply, "error");
    const msgpack_object *progress = message_find(&reply, "progress");
    struct gpufuse_job *job = find_job(connection, id);
    if (!job)
        return id != 0 || !failure || read_error(failure, error);
    if (progress) {
        message_unsigned(progress, "done", FIELD_OPTIONAL, &job->done, NULL);
        message_unsigned(progress, "total", FIELD_OPTIONAL, &job->total, NULL);
        return true;
    }
    if (failure)
        read_error(failure, &job->outcome);
    else if (!job->reply_bytes)
        read_outputs(job, &reply);
    else if (!buffer_append(job->reply_bytes, frame->body, frame->size))
        error_out_of_memory(&job->outcome);
    job_end(job);
    return true;
}

/* Waiting for ever is a blocking read, which saves the poll. */
static enum channel_status read_socket(struct channel *channel, int timeout_ms,
                                       struct gpufuse_error *error) {
    struct pollfd socket = {.fd = channel->socket, .events = POLLIN};
    if (timeout_ms > 0 && channel_doze(channel) && poll(&socket, 1, timeout_ms) <= 0)
        return CHANNEL_AGAIN;
    return channel_receive(channel, timeout_ms < 0, error);
}

/* Whoever takes the core may keep it, where a sleeper would be woken at once. After such a loss
 * the reader does not poll for a while, which bounds those losses to a small part of its time. */
static int64_t yield_core(struct gpufuse_connection *connection, int64_t before) {
    sched_yield();
    int64_t now = now_ns();
    if (now - before > MOST_PROMPT_NS)
        connection->crowded_until = now + CROWDED_FACTOR * (now - before);
    return now;
}

/* Being woken takes much of a small job's time, so while replies come promptly the reader looks for
 * the next one before it sleeps. Between looks, its core goes to whoever wants it. */
static enum channel_status await_reply(struct gpufuse_connection *connection, int timeout_ms,
                                       struct gpufuse_error *error) {
    struct channel *channel = &connection->channel;
    int64_t spin = connection->spin_ns < MOST_PROMPT_NS ? connection->spin_ns : MOST_PROMPT_NS;
    int64_t now = now_ns(), soon = now + (spin > LEAST_PROMPT_NS ? spin : LEAST_PROMPT_NS);
    bool polls = connection->replies_are_prompt && now >= connection->crowded_until;
    for (; polls && now < soon; now = yield_core(connection, now)) {
        enum channel_status status =
            channel->rings ? channel_receive_ring(channel, error) : read_socket(channel, 0, error);
        if (status != CHANNEL_AGAIN)
            return status;
    }
    enum channel_status status = read_socket(channel, timeout_ms, error);
    connection->replies_are_prompt = now_ns() < soon;
    return status;
}

static void act_as_reader(struct gpufuse_connection *connection, int timeout_ms) {
    struct gpufuse_error cause;
    connection->reading = true;
    pthread_mutex_unlock(&connection->lock);
    enum channel_status status = timeout_ms == 0 ? read_socket(&connection->channel, 0, &cause)
                                                 : await_reply(connection, timeout_ms, &cause);
    pthread_mutex_lock(&connection->lock);
    connection->reading = false;

    while (status == CHANNEL_DONE) {
        struct frame frame;
        status = channel_next(&connection->channel, &frame, &cause);
        if (status == CHANNEL_DONE && !deliver(connection, &frame, &cause))
            status = CHANNEL_FAILED;
    }
    if (status == CHANNEL_CLOSED)
        error_set(&cause, GPUFUSE_ERROR_CONNECTION, "the connection to gpufused was lost");
    if (status != CHANNEL_AGAIN)
        receive_stop(connection, &cause);
    pthread_cond_broadcast(&connection->changed);
}

static void await_reader(struct gpufuse_connection *connection, int timeout_ms) {
    if (timeout_ms < 0) {
        pthread_cond_wait(&connection->changed, &connection->lock);
        return;
    }
    int64_t nanoseconds = now_ns() + (int64_t)timeout_ms * 1000000;
    struct timespec end = {.tv_sec = nanoseconds / 1000000000, .tv_nsec = nanoseconds % 1000000000};
    pthread_cond_clockwait(&connection->changed, &connection->lock, CLOCK_MONOTONIC, &end);
}

void receive_replies(struct gpufuse_connection *connection, int timeout_ms) {
    if (connection->loss.code != GPUFUSE_OK)
        return;
    if (connection->reading) {
        if (timeout_ms != 0)
            await_reader(connection, timeout_ms);
        return;
    }
    if (!connection->is_polled)
        channel_rouse(&connection->channel);
    else if (timeout_ms != 0)
        connection->replies_are_prompt &= !connection->channel.rings; /* or bells would pile up */
    act_as_reader(connection, timeout_ms);
    while (connection->is_polled && connection->loss.code == GPUFUSE_OK &&
           !channel_doze(&connection->channel))
        act_as_reader(connection, 0);
}

void receive_by_polling(struct gpufuse_connection *connection) {
    if (connection->is_polled)
        return;
    connection->is_polled = true;
    if (connection->channel.rings)
        receive_replies(connection, 0);
}
