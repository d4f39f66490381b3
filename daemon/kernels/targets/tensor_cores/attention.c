/* Attention on tensor cores: its schedules, and the form whose work-items fetch the keys. Values
 * that are too wide for the registers are cut into slices of `tile_n`, each of which works the
 * scores out again. */
#include "daemon/kernels/targets/tensor_cores/attention_tiles.h"
#include "daemon/kernels/targets/tensor_cores/copy_engine.h"

#include <string.h>

#define STEP_DEPTH 16
#define MAX_WIDTH 256
#define UNIT_REGISTERS (64 << 10)
#define SPARE_REGISTERS 36
#define SPARE_BYTES 2560 /* of local memory, that a work-group takes beside its tiles */
#define NARROW_HEAD 128  /* a key and a value together */
#define LEAST_ENGINE_ELEMENTS (1 << 17) /* of keys and values; fewer do not pay for their maps */

#define TILES(queries, keys, items)                                                                \
    { .work_group = (items), .lanes = 2, .tile_m = (queries), .tile_k = (keys), .stages = 2 }
#define ENGINE(warp_groups, keys, ring, in_turns)                                                  \
    {                                                                                              \
        .work_group = (warp_groups)*WARP_GROUP, .lanes = 2, .repeat = 1,                           \
        .team = (in_turns) * (warp_groups), .tile_m = (warp_groups)*64, .tile_k = (keys),          \
        .stages = (ring)                                                                           \
    }

/* The default is the first that is apt and usual. */
static const struct schedule shapes[] = {
    ENGINE(3, 128, 3, 1), ENGINE(2, 128, 3, 1), ENGINE(2, 64, 3, 0),  ENGINE(2, 64, 2, 1),
    ENGINE(1, 128, 2, 0), TILES(64, 64, 128),   ENGINE(2, 128, 3, 0), TILES(128, 64, 128),
    TILES(128, 128, 256), TILES(128, 64, 256),  TILES(64, 128, 128),  TILES(192, 128, 384),
    TILES(64, 32, 128),   TILES(64, 16, 128),
};

#define SHAPE_COUNT (sizeof shapes / sizeof *shapes)
#define SPARE_SHAPES 2 /* the last, for a device that has room for no other */

static int in_steps(struct size size) {
    return STEP_DEPTH * (int)size_pin(OVER_UP(size, STEP_DEPTH));
}

/* The shape, with its slices. */
static struct schedule shape_for(const struct group *group, size_t number) {
    struct schedule shape = shapes[number];
    int width = in_steps(group->anchor->contraction->n);
    if (width > MAX_WIDTH)
        shape.tile_n = in_steps(SIZE(divide_up(width, divide_up(width, MAX_WIDTH))));
    return shape;
}

static struct attention_tiles tiles_of(const struct group *group, const struct schedule *schedule) {
    const struct contraction *sizes = group->anchor->contraction;
    int depth = in_steps(sizes->depth);
    int width = schedule->tile_n ? schedule->tile_n : in_steps(sizes->n);
    struct attention_tiles tiles = {.queries = tile_of(group, 0, schedule->tile_m, depth),
                                    .keys = tile_of(group, 1, schedule->tile_k, depth),
                                    .values = tile_of(group, 2, width, schedule->tile_k)};
    tiles.stage_bytes = tile_bytes(&tiles.keys) + tile_bytes(&tiles.values);
    tiles.bytes = schedule->stages * tiles.stage_bytes + tile_bytes(&tiles.queries);
    return tiles;
}

static int registers_of(const struct attention_tiles *tiles, const struct schedule *shape) {
    int weights = shape->repeat ? shape->tile_k / 2 : 0; /* beside the next scores */
    int per_row = tiles->values.block.outer + shape->tile_k + weights;
    return shape->tile_m * per_row / shape->work_group + SPARE_REGISTERS;
}

/* The work-groups that one compute unit holds. */
static int residents_of(const struct target *target, const struct attention_tiles *tiles,
                        const struct schedule *shape) {
    int for_memory = (int)target->tile_bytes / (tiles->bytes + SPARE_BYTES);
    return MAX(MIN(for_memory, UNIT_REGISTERS / shape->work_group / registers_of(tiles, shape)), 1);
}

