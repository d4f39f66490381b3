/* Chooses among a repertoire of tiles, and how far to split the depth. */
#include "daemon/kernels/kinds/product/product.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define USUAL_PARTS 1024 /* at most, unless MAX_WORK calls for more */
#define MAX_WORK 0x1p31  /* products in one work-group */
#define LONGEST_PLAIN_SUM 16384
#define MAX_SHAPES 32

/* In cycles: to fill and drain a tile's pipeline, to launch a second kernel, and to load. */
#define TILE_LATENCY 1500
#define LAUNCH_LATENCY 6000
#define LOAD_LATENCY 1000
#define RESIDENT_ITEMS 512 /* of a compute unit */

/* It takes this much of a gain for a first choice to have two kernels, by a rough model and by a
 * fitted one; and this much for a class of sizes to have a kernel that few others will share. */
#define ROUGH_SPLIT_CAUTION 3
#define SPLIT_CAUTION 1.3
#define RARE_CAUTION 1.3

static bool repertoire_has(const struct repertoire *repertoire, const struct schedule *schedule) {
    struct schedule shape = *schedule;
    shape.parts = 0;
    for (int i = 0; i < repertoire->count; i++)
        if (memcmp(&shape, &repertoire->shapes[i], sizeof shape) == 0)
            return true;
    return false;
}

static bool shape_fits(const struct subject *subject, const struct repertoire *repertoire,
                       const struct schedule *shape) {
    return shape->work_group <= subject->target->max_work_group &&
           repertoire->has_room(subject, shape);
}

bool repertoire_suits(const struct subject *subject, const struct repertoire *repertoire) {
    return shape_fits(subject, repertoire, &repertoire->shapes[repertoire->count - 1]);
}

/* A small tile counts as 32 by 32, since fetching takes most of its time. */
static int least_parts(const struct subject *subject, const struct schedule *shape) {
    double k = (double)size_estimate(subject->group->anchor->contraction->k);
    return parts_for_work(k * MAX(shape->tile_m * shape->tile_n, 32 * 32), MAX_WORK,
                          product_sum_count(subject->group));
}

static bool parts_fit(const struct subject *subject, const struct schedule *schedule) {
    const struct contraction *sizes = subject->group->anchor->contraction;
    int least = least_parts(subject, schedule);
    if (schedule->parts <= least)
        return schedule->parts == least;
    return schedule->parts <= USUAL_PARTS &&
           size_estimate(product_sum_count(subject->group)) <=
               MAX_SCRATCH_BYTES / 8 / schedule->parts &&
           schedule->parts <= divide_up(size_estimate(sizes->k), schedule->tile_k) &&
           AT_MOST_AT_HAND(schedule->parts, OVER_UP(sizes->k, schedule->tile_k));
}

bool product_fits(const struct subject *subject, const struct repertoire *repertoire,
                  const struct schedule *schedule) {
    return repertoire_has(repertoire, schedule) && shape_fits(subject, repertoire, schedule) &&
           parts_fit(subject, schedule);
}

struct estimate {
    struct schedule schedule;
    double cycles;
};

static double part_depth(const struct subject *subject, const struct schedule *schedule) {
    int64_t k = size_estimate(subject->group->anchor->contraction->k);
    return (double)divide_up(divide_up(k, schedule->tile_k), schedule->parts) * schedule->tile_k;
}

static double rough_cycles(const struct subject *subject, const struct step_speed *speed,
                           const struct schedule *schedule) {
    int units = subject->target->compute_units;
    double area = schedule->tile_m * schedule->tile_n;
    double depth = part_depth(subject, schedule);
    double per_depth = fmax(area / speed->products_per_cycle,
                            (schedule->tile_m + schedule->tile_n) / speed->elements_per_cycle);
    double waves = ceil((double)size_estimate(product_tile_count(subject->group, schedule)) *
                        schedule->parts / units);
    double cycles = waves * (depth * per_depth + area / 8) + sqrt(waves) * TILE_LATENCY;
    if (speed->awaits_loads)
        cycles += ceil(waves * schedule->work_group / RESIDENT_ITEMS) * depth / schedule->tile_k *
                  LOAD_LATENCY;
    if (schedule->parts > 1 && waves > 4 * schedule->parts)
        cycles *= 1.25; /* a full device gains less from a split than whole waves suggest */
    if (schedule->parts > 1)
        cycles += LAUNCH_LATENCY + (double)size_estimate(product_sum_count(subject->group)) *
                                       schedule->parts / units / 4;
    return cycles;
}

