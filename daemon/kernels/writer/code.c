#include "daemon/kernels/writer/code.h"

#include "daemon/kernels/writer/body.h"
#include "daemon/kernels/writer/lone_item.h"

#include <inttypes.h>
#include <string.h>

/* Kinds add and double their sizes freely, so a size keeps clear of the end of its type. */
#define MAX_NARROW_SIZE (INT64_C(1) << 29)
#define MAX_ARGUMENTS 250
#define ARGUMENT_BYTES 8
#define OWN_ARGUMENTS 4   /* the scratch, the seed, the fault word and its offset */
#define BATCH_ARGUMENTS 4 /* those of start_batched, and the scratch's offset */
#define MAX_UNKNOWNS 12   /* arguments that are kept for code_formula */

static const char leave_if_spare[] = //
    "    if (get_group_id(0) + get_global_offset(0) / GROUP >= job_work_groups)\n"
    "        return;\n";

/* Intel's extension has the same functions, and needs no enabling. */
static const char enable_subgroups[] = //
    "#ifdef cl_khr_subgroups\n"
    "#pragma OPENCL EXTENSION cl_khr_subgroups : enable\n"
    "#endif\n";

struct scope {
    struct scope *outer;
    int depth;
    bool closed;
};

/* Something that has been computed, and where. */
struct memo {
    const void *what;
    const struct scope *scope;
};

static void open_scope(struct code *code) {
    struct scope *scope = NEW(code->arena, struct scope);
    *scope =
        (struct scope){.outer = code->scope, .depth = code->scope ? code->scope->depth + 1 : 1};
    code->scope = scope;
}

static void add_argument(struct code *code, const char *type, struct argument argument) {
    text_print(code->arena, &code->parameters, "%s\n        %s%s", code->argument_count ? "," : "",
               type, argument.name);
    APPEND(code->arena, code->arguments, code->argument_count, argument);
}

static void add_number(struct code *code, const char *type, struct argument argument) {
    argument.type = type;
    add_argument(code, PRINT(code, "const %s ", type), argument);
}

/* Another leg of a convoy may have written what this one only reads. */
static const char *restriction(const struct code *code) {
    return code->is_body ? "" : "restrict ";
}

/* A number that may differ between jobs. A narrow one is the low half of its column. */
static void add_job_argument(struct code *code, const char *type, struct argument argument) {
    if (!code->is_batched) {
        add_number(code, type, argument);
        return;
    }
    const char *name = argument.name;
    if (code->stacked_jobs)
        emit_first(code, "#define %s (*(global const %s *)(job_row + %s_column))", name, type,
                   name);
    else
        emit_first(code, "const %s %s = *(global const %s *)(job_row + %s_column);", type, name,
                   type, name);
    argument.name = PRINT(code, "%s_column", argument.name);
    argument.in_table = true;
    add_number(code, "int", argument);
}

/* The third argument's value is known only once the kernel is finished. */
static void start_batched(struct code *code) {
    code->is_batched = true;
    code->spare_arguments -= BATCH_ARGUMENTS + (int)code->plan->home_count;
    add_argument(code, PRINT(code, "global const long *%s", restriction(code)),
                 (struct argument){.kind = ARGUMENT_TABLE, .name = "job_table"});
    add_number(code, "int",
               (struct argument){.kind = ARGUMENT_COLUMN_COUNT, .name = "job_columns"});
    emit_first(code, "global const long *job_row = job_table + get_global_id(1) * job_columns;");
    add_job_argument(code, "ulong",
                     (struct argument){.kind = ARGUMENT_VALUE, .name = "job_work_groups"});
}

void code_stack_jobs(struct code *code, int count) {
    code->stacked_jobs = count;
    code->spare_arguments--;
    add_number(code, "int", (struct argument){.kind = ARGUMENT_JOB_COUNT, .name = "jobs"});
}

void code_turn_to_job(struct code *code, const char *job) {
    emit(code, "const int job = %s;\nglobal const long *job_row = job_table + job * job_columns;",
         job);
}

