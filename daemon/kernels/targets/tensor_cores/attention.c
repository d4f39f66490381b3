/* Attention on tensor cores: its tiles, and two ways through the keys. Schedules with a `repeat`
 * are fed by the copy engine, and the others by the work-items themselves. Values that are too wide
 * for the registers are cut into slices of `tile_n`, each of which works the scores out again. */
#include "daemon/kernels/targets/tensor_cores/copy_engine.h"
#include "daemon/kernels/targets/tensor_cores/softmax.h"

#include <string.h>

#define STEP_DEPTH 16
#define MAX_WIDTH 256
#define SPARE_REGISTERS 36
#define LEAST_ENGINE_KEYS 1024 /* fewer do not pay for their maps */

#define TILES(queries, keys, items, ring, engine)                                                  \
    {                                                                                              \
        .work_group = (items), .lanes = 2, .repeat = (engine), .tile_m = (queries),                \
        .tile_k = (keys), .stages = (ring)                                                         \
    }

/* The default is the first that suits. */
static const struct schedule shapes[] = {
    TILES(128, 128, 256, 3, 1), TILES(192, 128, 384, 3, 1), TILES(128, 64, 256, 3, 1),
    TILES(128, 64, 256, 2, 1),  TILES(64, 64, 128, 3, 1),   TILES(64, 128, 128, 2, 1),
    TILES(64, 64, 128, 2, 0),   TILES(128, 64, 128, 2, 0),  TILES(128, 128, 256, 2, 0),
    TILES(128, 64, 256, 2, 0),  TILES(64, 128, 128, 2, 0),  TILES(192, 128, 384, 2, 0),
    TILES(64, 32, 128, 2, 0),   TILES(64, 16, 128, 2, 0),
};

#define SHAPE_COUNT (sizeof shapes / sizeof *shapes)
#define SPARE_SHAPES 2 /* the last, for a device that has room for no other */

struct tiles {
    struct local_tile queries, keys, values;
    int stage_bytes, bytes;
};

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

static struct tiles tiles_of(const struct group *group, const struct schedule *schedule) {
    const struct contraction *sizes = group->anchor->contraction;
    int depth = in_steps(sizes->depth);
    int width = schedule->tile_n ? schedule->tile_n : in_steps(sizes->n);
    struct tiles tiles = {.queries = tile_of(group, 0, schedule->tile_m, depth),
                          .keys = tile_of(group, 1, schedule->tile_k, depth),
                          .values = tile_of(group, 2, width, schedule->tile_k)};
    tiles.stage_bytes = tile_bytes(&tiles.keys) + tile_bytes(&tiles.values);
    tiles.bytes = schedule->stages * tiles.stage_bytes + tile_bytes(&tiles.queries);
    return tiles;
}

static void turn_to(struct code *code, struct tiles *tiles, const char *stage) {
    tiles->keys.offset = stage;
    tiles->values.offset = PRINT(code, "%s + %d", stage, tile_bytes(&tiles->keys));
}

static void fill_stage(struct code *code, struct tiles *tiles, const char *stage,
                       const char *first_key) {
    turn_to(code, tiles, stage);
    tiles->keys.block.first_outer = tiles->values.block.first_depth = first_key;
    tile_fill(code, &tiles->keys);
    tile_fill(code, &tiles->values);
    tiles_end_round(code);
}

static void attend_in_turn(struct code *code, const struct softmax *softmax, struct tiles *tiles) {
    tile_fill(code, &tiles->queries);
    fill_stage(code, tiles, "0", "begin");
    emit(code, "uint reading = 0;\n"
               "#pragma unroll 1\n"
               "for (index first_key = begin; first_key < end; first_key += KEYS) {");
    tiles_await(code, 0);
    emit(code, "if (first_key + KEYS < end) {");
    fill_stage(code, tiles, "(reading ^ STAGE_BYTES)", "first_key + KEYS");
    emit(code, "}");

    turn_to(code, tiles, "reading");
    matrix_step(code, &softmax->scores, &tiles->queries, &tiles->keys, false);
    matrix_await(code, &softmax->scores, 0);
    softmax_weigh(code, softmax);
    softmax_hand_over(code, softmax);
    matrix_step(code, &softmax->sums, NULL, &tiles->values, true);
    matrix_await(code, &softmax->sums, 0);
    emit(code, "reading ^= STAGE_BYTES;\n}\nasm volatile(\"cp.async.wait_all;\" ::: \"memory\");");
}

