#include "daemon/runtime/build/compile_helpers.h"

#include "daemon/base/allocate.h"
#include "daemon/base/clock.h"
#include "daemon/base/log.h"
#include "proto/channel.h"

#include <argz.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#define LEAST_BACKLOG 6 /* fewer builds are over before an assistant has started */
#define IDLE_SECONDS 3
#define RETRY_AFTER (60 * SECOND) /* once one could not start */
#define MAX_FRAME_BYTES (1 << 28)

struct order {
    struct list link;
    const char *source;
    struct build *build;
    enum { ORDER_WAITING, ORDER_TAKEN, ORDER_RETURNED } state;
};

struct assistants {
    const struct runtime *runtime;
    struct workers *threads; /* one looks after each */
    size_t most;

    pthread_mutex_t lock;
    pthread_cond_t changed;
    struct list orders;
    size_t count;
    int64_t next_start;
    bool building_here, stopping;
};

struct assistant {
    struct task task;
    struct assistants *assistants;
    struct channel channel;
};

/* Talking: the assistant opens with its device's key, and then answers each source with a binary.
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

/* The assistant's side */

/* Loading the binary leaves its machine code in the driver's own cache, for the daemon to find. */
static bool assistant_answer(const struct device *device, struct channel *channel,
                             const char *source) {
    struct build build;
    if (build_from_source(device, "a kernel", source, &build, NULL) && build.binary)
        build_free(&(struct build){.handle = build_from_binary(device, build.binary, build.size)});
    bool sent = send_frame(channel, build.binary, build.binary ? build.size : 0);
    build_free(&build);
    return sent;
}

bool assistant_serve(const struct runtime_options *options, struct gpufuse_error *error) {
    struct device device = {0};
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (!device_open(&device, options->device, options->target, error))
        return false;
    build_warm_up(&device);

    struct channel channel;
    struct frame source;
    struct key key = key_of_device(&device);
    channel_open(&channel, STDIN_FILENO, MAX_FRAME_BYTES);
    for (bool sent = send_frame(&channel, &key, sizeof key);
         sent && receive_frame(&channel, &source);)
        sent = assistant_answer(&device, &channel, source.body);
    channel_close(&channel);
    device_close(&device);
    return true;
}

/* The daemon's side */

/* Returns 0 on failure. */
static pid_t spawn_assistant(const struct runtime *runtime, int socket) {
    const char *words[8] = {"gpufused", "--assist"}, **next = &words[2];
    const char *choices[][2] = {{"--device", runtime->options.device},
                                {"--target", runtime->options.target}};
    for (size_t i = 0; i < 2; i++)
        for (size_t j = 0; j < 2 && choices[i][1]; j++)
            *next++ = choices[i][j];

    size_t count = argz_count(runtime->environment, runtime->environment_size);
    char **variables = allocate(count + 1, sizeof *variables, NULL);
    if (!variables)
        return 0;
    argz_extract(runtime->environment, runtime->environment_size, variables);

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

static bool assistant_greets(struct assistant *assistant) {
    struct key key = key_of_device(&assistant->assistants->runtime->device);
    struct frame frame;
    return receive_frame(&assistant->channel, &frame) && frame.size == sizeof key &&
           memcmp(frame.body, &key, sizeof key) == 0;
}

/* False if the assistant is lost. */
static bool assistant_fill(struct assistant *assistant, const struct order *order) {
    struct frame binary;
    if (!send_frame(&assistant->channel, order->source, strlen(order->source) + 1) ||
        !receive_frame(&assistant->channel, &binary))
        return false;
    if (binary.size > 0 && (order->build->binary = malloc(binary.size)))
        memcpy(order->build->binary, binary.body, order->build->size = binary.size);
    return true;
}

/* With the lock held. NULL when it is time to leave. */
static struct order *assistants_await_order(struct assistants *assistants) {
    struct timespec until;
    clock_gettime(CLOCK_REALTIME, &until);
    until.tv_sec += IDLE_SECONDS;
    while (list_is_empty(&assistants->orders))
        if (assistants->stopping ||
            pthread_cond_timedwait(&assistants->changed, &assistants->lock, &until) != 0)
            return NULL;
    return CONTAINER_OF(list_take(&assistants->orders), struct order, link);
}

static void assistant_work(struct assistant *assistant) {
    struct assistants *assistants = assistant->assistants;
    bool alive = true;
    pthread_mutex_lock(&assistants->lock);
    for (struct order *order; alive && (order = assistants_await_order(assistants));) {
        order->state = ORDER_TAKEN;
        pthread_mutex_unlock(&assistants->lock);
        alive = assistant_fill(assistant, order);
        pthread_mutex_lock(&assistants->lock);
        order->state = ORDER_RETURNED;
        pthread_cond_broadcast(&assistants->changed);
    }
    pthread_mutex_unlock(&assistants->lock);
}

static void assistant_look_after(struct task *task) {
    struct assistant *assistant = CONTAINER_OF(task, struct assistant, task);
    struct assistants *assistants = assistant->assistants;
    bool started = false;
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) == 0) {
        pid_t process = spawn_assistant(assistants->runtime, ends[1]);
        close(ends[1]);
        channel_open(&assistant->channel, ends[0], MAX_FRAME_BYTES);
        started = assistant_greets(assistant);
        if (started)
            assistant_work(assistant);
        channel_close(&assistant->channel);
        if (process)
            waitpid(process, NULL, 0);
    }
    free(assistant);
    if (!started)
        log_write(LOG_INFO, "an assistant did not start, so builds may take longer");

    pthread_mutex_lock(&assistants->lock);
    assistants->count--;
    if (!started)
        assistants->next_start = clock_now() + RETRY_AFTER;
    pthread_mutex_unlock(&assistants->lock);
}

