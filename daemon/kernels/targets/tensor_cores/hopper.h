/* NVIDIA's OpenCL compiler targets sm_90, which lacks wgmma. So kernels write those instructions
 * inside PTX comments. The program binary is PTX text: with the comment markers taken out and the
 * target changed to sm_90a, it builds again as a binary.
 *
 * The first build of such a source gives wrong results, and must never be launched. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#define HOPPER_MARKER "//@"
#define HOPPER_EXTRA_BYTES 1

bool hopper_source_needs_rewrite(const char *source);

/* `rewritten` has room for `size` + HOPPER_EXTRA_BYTES. Returns its size, or 0 if the binary is not
 * PTX for sm_90 with markers in it. */
size_t hopper_rewrite(const unsigned char *binary, size_t size, unsigned char *rewritten);
