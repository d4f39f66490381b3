#include "daemon/server/setup/background.h"

#include "daemon/base/folders.h"
#include "daemon/base/log.h"
#include "proto/error.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#define POLL_MICROSECONDS 5000

static bool daemon_answers(const struct sockaddr_un *address) {
    int probe = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    bool answers =
        connect(probe, (const struct sockaddr *)address, sizeof *address) == 0 || errno == EAGAIN;
    close(probe);
    return answers;
}

static int open_beside(const struct sockaddr_un *address, const char *suffix, int flags,
                       struct gpufuse_error *error) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s.%s", address->sun_path, suffix);
    int file = open(path, flags | O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600);
    if (file < 0)
        error_from_errno(error, "cannot open %s", path);
    return file;
}

static bool leave_starter(int log, struct gpufuse_error *error) {
    if (dup2(log, STDOUT_FILENO) < 0 || dup2(log, STDERR_FILENO) < 0 || setsid() < 0 ||
        dup2(open("/dev/null", O_RDONLY), STDIN_FILENO) < 0 || chdir("/") < 0)
        return error_from_errno(error, "cannot go to the background");
    closefrom(STDERR_FILENO + 1);
    return true;
}

static int await_daemon(const struct sockaddr_un *address, pid_t daemon, int log) {
    int status = 0;
    for (bool has_ended = false; !daemon_answers(address); usleep(POLL_MICROSECONDS)) {
        if (!has_ended) {
            has_ended = waitpid(daemon, &status, WNOHANG) != 0;
            continue;
        }
        char said[4096];
        ssize_t size;
        for (off_t at = 0; (size = pread(log, said, sizeof said, at)) > 0; at += size)
            (void)fwrite(said, 1, (size_t)size, stderr);
        if (WIFSIGNALED(status))
            log_write(LOG_ERR, "the daemon ended as it started: %s", strsignal(WTERMSIG(status)));
        return EXIT_FAILURE;
    }
    return EXIT_SUCCESS;
}

bool background_enter(const struct sockaddr_un *address, struct gpufuse_error *error) {
    if (!make_parent_folders(address->sun_path, error))
        return false;
    int lock = open_beside(address, "lock", 0, error);
    if (lock < 0)
        return false;
    if (flock(lock, LOCK_EX) != 0)
        return error_from_errno(error, "cannot lock %s.lock", address->sun_path);
    if (daemon_answers(address))
        _exit(EXIT_SUCCESS);
    int log = open_beside(address, "log", O_TRUNC | O_APPEND, error);
    if (log < 0)
        return false;
    (void)signal(SIGCHLD, SIG_DFL);
    pid_t daemon = fork();
    if (daemon > 0)
        _exit(await_daemon(address, daemon, log));
    return daemon == 0 ? leave_starter(log, error) : error_from_errno(error, "cannot fork");
}