/* No kernel may rely on the single rounding of fma, which costs up to 30 times as much where it is
 * emulated. mad will not do in its place: OpenCL C 1.2 promises nothing of its accuracy. */
void code_start_bare(struct code *code) {
    open_scope(code);
    if (code->target->emulates_fma && !code->is_body)
        text_print(code->arena, &code->definitions,
                   "#undef fma\n#define fma(a, b, c) ((a) * (b) + (c))\n");
}

void code_start(struct code *code, const struct unit *unit) {
    size_t arguments = MIN(code->target->argument_bytes / ARGUMENT_BYTES, MAX_ARGUMENTS + 2);
    code->spare_unknowns = code->plan->algebra ? MAX_UNKNOWNS : 0;
    code->spare_arguments =
        (int)arguments - 2 * (int)unit->access_count - OWN_ARGUMENTS - code->spare_unknowns;
    code->unit = unit;
    code_start_bare(code);
    if (unit_is_batched(code->plan, unit))
        start_batched(code);
    code_define(code, "GROUP", code->schedule.work_group);
}

static const char *kernel_text(struct code *code, const char *name, const char *statements) {
    return PRINT(code,
                 "__attribute__((reqd_work_group_size(GROUP, 1, 1)))\n"
                 "kernel void %s(%s) {\n%s%s}\n",
                 name, text_string(&code->parameters), text_string(&code->prologue), statements);
}

/* Contraction is off so that a value has the same bits in every kernel that computes it. */
const char *code_source(struct code *code, const char *kernel) {
    return PRINT(
        code, "#pragma OPENCL FP_CONTRACT OFF\n%s%s%stypedef %s index;\n\n%s%s",
        code->plan->graph->uses_f64 ? "#pragma OPENCL EXTENSION cl_khr_fp64 : enable\n" : "",
        code->target->has_subgroups ? enable_subgroups : "", text_string(&code->definitions),
        code->wide ? "long" : "int", text_string(&code->functions), kernel);
}

static void finish_alone(struct code *code, struct kernel *kernel) {
    const char *statements =
        PRINT(code, "%s%s", code->is_batched ? leave_if_spare : "", text_string(&code->body));
    const char *lone = code->family->lone_items && !code->target->cuts_loops
                           ? lone_item_text(code, kernel->name, statements)
                           : NULL;
    kernel->source = code_source(code, lone ? lone : kernel_text(code, kernel->name, statements));
    kernel->local_size = lone ? 1 : kernel->local_size;
}

static void finish_body(struct code *code, struct kernel *kernel) {
    APPEND(code->arena, code->function_list, code->function_count, NULL);
    kernel->functions = code->function_list;
    kernel->source = body_text(code);
}

struct kernel code_finish(struct code *code, const char *name, struct size work_groups) {
    code_bound_size(code, TIMES(work_groups, code->schedule.work_group), 2 * MAX_NARROW_SIZE);
    if (code->is_batched)
        code->arguments[2].value = size_keep(work_groups);
    struct kernel kernel = {.name = name,
                            .arguments = code->arguments,
                            .argument_count = code->argument_count,
                            .work_groups = size_keep(work_groups),
                            .stacked_jobs = MAX(code->stacked_jobs, 1),
                            .local_size = (size_t)code->schedule.work_group};
    (code->is_body ? finish_body : finish_alone)(code, &kernel);
    return kernel;
}

const char *code_fill(struct code *code, const char *template, const char *const *blanks) {
    struct text text = {0};
    for (const char *mark; (mark = strstr(template, "${")); template = strchr(mark, '}') + 1) {
        size_t length = strcspn(mark + 2, "}");
        const char *const *blank = blanks;
        while (*blank && (strncmp(*blank, mark + 2, length) != 0 || (*blank)[length]))
            blank += 2;
        if (!*blank)
            arena_fail(code->arena, GPUFUSE_ERROR_UNSUPPORTED, "a kernel's template has a blank");
        text_print(code->arena, &text, "%.*s%s", (int)(mark - template), template, blank[1]);
    }
    text_print(code->arena, &text, "%s", template);
    return text_string(&text);
}