static void fill_stage(struct code *code, struct attention_tiles *tiles, const char *stage,
                       const char *first_key) {
    attention_tiles_turn(code, tiles, stage);
    tiles->keys.block.first_outer = tiles->values.block.first_depth = first_key;
    tile_fill(code, &tiles->keys);
    tile_fill(code, &tiles->values);
    tiles_end_round(code);
}

static void attend_once(struct code *code, struct attention *attention,
                        struct attention_tiles *tiles) {
    attention_place(code, attention, "group");
    attention_find_keys(code, attention, function_of_swap(code));
    tile_aim(&tiles->queries, attention->batch, "first_query", "0");
    tile_aim(&tiles->keys, attention->batch, NULL, "0");
    tile_aim(&tiles->values, attention->batch, "first_column", NULL);
    struct softmax softmax = softmax_declare(code, attention, tiles->values.block.outer);
    tile_fill(code, &tiles->queries);
    fill_stage(code, tiles, "0", "begin");
    emit(code, "uint reading = 0;\n"
               "#pragma unroll 1\n"
               "for (index first_key = begin; first_key < end; first_key += KEYS) {");
    tiles_await(code, 0);
    emit(code, "if (first_key + KEYS < end) {");
    fill_stage(code, tiles, "(reading ^ STAGE_BYTES)", "first_key + KEYS");
    emit(code, "}");

    attention_tiles_turn(code, tiles, "reading");
    matrix_step(code, &softmax.scores, &tiles->queries, &tiles->keys, false);
    matrix_await(code, &softmax.scores, 0);
    softmax_weigh(code, &softmax);
    softmax_hand_over(code, &softmax);
    matrix_step(code, &softmax.sums, NULL, &tiles->values, true);
    matrix_await(code, &softmax.sums, 0);
    emit(code, "reading ^= STAGE_BYTES;\n}\nasm volatile(\"cp.async.wait_all;\" ::: \"memory\");");
    softmax_finish(code, &softmax);
}

static struct outline write_attention(struct code *code, int phase) {
    if (phase > 0)
        return attention_join_parts(code);
    const struct schedule *schedule = &code->schedule;
    struct attention attention = attention_open(code);
    struct attention_tiles tiles = tiles_of(code->group, schedule);
    code_define(code, "STAGES", schedule->stages);
    code_define(code, "STAGE_BYTES", tiles.stage_bytes);
    tiles_declare(code, tiles.bytes + (schedule->repeat ? LEDGER_BYTES : 0));
    tiles.queries.offset = "STAGES * STAGE_BYTES";
    if (schedule->repeat)
        persistent_attention_write(code, &attention, &tiles,
                                   code->plan->target.compute_units *
                                       residents_of(code->target, &tiles, schedule));
    else
        attend_once(code, &attention, &tiles);
    return attention.outline;
}

static bool has_room(const struct subject *subject, const struct schedule *shape) {
    struct attention_tiles tiles = tiles_of(subject->group, shape);
    if (shape->work_group > subject->target->max_work_group ||
        registers_of(&tiles, shape) > MIN(256, UNIT_REGISTERS / shape->work_group))
        return false;
    if (!shape->repeat)
        return tiles_fit(subject->target, tiles.bytes);
    return tiles_fit(subject->target, tiles.bytes + LEDGER_BYTES) &&
           tiles.queries.block.factor.depth_is_fast && engine_takes(subject, &tiles.keys) &&
           engine_takes(subject, &tiles.values);
}

bool tensor_cores_take_attention(const struct subject *subject) {
    if (!tensor_cores_suit(subject))
        return false;
    struct schedule least = shape_for(subject->group, SHAPE_COUNT - 1);
    return has_room(subject, &least);
}

