/* What the compiler knows of a device. The runtime reads it from the driver; target_named has
 * records for `explain` and for tests, which need no device. */
#pragma once

#include <gpufuse/types.h>
#include <stdbool.h>
#include <stddef.h>

enum architecture {
    ARCHITECTURE_OTHER,
    ARCHITECTURE_CPU,
    ARCHITECTURE_NVIDIA,
    ARCHITECTURE_AMD,
    ARCHITECTURE_INTEL,
    ARCHITECTURE_MALI,
    ARCHITECTURE_ADRENO,
};

/* How tiles of matrices are multiplied. A device that has one step has those before it too. */
enum matrix_step {
    MATRIX_PORTABLE, /* fused multiply-adds */
    MATRIX_MMA,      /* NVIDIA's mma.sync, from sm_80 */
    MATRIX_WGMMA,    /* Hopper's wgmma: see kernels/targets/tensor_cores/hopper.h */
};

struct target {
    enum architecture architecture;
    int sm; /* NVIDIA's compute capability: 90 for 9.0 */
    enum matrix_step matrix;
    size_t tile_bytes; /* local memory that kernels with a matrix step may declare */
    int compute_units;
    int max_group_size; /* work-items along the first dimension */
    size_t local_bytes;
    size_t argument_bytes;
    uint64_t max_buffer_bytes;
    bool has_f64;
    bool has_subgroups; /* cl_khr_subgroups, and kernels are built as OpenCL C 2.0 or later */
};

/* Sets the best matrix step for the target's architecture, and the local memory to go with it. */
void target_choose_matrix_step(struct target *target);

/* "portable", "cpu", "nvidia-sm80" or "nvidia-sm90". */
bool target_named(const char *name, struct target *target, struct gpufuse_error *error);
