/* gpufusectl publish and unpublish. */
#include "client/ctl/command.h"
#include "client/ctl/workload.h"

#include <string.h>

/* A name may be written as it is used, with its @. */
static const char *bare_name(const char *name) {
    return name + (*name == '@');
}

static bool is_number(const char *text) {
    return *text && !text[strspn(text, "0123456789")];
}

/* Takes N..M, or N alone. */
static struct gpufuse_range range_parse(struct session *session, const struct assignment *given) {
    char *least = session_format(session, "%s", given->value), *dots = strstr(least, "..");
    if (dots)
        *dots = '\0';
    const char *greatest = dots ? dots + 2 : least;
    if (!is_number(least) || !is_number(greatest))
        usage_fail("the range of %s must be written as 1..256, not \"%s\"", given->name,
                   given->value);
    return (struct gpufuse_range){given->name, options_integer(OPTION_RANGE, least),
                                  options_integer(OPTION_RANGE, greatest)};
}

static void publish(struct session *session, char *const *operands) {
    const struct options *options = &session->options;
    struct gpufuse_range *ranges =
        session_allocate(session, options->assignment_count + 1, sizeof *ranges);
    size_t count = 0;
    for (size_t i = 0; i < options->assignment_count; i++)
        if (options->assignments[i].option == OPTION_RANGE)
            ranges[count++] = range_parse(session, &options->assignments[i]);
    struct named_workload workload = workload_load(session, operands[1], UNBOUND_REFUSED);
    assignments_check(session, OPTION_INPUT, "constant without data", workload.bindable);
    session_check(session, gpufuse_workload_publish_ranges(workload.handle, bare_name(operands[0]),
                                                           ranges, count, &session->error));
}

static void unpublish(struct session *session, char *const *operands) {
    session_check(session, gpufuse_workload_unpublish(session_connect(session),
                                                      bare_name(operands[0]), &session->error));
}

const struct subcommand command_publish = {
    .name = "publish",
    .operands = "NAME WORKLOAD",
    .summary = "keep a workload loaded under a name",
    .details =
        "Lets your other processes open the workload as @NAME, with neither its file nor an\n"
        "upload, until it is unpublished or the daemon stops. With a range for each symbolic\n"
        "dimension, it first has the plans and kernels for those sizes made.",
    .example = "publish grade colour_grade.json",
    .options = TAKES_WORKLOAD | TAKES(RANGE) | TAKES_ADDRESS,
    .run = publish,
};

const struct subcommand command_unpublish = {
    .name = "unpublish",
    .operands = "NAME",
    .summary = "withdraw a published name",
    .details =
        "Withdraws a name that you published. Processes that have it open keep the workload.",
    .example = "unpublish grade",
    .options = TAKES_ADDRESS,
    .run = unpublish,
};
