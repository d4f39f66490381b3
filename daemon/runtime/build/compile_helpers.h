/* Drivers compile one program at a time in a process, however many threads ask. So while builds
 * queue up, the daemon has *assistants*: copies of itself that open the same device, turn sources
 * into binaries, and leave when there is no more to do. What one of them fails to build, the daemon
 * builds itself. */
#pragma once

#include "daemon/runtime/build/compile.h"
#include "daemon/runtime/runtime.h"

/* There are never more than `most`, nor than the settings allow. */
struct assistants *assistants_create(const struct runtime *runtime, size_t most,
                                     struct gpufuse_error *error);
void assistants_free(struct assistants *assistants);

/* As build_from_source, in whichever process is free first. `backlog` counts the builds that are
 * under way or waiting. */
bool assistants_build(struct assistants *assistants, size_t backlog, const char *name,
                      const char *source, struct build *build, struct gpufuse_error *error);

/* The whole life of an assistant, whose standard input is a socket to the daemon. */
bool assistant_serve(const struct runtime_options *options, struct gpufuse_error *error);
