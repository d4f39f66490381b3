#include "daemon/kernels/targets/tensor_cores/persistent_product.h"

#include "daemon/kernels/kinds/product/product.h"
#include "daemon/kernels/targets/tensor_cores/copy_engine.h"

#include <string.h>

#define WARPS 8  /* that multiply */
#define STRIP 64 /* columns that a warp finishes at a time */
#define STRIP_BYTES (16 * STRIP * (int)sizeof(float))
#define MAX_WORK (INT64_C(1) << 30) /* products in one work-group */
#define MAX_DEPTH 16384             /* a longer sum is split, for its accuracy */
#define MAX_WEIGHT 128              /* of the pointwise work, which is unrolled */

#define TILES(m, n, ring)                                                                          \
    {                                                                                              \
        .work_group = (WARPS + 1) * WARP, .lanes = 8, .team = 1, .parts = 1, .tile_m = (m),        \
        .tile_n = (n), .tile_k = 64, .stages = (ring)                                              \
    }

static const struct schedule shapes[] = {TILES(128, 256, 4), TILES(256, 128, 4),
                                         TILES(128, 128, 6)};

#define SHAPE_COUNT (sizeof shapes / sizeof *shapes)

struct ring {
    struct local_tile left, right;
    int stage_bytes, bytes;
};

static struct ring ring_of(const struct group *group, const struct schedule *schedule) {
    struct ring ring = {.left = tile_of(group, 0, schedule->tile_m, schedule->tile_k),
                        .right = tile_of(group, 1, schedule->tile_n, schedule->tile_k)};
    ring.stage_bytes = tile_bytes(&ring.left) + tile_bytes(&ring.right);
    ring.bytes = schedule->stages * ring.stage_bytes + WARPS * STRIP_BYTES;
    return ring;
}

static const char next_stage[] = "phase ^= stage == STAGES - 1;\n"
                                 "stage = stage == STAGES - 1 ? 0 : stage + 1;";

static void request_tiles(struct code *code, const struct ring *ring) {
    engine_describe(code, "number", &ring->left, &ring->right);
    emit(code, "#pragma unroll 1\n"
               "for (index at = 0; at < k && lane == 0; at += TILE_K) {\n"
               "signal_await(emptied + stage * 8, phase ^ 1);\n"
               "signal_expect(filled + stage * 8, STAGE_BYTES);");
    engine_request(code, "number", 0, &ring->left, "filled + stage * 8");
    engine_request(code, "number", 1, &ring->right, "filled + stage * 8");
    emit(code, "%s\n}\ngather_warp();", next_stage);
}

/* A step is left running while the next starts, so a stage is given back one turn late. */
static void multiply_tiles(struct code *code, const struct ring *ring, const struct sums *sums) {
    emit(code, "uint last_stage;\n"
               "index at = 0;\n"
               "#pragma unroll 1\n"
               "do {\n"
               "signal_await(filled + stage * 8, phase);");
    matrix_step(code, sums, &ring->left, &ring->right, true);
    matrix_await(code, sums, 1);
    emit(code,
         "if (at > 0 && lane == 0)\n"
         "    signal_arrive(emptied + last_stage * 8);\n"
         "last_stage = stage;\n"
         "%s\n"
         "} while ((at += TILE_K) < k);",
         next_stage);
    matrix_await(code, sums, 0);
    emit(code, "if (lane == 0)\n    signal_arrive(emptied + last_stage * 8);");
}

/* A warp turns its sums through a strip of its own, so that the pointwise work has whole lines. */
static void finish_tile(struct code *code, const struct product *product, const struct sums *sums) {
    int lanes = product_lanes(code, 8);
    code_define(code, "LANES", lanes);
    code_add_function(code, "uint in_strip(uint row, uint column) {\n"
                            "return row * 64 + (column ^ row % 4 * 8 ^ column / 32 * 4);\n"
                            "}");
    emit(code,
         "local float *strip = (local float *)(tiles + STAGES * STAGE_BYTES + warp * %d);\n"
         "#pragma unroll\n"
         "for (int piece = 0; piece < %d * TILE_N / 64; piece++) {\n"
         "const int own_band = piece / (TILE_N / 64), edge = piece %% (TILE_N / 64) * 64;\n"
         "gather_warp();\n"
         "#pragma unroll\n"
         "for (int i = 0; i < 16; i++) {\n"
         "const float *own = &sums[own_band][edge / 8 + i / 2][i %% 2 * 2];\n"
         "*(local float2 *)(strip + in_strip(i %% 2 * 8 + lane / 4, i / 2 * 8 + lane %% 4 * 2)) =\n"
         "    (float2)(own[0], own[1]);\n"
         "}\n"
         "gather_warp();\n"
         "#pragma unroll 4\n"
         "for (int pass = 0; pass < 32 / LANES; pass++) {\n"
         "const uint slot = (pass * 32 + lane) * LANES;\n"
         "const int down = %s + own_band * %d + slot / 64, across = edge + slot %% 64;",
         STRIP_BYTES, sums->bands, sums->top, sums->band_stride);
    const char *parts[2];
    for (int i = 0; i < divide_up(lanes, 4); i++)
        parts[i] = PRINT(code, "*(local %s *)(strip + in_strip(slot / 64, slot %% 64 + %d))",
                         type_name(code, GPUFUSE_F32, MIN(lanes, 4)), 4 * i);
    const char *type = type_name(code, GPUFUSE_F32, lanes);
    product_finish(code, product, "down", "across",
                   value_define(code, GPUFUSE_F32, lanes, "%s",
                                vector_text(code, type, parts, (int)divide_up(lanes, 4))));
    emit(code, "}\n}");
}

