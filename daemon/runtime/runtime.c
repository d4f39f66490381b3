#include "daemon/runtime/runtime.h"

#include "daemon/base/clock.h"
#include "daemon/cache/cache.h"
#include "daemon/runtime/scheduler.h"
#include "daemon/runtime/weights.h"

#define ERRAND_THREADS 16
#define PLANNER_THREADS 64

static bool runtime_start_workers(struct runtime *runtime, struct gpufuse_error *error) {
    return (runtime->errands = workers_create("errand", ERRAND_THREADS, error)) &&
           (runtime->planners = workers_create("planner", PLANNER_THREADS, error)) &&
           (runtime->tuner = workers_create("tuner", 1, error)) &&
           (runtime->background_tuner = workers_create("idle tuner", 1, error));
}

bool runtime_open(struct runtime *runtime, const struct runtime_options *options,
                  struct gpufuse_error *error) {
    const struct settings *settings = runtime->settings = options->settings;
    struct device *device = &runtime->device;
    trace_init(&runtime->trace);
    if (!device_open(device, options->device, options->target, error))
        return false;
    cl_int status;
    runtime->pinning = clCreateCommandQueue(device->context, device->id, 0, &status);
    return driver_check(status, "creating a queue", error) &&
           runtime_start_workers(runtime, error) &&
           (runtime->watchdog = watchdog_create(options->cache_path, settings, options->alarm,
                                                options->context, error)) &&
           (runtime->cache =
                cache_open(options->cache_path, device->name, device->driver, settings, error)) &&
           (runtime->allocator = allocator_create(device, settings, runtime->errands, error)) &&
           (runtime->weights = weights_create(runtime, error)) &&
           (runtime->programs = programs_create(runtime, error)) &&
           (runtime->scheduler = scheduler_create(runtime, error));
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
}

bool runtime_has_tasks(struct runtime *runtime) {
    return workers_load(runtime->errands) || workers_load(runtime->planners) ||
           workers_load(runtime->tuner) || workers_load(runtime->background_tuner);
}

int64_t runtime_spin_time(const struct runtime *runtime) {
    /* On a CPU device, polling would take a core from the kernels. */
    bool shares_cores = runtime->device.is_cpu || runtime->device.is_simulator;
    return shares_cores ? 0 : (int64_t)runtime->settings->spin_microseconds * MICROSECOND;
}

bool runtime_keeps_memory(struct runtime *runtime) {
    return allocator_pooled_bytes(runtime->allocator) || weights_count(runtime->weights).idle_bytes;
}

void runtime_expire(struct runtime *runtime, int64_t time) {
    weights_expire(runtime->weights, time);
    allocator_expire(runtime->allocator, time);
}
