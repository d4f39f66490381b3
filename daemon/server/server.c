#include "daemon/server/server.h"

#include "daemon/base/allocate.h"
#include "daemon/base/clock.h"
#include "daemon/base/log.h"
#include "daemon/runtime/dispatch/batch.h"
#include "daemon/server/jobs/submission.h"
#include "daemon/server/requests/publishing.h"
#include "daemon/server/requests/reports.h"
#include "daemon/server/requests/session.h"
#include "daemon/server/setup/listener.h"

#include <inttypes.h>
#include <sys/signalfd.h>
#include <systemd/sd-daemon.h>
#include <unistd.h>

#define ACCEPTS_EACH_TURN 32
#define EVENTS_PERIOD (50 * MICROSECOND) /* while only rings are busy */

struct server {
    const struct server_options *options;
    struct settings settings;
    struct runtime runtime;
    struct services services;
    struct listener listener;
    int signals; /* a signalfd */

    uv_loop_t loop;
    uv_poll_t listener_poll, signal_poll;
    uv_timer_t housekeeping, heartbeat, lull;
    uv_prepare_t before_sleep;
    struct mailbox mailbox;
    int64_t last_activity, next_expiry, next_events;
    bool is_busy; /* housekeeping comes each second */
    struct detour expiry;
};

/* Timers */

static void expiry_work(struct detour *detour) {
    struct server *server = CONTAINER_OF(detour, struct server, expiry);
    runtime_expire(&server->runtime, clock_now() - (int64_t)server->settings.idle_seconds * SECOND);
}

static void expiry_resume(struct detour *detour) {
    detour->gate = NULL;
}

/* Comes each second while there is work, rarely while memory is kept for later, and else never. */
static void server_keep_house(uv_timer_t *timer) {
    struct server *server = timer->loop->data;
    struct runtime *runtime = &server->runtime;
    int64_t now = clock_now(), period = (int64_t)server->settings.idle_seconds * SECOND / 8;
    watchdog_tick(runtime->watchdog);
    server->is_busy = now < server->last_activity + SECOND || runtime_has_tasks(runtime) ||
                      server->services.users.quota->used[RESOURCE_JOBS] > 0;
    bool keeps_memory = runtime_keeps_memory(runtime);
    if (keeps_memory && now >= server->next_expiry && !server->expiry.gate &&
        !server->services.stopping) {
        server->next_expiry = now + period;
        detour_start(&server->expiry, &server->services.users.own->errands, expiry_work,
                     expiry_resume);
    }
    if (server->is_busy || keeps_memory)
        uv_timer_start(timer, server_keep_house,
                       1000 + (server->is_busy ? 0 : (uint64_t)(period / MILLISECOND)), 0);
}

/* Says that there is work, which the watchdog should keep an eye on. */
static void server_note_activity(struct server *server) {
    server->last_activity = clock_now();
    if (!server->is_busy)
        uv_timer_start(&server->housekeeping, server_keep_house, 1000, 0);
    server->is_busy = true;
}

static void server_on_heartbeat(uv_timer_t *timer) {
    struct server *server = timer->loop->data;
    if (scheduler_answers(server->runtime.engine.scheduler))
        sd_notify(0, "WATCHDOG=1");
}

/* Signals */

static void warn_if_over(const char *setting, uint64_t value, uint64_t most) {
    if (value > most && value != UNLIMITED)
        log_write(LOG_WARNING, "%s is %" PRIu64 ", but counts as %" PRIu64 ", its greatest",
                  setting, value, most);
}

static bool server_configure(struct server *server, struct configuration *configuration,
                             struct gpufuse_error *error) {
    enum tune_mode mode;
    if (!configuration_read(configuration, server->options->configuration_path, error))
        return false;
    if (server->options->tune && tune_mode_parse(server->options->tune, &mode))
        configuration->settings.tune = mode;
    warn_if_over("nesting", configuration->settings.nesting, MESSAGE_MAX_DEPTH);
    warn_if_over("batch_jobs", configuration->settings.batch_jobs, MAX_BATCH_JOBS);
    configuration_apply(configuration, &server->settings);
    return true;
}

