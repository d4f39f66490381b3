/* Attention in one kernel. A work-group has a tile of queries and goes through the keys a block at
 * a time. For each query it keeps the greatest score so far, the sum of weights relative to that,
 * and the weighted sum of values; when the greatest score rises, both sums are scaled down. So
 * scores never reach memory. This is what the portable forms and that for tensor cores share.
 *
 * Blocks that lie in the margins of all its queries are left out. Very many keys, or those of too
 * few tiles to fill the device, are split into parts. Each leaves those three in scratch memory,
 * and a second kernel joins them in a fixed order. */
#pragma once

#include "daemon/kernels/kinds/product/factor.h"

struct attention {
    const struct contraction *sizes;
    const struct index *batch;
    struct outline outline;
};

static inline bool attention_has_margins(const struct group *group) {
    return group->anchor->operands[4];
}

/* Each part and each slice of a tile counts as one. */
struct size attention_tile_count(const struct group *group, const struct schedule *schedule);

/* Declares the sizes `queries`, `keys` and `width`, the last that of a value. */
struct attention attention_open(struct code *code);
/* Declares a tile's `first_query` and `first_column`. It has `tile_n` columns, or all if that is 0.
 */
void attention_place(struct code *code, struct attention *attention, const char *number);
/* Declares its keys, from `begin`, a multiple of KEYS, up to `end`; there may be none. From
 * `clear_begin` up to `clear_end` the masks change nothing. `swap` names a function that exchanges
 * values among 32 work-items, or is NULL. */
void attention_find_keys(struct code *code, const struct attention *attention, const char *swap);
/* All three, for a work-group with one tile. */
struct attention attention_declare(struct code *code);

const struct index *attention_score_position(struct code *code, const struct attention *attention,
                                             const struct index *query, const struct index *key);
/* The scores that the workload makes of these products: scaled, masked, and so on. */
struct value attention_score(struct code *code, const struct attention *attention,
                             const struct index *query, const struct index *key,
                             struct value products, bool is_clear);

/* A query's greatest score, the sum of its weights, and the inverse of that. */
struct attention_row {
    struct value top, weight, inverse;
};

struct attention_row attention_row_of(struct code *code, struct value top, struct value weight);
/* Stores weighted sums of values. */
void attention_finish(struct code *code, const struct attention *attention,
                      const struct index *query, const struct index *column, struct value sums,
                      struct attention_row totals);
struct outline attention_join_parts(struct code *code);

/* `parts` is 0 if there is one. */
void attention_bound(const struct subject *subject, struct schedule *schedule);
bool attention_parts_fit(const struct subject *subject, const struct schedule *schedule);
/* The schedule with as many parts as give each compute unit so many work-groups, if they pay. */
struct schedule attention_split(const struct subject *subject, struct schedule schedule, int each);

/* The portable form for few queries or wide heads, where a team shares them (attention_team.c). */
bool attention_wants_team(const struct subject *subject);
struct schedule attention_team_guess(const struct subject *subject, int work_group);
bool attention_team_fits(const struct subject *subject, const struct schedule *schedule);
struct outline attention_team_write(struct code *code);
