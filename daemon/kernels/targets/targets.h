/* The list of targets, and the two ways to a `struct target`: from what a driver reports, and by
 * name. Each target is a file here, which fills in the record of writer/family.h. */
#pragma once

#include "daemon/kernels/writer/family.h"

/* What a driver says that its device is. */
struct identity {
    const char *name;
    uint32_t vendor; /* as on the PCI bus */
    bool is_cpu;
};

/* Completes a target that has only its limits. */
void target_recognise(struct target *target, const struct identity *identity);

/* One of the families' model devices, such as "portable" or "nvidia-sm90". */
bool target_named(const char *name, struct target *target, struct gpufuse_error *error);
