#include "daemon/runtime/runtime.h"

#include "daemon/base/clock.h"
#include "daemon/base/log.h"
#include "daemon/runtime/tune/matrix_self_test.h"
#include "proto/error.h"

#include <argz.h>
#include <semaphore.h>
#include <stdlib.h>
#include <unistd.h>

#define ERRAND_THREADS 16
#define PLANNER_THREADS 64

static bool runtime_start_workers(struct runtime *runtime, struct gpufuse_error *error) {
    return (runtime->engine.errands = workers_create("errand", ERRAND_THREADS, error)) &&
           (runtime->planners = workers_create("planner", PLANNER_THREADS, error)) &&
           (runtime->tuner = workers_create("tuner", 1, error)) &&
           (runtime->idle_tuner = workers_create("idle tuner", 1, error));
}

static bool runtime_start_engine(struct runtime *runtime, const struct runtime_options *options,
                                 struct gpufuse_error *error) {
    const struct settings *settings = options->settings;
    struct engine *engine = &runtime->engine;
    const struct device *device = engine->device = &runtime->device;
    engine->cache = cache_open(options->cache_path, device->name, device->driver, settings, error);
    struct build_context builds = {.device = device,
                                   .settings = settings,
                                   .cache = engine->cache,
                                   .watchdog = runtime->watchdog,
                                   .trace = &runtime->trace,
                                   .helper_setup = &runtime->helper_setup};
    if (!engine->cache ||
        !(engine->allocator = allocator_create(device, settings, engine->errands, error)))
        return false;
    struct dispatch_context dispatch = {.device = device,
                                        .allocator = engine->allocator,
                                        .counts = &runtime->counts,
                                        .settings = settings,
                                        .watchdog = runtime->watchdog,
                                        .trace = &runtime->trace};
    return (engine->programs = programs_create(&builds, error)) &&
           (engine->scheduler = scheduler_create(&dispatch, error)) &&
           (engine->weights = weights_create(engine->allocator, engine->scheduler, engine->errands,
                                             settings, error));
}

struct proving {
    struct task task;
    struct runtime *runtime;
    sem_t done;
};

static void proving_run(struct task *task) {
    struct proving *proving = CONTAINER_OF(task, struct proving, task);
    matrix_self_test_run(&proving->runtime->engine, &proving->runtime->device.target);
    programs_reset_counts(proving->runtime->engine.programs);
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
    struct device *device = &runtime->device;
    struct helper_setup *setup = &runtime->helper_setup;
    *setup = (struct helper_setup){.device = options->device, .target = options->target};
    trace_init(&runtime->trace);
    if (argz_create(environ, &setup->environment, &setup->environment_size) != 0)
        return error_out_of_memory(error);
    if (!device_open(device, options->device, options->target, error))
        return false;
    if (device->target.matrix > options->matrix)
        device->target.matrix = options->matrix;
    cl_int status;
    runtime->engine.pinning = clCreateCommandQueue(device->context, device->id, 0, &status);
    bool opened = driver_check(status, "creating a queue", error) &&
                  runtime_start_workers(runtime, error) &&
                  (runtime->watchdog = watchdog_create(options->cache_path, options->settings,
                                                       options->alarm, options->context, error)) &&
                  runtime_start_engine(runtime, options, error);
    if (opened && device->target.matrix > MATRIX_PORTABLE)
        runtime_prove(runtime);
    return opened;
}

void runtime_close(struct runtime *runtime) {
    if (runtime->engine.programs)
        compilers_wind_down(programs_compilers(runtime->engine.programs));
    workers_free(runtime->tuner);
    workers_free(runtime->idle_tuner);
    workers_free(runtime->planners);
    workers_drain(runtime->engine.errands);
    scheduler_free(runtime->engine.scheduler);
    programs_free(runtime->engine.programs);
    weights_free(runtime->engine.weights);
    workers_free(runtime->engine.errands);
    allocator_free(runtime->engine.allocator);
    cache_close(runtime->engine.cache);
    watchdog_free(runtime->watchdog);
    if (runtime->engine.pinning)
        clReleaseCommandQueue(runtime->engine.pinning);
    device_close(&runtime->device);
    free(runtime->helper_setup.environment);
}

bool runtime_has_tasks(struct runtime *runtime) {
    return workers_load(runtime->engine.errands) || workers_load(runtime->planners) ||
           workers_load(runtime->tuner) || workers_load(runtime->idle_tuner) ||
           programs_are_building(runtime->engine.programs);
}

bool runtime_keeps_memory(struct runtime *runtime) {
    return allocator_pooled_bytes(runtime->engine.allocator) ||
           weights_count(runtime->engine.weights).idle_bytes;
}

void runtime_expire(struct runtime *runtime, int64_t time) {
    weights_expire(runtime->engine.weights, time);
    allocator_expire(runtime->engine.allocator, time);
}
