#include "daemon/runtime/dispatch/scheduler.h"

#include "daemon/base/allocate.h"
#include "daemon/base/clock.h"
#include "daemon/runtime/dispatch/boarding.h"
#include "daemon/runtime/dispatch/staging.h"

#include <semaphore.h>

#define MAX_QUEUES 4
#define ROUND_PACKETS 8 /* enqueued between one flush and the next, at most */
#define MANY_COMMANDS 32

#define WINDOW (1 * MILLISECOND)    /* of work in flight, beyond two packets */
#define SHORT_JOB (4 * MILLISECOND) /* worth polling for */
#define QUIET (2 * MILLISECOND)     /* before the background gets a turn */
#define CONTENTION (1 * SECOND)     /* for which slices stay short after two clients met */

#define SHORTEST_NAP (20 * MICROSECOND)
#define LONGEST_NAP (1 * MILLISECOND)
#define CALLBACK_PATIENCE (20 * MILLISECOND) /* a failing driver may never call back */

struct scheduler {
    struct dispatch_context context;
    pthread_t thread;
    bool started;

    pthread_mutex_t lock;
    pthread_cond_t woken;
    struct list inbox;
    atomic_bool has_news, awaits_short_job;
    bool stopping, is_asked, has_withdrawals;
    size_t callbacks; /* that the driver has yet to make */

    /* The device thread's. */
    struct device_queue queues[MAX_QUEUES + 1]; /* the one after `queue_count` is for timed jobs */
    size_t queue_count;
    struct batches batches;
    struct fair_shares shares;
    size_t packet_count;
    int64_t in_flight; /* estimated nanoseconds */
    uint64_t last_connection;
    int64_t last_client_turn, last_progress, last_end, last_foreground, contended_until;
};

/* Taking jobs in, and handing them back */

/* False once the thread should end. */
static bool scheduler_take_news(struct scheduler *scheduler) {
    struct list jobs;
    list_init(&jobs);
    pthread_mutex_lock(&scheduler->lock);
    bool stopping = scheduler->stopping, has_withdrawals = scheduler->has_withdrawals;
    scheduler->has_news = scheduler->is_asked = scheduler->has_withdrawals = false;
    list_move(&jobs, &scheduler->inbox);
    pthread_mutex_unlock(&scheduler->lock);
    for (struct list *link; (link = list_take(&jobs));) {
        struct job *job = CONTAINER_OF(link, struct job, link);
        fair_shares_add(&scheduler->shares, job);
        stream_settle(job->stream);
    }
    if (has_withdrawals) {
        LIST_EACH(link, &scheduler->shares.streams)
        stream_settle(CONTAINER_OF(link, struct stream, link));
    }
    return !stopping;
}

/* A packet of the stream's next job has gone to the device. */
static void scheduler_count_turn(struct scheduler *scheduler, struct stream *stream,
                                 int64_t estimate) {
    fair_shares_serve(&scheduler->shares, stream, estimate);
    scheduler->in_flight += estimate;
    scheduler->packet_count++;
    stream->packet_count++;
    stream->next->packet_count++;
}

static void scheduler_count_end(struct scheduler *scheduler, struct job *job, int64_t estimate,
                                int64_t elapsed) {
    stream_charge(job->stream, elapsed - estimate);
    scheduler->in_flight -= estimate;
    scheduler->packet_count--;
    job->stream->packet_count--;
    job->packet_count--;
}

/* Queues overlap, so each stretch of busy time is charged once: to the packet whose end closes it.
 */
static void scheduler_retire(struct scheduler *scheduler, struct device_queue *queue) {
    struct packet *packet = device_queue_oldest(queue);
    struct job *job = packet->job;
    int64_t start = later(packet->enqueued_at, scheduler->last_end), end = clock_now();
    scheduler_count_end(scheduler, job, packet->estimate, end - start);
    scheduler->last_end = end;
    if (job->stream->kind != STREAM_BACKGROUND)
        scheduler->last_foreground = end;
    device_queue_retire(queue, start, end);
    stream_settle(job->stream);
}

