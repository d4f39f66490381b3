/* A plan is a graph fitted to a class of jobs and one target: a list of buffers, and a list of
 * units that read and write them. A unit is a fused group of operators; kernels/kernel.h turns it
 * into source and a launch. Running the units in order on an in-order queue does the job.
 *
 * Its sizes are kept in its algebra (graph/sizes/algebra.h), which says what other jobs it serves
 * and what their figures are. Scheduling and writing its kernels add guards, so that is for one
 * thread, and comes first. A plan refers to its graph, which must outlive it. */
#pragma once

#include "daemon/fusion/target.h"
#include "daemon/graph/sizes/shape.h"
#include "daemon/graph/workload/graph.h"

/* An output that shares memory with an input. The plan gives the out-of-place result. */
struct overlap {
    size_t input, output;
    bool exact;    /* the two views have the same first element, type, shape and strides */
    bool resident; /* so they are one memory on the device too; staging may part shared ones */
};

#define USUAL_BATCH 8 /* jobs */

enum plan_scope {
    SCOPE_SHAPE, /* the job at hand alone */
    SCOPE_CLASS,
    SCOPE_BATCH, /* a wider class, for jobs that share launches */
};

struct plan_request {
    enum plan_scope scope;
    const struct target *target;
    const struct binding *inputs;
    const struct binding *outputs; /* checked against the graph; NULL: dense and aligned */
    const void *const *constants;  /* as for graph_output_shapes */
    const struct overlap *overlaps;
    size_t overlap_count;
    bool dumps_passes;
};

/* How an output carries an input on: see carried.c. With any but the first, it is *in place*, and
 * must be bound to memory that begins with that input. */
enum carriage { CARRIAGE_NONE, CARRIAGE_APPENDS, CARRIAGE_OVERWRITES };

/* Every buffer but an input or an output is dense and must start on a 16-byte boundary. */
enum buffer_role {
    BUFFER_INPUT,     /* the tensor bound to input `port` */
    BUFFER_OUTPUT,    /* the tensor bound to output `port`; every element is written, but for those
                         that an input in the same resident memory already has */
    BUFFER_CONSTANT,  /* named constant `port` */
    BUFFER_TABLE,     /* `data`, worked out by the planner: upload it once for the plan */
    BUFFER_PREPARED,  /* written by one prepare unit, and kept */
    BUFFER_AUXILIARY, /* at `arena_offset` in the job's arena, whose contents need not last */
};

struct plan_buffer {
    enum buffer_role role;
    enum gpufuse_dtype dtype;
    size_t port;
    const void *data;
    struct size arena_offset;
    struct size count; /* of elements; never 0 */
    /* Kernels touch the elements from `lowest` to `highest`, counted from the first element. These
     * are 0 and count - 1 unless the buffer is strided. */
    struct size lowest, highest;
    bool unaligned;
    enum carriage carriage; /* of its port */

    /* Private to the compiler. */
    const struct layout *layout; /* NULL: dense */
    bool aliased;
    const struct plan_buffer *donor; /* whose place in the arena it takes over: see heirs.c */
};

/* Whether it is the same for every job. */
static inline bool buffer_is_weights(const struct plan_buffer *buffer) {
    return buffer->role == BUFFER_CONSTANT || buffer->role == BUFFER_TABLE ||
           buffer->role == BUFFER_PREPARED;
}

/* Each has a row in traits.c. */
enum unit_kind {
    UNIT_MAP,
    UNIT_REDUCE,
    UNIT_SCAN,
    UNIT_CONTRACTION,
    UNIT_WINDOW,
    UNIT_ATTENTION,
    UNIT_SORT,
    UNIT_TALLY,
    UNIT_RECURRENCE,
    UNIT_FOURIER,
};

/* Prepare units come first in a plan. They read only constants, tables and prepared buffers, and
 * write only prepared ones, so they run once; equal kernels, arguments and sources of data give
 * equal contents, which lets plans share them. */
enum stage { STAGE_PREPARE, STAGE_RUN };

