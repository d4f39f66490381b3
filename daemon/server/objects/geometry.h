/* Whether views have bytes in common. Extents alone would refuse the two halves of a matrix's
 * columns, so the question is put exactly, as a small integer equation. The search for a solution
 * is bounded: strides contrived to defeat it count as overlapping. Views must have passed
 * view_check. */
#pragma once

#include "proto/view.h"

/* Offsets must count from the same place. */
bool views_overlap(const struct view *a, const struct view *b);
bool view_overlaps_itself(const struct view *view);

/* Whether they name the same elements in the same order. */
bool views_equal(const struct view *a, const struct view *b);

/* Clears `strided` if the strides are only those of a dense view. */
void view_simplify(struct view *view);

/* Whether a view that does not overlap itself leaves no gap in its extent. */
bool view_fills(const struct view *view, struct extent extent);

/* The stretches of bytes that a view that is not empty has, in order and apart, for the caller to
 * free. NULL if memory ran out, or it would have to look at more than `most`. */
struct extent *view_pieces(const struct view *view, size_t most, size_t *count);

uint64_t view_element_count(const struct view *view);

/* Where the element is that comes `index`th in row-major order, in bytes. */
uint64_t view_element_offset(const struct view *view, uint64_t index);
