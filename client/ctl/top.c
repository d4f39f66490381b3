/* gpufusectl top: each client's rates, from the difference between two status reports. */
#include "client/ctl/command.h"
#include "client/ctl/text.h"

#include <poll.h>
#include <sys/ioctl.h>
#include <unistd.h>

static const struct column columns[] = {{"PID", "pid", CELL_INTEGER},
                                        {"UID", "uid", CELL_INTEGER},
                                        {"PRIORITY", "priority", CELL_TEXT},
                                        {"JOBS/S", "jobs_per_s", CELL_INTEGER},
                                        {"QUEUED", "queued", CELL_INTEGER},
                                        {"MEDIAN", "median_us", CELL_MICROSECONDS},
                                        {"P99", "p99_us", CELL_MICROSECONDS},
                                        {"DEVICE%", "device_percent", CELL_DECIMAL},
                                        {"TIME", "device_us", CELL_MICROSECONDS},
                                        {"MEMORY", "device_bytes", CELL_BYTES},
                                        {"SHARED", "shared_bytes", CELL_BYTES},
                                        {"LABEL", "label", CELL_TEXT},
                                        {0}};

/* NULL for a connection that is new, whose counters then count from zero. */
static const json_t *find_connection(const json_t *status, const json_t *id) {
    size_t index;
    const json_t *each;
    json_array_foreach(json_object_get(status, "connections"), index, each) {
        if (json_equal(json_object_get(each, "id"), id))
            return each;
    }
    return NULL;
}

static json_t *rate(const json_t *before, const json_t *after, const char *key, double interval) {
    return json_real((field_number(after, key) - field_number(before, key)) / interval);
}

static int busiest_first(const void *left, const void *right) {
    static const char *const keys[] = {"device_percent", "device_us", "id"};
    for (size_t i = 0; i < sizeof keys / sizeof *keys; i++) {
        double a = field_number(*(json_t *const *)left, keys[i]);
        double b = field_number(*(json_t *const *)right, keys[i]);
        if (a != b)
            return a < b ? 1 : -1;
    }
    return 0;
}

static void add_rates(const json_t *before, json_t *after, double seconds) {
    json_t *connections = json_object_get(after, "connections");
    size_t count = json_array_size(connections);
    json_t **sorted = calloc(count + 1, sizeof *sorted);
    if (!sorted)
        return;
    json_object_set_new(after, "jobs_per_s", rate(before, after, "jobs", seconds));
    double batched = field_number(after, "batched_jobs") - field_number(before, "batched_jobs");
    double batches = field_number(after, "batches") - field_number(before, "batches");
    json_object_set_new(after, "batched_jobs_per_s", json_real(batched / seconds));
    json_object_set_new(after, "batch_size", json_real(batches > 0 ? batched / batches : 0));
    json_object_set_new(after, "evictions_per_s", rate(before, after, "weight_evictions", seconds));
    json_object_set_new(after, "returns_per_s", rate(before, after, "weight_returns", seconds));
    for (size_t i = 0; i < count; i++) {
        json_t *now = sorted[i] = json_incref(json_array_get(connections, i));
        const json_t *then = find_connection(before, json_object_get(now, "id"));
        json_object_set_new(now, "jobs_per_s", rate(then, now, "jobs", seconds));
        json_object_set_new(now, "device_percent", rate(then, now, "device_us", seconds * 1e4));
    }
    qsort(sorted, count, sizeof *sorted, busiest_first);
    for (size_t i = 0; i < count; i++)
        json_array_set_new(connections, i, sorted[i]);
    free(sorted);
}

/* On a terminal, each report replaces the last, and is cut to fit. */
static void print_screen(const json_t *status) {
    enum { OTHER_LINES = 6 };
    json_t *rows = json_copy(json_object_get(status, "connections"));
    struct winsize window;
    bool terminal = ioctl(STDOUT_FILENO, TIOCGWINSZ, &window) == 0;
    while (terminal && window.ws_row > OTHER_LINES &&
           json_array_size(rows) > (size_t)window.ws_row - OTHER_LINES)
        json_array_remove(rows, json_array_size(rows) - 1);
    printf("%s%s, up %s\n", terminal ? "\033[H\033[J" : "", field_text(status, "device"),
           phrase_duration(field_number(status, "uptime_s") * 1e6).text);
    printf("%s, %.0f jobs/s, %s of tensors, %s of weights, %s\n",
           phrase_count(field_number(status, "clients"), "client").text,
           field_number(status, "jobs_per_s"),
           phrase_bytes(field_number(status, "device_bytes")).text,
           phrase_bytes(field_number(status, "weight_bytes")).text,
           phrase_count(field_number(status, "compiles"), "compile").text);
    printf("%.0f jobs/s in batches of %.1f; ", field_number(status, "batched_jobs_per_s"),
           field_number(status, "batch_size"));
    printf("%s of weights evicted, %.0f out/s, %.0f in/s\n\n",
           phrase_bytes(field_number(status, "evicted_weight_bytes")).text,
           field_number(status, "evictions_per_s"), field_number(status, "returns_per_s"));
    text_print_table(rows, columns);
    fputs(terminal ? "" : "\n", stdout);
    json_decref(rows);
}

static void top(struct session *session, char *const *operands) {
    (void)operands;
    double interval = options_real(&session->options, OPTION_SECONDS, 1);
    const char *count = session_option(session, OPTION_COUNT);
    int64_t left = count ? options_integer(OPTION_COUNT, count) : INT64_MAX;
    if (session_option(session, OPTION_JSON))
        left = 1;
    /* One object holds each report in turn, so that watching for days takes no more memory. */
    json_t *latest = session_request(session, "status", NULL, NULL);
    for (double then = clock_seconds(); left > 0 && fflush(stdout) == 0; left--) {
        poll(NULL, 0, (int)(interval * 1000));
        json_t *status = session_try_request(session, "status", NULL, NULL);
        session_check(session, status != NULL);
        double now = clock_seconds();
        add_rates(latest, status, now - then);
        json_object_update_new(latest, status);
        then = now;
        if (!session_print_json(session, latest))
            print_screen(latest);
    }
}

const struct subcommand command_top = {
    .name = "top",
    .summary = "watch the clients",
    .details =
        "Shows each client's rate of jobs, latency, share of the device and memory, every second\n"
        "until interrupted. The daemon's own user and root see everyone's; others see their own.",
    .example = "top --seconds 0.5 --count 2",
    .options = TAKES(SECONDS) | TAKES(COUNT) | TAKES(JSON) | TAKES_ADDRESS,
    .is_impatient = true,
    .run = top,
};
