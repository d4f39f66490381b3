/* Tensors: what lowering computes with. A tensor is a node seen through a layout.
 *
 * Transposes, slices, broadcasts and most reshapes only change the layout, so any chain of them
 * composes into one. A view becomes a node when the tensor is *settled*, as the operand of
 * something that computes.
 *
 * Whatever computes does so in the order that its main operand has in memory, and returns a
 * transposed view of the result. Transposes thus sink towards the outputs, where they often cancel:
 * that is how channels-last data passes through a chain of convolutions without a copy. */
#pragma once

#include "daemon/graph/primitives/node.h"

struct tensor {
    struct node *node;
    struct layout layout;
};

#define RANK(tensor) ((int)(tensor).layout.shape.rank)
#define DIM(tensor, axis) ((tensor).layout.shape.dims[axis])

static inline struct shape tensor_shape(struct tensor x) {
    return x.layout.shape;
}

static inline enum gpufuse_dtype tensor_dtype(struct tensor x) {
    return x.node->dtype;
}

static inline struct size tensor_count(struct tensor x) {
    return shape_count(tensor_shape(x));
}

/* A set of axes has a bit for each. */
typedef uint32_t axis_set;
#define AXES_BETWEEN(first, end) ((axis_set)((1U << (end)) - (1U << (first))))

/* Making tensors (tensor.c) */

/* The number of elements of a shape; refuses too many. */
struct size builder_count(struct builder *builder, struct shape shape);
struct tensor tensor_of(struct node *node, struct shape shape);
/* A scalar that belongs to an operator's definition, or one that a workload or its shapes chose. */
struct tensor tensor_number(struct builder *builder, enum gpufuse_dtype dtype, double number);
struct tensor tensor_parameter(struct builder *builder, enum gpufuse_dtype dtype, double number);
struct tensor tensor_size(struct builder *builder, enum gpufuse_dtype dtype, struct size size);
struct tensor tensor_from_data(struct builder *builder, enum gpufuse_dtype dtype,
                               struct shape shape, const void *data, bool secret);
/* Elements from builder_table. They stay in memory, however few, so they never change a kernel. */
struct tensor tensor_table(struct builder *builder, enum gpufuse_dtype dtype, struct shape shape,
                           const union element *elements);
/* The i64 coordinate along `axis`, in a shape whose other axes have size 1. */
struct tensor tensor_coordinate(struct builder *builder, struct shape shape, int axis);

/* Views (tensor.c) */

struct node *tensor_settle(struct tensor x);
/* The same, but not even a literal stands for more elements than its count says. */
struct node *tensor_spread(struct tensor x);
struct tensor tensor_reshape(struct tensor x, struct shape shape);
struct tensor tensor_permute(struct tensor x, struct axes order);
struct tensor tensor_unpermute(struct tensor x, struct axes order);
struct tensor tensor_move_axis(struct tensor x, int from, int to);
struct tensor tensor_slice(struct tensor x, int axis, struct size start, struct size count,
                           int64_t step);
struct tensor tensor_flip(struct tensor x, int axis);
/* Each element so many times in a row along `axis`. */
struct tensor tensor_repeat(struct tensor x, int axis, struct size times);
/* Broadcasts, as NumPy does; refuses if that is not possible. */
struct tensor tensor_expand(struct tensor x, struct shape shape);
struct shape builder_broadcast(struct builder *builder, struct shape a, struct shape b);
/* A vector, lying along `axis` of a shape of `rank` axes. */
struct tensor tensor_along(struct tensor vector, int axis, int rank);
/* The order of axes to compute in, given operands of one shape. */
struct axes tensor_leading_order(const struct tensor *operands, size_t count);

/* Computing (compute.c) */

