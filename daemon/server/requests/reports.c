#include "daemon/server/requests/reports.h"

#include "daemon/base/clock.h"
#include "daemon/cache/cache.h"
#include "daemon/runtime/tune/matrix_self_test.h"
#include "daemon/server/requests/publishing.h"
#include "daemon/server/setup/configuration.h"
#include "proto/error.h"

#define MAX_TRACE_MS 3600000
#define MAX_USER_TRACES 4

const char *priority_name(enum priority priority) {
    static const char *const names[PRIORITY_COUNT] = {"low", "normal", "high"};
    return names[priority];
}

static void connection_write(const struct client *client, struct writer *reply) {
    const _Atomic uint64_t *used = client->quota->used;
    writer_map(reply, NULL);
    writer_unsigned(reply, "id", client->id);
    writer_text(reply, "label", client->label);
    writer_signed(reply, "pid", client->pid);
    writer_unsigned(reply, "uid", client->user->account.user);
    writer_text(reply, "priority", priority_name(client->stream.priority));
    writer_unsigned(reply, "jobs", client->jobs);
    writer_unsigned(reply, "queued", used[RESOURCE_JOBS]);
    writer_signed(reply, "device_us", client->device_time / MICROSECOND);
    writer_unsigned(reply, "median_us", latencies_percentile(&client->latencies, 50));
    writer_unsigned(reply, "p99_us", latencies_percentile(&client->latencies, 99));
    writer_unsigned(reply, "device_bytes", used[RESOURCE_DEVICE_MEMORY]);
    writer_unsigned(reply, "shared_bytes", used[RESOURCE_PINNED_MEMORY]);
    writer_end(reply);
}

static void runtime_write(struct runtime *runtime, struct writer *reply) {
    struct program_counts programs = programs_count(runtime->engine.programs);
    struct gpufuse_error fault;
    writer_text(reply, "device", runtime->device.name);
    writer_text(reply, "driver", runtime->device.driver);
    writer_text(reply, "matrix", matrix_step_name(runtime->device.target.matrix));
    writer_text(reply, "cache_fault",
                cache_fault(runtime->engine.cache, &fault) ? fault.message : NULL);
    writer_unsigned(reply, "compiles", programs.compiles);
    writer_unsigned(reply, "foreground_compiles", programs.foreground_compiles);
    writer_unsigned(reply, "cache_hits", programs.cache_hits);
    writer_unsigned(reply, "programs", programs.in_memory);
}

/* Quotas count a weight wherever it is. */
static void memory_write(struct runtime *runtime, const struct quota *quota, struct writer *reply) {
    struct weight_counts weights = weights_count(runtime->engine.weights);
    uint64_t evicted = weights.held_bytes - weights.device_bytes;
    uint64_t charged = quota->used[RESOURCE_DEVICE_MEMORY];
    writer_unsigned(reply, "device_bytes", charged > evicted ? charged - evicted : 0);
    writer_unsigned(reply, "weight_bytes", weights.device_bytes);
    writer_unsigned(reply, "evicted_weight_bytes", evicted);
    writer_unsigned(reply, "host_weight_bytes", weights.host_bytes);
    writer_unsigned(reply, "weight_evictions", weights.evictions);
    writer_unsigned(reply, "weight_returns", weights.returns);
    writer_unsigned(reply, "idle_weight_bytes", weights.idle_bytes);
    writer_unsigned(reply, "weight_fills", weights.fills);
    writer_unsigned(reply, "pool_bytes", allocator_pooled_bytes(runtime->engine.allocator));
}

bool handle_status(struct call *call, struct gpufuse_error *error) {
    (void)error;
    struct services *services = call->services;
    struct writer *reply = call->reply;
    writer_text(reply, "release", GPUFUSE_VERSION);
    runtime_write(services->runtime, reply);
    writer_text(reply, "cache", services->cache_path);
    writer_text(reply, "tune", tune_mode_name((enum tune_mode)services->settings->tune));
    writer_signed(reply, "uptime_s", (clock_now() - services->started_at) / SECOND);
    writer_unsigned(reply, "clients", services->users.quota->used[RESOURCE_CONNECTIONS]);
    writer_unsigned(reply, "jobs", services->queues.jobs);
    writer_unsigned(reply, "failed_jobs", services->queues.failed_jobs);
    writer_unsigned(reply, "batched_jobs", services->runtime->counts.batched_jobs);
    writer_unsigned(reply, "batches", services->runtime->counts.batches);
    uint64_t batches = services->runtime->counts.batches;
    uint64_t tenths = batches ? 10 * services->runtime->counts.batched_jobs / batches : 0;
    writer_real(reply, "batch_size", (double)tenths / 10);
    writer_unsigned(reply, "launches", services->runtime->counts.launches);
    writer_unsigned(reply, "background_tunings", services->workloads.improvements.count);
    writer_unsigned(reply, "plans", services->workloads.plans.table.count);
    memory_write(services->runtime, services->users.quota, reply);
    publications_write(&services->publishing, call->client->user, reply);
    writer_array(reply, "connections");
    LIST_EACH(link, &services->clients.all) {
        const struct client *client = CONTAINER_OF(link, struct client, link);
        if (!client->closed &&
            (client->user == call->client->user || call->client->user->is_operator))
            connection_write(client, reply);
    }
    return true;
}

