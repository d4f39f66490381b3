/* Waiting for jobs. A job is shared between its owner and the connection's list of pending ones,
 * and whichever lets go last frees it. */
#include "client/lib/connection.h"
#include "proto/error.h"

#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

/* Frees a job that has ended. A failure that nobody has heard of is kept for gpufuse_sync. */
static void job_discard(struct gpufuse_job *job) {
    struct gpufuse_error *unreported = &job->connection->unreported;
    if (job->outcome.code != GPUFUSE_OK && !job->unheeded && unreported->code == GPUFUSE_OK)
        *unreported = job->outcome;
    free(job);
}

void job_end(struct gpufuse_job *job) {
    TAILQ_REMOVE(&job->connection->pending, job, link);
    job->ended = true;
    if (job->bell >= 0)
        eventfd_write(job->bell, 1);
    if (job->abandoned)
        job_discard(job);
}

static void wait_at_most(struct gpufuse_job *job, int timeout_ms) {
    int64_t end = now_ns() + (int64_t)timeout_ms * 1000000;
    while (!job->ended) {
        receive_replies(job->connection, timeout_ms);
        int64_t left = end - now_ns();
        if (left <= 0)
            return;
        timeout_ms = (int)((left + 999999) / 1000000);
    }
}

bool gpufuse_job_wait(struct gpufuse_job *job, int timeout_ms, struct gpufuse_error *error) {
    if (!job || !connection_is_ours(job->connection, error))
        return false;
    pthread_mutex_lock(&job->connection->lock);
    if (timeout_ms >= 0)
        wait_at_most(job, timeout_ms);
    while (timeout_ms < 0 && !job->ended)
        receive_replies(job->connection, GPUFUSE_FOREVER);
    bool ended = job->ended;
    job->unheeded |= ended; /* its owner has now heard */
    pthread_mutex_unlock(&job->connection->lock);

    if (!ended)
        return error_set(error, GPUFUSE_ERROR_TIMEOUT, "the job has not ended after %d ms",
                         timeout_ms);
    return job->outcome.code == GPUFUSE_OK ||
           error_set(error, job->outcome.code, "%s", job->outcome.message);
}

static void close_poller(struct gpufuse_job *job) {
    if (job->poller >= 0)
        close(job->poller);
    if (job->bell >= 0)
        close(job->bell);
    job->poller = job->bell = -1;
}

static bool watch(int poller, int descriptor) {
    return epoll_ctl(poller, EPOLL_CTL_ADD, descriptor, &(struct epoll_event){.events = EPOLLIN}) ==
           0;
}

/* The socket alone would not do, since another call may take the job's reply from it. So the
 * descriptor is an epoll of the socket and of a bell that job_end rings. */
static void open_poller(struct gpufuse_job *job, struct gpufuse_error *error) {
    if ((job->poller = epoll_create1(EPOLL_CLOEXEC)) >= 0 &&
        (job->bell = eventfd(job->ended, EFD_CLOEXEC)) >= 0 && watch(job->poller, job->bell) &&
        (job->ended || watch(job->poller, job->connection->channel.socket)))
        return;
    error_from_errno(error, "cannot make a descriptor for the job");
    close_poller(job);
}

int gpufuse_job_descriptor(struct gpufuse_job *job, struct gpufuse_error *error) {
    if (!job || !connection_is_ours(job->connection, error))
        return -1;
    pthread_mutex_lock(&job->connection->lock);
    if (job->poller < 0)
        open_poller(job, error);
    int descriptor = job->poller;
    pthread_mutex_unlock(&job->connection->lock);
    return descriptor;
}

bool gpufuse_job_cancel(struct gpufuse_job *job, struct gpufuse_error *error) {
    struct writer *request = job ? request_begin(job->connection, "cancel", error) : NULL;
    if (!request)
        return false;
    writer_unsigned(request, "job", job->id); /* no id is used twice, even after reconnecting */
    return request_call(job->connection, -1, NULL, error);
}

void gpufuse_job_free(struct gpufuse_job *job) {
    if (!job)
        return;
    struct gpufuse_connection *connection = job->connection;
    if (connection_is_ours(connection, NULL)) {
        pthread_mutex_lock(&connection->lock);
        close_poller(job);
        job->abandoned = true;
        job->reply_bytes = NULL;
        if (job->ended)
            job_discard(job);
        pthread_mutex_unlock(&connection->lock);
    } else {
        close_poller(job);
        free(job);
    }
    connection_release(connection);
}

bool gpufuse_sync(struct gpufuse_connection *connection, struct gpufuse_error *error) {
    if (!request_begin(connection, "sync", error) || !request_call(connection, -1, NULL, error))
        return false;
    pthread_mutex_lock(&connection->lock);
    struct gpufuse_error *failure = &connection->unreported;
    bool clean =
        failure->code == GPUFUSE_OK || error_set(error, failure->code, "%s", failure->message);
    failure->code = GPUFUSE_OK;
    pthread_mutex_unlock(&connection->lock);
    return clean;
}