/* With the lock held. */
static void assistants_hire(struct assistants *assistants, size_t backlog) {
    while (assistants->count < assistants->most &&
           assistants->count < assistants->runtime->settings->assistants &&
           backlog >= LEAST_BACKLOG + assistants->count && clock_now() >= assistants->next_start) {
        struct assistant *assistant = calloc(1, sizeof *assistant);
        if (!assistant)
            return;
        assistant->assistants = assistants;
        assistants->count++;
        workers_post(assistants->threads, &assistant->task, assistant_look_after);
    }
}

/* True if an assistant built it. If not, it is the caller's turn at this process's compiler. */
static bool assistants_order(struct assistants *assistants, size_t backlog, struct order *order) {
    struct build *build = order->build;
    pthread_mutex_lock(&assistants->lock);
    list_append(&assistants->orders, &order->link);
    assistants_hire(assistants, backlog);
    pthread_cond_broadcast(&assistants->changed);
    while (order->state == ORDER_TAKEN || (!build->binary && assistants->building_here))
        pthread_cond_wait(&assistants->changed, &assistants->lock);
    if (order->state == ORDER_WAITING)
        list_remove(&order->link);
    assistants->building_here |= !build->binary;
    pthread_mutex_unlock(&assistants->lock);
    return build->binary != NULL;
}

bool assistants_build(struct assistants *assistants, size_t backlog, const char *name,
                      const char *source, struct build *build, struct gpufuse_error *error) {
    const struct device *device = &assistants->runtime->device;
    *build = (struct build){0};
    if (assistants_order(assistants, backlog, &(struct order){.source = source, .build = build})) {
        if ((build->handle = build_from_binary(device, build->binary, build->size)))
            return true;
        build_free(build);
        return build_from_source(device, name, source, build, error);
    }
    bool built = build_from_source(device, name, source, build, error);
    pthread_mutex_lock(&assistants->lock);
    assistants->building_here = false;
    pthread_cond_broadcast(&assistants->changed);
    pthread_mutex_unlock(&assistants->lock);
    return built;
}

struct assistants *assistants_create(const struct runtime *runtime, size_t most,
                                     struct gpufuse_error *error) {
    struct assistants *assistants = allocate(1, sizeof *assistants, error);
    if (!assistants)
        return NULL;
    *assistants = (struct assistants){runtime, workers_create("assistant", most, error), most};
    if (!assistants->threads) {
        free(assistants);
        return NULL;
    }
    pthread_mutex_init(&assistants->lock, NULL);
    pthread_cond_init(&assistants->changed, NULL);
    list_init(&assistants->orders);
    return assistants;
}

void assistants_free(struct assistants *assistants) {
    if (!assistants)
        return;
    pthread_mutex_lock(&assistants->lock);
    assistants->stopping = true;
    pthread_cond_broadcast(&assistants->changed);
    pthread_mutex_unlock(&assistants->lock);
    workers_free(assistants->threads);
    free(assistants);
}
