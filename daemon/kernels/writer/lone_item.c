#include "daemon/kernels/writer/lone_item.h"

#include "daemon/kernels/writer/rewriting.h"

#include <string.h>

static const char frame[] = //
    "__attribute__((noinline))\n"
    "void work(${parameters},\n"
    "        const index work_group, const size_t job${local_parameters}) {\n"
    "${prologue}"
    "    #pragma nounroll\n"
    "    for (int work_item = 0; work_item < GROUP; work_item++) {\n"
    "${statements}"
    "    next_item:;\n"
    "    }\n"
    "}\n\n"
    "__attribute__((reqd_work_group_size(1, 1, 1)))\n"
    "kernel void ${name}(${parameters}) {\n"
    "${locals}"
    "    work(${arguments}get_global_id(0), get_global_id(1)${local_arguments});\n"
    "}\n";

static const char *const translations[][2] = {
    {"get_group_id(0) + get_global_offset(0) / GROUP", "work_group"},
    {"get_local_id(0)", "work_item"},
    {"get_global_id(0)", "(work_group * GROUP + work_item)"},
    {"get_global_id(1)", "job"},
    {"return;", "goto next_item;"},
    {"barrier(CLK_LOCAL_MEM_FENCE);", ";"},
    {NULL},
};

const char *lone_item_text(struct code *code, const char *name, const char *statements) {
    if (code->schedule.work_group > 1 && strstr(statements, "barrier("))
        return NULL;
    struct local_arrays arrays = {0};
    const char *prologue = text_take_local_arrays(
        code, text_translate(code, text_string(&code->prologue), translations), &arrays);
    statements = text_translate(code, statements, translations);
    if (!prologue || strstr(statements, "get_") || strstr(statements, "barrier("))
        return NULL;
    struct text arguments = {0}, local_parameters = {0}, local_arguments = {0};
    for (size_t i = 0; i < arrays.count; i++) {
        const struct local_array *each = &arrays.list[i];
        text_print(code->arena, &local_parameters, ",\n        local %s (*restrict %s)%s",
                   each->type, each->name, each->inner);
        text_print(code->arena, &local_arguments, ", %s", each->name);
    }
    for (size_t i = 0; i < code->argument_count; i++)
        text_print(code->arena, &arguments, "%s,%s", code->arguments[i].name,
                   i % 6 == 5 ? "\n         " : " ");
    return FILL(code, frame, "name", name, "parameters", text_string(&code->parameters),
                "arguments", text_string(&arguments), "prologue", prologue, "statements",
                statements, "locals", text_string(&arrays.declarations), "local_parameters",
                text_string(&local_parameters), "local_arguments", text_string(&local_arguments));
}