static bool scheduler_harvest(struct scheduler *scheduler) {
    bool any = false;
    for (struct device_queue *queue = scheduler->queues;
         queue <= scheduler->queues + scheduler->queue_count; queue++)
        for (; device_queue_poll(queue) && !watchdog_verdict(scheduler->context.watchdog);
             any = true)
            scheduler_retire(scheduler, queue);
    return any;
}

/* Choosing what goes next */

static struct device_queue *scheduler_queue_for(struct scheduler *scheduler,
                                                const struct stream *stream) {
    if (stream->packet_count > 0)
        return stream->queue;
    if (stream->next->timed)
        return &scheduler->queues[scheduler->queue_count];
    struct device_queue *best = scheduler->queues;
    for (size_t i = 1; i < scheduler->queue_count; i++)
        if (scheduler->queues[i].count < best->count)
            best = &scheduler->queues[i];
    return best;
}

static bool job_has_many_steps(const struct job *job) {
    return job_command_count(job) >= MANY_COMMANDS || (job->routine && job->routine->has_convoys);
}

/* A long job's kernels fill the device, and each of another's many launches would wait for one. */
static bool scheduler_keeps_back(struct scheduler *scheduler, const struct stream *stream) {
    if (stream->next->command == 0 || stream->next->is_short)
        return false;
    for (size_t i = 0; i < scheduler->queue_count; i++) {
        const struct packet *packet = device_queue_oldest(&scheduler->queues[i]);
        if (packet && packet->job->is_short && job_has_many_steps(packet->job) &&
            stream_precedes(packet->job->stream, stream))
            return true;
    }
    return false;
}

static bool scheduler_has_room(struct scheduler *scheduler, const struct stream *stream,
                               const struct device_queue *queue, int64_t now) {
    if (stream->kind == STREAM_BACKGROUND)
        return scheduler->packet_count == 0 && now >= scheduler->last_foreground + QUIET;
    return device_queue_accepts(queue, stream->next) && !scheduler_keeps_back(scheduler, stream) &&
           (queue->count == 0 || scheduler->packet_count < 2 || scheduler->in_flight < WINDOW);
}

static void scheduler_note_company(struct scheduler *scheduler, const struct stream *stream,
                                   int64_t now) {
    if (stream->kind != STREAM_CLIENT)
        return;
    if (stream->origin.connection != scheduler->last_connection &&
        now < scheduler->last_client_turn + CONTENTION)
        scheduler->contended_until = now + CONTENTION;
    scheduler->last_connection = stream->origin.connection;
    scheduler->last_client_turn = now;
}

/* Each cut leaves part of the device idle for a moment, so slices are short only in company. */
static int64_t scheduler_slice(const struct scheduler *scheduler, const struct stream *stream,
                               int64_t now) {
    bool company = stream->kind == STREAM_BACKGROUND ||
                   (now < scheduler->contended_until && !stream->next->timed);
    if (scheduler->context.device->is_cpu)
        return company ? 10 * MILLISECOND : 200 * MILLISECOND;
    return company ? 1 * MILLISECOND : 20 * MILLISECOND;
}

static void scheduler_enqueue(struct scheduler *scheduler, struct stream *stream,
                              struct device_queue *queue, int64_t now) {
    const struct dispatch_context *context = &scheduler->context;
    struct job *job = stream->next;
    if (job_begin(job)) {
        job_stage_alone(job);
        job->is_short = job_estimate(job, context->device) < SHORT_JOB;
        if (!job->is_short)
            stream_forgo_head_start(stream);
        if (stream->weight == 0)
            trace_record(context->trace, stream->origin, "queue", "waiting", job->submitted, now);
    }
    if (job_is_over(job))
        return;
    scheduler_note_company(scheduler, stream, now);
    struct packet *packet =
        device_queue_enqueue(queue, job, scheduler_slice(scheduler, stream, now));
    if (!packet)
        return;
    stream->queue = queue;
    scheduler_count_turn(scheduler, stream, packet->estimate);
}

