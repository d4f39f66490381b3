/* gpufusectl trace: the daemon's spans in Chrome's trace event format, which Perfetto opens.
 *
 * Each connection is a process. The format lets spans on one thread nest but not overlap, so each
 * category has as many threads, or lanes, as it has spans under way at once. */
#include "client/ctl/command.h"
#include "client/ctl/text.h"
#include "client/import/files.h"

#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>

struct timeline {
    json_t *events;
    json_t *lanes; /* by connection and category: a list of {"tid", "end"} */
    json_int_t lane_count;
};

static void add_name(struct timeline *timeline, const char *what, const json_t *process,
                     json_int_t thread, json_t *name) {
    json_array_append_new(timeline->events,
                          json_pack("{ss ss sO sI s{so}}", "ph", "M", "name", what, "pid", process,
                                    "tid", thread, "args", "name", name));
}

static json_t *find_lane(struct timeline *timeline, const json_t *span) {
    char key[64];
    const char *category = field_text(span, "category");
    snprintf(key, sizeof key, "%.0f %s", field_number(span, "connection"), category);
    if (!json_object_get(timeline->lanes, key))
        json_object_set_new(timeline->lanes, key, json_array());
    json_t *lanes = json_object_get(timeline->lanes, key), *lane;
    size_t index;
    json_array_foreach(lanes, index, lane) {
        if (field_number(lane, "end") <= field_number(span, "start_us"))
            return lane;
    }
    json_array_append_new(lanes, json_pack("{sI}", "tid", ++timeline->lane_count));
    add_name(timeline, "thread_name", json_object_get(span, "connection"), timeline->lane_count,
             json_string(category));
    return json_array_get(lanes, index);
}

static void add_span(struct timeline *timeline, const json_t *span) {
    json_t *lane = find_lane(timeline, span);
    double start = field_number(span, "start_us"), duration = field_number(span, "duration_us");
    json_object_set_new(lane, "end", json_real(start + duration));
    json_array_append_new(timeline->events,
                          json_pack("{ss ss ss sO sO sf sf}", "ph", "X", "name",
                                    field_text(span, "name"), "cat", field_text(span, "category"),
                                    "pid", json_object_get(span, "connection"), "tid",
                                    json_object_get(lane, "tid"), "ts", start, "dur", duration));
}

static int earliest_first(const void *left, const void *right) {
    double a = field_number(*(json_t *const *)left, "start_us");
    double b = field_number(*(json_t *const *)right, "start_us");
    return (a > b) - (a < b);
}

static void add_spans(struct session *session, struct timeline *timeline, const json_t *spans) {
    size_t count = json_array_size(spans);
    const json_t **sorted = session_allocate(session, count, sizeof *sorted);
    for (size_t i = 0; i < count; i++)
        sorted[i] = json_array_get(spans, i);
    qsort(sorted, count, sizeof *sorted, earliest_first);
    for (size_t i = 0; i < count; i++)
        add_span(timeline, sorted[i]);
}

/* A client that came and went within the trace is known only by its number. */
static void name_clients(struct session *session, struct timeline *timeline) {
    const json_t *status = session_request(session, "status", NULL, NULL), *each;
    size_t index;
    json_array_foreach(json_object_get(status, "connections"), index, each) {
        add_name(
            timeline, "process_name", json_object_get(each, "id"), 0,
            json_sprintf("%s (pid %.0f)", field_text(each, "label"), field_number(each, "pid")));
    }
}

struct trace_request {
    struct session *session;
    json_int_t milliseconds;
    json_t *reply;
    atomic_bool ended;
};

static void *request_trace(void *argument) {
    struct trace_request *recording = argument;
    recording->reply =
        session_try_request(recording->session, "trace",
                            json_pack("{sI}", "duration_ms", recording->milliseconds), NULL);
    recording->ended = true;
    return NULL;
}

/* The daemon is silent until the end, so another thread waits for it while this one shows time
 * passing. */
static const json_t *record(struct session *session, double seconds) {
    struct trace_request recording = {.session = session,
                                      .milliseconds = (json_int_t)(seconds * 1000)};
    pthread_t thread;
    if (pthread_create(&thread, NULL, request_trace, &recording) != 0)
        session_fail(session, "cannot start a thread");
    for (double start = clock_seconds(); !recording.ended; poll(NULL, 0, 50))
        session_progress(session, "tracing", clock_seconds() - start, seconds);
    pthread_join(thread, NULL);
    session_end_progress(session);
    session_check(session, recording.reply != NULL);
    return session_own_json(session, recording.reply);
}

static void trace(struct session *session, char *const *operands) {
    (void)operands;
    double seconds = options_real(&session->options, OPTION_SECONDS, 5);
    const char *path = session_option(session, OPTION_DESTINATION);
    path = path ? path : "gpufuse-trace.json";
    json_t *file = session_own_json(session, json_pack("{s[]}", "traceEvents"));
    struct timeline timeline = {.events = json_object_get(file, "traceEvents"),
                                .lanes = session_own_json(session, json_object())};
    name_clients(session, &timeline);
    const json_t *reply = record(session, seconds);
    name_clients(session, &timeline);
    const json_t *spans = json_object_get(reply, "events");
    add_spans(session, &timeline, spans);

    FILE *stream = stream_create(path, &session->error);
    if (stream)
        json_dumpf(file, stream, JSON_COMPACT | JSON_REAL_PRECISION(16));
    if (!stream || !stream_finish(stream, &session->error))
        session_fail(session, "%s: %s", path, session->error.message);
    json_t *report =
        session_own_json(session, json_pack("{sI sI}", "events", (json_int_t)json_array_size(spans),
                                            "dropped", (json_int_t)field_number(reply, "dropped")));
    if (!session_print_json(session, report))
        printf("%s in %s, and %.0f dropped. Perfetto opens the file.\n",
               phrase_count(field_number(report, "events"), "event").text, path,
               field_number(report, "dropped"));
}

const struct subcommand command_trace = {
    .name = "trace",
    .summary = "record queueing, builds, copies and kernels",
    .details =
        "Records for five seconds, into gpufuse-trace.json or the file that -o names, which\n"
        "Perfetto opens. The daemon's own user and root see everyone's work.",
    .example = "trace --seconds 0.5 -o trace.json",
    .options = TAKES(SECONDS) | TAKES(DESTINATION) | TAKES(JSON) | TAKES_ADDRESS,
    .run = trace,
};
