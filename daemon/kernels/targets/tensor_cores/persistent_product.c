#include "daemon/kernels/targets/tensor_cores/persistent_product.h"

#include "daemon/kernels/kinds/product/product.h"
#include "daemon/kernels/targets/tensor_cores/engine_windows.h"
#include "daemon/kernels/targets/tensor_cores/product_time.h"

#include <math.h>
#include <string.h>

#define WARPS 8  /* that multiply */
#define STRIP 64 /* columns that a warp finishes at a time */
#define STRIP_BYTES (16 * STRIP * (int)sizeof(float))
#define SIGNAL_BYTES 256
#define MAX_DEPTH 16384 /* a longer sum is split, for its accuracy */
#define PROMISING 1.25  /* times the default's estimate */
#define MAX_WEIGHT 128  /* of the pointwise work, which is unrolled */

/* If `team` is 2, each warp group takes every other tile, and finishes it while the other
 * multiplies. */
#define TILES(m, n, teams, ring)                                                                   \
    {                                                                                              \
        .work_group = (WARPS + 1) * WARP, .lanes = 8, .team = (teams), .parts = 1, .tile_m = (m),  \
        .tile_n = (n), .tile_k = 64, .stages = (ring)                                              \
    }

/* Classes of sizes prefer the first. */
static const struct schedule shapes[] = {
    TILES(128, 128, 2, 6), TILES(64, 128, 2, 8),  TILES(128, 128, 1, 6), TILES(128, 64, 1, 8),
    TILES(128, 64, 2, 8),  TILES(128, 256, 1, 4), TILES(256, 128, 1, 4), TILES(128, 96, 2, 6),
    TILES(128, 160, 1, 5), TILES(128, 192, 1, 4), TILES(256, 64, 2, 4),  TILES(256, 32, 2, 5)};

#define SHAPE_COUNT (sizeof shapes / sizeof *shapes)

static struct tile_ring ring_of(const struct group *group, const struct schedule *schedule) {
    struct tile_ring ring = {.left = tile_of(group, 0, schedule->tile_m, schedule->tile_k),
                             .right = tile_of(group, 1, schedule->tile_n, schedule->tile_k)};
    ring.stage_bytes = tile_bytes(&ring.left) + tile_bytes(&ring.right);
    ring.bytes = schedule->stages * ring.stage_bytes + WARPS * STRIP_BYTES;
    return ring;
}

static const char next_stage[] = "phase ^= stage == STAGES - 1;\n"
                                 "stage = stage == STAGES - 1 ? 0 : stage + 1;";

static bool has_windows(const struct group *group) {
    return group->anchor->contraction->windows;
}

/* Tiles of the same two matrices share their maps. */
static void request_tiles(struct code *code, const struct tile_ring *ring) {
    const char *signal = "filled + stage * 8";
    int loops = 1;
    emit(code, "if (described != number - work + sheet) {\n"
               "described = number - work + sheet;\n"
               "pair = number;");
    if (has_windows(code->group)) {
        windows_describe(code, "pair", "drafts", ring);
        emit(code, "}");
        loops = windows_open_steps(code);
    } else {
        engine_describe(code, "pair", "drafts", &ring->left, &ring->right);
        emit(code, "}\n#pragma unroll 1\nfor (index at = 0; at < k; at += TILE_K) {");
    }
    emit(code,
         "signal_await(emptied + stage * 8, phase ^ 1);\n"
         "if (lane == 0) {\n"
         "signal_expect(%s, STAGE_BYTES);",
         signal);
    if (has_windows(code->group)) {
        windows_request(code, "pair", ring, signal);
    } else {
        engine_request(code, "pair", 0, &ring->left, signal);
        engine_request(code, "pair", 1, &ring->right, signal);
    }
    emit(code, "}\ngather_warp();\n%s", next_stage);
    while (loops-- > 0)
        emit(code, "}");
}

/* A step is left running while the next starts, so a stage is given back one turn late. */
static void multiply_tiles(struct code *code, const struct tile_ring *ring,
                           const struct sums *sums) {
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
         "} while ((at += TILE_K) < covered);",
         next_stage);
    if (code->schedule.team > 1)
        emit(code, "if (lane == 0)\n    signal_arrive(batons + (turn + 1) %% 2 * 8);");
    matrix_await(code, sums, 0);
    emit(code, "if (lane == 0)\n    signal_arrive(emptied + last_stage * 8);");
}