/* A stage has the keys from `next` on, and the values of the block before them. */
static void request_stage(struct code *code, struct tiles *tiles) {
    tiles->keys.block.first_outer = "next";
    tiles->values.block.first_depth = "next - KEYS";
    emit(code,
         "signal_expect(signals + stage * 8, (next < end ? %d : 0) + (next > begin ? %d : 0));\n"
         "if (next < end) {",
         tile_bytes(&tiles->keys), tile_bytes(&tiles->values));
    engine_request(code, "group", 0, &tiles->keys, "signals + stage * 8");
    emit(code, "}\nif (next > begin) {");
    engine_request(code, "group", 1, &tiles->values, "signals + stage * 8");
    emit(code, "}");
}

/* The last warp to be done with a stage has it filled again, so no warp waits for another. */
static void leave_stage(struct code *code, struct tiles *tiles) {
    emit(code, "const index next = first_key + STAGES * KEYS;\n"
               "if (lane == 0 && next < end + KEYS &&\n"
               "    atomic_inc(&leavers[stage]) %% (GROUP / 32) == GROUP / 32 - 1) {");
    request_stage(code, tiles);
    emit(code, "}\n"
               "gather_warp();\n"
               "first_key += KEYS;\n"
               "phase ^= stage == STAGES - 1;\n"
               "stage = stage == STAGES - 1 ? 0 : stage + 1;");
}

static void start_engine(struct code *code, struct tiles *tiles) {
    emit(code, "if (warp == 0) {");
    engine_describe(code, "group", &tiles->keys, &tiles->values);
    emit(code, "#pragma unroll 1\n"
               "for (uint stage = 0; stage < STAGES && lane == 0; stage++) {\n"
               "const index next = begin + stage * KEYS;\n"
               "leavers[stage] = 0;\n"
               "signal_start(signals + stage * 8, 1);\n"
               "if (next < end + KEYS) {");
    request_stage(code, tiles);
    emit(code, "}\n}\ngather_warp();\n}");
}

/* The softmax of one block is worked out while the tensor cores add the values of the last. */
static void attend_overlapped(struct code *code, const struct softmax *softmax,
                              struct tiles *tiles) {
    const struct sums *scores = &softmax->scores, *sums = &softmax->sums;
    const char *await_stage = "signal_await(signals + stage * 8, phase);";
    turn_to(code, tiles, "stage * STAGE_BYTES");
    emit(code, "local uint *leavers = (local uint *)(tiles + (signals - base) + STAGES * 8);\n"
               "if (begin < end) {");
    tile_fill(code, &tiles->queries);
    tiles_end_round(code);
    start_engine(code, tiles);
    emit(code, "}");
    tiles_await(code, 0);

    emit(code, "if (begin < end) {\nindex first_key = begin;\nuint stage = 0, phase = 0;\n%s",
         await_stage);
    matrix_step(code, scores, &tiles->queries, &tiles->keys, false);
    matrix_await(code, scores, 0);
    softmax_weigh(code, softmax);
    softmax_hand_over(code, softmax);
    leave_stage(code, tiles);

    emit(code, "#pragma unroll 1\nwhile (first_key < end) {\n%s", await_stage);
    matrix_step(code, scores, &tiles->queries, &tiles->keys, false);
    matrix_step(code, sums, NULL, &tiles->values, true);
    matrix_await(code, scores, 1);
    sums_settle(code, scores);
    softmax_weigh(code, softmax);
    sums_settle(code, scores);
    matrix_await(code, sums, 0);
    sums_settle(code, scores);
    softmax_hand_over(code, softmax);
    leave_stage(code, tiles);
    emit(code, "}\n%s", await_stage);

    matrix_step(code, sums, NULL, &tiles->values, true);
    matrix_await(code, sums, 0);
    emit(code, "}");
}

