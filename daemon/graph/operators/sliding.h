/* The window that convolutions and pools slide over the spatial axes of [batch, channel, space...].
 *
 * Unfolding costs nothing: it is a view of the padded tensor in which the windows overlap. A
 * convolution multiplies that view by its weights, and a pool reduces it. */
#pragma once

#include "daemon/graph/operators/operands.h"

enum auto_pad { AUTO_PAD_NOTSET, AUTO_PAD_SAME_UPPER, AUTO_PAD_SAME_LOWER, AUTO_PAD_VALID };

/* Each list has an entry for each spatial axis. */
struct sliding {
    int rank;
    struct shape lengths, taps, strides, dilations, before, after;
    struct shape steps; /* the size of the result */
};

/* The operation's attributes, checked. `steps` is left for the caller. */
struct sliding sliding_read(struct tensor x, struct shape taps);
/* The same, with automatic padding applied and the steps counted. */
struct sliding sliding_fit(struct tensor x, struct shape taps, bool ceil_mode);
/* The distance from a window's first tap to just past its last. */
struct size sliding_span(const struct sliding *sliding, int axis);
/* The same, from the first window to the last. */
struct size sliding_reach(const struct sliding *sliding, int axis);

/* [batch, channel, step..., tap...], with `fill` where a tap is outside. */
struct tensor sliding_unfold(const struct sliding *sliding, struct tensor x, double fill);
/* Reduces each window, in the order that `x` has in memory. `weights` is NULL, or multiplies the
 * taps first: [channel, tap...]. */
struct tensor sliding_reduce(const struct sliding *sliding, struct tensor x, enum scalar scalar,
                             const struct tensor *weights);

/* `count` windows along one axis, with no padding. Their taps are a new last axis. */
struct tensor sliding_along(struct tensor x, int axis, struct size count, int64_t taps,
                            int64_t dilation);
