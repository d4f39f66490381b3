#include "daemon/runtime/device/drivers.h"

#include "daemon/base/log.h"
#include "daemon/runtime/device/device.h"

#include <dlfcn.h>
#include <errno.h>
#include <glob.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define VENDORS "OCL_ICD_VENDORS"
#define MAX_DRIVERS 32

/* What ICD files hold: a library's name or path. */
struct drivers {
    char libraries[MAX_DRIVERS][PATH_MAX];
    size_t count;
};

static void drivers_read(struct drivers *drivers, const char *folder) {
    char pattern[PATH_MAX];
    glob_t files = {0};
    snprintf(pattern, sizeof pattern, "%s/*.icd", folder);
    glob(pattern, 0, NULL, &files);
    for (size_t i = 0; i < files.gl_pathc && drivers->count < MAX_DRIVERS; i++) {
        char *library = drivers->libraries[drivers->count];
        FILE *file = fopen(files.gl_pathv[i], "re");
        if (!file)
            continue;
        if (fgets(library, PATH_MAX, file)) {
            library[strcspn(library, "\r\n")] = '\0';
            drivers->count++;
        }
        fclose(file);
    }
    globfree(&files);
}

/* Adds `library` if it loads, and no other whose name has `stem` does. */
static void drivers_add(struct drivers *drivers, const char *stem, const char *library) {
    for (size_t i = 0; i < drivers->count; i++)
        if (strstr(drivers->libraries[i], stem) && dlopen(drivers->libraries[i], RTLD_LAZY))
            return;
    if (drivers->count < MAX_DRIVERS && dlopen(library, RTLD_LAZY))
        snprintf(drivers->libraries[drivers->count++], PATH_MAX, "%s", library);
}

/* pip puts us in PREFIX/lib/pythonX.Y/site-packages/FOLDER, or with --target in PREFIX/FOLDER. The
 * library must have our file's owner, since elsewhere those paths may lead to a public folder. */
static void drivers_add_from_pip(struct drivers *drivers) {
    static const char *const prefixes[] = {"../../../..", ".."};
    char self[PATH_MAX], path[PATH_MAX + 32], library[PATH_MAX];
    struct stat ours, theirs;
    if (!realpath("/proc/self/exe", self) || stat(self, &ours) != 0)
        return;
    const char *folder = dirname(self);
    for (size_t i = 0; i < sizeof prefixes / sizeof *prefixes; i++) {
        snprintf(path, sizeof path, "%s/%s/lib/libintelocl.so", folder, prefixes[i]);
        if (realpath(path, library) && stat(library, &theirs) == 0 && theirs.st_uid == ours.st_uid)
            drivers_add(drivers, "libintelocl", library);
    }
}

static void file_name(char path[PATH_MAX + 32], const char *folder, size_t index) {
    snprintf(path, PATH_MAX + 32, "%s/%zu.icd", folder, index);
}

static bool drivers_write(const struct drivers *drivers, const char *folder) {
    char path[PATH_MAX + 32];
    for (size_t i = 0; i < drivers->count; i++) {
        file_name(path, folder, i);
        FILE *file = fopen(path, "we");
        if (!file)
            return false;
        fprintf(file, "%s\n", drivers->libraries[i]);
        if (fclose(file) != 0)
            return false;
    }
    return true;
}

/* CUDA's loader puts nothing between the folder's name and a file's. */
static bool loader_choose_folder(const char *folder) {
    char path[PATH_MAX + 1];
    snprintf(path, sizeof path, "%s/", folder);
    return setenv(VENDORS, path, 1) == 0;
}

static void drivers_show_loader(const struct drivers *drivers) {
    const char *parent = getenv("TMPDIR");
    char folder[PATH_MAX], path[PATH_MAX + 32];
    snprintf(folder, sizeof folder, "%s/gpufuse-drivers-XXXXXX",
             parent && access(parent, W_OK) == 0 ? parent : "/tmp");
    if (mkdtemp(folder) && drivers_write(drivers, folder) && loader_choose_folder(folder)) {
        clGetPlatformIDs(0, NULL, &(cl_uint){0});
        unsetenv(VENDORS);
    } else {
        log_write(LOG_WARNING, "%s has no ICD file, and none can be made in %s: %s",
                  drivers->libraries[drivers->count - 1], folder, strerror(errno));
    }
    for (size_t i = 0; i < drivers->count; i++) {
        file_name(path, folder, i);
        unlink(path);
    }
    rmdir(folder);
}

void drivers_load(void) {
    struct drivers drivers = {0};
    struct stat about;
    const char *chosen = getenv(VENDORS);
    bool has_chosen = chosen && *chosen;
    drivers_read(&drivers, has_chosen ? chosen : "/etc/OpenCL/vendors");
    size_t named = drivers.count;
    if (has_chosen && (named > 0 || stat(chosen, &about) != 0 || !S_ISDIR(about.st_mode)))
        return;
    drivers_add(&drivers, "libnvidia-opencl", "libnvidia-opencl.so.1");
    drivers_add_from_pip(&drivers);
    if (drivers.count > named)
        drivers_show_loader(&drivers);
}
