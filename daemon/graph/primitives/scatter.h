/* Scattering, with the same bits on every run however many updates meet in one place.
 *
 * Each row of the result asks what was sent to it, so the last step is pointwise work on the data:
 * it fuses with its neighbours, and may write over its input. There are two ways to answer.
 *
 * A *tally* combines integers by atomics, whose order cannot matter. It finds the last update of a
 * row, and takes extremes by rank. It also adds reals: exactly, if there are few sums for the
 * terms, and else in a fixed point that a first tally fits to the greatest term of each sum. If the
 * terms are very many, most of them do with one that fits the greatest of all.
 *
 * For wide rows, products and f64, the updates are sorted by their row instead, and each row
 * combines its stretch of them. Whole blocks within a stretch are combined beforehand, and blocks
 * of those, so no work-item has much to do though all updates go to one row. */
#pragma once

#include "daemon/graph/primitives/order.h"

/* `data` is [rows, width] and `updates` [count, width]. `places`, a vector of valid i64, has the
 * row for each update. `scalar` is ADD, MULTIPLY, MIN or MAX; or KEEP, for the last update to stay.
 */
struct tensor tensor_scatter(struct tensor data, struct tensor places, struct tensor updates,
                             enum scalar scalar);