/* A sum that is too long to be accurate counts as slow. */
static double estimate_cycles(const struct subject *subject, const struct repertoire *repertoire,
                              const struct schedule *schedule) {
    double cycles = repertoire->cycles ? repertoire->cycles(subject, schedule)
                                       : rough_cycles(subject, &repertoire->speed, schedule);
    cycles += floor((double)schedule->parts / PARTS_IN_FLIGHT) * LOAD_LATENCY;
    return cycles * fmax(part_depth(subject, schedule) / LONGEST_PLAIN_SUM, 1);
}

double product_rarity(const struct subject *subject, bool is_common) {
    bool varies = subject->group->anchor->count.formula;
    return !is_common && varies ? RARE_CAUTION : 1;
}

/* How much longer than its estimate a first choice is taken to be. */
static double caution_for(const struct subject *subject, const struct repertoire *repertoire,
                          int shape, int parts) {
    double caution = product_rarity(subject, !repertoire->common || shape < repertoire->common);
    if (parts == 1 || size_estimate(subject->group->anchor->contraction->k) > LONGEST_PLAIN_SUM)
        return caution;
    if (repertoire->speed.awaits_loads)
        return caution * SPLIT_CAUTION * product_rarity(subject, false);
    return caution * (repertoire->cycles ? SPLIT_CAUTION : ROUGH_SPLIT_CAUTION);
}

static int compare_estimates(const void *left, const void *right) {
    const struct estimate *a = left, *b = right;
    return (a->cycles > b->cycles) - (a->cycles < b->cycles);
}

/* Gives each shape that fits its two best splits, and sorts them all. Returns how many there are.
 */
static size_t rank_shapes(const struct subject *subject, const struct repertoire *repertoire,
                          int count, bool is_cautious, struct estimate ranked[2 * MAX_SHAPES]) {
    size_t found = 0;
    for (int i = 0; i < count; i++) {
        struct schedule schedule = repertoire->shapes[i];
        struct estimate splits[20];
        size_t split_count = 0;
        int least = least_parts(subject, &schedule);
        for (schedule.parts = least; schedule.parts <= MAX(USUAL_PARTS, least);
             schedule.parts +=
             schedule.parts < 4 ? 1 : (int)power_of_two_from(schedule.parts + 1) / 4)
            if (product_fits(subject, repertoire, &schedule))
                splits[split_count++] = (struct estimate){
                    .schedule = schedule,
                    .cycles =
                        estimate_cycles(subject, repertoire, &schedule) *
                        (is_cautious ? caution_for(subject, repertoire, i, schedule.parts) : 1)};
        qsort(splits, split_count, sizeof *splits, compare_estimates);
        for (size_t j = 0; j < MIN(split_count, 2); j++)
            if (splits[j].cycles < 1.5 * splits[0].cycles)
                ranked[found++] = splits[j];
    }
    qsort(ranked, found, sizeof *ranked, compare_estimates);
    return found;
}

struct schedule product_guess(const struct subject *subject, const struct repertoire *repertoire) {
    struct estimate ranked[2 * MAX_SHAPES];
    if (rank_shapes(subject, repertoire, repertoire->usual, true, ranked) > 0 ||
        rank_shapes(subject, repertoire, repertoire->count - repertoire->spare, true, ranked) > 0 ||
        rank_shapes(subject, repertoire, repertoire->count, true, ranked) > 0)
        return ranked[0].schedule;
    struct schedule last = repertoire->shapes[repertoire->count - 1];
    last.parts = least_parts(subject, &last);
    return last;
}

void product_propose(struct candidates *candidates, const struct repertoire *repertoire) {
    struct estimate ranked[2 * MAX_SHAPES];
    size_t count = rank_shapes(candidates->subject, repertoire,
                               repertoire->count - repertoire->spare, false, ranked);
    for (size_t i = 0; i < count; i++)
        offer(candidates, ranked[i].schedule);
}

struct schedule product_guess_leg(const struct subject *subject,
                                  const struct repertoire *repertoire, int items) {
    struct schedule shapes[MAX_SHAPES];
    struct repertoire own = *repertoire;
    own.shapes = shapes;
    own.count = own.spare = 0;
    for (const struct schedule *shape = repertoire->shapes;
         shape < repertoire->shapes + repertoire->count; shape++)
        if (shape->work_group == items && shape_fits(subject, repertoire, shape))
            shapes[own.count++] = *shape;
    own.usual = own.count;
    if (own.count == 0)
        return (struct schedule){0};
    struct schedule leg = product_guess(subject, &own), alone = product_guess(subject, repertoire);
    double loss =
        estimate_cycles(subject, repertoire, &leg) - estimate_cycles(subject, repertoire, &alone);
    return loss < LAUNCH_LATENCY ? leg : (struct schedule){0};
}
