#include "proto/address.h"

#include "proto/error.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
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
    snprintf(path, sizeof path, "%s/gpufuse/%s.sock", directory, instance);
    return add_path(addresses, path, error);
}

bool address_resolve(const char *socket, const char *instance, struct addresses *addresses,
                     struct gpufuse_error *error) {
    addresses->count = 0;
    if (!socket)
        socket = environment("GPUFUSE_SOCKET");
    if (socket)
        return add_path(addresses, socket, error);

    char usual[32];
    snprintf(usual, sizeof usual, "/run/user/%u", (unsigned)getuid());
    const char *runtime = environment("XDG_RUNTIME_DIR");
    instance = address_instance(instance, error);
    return instance && add_instance(addresses, runtime ? runtime : usual, instance, error) &&
           add_instance(addresses, "/run", instance, error);
}
