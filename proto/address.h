/* Where the daemon's socket is. An option beats the environment; an empty variable is unset. */
#pragma once

#include <gpufuse/types.h>
#include <stdbool.h>
#include <sys/un.h>

/* `instance`, else GPUFUSE_INSTANCE, else "default". NULL if that cannot be a file's name. */
const char *address_instance(const char *instance, struct gpufuse_error *error);

struct addresses {
    int count;
    struct sockaddr_un list[2];
};

/* The sockets to try, in order: `socket` or GPUFUSE_SOCKET alone; else the instance's in the user's
 * runtime directory, and then in the system's. Either argument may be NULL. */
bool address_resolve(const char *socket, const char *instance, struct addresses *addresses,
                     struct gpufuse_error *error);
