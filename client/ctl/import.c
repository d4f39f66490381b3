/* gpufusectl import: translates a file, with no daemon. */
#include "client/ctl/command.h"
#include "client/ctl/workload.h"

static void import(struct session *session, char *const *operands) {
    const char *path = session_option(session, OPTION_DESTINATION);
    if (!path)
        usage_fail("`import` needs -o FILE, ending in .json or .msgpack");
    session_check(
        session, gpufuse_import_save(workload_import(session, operands[0]), path, &session->error));
}

const struct subcommand command_import = {
    .name = "import",
    .operands = "MODEL",
    .summary = "save an ONNX model as a workload",
    .details =
        "Translates an .onnx, .json or .msgpack file into the .json or .msgpack file that -o\n"
        "names. Large constants go beside it, under that name with .safetensors added.",
    .example = "import model.onnx -o model.json --precision f16",
    .options = TAKES(DESTINATION) | TAKES(PRECISION),
    .run = import,
};
