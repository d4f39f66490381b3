/* gpufusectl explain: the kernels that a workload becomes, and why. */
#include "client/ctl/explain.h"

#include "client/ctl/command.h"
#include "client/ctl/text.h"
#include "client/ctl/workload.h"

static json_t *explain_by_daemon(struct session *session, const char *path) {
    struct named_workload workload = workload_load(session, path, UNBOUND_ZEROS);
    workload_bind(session, &workload);
    json_t *fields = json_pack("{sb}", "source", session_option(session, OPTION_SOURCE) != NULL);
    if (session_option(session, OPTION_PASSES)) /* an older daemon refuses the field */
        json_object_set_new(fields, "passes", json_true());
    if (session_option(session, OPTION_TIMES))
        json_object_set_new(fields, "times", json_true());
    json_t *reply = workload_request(session, &workload, "explain", fields,
                                     (struct gpufuse_request_options){0});
    return json_object_get(reply, "plan");
}

static void print_line(const char *label, const json_t *kernel, const char *key) {
    const json_t *value = json_object_get(kernel, key);
    if (!json_array_size(value) && !json_string_length(value))
        return;
    printf("  %-10s ", label);
    text_print_value(value);
    putchar('\n');
}

static void print_kernel(const json_t *kernel, size_t index) {
    printf("\nkernel %zu: %s (%s, %s stage)\n", index + 1, field_text(kernel, "name"),
           field_text(kernel, "kind"), field_text(kernel, "stage"));
    if (json_object_get(kernel, "stage_number"))
        printf("  in stage   %.0f\n", field_number(kernel, "stage_number"));
    print_line("operators", kernel, "ops");
    printf("  moves      %s\n", phrase_bytes(field_number(kernel, "bytes_moved")).text);
    if (json_object_get(kernel, "us")) {
        fputs("  takes    ", stdout);
        explain_print_time(kernel);
        putchar('\n');
    }
    print_line("arguments", kernel, "arguments");
    print_line("schedule", kernel, "schedule");
    fputs("  launch     ", stdout);
    text_print_value(json_object_get(kernel, "global_size"));
    fputs(" work-items in groups of ", stdout);
    text_print_value(json_object_get(kernel, "local_size"));
    putchar('\n');
    print_line("ended", kernel, "ended");
    if (*field_text(kernel, "source"))
        printf("\n%s", field_text(kernel, "source"));
}

static void print_passes(const json_t *passes) {
    const char *before = NULL;
    for (size_t i = 0; i < json_array_size(passes); i++) {
        const json_t *pass = json_array_get(passes, i);
        const char *text = field_text(pass, "text");
        printf("=== after %s ===\n%s\n", field_text(pass, "name"),
               before && strcmp(before, text) == 0 ? "(no change)\n" : text);
        before = text;
    }
}

static void print_plan(const json_t *plan) {
    print_passes(json_object_get(plan, "passes"));
    const json_t *kernels = json_object_get(plan, "kernels");
    const json_t *outputs = json_object_get(plan, "outputs");
    double operators = (double)json_array_size(json_object_get(plan, "operators"));
    double prepare = 0;
    for (size_t i = 0; i < json_array_size(kernels); i++)
        prepare += strcmp(field_text(json_array_get(kernels, i), "stage"), "prepare") == 0;
    printf("%s in %s", phrase_count(operators, "operator").text,
           phrase_count((double)json_array_size(kernels) - prepare, "kernel").text);
    if (prepare > 0)
        printf(", after %.0f to prepare constants", prepare);
    printf("; an arena of %s\n", phrase_bytes(field_number(plan, "arena_bytes")).text);
    const json_t *convoys = json_object_get(plan, "convoys");
    double groups = 0;
    for (size_t i = 0; i < json_array_size(convoys); i++)
        groups += field_number(json_array_get(convoys, i), "groups");
    if (groups > 0)
        printf("once it is hot, %.0f of them go in %s\n", groups,
               phrase_count((double)json_array_size(convoys), "convoy").text);
    const json_t *stages = json_object_get(plan, "stages");
    if (stages)
        printf(
            "%.0f of its %.0f stages are shown: the first, or those that run on the inputs given\n",
            field_number(stages, "shown"), field_number(stages, "total"));
    for (size_t i = 0; i < json_array_size(outputs); i++) {
        const json_t *output = json_array_get(outputs, i);
        fputs("output ", stdout);
        text_write(stdout, field_text(output, "name"));
        printf(": %s [", field_text(output, "dtype"));
        text_print_value(json_object_get(output, "shape"));
        puts("]");
    }
    for (size_t i = 0; i < json_array_size(kernels); i++)
        print_kernel(json_array_get(kernels, i), i);
}

static void explain(struct session *session, char *const *operands) {
    const char *target = session_option(session, OPTION_TARGET);
    const json_t *plan = target ? explain_offline(session, operands[0], target)
                                : explain_by_daemon(session, operands[0]);
    if (session_option(session, OPTION_DOT))
        explain_draw(session, plan);
    else if (!session_print_json(session, plan))
        print_plan(plan);
}

const struct subcommand command_explain = {
    .name = "explain",
    .operands = "WORKLOAD",
    .summary = "show the kernels that a workload becomes",
    .details =
        "Shows each kernel with its operators, stage, bytes moved and arguments, and why its\n"
        "group ended. Nothing is compiled or run, but with --times, or for a workload with stages\n"
        "that is given inputs.",
    .example = "explain colour_grade.json --dim height=1080 --dim width=1920 --source",
    .options = TAKES_WORKLOAD | TAKES(DIM) | TAKES(TARGET) | TAKES(SOURCE) | TAKES(PASSES) |
               TAKES(TIMES) | TAKES(DOT) | TAKES(JSON) | TAKES_DAEMON,
    .run = explain,
};
