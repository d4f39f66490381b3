#include "client/ctl/spawn.h"

#include "proto/address.h"
#include "proto/error.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

enum { ACTIVATION_DESCRIPTOR = 3 };

static const char *daemon_path(struct session *session) {
    char self[PATH_MAX] = "";
    if (readlink("/proc/self/exe", self, sizeof self - 1) < 0)
        return "gpufused";
    const char *beside = session_format(session, "%s/gpufused", dirname(self));
    return access(beside, X_OK) == 0 ? beside : "gpufused";
}

/* Hands the child its listening socket as systemd would. */
static void announce_listener(void) {
    char pid[16];
    snprintf(pid, sizeof pid, "%d", (int)getpid());
    setenv("LISTEN_PID", pid, 1);
    setenv("LISTEN_FDS", "1", 1);
    unsetenv("LISTEN_FDNAMES");
}

/* Gives `descriptor` to the child as `place`, and closes it here. -1 on failure. */
static pid_t start(struct session *session, const char **arguments, int descriptor, int place) {
    arguments[0] = daemon_path(session);
    pid_t parent = getpid(), child = fork();
    if (child != 0) {
        if (child < 0)
            error_from_errno(&session->error, "cannot start gpufused");
        close(descriptor);
        return child;
    }
    if (prctl(PR_SET_PDEATHSIG, SIGTERM) < 0 || getppid() != parent)
        _exit(1);
    dup2(descriptor, place);
    fcntl(place, F_SETFD, 0);
    if (place == ACTIVATION_DESCRIPTOR) {
        announce_listener();
        dup2(STDERR_FILENO, STDOUT_FILENO); /* what a driver prints is no part of our report */
    }
    /* These belong to whatever service runs gpufusectl. */
    unsetenv("NOTIFY_SOCKET");
    unsetenv("CACHE_DIRECTORY");
    execvp(arguments[0], (char *const *)arguments);
    fprintf(stderr, "gpufusectl: cannot run %s: %s\n", arguments[0], strerror(errno));
    _exit(1);
}

static bool ends_cleanly(pid_t child) {
    int status = 0;
    while (waitpid(child, &status, 0) < 0 && errno == EINTR)
        continue;
    if (WIFSIGNALED(status))
        fprintf(stderr, "gpufusectl: gpufused ended: %s\n", strsignal(WTERMSIG(status)));
    return status == 0;
}

bool spawn_stop(pid_t daemon) {
    kill(daemon, SIGTERM);
    return ends_cleanly(daemon);
}

static int listen_at(const char *path, struct gpufuse_error *error) {
    struct addresses addresses;
    if (!address_resolve(path, NULL, &addresses, error))
        return -1;
    int listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (listener >= 0 &&
        bind(listener, (struct sockaddr *)addresses.list, sizeof *addresses.list) == 0 &&
        listen(listener, SOMAXCONN) == 0)
        return listener;
    error_from_errno(error, "cannot listen at %s", path);
    if (listener >= 0)
        close(listener);
    return -1;
}

/* The socket listens before the daemon starts, so there is nothing to poll: connecting waits for
 * the daemon, and fails if it exits. */
static struct gpufuse_connection *start_and_connect(struct session *session, const char *path) {
    const char *arguments[7] = {NULL, "--quiet"}, **next = arguments + 2;
    if ((next[1] = session_option(session, OPTION_INSTANCE)))
        *next = "--instance", next += 2;
    if ((next[1] = session_option(session, OPTION_DEVICE)))
        *next = "--device";
    int listener = listen_at(path, &session->error);
    pid_t daemon = listener < 0 ? -1 : start(session, arguments, listener, ACTIVATION_DESCRIPTOR);
    if (daemon < 0)
        return NULL;
    session->private_daemon = daemon;
    struct gpufuse_connect_options options = {
        .size = sizeof options, .socket = path, .timeout_ms = UINT64_MAX};
    struct gpufuse_connection *connection = gpufuse_connect(&options, &session->error);
    if (!connection && session->error.code == GPUFUSE_ERROR_CONNECTION)
        error_set(&session->error, GPUFUSE_ERROR_CONNECTION, "the private daemon did not start");
    return connection;
}

/* The socket must last as long as the daemon, which connects to it to publish. A child removes it
 * when this process ends, however that happens: the end closes a pipe that the child is reading. */
static void remove_at_exit(const char *directory, const char *path) {
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) < 0)
        return;
    if (fork() != 0) {
        close(ends[0]);
        return;
    }
    setsid(); /* out of reach of the terminal's signals */
    dup2(ends[0], STDIN_FILENO);
    closefrom(STDOUT_FILENO);
    while (read(STDIN_FILENO, &(char){0}, 1) > 0)
        continue;
    unlink(path);
    _exit(rmdir(directory) < 0);
}

struct gpufuse_connection *spawn_private(struct session *session) {
    const char *parent = getenv("TMPDIR");
    /* A socket's path is short. */
    if (!parent || !*parent || strlen(parent) > 80)
        parent = "/tmp";
    char *directory = session_format(session, "%s/gpufuse-XXXXXX", parent);
    if (!mkdtemp(directory)) {
        error_from_errno(&session->error, "cannot make a folder in %s", parent);
        return NULL;
    }
    const char *path = session_format(session, "%s/socket", directory);
    remove_at_exit(directory, path);
    return start_and_connect(session, path);
}

json_t *spawn_list_devices(struct session *session) {
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) < 0) {
        error_from_errno(&session->error, "cannot make a pipe");
        return NULL;
    }
    const char *arguments[] = {NULL, "--list-devices", NULL};
    pid_t child = start(session, arguments, ends[1], STDOUT_FILENO);
    json_t *report = json_loadfd(ends[0], 0, NULL);
    close(ends[0]);
    if (report)
        session_own_json(session, report);
    if (child > 0 && ends_cleanly(child) && report)
        return report;
    error_set(&session->error, GPUFUSE_ERROR_DEVICE, "gpufused could not list the devices");
    return NULL;
}
