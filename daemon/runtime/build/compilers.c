#include "daemon/runtime/build/compilers.h"

#include "daemon/base/allocate.h"
#include "daemon/base/clock.h"
#include "daemon/base/log.h"
#include "daemon/base/workers.h"

#define LEAST_BACKLOG 6 /* fewer builds are over before another helper has started */
#define EXTRA_IDLE_SECONDS 3
#define IDLE_SECONDS 10
#define BUILDS_IN_A_LIFE 256      /* since drivers keep memory and mappings of every build */
#define RETRY_AFTER (60 * SECOND) /* once a helper could not start */
#define QUIET_TIME (60 * SECOND)
#define BACKGROUND_NICENESS 10

/* Helpers of one priority, which a process cannot raise again, and the orders that they take. */
struct crew {
    enum urgency first; /* and the one after it */
    int niceness;
    size_t most, count, idle, waiting;
    atomic_bool is_recalled; /* its build must not go on at a low priority */
};

struct sighting {
    uint64_t connection; /* 0: none */
    int64_t time;
};

struct compilers {
    const struct build_context *context;
    struct workers *threads; /* one looks after each helper, and one compiles here */

    pthread_mutex_t lock;
    pthread_cond_t changed;
    struct list orders[URGENCY_COUNT];
    struct crew prompt, background;
    int64_t next_start;
    bool stopping, is_compiling_here;
    struct order *order_in_background;
    struct order *order_here; /* NULL for the warm-up */
    struct task task_here;

    pthread_mutex_t sightings_lock;
    struct sighting latest, earlier; /* of two connections, so one is another than whoever asks */
};

struct post {
    struct task task;
    struct compilers *compilers;
    struct crew *crew;
    bool is_extra; /* orders are being filled without it */
    struct compile_helper helper;
};

static void compilers_assign(struct compilers *compilers);

/* Neighbours */

void compilers_note_job(struct compilers *compilers, uint64_t connection) {
    pthread_mutex_lock(&compilers->sightings_lock);
    if (compilers->latest.connection && compilers->latest.connection != connection)
        compilers->earlier = compilers->latest;
    compilers->latest = (struct sighting){connection, clock_now()};
    pthread_mutex_unlock(&compilers->sightings_lock);
}

void compilers_note_leaving(struct compilers *compilers, uint64_t connection) {
    pthread_mutex_lock(&compilers->sightings_lock);
    if (compilers->latest.connection == connection)
        compilers->latest = compilers->earlier;
    if (compilers->earlier.connection == connection ||
        compilers->earlier.connection == compilers->latest.connection)
        compilers->earlier = (struct sighting){0};
    pthread_mutex_unlock(&compilers->sightings_lock);
}

static bool order_has_neighbour(struct compilers *compilers, const struct order *order) {
    pthread_mutex_lock(&compilers->sightings_lock);
    bool is_latest = compilers->latest.connection == order->origin.connection;
    struct sighting other = is_latest ? compilers->earlier : compilers->latest;
    pthread_mutex_unlock(&compilers->sightings_lock);
    return other.connection && clock_now() < other.time + QUIET_TIME;
}

/* The queue. All of these need the lock. */

static struct crew *order_crew(struct compilers *compilers, const struct order *order) {
    return order->urgency < compilers->background.first ? &compilers->prompt
                                                        : &compilers->background;
}

static void order_enqueue(struct compilers *compilers, struct order *order, enum urgency urgency) {
    order->urgency = urgency;
    order->is_waiting = true;
    order_crew(compilers, order)->waiting++;
    list_append(&compilers->orders[urgency], &order->link);
    compilers_assign(compilers);
}

static struct order *order_take(struct compilers *compilers, struct order *order) {
    order->is_waiting = false;
    order->taken_at = clock_now();
    order_crew(compilers, order)->waiting--;
    list_remove(&order->link);
    return order;
}

/* The crew must have one waiting. */
static struct order *crew_next_order(struct compilers *compilers, const struct crew *crew) {
    enum urgency urgency = crew->first;
    while (list_is_empty(&compilers->orders[urgency]))
        urgency++;
    return CONTAINER_OF(compilers->orders[urgency].next, struct order, link);
}

/* In this process */

/* Loads the order's binary. Failing that, or with none, it compiles the source. */
static void order_complete(const struct build_context *context, struct order *order) {
    struct watch *watch = watch_claim(context->watchdog, WATCH_BUILD);
    watch_start(watch, order->key);
    if (!build_load(context->device, &order->build))
        build_from_source(context->device, order->name, order->source, &order->build,
                          &order->error);
    watch_return(watch);
}

