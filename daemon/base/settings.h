/* Every number that the configuration file can set. They are atomic because a reload changes them
 * while other threads read; docs/configuration.md says what each one means. */
#pragma once

#include <stdatomic.h>
#include <stdint.h>

enum resource {
    RESOURCE_DEVICE_MEMORY,
    RESOURCE_PINNED_MEMORY,
    RESOURCE_CONNECTIONS,
    RESOURCE_DESCRIPTORS,
    RESOURCE_HANDLES,
    RESOURCE_JOBS,
    RESOURCE_BUILDS,
    RESOURCE_COUNT,
};

enum tune_mode { TUNE_OFF, TUNE_RAPID, TUNE_NORMAL, TUNE_EXHAUSTIVE };

#define UNLIMITED UINT64_MAX

struct settings {
    _Atomic uint64_t user[RESOURCE_COUNT], connection[RESOURCE_COUNT];
    _Atomic uint64_t device_memory, message_size, nesting, operators, cache_size;
    _Atomic uint64_t plans, programs, assistants, pool_size, idle_weights, idle_seconds;
    _Atomic uint64_t hang_seconds, build_seconds, spin_microseconds;
    _Atomic uint64_t tune; /* an enum tune_mode */
    _Atomic uint64_t hot_jobs, batch_jobs, host_weights;
    _Atomic uint64_t loop_turns, computed_elements;
};