static void server_reload(struct server *server) {
    struct configuration configuration;
    struct gpufuse_error error;
    sd_notifyf(0, "RELOADING=1\nMONOTONIC_USEC=%" PRId64, clock_now() / MICROSECOND);
    if (server_configure(server, &configuration, &error)) {
        publishers_start(&server->services.publishing, &configuration);
        server->next_expiry = 0;
        server_note_activity(server);
        log_write(LOG_INFO, "reloaded the configuration");
    } else {
        log_write(LOG_ERR, "the configuration stays as it was: %s", error.message);
    }
    configuration_free(&configuration);
    sd_notify(0, "READY=1");
}

/* The first time, what has been asked is still done. The second time, it is abandoned. */
static void server_stop(struct server *server) {
    LIST_EACH(link, &server->services.clients.all) {
        struct client *client = CONTAINER_OF(link, struct client, link);
        if (server->services.stopping)
            client_close(client);
        else
            client_wind_down(client);
    }
    if (server->services.stopping)
        return;
    sd_notify(0, "STOPPING=1");
    server->services.stopping = true;
    server->services.workloads.improvements.stopping = true;
    uv_close((uv_handle_t *)&server->listener_poll, NULL);
    listener_close(&server->listener);
    publishers_stop(&server->services.publishing);
    traces_end(&server->services.traces, NULL);
}

/* A client that has not been accepted yet loses only its greeting, and can start another daemon. */
static void server_on_lull(uv_timer_t *timer) {
    struct server *server = timer->loop->data;
    int64_t left = server->options->leave_after * SECOND;
    if (list_is_empty(&server->services.clients.all) && !runtime_has_tasks(&server->runtime))
        left -= clock_now() - server->last_activity;
    if (left > 0) {
        uv_timer_start(timer, server_on_lull, (uint64_t)(left / MILLISECOND) + 1, 0);
    } else if (!server->services.stopping) {
        log_write(LOG_INFO, "leaving, after %d s without a client", server->options->leave_after);
        server_stop(server);
    }
}

static void server_on_signal(uv_poll_t *poll, int status, int events) {
    (void)status, (void)events;
    struct server *server = poll->loop->data;
    struct signalfd_siginfo signal;
    if (read(server->signals, &signal, sizeof signal) != sizeof signal)
        return;
    if (signal.ssi_signo != SIGHUP)
        server_stop(server);
    else if (!server->services.stopping)
        server_reload(server);
}

/* Signals are read, not handled: a driver's compiler installs handlers of its own. This comes
 * before any thread starts, so that all have them blocked. */
static int signals_open(void) {
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, SIGTERM);
    sigaddset(&set, SIGINT);
    sigaddset(&set, SIGHUP);
    int descriptor = signalfd(-1, &set, SFD_NONBLOCK | SFD_CLOEXEC);
    sigaddset(&set, SIGPIPE);
    sigaddset(&set, SIGXFSZ);
    pthread_sigmask(SIG_BLOCK, &set, NULL);
    return descriptor;
}

/* The loop */

static void server_on_connection(uv_poll_t *poll, int status, int events) {
    (void)status, (void)events;
    struct server *server = poll->loop->data;
    for (int i = 0; i < ACCEPTS_EACH_TURN; i++) {
        bool is_surplus;
        int socket = listener_accept(&server->listener, &is_surplus);
        if (socket < 0)
            return;
        session_accept(&server->services, socket, is_surplus);
    }
}

static void server_on_alarm(void *context) {
    struct server *server = context;
    uv_async_send(&server->mailbox.bell);
}

/* Threads are stuck in the driver, so nothing can be freed or waited for. */
static _Noreturn void server_give_up(struct server *server, const struct gpufuse_error *verdict) {
    log_write(LOG_ERR, "%s; exiting, to be restarted", verdict->message);
    listener_close(&server->listener);
    LIST_EACH(link, &server->services.clients.all)
    client_fail_all(CONTAINER_OF(link, struct client, link), verdict);
    _exit(EXIT_FAILURE);
}

