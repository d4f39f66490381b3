/* A convolution's factors, as the copy engine fetches them. A tile's rows are a *box* of results:
 * some places along each spatial axis, of some samples. For one tap, their windows are the same box
 * of the input, shifted, and the engine fills in the padding. A step takes one tap of up to 64
 * channels. */
#pragma once

#include "daemon/kernels/targets/tensor_cores/copy_engine.h"

/* Whether the left factor is windows, and the engine can fetch them and their filters. */
bool engine_takes_windows(const struct subject *subject, const struct tile_ring *ring);

/* What the tiles cover of a product's m and k, which is more if it has windows. */
struct size engine_rows(const struct group *group, const struct schedule *schedule);
struct size engine_depth(const struct group *group);

/* Declares the corner of the box that `first_m` stands for. */
void windows_place(struct code *code);
/* The result's row for one of the tile's, counted from `first_m`; m if it has none. */
const char *windows_row(struct code *code, const char *row);

/* As engine_describe and engine_request. */
void windows_describe(struct code *code, const char *pair, const char *drafts,
                      const struct tile_ring *ring);
void windows_request(struct code *code, const char *pair, const struct tile_ring *ring,
                     const char *signal);
/* Opens the loops over the steps that those requests are made in. Returns how many. */
int windows_open_steps(struct code *code);
