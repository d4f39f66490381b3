/* The source of a plan's convoys: the bodies, and a kernel that hands tickets out to them. */
#include "daemon/kernels/kinds/convoy/legs.h"
#include "daemon/kernels/writer/functions.h"

#include <inttypes.h>

#define FILLERS 15 /* work-items that copy the arguments to local memory */

/* A work-group draws its next ticket when it can begin on this one: no sooner, or it might take a
 * second of some leg while others have none. */
static const char ticket_functions[] = //
    "typedef global uchar *local *memory_list;\n"
    "typedef struct {\n"
    "global uint *drawn, *done;\n"
    "memory_list memories;\n"
    "local const uint *row;\n"
    "uint item, group, job, awaited, next;\n"
    "bool is_again;\n"
    "} ticket;\n\n"
    "INLINE void await_turn(ticket *own) {\n"
    "const uint item = own->item;\n"
    "if (item == 0)\n"
    "    await_count(own->done, own->awaited);\n"
    "barrier(CLK_GLOBAL_MEM_FENCE);\n"
    "if (item == 0)\n"
    "    own->next = draw_number(own->drawn);\n"
    "}";

/* A work-group tells of its tickets when it leaves their leg. The one that draws last leaves the
 * counters at zero. A ticket's `item` is the work-item's, in a way that a compiler cannot see: it
 * would work out all bodies' indices before the loop, and run out of registers. */
static const char tour[] = //
    "barrier(CLK_LOCAL_MEM_FENCE);\n"
    "ticket own = {counters, counters + ${done}, memories, (local const uint *)table};\n"
    "uint number = drawn, begin = 0, untold = 0;\n"
    "while (own.row[${words}] > 0) {\n"
    "const uint work_groups = ${work_groups};\n"
    "const uint end = begin + work_groups${times_jobs};\n"
    "for (; number < end; untold++) {\n"
    "own.item = (item + (number >> 31)) % ITEMS;\n"
    "own.group = ${group};\n"
    "own.job = ${job};\n"
    "own.is_again = untold > 0;\n"
    "own.awaited = untold ? 0 : begin;\n"
    "switch (own.row[${body}]) {\n"
    "${cases}"
    "}\n"
    "if (item == 0)\n"
    "    drawn = own.next;\n"
    "barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);\n"
    "number = drawn;\n"
    "}\n"
    "if (item == 0 && untold)\n"
    "    raise_count(own.done, untold);\n"
    "begin = end;\n"
    "untold = 0;\n"
    "own.row += own.row[${words}];\n"
    "}\n"
    "if (item == 0 && number == begin + ${crew} - 1) {\n"
    "await_count(own.done, begin);\n"
    "*own.drawn = *own.done = 0;\n"
    "}";

/* Each job has one work-group, and of the others a share as large as that of its tickets. */
static const char find_crew[] = //
    "const ulong rank = get_group_id(1) * get_num_groups(0) + get_group_id(0);\n"
    "const ulong others = get_num_groups(0) * get_num_groups(1) - jobs;\n"
    "ulong all = 0, before = 0, through = job_table[tickets_column];\n"
    "uint job = 0;\n"
    "for (uint each = 0; each < jobs; each++)\n"
    "    all += job_table[each * job_columns + tickets_column];\n"
    "while ((rank - job) * all > others * through) {\n"
    "before = through;\n"
    "through += job_table[++job * job_columns + tickets_column];\n"
    "}\n"
    "const uint crew = 1 + others * through / all - others * before / all;\n"
    "counters += job * ${words};";

static const char *number_text(struct code *code, const struct argument *argument, size_t word) {
    if (argument_bytes(argument) == sizeof(uint32_t))
        return PRINT(code, "own.row[%zu]", word);
    return PRINT(code, "(uint2)(own.row[%zu], own.row[%zu])", word, word + 1);
}

static const char *literal_text(struct code *code, const struct argument *argument) {
    uint64_t bits = (uint64_t)argument->value.at_hand;
    return argument_bytes(argument) == sizeof(uint32_t)
               ? PRINT(code, "%" PRIu32 "u", (uint32_t)bits)
               : PRINT(code, "%" PRIu64 "UL", bits);
}

static const char *call_text(struct code *code, const struct body *body, size_t number) {
    struct text text = {0};
    size_t word = ROW_ARGUMENTS;
    text_print(code->arena, &text, "case %zu:\n    body%zu(&own, &room.of%zu", number, number,
               number);
    for (size_t i = 0; i < body->kernel->argument_count; i++) {
        const struct argument *argument = &body->kernel->arguments[i];
        const char *given;
        if (argument_is_memory(argument)) {
            given = PRINT(code, "(global void *)memories[own.row[%zu]]", word++);
        } else {
            given = PRINT(code, "as_%s(%s)", argument->type,
                          body->in_row[i] ? number_text(code, argument, word)
                                          : literal_text(code, argument));
            word += body->in_row[i] ? argument_bytes(argument) / sizeof(uint32_t) : 0;
        }
        text_print(code->arena, &text, ",%s%s", i % 2 ? " " : "\n        ", given);
    }
    return PRINT(code, "%s);\n    break;\n", text_string(&text));
}