static void compile_here(struct task *task) {
    struct compilers *compilers = CONTAINER_OF(task, struct compilers, task_here);
    struct order *order = compilers->order_here;
    if (order) {
        order_complete(compilers->context, order);
        order->finish(order);
    } else {
        build_warm_up(compilers->context->device);
    }
    pthread_mutex_lock(&compilers->lock);
    compilers->is_compiling_here = false;
    compilers_assign(compilers);
    pthread_mutex_unlock(&compilers->lock);
}

static void compilers_start_here(struct compilers *compilers, struct order *order) {
    compilers->is_compiling_here = true;
    compilers->order_here = order;
    workers_post(compilers->threads, &compilers->task_here, compile_here);
}

/* In helpers */

/* NULL when it is time to leave. */
static struct order *post_await_order(struct post *post) {
    struct compilers *compilers = post->compilers;
    struct crew *crew = post->crew;
    uint64_t seconds = post->is_extra ? EXTRA_IDLE_SECONDS : IDLE_SECONDS;
    uint64_t allowed = compilers->context->settings->idle_seconds;
    struct timespec until;
    clock_gettime(CLOCK_REALTIME, &until);
    until.tv_sec += (time_t)(seconds < allowed ? seconds : allowed);
    pthread_mutex_lock(&compilers->lock);
    crew->idle++;
    for (int late = 0; !crew->waiting && !compilers->stopping && !late;)
        late = pthread_cond_timedwait(&compilers->changed, &compilers->lock, &until);
    crew->idle--;
    struct order *order =
        crew->waiting ? order_take(compilers, crew_next_order(compilers, crew)) : NULL;
    if (crew == &compilers->background)
        compilers->order_in_background = order;
    pthread_mutex_unlock(&compilers->lock);
    return order;
}

/* False if the helper is lost. Its death may be no fault of the order's, which gets a second. */
static bool post_fill(struct post *post, struct order *order) {
    struct compilers *compilers = post->compilers;
    enum helper_outcome outcome = compile_helper_build(&post->helper, order->name, order->source,
                                                       compilers->context->settings->build_seconds,
                                                       &order->build, &order->error);
    bool is_lost = outcome == HELPER_DIED || outcome == HELPER_HUNG;
    pthread_mutex_lock(&compilers->lock);
    bool starts_again =
        is_lost && (post->crew->is_recalled || (outcome == HELPER_DIED && !order->has_lost_helper));
    if (order == compilers->order_in_background) {
        compilers->order_in_background = NULL;
        post->crew->is_recalled = compilers->stopping;
    }
    if (starts_again) {
        order->has_lost_helper |= outcome == HELPER_DIED;
        order_enqueue(compilers, order, order->urgency);
    }
    pthread_mutex_unlock(&compilers->lock);
    if (starts_again)
        return false;
    if (is_lost)
        log_write(LOG_WARNING, "in the build of %s, %s", order->name, order->error.message);
    if (outcome == HELPER_BUILT)
        order_complete(compilers->context, order);
    order->finish(order);
    return !is_lost;
}

/* An extra helper takes no order until it can fill one as fast as the others. */
static bool post_start(struct post *post) {
    const struct build_context *context = post->compilers->context;
    uint64_t seconds = context->settings->build_seconds;
    if (!compile_helper_start(&post->helper, context->helper_setup, context->device, seconds))
        return false;
    struct build build = {0};
    bool warm = !post->is_extra ||
                compile_helper_build(&post->helper, "warm", BUILD_WARM_UP_SOURCE, seconds, &build,
                                     &(struct gpufuse_error){0}) <= HELPER_REFUSED;
    build_free(&build);
    return warm;
}

static void post_keep(struct task *task) {
    struct post *post = CONTAINER_OF(task, struct post, task);
    struct compilers *compilers = post->compilers;
    bool started = post_start(post);
    if (!started && !post->crew->is_recalled)
        log_write(LOG_INFO, "a compile helper did not start, so builds may hold up jobs");
    struct order *order;
    for (int builds = 0; started && builds < BUILDS_IN_A_LIFE; builds++)
        if (!(order = post_await_order(post)) || !post_fill(post, order))
            break;

    pthread_mutex_lock(&compilers->lock);
    post->crew->count--;
    if (!started)
        compilers->next_start = clock_now() + RETRY_AFTER;
    compilers_assign(compilers);
    pthread_mutex_unlock(&compilers->lock);
    compile_helper_stop(&post->helper);
    free(post);
}