/* libuv runs the timers that are due before it sleeps, and they may leave clients to attend to. */
static void server_before_sleep(uv_prepare_t *prepare) {
    struct server *server = prepare->loop->data;
    if (!list_is_empty(&server->services.clients.stirred))
        uv_stop(prepare->loop);
}

/* Waking takes longer than a small job, so the loop polls during one, and for a moment after. Rings
 * and mail need no system call, so it then asks for events only now and then, unless a client
 * without rings is at work. */
static void server_await_events(struct server *server) {
    struct scheduler *scheduler = server->runtime.engine.scheduler;
    struct clients *clients = &server->services.clients;
    int64_t now = clock_now(), spin = scheduler_spin_time(scheduler);
    bool polls = scheduler_awaits_short_job(scheduler) || now < server->last_activity + spin;
    server->mailbox.is_polled = polls;
    if (polls && now < server->next_events && !clients_use_sockets(clients, now))
        return;
    server->next_events = now + EVENTS_PERIOD;
    bool sleeps = !polls && !server->mailbox.has_mail && clients_doze(clients);
    uv_run(&server->loop, sleeps ? UV_RUN_ONCE : UV_RUN_NOWAIT);
}

static void server_turn(struct server *server) {
    server_await_events(server);
    clients_read_rings(&server->services.clients, clock_now());
    const struct gpufuse_error *verdict = watchdog_verdict(server->runtime.watchdog);
    if (verdict)
        server_give_up(server, verdict);
    mailbox_deliver(&server->mailbox);
    if (!list_is_empty(&server->services.clients.stirred))
        server_note_activity(server);
    for (struct list *link; (link = list_take(&server->services.clients.stirred));)
        session_attend(CONTAINER_OF(link, struct client, stirred));
}

/* Once nobody is left, what was being built for the future is given up. */
static bool server_is_done(struct server *server) {
    if (!server->services.stopping || !list_is_empty(&server->services.clients.all) ||
        !list_is_empty(&server->services.publishing.publishers))
        return false;
    compilers_wind_down(programs_compilers(server->runtime.engine.programs));
    return !server->expiry.gate && server->services.workloads.improvements.count == 0;
}

/* Starting and ending */

static bool loop_check(int status, struct gpufuse_error *error) {
    return status == 0 || error_set(error, GPUFUSE_ERROR_SYSTEM, "cannot start the event loop: %s",
                                    uv_strerror(status));
}

static bool server_listen(struct server *server, struct gpufuse_error *error) {
    uv_loop_t *loop = &server->loop;
    if (!listener_open(&server->listener, &server->options->address, error) ||
        !loop_check(uv_poll_init(loop, &server->signal_poll, server->signals), error) ||
        !loop_check(uv_poll_init(loop, &server->listener_poll, server->listener.socket), error))
        return false;
    uv_poll_start(&server->signal_poll, UV_READABLE, server_on_signal);
    uv_poll_start(&server->listener_poll, UV_READABLE, server_on_connection);
    uv_prepare_init(loop, &server->before_sleep);
    uv_prepare_start(&server->before_sleep, server_before_sleep);
    uv_timer_init(loop, &server->housekeeping);
    uv_timer_init(loop, &server->heartbeat);
    uv_timer_init(loop, &server->lull);
    if (server->options->leave_after)
        uv_timer_start(&server->lull, server_on_lull, 0, 0);
    uint64_t microseconds;
    if (sd_watchdog_enabled(0, &microseconds) > 0)
        uv_timer_start(&server->heartbeat, server_on_heartbeat, 0, microseconds / 4000 + 1);
    return true;
}

static bool server_open_users(struct server *server, struct gpufuse_error *error) {
    struct users *users = &server->services.users;
    users->errands = server->runtime.engine.errands;
    users->planners = server->runtime.planners;
    users->tuner = server->runtime.tuner;
    gate_init(&server->services.workloads.improvements.tuning, server->runtime.idle_tuner,
              &server->mailbox, 1);
    if (!users_open(users, error))
        return false;
    server->services.workloads.own_account = &users->own->account;
    return true;
}

