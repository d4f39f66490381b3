#include "daemon/runtime/device/watchdog.h"

#include "daemon/base/allocate.h"
#include "daemon/base/log.h"
#include "proto/buffer.h"

#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define CRASH_SIGNAL_COUNT 4

/* SIGFPE is not among them: PoCL has a use for it. */
static const int crash_signals[CRASH_SIGNAL_COUNT] = {SIGSEGV, SIGBUS, SIGILL, SIGABRT};

struct watch {
    atomic_bool claimed, running, may_compile;
    _Atomic pid_t builder; /* the thread of a build; 0 for a slice */
    _Atomic uint64_t seconds;
    const struct key *_Atomic of_crash, *_Atomic of_hang; /* the suspects */
};

struct watchdog {
    const struct settings *settings;
    void (*alarm)(void *);
    void *context;
    char path[PATH_MAX];
    struct buffer quarantined; /* keys */
    struct watch watches[MAX_WATCHES];
    struct sigaction previous[CRASH_SIGNAL_COUNT];
    atomic_bool deciding, decided;
    struct gpufuse_error verdict;
};

/* The daemon's one mutable global: a signal handler has no other way to its data. */
static struct watchdog *_Atomic crash_watchdog;

/* Safe in a signal handler. */
static void watchdog_blame(const struct watchdog *watchdog, const struct key *suspect) {
    int file = suspect ? open(watchdog->path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0644) : -1;
    if (file < 0)
        return;
    char line[KEY_TEXT_SIZE];
    key_format(suspect, line);
    line[KEY_TEXT_SIZE - 1] = '\n';
    if (write(file, line, sizeof line) > 0)
        fsync(file);
    close(file);
}

static void watchdog_blame_thread(const struct watchdog *watchdog, pid_t thread) {
    for (size_t i = 0; i < MAX_WATCHES; i++)
        if (watchdog->watches[i].builder == thread)
            watchdog_blame(watchdog, watchdog->watches[i].of_crash);
}

static void watchdog_on_crash(int number, siginfo_t *information, void *context) {
    (void)context;
    struct watchdog *watchdog = crash_watchdog;
    pid_t builder = 0;
    for (size_t i = 0; i < MAX_WATCHES; i++)
        if (watchdog->watches[i].running && watchdog->watches[i].builder == gettid())
            builder = gettid();
    watchdog_blame_thread(watchdog, builder);
    for (size_t i = 0; i < CRASH_SIGNAL_COUNT; i++)
        sigaction(crash_signals[i], &watchdog->previous[i], NULL);
    /* A fault happens again on return, and reaches the previous handler with its details. */
    if (information->si_code <= 0)
        raise(number);
}

static void watchdog_read_quarantine(struct watchdog *watchdog) {
    FILE *file = fopen(watchdog->path, "re");
    if (!file)
        return;
    char word[2 * KEY_TEXT_SIZE];
    struct key key;
    while (fscanf(file, "%100s", word) == 1)
        if (key_parse(word, &key) && buffer_append(&watchdog->quarantined, &key, sizeof key))
            log_write(LOG_WARNING, "kernel %.12s is in quarantine: see %s", word, watchdog->path);
    fclose(file);
}

struct watchdog *watchdog_create(const char *cache_path, const struct settings *settings,
                                 void (*alarm)(void *), void *context,
                                 struct gpufuse_error *error) {
    struct watchdog *watchdog = allocate(1, sizeof *watchdog, error);
    if (!watchdog)
        return NULL;
    watchdog->settings = settings;
    watchdog->alarm = alarm;
    watchdog->context = context;
    snprintf(watchdog->path, sizeof watchdog->path, "%s.quarantine", cache_path);
    watchdog_read_quarantine(watchdog);
    crash_watchdog = watchdog;
    struct sigaction action = {.sa_sigaction = watchdog_on_crash,
                               .sa_flags = SA_SIGINFO | SA_ONSTACK};
    for (size_t i = 0; i < CRASH_SIGNAL_COUNT; i++)
        sigaction(crash_signals[i], &action, &watchdog->previous[i]);
    return watchdog;
}

