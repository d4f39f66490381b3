#include "daemon/runtime/build/compile_helper.h"

#include "daemon/base/allocate.h"
#include "daemon/base/log.h"

#include <argz.h>
#include <inttypes.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#define MAX_FRAME_BYTES (1 << 28)
#define LEAVING_SECONDS 5
#define FOREVER UINT64_MAX

static bool send_frame(struct channel *channel, const void *body, size_t size) {
    enum channel_status status =
        channel_queue(channel, body, size, -1, NULL) ? CHANNEL_AGAIN : CHANNEL_FAILED;
    while (status == CHANNEL_AGAIN && (status = channel_flush(channel, NULL)) == CHANNEL_AGAIN)
        poll(&(struct pollfd){.fd = channel->socket, .events = POLLOUT}, 1, -1);
    return status == CHANNEL_DONE;
}

/* CHANNEL_AGAIN if the other end has been silent for over `seconds`, or for one while `give_up`,
 * which may be NULL, is true. */
static enum channel_status receive_frame(struct channel *channel, uint64_t seconds,
                                         const atomic_bool *give_up, struct frame *frame) {
    struct pollfd input = {.fd = channel->socket, .events = POLLIN};
    enum channel_status status;
    for (uint64_t silent = 0; (status = channel_next(channel, frame, NULL)) == CHANNEL_AGAIN;) {
        if (poll(&input, 1, seconds == FOREVER ? -1 : 1000) == 0 &&
            (++silent > seconds || (give_up && *give_up)))
            break;
        if (channel_receive(channel, false, NULL) > CHANNEL_AGAIN)
            return CHANNEL_CLOSED;
    }
    return status;
}

static struct key key_of_device(const struct device *device) {
    struct hasher hasher;
    device_start_key(device, &hasher, "compile helper");
    return hasher_finish(&hasher);
}

/* The helper's side */

static bool helper_answer(const struct device *device, struct channel *channel) {
    char name[128];
    struct frame frame;
    if (receive_frame(channel, FOREVER, NULL, &frame) != CHANNEL_DONE)
        return false;
    snprintf(name, sizeof name, "%s", frame.body);
    if (receive_frame(channel, FOREVER, NULL, &frame) != CHANNEL_DONE)
        return false;
    struct build build = {0};
    struct gpufuse_error error = {.code = GPUFUSE_OK};
    if (pocl_has_room(device->pocl, true, &error) &&
        build_from_source(device, name, frame.body, &build, &error))
        error.code = GPUFUSE_OK;
    /* The driver's disk cache knows a binary apart from its source. */
    if (build.binary)
        build_free(&(struct build){.handle = build_from_binary(device, build.binary, build.size)});
    bool sent = send_frame(channel, &error, sizeof error) &&
                send_frame(channel, build.binary, build.binary ? build.size : 0);
    build_free(&build);
    return sent;
}

bool compile_helper_serve(const char *selector, const char *target, struct gpufuse_error *error) {
    struct device device = {0};
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    bool opened = device_open(&device, selector, target, error);
    if (opened) {
        struct channel channel;
        struct key key = key_of_device(&device);
        setlogmask(LOG_UPTO(LOG_WARNING)); /* for the compiler's complaints */
        channel_open(&channel, STDIN_FILENO, MAX_FRAME_BYTES);
        for (bool heard = send_frame(&channel, &key, sizeof key); heard;)
            heard = helper_answer(&device, &channel);
        device_close(&device); /* first, since the daemon kills a helper that has hung up */
        channel_close(&channel);
    } else {
        device_close(&device);
    }
    return opened;
}

/* The daemon's side */

/* Returns 0 on failure. */
static pid_t spawn_helper(const struct helper_setup *setup, int socket) {
    const char *words[8] = {"gpufused", "--assist"}, **next = &words[2];
    const char *choices[][2] = {{"--device", setup->device}, {"--target", setup->target}};
    for (size_t i = 0; i < 2; i++)
        for (size_t j = 0; j < 2 && choices[i][1]; j++)
            *next++ = choices[i][j];

    size_t count = argz_count(setup->environment, setup->environment_size);
    char **variables = allocate(count + 1, sizeof *variables, NULL);
    if (!variables)
        return 0;
    argz_extract(setup->environment, setup->environment_size, variables);

    pid_t process;
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    bool started =
        posix_spawn_file_actions_adddup2(&actions, socket, STDIN_FILENO) == 0 &&
        posix_spawn_file_actions_addclosefrom_np(&actions, STDERR_FILENO + 1) == 0 &&
        posix_spawn(&process, "/proc/self/exe", &actions, NULL, (char **)words, variables) == 0;
    posix_spawn_file_actions_destroy(&actions);
    free(variables);
    return started ? process : 0;
}

bool compile_helper_start(struct compile_helper *helper, const struct helper_setup *setup,
                          const struct device *device, uint64_t seconds) {
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0)
        return false;
    helper->process = spawn_helper(setup, ends[1]);
    close(ends[1]);
    if (!helper->process) {
        close(ends[0]);
        return false;
    }
    if (helper->niceness)
        setpriority(PRIO_PROCESS, (id_t)helper->process,
                    getpriority(PRIO_PROCESS, 0) + helper->niceness);
    channel_open(&helper->channel, ends[0], MAX_FRAME_BYTES);
    struct key key = key_of_device(device);
    struct frame greeting;
    return receive_frame(&helper->channel, seconds, helper->is_recalled, &greeting) ==
               CHANNEL_DONE &&
           greeting.size == sizeof key && memcmp(greeting.body, &key, sizeof key) == 0;
}

enum helper_outcome compile_helper_build(struct compile_helper *helper, const char *name,
                                         const char *source, uint64_t seconds, struct build *build,
                                         struct gpufuse_error *error) {
    struct channel *channel = &helper->channel;
    struct frame frame;
    enum channel_status status = CHANNEL_CLOSED;
    *build = (struct build){0};
    if (send_frame(channel, name, strlen(name) + 1) &&
        send_frame(channel, source, strlen(source) + 1) &&
        (status = receive_frame(channel, seconds, helper->is_recalled, &frame)) == CHANNEL_DONE) {
        memcpy(error, frame.body, frame.size < sizeof *error ? frame.size : sizeof *error);
        status = receive_frame(channel, seconds, helper->is_recalled, &frame);
    }
    if (status == CHANNEL_AGAIN) {
        kill(helper->process, SIGKILL);
        error_set(error, GPUFUSE_ERROR_DEVICE,
                  "the driver's compiler has hung for over %" PRIu64 " s", seconds);
        return HELPER_HUNG;
    }
    if (status != CHANNEL_DONE) {
        error_set(error, GPUFUSE_ERROR_DEVICE, "the driver's compiler crashed, or was killed");
        return HELPER_DIED;
    }
    if (frame.size > 0 && (build->binary = malloc(frame.size)))
        memcpy(build->binary, frame.body, build->size = frame.size);
    return error->code == GPUFUSE_OK ? HELPER_BUILT : HELPER_REFUSED;
}

void compile_helper_stop(struct compile_helper *helper) {
    if (!helper->process)
        return;
    shutdown(helper->channel.socket, SHUT_WR);
    receive_frame(&helper->channel, LEAVING_SECONDS, helper->is_recalled, &(struct frame){0});
    channel_close(&helper->channel);
    kill(helper->process, SIGKILL);
    waitpid(helper->process, NULL, 0);
}