static bool server_open(struct server *server, struct gpufuse_error *error) {
    struct runtime_options options = server->options->runtime;
    options.settings = &server->settings;
    options.alarm = server_on_alarm;
    options.context = server;
    struct configuration configuration;
    bool opened = server_configure(server, &configuration, error) &&
                  loop_check(mailbox_open(&server->mailbox, &server->loop), error) &&
                  runtime_open(&server->runtime, &options, error) &&
                  server_open_users(server, error) && server_listen(server, error);
    if (opened) {
        const char *device = server->runtime.device.name;
        publishers_start(&server->services.publishing, &configuration);
        server_note_activity(server);
        log_write(LOG_INFO, "serving %s at %s", device, server->listener.address.sun_path);
        sd_notifyf(0, "READY=1\nSTATUS=Serving %s", device);
    }
    configuration_free(&configuration);
    return opened;
}

static void close_handle(uv_handle_t *handle, void *context) {
    (void)context;
    if (!uv_is_closing(handle))
        uv_close(handle, NULL);
}

static void server_close(struct server *server) {
    struct services *services = &server->services;
    publications_clear(&services->publishing.publications);
    LIST_EACH(link, &services->users.all)
    publications_clear(&CONTAINER_OF(link, struct user, account.link)->publications);
    workloads_close(&services->workloads);
    submissions_free_spare(&services->queues);
    runtime_close(&server->runtime);
    uv_walk(&server->loop, close_handle, NULL);
    uv_run(&server->loop, UV_RUN_DEFAULT);
    uv_loop_close(&server->loop);
    listener_close(&server->listener);
    users_close(&services->users);
    table_free(&services->clients.tickets);
    writer_free(&services->clients.reply);
}

static void server_init_services(struct server *server) {
    struct services *services = &server->services;
    const struct settings *settings = &server->settings;
    struct runtime *runtime = &server->runtime;
    *services = (struct services){
        .settings = settings,
        .runtime = runtime,
        .cache_path = server->options->runtime.cache_path,
        .started_at = clock_now(),
        .users = {.settings = settings, .mailbox = &server->mailbox},
        .clients = {.settings = settings, .loop = &server->loop, .dispatch = session_dispatch},
        .workloads = {.engine = &runtime->engine, .plans = {.settings = settings}},
        .publishing = {.loop = &server->loop, .socket = server->listener.address.sun_path},
    };
    struct list *lists[] = {&services->users.all,
                            &services->clients.all,
                            &services->clients.stirred,
                            &services->clients.awake,
                            &services->publishing.publications,
                            &services->publishing.publishers,
                            &services->publishing.parked_opens,
                            &services->traces,
                            &services->workloads.plans.by_use,
                            &services->workloads.improvements.under_way};
    for (size_t i = 0; i < sizeof lists / sizeof *lists; i++)
        list_init(lists[i]);
    uv_timer_init(&server->loop, &services->clients.pause_timer);
    queues_open(&services->queues, &runtime->engine, &server->mailbox, &server->loop);
    /* Below 2^52, so that a language whose only numbers are doubles can hold a handle. */
    randombytes_buf(&services->clients.last_handle, sizeof services->clients.last_handle);
    services->clients.last_handle >>= 12;
}

bool server_run(const struct server_options *options, struct gpufuse_error *error) {
    struct server server = {
        .options = options, .listener = {.socket = -1, .spare = -1}, .signals = signals_open()};
    if (!loop_check(uv_loop_init(&server.loop), error))
        return false;
    server.loop.data = &server;
    server_init_services(&server);
    if (!msgpack_zone_init(&server.services.zone, 64 * KIB))
        return error_out_of_memory(error);
    bool opened = server_open(&server, error);
    while (opened && !server_is_done(&server))
        server_turn(&server);
    server_close(&server);
    msgpack_zone_destroy(&server.services.zone);
    return opened;
}
