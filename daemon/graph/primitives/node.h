/* The primitives that every operator is lowered to.
 *
 * A node is a flat run of `count` elements: a function from a position to a value. It has no shape.
 * Shapes live in tensors (tensor.h), which is why a reshape is no node at all. Nodes are interned,
 * so a repeated computation is one node, and numbered so that operands come before their users.
 *
 * A node's dtype is how it would be stored. Arithmetic on f16, bf16 and f32 is all f32, and they
 * mix freely as operands. */
#pragma once

#include "daemon/graph/primitives/scalar.h"
#include "daemon/graph/support/dictionary.h"
#include "daemon/graph/workload/operation.h"

enum primitive {
    NODE_INPUT,
    NODE_CONSTANT,
    NODE_TABLE,   /* elements that the planner knows */
    NODE_LITERAL, /* one value, which stands for any number of elements */
    NODE_IOTA,    /* the position itself */
    NODE_SEED,    /* the job's, as one u64 */

    NODE_SCALAR, /* a scalar operation on its operands at the same position */
    NODE_STORE,  /* its operand, which must reach memory: an output, or repacked weights */
    NODE_VIEW,   /* its operand at the position that `layout` gives */
    NODE_PAD,    /* operand 0 amid copies of operand 1, or of its own edges */
    NODE_CONCAT,
    NODE_GATHER,  /* operand 0 at a position that depends on the value of operand 1 */
    NODE_SEARCH,  /* how many elements along an ascending axis of operand 0 are below operand 1 */
    NODE_STRETCH, /* operand 0 combined along an axis, from operand 1 up to operand 2 */
    NODE_UNPACK,  /* the codes of `bits` bits in its operand's bytes, the lowest first */

    NODE_WINDOW, /* a short reduction, done by one work-item */
    NODE_REDUCE,
    NODE_SCAN,        /* running sums */
    NODE_SORT,        /* the least u64 of each row, in order; their low halves ascend as given */
    NODE_TALLY,       /* operand 1, combined in the bins that operand 0 names; reals only add. Any
                         operand 2 chooses the few integers that count, or is one number for reals:
                         256 times their greatest exponent, plus the least but for zeros */
    NODE_FOURIER,     /* of rows of real and of imaginary parts, given the roots of unity; and
                         perhaps complex factors for the result */
    NODE_CONTRACTION, /* [batch, m, k] times [batch, k, n] */
    NODE_ATTENTION,   /* queries, keys, values, the scores as a function of NODE_PRODUCTS, and
                         perhaps each query's margins and the scores with no masks (attend.h) */
    NODE_RECURRENCE,  /* weights, the first state, and each next one, from NODE_PRODUCTS */
    NODE_PRODUCTS, /* what only one of those two kernels has: the products of queries and keys, or
                      the turn_value that `port` names */
};

#define MAX_OPERANDS 6
#define MAX_STRETCH 64 /* elements */

enum pad_mode { PAD_CONSTANT, PAD_REFLECT, PAD_EDGE, PAD_WRAP };

/* The details of a primitive are interned too, so they hold no padding bytes. */
struct padding {
    int64_t mode;
    struct shape source, before, padded;
};

struct concatenation {
    struct size left, right; /* elements that each operand gives to one row of the result */
};

struct gathering {
    struct layout layout; /* from a position of the result to where index 0 lies in operand 0 */
    struct size length, stride;
    int64_t checked; /* 0 if the planner made the indices */
};

struct window {
    int64_t taps; /* each result comes of so many consecutive elements of the operand */
    /* The axis along which neighbouring results share taps; its extent is 1 if there is none. */
    struct size slide_stride, slide_extent;
    struct size columns; /* the extent of the next axis, unless that is the last; or 1 */
    struct size run;     /* so many results in a row share taps with their neighbours; or 1 */
};

/* Element `column` of row `row` is at the sum of their positions in these layouts. */
struct reduction {
    struct layout rows, columns;
    struct layout broadcast; /* from a position of the operand to its row */
    struct size row_count, length;
    int64_t exclusive, reverse; /* of a scan: a sum leaves out its own element; starts at the end */
};

/* Each of so many dense rows of the operands gives `kept` results. */
struct ordering {
    struct size rows, length, kept;
};

/* A left factor that is a convolution's windows: [group, (sample, step...), (tap..., channel)].
 * Their source has a pixel every `pitch` elements from `offset` on, with the channels of each group
 * side by side. The factor says the same; this form is for hardware that can fetch windows. */
struct unfolding {
    const struct node *source;
    struct size offset, pitch, samples, channels;
    struct shape lengths, taps, strides, dilations, before, steps;
};

struct contraction {
    struct size batch, m, n, k;
    int64_t batch_inside; /* the result is [m, batch, n] in place of [batch, m, n] */
    struct size depth;    /* of attention: the length of a query; k is the number of keys */
    int64_t guarded;      /* of attention: weights that would be NaN are 0 */
    int64_t thin;         /* few rows times weights that lie by depth: reading those is the work */
    const struct unfolding *windows; /* or NULL */
};

/* In each turn, the first `depth` elements of each sample's state multiply its set's matrix. */
struct recurrence {
    struct size turns, sets, samples, state;
    struct size depth, width;
    int64_t gates, parts; /* the width and the state, over the depth */
};

