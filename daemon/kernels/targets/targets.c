#include "daemon/fusion/target.h"

#include "proto/error.h"

#include <string.h>

#define NVIDIA(capability, units, gibibytes)                                                       \
    {                                                                                              \
        .architecture = ARCHITECTURE_NVIDIA, .sm = (capability), .compute_units = (units),         \
        .max_group_size = 1024, .local_bytes = 48 << 10, .argument_bytes = 4096,                   \
        .max_buffer_bytes = (uint64_t)(gibibytes) << 30, .has_f64 = true                           \
    }

#define GENERIC(kind, units, local)                                                                \
    {                                                                                              \
        .architecture = (kind), .compute_units = (units), .max_group_size = 256,                   \
        .local_bytes = (local) << 10, .argument_bytes = 1024, .max_buffer_bytes = 16ULL << 30,     \
        .has_f64 = true                                                                            \
    }

static const struct {
    const char *name;
    struct target target;
} targets[] = {
    {"portable", GENERIC(ARCHITECTURE_OTHER, 16, 32)},
    {"cpu", GENERIC(ARCHITECTURE_CPU, 8, 512)},
    {"nvidia-sm80", NVIDIA(80, 108, 20)},
    {"nvidia-sm90", NVIDIA(90, 132, 20)},
};

/* NVIDIA's OpenCL reports 48 KB of local memory, yet a static array may be as large as CUDA's. */
void target_choose_matrix_step(struct target *target) {
    if (target->architecture != ARCHITECTURE_NVIDIA || target->sm < 80)
        return;
    target->matrix = target->sm == 90 ? MATRIX_WGMMA : MATRIX_MMA;
    target->tile_bytes = (target->sm == 90 ? 226 : target->sm == 80 ? 162 : 98) << 10;
}

bool target_named(const char *name, struct target *target, struct gpufuse_error *error) {
    for (size_t i = 0; i < sizeof targets / sizeof *targets; i++) {
        if (strcmp(targets[i].name, name) == 0) {
            *target = targets[i].target;
            target_choose_matrix_step(target);
            return true;
        }
    }
    return error_set(error, GPUFUSE_ERROR_INVALID,
                     "unknown target '%s': expected portable, cpu, nvidia-sm80 or nvidia-sm90",
                     name);
}
