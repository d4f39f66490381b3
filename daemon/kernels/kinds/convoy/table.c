/* A convoy's table, which goes to the device among the kernel's arguments. A table can hold no
 * pointer, so memories are arguments of their own, and rows name them by number. */
#include "daemon/kernels/kinds/convoy/legs.h"

/* Weights begin where their memory does. */
static bool is_constant(const struct plan *plan, const struct argument *argument) {
    if (argument->kind == ARGUMENT_OFFSET)
        return buffer_is_weights(&plan->buffers[argument->buffer]);
    return argument->kind == ARGUMENT_VALUE && !argument->in_table && !argument->value.formula;
}

static size_t word_count(const struct argument *argument) {
    return argument_is_memory(argument) ? 1 : argument_bytes(argument) / sizeof(uint32_t);
}

void body_take_leg(struct fleet *fleet, const struct leg *leg) {
    struct body *body = &fleet->bodies[leg->body];
    body->row_words = ROW_ARGUMENTS;
    for (size_t i = 0; i < leg->kernel->argument_count; i++) {
        const struct argument *own = &leg->kernel->arguments[i];
        body->in_row[i] |=
            !is_constant(fleet->plan, own) || !SAME(own->value, body->kernel->arguments[i].value);
        body->row_words += body->in_row[i] ? word_count(own) : 0;
    }
}

static bool is_auxiliary(const struct plan *plan, const struct argument *memory) {
    return memory->kind == ARGUMENT_BUFFER && memory->buffer < plan->buffer_count &&
           plan->buffers[memory->buffer].role == BUFFER_AUXILIARY;
}

static size_t number_memory(const struct fleet *fleet, struct manifest *manifest,
                            struct argument memory) {
    for (size_t i = 0; i < manifest->memory_count; i++) {
        const struct argument *other = &manifest->memories[i];
        if ((other->kind == memory.kind && other->buffer == memory.buffer) ||
            (is_auxiliary(fleet->plan, other) && is_auxiliary(fleet->plan, &memory)))
            return i;
    }
    return APPEND(fleet->arena, manifest->memories, manifest->memory_count, memory);
}

static void pack(const struct fleet *fleet, struct manifest *manifest, struct argument argument) {
    APPEND(fleet->arena, manifest->packed, manifest->packed_count, argument);
    manifest->word_count += word_count(&argument);
}

static void pack_word(const struct fleet *fleet, struct manifest *manifest, struct size word) {
    pack(fleet, manifest,
         (struct argument){.kind = ARGUMENT_VALUE, .size = sizeof(uint32_t), .value = word});
}

#define pack_word(fleet, manifest, word) pack_word(fleet, manifest, SIZE(word))

static struct argument column_of(struct size size) {
    return (struct argument){.kind = ARGUMENT_VALUE, .value = size, .in_table = true};
}

struct manifest manifest_start(const struct fleet *fleet) {
    struct manifest manifest = {0};
    for (size_t job = 0; job < fleet->plan->home_count; job++)
        number_memory(
            fleet, &manifest,
            (struct argument){.kind = ARGUMENT_BUFFER, .buffer = fleet->plan->buffer_count + job});
    return manifest;
}

void manifest_add(const struct fleet *fleet, struct manifest *manifest, const struct leg *leg) {
    const struct body *body = &fleet->bodies[leg->body];
    const struct kernel *kernel = leg->kernel;
    pack_word(fleet, manifest, body->row_words);
    if (fleet->has_crews) {
        pack(fleet, manifest, column_of(kernel->work_groups));
        manifest->tickets = size_keep(PLUS(manifest->tickets, kernel->work_groups));
    } else {
        pack_word(fleet, manifest, kernel->work_groups);
    }
    pack_word(fleet, manifest, kernel->stacked_jobs);
    pack_word(fleet, manifest, leg->body);
    for (size_t i = 0; i < kernel->argument_count; i++) {
        struct argument argument = kernel->arguments[i];
        if (argument_is_memory(&argument))
            pack_word(fleet, manifest, number_memory(fleet, manifest, argument));
        else if (body->in_row[i])
            pack(fleet, manifest, argument);
    }
}

void manifest_close(const struct fleet *fleet, const struct manifest *manifest,
                    struct kernel *kernel) {
    struct argument *list = NULL;
    size_t count = 0;
    APPEND(fleet->arena, list, count, (struct argument){.kind = ARGUMENT_COUNTERS});
    for (size_t i = 0; i < fleet->memory_count; i++)
        APPEND(fleet->arena, list, count,
               i < manifest->memory_count ? manifest->memories[i]
                                          : (struct argument){.kind = ARGUMENT_NO_MEMORY});
    if (fleet->has_crews) {
        APPEND(fleet->arena, list, count, (struct argument){.kind = ARGUMENT_TABLE});
        APPEND(fleet->arena, list, count, (struct argument){.kind = ARGUMENT_COLUMN_COUNT});
        APPEND(fleet->arena, list, count, column_of(manifest->tickets));
    }
    APPEND(fleet->arena, list, count, (struct argument){.kind = ARGUMENT_JOB_COUNT});
    for (size_t i = 0; i < manifest->packed_count; i++)
        APPEND(fleet->arena, list, count, manifest->packed[i]);
    kernel->arguments = list;
    kernel->argument_count = count;
    kernel->packed_count = manifest->packed_count;
    kernel->piece_count = fleet->piece_count;
}
