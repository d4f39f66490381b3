/* A compile helper is a copy of the daemon that opens the same device and turns sources into
 * binaries. Loading such a binary compiles nothing: PoCL's holds the machine code, and NVIDIA's
 * driver finds it in its own disk cache, where the helper has left it.
 *
 * The helper opens with its device's key. It then answers each name and source with an error, whose
 * code may be GPUFUSE_OK, and a binary, which may be empty. */
#pragma once

#include "daemon/runtime/build/compile.h"
#include "proto/channel.h"

#include <stdatomic.h>
#include <sys/types.h>

/* What a helper is started with, so that it finds the daemon's device. */
struct helper_setup {
    const char *device, *target; /* as for device_open */
    /* An argz vector, from before OpenCL started: CUDA's loader cuts OCL_ICD_FILENAMES short. */
    char *environment;
    size_t environment_size;
};

struct compile_helper {
    int niceness;
    const atomic_bool *is_recalled; /* once true, a second's silence counts as a hang */

    /* Private to compile_helper.c; zeros to begin with. */
    pid_t process;
    struct channel channel;
};

enum helper_outcome {
    HELPER_BUILT, /* the build has no handle, and no binary either if the driver gives none */
    HELPER_REFUSED,
    HELPER_DIED,
    HELPER_HUNG,
};

/* Waits until it has opened the device, for `seconds` at most. It lasts no longer than the calling
 * thread, and is to be stopped even if this fails. */
bool compile_helper_start(struct compile_helper *helper, const struct helper_setup *setup,
                          const struct device *device, uint64_t seconds);
enum helper_outcome compile_helper_build(struct compile_helper *helper, const char *name,
                                         const char *source, uint64_t seconds, struct build *build,
                                         struct gpufuse_error *error);
void compile_helper_stop(struct compile_helper *helper);

/* The whole life of a helper, whose standard input is a socket to the daemon. */
bool compile_helper_serve(const char *selector, const char *target, struct gpufuse_error *error);
