#include "proto/address.h"

#include "proto/error.h"

#include <errno.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

static const char *environment(const char *name) {
    const char *value = secure_getenv(name);
    return value && *value ? value : NULL;
}

const char *address_instance(const char *instance, struct gpufuse_error *error) {
    if (!instance)
        instance = environment("GPUFUSE_INSTANCE");
    if (!instance)
        return "default";
    if (*instance && *instance != '.' && !strchr(instance, '/'))
        return instance;
    error_set(error, GPUFUSE_ERROR_INVALID,
              "\"%s\" cannot name an instance: it is empty, starts with a dot or has a slash",
              instance);
    return NULL;
}

static bool add_path(struct addresses *addresses, const char *path, struct gpufuse_error *error) {
    struct sockaddr_un *address = &addresses->list[addresses->count];
    size_t length = strlen(path);
    if (length == 0 || length >= sizeof address->sun_path)
        return error_set(error, GPUFUSE_ERROR_INVALID,
                         "a socket's path must have 1 to %zu bytes, unlike \"%s\"",
                         sizeof address->sun_path - 1, path);
    *address = (struct sockaddr_un){.sun_family = AF_UNIX};
    memcpy(address->sun_path, path, length);
    addresses->count++;
    return true;
}

static bool add_instance(struct addresses *addresses, const char *directory, const char *instance,
                         struct gpufuse_error *error) {
    char path[PATH_MAX];
    if (snprintf(path, sizeof path, "%s/gpufuse/%s.sock", directory, instance) >= PATH_MAX)
        path[PATH_MAX - 1] = '\0'; /* it is refused as too long */
    return add_path(addresses, path, error);
}

/* Whether our folder is in `runtime`, or can be made there. */
static bool runtime_is_usable(const char *runtime) {
    char path[PATH_MAX], *nearest = path;
    if (snprintf(path, sizeof path, "%s/gpufuse", runtime) >= PATH_MAX)
        return false;
    if (access(path, X_OK) == 0)
        return true;
    while (access(nearest, F_OK) != 0 && errno == ENOENT && strchr(nearest + 1, '/'))
        nearest = dirname(nearest);
    return access(nearest, W_OK) == 0;
}

/* Containers and batch jobs often have no runtime directory. Its stand-in lies in a public folder,
 * so it is made before it is trusted. */
static const char *user_directory(char path[PATH_MAX]) {
    char spare[PATH_MAX];
    const char *runtime = environment("XDG_RUNTIME_DIR"), *temporary = environment("TMPDIR");
    struct stat about;
    snprintf(path, PATH_MAX, "/run/user/%u", (unsigned)getuid());
    runtime = runtime ? runtime : path;
    if (runtime_is_usable(runtime))
        return runtime;
    bool fits = temporary && *temporary == '/' && strlen(temporary) < 50; /* a socket's path */
    snprintf(spare, sizeof spare, "%s/gpufuse-%u", fits ? temporary : "/tmp", (unsigned)getuid());
    mkdir(spare, 0700);
    bool is_ours = lstat(spare, &about) == 0 && S_ISDIR(about.st_mode) &&
                   about.st_uid == getuid() && !(about.st_mode & (S_IWGRP | S_IWOTH));
    return is_ours ? memcpy(path, spare, strlen(spare) + 1) : runtime;
}

bool address_resolve(const char *socket, const char *instance, struct addresses *addresses,
                     struct gpufuse_error *error) {
    addresses->count = 0;
    if (!socket)
        socket = environment("GPUFUSE_SOCKET");
    if (socket)
        return add_path(addresses, socket, error);

    char directory[PATH_MAX];
    instance = address_instance(instance, error);
    return instance && add_instance(addresses, user_directory(directory), instance, error) &&
           add_instance(addresses, "/run", instance, error);
}
