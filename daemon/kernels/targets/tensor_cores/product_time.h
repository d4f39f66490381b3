/* How long a product takes with wgmma, in cycles. The constants are fitted to an H200's times for
 * 48 sizes and 35 schedules, where the model's choice took 1.04 times the best, on average. */
#pragma once

#include "daemon/kernels/kinds/kind.h"

double wgmma_product_cycles(const struct subject *subject, const struct schedule *schedule);
