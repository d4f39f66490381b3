#include "daemon/runtime/build/compile_helpers.h"

#include "daemon/base/allocate.h"
#include "daemon/base/clock.h"
#include "daemon/base/log.h"
#include "daemon/base/workers.h"
#include "proto/channel.h"

#include <argz.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <spawn.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#define LEAST_BACKLOG 6 /* fewer builds are over before a helper has started */
#define IDLE_SECONDS 3
#define RETRY_AFTER (60 * SECOND) /* once one could not start */
#define MAX_FRAME_BYTES (1 << 28)

struct order {
    struct list link;
    const char *source;
    struct build *build;
    enum { ORDER_WAITING, ORDER_TAKEN, ORDER_RETURNED } state;
};

struct compile_helpers {
    const struct device *device;
    const struct settings *settings;
    const struct helper_setup *setup;
    struct workers *threads; /* one looks after each */
    size_t most;

    pthread_mutex_t lock;
    pthread_cond_t changed;
    struct list orders;
    size_t count;
    int64_t next_start;
    bool building_here, stopping;
};

struct compile_helper {
    struct task task;
    struct compile_helpers *helpers;
    struct channel channel;
};

/* Talking: the helper opens with its device's key, and then answers each source with a binary.
 */

static bool send_frame(struct channel *channel, const void *body, size_t size) {
    enum channel_status status =
        channel_queue(channel, body, size, -1, NULL) ? CHANNEL_AGAIN : CHANNEL_FAILED;
    while (status == CHANNEL_AGAIN && (status = channel_flush(channel, NULL)) == CHANNEL_AGAIN)
        poll(&(struct pollfd){.fd = channel->socket, .events = POLLOUT}, 1, -1);
    return status == CHANNEL_DONE;
}

static bool receive_frame(struct channel *channel, struct frame *frame) {
    enum channel_status status;
    while ((status = channel_next(channel, frame, NULL)) == CHANNEL_AGAIN)
        if (channel_receive(channel, true, NULL) > CHANNEL_AGAIN)
            return false;
    return status == CHANNEL_DONE;
}

static struct key key_of_device(const struct device *device) {
    struct hasher hasher;
    device_start_key(device, &hasher, "assistant");
    return hasher_finish(&hasher);
}

/* The helper's side */

/* Loading the binary leaves its machine code in the driver's own cache, for the daemon to find. */
static bool helper_answer(const struct device *device, struct channel *channel,
                          const char *source) {
    struct build build;
    if (build_from_source(device, "a kernel", source, &build, NULL) && build.binary)
        build_free(&(struct build){.handle = build_from_binary(device, build.binary, build.size)});
    bool sent = send_frame(channel, build.binary, build.binary ? build.size : 0);
    build_free(&build);
    return sent;
}

bool compile_helper_serve(const char *selector, const char *target, struct gpufuse_error *error) {
    struct device device = {0};
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (!device_open(&device, selector, target, error))
        return false;
    build_warm_up(&device);

    struct channel channel;
    struct frame source;
    struct key key = key_of_device(&device);
    channel_open(&channel, STDIN_FILENO, MAX_FRAME_BYTES);
    for (bool sent = send_frame(&channel, &key, sizeof key);
         sent && receive_frame(&channel, &source);)
        sent = helper_answer(&device, &channel, source.body);
    channel_close(&channel);
    device_close(&device);
    return true;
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

static bool helper_greets(struct compile_helper *helper) {
    struct key key = key_of_device(helper->helpers->device);
    struct frame frame;
    return receive_frame(&helper->channel, &frame) && frame.size == sizeof key &&
           memcmp(frame.body, &key, sizeof key) == 0;
}

/* False if the helper is lost. */
static bool helper_fill(struct compile_helper *helper, const struct order *order) {
    struct frame binary;
    if (!send_frame(&helper->channel, order->source, strlen(order->source) + 1) ||
        !receive_frame(&helper->channel, &binary))
        return false;
    if (binary.size > 0 && (order->build->binary = malloc(binary.size)))
        memcpy(order->build->binary, binary.body, order->build->size = binary.size);
    return true;
}

/* With the lock held. NULL when it is time to leave. */
static struct order *compile_helpers_await_order(struct compile_helpers *helpers) {
    struct timespec until;
    clock_gettime(CLOCK_REALTIME, &until);
    until.tv_sec += IDLE_SECONDS;
    while (list_is_empty(&helpers->orders))
        if (helpers->stopping ||
            pthread_cond_timedwait(&helpers->changed, &helpers->lock, &until) != 0)
            return NULL;
    return CONTAINER_OF(list_take(&helpers->orders), struct order, link);
}

static void helper_work(struct compile_helper *helper) {
    struct compile_helpers *helpers = helper->helpers;
    bool alive = true;
    pthread_mutex_lock(&helpers->lock);
    for (struct order *order; alive && (order = compile_helpers_await_order(helpers));) {
        order->state = ORDER_TAKEN;
        pthread_mutex_unlock(&helpers->lock);
        alive = helper_fill(helper, order);
        pthread_mutex_lock(&helpers->lock);
        order->state = ORDER_RETURNED;
        pthread_cond_broadcast(&helpers->changed);
    }
    pthread_mutex_unlock(&helpers->lock);
}

static void helper_look_after(struct task *task) {
    struct compile_helper *helper = CONTAINER_OF(task, struct compile_helper, task);
    struct compile_helpers *helpers = helper->helpers;
    bool started = false;
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) == 0) {
        pid_t process = spawn_helper(helpers->setup, ends[1]);
        close(ends[1]);
        channel_open(&helper->channel, ends[0], MAX_FRAME_BYTES);
        started = helper_greets(helper);
        if (started)
            helper_work(helper);
        channel_close(&helper->channel);
        if (process)
            waitpid(process, NULL, 0);
    }
    free(helper);
    if (!started)
        log_write(LOG_INFO, "a compile helper did not start, so builds may take longer");

    pthread_mutex_lock(&helpers->lock);
    helpers->count--;
    if (!started)
        helpers->next_start = clock_now() + RETRY_AFTER;
    pthread_mutex_unlock(&helpers->lock);
}