/* A warp turns its sums through a strip of its own, so that the pointwise work has whole lines. */
static void finish_tile(struct code *code, const struct product *product, const struct sums *sums) {
    int lanes = product_lanes(code, 8);
    code_define(code, "LANES", lanes);
    code_define(code, "STRIPS", divide_up(code->schedule.tile_n, STRIP));
    code_add_function(code, "uint in_strip(uint row, uint column) {\n"
                            "return row * 64 + (column ^ row % 4 * 8 ^ column / 32 * 4);\n"
                            "}");
    emit(code,
         "local float *strip = (local float *)(tiles + STAGES * STAGE_BYTES + warp * %d);\n"
         "#pragma unroll\n"
         "for (int piece = 0; piece < %d * STRIPS; piece++) {\n"
         "const int own_band = piece / STRIPS, edge = piece %% STRIPS * 64;\n"
         "gather_warp();\n"
         "#pragma unroll\n"
         "for (int i = 0; i < 16; i++) {\n"
         "if (edge + i * 4 >= TILE_N)\n    continue;\n"
         "const float *own = &sums[own_band][edge / 8 + i / 2][i %% 2 * 2];\n"
         "*(local float2 *)(strip + in_strip(i %% 2 * 8 + lane / 4, i / 2 * 8 + lane %% 4 * 2)) =\n"
         "    (float2)(own[0], own[1]);\n"
         "}\n"
         "gather_warp();\n"
         "#pragma unroll 4\n"
         "for (int pass = 0; pass < 32 / LANES; pass++) {\n"
         "const uint slot = pass * 32 + lane, %s;\n"
         "const int down = %s + own_band * %d + line;\n"
         "const index across = edge + spot_in_line < TILE_N ? edge + spot_in_line : n - first_n;",
         STRIP_BYTES, sums->bands,
         product_is_turned(code) ? "line = slot % 16, spot_in_line = slot / 16 * LANES"
                                 : "line = slot * LANES / 64, spot_in_line = slot * LANES % 64",
         sums->top, sums->band_stride);
    const char *parts[2];
    for (int i = 0; i < divide_up(lanes, 4); i++)
        parts[i] = PRINT(code, "*(local %s *)(strip + in_strip(line, spot_in_line + %d))",
                         type_name(code, GPUFUSE_F32, MIN(lanes, 4)), 4 * i);
    const char *type = type_name(code, GPUFUSE_F32, lanes);
    const char *row = has_windows(code->group) ? windows_row(code, "down") : "down";
    product_finish(code, product, row, "across",
                   value_define(code, GPUFUSE_F32, lanes, "%s",
                                vector_text(code, type, parts, (int)divide_up(lanes, 4))));
    emit(code, "}\n}");
}

/* A signal's phases cannot be told apart from further off, so a warp group looks at the ring only
 * once the other has handed it the baton. Leaves a scope open, as for the tile's owner. */
static struct sums await_turn(struct code *code) {
    const struct schedule *schedule = &code->schedule;
    emit(code, "} else if (turn %% 2 != warp / 4) {\n"
               "stage += (covered + TILE_K - 1) / TILE_K;\n"
               "phase ^= stage / STAGES %% 2;\n"
               "stage %%= STAGES;\n"
               "} else {\n"
               "if (turn > 0)\n"
               "    signal_await(batons + turn %% 2 * 8, (turn - 1) / 2 %% 2);");
    return (struct sums){.name = "sums",
                         .bands = schedule->tile_m / 64,
                         .columns = schedule->tile_n,
                         .band_stride = 64,
                         .top = "warp % 4 * 16",
                         .edge = "0"};
}

