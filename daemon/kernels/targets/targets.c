#include "daemon/kernels/targets/targets.h"

#include "proto/error.h"

#include <stdio.h>
#include <string.h>

/* A device belongs to the last one that claims it. */
#define FAMILIES(ROW)                                                                              \
    ROW(portable_family)                                                                           \
    ROW(cpu_family)                                                                                \
    ROW(early_nvidia_family)                                                                       \
    ROW(nvidia_family)

#define DECLARE(name) extern const struct family name;
#define ADDRESS(name) &(name),
FAMILIES(DECLARE)
static const struct family *const families[] = {FAMILIES(ADDRESS) NULL};

static void target_join(struct target *target, const struct family *family) {
    target->family = family;
    target->packs_channels = !family->unaligned_vectors;
    if (family->complete)
        family->complete(target);
}

void target_recognise(struct target *target, const struct identity *identity) {
    const struct family *chosen = &portable_family;
    for (const struct family *const *family = families; *family; family++)
        if ((*family)->claims && (*family)->claims(identity, target))
            chosen = *family;
    target->cuts_loops = strstr(identity->name, "llvmpipe") != NULL;
    target_join(target, chosen);
}

bool target_named(const char *name, struct target *target, struct gpufuse_error *error) {
    char known[256] = "";
    for (const struct family *const *family = families; *family; family++)
        for (const struct model_device *model = (*family)->models; model && model->name; model++) {
            if (strcmp(model->name, name) == 0) {
                *target = model->limits;
                target_join(target, *family);
                return true;
            }
            size_t length = strlen(known);
            snprintf(known + length, sizeof known - length, "%s%s", length ? ", " : "",
                     model->name);
        }
    return error_set(error, GPUFUSE_ERROR_INVALID, "unknown target '%s': expected one of %s", name,
                     known);
}
