#include "daemon/kernels/writer/lone_item.h"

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
};

static const char *translate(struct code *code, const char *text) {
    for (size_t i = 0; i < sizeof translations / sizeof *translations; i++) {
        struct text done = {0};
        const char *from = translations[i][0];
        for (const char *found; (found = strstr(text, from)); text = found + strlen(from))
            text_print(code->arena, &done, "%.*s%s", (int)(found - text), text, translations[i][1]);
        text = PRINT(code, "%s%s", text_string(&done), text);
    }
    return text;
}

const char *lone_item_text(struct code *code, const char *name, const char *statements) {
    if (code->schedule.work_group > 1 && strstr(statements, "barrier("))
        return NULL;
    const char *prologue = translate(code, text_string(&code->prologue));
    statements = translate(code, statements);
    if (strstr(prologue, "local ") || strstr(statements, "get_") || strstr(statements, "barrier("))
        return NULL;
    struct text arguments = {0};
    for (size_t i = 0; i < code->argument_count; i++)
        text_print(code->arena, &arguments, "%s,%s", code->arguments[i].name,
                   i % 6 == 5 ? "\n         " : " ");
    return FILL(code, frame, "name", name, "parameters", text_string(&code->parameters),
                "arguments", text_string(&arguments), "prologue", prologue, "statements",
                statements, "locals", text_string(&code->locals.declarations), "local_parameters",
                text_string(&code->locals.parameters), "local_arguments",
                text_string(&code->locals.arguments));
}
