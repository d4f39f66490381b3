/* Putting elements in order, and finding them there: sorting, searching and compaction.
 *
 * One primitive sorts, and it knows only 64-bit words. A word holds an element's rank among all the
 * values of its type, and below that its place in the row. So no two are equal, ties keep their
 * order, and the result does not depend on how the work was shared. */
#pragma once

#include "daemon/graph/primitives/formula.h"

/* Refuses a length whose places do not fit in 31 bits. `what` is counted, as in "updates". */
void builder_require_places(struct builder *builder, struct size length, const char *what);

/* Unsigned integers in the order of `x`: u64 for a type of 8 bytes, else u32. The two zeros have
 * one rank, and every NaN has the highest. */
struct tensor tensor_rank(struct tensor x);
/* The values of `dtype`, widened, that have these ranks. It is not f64. */
struct tensor tensor_unrank(struct tensor ranks, enum gpufuse_dtype dtype);

struct sorted {
    struct tensor values, places; /* the latter are i64, and say where along the axis each was */
};

/* The first `kept` elements along `axis` once it is sorted. Equal ones keep their order. */
struct sorted tensor_sort(struct tensor x, int axis, struct size kept, bool descending);

/* For each of `keys`, how many elements along `axis` of `ascending` are less, as an i32. The shapes
 * are as for tensor_gather, and the axis is not empty. */
struct tensor tensor_search(struct tensor ascending, int axis, struct tensor keys);

/* The true elements of a bool tensor, taken flat in row-major order. */
struct compaction {
    struct tensor count; /* an i64 of rank 0 */
    /* A u64 for each 32 elements. Its low half has their bits, and its high half counts the true
     * ones up to their end. A later stage that knows the count needs only this. */
    struct tensor ledger;
};

struct compaction tensor_compact(struct tensor mask);
/* Where the first `count` are, as u32. Only those that are read are worked out, where they are
 * read. */
struct tensor compaction_positions(struct tensor ledger, struct size count);
