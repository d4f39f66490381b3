/* The code of one kernel, while it grows: helper functions, arguments, and a body that
 * indents itself. It remembers what has been computed, for as long as that stays in scope.
 *
 * Sizes and a workload's scalars go through here too, and become arguments of a general
 * kernel and literals of a specialised one. Nothing else tells the two tiers apart. */
#pragma once

#include "daemon/fusion/group.h"
#include "daemon/kernels/kernel.h"
#include "daemon/kernels/writer/family.h"

#define MAX_LANES 16

/* A variable or a literal in the source, of the type that `dtype` is computed in. */
struct value {
    const char *text;
    enum gpufuse_dtype dtype;
    int lanes;
};

/* What the first writing of a kernel finds out for a second: see access.c. */
struct census {
    int *served; /* for each load of single bytes, how many the eight from there on would serve */
    size_t count;
    bool taken, pays;
};

struct code {
    struct arena *arena;
    const struct plan *plan;
    const struct target *target;
    const struct family *family; /* the target's */
    const struct unit *unit;
    const struct group *group;
    struct schedule schedule;
    enum tier tier;
    bool wide, overflowed; /* indices have 64 bits; they have 32, and need more */

    bool is_body, has_waited; /* see body.h */
    bool is_batched;
    int stacked_jobs; /* 0, but after code_stack_jobs */

    struct census *census;
    bool rereads; /* what goes to the buffers that are now named is read back after a barrier */
    bool spells_constants; /* sizes that no job changes are literals even in a general kernel */

    /* What the kind of kernel tells evaluate.c. */
    const char *stores_if;   /* see sinks_store_if */
    bool reads_once;         /* what is being loaded will not be needed again */
    const struct index *row; /* of the reduction, at the position being written */
    struct value products;   /* of attention */
    struct value (*read_turn)(struct code *code, const struct node *node,
                              const struct index *position); /* of a recurrence */
    const struct node *tabled;                               /* it is looked up, and not computed */
    struct value (*look_up)(struct code *code, const struct node *node,
                            const struct index *position);

    /* Private. */
    struct text definitions, functions, parameters, prologue, body;
    struct argument *arguments;
    const char **function_list;
    size_t function_count, argument_count, byte_load_count;
    int spare_arguments, spare_unknowns, serial;
    struct scope *scope;
    struct map memos, counters, indices, atoms;
};

void code_start(struct code *code, const struct unit *unit);
struct kernel code_finish(struct code *code, const char *name, struct size work_groups);

/* For a source that is no unit's: its kernel is put after the definitions and the functions. */
void code_start_bare(struct code *code);
const char *code_source(struct code *code, const char *kernel);

/* Has each work-group of a batch serve so many of its `jobs`. It must come before any other call.
 * Pointers and numbers are then those of the job that the current scope has turned to. */
void code_stack_jobs(struct code *code, int count);
void code_turn_to_job(struct code *code, const char *job);

#define PRINT(code, ...) arena_print((code)->arena, __VA_ARGS__)

/* A template with each ${name} replaced. After it come the names, each followed by its text. */
const char *code_fill(struct code *code, const char *template, const char *const *blanks);
#define FILL(code, template, ...) code_fill(code, template, (const char *[]){__VA_ARGS__, NULL})
#define NUMBER(code, number) PRINT(code, "%d", (int)(number))

/* Adds lines to the body. One that ends with '{' opens a scope; one that starts with '}' ends it.
 */
void emit(struct code *code, const char *format, ...) __attribute__((format(printf, 2, 3)));
/* Adds a line at the top of the body, where local memory must be declared. */
void emit_first(struct code *code, const char *format, ...) __attribute__((format(printf, 2, 3)));
/* Adds a function before the kernel, unless the same text is there already. A convoy has the
 * functions of many kernels, so a name must stand for one text in all of them. */
void code_add_function(struct code *code, const char *text);
void code_define(struct code *code, const char *name, int64_t value);
void code_define_text(struct code *code, const char *name, const char *text);

/* "stem0", then "stem1", and so on. */
const char *code_name(struct code *code, const char *stem);

/* What was remembered under these keys in a scope that is still open, or NULL. */
const void *code_recall(struct code *code, const void *key, const void *other_key);
void code_remember(struct code *code, const void *key, const void *other_key, const void *what);
/* A place for something that holds throughout the kernel. */
void **code_slot(struct code *code, const void *key);

/* Declares `name` as an index with this value, unless that has been done. */
void code_declare_size(struct code *code, const char *name, struct size size);
/* The text of an index that needs no particular name. */
const char *code_size(struct code *code, const char *stem, struct size size);
/* An argument of `bytes` bytes with this value; NULL if there is to be none. */
const char *code_argument(struct code *code, const char *type, const char *stem, struct size value,
                          size_t bytes);
/* The text of a size, as a long, that takes no argument of its own. */
const char *code_formula(struct code *code, struct size size);
/* Has the kernel written with wide indices, unless the size is at most `limit`. */
void code_bound_size(struct code *code, struct size size, int64_t limit);
/* The kernel would be wrong unless a <= b. Its schedule has seen to that for the job at hand. */
void code_rely_on(struct code *code, struct size a, struct size b);

/* These take plain integers too. */
#define code_declare_size(code, name, size) code_declare_size(code, name, SIZE(size))
#define code_size(code, stem, size) code_size(code, stem, SIZE(size))
#define code_rely_on(code, a, b) code_rely_on(code, SIZE(a), SIZE(b))

/* Pointers: to a buffer's first element, to the scratch memory's bytes, to the fault word. */
const char *code_buffer(struct code *code, size_t buffer, bool writes);
/* From here on, the buffer is read through another pointer. */
void code_redirect(struct code *code, size_t buffer, const char *pointer);
const char *code_scratch(struct code *code);
const char *code_fault(struct code *code);
/* The job's seed, a ulong. */
const char *code_seed(struct code *code);

/* The OpenCL types that `dtype` is computed in, and stored as. */
const char *type_name(struct code *code, enum gpufuse_dtype dtype, int lanes);
const char *storage_name(struct code *code, enum gpufuse_dtype dtype, int lanes);
enum gpufuse_dtype dtype_computed(enum gpufuse_dtype dtype);

static inline enum gpufuse_dtype code_index_dtype(const struct code *code) {
    return code->wide ? GPUFUSE_I64 : GPUFUSE_I32;
}