struct unit_access {
    size_t buffer;
    bool writes;
};

struct unit {
    enum unit_kind kind;
    enum stage stage;
    struct unit_access *accesses;
    size_t access_count;
    struct size bytes_moved;
    double work;        /* arithmetic operations, roughly, in the job that stands for the class */
    struct size volume; /* what its work grows with */
    bool can_stack;     /* in a batch, one launch would read its weights once for many jobs */

    struct group *group; /* private to the compiler */
};

/* The state of planning after a pass, for people to read. */
struct pass_dump {
    const char *pass, *text;
};

struct plan {
    const struct graph *graph;
    struct target target;
    struct target
        job_target;        /* what run units are scheduled for: in a batch, a part of the device */
    enum plan_scope scope; /* a class whose dimensions all had to be pinned is a shape */
    struct algebra *algebra; /* NULL if all its sizes are constants */
    struct shape *output_shapes;
    enum carriage *carriages; /* for each input and then each output */
    /* If not 0, the most jobs in a batch: each has its ports that are in place in a memory of its
     * own, its *home*.
     */
    size_t home_count;
    struct plan_buffer *buffers;
    struct unit *units;
    size_t buffer_count, unit_count;
    struct size arena_bytes;
    /* Some kernel checks indices, or its loops: see ARGUMENT_FAULT. Only run units do. */
    bool may_fault;
    struct pass_dump *dumps; /* if the request asked for them */
    size_t dump_count;

    struct arena *arena; /* private to the compiler */
};

/* Of the elements that it carries, if it sets a shape. */
size_t binding_element_bytes(const struct binding *binding);
/* How many of them are variables of a class: all of a short list of integers, else none. */
size_t binding_variable_elements(const struct binding *binding);
/* One allocation that holds all that the request points to, but for its target and constants. */
struct plan_request *plan_request_copy(const struct graph *graph,
                                       const struct plan_request *request,
                                       struct gpufuse_error *error);

/* NULL on failure. Keeps no pointer into `request`. */
struct plan *plan_build(const struct graph *graph, const struct plan_request *request,
                        struct gpufuse_error *error);
void plan_free(struct plan *plan);

/* The numbers in a request that may differ between the jobs of a plan: its dimensions, the
 * lengths of its strides, and the integers that set a shape. In all else, the signs of strides too,
 * their requests must be equal. */
size_t plan_variable_count(const struct graph *graph);
void plan_read_variables(const struct graph *graph, const struct plan_request *request,
                         int64_t *variables);

/* A class may know that a dimension is a multiple of one of these. */
#define WIDEST_GRAIN 8
#define NARROWEST_GRAIN 4

/* The sizes of one dimension that share a class are every so many from `least` to `greatest`. */
struct size_class {
    int64_t least, greatest;
};

#define MAX_SIZE_CLASSES (3 * 64)

/* Lists the classes that have sizes in a range, and returns how many there are. Lowering may
 * divide them further. */
size_t size_classes(int64_t least, int64_t greatest, struct size_class *classes);

/* A unit's work in the job that has these figures. */
double unit_work(const struct unit *unit, const int64_t *figures);

/* Whether its kernels serve several jobs at once: see kernels/kernel.h. */
static inline bool unit_is_batched(const struct plan *plan, const struct unit *unit) {
    return plan->scope == SCOPE_BATCH && unit->stage == STAGE_RUN;
}

/* Host memory that the plan holds, for bounding a cache of plans. */
size_t plan_host_bytes(const struct plan *plan);

#define FAULT_LOOP_CUT UINT32_MAX /* see target.cuts_loops */
#define FAULT_EARLY                                                                                \
    (1U << 30) /* in any other fault word: it came before anything was overwritten */

/* Turns a job's non-zero fault word into an error; that of a bad index names the operator. */
void plan_describe_fault(const struct plan *plan, uint32_t fault, struct gpufuse_error *error);

/* As reports and the cache have it. */
const char *unit_kind_name(enum unit_kind kind);
