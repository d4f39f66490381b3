/* gpufusectl publish and unpublish. */
#include "client/ctl/command.h"
#include "client/ctl/workload.h"

/* A name may be written as it is used, with its @. */
static const char *bare_name(const char *name) {
    return name + (*name == '@');
}

static void publish(struct session *session, char *const *operands) {
    struct named_workload workload = workload_load(session, operands[1], UNBOUND_REFUSED);
    assignments_check(session, OPTION_INPUT, "constant without data", workload.bindable);
    session_check(session, gpufuse_workload_publish(workload.handle, bare_name(operands[0]),
                                                    &session->error));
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
        "upload, until it is unpublished or the daemon stops.",
    .example = "publish grade colour_grade.json",
    .options = TAKES_WORKLOAD | TAKES_ADDRESS,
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
