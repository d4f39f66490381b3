/* gpufusectl status: the daemon's counters, for people, programs or Prometheus. */
#include "client/ctl/command.h"
#include "client/ctl/text.h"
#include "proto/address.h"

static const struct metric {
    const char *key, *name, *type, *help;
} metrics[] = {
    {"uptime_s", "uptime_seconds", "gauge", "Time since the daemon started."},
    {"clients", "clients", "gauge", "Open connections."},
    {"jobs", "jobs_total", "counter", "Jobs that have ended."},
    {"failed_jobs", "failed_jobs_total", "counter", "Jobs that have failed."},
    {"batched_jobs", "batched_jobs_total", "counter", "Jobs that shared their launches."},
    {"batches", "batches_total", "counter", "Sets of jobs that shared their launches."},
    {"launches", "launches_total", "counter", "Kernels launched for clients' jobs."},
    {"compiles", "compiles_total", "counter", "Programs built from source."},
    {"cache_hits", "cache_hits_total", "counter", "Programs taken from the cache."},
    {"device_bytes", "device_bytes", "gauge", "Device memory held for connected clients."},
    {"weight_bytes", "weight_bytes", "gauge", "Device memory of constants in use."},
    {"idle_weight_bytes", "idle_weight_bytes", "gauge",
     "Device memory of constants kept for later."},
    {"evicted_weight_bytes", "evicted_weight_bytes", "gauge",
     "Weights in use that are off the device."},
    {"host_weight_bytes", "host_weight_bytes", "gauge", "Host memory of copies of weights."},
    {"weight_evictions", "weight_evictions_total", "counter", "Weights that have left the device."},
    {"weight_returns", "weight_returns_total", "counter", "Weights that have come back to it."},
    {"pool_bytes", "pool_bytes", "gauge", "Device memory in pools."},
};

static const struct column columns[] = {{"PID", "pid", CELL_INTEGER},
                                        {"JOBS", "jobs", CELL_INTEGER},
                                        {"MEDIAN", "median_us", CELL_MICROSECONDS},
                                        {"P99", "p99_us", CELL_MICROSECONDS},
                                        {"LABEL", "label", CELL_TEXT},
                                        {0}};

static void print_label(const char *separator, const char *name, const char *value) {
    printf("%s%s=\"", separator, name);
    for (; *value; value++) {
        if (strchr("\"\\\n", *value))
            putchar('\\');
        putchar(*value == '\n' ? 'n' : *value);
    }
    putchar('"');
}

static void print_heading(const struct metric *metric) {
    printf("# HELP gpufuse_%s %s\n# TYPE gpufuse_%s %s\n", metric->name, metric->help, metric->name,
           metric->type);
}

/* Leaves the labels open. The instance is one, so that a node's daemons can share an exporter; it
 * is not called "instance", which Prometheus gives to the node. */
static void begin_metric(const struct metric *metric, const char *daemon) {
    printf("gpufuse_%s", metric->name);
    print_label("{", "daemon", daemon);
}

static void print_latencies(const json_t *status, const char *daemon) {
    static const struct metric latencies[] = {
        {"median_us", "client_latency_median_seconds", "gauge", "Of a connection's recent jobs."},
        {"p99_us", "client_latency_p99_seconds", "gauge", "Of a connection's recent jobs."}};
    for (size_t i = 0; i < sizeof latencies / sizeof *latencies; i++) {
        size_t index, printed = 0;
        const json_t *each;
        json_array_foreach(json_object_get(status, "connections"), index, each) {
            if (field_number(each, "jobs") == 0)
                continue;
            if (printed++ == 0)
                print_heading(&latencies[i]);
            begin_metric(&latencies[i], daemon);
            print_label(",", "label", field_text(each, "label"));
            printf(",connection=\"%.0f\"} %.6f\n", field_number(each, "id"),
                   field_number(each, latencies[i].key) / 1e6);
        }
    }
}

static void print_metrics(const json_t *status, const char *daemon) {
    static const struct metric info = {
        .name = "info", .type = "gauge", .help = "The daemon's release and device."};
    print_heading(&info);
    begin_metric(&info, daemon);
    print_label(",", "release", field_text(status, "release"));
    print_label(",", "device", field_text(status, "device"));
    print_label(",", "driver", field_text(status, "driver"));
    puts("} 1");
    for (size_t i = 0; i < sizeof metrics / sizeof *metrics; i++) {
        print_heading(&metrics[i]);
        begin_metric(&metrics[i], daemon);
        printf("} %.15g\n", field_number(status, metrics[i].key));
    }
    print_latencies(status, daemon);
}

static void status(struct session *session, char *const *operands) {
    (void)operands;
    const json_t *reply = session_request(session, "status", NULL, NULL);
    if (session_option(session, OPTION_PROMETHEUS)) {
        const char *daemon =
            address_instance(session_option(session, OPTION_INSTANCE), &session->error);
        session_check(session, daemon != NULL);
        print_metrics(reply, daemon);
    } else if (!session_print_json(session, reply)) {
        text_print_fields(reply);
        putchar('\n');
        text_print_table(json_object_get(reply, "connections"), columns);
    }
}

const struct subcommand command_status = {
    .name = "status",
    .summary = "show the daemon's device and counters",
    .details = "Shows the daemon's device, clients, jobs, builds and memory.",
    .example = "status --prometheus",
    .options = TAKES(PROMETHEUS) | TAKES(JSON) | TAKES_DAEMON,
    .is_impatient = true,
    .run = status,
};
