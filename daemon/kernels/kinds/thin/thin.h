/* Thin products: few rows times weights that lie by depth. Each weight is used about once, so it
 * goes from memory to registers, and all that counts is to keep enough loads in flight.
 *
 * A work-group has `tile_n` *lines* of weights, whole, and `tile_m` rows. A line gives one column
 * of the result; of twin products, the lines are of each in turn. Work-items share the lines out by
 * their `place`, and the depth by their `slice`. Their sums meet in local memory, so there is never
 * a second kernel. Sibling products take a share of the work-groups each. */
#pragma once

#include "daemon/fusion/few_rows.h"
#include "daemon/kernels/kinds/reduce/accumulator.h"

#define MAX_LINES 8 /* of a work-item */
#define MAX_TURNS 8 /* the greatest `repeat` */

struct line {
    const struct node *weights;
    const struct index *column;
};

struct thin {
    bool keeps_rows; /* in local memory */
    const struct contraction *sizes;
    struct line lines[MAX_LINES]; /* line i is number i * ACROSS + place of the tile */
    int line_count;
};

typedef void round_writer(struct code *code, const struct thin *thin, const struct chunk *chunks);

/* The portable step, or a target's. */
struct thin_step {
    int along, across; /* neighbours along the depth; and how many such runs have other lines */
    int pooled;        /* slices whose sums are one by the end */

    /* How much of its lines a work-item takes at once. */
    int (*width)(struct code *code, const struct thin *thin);
    void (*start)(struct code *code, const struct thin *thin);
    /* Each takes a *round*: `repeat` chunks of the depth. The first two, if there are any, ask
     * memory for what the last will need. They are kept apart so that a compiler cannot put each
     * load off until its use. */
    round_writer *fetch_lines, *fetch_rows, *multiply;
    /* Fills `partials`[slice / pooled][row][line]. */
    void (*hand_over)(struct code *code, const struct thin *thin);
};

struct outline thin_write(struct code *code, const struct thin_step *step);

const struct index *thin_weight_position(struct code *code, const struct thin *thin,
                                         struct line line, const struct index *depth);
/* Opens a scope for a row of the tile, and gives that row of the job. The last stands in for those
 * past it. */
const struct index *thin_open_row(struct code *code, const struct thin *thin, const char *row);

/* prologue.c */

bool prologue_is_wanted(const struct plan *plan, const struct group *product);
/* Leaves the tile's rows of the left factor in local memory. */
void prologue_write(struct code *code, const struct thin *thin);
size_t prologue_local_bytes(const struct group *product, const struct schedule *schedule);
/* The bits of one vector there, as words. */
const char *prologue_read(struct code *code, const char *row, const struct index *depth);

/* Schedules (thin_schedules.c). `along` and `across` are as far as the work-group allows. */

struct thin_shape {
    int along, across, slices, lines;
};

struct thin_shape thin_shape_of(const struct thin_step *step, const struct schedule *schedule);
/* The work-groups that a product of the group takes for each tile of rows. */
int64_t thin_tile_count(const struct group *group, const struct schedule *schedule);
bool thin_fits(const struct subject *subject, const struct thin_step *step,
               const struct schedule *schedule);
/* Completes a schedule that has `lanes` and `tile_m`. `width` is the likely one. */
struct schedule thin_guess(const struct subject *subject, const struct thin_step *step,
                           struct schedule schedule, int width);
/* The same for a leg of a convoy. */
struct schedule thin_guess_leg(const struct subject *subject, const struct thin_step *step,
                               struct schedule schedule, int width, int items);
void thin_propose(struct candidates *candidates);