static void emit_filling(struct code *code, const struct fleet *fleet) {
    if (fleet->has_crews)
        emit(code, "%s",
             FILL(code, find_crew, "words", NUMBER(code, CONVOY_COUNTER_BYTES / sizeof(uint32_t))));
    emit(code, "if (item == 0)\n    drawn = draw_number(counters);");
    for (size_t filler = 0; filler < FILLERS; filler++) {
        emit(code, "if (item == %zu * ITEMS / %d) {", filler + 1, FILLERS + 1);
        for (size_t i = filler; i < fleet->piece_count; i += FILLERS)
            emit(code, "table[%zu] = piece%zu;", i, i);
        for (size_t i = fleet->memory_count * filler / FILLERS;
             i < fleet->memory_count * (filler + 1) / FILLERS; i++)
            emit(code, "memories[%zu] = memory%zu;", i, i);
        emit(code, "}");
    }
}

static void emit_tour(struct code *code, const struct fleet *fleet) {
    const char *work_groups = PRINT(code, "own.row[%d]", ROW_WORK_GROUPS), *times_jobs = "";
    const char *group = "number - begin", *job = "0", *crew = "get_num_groups(0)";
    if (fleet->has_crews) {
        work_groups = PRINT(code, "job_table[job * job_columns + %s]", work_groups);
        job = "job";
        crew = "crew";
    } else if (fleet->plan->scope == SCOPE_BATCH) {
        times_jobs = PRINT(code, " * ((jobs - 1) / own.row[%d] + 1)", ROW_STACKED_JOBS);
        group = "(number - begin) % work_groups";
        job = "(number - begin) / work_groups";
        crew = "get_num_groups(0) * get_num_groups(1)";
    }
    struct text cases = {0};
    for (size_t i = 0; i < fleet->body_count; i++)
        text_print(code->arena, &cases, "%s", call_text(code, &fleet->bodies[i], i));
    emit(code, "%s",
         FILL(code, tour, "cases", text_string(&cases), "work_groups", work_groups, //
              "times_jobs", times_jobs, "group", group, "job", job, "crew", crew,   //
              "done", NUMBER(code, CONVOY_COUNTER_BYTES / 2 / sizeof(uint32_t)),    //
              "body", NUMBER(code, ROW_BODY), "words", NUMBER(code, ROW_WORDS)));
}

static const char *parameters_text(struct code *code, const struct fleet *fleet) {
    struct text text = {0};
    for (size_t i = 0; i < fleet->piece_count; i++)
        text_print(code->arena, &text, "%sconst ulong16 piece%zu,", i % 4 ? " " : "\n        ", i);
    text_print(code->arena, &text, "\n        global uint *counters,");
    for (size_t i = 0; i < fleet->memory_count; i++)
        text_print(code->arena, &text, "%sglobal uchar *memory%zu,", i % 3 ? " " : "\n        ", i);
    if (fleet->has_crews)
        text_print(code->arena, &text,
                   "\n        global const long *job_table, const int job_columns,"
                   " const int tickets_column,");
    return PRINT(code, "%s\n        const uint jobs", text_string(&text));
}

static const char *bodies_text(struct code *code, const struct fleet *fleet) {
    struct text text = {0};
    for (size_t i = 0; i < fleet->body_count; i++)
        text_print(code->arena, &text, "#define OWN(name) name##%zu\n%s#undef OWN\n\n", i,
                   fleet->bodies[i].kernel->source);
    return text_string(&text);
}

static void add_functions(struct code *code, const struct fleet *fleet) {
    code_define(code, "ITEMS", fleet->work_group);
    code_add_function(code, "#define INLINE __attribute__((always_inline)) static\n"
                            "#define as_index as_int");
    function_add_signals(code);
    code_add_function(code, ticket_functions);
    for (size_t i = 0; i < fleet->body_count; i++)
        for (const char **function = fleet->bodies[i].kernel->functions; *function; function++)
            code_add_function(code, *function);
}

const char *fleet_source(const struct fleet *fleet) {
    const struct target *target = &fleet->plan->target;
    struct code whole = {
        .arena = fleet->arena, .plan = fleet->plan, .target = target, .family = target->family};
    struct code *code = &whole;
    code_start_bare(code);
    add_functions(code, fleet);
    emit(code, "local union {");
    for (size_t i = 0; i < fleet->body_count; i++)
        emit(code, "struct room%zu of%zu;", i, i);
    emit(code,
         "} room;\n"
         "local ulong16 table[%zu];\n"
         "global uchar *local memories[%zu];\n"
         "local uint drawn;\n"
         "const uint item = get_local_id(0);",
         fleet->piece_count, fleet->memory_count);
    emit_filling(code, fleet);
    emit_tour(code, fleet);
    return code_source(code, PRINT(code,
                                   "%s__attribute__((reqd_work_group_size(ITEMS, 1, 1)))\n"
                                   "kernel void convoy_kernel(%s) {\n%s}\n",
                                   bodies_text(code, fleet), parameters_text(code, fleet),
                                   text_string(&code->body)));
}
