#include "daemon/kernels/writer/rewriting.h"

#include <string.h>

#define LOCAL "    local "

const char *text_translate(struct code *code, const char *text, const char *const (*pairs)[2]) {
    for (const char *from; (from = (*pairs)[0]); pairs++) {
        struct text done = {0};
        for (const char *found; (found = strstr(text, from)); text = found + strlen(from))
            text_print(code->arena, &done, "%.*s%s", (int)(found - text), text, (*pairs)[1]);
        text = PRINT(code, "%s%s", text_string(&done), text);
    }
    return text;
}

static const char *piece(struct code *code, const char *begin, const char *end) {
    return PRINT(code, "%.*s", (int)(end - begin), begin);
}

/* Takes a line such as "local float a[2][3], b[4];". */
static bool take_line(struct code *code, const char *line, struct local_arrays *arrays) {
    const char *end = strchr(line + strlen(LOCAL), ' ');
    const char *type = piece(code, line + strlen(LOCAL), end);
    text_print(code->arena, &arrays->declarations, "%s\n", line);
    do {
        const char *name = end + strspn(end, ", "), *outer = name + strcspn(name, "[ ,;");
        if (*outer != '[')
            return false;
        const char *inner = end = strchr(outer, ']') + 1;
        while (*end == '[')
            end = strchr(end, ']') + 1;
        struct local_array array = {type, piece(code, name, outer), piece(code, inner, end)};
        APPEND(code->arena, arrays->list, arrays->count, array);
    } while (*end == ',');
    return true;
}

const char *text_take_local_arrays(struct code *code, const char *prologue,
                                   struct local_arrays *arrays) {
    struct text rest = {0};
    for (const char *end; (end = strchr(prologue, '\n')); prologue = end + 1) {
        const char *line = piece(code, prologue, end);
        if (strncmp(line, LOCAL, strlen(LOCAL)) != 0)
            text_print(code->arena, &rest, "%s\n", line);
        else if (!take_line(code, line, arrays))
            return NULL;
    }
    return text_string(&rest);
}