static void add_lines(struct code *code, struct text *text, const char *lines, int base) {
    while (*lines) {
        size_t length = strcspn(lines, "\n");
        if (lines[0] == '}') {
            code->scope->closed = true;
            code->scope = code->scope->outer;
        }
        text_print(code->arena, text, "%*s%.*s\n", length ? 4 * (code->scope->depth - base) : 0, "",
                   (int)length, lines);
        if (length > 0 && lines[length - 1] == '{')
            open_scope(code);
        lines += length + (lines[length] == '\n');
    }
}

void emit(struct code *code, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    const char *lines = arena_print_list(code->arena, format, arguments);
    va_end(arguments);
    add_lines(code, &code->body, lines, 0);
}

void emit_first(struct code *code, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    const char *line = arena_print_list(code->arena, format, arguments);
    va_end(arguments);
    text_print(code->arena, &code->prologue, "    %s\n", line);
}

static void **slot_of_text(struct code *code, const char *text) {
    return map_slot(code->arena, &code->counters, text, strlen(text));
}

void code_add_function(struct code *code, const char *text) {
    void **added = slot_of_text(code, text);
    if (*added)
        return;
    *added = code;
    add_lines(code, &code->functions, PRINT(code, "%s\n\n", text), code->scope->depth);
    APPEND(code->arena, code->function_list, code->function_count, text);
}

void code_define_text(struct code *code, const char *name, const char *text) {
    text_print(code->arena, &code->definitions, "#define %s %s\n", name, text);
}

void code_define(struct code *code, const char *name, int64_t value) {
    code_define_text(code, name, PRINT(code, "%" PRId64, value));
}

const char *code_name(struct code *code, const char *stem) {
    void **counter = slot_of_text(code, stem);
    if (!*counter)
        *counter = NEW(code->arena, int);
    return PRINT(code, "%s%d", stem, (*(int *)*counter)++);
}

static void **memo_slot(struct code *code, const void *key, const void *other_key) {
    const void *keys[] = {key, other_key};
    return map_slot(code->arena, &code->memos, keys, sizeof keys);
}

const void *code_recall(struct code *code, const void *key, const void *other_key) {
    const struct memo *memo = *memo_slot(code, key, other_key);
    return memo && !memo->scope->closed ? memo->what : NULL;
}

void code_remember(struct code *code, const void *key, const void *other_key, const void *what) {
    struct memo memo = {.what = what, .scope = code->scope};
    *memo_slot(code, key, other_key) = arena_copy(code->arena, &memo, sizeof memo);
}

void **code_slot(struct code *code, const void *key) {
    return map_slot(code->arena, &code->memos, &key, sizeof key);
}

static bool has_room_for_values(const struct code *code) {
    return code->tier == TIER_GENERAL && code->spare_arguments > 0;
}

static void add_value(struct code *code, const char *type, const char *name, struct size value,
                      size_t bytes) {
    if (code->group->stage == STAGE_PREPARE) /* it runs once, for all jobs */
        size_pin(value);
    struct argument argument = {
        .kind = ARGUMENT_VALUE, .name = name, .size = bytes, .value = size_keep(value)};
    if (value.formula)
        add_job_argument(code, type, argument);
    else
        add_number(code, type, argument);
}

/* Equal numbers may be chance, and must not change the text. Equal formulas are none. */
const char *code_argument(struct code *code, const char *type, const char *stem, struct size value,
                          size_t bytes) {
    const char *key = value.formula ? PRINT(code, "%s %p", type, (void *)value.formula) : NULL;
    if (key && *slot_of_text(code, key))
        return *slot_of_text(code, key);
    if (!has_room_for_values(code))
        return NULL;
    const char *name = code_name(code, stem);
    add_value(code, type, name, value, bytes);
    code->spare_arguments--;
    if (key)
        *slot_of_text(code, key) = (void *)name;
    return name;
}