struct tracing {
    struct deferral deferral;
    struct list link;
    uv_timer_t timer;
    int64_t start;
    struct recording recording;
};

static bool tracing_work(struct deferral *deferral, struct gpufuse_error *error) {
    (void)error;
    struct tracing *tracing = (struct tracing *)deferral;
    struct writer *reply = &deferral->reply;
    const struct span *spans = (const struct span *)tracing->recording.spans.data;
    writer_unsigned(reply, "dropped", tracing->recording.dropped);
    writer_array(reply, "events");
    for (size_t i = 0; i < tracing->recording.spans.size / sizeof *spans; i++) {
        int64_t start = spans[i].start > tracing->start ? spans[i].start : tracing->start;
        int64_t end = spans[i].end > start ? spans[i].end : start;
        writer_map(reply, NULL);
        writer_text(reply, "name", spans[i].name);
        writer_text(reply, "category", spans[i].category);
        writer_unsigned(reply, "connection", spans[i].connection);
        writer_real(reply, "start_us", (double)(start - tracing->start) / MICROSECOND);
        writer_real(reply, "duration_us", (double)(end - start) / MICROSECOND);
        writer_end(reply);
    }
    return true;
}

static void tracing_dispose(struct deferral *deferral) {
    buffer_free(&((struct tracing *)deferral)->recording.spans);
}

static void tracing_on_closed(uv_handle_t *timer) {
    struct deferral *deferral = &CONTAINER_OF(timer, struct tracing, timer)->deferral;
    deferral_start(deferral, &deferral->request.client->user->errands);
}

static void tracing_end(uv_timer_t *timer) {
    struct tracing *tracing = CONTAINER_OF(timer, struct tracing, timer);
    struct services *services = tracing->deferral.services;
    trace_stop(&services->runtime->trace, &tracing->recording);
    list_remove(&tracing->link);
    uv_close((uv_handle_t *)timer, tracing_on_closed);
}

void traces_end(struct list *traces, const struct client *client) {
    LIST_EACH(link, traces) {
        struct tracing *tracing = CONTAINER_OF(link, struct tracing, link);
        if (!client || tracing->deferral.request.client == client)
            tracing_end(&tracing->timer);
    }
}

bool handle_trace(struct call *call, struct gpufuse_error *error) {
    static const struct deferral_hooks hooks = {.work = tracing_work, .dispose = tracing_dispose};
    struct services *services = call->services;
    uid_t user = call->client->user->account.user;
    uint64_t duration, count = 0;
    if (!message_unsigned(call->fields, "duration_ms", FIELD_REQUIRED, &duration, error))
        return false;
    LIST_EACH(link, &services->traces)
    count += CONTAINER_OF(link, struct tracing, link)->recording.user == user;
    if (duration > MAX_TRACE_MS || count == MAX_USER_TRACES)
        return error_set(error, GPUFUSE_ERROR_LIMIT,
                         "a user may have %d traces at once, of up to an hour each",
                         MAX_USER_TRACES);
    struct tracing *tracing =
        deferral_create(call, sizeof *tracing, &hooks, RESOURCE_HANDLES, error);
    if (!tracing)
        return false;
    tracing->start = clock_now();
    tracing->recording.user = user;
    tracing->recording.sees_all = call->client->user->is_operator;
    trace_start(&services->runtime->trace, &tracing->recording);
    list_append(&services->traces, &tracing->link);
    uv_timer_init(services->clients.loop, &tracing->timer);
    uv_timer_start(&tracing->timer, tracing_end, duration, 0);
    return true;
}