/* Under a mask, tiles go in pairs. */
static struct schedule with_repeat(const struct subject *subject, struct schedule shape) {
    if (!shape.repeat)
        return shape;
    const struct contraction *sizes = subject->group->anchor->contraction;
    struct attention_tiles tiles = tiles_of(subject->group, &shape);
    attention_bound(subject, &shape);
    double keys = (double)size_estimate(sizes->k) / MAX(shape.parts, 1);
    int residents = residents_of(subject->target, &tiles, &shape);
    double work = keys * shape.tile_m * (tiles.keys.block.depth + tiles.values.block.outer);
    shape.repeat = engine_repeat(attention_tile_count(subject->group, &shape), work * residents,
                                 subject->plan->target.compute_units * residents);
    if (attention_has_margins(subject->group) && shape.repeat > 1)
        shape.repeat += shape.repeat % 2;
    return shape;
}

static bool attention_fits(const struct subject *subject, const struct schedule *schedule) {
    for (size_t i = 0; i < SHAPE_COUNT; i++) {
        struct schedule shape = shape_for(subject->group, i);
        shape.parts = schedule->parts;
        shape = with_repeat(subject, shape);
        if (memcmp(&shape, schedule, sizeof shape) == 0)
            return has_room(subject, &shape) && attention_parts_fit(subject, &shape);
    }
    return false;
}

/* Tall tiles are for queries that fill them, and the engine for keys that keep it busy. */
static bool is_apt(const struct subject *subject, const struct schedule *shape) {
    const struct contraction *sizes = subject->group->anchor->contraction;
    return (shape->tile_m == 64 || size_estimate(sizes->m) > 64) &&
           (!shape->repeat || size_estimate(TIMES(sizes->k, PLUS(sizes->depth, sizes->n))) >=
                                  LEAST_ENGINE_ELEMENTS) &&
           has_room(subject, shape);
}

/* With narrow heads the softmax takes longest, so a compute unit needs more than two warp groups.
 * Three in one work-group are best, unless their tiles hang over many queries or a mask's edge. */
static bool is_usual(const struct subject *subject, const struct schedule *shape) {
    const struct contraction *sizes = subject->group->anchor->contraction;
    if (shape->team == 3)
        return size_estimate(sizes->m) >= 2048 && !attention_has_margins(subject->group);
    return shape->team != 2 || size_estimate(PLUS(sizes->depth, sizes->n)) > NARROW_HEAD;
}

static struct schedule split(const struct subject *subject, struct schedule shape) {
    struct attention_tiles tiles = tiles_of(subject->group, &shape);
    int residents = residents_of(subject->target, &tiles, &shape);
    return with_repeat(subject, attention_split(subject, shape, residents));
}

static struct schedule guess_attention(const struct subject *subject) {
    for (size_t i = 0;; i++) {
        struct schedule shape = shape_for(subject->group, i);
        if (i + 1 == SHAPE_COUNT || (is_apt(subject, &shape) && is_usual(subject, &shape)))
            return split(subject, shape);
    }
}

static struct schedule guess_leg(const struct subject *subject, int items) {
    for (size_t i = 0; i < SHAPE_COUNT; i++) {
        struct schedule shape = shape_for(subject->group, i);
        if (shape.work_group == items && !shape.repeat && is_apt(subject, &shape))
            return split(subject, shape);
    }
    return (struct schedule){0};
}

static void propose_attention(struct candidates *candidates) {
    const struct subject *subject = candidates->subject;
    struct schedule first = candidates->first;
    for (size_t i = 0; i < SHAPE_COUNT - SPARE_SHAPES; i++) {
        struct schedule shape = shape_for(subject->group, i);
        if (is_apt(subject, &shape))
            offer(candidates, split(subject, shape));
    }
    int parts[] = {0, first.parts / 2, MAX(2 * first.parts, 2)};
    for (size_t i = 0; i < sizeof parts / sizeof *parts; i++) {
        first.parts = parts[i];
        offer(candidates, with_repeat(subject, first));
    }
}

const struct kind tensor_core_attention_kind = {.guess = guess_attention,
                                                .guess_leg = guess_leg,
                                                .has_tiles = true,
                                                .fits = attention_fits,
                                                .propose = propose_attention,
                                                .bound = attention_bound,
                                                .write = write_attention};