struct outline persistent_product_write(struct code *code) {
    const struct schedule *schedule = &code->schedule;
    struct tile_ring ring = ring_of(code->group, schedule);
    struct outline outline = {0};
    code_define(code, "STAGES", schedule->stages);
    code_define(code, "STAGE_BYTES", ring.stage_bytes);
    emit_work_item(code);
    tiles_declare(code, ring.bytes + DRAFT_BYTES + SIGNAL_BYTES);
    struct size rows = engine_rows(code->group, schedule);
    code_declare_size(code, "covered", engine_depth(code->group));
    engine_declare(code, product_tiles_over(code->group, schedule, rows),
                   code->plan->target.compute_units, 1, &outline);
    emit(code,
         "const uint drafts = base + %d, filled = drafts + %d, emptied = filled + STAGES * 8;\n"
         "const uint batons = emptied + STAGES * 8;\n"
         "if (item < STAGES) {\n"
         "signal_start(filled + item * 8, 1);\n"
         "signal_start(emptied + item * 8, %d);\n"
         "signal_start(batons + item * 8, 4);\n"
         "}\n"
         "barrier(CLK_LOCAL_MEM_FENCE);\n"
         "uint stage = 0, phase = 0;\n"
         "index pair, described = -1;\n"
         "#pragma unroll 1\n"
         "for (int turn = 0; turn < turns; turn++) {\n"
         "const index number = TILE_OF(turn);",
         ring.bytes, DRAFT_BYTES, WARPS / schedule->team);
    struct product product = product_declare_tile(code, "number", rows, 1);
    if (has_windows(code->group))
        windows_place(code);
    tile_aim(&ring.left, product.left.batch, "first_m", "at");
    tile_aim(&ring.right, product.left.batch, "first_n", "at");
    ring.left.offset = "stage * STAGE_BYTES";
    ring.right.offset = PRINT(code, "stage * STAGE_BYTES + %d", tile_bytes(&ring.left));

    emit(code, "if (warp == %d) {", WARPS);
    request_tiles(code, &ring);
    if (schedule->team == 1)
        emit(code, "} else {");
    struct sums sums = schedule->team > 1
                           ? await_turn(code)
                           : sums_share(code, "sums", schedule->tile_m, schedule->tile_n, 1);
    sums_declare(code, &sums);
    multiply_tiles(code, &ring, &sums);
    finish_tile(code, &product, &sums);
    emit(code, "}\n}");
    return outline;
}

static struct schedule with_repeat(const struct subject *subject, struct schedule shape) {
    const struct group *group = subject->group;
    double depth = (double)size_estimate(engine_depth(group));
    shape.repeat =
        engine_repeat(product_tiles_over(group, &shape, engine_rows(group, &shape)),
                      depth * shape.tile_m * shape.tile_n, subject->plan->target.compute_units);
    return shape;
}

static bool suits(const struct subject *subject, const struct schedule *shape) {
    const struct group *group = subject->group;
    struct tile_ring ring = ring_of(group, shape);
    return shape->work_group <= subject->target->max_work_group && group->weight <= MAX_WEIGHT &&
           size_estimate(group->anchor->contraction->k) <= MAX_DEPTH &&
           tiles_fit(subject->target, ring.bytes + DRAFT_BYTES + SIGNAL_BYTES) &&
           (shape->tile_n % PANEL == 0 || ring.right.block.factor.depth_is_fast) &&
           (has_windows(group)
                ? engine_takes_windows(subject, &ring)
                : engine_takes(subject, &ring.left) && engine_takes(subject, &ring.right));
}

bool persistent_product_fits(const struct subject *subject, const struct schedule *schedule) {
    for (size_t i = 0; i < SHAPE_COUNT; i++) {
        struct schedule shape = shapes[i];
        shape.repeat = schedule->repeat;
        if (memcmp(schedule, &shape, sizeof shape) == 0)
            return suits(subject, &shape) && with_repeat(subject, shape).repeat == shape.repeat;
    }
    return false;
}

/* A device of one compute unit, which is the self-test's, takes the engine wherever it can. */
void persistent_product_prefer(const struct subject *subject, struct schedule *schedule) {
    bool is_lone = subject->plan->target.compute_units == 1;
    double least = is_lone ? INFINITY : wgmma_product_cycles(subject, schedule);
    for (size_t i = 0; i < SHAPE_COUNT; i++) {
        if (!suits(subject, &shapes[i]))
            continue;
        struct schedule shape = with_repeat(subject, shapes[i]);
        double cycles = wgmma_product_cycles(subject, &shape) * product_rarity(subject, i == 0);
        if (cycles < least) {
            *schedule = shape;
            least = cycles;
        }
    }
}

void persistent_product_propose(struct candidates *candidates) {
    const struct subject *subject = candidates->subject;
    for (size_t i = 0; i < SHAPE_COUNT; i++) {
        if (!suits(subject, &shapes[i]))
            continue;
        struct schedule shape = with_repeat(subject, shapes[i]);
        if (wgmma_product_cycles(subject, &shape) <
            PROMISING * wgmma_product_cycles(subject, &candidates->first))
            offer(candidates, shape);
    }
}
