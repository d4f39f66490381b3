#include "daemon/runtime/runtime.h"

#include "daemon/base/clock.h"
#include "daemon/base/log.h"
#include "daemon/cache/cache.h"
#include "daemon/runtime/dispatch/scheduler.h"
#include "daemon/runtime/models/weights.h"
#include "daemon/runtime/tune/matrix_self_test.h"
#include "proto/error.h"

#include <argz.h>
#include <semaphore.h>
#include <stdlib.h>
#include <unistd.h>

#define ERRAND_THREADS 16
#define PLANNER_THREADS 64

static bool runtime_start_workers(struct runtime *runtime, struct gpufuse_error *error) {
    return (runtime->errands = workers_create("errand", ERRAND_THREADS, error)) &&
           (runtime->planners = workers_create("planner", PLANNER_THREADS, error)) &&
           (runtime->tuner = workers_create("tuner", 1, error)) &&
           (runtime->background_tuner = workers_create("idle tuner", 1, error));
}

struct proving {
    struct task task;
    struct runtime *runtime;
    sem_t done;
};

static void proving_run(struct task *task) {
    struct proving *proving = CONTAINER_OF(task, struct proving, task);
    matrix_self_test_run(proving->runtime);
    programs_reset_counts(proving->runtime->programs);
    sem_post(&proving->done);
}

/* There is no event loop yet, so this thread winds the watchdog. A self-test that hangs leaves its
 * kernel in quarantine, and fails at once after the restart. */
static void runtime_prove(struct runtime *runtime) {
    struct proving proving = {.runtime = runtime};
    sem_init(&proving.done, 0, 0);
    workers_post(runtime->planners, &proving.task, proving_run);
    for (struct timespec until; !watchdog_verdict(runtime->watchdog);) {
        clock_gettime(CLOCK_REALTIME, &until);
        until.tv_sec++;
        if (sem_timedwait(&proving.done, &until) == 0)
            return;
        watchdog_tick(runtime->watchdog);
    }
    log_write(LOG_ERR, "in a self-test, %s; exiting, to be restarted",
              watchdog_verdict(runtime->watchdog)->message);
    _exit(EXIT_FAILURE);
}

bool runtime_open(struct runtime *runtime, const struct runtime_options *options,
                  struct gpufuse_error *error) {
    const struct settings *settings = runtime->settings = options->settings;
    struct device *device = &runtime->device;
    runtime->options = *options;
    trace_init(&runtime->trace);
    if (argz_create(environ, &runtime->environment, &runtime->environment_size) != 0)
        return error_out_of_memory(error);
    if (!device_open(device, options->device, options->target, error))
        return false;
    if (device->target.matrix > options->matrix)
        device->target.matrix = options->matrix;
    cl_int status;
    runtime->pinning = clCreateCommandQueue(device->context, device->id, 0, &status);
    bool opened =
        driver_check(status, "creating a queue", error) && runtime_start_workers(runtime, error) &&
        (runtime->watchdog = watchdog_create(options->cache_path, settings, options->alarm,
                                             options->context, error)) &&
        (runtime->cache =
             cache_open(options->cache_path, device->name, device->driver, settings, error)) &&
        (runtime->allocator = allocator_create(device, settings, runtime->errands, error)) &&
        (runtime->weights = weights_create(runtime, error)) &&
        (runtime->programs = programs_create(runtime, error)) &&
        (runtime->scheduler = scheduler_create(runtime, error));
    if (opened && device->target.matrix > MATRIX_PORTABLE)
        runtime_prove(runtime);
    return opened;
}

void runtime_close(struct runtime *runtime) {
    workers_free(runtime->tuner);
    workers_free(runtime->background_tuner);
    workers_free(runtime->planners);
    workers_drain(runtime->errands);
    scheduler_free(runtime->scheduler);
    programs_free(runtime->programs);
    weights_free(runtime->weights);
    workers_free(runtime->errands);
    allocator_free(runtime->allocator);
    cache_close(runtime->cache);
    watchdog_free(runtime->watchdog);
    if (runtime->pinning)
        clReleaseCommandQueue(runtime->pinning);
    device_close(&runtime->device);
    free(runtime->environment);
}

bool runtime_has_tasks(struct runtime *runtime) {
    return workers_load(runtime->errands) || workers_load(runtime->planners) ||
           workers_load(runtime->tuner) || workers_load(runtime->background_tuner);
}

int64_t runtime_spin_time(const struct runtime *runtime) {
    /* On a CPU device, polling would take a core from the kernels. */
    bool shares_cores = device_uses_host_cores(&runtime->device);
    return shares_cores ? 0 : (int64_t)runtime->settings->spin_microseconds * MICROSECOND;
}

bool runtime_keeps_memory(struct runtime *runtime) {
    return allocator_pooled_bytes(runtime->allocator) || weights_count(runtime->weights).idle_bytes;
}

void runtime_expire(struct runtime *runtime, int64_t time) {
    weights_expire(runtime->weights, time);
    allocator_expire(runtime->allocator, time);
}
