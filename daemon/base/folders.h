/* Folders on the disk. */
#pragma once

#include <gpufuse/types.h>
#include <stdbool.h>

/* Makes the folders that lead to `path`, for this user alone. */
bool make_parent_folders(const char *path, struct gpufuse_error *error);
