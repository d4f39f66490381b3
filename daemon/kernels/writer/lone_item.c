#include "daemon/kernels/writer/lone_item.h"

#include <string.h>

#define LOCAL "    local "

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

/* Only a kernel may declare local memory, so it passes its arrays on. */
struct locals {
    struct text declarations, parameters, arguments;
};

/* Takes a line such as "local float a[2][3], b[4];". False if it declares anything but arrays. */
static bool pass_arrays(struct code *code, const char *line, struct locals *locals) {
    const char *type = line + strlen(LOCAL), *next = strchr(type, ' ');
    int type_length = (int)(next - type);
    text_print(code->arena, &locals->declarations, "%s\n", line);
    for (; next; next = strstr(next, "], ") ? strstr(next, "], ") + 2 : NULL) {
        const char *name = next + 1;
        int length = (int)strcspn(name, "[ ,;");
        if (name[length] != '[')
            return false;
        const char *inner = strchr(name, ']') + 1, *end = inner;
        while (*end == '[')
            end = strchr(end, ']') + 1;
        text_print(code->arena, &locals->parameters, ",\n        local %.*s (*restrict %.*s)%.*s",
                   type_length, type, length, name, (int)(end - inner), inner);
        text_print(code->arena, &locals->arguments, ", %.*s", length, name);
    }
    return true;
}

/* Returns the rest of the prologue; NULL if its local memory cannot be passed on. */
static const char *take_locals(struct code *code, const char *prologue, struct locals *locals) {
    struct text rest = {0};
    for (const char *end; (end = strchr(prologue, '\n')); prologue = end + 1) {
        const char *line = PRINT(code, "%.*s", (int)(end - prologue), prologue);
        if (strncmp(line, LOCAL, strlen(LOCAL)) != 0)
            text_print(code->arena, &rest, "%s\n", line);
        else if (!pass_arrays(code, line, locals))
            return NULL;
    }
    return text_string(&rest);
}

const char *lone_item_text(struct code *code, const char *name, const char *statements) {
    if (code->schedule.work_group > 1 && strstr(statements, "barrier("))
        return NULL;
    struct locals locals = {0};
    const char *prologue =
        take_locals(code, translate(code, text_string(&code->prologue)), &locals);
    statements = translate(code, statements);
    if (!prologue || strstr(statements, "get_") || strstr(statements, "barrier("))
        return NULL;
    struct text arguments = {0};
    for (size_t i = 0; i < code->argument_count; i++)
        text_print(code->arena, &arguments, "%s,%s", code->arguments[i].name,
                   i % 6 == 5 ? "\n         " : " ");
    return FILL(code, frame, "name", name, "parameters", text_string(&code->parameters),
                "arguments", text_string(&arguments), "prologue", prologue, "statements",
                statements, "locals", text_string(&locals.declarations), "local_parameters",
                text_string(&locals.parameters), "local_arguments", text_string(&locals.arguments));
}
