#include "daemon/base/folders.h"

#include "proto/error.h"

#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

bool make_parent_folders(const char *path, struct gpufuse_error *error) {
    char folder[PATH_MAX];
    for (const char *end = path; *end && (end = strchr(end + 1, '/'));) {
        snprintf(folder, sizeof folder, "%.*s", (int)(end - path), path);
        if (mkdir(folder, 0700) != 0 && errno != EEXIST)
            return error_from_errno(error, "cannot make the folder %s", folder);
    }
    return true;
}