/* Work-groups that run together take neighbouring tiles, which share their factors. */
struct outline persistent_product_write(struct code *code) {
    const struct schedule *schedule = &code->schedule;
    struct ring ring = ring_of(code->group, schedule);
    struct size tiles = product_tile_count(code->group, schedule);
    int units = code->target->compute_units;
    struct outline outline = {
        .work_groups = LESSER(tiles, TIMES(OVER_UP(tiles, units * schedule->repeat), units))};
    code_define(code, "STAGES", schedule->stages);
    code_define(code, "STAGE_BYTES", ring.stage_bytes);
    code_define(code, "UNITS", units);
    code_declare_size(code, "repeat", schedule->repeat);
    code_declare_size(code, "tile_count", tiles);
    emit_work_item(code);
    tiles_declare(code, ring.bytes + ENGINE_BYTES);
    engine_declare(code, ring.bytes);
    engine_reserve_maps(code, tiles, &outline);
    emit(code,
         "const uint filled = signals, emptied = signals + STAGES * 8;\n"
         "if (item < STAGES) {\n"
         "signal_start(filled + item * 8, 1);\n"
         "signal_start(emptied + item * 8, %d);\n"
         "}\n"
         "barrier(CLK_LOCAL_MEM_FENCE);\n"
         "uint stage = 0, phase = 0;\n"
         "const index first_tile = group / UNITS * repeat * UNITS + group %% UNITS;\n"
         "const index end_tile = min(first_tile + repeat * UNITS, tile_count);\n"
         "#pragma unroll 1\n"
         "for (index number = first_tile; number < end_tile; number += UNITS) {",
         WARPS);
    struct product product = product_declare_tile(code, "number", 1);
    tile_aim(&ring.left, product.left.batch, "first_m", "at");
    tile_aim(&ring.right, product.left.batch, "first_n", "at");
    ring.left.offset = "stage * STAGE_BYTES";
    ring.right.offset = PRINT(code, "stage * STAGE_BYTES + %d", tile_bytes(&ring.left));

    emit(code, "if (warp == %d) {", WARPS);
    request_tiles(code, &ring);
    emit(code, "} else {");
    struct sums sums = sums_share(code, "sums", schedule->tile_m, schedule->tile_n, 1);
    sums_declare(code, &sums);
    multiply_tiles(code, &ring, &sums);
    finish_tile(code, &product, &sums);
    emit(code, "}\n}");
    return outline;
}

/* The shape, with as many tiles as leave the fewest waves of bounded work-groups. */
static struct schedule with_repeat(const struct subject *subject, struct schedule shape) {
    int64_t waves = divide_up(size_estimate(product_tile_count(subject->group, &shape)),
                              subject->target->compute_units);
    int64_t depth = MAX(size_estimate(subject->group->anchor->contraction->k), 1024);
    int64_t most = MAX(MAX_WORK / shape.tile_m / shape.tile_n / depth, 1);
    shape.repeat = (int)divide_up(waves, divide_up(waves, most));
    return shape;
}

static bool suits(const struct subject *subject, const struct schedule *shape) {
    const struct group *group = subject->group;
    struct ring ring = ring_of(group, shape);
    return shape->work_group <= subject->target->max_work_group && group->weight <= MAX_WEIGHT &&
           size_estimate(group->anchor->contraction->k) <= MAX_DEPTH &&
           tiles_fit(subject->target, ring.bytes + ENGINE_BYTES) &&
           engine_takes(subject, &ring.left) && engine_takes(subject, &ring.right);
}

bool persistent_product_fits(const struct subject *subject, const struct schedule *schedule) {
    for (size_t i = 0; i < SHAPE_COUNT; i++) {
        struct schedule shape = with_repeat(subject, shapes[i]);
        if (memcmp(schedule, &shape, sizeof shape) == 0)
            return suits(subject, &shape);
    }
    return false;
}

void persistent_product_prefer(const struct subject *subject, struct schedule *schedule) {
    for (size_t i = 0; i < SHAPE_COUNT; i++)
        if (schedule->parts == 1 && schedule->tile_m == shapes[i].tile_m &&
            schedule->tile_n == shapes[i].tile_n && suits(subject, &shapes[i]))
            *schedule = with_repeat(subject, shapes[i]);
}

void persistent_product_propose(struct candidates *candidates) {
    const struct subject *subject = candidates->subject;
    for (size_t i = 0; i < SHAPE_COUNT; i++)
        if (2 * size_estimate(product_tile_count(subject->group, &shapes[i])) >=
            subject->target->compute_units)
            offer(candidates, with_repeat(subject, shapes[i]));
}
