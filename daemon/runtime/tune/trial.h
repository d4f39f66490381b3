/* A trial runs one unit on buffers of its own, full of made-up values, to time kernels for it and
 * to check that they agree with a reference kernel. No client's tensor or constant is involved. */
#pragma once

#include "daemon/runtime/models/engine.h"

/* Everything here blocks. The memory is charged to `quota`, which may be NULL. */
struct trial *trial_create(const struct engine *engine, struct stream *stream, struct quota *quota,
                           const struct plan *plan, const struct unit *unit,
                           struct gpufuse_error *error);
void trial_free(struct trial *trial);

/* Keeps what `launcher` writes, as the right answer. */
bool trial_set_reference(struct trial *trial, struct launcher *launcher,
                         struct gpufuse_error *error);

/* Whether `launcher` runs and writes the right answer: up to rounding, unless the plan is
 * reproducible.
 */
bool trial_check(struct trial *trial, struct launcher *launcher, struct gpufuse_error *error);

/* One run, from a cold cache, by the device's clock. */
bool trial_time(struct trial *trial, struct launcher *launcher, double *microseconds,
                struct gpufuse_error *error);