/* Runs the stream's next job in a batch, if that is the way for it. A brief one is awaited here. */
static enum boarding scheduler_board(struct scheduler *scheduler, struct stream *stream,
                                     int64_t now) {
    enum device_load load = DEVICE_BUSY;
    if (scheduler->packet_count == 0)
        load = DEVICE_IDLE;
    else if (scheduler->in_flight < (int64_t)scheduler->packet_count * BRIEF_TIME)
        load = DEVICE_NEARLY_IDLE;
    struct batch *batch;
    enum boarding boarding = boarding_try(&scheduler->batches, stream->next, load, &batch);
    if (boarding != BOARDING_BRIEF && boarding != BOARDING_CARRIED)
        return boarding;
    for (size_t i = 0; i < batch->count; i++)
        scheduler_note_company(scheduler, batch->jobs[i]->stream, now);
    if (boarding == BOARDING_CARRIED) {
        batch_send(batch, now);
    } else {
        batch_run(batch, scheduler->queues);
        scheduler->last_end = scheduler->last_foreground = clock_now();
    }
    return boarding;
}

static bool scheduler_send_trailer(struct scheduler *scheduler) {
    struct device_queue *queue;
    struct stream *stream = boarding_find_trailer(&scheduler->batches, &queue);
    if (!stream || !device_queue_accepts(queue, stream->next))
        return false;
    scheduler_enqueue(scheduler, stream, queue, clock_now());
    stream_settle(stream);
    return true;
}

static bool scheduler_feed(struct scheduler *scheduler) {
    int count = scheduler_send_trailer(scheduler);
    for (bool whole = true; whole && count < ROUND_PACKETS; count++) {
        int64_t now = clock_now();
        struct stream *stream = boarding_choose(&scheduler->batches, now);
        struct device_queue *queue = stream ? scheduler_queue_for(scheduler, stream) : NULL;
        if (!queue || !scheduler_has_room(scheduler, stream, queue, now))
            break;
        enum boarding boarding = scheduler_board(scheduler, stream, now);
        if (boarding == BOARDING_LATER)
            break;
        if (boarding == BOARDING_BRIEF)
            return true;
        if (boarding == BOARDING_CARRIED)
            continue;
        scheduler_enqueue(scheduler, stream, queue, now);
        if (watchdog_verdict(scheduler->context.watchdog))
            return false;
        /* Let the device start on a part of a job, and look for ends after a long packet. */
        whole = stream->next->enqueued && clock_now() - now < BRIEF_TIME;
        stream_settle(stream);
    }
    for (size_t i = 0; i <= scheduler->queue_count; i++)
        device_queue_flush(&scheduler->queues[i]);
    return count > 0;
}

/* Waiting */

static void scheduler_signal(struct scheduler *scheduler) {
    scheduler->has_news = true;
    pthread_cond_signal(&scheduler->woken);
}

static void CL_CALLBACK scheduler_on_event(cl_event event, cl_int state, void *context) {
    (void)event, (void)state;
    struct scheduler *scheduler = context;
    pthread_mutex_lock(&scheduler->lock);
    scheduler->callbacks--;
    scheduler_signal(scheduler);
    pthread_mutex_unlock(&scheduler->lock);
}

static void scheduler_ask_for_callback(struct scheduler *scheduler, struct packet *packet) {
    if (packet->has_callback)
        return;
    packet->has_callback = true;
    cl_int status = clSetEventCallback(packet->event, CL_COMPLETE, scheduler_on_event, scheduler);
    pthread_mutex_lock(&scheduler->lock);
    scheduler->callbacks += status == CL_SUCCESS;
    pthread_mutex_unlock(&scheduler->lock);
}

int64_t scheduler_spin_time(const struct scheduler *scheduler) {
    /* On a CPU device, polling would take a core from the kernels. */
    bool shares_cores = device_uses_host_cores(scheduler->context.device);
    return shares_cores ? 0 : (int64_t)scheduler->context.settings->spin_microseconds * MICROSECOND;
}