static struct outline write_attention(struct code *code, int phase) {
    if (phase > 0)
        return attention_join_parts(code);
    const struct schedule *schedule = &code->schedule;
    struct attention attention = attention_declare(code, function_of_swap(code));
    struct tiles tiles = tiles_of(code->group, schedule);
    code_define(code, "STAGES", schedule->stages);
    code_define(code, "STAGE_BYTES", tiles.stage_bytes);
    tiles_declare(code, tiles.bytes + (schedule->repeat ? ENGINE_BYTES : 0));
    tiles.queries.offset = "STAGES * STAGE_BYTES";
    tile_aim(&tiles.queries, attention.batch, "first_query", "0");
    tile_aim(&tiles.keys, attention.batch, NULL, "0");
    tile_aim(&tiles.values, attention.batch, "first_column", NULL);

    struct softmax softmax = softmax_declare(code, &attention, tiles.values.block.outer);
    if (schedule->repeat) {
        engine_declare(code, tiles.bytes);
        engine_reserve_maps(code, attention.outline.work_groups, &attention.outline);
        attend_overlapped(code, &softmax, &tiles);
    } else {
        attend_in_turn(code, &softmax, &tiles);
    }
    softmax_finish(code, &softmax);
    return attention.outline;
}

static bool has_room(const struct subject *subject, const struct schedule *shape) {
    struct tiles tiles = tiles_of(subject->group, shape);
    int per_row =
        tiles.values.block.outer + shape->tile_k + (shape->repeat ? shape->tile_k / 2 : 0);
    int registers = shape->tile_m * per_row / shape->work_group + SPARE_REGISTERS;
    if (shape->work_group > subject->target->max_work_group ||
        registers > MIN(256, (64 << 10) / shape->work_group))
        return false;
    if (!shape->repeat)
        return tiles_fit(subject->target, tiles.bytes);
    return tiles_fit(subject->target, tiles.bytes + ENGINE_BYTES) &&
           engine_takes(subject, &tiles.keys) && engine_takes(subject, &tiles.values);
}

bool tensor_cores_take_attention(const struct subject *subject) {
    if (!tensor_cores_suit(subject))
        return false;
    struct schedule least = shape_for(subject->group, SHAPE_COUNT - 1);
    return has_room(subject, &least);
}

static bool attention_fits(const struct subject *subject, const struct schedule *schedule) {
    for (size_t i = 0; i < SHAPE_COUNT; i++) {
        struct schedule shape = shape_for(subject->group, i);
        shape.parts = schedule->parts;
        if (memcmp(&shape, schedule, sizeof shape) == 0)
            return has_room(subject, &shape) && attention_parts_fit(subject, &shape);
    }
    return false;
}

/* Tall tiles are for queries that fill them, and the engine for keys that keep it busy. */
static bool is_apt(const struct subject *subject, const struct schedule *shape) {
    const struct contraction *sizes = subject->group->anchor->contraction;
    return (shape->tile_m == 64 || size_estimate(sizes->m) > 64) &&
           (!shape->repeat || size_estimate(sizes->k) >= LEAST_ENGINE_KEYS) &&
           has_room(subject, shape);
}

/* With as many parts as run at once, for the local memory that each takes. */
static struct schedule split(const struct subject *subject, struct schedule shape) {
    size_t each = subject->target->tile_bytes / (size_t)tiles_of(subject->group, &shape).bytes;
    return attention_split(subject, shape, (int)CLAMP(each, 1, 512U / shape.work_group));
}

static struct schedule guess_attention(const struct subject *subject) {
    for (size_t i = 0;; i++) {
        struct schedule shape = shape_for(subject->group, i);
        if (i + 1 == SHAPE_COUNT || is_apt(subject, &shape))
            return split(subject, shape);
    }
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
        offer(candidates, first);
    }
}

const struct kind tensor_core_attention_kind = {.guess = guess_attention,
                                                .fits = attention_fits,
                                                .propose = propose_attention,
                                                .bound = attention_bound,
                                                .write = write_attention};