/* Who does what. All of these need the lock. */

static bool crew_hire(struct compilers *compilers, struct crew *crew, bool is_extra) {
    if (crew->count >= crew->most || crew->count >= compilers->context->settings->assistants ||
        compilers->stopping || clock_now() < compilers->next_start)
        return false;
    struct post *post = malloc(sizeof *post);
    if (!post)
        return false;
    *post =
        (struct post){.compilers = compilers,
                      .crew = crew,
                      .is_extra = is_extra,
                      .helper = {.niceness = crew->niceness, .is_recalled = &crew->is_recalled}};
    crew->count++;
    workers_post(compilers->threads, &post->task, post_keep);
    return true;
}

static void crew_assign(struct compilers *compilers, struct crew *crew) {
    if (crew->waiting <= crew->idle)
        return;
    struct order *next = crew_next_order(compilers, crew);
    bool harms_no_one = crew == &compilers->prompt && !order_has_neighbour(compilers, next);
    bool goes_here = harms_no_one || (crew->count == 0 && !crew_hire(compilers, crew, false));
    if (goes_here && !compilers->is_compiling_here)
        compilers_start_here(compilers, order_take(compilers, next));
    while (crew->waiting + 1 >= LEAST_BACKLOG + crew->count && crew_hire(compilers, crew, true))
        continue;
}

static void compilers_assign(struct compilers *compilers) {
    crew_assign(compilers, &compilers->prompt);
    crew_assign(compilers, &compilers->background);
    pthread_cond_broadcast(&compilers->changed);
}

void compilers_order(struct compilers *compilers, struct order *order, enum urgency urgency) {
    pthread_mutex_lock(&compilers->lock);
    order_enqueue(compilers, order, urgency);
    pthread_mutex_unlock(&compilers->lock);
}

void compilers_hasten(struct compilers *compilers, struct order *order, enum urgency urgency) {
    pthread_mutex_lock(&compilers->lock);
    if (order->is_waiting) {
        order_enqueue(compilers, order_take(compilers, order), urgency);
    } else if (order == compilers->order_in_background) {
        order->urgency = urgency;
        if (order_crew(compilers, order) == &compilers->prompt)
            compilers->background.is_recalled = true;
    }
    pthread_mutex_unlock(&compilers->lock);
}

void compilers_wind_down(struct compilers *compilers) {
    pthread_mutex_lock(&compilers->lock);
    compilers->stopping = true;
    compilers->background.is_recalled = true;
    pthread_cond_broadcast(&compilers->changed);
    pthread_mutex_unlock(&compilers->lock);
}

struct compilers *compilers_create(const struct build_context *context, size_t width,
                                   struct gpufuse_error *error) {
    struct compilers *compilers = allocate(1, sizeof *compilers, error);
    if (!compilers)
        return NULL;
    bool has_helpers = !context->device->is_simulator;
    *compilers = (struct compilers){
        .context = context,
        .threads = workers_create("compiler", width + 2, error),
        .prompt = {.first = URGENCY_JOB, .most = width > 1 ? width - 1 : has_helpers},
        .background = {.first = URGENCY_AHEAD,
                       .niceness = BACKGROUND_NICENESS,
                       .most = has_helpers},
    };
    if (!compilers->threads) {
        free(compilers);
        return NULL;
    }
    pthread_mutex_init(&compilers->lock, NULL);
    pthread_mutex_init(&compilers->sightings_lock, NULL);
    pthread_cond_init(&compilers->changed, NULL);
    for (size_t i = 0; i < URGENCY_COUNT; i++)
        list_init(&compilers->orders[i]);
    if (!device_uses_host_cores(context->device))
        compilers_start_here(compilers, NULL);
    return compilers;
}

void compilers_free(struct compilers *compilers) {
    if (!compilers)
        return;
    struct list cancelled;
    list_init(&cancelled);
    compilers_wind_down(compilers);
    pthread_mutex_lock(&compilers->lock);
    for (size_t i = 0; i < URGENCY_COUNT; i++)
        LIST_EACH(link, &compilers->orders[i]) {
            list_append(&cancelled,
                        &order_take(compilers, CONTAINER_OF(link, struct order, link))->link);
        }
    pthread_mutex_unlock(&compilers->lock);
    for (struct list *link; (link = list_take(&cancelled));) {
        struct order *order = CONTAINER_OF(link, struct order, link);
        error_set(&order->error, GPUFUSE_ERROR_CANCELLED, "the daemon is stopping");
        order->finish(order);
    }
    workers_free(compilers->threads);
    free(compilers);
}
