/* Resize by a scale that is a fraction of small whole numbers. The device works out coordinates in
 * integers, and so exactly, and one plan serves pictures of many sizes. */
#pragma once

#include "daemon/graph/primitives/formula.h"

/* The scale is above / below. Result i lies at (2 * below * i + shift) / (2 * above), which is more
 * than -1. */
struct regular_axis {
    int64_t above, below, shift;
};

struct size regular_size(struct regular_axis axis, struct size length);
/* Takes the element at or before each result. With two taps, the last axis of `x` has size 2, and
 * gets that element and the next. Places past an edge repeat it. */
struct tensor regular_take(struct tensor x, int place, struct regular_axis axis, int taps);
/* The weights of the two taps that regular_take has given. */
struct tensor regular_weights(struct tensor taken, int place, struct regular_axis axis);
