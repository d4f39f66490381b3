/* Sorts long rows a byte at a time, on a GPU. It is the sort's way where a schedule has a `repeat`.
 */
#pragma once

#include "daemon/kernels/kinds/kind.h"

struct schedule radix_schedule(int repeat);
bool radix_fits(const struct subject *subject, const struct schedule *schedule);
struct outline write_radix(struct code *code, int phase);
