/* gpufusectl tune: has the daemon search now, and shows what it gained. */
#include "client/ctl/command.h"
#include "client/ctl/text.h"
#include "client/ctl/workload.h"

static void show_progress(void *session, uint64_t done, uint64_t total) {
    session_progress(session, "tuning", (double)done, (double)total);
}

static void print_gains(json_t *kernels) {
    static const struct column columns[] = {{"KERNEL", "name", CELL_TEXT},
                                            {"KIND", "kind", CELL_TEXT},
                                            {"BEFORE", "before_us", CELL_MICROSECONDS},
                                            {"AFTER", "after_us", CELL_MICROSECONDS},
                                            {"SPEED-UP", "gain", CELL_DECIMAL},
                                            {"SCHEDULE", "schedule", CELL_TEXT},
                                            {0}};
    double before = 0, after = 0;
    size_t index;
    json_t *kernel;
    json_array_foreach(kernels, index, kernel) {
        before += field_number(kernel, "before_us");
        after += field_number(kernel, "after_us");
    }
    if (json_array_size(kernels) > 1)
        json_array_append_new(kernels, json_pack("{ss sf sf}", "name", "total", "before_us", before,
                                                 "after_us", after));
    json_array_foreach(kernels, index, kernel) {
        double gain = field_number(kernel, "before_us") / field_number(kernel, "after_us");
        json_object_set_new(kernel, "gain", json_real(gain));
    }
    text_print_table(kernels, columns);
}

static void tune(struct session *session, char *const *operands) {
    const char *level = session_option(session, OPTION_LEVEL);
    if (level && strcmp(level, "rapid") != 0 && strcmp(level, "normal") != 0 &&
        strcmp(level, "exhaustive") != 0)
        usage_fail("--level is rapid, normal or exhaustive, not \"%s\"", level);
    struct named_workload workload = workload_load(session, operands[0], UNBOUND_RANDOM);
    workload_bind(session, &workload);
    session_progress(session, "tuning", 0, 1);
    json_t *reply = workload_request(
        session, &workload, "tune", json_pack("{ss*}", "level", level),
        (struct gpufuse_request_options){.progress = show_progress, .context = session});
    session_end_progress(session);
    if (!session_print_json(session, reply))
        print_gains(json_object_get(reply, "kernels"));
}

const struct subcommand command_tune = {
    .name = "tune",
    .operands = "WORKLOAD",
    .summary = "find the fastest kernels for a workload now",
    .details =
        "Specialises each kernel to these sizes and searches its schedules, as the daemon does\n"
        "by itself for shapes that are used often. The winners are kept in the cache.",
    .example = "tune colour_grade.json --dim height=1080 --dim width=1920 --level rapid",
    .options = TAKES_WORKLOAD | TAKES(DIM) | TAKES(LEVEL) | TAKES(JSON) | TAKES_DAEMON,
    .run = tune,
};
