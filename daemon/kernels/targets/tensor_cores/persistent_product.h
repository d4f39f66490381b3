/* Products on Hopper, fed by the copy engine. A work-group stays for `repeat` tiles, which marks
 * such a schedule. One more warp than those that multiply only asks for tiles, and runs ahead of
 * them: the next tile's factors arrive while they finish the last. Work-groups are still
 * independent and their work is bounded, so a launch is sliced like any other. */
#pragma once

#include "daemon/kernels/kinds/kind.h"

bool persistent_product_fits(const struct subject *subject, const struct schedule *schedule);
/* Changes a schedule to the persistent one of the same tile, if there is one and it pays. */
void persistent_product_prefer(const struct subject *subject, struct schedule *schedule);
void persistent_product_propose(struct candidates *candidates);
struct outline persistent_product_write(struct code *code);
