#include "daemon/kernels/targets/tensor_cores/persistent_product.h"

#include "daemon/kernels/kinds/product/product.h"
#include "daemon/kernels/targets/tensor_cores/engine_windows.h"
#include "daemon/kernels/targets/tensor_cores/hopper.h"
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

/* Registers are given out by warp groups. So the warp that copies has one, whose other warps leave
 * at once, and which hands most of its registers to those that multiply. All start with
 * 168, and the sum must stay the same. */
#define COPIER_REGISTERS 56
#define MULTIPLIER_REGISTERS 224
#define MEET "asm volatile(\"bar.sync 1, 288;\" ::: \"memory\");" /* the nine warps that stay */

/* If `team` is 2, each warp group takes every other tile, and finishes it while the other
 * multiplies. */
#define TILES(m, n, teams, ring)                                                                   \
    {                                                                                              \
        .work_group = (WARPS + 4) * WARP, .lanes = 8, .team = (teams), .parts = 1, .tile_m = (m),  \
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
static void describe_factors(struct code *code, const struct tile_ring *ring) {
    emit(code, "if (described != number - work + sheet) {\n"
               "described = number - work + sheet;\n"
               "pair = number;");
    if (has_windows(code->group))
        windows_describe(code, "pair", "drafts", ring);
    else
        engine_describe(code, "pair", "drafts", &ring->left, &ring->right);
    emit(code, "}");
}

static void request_tiles(struct code *code, const struct tile_ring *ring) {
    const char *signal = "filled + stage * 8";
    int loops = 1;
    if (has_windows(code->group))
        loops = windows_open_steps(code);
    else
        emit(code, "#pragma unroll 1\nfor (index at = 0; at < k; at += TILE_K) {");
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

/* Neither the matrix step's pairs nor vectors along or down the lines meet in a bank. */
static const char in_strip[] = //
    "uint in_strip(uint row, uint column) {\n"
    "return row * 64 + (column ^ row % 4 * 8 ^ (row ^ row / 4 ^ column / 32) % 2 * 4);\n"
    "}";

static const char fill_strip[] = //
    "gather_warp();\n"
    "#pragma unroll\n"
    "for (int i = 0; i < width / 4; i++) {\n"
    "const float *own = &sums[own_band][edge / 8 + i / 2][i % 2 * 2];\n"
    "*(local float2 *)(strip + in_strip(i % 2 * 8 + lane / 4, i / 2 * 8 + lane % 4 * 2)) =\n"
    "    (float2)(own[0], own[1]);\n"
    "}\n"
    "gather_warp();";

/* The work-item's vector in pass `pass + i` over the strip. */
static struct tile_vector read_strip(struct code *code, const struct sums *sums, int lanes, int i) {
    const char *slot = PRINT(code, "((pass + %d) * 32 + lane)", i);
    const char *place =
        product_is_turned(code)
            ? "line${i} = ${slot} % 16, spot${i} = ${slot} / 16 * LANES"
            : "line${i} = ${slot} * LANES / width, spot${i} = ${slot} * LANES % width";
    emit(code, "const int %s;", FILL(code, place, "i", NUMBER(code, i), "slot", slot));
    const char *parts[2];
    for (int j = 0; j < divide_up(lanes, 4); j++)
        parts[j] = PRINT(code, "*(local %s *)(strip + in_strip(line%d, spot%d + %d))",
                         type_name(code, GPUFUSE_F32, MIN(lanes, 4)), i, i, 4 * j);
    const char *whole =
        vector_text(code, type_name(code, GPUFUSE_F32, lanes), parts, (int)divide_up(lanes, 4));
    const char *row =
        PRINT(code, "(int)(%s) + own_band * %d + line%d", sums->top, sums->band_stride, i);
    return (struct tile_vector){.row = has_windows(code->group) ? windows_row(code, row) : row,
                                .column = PRINT(code, "edge + spot%d", i),
                                .sums = value_define(code, GPUFUSE_F32, lanes, "%s", whole)};
}

/* In each band, so many strips of that width from column `first` on. */
static void finish_strips(struct code *code, const struct product *product, const struct sums *sums,
                          int first, int strips, int width) {
    int lanes = product_lanes(code, 8), passes = width / 2 / lanes;
    int count = product_vectors_at_once(code, lanes, passes);
    emit(code,
         "#pragma unroll\n"
         "for (int piece = 0; piece < %d; piece++) {\n"
         "const uint width = %d;\n"
         "const int own_band = piece / %d, edge = %d + piece %% %d * width;\n"
         "%s\n"
         "#pragma unroll 1\n"
         "for (int pass = 0; pass < %d; pass += %d) {",
         sums->bands * strips, width, strips, first, strips, fill_strip, passes, count);
    struct tile_vector vectors[MAX_TILE_VECTORS];
    for (int i = 0; i < count; i++)
        vectors[i] = read_strip(code, sums, lanes, i);
    product_finish(code, product, vectors, count);
    emit(code, "}\n}");
}

/* A warp turns its sums through a strip of its own, so that the pointwise work has whole lines. */
static void finish_tile(struct code *code, const struct product *product, const struct sums *sums) {
    int strips = code->schedule.tile_n / STRIP, rest = code->schedule.tile_n % STRIP;
    code_define(code, "LANES", product_lanes(code, 8));
    code_add_function(code, in_strip);
    emit(code, "local float *strip = (local float *)(tiles + STAGES * STAGE_BYTES + warp * %d);",
         STRIP_BYTES);
    if (strips > 0)
        finish_strips(code, product, sums, 0, strips, STRIP);
    if (rest > 0)
        finish_strips(code, product, sums, strips * STRIP, 1, rest);
}

/* A signal's phases cannot be told apart from further off, so a warp group looks at the ring only
 * once the other has handed it the baton. */
static const char await_baton[] = //
    "if (turn % 2 != warp / 4) {\n"
    "stage += (covered + TILE_K - 1) / TILE_K;\n"
    "phase ^= stage / STAGES % 2;\n"
    "stage %= STAGES;\n"
    "continue;\n"
    "}\n"
    "if (turn > 0)\n"
    "    signal_await(batons + turn % 2 * 8, (turn - 1) / 2 % 2);";

/* Opens a role's loop over the work-group's tiles. */
static struct product open_turns(struct code *code) {
    emit(code, "#pragma unroll 1\n"
               "for (int turn = 0; turn < turns; turn++) {\n"
               "const index number = TILE_OF(turn);");
    struct product product =
        product_place_tile(code, "number", engine_rows(code->group, &code->schedule), 1);
    if (has_windows(code->group))
        windows_place(code);
    return product;
}

static void keep_registers(struct code *code, const char *change, int count) {
    emit(code, "asm volatile(\"" HOPPER_MARKER "setmaxnreg.%s.sync.aligned.u32 %d;\");", change,
         count);
}

static void write_multipliers(struct code *code, const struct tile_ring *ring) {
    const struct schedule *schedule = &code->schedule;
    keep_registers(code, "inc", MULTIPLIER_REGISTERS);
    emit(code,
         "if (warp < STAGES && lane == 0) {\n"
         "signal_start(filled + warp * 8, 1);\n"
         "signal_start(emptied + warp * 8, %d);\n"
         "signal_start(batons + warp * 8, 4);\n" PUBLISH "\n"
         "}\n" MEET,
         WARPS / schedule->team);
    struct product product = open_turns(code);
    int warps = WARPS / schedule->team; /* that share a tile */
    struct sums sums = {.name = "sums",
                        .bands = schedule->tile_m / 16 / warps,
                        .columns = schedule->tile_n,
                        .band_stride = 16 * warps,
                        .top = PRINT(code, "warp %% %d * 16", warps),
                        .edge = "0"};
    if (schedule->team > 1)
        emit(code, "%s", await_baton);
    sums_declare(code, &sums);
    multiply_tiles(code, ring, &sums);
    finish_tile(code, &product, &sums);
    emit(code, "}");
}

/* It writes its first maps while the others start the signals. */
static void write_copier(struct code *code, struct tile_ring *ring) {
    keep_registers(code, "dec", COPIER_REGISTERS);
    emit(code, "if (warp > %d)\n    return;\nindex pair, described = -1;", WARPS);
    struct product product = open_turns(code);
    product_choose_weights(code);
    tile_aim(&ring->left, product.left.batch, "first_m", "at");
    tile_aim(&ring->right, product.left.batch, "first_n", "at");
    describe_factors(code, ring);
    emit(code, "if (turn == 0)\n    " MEET);
    request_tiles(code, ring);
    emit(code, "}");
}

struct outline persistent_product_write(struct code *code) {
    const struct schedule *schedule = &code->schedule;
    struct tile_ring ring = ring_of(code->group, schedule);
    struct outline outline = {0};
    ring.left.offset = "stage * STAGE_BYTES";
    ring.right.offset = PRINT(code, "stage * STAGE_BYTES + %d", tile_bytes(&ring.left));
    product_define_tile(code);
    code_define(code, "STAGES", schedule->stages);
    code_define(code, "STAGE_BYTES", ring.stage_bytes);
    emit_work_item(code);
    tiles_declare(code, ring.bytes + DRAFT_BYTES + SIGNAL_BYTES);
    code_declare_size(code, "covered", engine_depth(code->group));
    engine_declare(code,
                   product_tiles_over(code->group, schedule, engine_rows(code->group, schedule)),
                   code->plan->target.compute_units, 1, &outline);
    emit(code,
         "const uint drafts = base + %d, filled = drafts + %d, emptied = filled + STAGES * 8;\n"
         "const uint batons = emptied + STAGES * 8;\n"
         "uint stage = 0, phase = 0;\n"
         "if (warp < %d) {",
         ring.bytes, DRAFT_BYTES, WARPS);
    write_multipliers(code, &ring);
    emit(code, "} else {");
    write_copier(code, &ring);
    emit(code, "}");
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
