/* A recurrence whose turns are each shared among many work-groups. It is the way where a schedule
 * has a `tile_n`. */
#pragma once

#include "daemon/kernels/kinds/kind.h"

/* With work-groups of at most so many items. It may not fit. */
struct schedule relay_schedule(const struct subject *subject, int items);
bool relay_fits(const struct subject *subject, const struct schedule *schedule);
struct outline write_relay(struct code *code, int phase);