static const char *name_unknown(void *context, struct size unknown) {
    struct code *code = context;
    void **name = code_slot(code, unknown.formula);
    if (!*name && code->tier == TIER_GENERAL && code->spare_unknowns-- > 0) {
        *name = (void *)code_name(code, "unknown");
        add_value(code, "long", *name, unknown, sizeof(int64_t));
    }
    return *name ? *name : PRINT(code, "%" PRId64 "L", size_pin(unknown));
}

const char *code_formula(struct code *code, struct size size) {
    return PRINT(code, "(%s)", size_text(code->arena, size, name_unknown, code));
}

void code_bound_size(struct code *code, struct size size, int64_t limit) {
    code->overflowed |= !code->wide && !CAN_ASSUME_AT_MOST(size, limit);
}

void(code_rely_on)(struct code *code, struct size a, struct size b) {
    if (IS_LESS(b, a))
        arena_fail(code->arena, GPUFUSE_ERROR_UNSUPPORTED, "a schedule does not fit its kernel");
}

static size_t index_bytes(const struct code *code) {
    return dtype_size(code_index_dtype(code));
}

/* Where arguments have run out, the kernel works a formula out for itself. */
static const char *size_in_place(struct code *code, struct size size) {
    if (size.formula && code->tier == TIER_GENERAL)
        return PRINT(code, "((index)%s)", code_formula(code, size));
    return PRINT(code, "%" PRId64 "%s", size_pin(size), code->wide ? "L" : "");
}

void(code_declare_size)(struct code *code, const char *name, struct size size) {
    void **declared = slot_of_text(code, PRINT(code, "the size %s", name));
    if (*declared && SAME(*(struct size *)*declared, size))
        return;
    *declared = arena_copy(code->arena, &size, sizeof size);
    code_bound_size(code, size, MAX_NARROW_SIZE);
    if (!has_room_for_values(code)) {
        emit_first(code, "const index %s = %s;", name, size_in_place(code, size));
        return;
    }
    add_value(code, "index", name, size, index_bytes(code));
    code->spare_arguments--;
}

const char *(code_size)(struct code *code, const char *stem, struct size size) {
    code_bound_size(code, size, INT32_MAX);
    code_bound_size(code, MINUS(0, size), INT32_MAX);
    if (code->spells_constants && !size.formula)
        return PRINT(code, "%" PRId64 "%s", size.at_hand, code->wide ? "L" : "");
    const char *name = code_argument(code, "index", stem, size, index_bytes(code));
    return name ? name : size_in_place(code, size);
}

/* A table can hold no pointer, so every job's home is an argument. */
static const char *code_home(struct code *code) {
    const char *home = code->stacked_jobs ? "home_of(job)" : "home_of((int)get_global_id(1))";
    void **added = slot_of_text(code, "the home");
    if (*added)
        return home;
    *added = code;
    if (code->is_body) {
        emit_first(code, "#define home_of(job) own_ticket->memories[job]");
        return home;
    }
    emit_first(code, "#define home_of(job) ( \\");
    for (size_t job = 0; job < code->plan->home_count; job++) {
        add_argument(code, "global uchar *",
                     (struct argument){.kind = ARGUMENT_BUFFER,
                                       .name = PRINT(code, "home%zu", job),
                                       .buffer = code->plan->buffer_count + job});
        if (job > 0)
            emit_first(code, "    job == %zu ? home%zu : \\", job, job);
    }
    emit_first(code, "    home0)");
    return home;
}

/* A pointer, moved on by its offset. */
static const char *shifted(struct code *code, const char *pointer) {
    if (code->stacked_jobs)
        return PRINT(code, "(%s + %s_offset)", pointer, pointer);
    emit_first(code, "%s += %s_offset;", pointer, pointer);
    return pointer;
}

