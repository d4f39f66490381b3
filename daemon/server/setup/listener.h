/* The listening socket: the one that systemd passed, or else our own. A socket file that no one
 * answers at is replaced; a live one, or a file of another kind, is left alone. */
#pragma once

#include <gpufuse/types.h>
#include <stdbool.h>
#include <sys/types.h>
#include <sys/un.h>

struct listener {
    int socket;
    int spare; /* given up for a moment, to turn a client away when descriptors have run out */
    struct sockaddr_un address;
    ino_t inode; /* of the file that we made; 0 if systemd did */
};

bool listener_open(struct listener *listener, const struct sockaddr_un *address,
                   struct gpufuse_error *error);
void listener_close(struct listener *listener);

/* A new connection, or -1. If `*is_surplus`, it must be closed before the next call. */
int listener_accept(struct listener *listener, bool *is_surplus);
