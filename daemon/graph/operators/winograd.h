/* Winograd's method for 3 × 3 filters: 2 × 2 results take 16 products in place of 36. Sums and
 * differences of each 4 × 4 patch multiply those of the filters, in 16 matrix products, and the
 * results are sums and differences of theirs. It needs no kernel of its own. */
#pragma once

#include "daemon/graph/operators/sliding.h"

/* `filters` is [group, filter, channel, tap...]. */
bool winograd_pays(const struct sliding *sliding, struct tensor x, struct tensor filters);
struct tensor winograd_convolve(const struct sliding *sliding, struct tensor x,
                                struct tensor filters);
