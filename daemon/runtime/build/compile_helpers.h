/* Drivers compile one program at a time in a process, however many threads ask. So while builds
 * queue up, the daemon has *compile helpers*: copies of itself that open the same device, turn
 * sources into binaries, and leave when there is no more to do. What one of them fails to build,
 * the daemon builds itself. */
#pragma once

#include "daemon/base/settings.h"
#include "daemon/runtime/build/compile.h"

/* What a helper is started with, so that it finds the daemon's device. */
struct helper_setup {
    const char *device, *target; /* as for device_open */
    /* An argz vector, from before OpenCL started: CUDA's loader cuts OCL_ICD_FILENAMES short. */
    char *environment;
    size_t environment_size;
};

/* There are never more than `most`, nor than the settings allow. */
struct compile_helpers *compile_helpers_create(const struct device *device,
                                               const struct settings *settings,
                                               const struct helper_setup *setup, size_t most,
                                               struct gpufuse_error *error);
void compile_helpers_free(struct compile_helpers *helpers);

/* As build_from_source, in whichever process is free first. `backlog` counts the builds that are
 * under way or waiting. */
bool compile_helpers_build(struct compile_helpers *helpers, size_t backlog, const char *name,
                           const char *source, struct build *build, struct gpufuse_error *error);

/* The whole life of a helper, whose standard input is a socket to the daemon. */
bool compile_helper_serve(const char *selector, const char *target, struct gpufuse_error *error);