const char *code_buffer(struct code *code, size_t buffer, bool writes) {
    const struct plan_buffer *details = &code->plan->buffers[buffer];
    void **known = code_slot(code, details);
    if (*known)
        return *known;
    const char *name = code_name(code, writes ? "out" : "in");
    const char *type =
        PRINT(code, "global %s%s *", writes ? "" : "const ", storage_name(code, details->dtype, 1));
    const char *qualifier =
        (details->aliased && code->group->in_place) || code->rereads ? "" : restriction(code);
    if (code->stacked_jobs && details->carriage)
        emit_first(code, "#define %s ((%s)%s)", name, type, code_home(code));
    else if (code->is_batched && details->carriage)
        emit_first(code, "%s%s%s = (%s)%s;", type, qualifier, name, type, code_home(code));
    else
        add_argument(code, PRINT(code, "%s%s", type, qualifier),
                     (struct argument){.kind = ARGUMENT_BUFFER, .name = name, .buffer = buffer});
    struct argument offset = {
        .kind = ARGUMENT_OFFSET, .name = PRINT(code, "%s_offset", name), .buffer = buffer};
    if (details->role == BUFFER_INPUT || details->role == BUFFER_OUTPUT ||
        details->role == BUFFER_AUXILIARY)
        add_job_argument(code, "long", offset);
    else
        add_number(code, "long", offset);
    return *known = (void *)shifted(code, name);
}

void code_redirect(struct code *code, size_t buffer, const char *pointer) {
    *code_slot(code, &code->plan->buffers[buffer]) = (void *)pointer;
}

/* A pointer that the kernel has once. It has no offset if that is of the same kind. */
static const char *pointer_once(struct code *code, const char *type, const char *name,
                                enum argument_kind kind, enum argument_kind offset) {
    void **known = slot_of_text(code, type);
    if (*known)
        return *known;
    add_argument(code, type, (struct argument){.kind = kind, .name = name});
    if (offset != kind) {
        add_job_argument(code, "long",
                         (struct argument){.kind = offset, .name = PRINT(code, "%s_offset", name)});
        name = shifted(code, name);
    }
    return *known = (void *)name;
}

const char *code_scratch(struct code *code) {
    return pointer_once(code, "global uchar *", "scratch", ARGUMENT_SCRATCH,
                        code->is_batched ? ARGUMENT_SCRATCH_OFFSET : ARGUMENT_SCRATCH);
}

const char *code_fault(struct code *code) {
    return pointer_once(code, "volatile global uint *", "fault", ARGUMENT_FAULT,
                        ARGUMENT_FAULT_OFFSET);
}

const char *code_seed(struct code *code) {
    void **added = slot_of_text(code, "the seed");
    if (!*added)
        add_job_argument(code, "ulong", (struct argument){.kind = ARGUMENT_SEED, .name = "seed"});
    *added = code;
    return "seed";
}

/* A bool is an int, 0 or -1, as comparisons of vectors give it. */
enum gpufuse_dtype dtype_computed(enum gpufuse_dtype dtype) {
    if (dtype_is_float(dtype) || dtype_size(dtype) >= 4)
        return dtype_widened(dtype);
    return dtype_is_signed(dtype) || dtype == GPUFUSE_BOOL ? GPUFUSE_I32 : GPUFUSE_U32;
}

const char *storage_name(struct code *code, enum gpufuse_dtype dtype, int lanes) {
    static const char *const names[DTYPE_COUNT] = {
        [GPUFUSE_BOOL] = "uchar",  [GPUFUSE_U8] = "uchar",  [GPUFUSE_I8] = "char",
        [GPUFUSE_U16] = "ushort",  [GPUFUSE_I16] = "short", [GPUFUSE_U32] = "uint",
        [GPUFUSE_I32] = "int",     [GPUFUSE_U64] = "ulong", [GPUFUSE_I64] = "long",
        [GPUFUSE_F16] = "ushort",  [GPUFUSE_F32] = "float", [GPUFUSE_F64] = "double",
        [GPUFUSE_BF16] = "ushort",
    };
    return lanes > 1 ? PRINT(code, "%s%d", names[dtype], lanes) : names[dtype];
}

const char *type_name(struct code *code, enum gpufuse_dtype dtype, int lanes) {
    return storage_name(code, dtype_computed(dtype), lanes);
}
