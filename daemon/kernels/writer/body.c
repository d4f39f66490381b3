#include "daemon/kernels/writer/body.h"

#include "daemon/kernels/writer/functions.h"
#include "daemon/kernels/writer/rewriting.h"

#include <string.h>

#define SMALL_BYTES (32 << 10)
#define DEFINE "#define "

static const char frame[] = //
    "${definitions}"
    "struct OWN(room) {\n"
    "    uint4 first;\n" /* so that it is aligned, and never empty */
    "${members}"
    "};\n\n"
    "INLINE void OWN(body)(ticket *own_ticket, local struct OWN(room) *own_room,${parameters}) {\n"
    "${pointers}${prologue}${statements}"
    "}\n"
    "${undefinitions}";

static const char *const translations[][2] = {
    {"get_group_id(0) + get_global_offset(0) / GROUP", "own_ticket->group"},
    {"get_global_id(0)", "(own_ticket->group * GROUP + own_ticket->item)"},
    {"get_local_id(0)", "own_ticket->item"},
    {"get_global_id(1)", "own_ticket->job"},
    {NULL},
};

static const char *const as_members[][2] = {{"local ", ""}, {NULL}};

/* Such as a norm's gains and a product's bias, which it loads only when it needs them. */
static void prefetch_small_weights(struct code *code) {
    const struct unit *unit = code->unit;
    for (size_t i = 0; i < unit->access_count; i++) {
        const struct plan_buffer *buffer = &code->plan->buffers[unit->accesses[i].buffer];
        int each = CACHE_LINE_BYTES / (int)dtype_size(buffer->dtype);
        int64_t lines = divide_up(buffer->count.at_hand, each);
        if (buffer_is_weights(buffer) && lines <= SMALL_BYTES / CACHE_LINE_BYTES)
            emit(code, "if (get_local_id(0) < %d)\n    %s(%s + get_local_id(0) * %d);", (int)lines,
                 function_of_prefetch(code), code_buffer(code, unit->accesses[i].buffer, false),
                 each);
    }
}

void body_await_turn(struct code *code) {
    if (!code->is_body)
        return;
    prefetch_small_weights(code);
    emit(code, "await_turn(own_ticket);");
    code->has_waited = true;
}

static void undefine_all(struct code *code, const char *source, struct text *text) {
    while ((source = strstr(source, DEFINE))) {
        source += strlen(DEFINE);
        text_print(code->arena, text, "#undef %.*s\n", (int)strcspn(source, " ("), source);
    }
}

const char *body_text(struct code *code) {
    struct local_arrays arrays = {0};
    const char *definitions = text_string(&code->definitions);
    const char *prologue = text_take_local_arrays(
        code, text_translate(code, text_string(&code->prologue), translations), &arrays);
    const char *statements =
        PRINT(code, "%s%s", code->has_waited ? "" : "    await_turn(own_ticket);\n",
              text_translate(code, text_string(&code->body), translations));
    if (!prologue || code->wide || strstr(statements, "get_g"))
        return NULL;
    const char *members = text_translate(code, text_string(&arrays.declarations), as_members);
    struct text pointers = {0}, undefinitions = {0};
    for (size_t i = 0; i < arrays.count; i++) {
        const struct local_array *each = &arrays.list[i];
        text_print(code->arena, &pointers, "    local %s (*%s)%s = own_room->%s;\n", each->type,
                   each->name, each->inner, each->name);
    }
    undefine_all(code, definitions, &undefinitions);
    undefine_all(code, prologue, &undefinitions);
    return FILL(code, frame, "definitions", definitions, "members", members, "parameters",
                text_string(&code->parameters), "pointers", text_string(&pointers), "prologue",
                prologue, "statements", statements, "undefinitions", text_string(&undefinitions));
}
