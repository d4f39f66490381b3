/* What all contractions share, whatever their matrix step. A work-group computes one tile of the
 * result, and the pointwise work on it. If there are few tiles, the depth is split into parts whose
 * sums go to scratch memory, and a second kernel adds them in a fixed order and does that work.
 * Sibling products take a share of the work-groups each. */
#pragma once

#include "daemon/kernels/kinds/product/factor.h"

struct product {
    struct factor_block left,
        right; /* they start at `first_m` or `first_n`; the depth is left unset */
    struct outline outline;
};

/* Declares the tile's corner, `first_m` and `first_n`; its range of depth, `begin` and `end`; and
 * the result's sizes `m` and `n`. */
struct product product_declare(struct code *code, int most_lanes);

/* Its three parts. A kernel may declare TILE_M and TILE_N itself, if they make as many tiles as the
 * schedule's. It may place a tile by its number in several scopes; the tiles cover so many `rows`,
 * which are m unless the caller maps them to the result's. The last part comes once, in the scope
 * that reads the factors. */
void product_define_tile(struct code *code);
struct product product_place_tile(struct code *code, const char *number, struct size rows,
                                  int most_lanes);
void product_choose_weights(struct code *code);

/* Of all siblings. */
struct size product_sum_count(const struct group *group);
struct size product_tile_count(const struct group *group, const struct schedule *schedule);
struct size product_tiles_over(const struct group *group, const struct schedule *schedule,
                               struct size rows);
/* Whether the result's columns lie along memory, so that neighbours had best finish those. */
bool product_is_turned(const struct code *code);
/* The widest vectors, up to `most`, that can lie along a row of the result. */
int product_lanes(const struct code *code, int most);

#define MAX_TILE_VECTORS 8

/* Sums along a row of the tile, and their place in it. */
struct tile_vector {
    const char *row, *column;
    struct value sums;
};

/* How many of a work-item's vectors to finish together. Both counts are powers of two. */
int product_vectors_at_once(const struct code *code, int lanes, int passes);
/* Finishes those that are inside the result. All their loads come before the first store. */
void product_finish(struct code *code, const struct product *product,
                    const struct tile_vector *vectors, int count);
struct outline product_add_parts(struct code *code);
#define PARTS_IN_FLIGHT 16 /* loads of that kernel, where there are many parts */

/* product_schedules.c */

/* The speed of a matrix step, in one compute unit. */
struct step_speed {
    double products_per_cycle;
    double elements_per_cycle; /* that it can fetch */
    bool awaits_loads;         /* each step does, unless other work-groups fill the time */
};

/* Schedules to choose among, without their `parts`. The default is one of the first `usual`,
 * and by preference one of the first `common`, if that is not 0.
 * The last `spare` are only for a device that has no room for any other, and the very last must fit
 * any device that the kind is chosen for. */
struct repertoire {
    const struct schedule *shapes;
    int count, common, usual, spare;
    struct step_speed speed; /* for a rough model of a schedule's time, unless there is this: */
    double (*cycles)(const struct subject *subject, const struct schedule *schedule);
    /* Whether the device has the local memory and the registers for a shape. */
    bool (*has_room)(const struct subject *subject, const struct schedule *shape);
};

/* Whether the device has room for the last shape. */
bool repertoire_suits(const struct subject *subject, const struct repertoire *repertoire);
bool product_fits(const struct subject *subject, const struct repertoire *repertoire,
                  const struct schedule *schedule);
/* How much longer a first choice is taken to be, for the sake of sharing kernels between classes.
 */
double product_rarity(const struct subject *subject, bool is_common);
struct schedule product_guess(const struct subject *subject, const struct repertoire *repertoire);
/* Zeros if it would lose more than a launch costs. */
struct schedule product_guess_leg(const struct subject *subject,
                                  const struct repertoire *repertoire, int items);
void product_propose(struct candidates *candidates, const struct repertoire *repertoire);