struct tensor tensor_apply(enum scalar scalar, const struct tensor *operands);
#define APPLY(scalar, ...) tensor_apply(SCALAR_##scalar, (struct tensor[]){__VA_ARGS__})
struct tensor tensor_cast(struct tensor x, enum gpufuse_dtype dtype);
/* The same values, to be stored as another floating type. */
struct tensor tensor_keep(struct tensor x, enum gpufuse_dtype dtype);
/* Rounds a half value now, as storing it would. */
struct tensor tensor_round(struct tensor x);
/* A dense copy in memory. */
struct tensor tensor_store(struct tensor x);
/* The same, with `axis` along memory. The shape stays as it is. */
struct tensor tensor_store_along(struct tensor x, int axis);
/* Has `x` dense in the given order of axes if it can be prepared; other tensors stay as they are.
 */
struct tensor tensor_repack(struct tensor x, struct axes order);

/* Negative amounts cut. `value` is a single element, used by PAD_CONSTANT. */
struct tensor tensor_pad(struct tensor x, struct shape before, struct shape after,
                         enum pad_mode mode, struct tensor value);
struct tensor tensor_concat(const struct tensor *parts, size_t count, int axis);
/* `x` and `indices` have the result's shape, except that `x` has its own size along `axis`. */
struct tensor tensor_gather(struct tensor x, int axis, struct tensor indices, bool checked);
const struct gathering *gathering_along(struct tensor x, int axis, struct shape result,
                                        bool checked);

/* Quantised weights (unpack.c) */

/* Each byte becomes 8 / `bits` elements along the last axis, of u8, or with their sign of i8. */
struct tensor tensor_unpack(struct tensor bytes, int bits, enum gpufuse_dtype dtype);
/* The vector of bytes that holds the low four bits of each element. */
struct tensor tensor_pack_halves(struct tensor x);
/* As tensor_store, for weights that kernels unpack: only their bytes are put in this order. */
struct tensor tensor_store_quantised(struct tensor x);

/* Reducing (reduce.c) */

/* The reduced axes stay, with size 1. */
struct tensor tensor_reduce(struct tensor x, enum scalar scalar, axis_set axes);
struct tensor tensor_mean(struct tensor x, axis_set axes);
struct tensor tensor_scan(struct tensor x, int axis, bool exclusive, bool reverse);
/* The logarithm of `sums` if they are a softmax's, however it is spelt; else NULL. Their greatest
 * term is 1, which would swallow the others' digits, so it is kept apart. */
struct node *node_softmax_log(struct node *sums);
/* A window is unrolled. Past this many taps, it is a reduction like any other. */
#define MAX_TAPS 64
/* Reduces away the last `tap_axes` axes. Results next to each other along `slide` share taps. */
struct tensor tensor_window(struct tensor x, enum scalar scalar, int tap_axes, int slide);
/* The same, where those along the last axis of the result do too. */
struct tensor tensor_running_window(struct tensor x, enum scalar scalar, int tap_axes, int slide);

/* Contracting (contract.c) */

/* [batch, m, k] times [batch, k, n]. The result is [batch, m, n]; that of i8 is i32. */
struct tensor tensor_contract(struct tensor a, struct tensor b);
/* The same for a convolution, whose result is [m, batch, n]. `windows` may describe `a`. */
struct tensor tensor_contract_windows(struct tensor a, struct tensor b,
                                      const struct unfolding *windows);
/* The same elements. If they are a slice of what `product` gave, only they are computed (narrow.c).
 */
struct tensor tensor_narrow(struct tensor x, const struct operation *product);
/* An operand of a contraction, rounded as the workload's precision allows. */
struct tensor tensor_factor(struct tensor x);

/* Recurring (recur.c). Tensors are [turn, set, sample, element]. */

/* Stands for the state at the start of each turn, or for its products with the weights. */
struct tensor tensor_of_turn(struct builder *builder, enum turn_value which,
                             enum gpufuse_dtype dtype, struct shape shape);
/* The state after each turn. `weights` is [set, depth, width], and `first` has no axis of turns.
 * `next` may read the two tensors above, within its own turn, set and sample. Their last axes are
 * whole multiples of the depth, and it reads only at multiples of that from its own element. */
struct tensor tensor_recur(struct tensor weights, struct tensor first, struct tensor next);