void watchdog_free(struct watchdog *watchdog) {
    if (!watchdog)
        return;
    for (size_t i = 0; i < CRASH_SIGNAL_COUNT; i++)
        sigaction(crash_signals[i], &watchdog->previous[i], NULL);
    buffer_free(&watchdog->quarantined);
    free(watchdog);
}

bool watchdog_allows(const struct watchdog *watchdog, const struct key *kernel,
                     struct gpufuse_error *error) {
    char text[KEY_TEXT_SIZE];
    for (size_t at = 0; at < watchdog->quarantined.size; at += sizeof *kernel)
        if (memcmp(watchdog->quarantined.data + at, kernel, sizeof *kernel) == 0)
            return error_set(error, GPUFUSE_ERROR_DEVICE,
                             "kernel %.12s is in quarantine, because it crashed or hung the daemon "
                             "(it is listed in %s)",
                             key_format(kernel, text), watchdog->path);
    return true;
}

static void watchdog_decide(struct watchdog *watchdog, const struct gpufuse_error *verdict) {
    if (atomic_exchange(&watchdog->deciding, true))
        return;
    watchdog->verdict = *verdict;
    watchdog->verdict.code = GPUFUSE_ERROR_DEVICE;
    watchdog->decided = true;
    watchdog->alarm(watchdog->context);
}

static bool watchdog_has_long_build(const struct watchdog *watchdog) {
    for (const struct watch *watch = watchdog->watches; watch < watchdog->watches + MAX_WATCHES;
         watch++)
        if (watch->running && watch->may_compile && watch->seconds > 0)
            return true;
    return false;
}

/* A driver may make a launch wait for its compiler, so that time does not count for a slice. */
void watchdog_tick(struct watchdog *watchdog) {
    const struct settings *settings = watchdog->settings;
    bool is_held_up = watchdog_has_long_build(watchdog);
    for (struct watch *watch = watchdog->watches; watch < watchdog->watches + MAX_WATCHES;
         watch++) {
        bool may_compile = watch->may_compile;
        uint64_t limit = may_compile ? settings->build_seconds : settings->hang_seconds;
        if (!watch->running || (is_held_up && !may_compile) || ++watch->seconds <= limit)
            continue;
        struct gpufuse_error verdict;
        error_set(&verdict, GPUFUSE_ERROR_DEVICE, "%s has hung for over %" PRIu64 " s",
                  watch->builder ? "the driver's compiler" : "a kernel or copy", limit);
        watchdog_blame(watchdog, watch->of_hang);
        watchdog_decide(watchdog, &verdict);
        return;
    }
}

void watchdog_report_loss(struct watchdog *watchdog, const struct gpufuse_error *cause) {
    struct gpufuse_error verdict = *cause;
    error_prefix(&verdict, "the device was lost");
    watchdog_blame_thread(watchdog, 0);
    watchdog_decide(watchdog, &verdict);
}

const struct gpufuse_error *watchdog_verdict(struct watchdog *watchdog) {
    return watchdog->decided ? &watchdog->verdict : NULL;
}

struct watch *watch_claim(struct watchdog *watchdog, enum watch_kind kind) {
    size_t i = 0;
    while (atomic_exchange(&watchdog->watches[i].claimed, true))
        i = (i + 1) % MAX_WATCHES;
    watchdog->watches[i].builder = kind == WATCH_BUILD ? gettid() : 0;
    return &watchdog->watches[i];
}

void watch_return(struct watch *watch) {
    watch_stop(watch);
    watch->claimed = false;
}

static void watch_begin(struct watch *watch, const struct key *of_crash, const struct key *of_hang,
                        bool may_compile) {
    watch->seconds = 0;
    watch->of_crash = of_crash;
    watch->of_hang = of_hang;
    watch->may_compile = may_compile;
    watch->running = true;
}

void watch_start(struct watch *watch, const struct key *suspect) {
    watch_begin(watch, suspect, suspect, watch->builder != 0);
}

void watch_start_first_run(struct watch *watch, const struct key *kernel,
                           const struct key *at_size) {
    watch_begin(watch, kernel ? kernel : at_size, at_size, true);
}

void watch_see_running(struct watch *watch) {
    if (watch->may_compile)
        watch_begin(watch, watch->of_crash, watch->of_hang, false);
}

void watch_stop(struct watch *watch) {
    watch->running = false;
    watch->of_crash = watch->of_hang = NULL;
}
