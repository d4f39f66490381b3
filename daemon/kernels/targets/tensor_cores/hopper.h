/* NVIDIA's OpenCL compiler targets sm_90, which lacks wgmma. So kernels write those instructions
 * inside PTX comments. The program binary is PTX text: with the comment markers taken out and the
 * target changed to sm_90a, it builds again as a binary.
 */
#pragma once

#include "daemon/kernels/writer/family.h"

#define HOPPER_MARKER "//@"

extern const struct binary_rewrite hopper_rewrite;
