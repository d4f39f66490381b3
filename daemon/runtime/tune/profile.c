#include "daemon/runtime/tune/profile.h"

#include "daemon/base/allocate.h"
#include "daemon/runtime/tune/trial.h"

#include <math.h>

#define ROUNDS 3
#define LONG_US 1e5 /* of a kernel that is timed only twice */

/* Bytes read and written in a microsecond; 0 if there is no room to find out. */
static double measure_copies(const struct engine *engine, struct stream *stream,
                             struct quota *quota) {
    const struct device *device = engine->device;
    uint64_t most = device->is_simulator ? KIB : device->is_cpu ? 32 * MIB : 1024 * MIB;
    uint64_t bytes = MIN(most, device->memory_bytes / 64);
    struct memory *ends[] = {memory_allocate(engine->allocator, quota, bytes, NULL),
                             memory_allocate(engine->allocator, quota, bytes, NULL)};
    double rate = 0;
    for (int i = 0; ends[0] && ends[1] && i <= ROUNDS; i++) {
        struct transfer transfer = {.kind = i == 0 ? TRANSFER_CLEAR : TRANSFER_COPY,
                                    .memory = ends[i % 2],
                                    .source = i == 0 ? NULL : ends[1 - i % 2],
                                    .bytes = bytes};
        struct job job = {.stream = stream, .before = &transfer, .before_count = 1};
        struct gpufuse_error ignored;
        int64_t time = 0;
        if (scheduler_run(engine->scheduler, &job, &time, &ignored) && i > 0 && time > 0)
            rate = fmax(rate, 2000.0 * (double)bytes / (double)time);
    }
    memory_release(ends[0]);
    memory_release(ends[1]);
    return rate;
}

static bool time_fastest(struct trial *trial, struct launcher *launcher, double *fastest,
                         struct gpufuse_error *error) {
    *fastest = INFINITY;
    for (int i = 0; i < ROUNDS; i++) {
        double time;
        if (!trial_time(trial, launcher, &time, error))
            return false;
        *fastest = fmax(fmin(*fastest, time), 1e-3);
        if (i > 0 && *fastest > LONG_US)
            break;
    }
    return true;
}

struct unit_timing *profile_take(const struct executable *executable, struct stream *stream,
                                 struct quota *quota, struct gpufuse_error *error) {
    const struct engine *engine = executable->model->engine;
    const struct plan *plan = executable->plan;
    const struct routine *routine = executable->routine;
    struct unit_timing *timings = allocate(plan->unit_count, sizeof *timings, error);
    double copy_rate = measure_copies(engine, stream, quota);
    for (size_t i = 0; timings && i < routine->launcher_count; i++) {
        struct launcher *launcher = routine->launchers[i];
        const struct unit *unit = launcher->launches[0].unit;
        struct unit_timing *timing = &timings[unit - plan->units];
        *timing = (struct unit_timing){.schedule = launcher->schedule,
                                       .tier = launcher->tier,
                                       .bytes_per_us = copy_rate,
                                       .cycles_per_us = engine->device->megahertz};
        struct trial *trial = trial_create(engine, stream, quota, plan, unit, error);
        if (!trial || !time_fastest(trial, launcher, &timing->us, error)) {
            free(timings);
            timings = NULL;
        }
        trial_free(trial);
    }
    return timings;
}