/* With the lock held. */
static void compile_helpers_hire(struct compile_helpers *helpers, size_t backlog) {
    while (helpers->count < helpers->most && helpers->count < helpers->settings->assistants &&
           backlog >= LEAST_BACKLOG + helpers->count && clock_now() >= helpers->next_start) {
        struct compile_helper *helper = calloc(1, sizeof *helper);
        if (!helper)
            return;
        helper->helpers = helpers;
        helpers->count++;
        workers_post(helpers->threads, &helper->task, helper_look_after);
    }
}

/* True if a helper built it. If not, it is the caller's turn at this process's compiler. */
static bool compile_helpers_order(struct compile_helpers *helpers, size_t backlog,
                                  struct order *order) {
    struct build *build = order->build;
    pthread_mutex_lock(&helpers->lock);
    list_append(&helpers->orders, &order->link);
    compile_helpers_hire(helpers, backlog);
    pthread_cond_broadcast(&helpers->changed);
    while (order->state == ORDER_TAKEN || (!build->binary && helpers->building_here))
        pthread_cond_wait(&helpers->changed, &helpers->lock);
    if (order->state == ORDER_WAITING)
        list_remove(&order->link);
    helpers->building_here |= !build->binary;
    pthread_mutex_unlock(&helpers->lock);
    return build->binary != NULL;
}

bool compile_helpers_build(struct compile_helpers *helpers, size_t backlog, const char *name,
                           const char *source, struct build *build, struct gpufuse_error *error) {
    const struct device *device = helpers->device;
    *build = (struct build){0};
    if (compile_helpers_order(helpers, backlog,
                              &(struct order){.source = source, .build = build})) {
        if ((build->handle = build_from_binary(device, build->binary, build->size)))
            return true;
        build_free(build);
        return build_from_source(device, name, source, build, error);
    }
    bool built = build_from_source(device, name, source, build, error);
    pthread_mutex_lock(&helpers->lock);
    helpers->building_here = false;
    pthread_cond_broadcast(&helpers->changed);
    pthread_mutex_unlock(&helpers->lock);
    return built;
}

struct compile_helpers *compile_helpers_create(const struct device *device,
                                               const struct settings *settings,
                                               const struct helper_setup *setup, size_t most,
                                               struct gpufuse_error *error) {
    struct compile_helpers *helpers = allocate(1, sizeof *helpers, error);
    if (!helpers)
        return NULL;
    *helpers = (struct compile_helpers){.device = device,
                                        .settings = settings,
                                        .setup = setup,
                                        .threads = workers_create("compile helper", most, error),
                                        .most = most};
    if (!helpers->threads) {
        free(helpers);
        return NULL;
    }
    pthread_mutex_init(&helpers->lock, NULL);
    pthread_cond_init(&helpers->changed, NULL);
    list_init(&helpers->orders);
    return helpers;
}

void compile_helpers_free(struct compile_helpers *helpers) {
    if (!helpers)
        return;
    pthread_mutex_lock(&helpers->lock);
    helpers->stopping = true;
    pthread_cond_broadcast(&helpers->changed);
    pthread_mutex_unlock(&helpers->lock);
    workers_free(helpers->threads);
    free(helpers);
}