enum turn_value { TURN_PRODUCTS = 1, TURN_STATE };

struct node {
    /* What it computes. */
    enum primitive primitive;
    enum gpufuse_dtype dtype;
    enum scalar scalar; /* also how a reduction or a window combines */
    int operand_count;
    struct size count;
    struct node *operands[MAX_OPERANDS];
    union {
        size_t port;
        int64_t bits;
        union element value;
        const union element *elements;
        const struct layout *layout;
        const struct padding *padding;
        const struct concatenation *concatenation;
        const struct gathering *gathering;
        const struct window *window;
        const struct reduction *reduction;
        const struct ordering *ordering;
        const struct contraction *contraction;
        const struct recurrence *recurrence;
    };
    /* Of a literal or a table whose elements differ between jobs; else NULL. An element whose size
     * has a formula is that size, in this type, and its own value is only the one at hand. */
    const struct size *sizes;
    int32_t parameter; /* a literal that may differ between workloads: general kernels take it as an
                          argument */
    int32_t secret;    /* a table made from a client's tensor: it must never become a literal */

    /* What follows from that. */
    struct builder *builder;
    size_t id;
    const struct operation *origin;
    int64_t weights; /* if it depends on named constants and on no input: about how many elements of
                        theirs */
    int unpacking;   /* of quantised weights in a wider form: the steps from their bytes; else 0.
                        Kernels take those steps themselves, so that this form never fills memory */
    int64_t footprint; /* about how many elements the largest tensor has that it is computed from */
    bool varying;      /* it must be computed for each job */
    bool anchored;     /* it comes of a reduction or a contraction, whose order in memory is worth
                          keeping */
};

/* The state of lowering one graph for one class of shapes. */
struct builder {
    struct arena *arena;
    const struct graph *graph;
    const struct binding *inputs;
    bool has_tensor_cores; /* for which weights are best stored with k as the fastest axis */
    int panel_bytes;       /* if not 0, they are stored in panels of columns that are so wide */
    bool packs_channels;   /* vectors must be aligned, as on a GPU, so convolutions pack channels */
    bool loops_can_fail;   /* the device may cut a long one short */
    bool stores_all;       /* fusion is off */
    size_t local_bytes;    /* of the device; 0 if there is none */
    struct node **nodes;
    size_t node_count;
    struct map interned_nodes, details;
    struct map products;    /* the factors of each node that is a matrix product: see attend.h */
    int64_t table_elements; /* worked out on the host so far */

    struct tensor **tensors; /* of each graph value, once it has been lowered */
    /* The operation being lowered, and its operands. One that is left out has no node. */
    const struct operation *operation;
    struct tensor *in, *out;
};

/* An element that the planner knows: `size` if that has a formula, and else `value`. */
struct known {
    union element value;
    struct size size;
};

/* The node for what `draft` computes, simplified, or folded if its operands are known. */
struct node *node_make(struct builder *builder, struct node draft);
/* A table is uploaded once for its plan, which would pin its formulas. So a short one that has any
 * becomes a list of literals, which kernels take as arguments. Any other node is returned. */
struct node *node_for_device(struct node *node);
struct node *node_literal(struct builder *builder, enum gpufuse_dtype dtype, union element value,
                          bool parameter);
/* Keeps `elements`. */
struct node *node_table(struct builder *builder, enum gpufuse_dtype dtype, int64_t count,
                        const union element *elements, bool secret);
/* A literal or a table, of elements that may have formulas. */
struct node *node_of_known(struct builder *builder, enum gpufuse_dtype dtype, int64_t count,
                           const struct known *elements, bool secret);
/* Room for a table that the planner works out. A graph may have only so much of it. */
union element *builder_table(struct builder *builder, int64_t count);
#define INTERN(builder, detail)                                                                    \
    map_intern((builder)->arena, &(builder)->details, &(detail), sizeof(detail))

bool node_is_leaf(const struct node *node);
/* None of its own sizes differs between jobs. */
bool node_is_constant(const struct node *node);
/* A literal that is the same for every job, so that its `value` may be relied on. */
static inline bool node_is_number(const struct node *node) {
    return node->primitive == NODE_LITERAL && !node->sizes;
}
static inline bool node_is_bytes(const struct node *node) {
    return node->dtype == GPUFUSE_U8 || node->dtype == GPUFUSE_I8;
}
/* A state's tensor, padded or not. */
bool node_is_carried(const struct node *node);
static inline bool node_is_thin_product(const struct node *node) {
    return node && node->primitive == NODE_CONTRACTION && node->contraction->thin;
}
/* It can be computed once, in the prepare stage. */
bool node_is_fixed(const struct node *node);

/* It has far more elements than it is computed from, as the pairs of some points have. */
bool node_is_spread(const struct node *node);

/* Folding, in fold.c. A known node is a literal, a table or an iota. */
bool node_is_known(const struct node *node);
struct known node_element(const struct node *node, struct size position);
struct known known_of_size(enum gpufuse_dtype dtype, struct size size);
/* Of an integer type. */
struct size known_size(struct known known);
union element known_pin(struct known known);
/* A literal or a table in place of `draft`, or NULL if it is too large or its operands unknown. */
struct node *node_fold(struct builder *builder, const struct node *draft);
