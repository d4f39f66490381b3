/* Attention for few queries, on NVIDIA's GPUs. */
#pragma once

#include "daemon/kernels/kinds/kind.h"

extern const struct kind warp_attention_kind;

bool warps_take_attention(const struct subject *subject);
