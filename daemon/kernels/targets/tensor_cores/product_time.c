#include "daemon/kernels/targets/tensor_cores/product_time.h"

#include "daemon/kernels/kinds/product/product.h"
#include "daemon/kernels/targets/tensor_cores/engine_windows.h"

#include <math.h>

#define LAUNCH 6600
#define SECOND_LAUNCH 7900
#define START 1750        /* of a work-group */
#define ENGINE_START 3100 /* with its maps */
#define LATENCY 1470      /* of a tile's copy */
#define LEAST_STEP 280
#define MEETING 1.15 /* what a step costs more where the work-items copy, and meet */
#define CROWDING 1.5 /* of over two warp groups, or of large tiles of windows */
#define PRODUCTS_EACH_CYCLE 1700
#define LINE 2.1        /* to bring a line to local memory */
#define WINDOW_LINE 0.6 /* for a warp group to find one that lies in a window */
#define BOX_LINE 3.7    /* for the engine to bring one of those, which other units do not want */
#define EMPTY_LINE 12   /* for it to make one of zeros */
#define RAGGED 1.35     /* what its steps cost more, where the channels leave lines part empty */
#define RESULT 70       /* for a work-item to finish one */
#define RESULT_AT_FULL_RATE 0.2

#define UNIT_BYTES (228 << 10)
#define UNIT_REGISTERS (64 << 10)

/* What one compute unit has to do. */
struct load {
    double tiles, steps, area;
    double multiplying; /* for one step */
    bool has_windows;
};

static double engine_step(const struct contraction *sizes, struct load load,
                          const struct schedule *schedule) {
    if (!sizes->windows)
        return fmax(load.multiplying, (schedule->tile_m + schedule->tile_n) * LINE);
    double n = (double)size_estimate(sizes->n), filled = n / ceil(n / schedule->tile_n);
    double copying =
        schedule->tile_m * BOX_LINE + filled * LINE + (schedule->tile_n - filled) * EMPTY_LINE;
    return fmax(load.multiplying, copying) *
           (SURELY_DIVIDES(PANEL, sizes->windows->channels) ? 1 : RAGGED);
}

static double engine_cycles(struct load load, double step, const struct schedule *schedule) {
    double sum = load.steps * step, finish = load.area / 256 * RESULT;
    double turns = fmin(schedule->repeat, load.tiles), alone = sum + schedule->team * finish;
    double later = schedule->team > 1 ? fmax(sum, alone / 2) : alone;
    return load.tiles / turns * (ENGINE_START + alone + (turns - 1) * later);
}

static double residents_of(const struct schedule *schedule, double area) {
    double ring = schedule->stages * (schedule->tile_m + schedule->tile_n) * LINE_BYTES;
    double bytes = fmax(ring, 4 * (area + 8 * schedule->tile_m)) + 2048;
    return fmax(
        floor(fmin(UNIT_BYTES / bytes, UNIT_REGISTERS / (area + 64 * schedule->work_group))), 1);
}

/* A work-group that is alone waits for its copies, and several wait for one another. */
static double ring_cycles(struct load load, const struct schedule *schedule) {
    double warp_groups = (double)schedule->work_group / WARP_GROUP;
    double lines = schedule->tile_m * (1 + load.has_windows) + schedule->tile_n;
    double busy = fmax(load.multiplying, lines * LINE) * MEETING;
    double own = LEAST_STEP + load.has_windows * schedule->tile_m * WINDOW_LINE / warp_groups +
                 (schedule->stages == 2) * load.multiplying;
    double step = fmax(fmax(busy, own), LATENCY / fmax(schedule->stages - 2, 1));
    double alone = START + load.steps * step + load.area / schedule->work_group * RESULT;
    double shared = load.steps * busy + load.area * RESULT_AT_FULL_RATE;
    double rounds = ceil(load.tiles / residents_of(schedule, load.area));
    bool is_crowded = warp_groups > 2 || (load.has_windows && load.area > 64 * 128);
    return hypot(rounds * alone, (load.tiles - 1) * shared) * (is_crowded ? CROWDING : 1);
}

double wgmma_product_cycles(const struct subject *subject, const struct schedule *schedule) {
    const struct group *group = subject->group;
    const struct node *left = group->anchor->operands[0];
    int units = subject->target->compute_units;
    struct size rows =
        schedule->repeat ? engine_rows(group, schedule) : group->anchor->contraction->m;
    struct size depth = schedule->repeat ? engine_depth(group) : group->anchor->contraction->k;
    int64_t steps = divide_up(size_estimate(depth), schedule->tile_k);
    int64_t tiles = size_estimate(product_tiles_over(group, schedule, rows)) * schedule->parts;
    struct load load = {.tiles = (double)divide_up(tiles, units),
                        .steps = (double)divide_up(steps, schedule->parts),
                        .area = schedule->tile_m * schedule->tile_n,
                        .has_windows =
                            !group_loads(group, left) && left->primitive == NODE_VIEW &&
                            (left->layout->shape.rank > 3 ||
                             size_estimate(left->count) > size_estimate(left->operands[0]->count))};
    load.multiplying = load.area * schedule->tile_k / PRODUCTS_EACH_CYCLE;
    double cycles =
        LAUNCH + (schedule->repeat
                      ? engine_cycles(load, engine_step(group->anchor->contraction, load, schedule),
                                      schedule)
                      : ring_cycles(load, schedule));
    double parts = (double)size_estimate(group->anchor->count) * schedule->parts;
    return cycles + (schedule->parts > 1 ? SECOND_LAUNCH + parts / units / 4 : 0);
}
