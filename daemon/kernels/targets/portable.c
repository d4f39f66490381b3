/* Any device that no other target claims. It replaces nothing. */
#include "daemon/kernels/targets/targets.h"

static const struct model_device models[] = {
    {.name = "portable",
     .limits = {.compute_units = 16,
                .max_work_group = 256,
                .local_bytes = 32 << 10,
                .argument_bytes = 1024,
                .max_buffer_bytes = 16ULL << 30,
                .has_f64 = true}},
    {.name = NULL},
};

const struct family portable_family = {.models = models};
