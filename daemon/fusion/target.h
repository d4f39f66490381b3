/* What the compiler knows of a device: its limits, as the driver reports them, and the family that
 * it belongs to. kernels/targets/targets.h makes one, with or without a device. */
#pragma once

#include <gpufuse/types.h>
#include <stdbool.h>
#include <stddef.h>

/* How tiles of matrices are multiplied. A device that has one step has those before it too. */
enum matrix_step {
    MATRIX_PORTABLE, /* fused multiply-adds */
    MATRIX_MMA,      /* NVIDIA's mma.sync, from sm_80 */
    MATRIX_WGMMA,    /* Hopper's wgmma: see kernels/targets/tensor_cores/hopper.h */
};

struct target {
    const struct family *family; /* kernels/writer/family.h */
    bool packs_channels;         /* as the family says */
    int panel_bytes; /* if not 0, weights are best stored in panels of columns so wide */
    int generation;  /* within the family, or 0: NVIDIA's compute capability 9.0 is 90 */
    enum matrix_step matrix;
    bool multiplies_bytes; /* its matrix step takes i8 too, into exact sums of i32 */
    bool multiplies_doubles;
    size_t tile_bytes;    /* local memory that kernels with a matrix step may declare */
    bool has_copy_engine; /* beside wgmma: see kernels/targets/tensor_cores/copy_engine.h */
    bool repeats_writes;  /* work-groups may race to write the same bits, and read them back */
    int compute_units;
    int float_lanes;    /* of the processor's own vectors, or 0 */
    int max_work_group; /* work-items along the first dimension */
    size_t local_bytes;
    size_t argument_bytes;
    uint64_t max_buffer_bytes;
    bool cuts_loops; /* silently, after 65,535 turns of all a work-item's loops together */
    bool has_f64;
    bool has_long_atomics; /* cl_khr_int64_base_atomics */
    bool never_starves;    /* a work-group that has started goes on, though others wait for it */
    bool has_convoys;      /* a launch costs more than such a wait: see kernels/convoy.h */
    bool emulates_fma;     /* for f32 */
    bool has_subgroups; /* cl_khr_subgroups or cl_intel_subgroups, in the language that is built */
};

/* More than the driver reports is trusted only once the matrix step has passed its test with it. */
static inline size_t target_tile_bytes(const struct target *target) {
    return target->matrix != MATRIX_PORTABLE ? target->tile_bytes : target->local_bytes;
}
