#include "daemon/server/setup/listener.h"

#include "daemon/base/folders.h"
#include "proto/error.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <systemd/sd-daemon.h>
#include <unistd.h>

#define SOCKET_FLAGS (SOCK_NONBLOCK | SOCK_CLOEXEC)

static bool remove_if_stale(const struct sockaddr_un *address, struct gpufuse_error *error) {
    const char *path = address->sun_path;
    struct stat status;
    if (lstat(path, &status) != 0)
        return true;
    if (!S_ISSOCK(status.st_mode))
        return error_set(error, GPUFUSE_ERROR_SYSTEM, "%s exists, and is not a socket", path);
    int probe = socket(AF_UNIX, SOCK_STREAM | SOCKET_FLAGS, 0);
    bool answers = connect(probe, (const struct sockaddr *)address, sizeof *address) == 0;
    if (answers || errno == EAGAIN)
        error_set(error, GPUFUSE_ERROR_SYSTEM, "another daemon is already listening at %s", path);
    else if (errno == ECONNREFUSED && unlink(path) == 0)
        return close(probe) == 0;
    else
        error_from_errno(error, "cannot replace %s", path);
    close(probe);
    return false;
}

static bool listener_bind(struct listener *listener, struct gpufuse_error *error) {
    const struct sockaddr_un *address = &listener->address;
    struct stat status;
    if (!remove_if_stale(address, error))
        return false;
    listener->socket = socket(AF_UNIX, SOCK_STREAM | SOCKET_FLAGS, 0);
    if (listener->socket < 0 ||
        bind(listener->socket, (const struct sockaddr *)address, sizeof *address) != 0 ||
        listen(listener->socket, SOMAXCONN) != 0 || stat(address->sun_path, &status) != 0)
        return error_from_errno(error, "cannot listen at %s", address->sun_path);
    listener->inode = status.st_ino;
    return true;
}

static bool listener_inherit(struct listener *listener, int count, struct gpufuse_error *error) {
    if (count != 1 || sd_is_socket_unix(SD_LISTEN_FDS_START, SOCK_STREAM, 1, NULL, 0) <= 0)
        return error_set(error, GPUFUSE_ERROR_INVALID,
                         "socket activation must pass one listening Unix stream socket");
    socklen_t size = sizeof listener->address - 1;
    listener->socket = SD_LISTEN_FDS_START;
    listener->address = (struct sockaddr_un){0};
    getsockname(listener->socket, (struct sockaddr *)&listener->address, &size);
    return true;
}

bool listener_open(struct listener *listener, const struct sockaddr_un *address,
                   struct gpufuse_error *error) {
    *listener = (struct listener){.socket = -1, .spare = -1, .address = *address};
    int passed = sd_listen_fds(0);
    if (passed > 0)
        return listener_inherit(listener, passed, error);
    if (!make_parent_folders(address->sun_path, error))
        return false;
    /* Between bind and listen a socket looks stale, so daemons that start together take turns. */
    struct sockaddr_un copy = *address;
    int folder = open(dirname(copy.sun_path), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    for (int tries = 0; folder >= 0 && tries < 100 && flock(folder, LOCK_EX | LOCK_NB) != 0;
         tries++)
        usleep(10000);
    bool bound = listener_bind(listener, error);
    if (folder >= 0)
        close(folder);
    return bound;
}

void listener_close(struct listener *listener) {
    struct stat status;
    const char *path = listener->address.sun_path;
    if (listener->inode && stat(path, &status) == 0 && status.st_ino == listener->inode)
        unlink(path);
    if (listener->socket >= 0)
        close(listener->socket);
    if (listener->spare >= 0)
        close(listener->spare);
    *listener = (struct listener){.socket = -1, .spare = -1};
}

int listener_accept(struct listener *listener, bool *is_surplus) {
    if (listener->spare < 0)
        listener->spare = open("/", O_PATH | O_CLOEXEC);
    int connection = accept4(listener->socket, NULL, NULL, SOCKET_FLAGS);
    *is_surplus = connection < 0 && (errno == EMFILE || errno == ENFILE) && listener->spare >= 0;
    if (!*is_surplus)
        return connection;
    close(listener->spare);
    listener->spare = -1;
    return accept4(listener->socket, NULL, NULL, SOCKET_FLAGS);
}
