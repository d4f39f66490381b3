/* gpufusectl devices: what OpenCL offers this user. No daemon need be running. */
#include "client/ctl/command.h"
#include "client/ctl/spawn.h"
#include "client/ctl/text.h"
#include "proto/advice.h"

static void devices(struct session *session, char *const *operands) {
    static const struct column columns[] = {{"INDEX", "index", CELL_INTEGER},
                                            {"TYPE", "mark", CELL_TEXT},
                                            {"NAME", "name", CELL_TEXT},
                                            {"UNITS", "compute_units", CELL_INTEGER},
                                            {"MEMORY", "memory_bytes", CELL_BYTES},
                                            {"DRIVER", "driver", CELL_TEXT},
                                            {"UUID", "uuid", CELL_TEXT},
                                            {0}};
    (void)operands;
    const json_t *report = spawn_list_devices(session);
    session_check(session, report != NULL);
    if (session_print_json(session, report))
        return;
    json_t *list = json_object_get(report, "devices"), *device;
    if (json_array_size(list) == 0)
        session_fail(session, ADVICE_NO_DEVICE);
    size_t index;
    json_array_foreach(list, index, device) {
        bool chosen = json_is_true(json_object_get(device, "default"));
        json_object_set_new(
            device, "mark",
            json_sprintf("%s%s", field_text(device, "type"), chosen ? " (default)" : ""));
    }
    text_print_table(list, columns);
}

const struct subcommand command_devices = {
    .name = "devices",
    .summary = "list the OpenCL devices",
    .details = "Lists this machine's OpenCL devices. A type, an index, a UUID or part of a name\n"
               "selects one for --device.",
    .example = "devices",
    .options = TAKES(JSON) | TAKES_DAEMON,
    .run = devices,
};