static bool scheduler_should_poll(struct scheduler *scheduler, int64_t now) {
    int64_t spin = scheduler_spin_time(scheduler), waited = now - scheduler->last_progress;
    if (boarding_awaits_regulars(&scheduler->batches, now))
        return true;
    if (scheduler->packet_count == 0 || spin == 0)
        return waited < spin;
    for (size_t i = 0; i <= scheduler->queue_count; i++) {
        const struct packet *packet = device_queue_oldest(&scheduler->queues[i]);
        if (packet && packet->job->is_short && packet->job->stream->kind != STREAM_BACKGROUND)
            return waited < SHORT_JOB;
    }
    return false;
}

/* With the lock held. */
static void scheduler_nap(struct scheduler *scheduler, int64_t until) {
    struct timespec time = {.tv_sec = until / SECOND, .tv_nsec = until % SECOND};
    pthread_cond_timedwait(&scheduler->woken, &scheduler->lock, &time);
}

/* NVIDIA's callbacks can come 20 ms late. So on a GPU the thread naps instead: for longer, the
 * longer the packet should still take, or has already taken. */
static int64_t scheduler_plan_nap(struct scheduler *scheduler, int64_t now) {
    if (scheduler->packet_count == 0)
        return QUIET;
    bool calls_back = device_uses_host_cores(scheduler->context.device);
    int64_t nap = calls_back ? CALLBACK_PATIENCE : LONGEST_NAP;
    for (size_t i = 0; i <= scheduler->queue_count; i++) {
        struct packet *packet = device_queue_oldest(&scheduler->queues[i]);
        if (!packet)
            continue;
        int64_t waited = now - later(packet->enqueued_at, scheduler->last_end);
        int64_t fitting = later(later((packet->estimate - waited) / 2, waited / 32), SHORTEST_NAP);
        if (calls_back)
            scheduler_ask_for_callback(scheduler, packet);
        else if (fitting < nap)
            nap = fitting;
    }
    return nap;
}

static void scheduler_sleep(struct scheduler *scheduler, int64_t now) {
    int64_t nap = scheduler_plan_nap(scheduler, now);
    pthread_mutex_lock(&scheduler->lock);
    if (!scheduler->has_news && list_is_empty(&scheduler->shares.streams))
        pthread_cond_wait(&scheduler->woken, &scheduler->lock);
    else if (!scheduler->has_news)
        scheduler_nap(scheduler, now + nap);
    pthread_mutex_unlock(&scheduler->lock);
}

static void *scheduler_main(void *argument) {
    struct scheduler *scheduler = argument;
    pthread_setname_np(pthread_self(), "device");
    while (!watchdog_verdict(scheduler->context.watchdog)) {
        if (scheduler->has_news && !scheduler_take_news(scheduler))
            break;
        bool progress = scheduler_feed(scheduler);
        progress |= scheduler_harvest(scheduler);
        progress |= batches_land(&scheduler->batches);
        int64_t now = clock_now();
        if (progress)
            scheduler->last_progress = now;
        bool polls = scheduler_should_poll(scheduler, now);
        if (scheduler->awaits_short_job != (polls && scheduler->packet_count > 0))
            scheduler->awaits_short_job = !scheduler->awaits_short_job;
        if (!progress && !polls)
            scheduler_sleep(scheduler, now);
    }
    return NULL;
}

/* Other threads */

