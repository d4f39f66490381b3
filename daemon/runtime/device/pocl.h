/* What PoCL leaves behind, and how we bound it.
 *
 * PoCL makes a shared library of each kernel, in a cache folder that it never prunes, and aborts if
 * it cannot write or map one. Our own cache has the binaries, so each process gives PoCL a folder
 * of its own, and removes a program's files with the program. Folders of processes that were killed
 * go at the next start. Whoever sets POCL_KERNEL_CACHE keeps PoCL's cache as PoCL would have it.
 *
 * PoCL 3 also never unmaps a kernel that has run. Nothing gives those mappings back, so new
 * programs are refused before the process has none left.
 *
 * Every function accepts a NULL `pocl`, which stands for any other driver. */
#pragma once

#include <gpufuse/types.h>
#include <stdbool.h>
#include <stddef.h>

/* Sets PoCL's variables, so it must come before the first call of OpenCL. `has_teams` says that
 * work-items will meet at barriers, which they do not in a CPU's own kernels. */
struct pocl *pocl_prepare(bool has_teams, struct gpufuse_error *error);
void pocl_free(struct pocl *pocl);

/* Whether there is room for another program. One that no job needs leaves half of the mappings. */
bool pocl_has_room(struct pocl *pocl, bool is_needed, struct gpufuse_error *error);

/* The files of the program with this binary stay until their last holder releases them. NULL if
 * there are none to look after, which the release accepts. */
struct pocl_files *pocl_files_hold(struct pocl *pocl, const unsigned char *binary, size_t size);
void pocl_files_release(struct pocl_files *files);
