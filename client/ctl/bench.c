/* gpufusectl bench: three times that a user of a workload meets. The first job pays for compiling,
 * or for reading the cache. A round trip is one job from shared memory to shared memory. Resident
 * jobs are queued back to back with their tensors on the device, which leaves the kernels' time. */
#include "client/ctl/command.h"
#include "client/ctl/explain.h"
#include "client/ctl/text.h"
#include "client/ctl/workload.h"

enum { MIN_SAMPLES = 3, MAX_SAMPLES = 100000, MAX_BATCH = 64 };

struct timed_job {
    struct session *session;
    struct gpufuse_workload *workload;
    struct gpufuse_tensor **inputs, **outputs;
};

/* The time of one job, in microseconds, when `batch` of them are queued together. */
static double time_batch(const struct timed_job *timed, int batch) {
    struct gpufuse_error *error = &timed->session->error;
    double start = clock_seconds();
    for (int i = 1; i < batch; i++) {
        struct gpufuse_job *job =
            gpufuse_submit(timed->workload, timed->inputs, timed->outputs, NULL, error);
        session_check(timed->session, job != NULL);
        gpufuse_job_free(job);
    }
    session_check(timed->session,
                  gpufuse_run(timed->workload, timed->inputs, timed->outputs, error));
    double microseconds = (clock_seconds() - start) * 1e6 / batch;
    if (batch > 1)
        session_check(timed->session, gpufuse_sync(timed->session->connection, error));
    return microseconds;
}

static int compare_times(const void *left, const void *right) {
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

static double median_time(const struct timed_job *timed, int batch, double seconds,
                          const char *label) {
    double *samples = session_allocate(timed->session, MAX_SAMPLES, sizeof *samples);
    double start = clock_seconds(), elapsed = 0, drawn = 0;
    size_t count = 0;
    while (count < MIN_SAMPLES || (count < MAX_SAMPLES && elapsed < seconds)) {
        samples[count++] = time_batch(timed, batch);
        elapsed = clock_seconds() - start;
        if (elapsed > drawn + 0.1)
            session_progress(timed->session, label, drawn = elapsed, seconds);
    }
    session_end_progress(timed->session);
    qsort(samples, count, sizeof *samples, compare_times);
    return samples[count / 2];
}

static struct gpufuse_tensor *resident_copy(struct session *session,
                                            struct gpufuse_tensor *shared) {
    struct gpufuse_tensor *tensor =
        OWN(session, gpufuse_tensor_free,
            gpufuse_tensor_resident(session->connection, gpufuse_tensor_dtype(shared),
                                    gpufuse_tensor_shape(shared), &session->error));
    struct gpufuse_job *copy =
        OWN(session, gpufuse_job_free, gpufuse_copy(tensor, shared, &session->error));
    session_check(session, gpufuse_job_wait(copy, GPUFUSE_FOREVER, &session->error));
    return tensor;
}

static double time_resident(const struct timed_job *timed, const struct named_workload *workload,
                            double seconds) {
    for (size_t i = 0; i < workload->input_count; i++)
        if (!workload->ports[i].sets_shape)
            timed->inputs[i] = resident_copy(timed->session, timed->inputs[i]);
    for (size_t i = 0; i < workload->output_count; i++)
        timed->outputs[i] = resident_copy(timed->session, timed->outputs[i]);
    time_batch(timed, 1);
    double fitting = 20000 / time_batch(timed, 1); /* a batch takes about 20 ms */
    int batch = fitting < MAX_BATCH ? (int)fitting + 1 : MAX_BATCH;
    return median_time(timed, batch, seconds, "resident jobs");
}

static void report_plan(json_t *report, const json_t *plan) {
    json_int_t count = 0, bytes = 0;
    size_t index;
    const json_t *kernel;
    json_array_foreach(json_object_get(plan, "kernels"), index, kernel) {
        if (strcmp(field_text(kernel, "stage"), "run") == 0) {
            count++;
            bytes += (json_int_t)field_number(kernel, "bytes_moved");
        }
    }
    json_int_t operators = (json_int_t)json_array_size(json_object_get(plan, "operators"));
    json_object_update_new(report, json_pack("{sI sI sI}", "operators", operators, "kernels", count,
                                             "bytes_moved", bytes));
}

static void print_report(const json_t *report) {
    printf("%s in %s on %s\n", phrase_count(field_number(report, "operators"), "operator").text,
           phrase_count(field_number(report, "kernels"), "kernel").text,
           field_text(report, "device"));
    printf("  first job   %9s   %.0f compiled, %.0f from the cache\n",
           phrase_duration(field_number(report, "first_us")).text, field_number(report, "compiles"),
           field_number(report, "cache_hits"));
    printf("  round trip  %9s   shared memory in and out\n",
           phrase_duration(field_number(report, "round_trip_us")).text);
    printf("  resident    %9s   %.3g GB/s\n",
           phrase_duration(field_number(report, "resident_us")).text,
           field_number(report, "bytes_moved") / field_number(report, "resident_us") / 1e3);
    explain_print_times(json_object_get(report, "times"));
}

static json_int_t growth(const json_t *before, const json_t *after, const char *key) {
    return (json_int_t)(field_number(after, key) - field_number(before, key));
}

/* An older daemon gives no times, nor does one with no memory to spare for them. */
static const json_t *explain_with_times(const struct timed_job *timed) {
    struct gpufuse_request_options job = {.workload = timed->workload, .inputs = timed->inputs};
    json_t *reply =
        session_try_request(timed->session, "explain", json_pack("{sb}", "times", true), &job);
    return json_object_get(reply ? session_own_json(timed->session, reply)
                                 : session_request(timed->session, "explain", NULL, &job),
                           "plan");
}

static void bench(struct session *session, char *const *operands) {
    double seconds = options_real(&session->options, OPTION_SECONDS, 2);
    struct named_workload workload = workload_load(session, operands[0], UNBOUND_RANDOM);
    workload_bind(session, &workload);
    struct timed_job timed = {.session = session,
                              .workload = workload.handle,
                              .inputs = workload_share_inputs(session, &workload)};
    timed.outputs = workload_share_outputs(session, &workload, timed.inputs);

    const json_t *before = session_request(session, "status", NULL, NULL);
    double first = time_batch(&timed, 1);
    const json_t *after = session_request(session, "status", NULL, NULL);
    const json_t *plan = explain_with_times(&timed);
    double round_trip = median_time(&timed, 1, seconds / 2, "round trips");
    double resident = time_resident(&timed, &workload, seconds / 2);

    json_t *report = session_own_json(
        session, json_pack("{ss sf sI sI sf sf}", "device", field_text(after, "device"), "first_us",
                           first, "compiles", growth(before, after, "compiles"), "cache_hits",
                           growth(before, after, "cache_hits"), "round_trip_us", round_trip,
                           "resident_us", resident));
    report_plan(report, plan);
    json_object_set(report, "times", explain_times(session, plan));
    if (!session_print_json(session, report))
        print_report(report);
}

const struct subcommand command_bench = {
    .name = "bench",
    .operands = "WORKLOAD",
    .summary = "time a workload",
    .details =
        "Times the first job, and then takes medians for two seconds: of round trips through\n"
        "shared memory, and of jobs queued back to back with their tensors on the device.\n"
        "Inputs and constants that -i does not bind are drawn at random.",
    .example = "bench colour_grade.json --dim height=1080 --dim width=1920",
    .options = TAKES_WORKLOAD | TAKES(DIM) | TAKES(SECONDS) | TAKES(JSON) | TAKES_DAEMON,
    .run = bench,
};