struct scheduler *scheduler_create(const struct dispatch_context *context,
                                   struct gpufuse_error *error) {
    struct scheduler *scheduler = allocate(1, sizeof *scheduler, error);
    if (!scheduler)
        return NULL;
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(&scheduler->woken, &monotonic);
    /* A polling thread sees the news while the lock is still held, and must not sleep on it. */
    pthread_mutexattr_t adaptive;
    pthread_mutexattr_init(&adaptive);
    pthread_mutexattr_settype(&adaptive, PTHREAD_MUTEX_ADAPTIVE_NP);
    pthread_mutex_init(&scheduler->lock, &adaptive);
    list_init(&scheduler->inbox);
    list_init(&scheduler->shares.streams);
    scheduler->context = *context;
    scheduler->queue_count = context->device->shares_memory ? 1 : MAX_QUEUES;
    bool opened = true;
    for (size_t i = 0; opened && i <= scheduler->queue_count; i++)
        opened = device_queue_open(&scheduler->queues[i], &scheduler->context,
                                   i == scheduler->queue_count, error);
    scheduler->started =
        opened && batches_open(&scheduler->batches, scheduler->queues, &scheduler->shares, error) &&
        (pthread_create(&scheduler->thread, NULL, scheduler_main, scheduler) == 0 ||
         error_set(error, GPUFUSE_ERROR_MEMORY, "cannot start a thread"));
    if (scheduler->started)
        return scheduler;
    scheduler_free(scheduler);
    return NULL;
}

void scheduler_free(struct scheduler *scheduler) {
    if (!scheduler)
        return;
    pthread_mutex_lock(&scheduler->lock);
    scheduler->stopping = true;
    scheduler_signal(scheduler);
    pthread_mutex_unlock(&scheduler->lock);
    if (scheduler->started)
        pthread_join(scheduler->thread, NULL);
    pthread_mutex_lock(&scheduler->lock);
    for (int64_t until = clock_now() + SECOND; scheduler->callbacks > 0 && clock_now() < until;)
        scheduler_nap(scheduler, until);
    pthread_mutex_unlock(&scheduler->lock);
    batches_close(&scheduler->batches);
    for (size_t i = 0; i <= scheduler->queue_count; i++)
        device_queue_close(&scheduler->queues[i]);
    free(scheduler);
}

void scheduler_submit(struct scheduler *scheduler, struct job *job) {
    job->submitted = job->submitted ? job->submitted : clock_now();
    pthread_mutex_lock(&scheduler->lock);
    list_append(&scheduler->inbox, &job->link);
    scheduler_signal(scheduler);
    pthread_mutex_unlock(&scheduler->lock);
}

void scheduler_wake(struct scheduler *scheduler) {
    pthread_mutex_lock(&scheduler->lock);
    scheduler->has_withdrawals = true;
    scheduler_signal(scheduler);
    pthread_mutex_unlock(&scheduler->lock);
}

bool scheduler_awaits_short_job(struct scheduler *scheduler) {
    return scheduler->awaits_short_job;
}

bool scheduler_answers(struct scheduler *scheduler) {
    pthread_mutex_lock(&scheduler->lock);
    bool answered = !scheduler->is_asked;
    scheduler->is_asked = true;
    scheduler_signal(scheduler);
    pthread_mutex_unlock(&scheduler->lock);
    return answered;
}

struct awaited_job {
    struct job job;
    sem_t finished;
};

static void awaited_job_finish(struct job *job) {
    sem_post(&CONTAINER_OF(job, struct awaited_job, job)->finished);
}

bool scheduler_run(struct scheduler *scheduler, const struct job *job, int64_t *device_time,
                   struct gpufuse_error *error) {
    struct awaited_job awaited = {.job = *job};
    awaited.job.finish = awaited_job_finish;
    sem_init(&awaited.finished, 0, 0);
    scheduler_submit(scheduler, &awaited.job);
    while (sem_wait(&awaited.finished) != 0)
        continue;
    sem_destroy(&awaited.finished);
    if (device_time)
        *device_time = awaited.job.device_time;
    const struct gpufuse_error *outcome = &awaited.job.error;
    return outcome->code == GPUFUSE_OK || error_set(error, outcome->code, "%s", outcome->message);
}

bool scheduler_transfer(struct scheduler *scheduler, struct stream *stream,
                        const struct transfer *transfer, struct gpufuse_error *error) {
    struct job job = {.stream = stream, .before = transfer, .before_count = 1};
    return scheduler_run(scheduler, &job, NULL, error);
}
