#include "client/lib/job.h"

#include "client/lib/request.h"
#include "proto/error.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

bool wait_goes_on(struct gpufuse_connection *connection, int64_t deadline,
                  struct gpufuse_error *error) {
    if (now_ns() >= deadline)
        return error_set(error, GPUFUSE_ERROR_TIMEOUT,
                         "gpufused did not answer in time: it may be stopped, or still starting");
    return !connection_is_interrupted(connection, error);
}

/* How long one look for replies may take. */
static int turn_ms(const struct gpufuse_connection *connection, int64_t deadline) {
    if (deadline == NEVER)
        return connection->interrupted ? PATIENCE_MS : GPUFUSE_FOREVER;
    int64_t left = (deadline - now_ns() + 999999) / 1000000;
    return (int)(left < 0 ? 0 : left < PATIENCE_MS ? left : PATIENCE_MS);
}

bool job_await_news(struct gpufuse_job *job, int64_t deadline, struct gpufuse_error *error) {
    struct gpufuse_connection *connection = job->connection;
    receive_replies(connection, turn_ms(connection, deadline));
    int64_t now = now_ns();
    if (job->ended || (now < deadline && now - job->asked < PATIENCE_MS * INT64_C(1000000)))
        return true;
    job->asked = now;
    pthread_mutex_unlock(&connection->lock);
    bool goes_on = wait_goes_on(connection, deadline, error);
    pthread_mutex_lock(&connection->lock);
    return goes_on;
}

enum hearing { HEAR_NEVER, HEAR_IF_ENDED, HEAR_ANYWAY };

/* Whether the job succeeded by the deadline. A failure that has been heard is not gpufuse_sync's.
 */
static bool job_await(struct gpufuse_job *job, int64_t deadline, enum hearing hearing,
                      struct gpufuse_error *error) {
    if (!job || !connection_is_ours(job->connection, error))
        return false;
    pthread_mutex_lock(&job->connection->lock);
    bool patient = true;
    while (patient && !job->ended)
        patient = job_await_news(job, deadline, error);
    job->unheeded |= hearing == HEAR_ANYWAY || (hearing == HEAR_IF_ENDED && patient);
    pthread_mutex_unlock(&job->connection->lock);
    return patient && (job->outcome.code == GPUFUSE_OK ||
                       error_set(error, job->outcome.code, "%s", job->outcome.message));
}

static bool job_await_ms(struct gpufuse_job *job, int timeout_ms, enum hearing hearing,
                         struct gpufuse_error *error) {
    int64_t deadline = timeout_ms < 0 ? NEVER : deadline_after((uint64_t)timeout_ms);
    if (job_await(job, deadline, hearing, error))
        return true;
    if (job && error && error->code == GPUFUSE_ERROR_TIMEOUT && now_ns() >= deadline)
        error_set(error, GPUFUSE_ERROR_TIMEOUT, "the job has not ended after %d ms", timeout_ms);
    return false;
}

bool job_conclude(struct gpufuse_job *job, int64_t deadline, struct gpufuse_error *error) {
    return job_await(job, deadline, HEAR_ANYWAY, error);
}

bool gpufuse_job_wait(struct gpufuse_job *job, int timeout_ms, struct gpufuse_error *error) {
    return job_await_ms(job, timeout_ms, HEAR_IF_ENDED, error);
}

bool gpufuse_job_peek(struct gpufuse_job *job, int timeout_ms, struct gpufuse_error *error) {
    return job_await_ms(job, timeout_ms, HEAR_NEVER, error);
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
               0 ||
           errno == EEXIST;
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
    receive_by_polling(job->connection);
    if (job->poller < 0)
        open_poller(job, error);
    int descriptor = job->poller;
    pthread_mutex_unlock(&job->connection->lock);
    return descriptor;
}

/* The same pair, once for the connection. A socket leaves it by being closed. */
static bool open_common_poller(struct gpufuse_connection *connection) {
    if (connection->poller >= 0)
        return true;
    int poller = epoll_create1(EPOLL_CLOEXEC);
    int bell = poller < 0 ? -1 : eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (bell >= 0 && watch(poller, bell)) {
        connection->poller = poller;
        connection->bell = bell;
        return true;
    }
    if (poller >= 0)
        close(poller);
    if (bell >= 0)
        close(bell);
    return false;
}

int gpufuse_job_watch(struct gpufuse_job *job, struct gpufuse_error *error) {
    if (!job || !connection_is_ours(job->connection, error))
        return -1;
    struct gpufuse_connection *connection = job->connection;
    pthread_mutex_lock(&connection->lock);
    receive_by_polling(connection);
    bool ready = (open_common_poller(connection) &&
                  (job->ended || watch(connection->poller, connection->channel.socket))) ||
                 error_from_errno(error, "cannot make a descriptor for the connection");
    if (ready && job->ended && !job->watched)
        job_notice(job);
    job->watched |= ready;
    int descriptor = ready ? connection->poller : -1;
    pthread_mutex_unlock(&connection->lock);
    return descriptor;
}

static void job_unwatch(struct gpufuse_job *job) {
    struct gpufuse_connection *connection = job->connection;
    if (job->watched && job->ended) {
        TAILQ_REMOVE(&connection->noticed, job, link);
        if (TAILQ_EMPTY(&connection->noticed))
            eventfd_read(connection->bell, &(eventfd_t){0});
    }
    job->watched = false;
}

struct gpufuse_job *gpufuse_job_next_ended(struct gpufuse_job *any) {
    if (!any || !connection_is_ours(any->connection, NULL))
        return NULL;
    struct gpufuse_connection *connection = any->connection;
    pthread_mutex_lock(&connection->lock);
    if (TAILQ_EMPTY(&connection->noticed))
        receive_replies(connection, 0);
    struct gpufuse_job *job = TAILQ_FIRST(&connection->noticed);
    if (job)
        job_unwatch(job);
    pthread_mutex_unlock(&connection->lock);
    return job;
}

static void release_orphans(struct gpufuse_connection *connection, struct buffer *orphans) {
    const struct remote *handles = (const struct remote *)orphans->data;
    for (size_t i = 0; i < orphans->size / sizeof *handles; i++)
        remote_release(connection, "tensor_release", "tensor", &handles[i]);
    buffer_free(orphans);
}

void gpufuse_job_free(struct gpufuse_job *job) {
    if (!job)
        return;
    struct gpufuse_connection *connection = job->connection;
    if (connection_is_ours(connection, NULL)) {
        pthread_mutex_lock(&connection->lock);
        close_poller(job);
        job_unwatch(job);
        job->abandoned = true;
        job->reply_bytes = NULL;
        if (job->ended)
            job_discard(job);
        struct buffer orphans = connection->orphans;
        connection->orphans = (struct buffer){0};
        pthread_mutex_unlock(&connection->lock);
        release_orphans(connection, &orphans);
    } else {
        close_poller(job);
        free(job->outputs);
        free(job);
    }
    connection_release(connection);
}
