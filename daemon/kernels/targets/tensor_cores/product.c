/* Contractions on tensor cores. Tiles of both factors go round a ring of `stages` places in local
 * memory, each filled some steps before it is used. At the end the sums pass through that memory,
 * so that the pointwise work reads and writes whole lines. */
#include "daemon/kernels/kinds/product/product.h"
#include "daemon/kernels/targets/tensor_cores/persistent_product.h"
#include "daemon/kernels/targets/tensor_cores/product_time.h"
#include "daemon/kernels/targets/tensor_cores/tensor_cores.h"
#include "daemon/kernels/writer/body.h"

#define SUM_PADDING 8

/* `team` is the number of warps side by side. */
#define TILES(m, n, k, items, across, ring)                                                        \
    {                                                                                              \
        .work_group = (items), .lanes = 8, .team = (across), .tile_m = (m), .tile_n = (n),         \
        .tile_k = (k), .stages = (ring)                                                            \
    }

static const struct schedule wgmma_shapes[] = {
    TILES(64, 32, 64, 128, 1, 8),   TILES(64, 64, 64, 128, 1, 4),   TILES(64, 32, 64, 128, 1, 4),
    TILES(64, 64, 64, 128, 1, 8),   TILES(64, 128, 64, 128, 1, 4),  TILES(64, 128, 64, 128, 1, 8),
    TILES(128, 8, 64, 128, 1, 2),   TILES(128, 16, 64, 128, 1, 2),  TILES(128, 32, 64, 128, 1, 2),
    TILES(128, 32, 64, 256, 1, 8),  TILES(128, 64, 64, 128, 1, 2),  TILES(128, 64, 64, 128, 1, 3),
    TILES(128, 64, 64, 256, 1, 4),  TILES(128, 64, 64, 256, 1, 8),  TILES(128, 128, 64, 128, 1, 3),
    TILES(128, 128, 64, 256, 1, 3), TILES(128, 128, 64, 256, 1, 5), TILES(128, 256, 64, 256, 1, 4),
    TILES(256, 64, 64, 256, 1, 4),  TILES(256, 128, 64, 256, 1, 4), TILES(256, 128, 64, 512, 1, 4),
    TILES(64, 64, 64, 128, 1, 6),   TILES(64, 64, 64, 128, 1, 2),
};

#define MMA_SHAPES(k)                                                                              \
    TILES(128, 128, k, 256, 4, 3), TILES(64, 64, k, 128, 2, 4), TILES(128, 256, k, 256, 4, 3),     \
        TILES(256, 128, k, 256, 2, 3), TILES(128, 128, k, 128, 2, 3),                              \
        TILES(128, 64, k, 128, 2, 4), TILES(64, 128, k, 128, 2, 4), TILES(32, 64, k, 128, 2, 6),   \
        TILES(16, 64, k, 128, 4, 6), TILES(64, 64, k, 128, 2, 2)

static const struct schedule mma_shapes[] = {MMA_SHAPES(64)}, tf32_shapes[] = {MMA_SHAPES(32)},
                             byte_shapes[] = {MMA_SHAPES(128)};

static const struct schedule double_shapes[] = {
    TILES(128, 128, 16, 256, 2, 4), TILES(128, 64, 16, 256, 2, 4), TILES(64, 64, 16, 128, 2, 4),
    TILES(128, 64, 16, 128, 2, 3),  TILES(32, 32, 16, 128, 2, 4),
};

static struct tile_ring ring_of(const struct group *group, const struct schedule *schedule) {
    struct tile_ring ring = {.left = tile_of(group, 0, schedule->tile_m, schedule->tile_k),
                             .right = tile_of(group, 1, schedule->tile_n, schedule->tile_k)};
    int sum_bytes = schedule->tile_m * (schedule->tile_n + SUM_PADDING) *
                    (int)dtype_size(dtype_computed(group->anchor->dtype));
    ring.stage_bytes = tile_bytes(&ring.left) + tile_bytes(&ring.right);
    ring.bytes = MAX(schedule->stages * ring.stage_bytes, sum_bytes);
    return ring;
}

static bool has_room(const struct subject *subject, const struct schedule *shape) {
    return tiles_fit(subject->target, ring_of(subject->group, shape).bytes);
}

static struct repertoire repertoire_of(const struct subject *subject) {
    int count = sizeof mma_shapes / sizeof *mma_shapes;
    if (uses_wgmma(subject->target, subject->group))
        return (struct repertoire){.shapes = wgmma_shapes,
                                   .count = sizeof wgmma_shapes / sizeof *wgmma_shapes,
                                   .common = 2,
                                   .usual = sizeof wgmma_shapes / sizeof *wgmma_shapes,
                                   .has_room = has_room,
                                   .cycles = wgmma_product_cycles};
    if (dtype_is_half(subject->group->anchor->operands[0]->dtype))
        return (struct repertoire){.shapes = mma_shapes,
                                   .count = count,
                                   .usual = 2,
                                   .has_room = has_room,
                                   .speed = {.products_per_cycle = 1000, .elements_per_cycle = 18}};
    if (subject->group->anchor->operands[0]->dtype == GPUFUSE_I8)
        return (struct repertoire){.shapes = byte_shapes,
                                   .count = count,
                                   .usual = 2,
                                   .has_room = has_room,
                                   .speed = {.products_per_cycle = 2000, .elements_per_cycle = 36}};
    if (subject->group->anchor->dtype == GPUFUSE_F64)
        return (struct repertoire){.shapes = double_shapes,
                                   .count = sizeof double_shapes / sizeof *double_shapes,
                                   .usual = 3,
                                   .has_room = has_room,
                                   .speed = {.products_per_cycle = 100, .elements_per_cycle = 3}};
    return (struct repertoire){.shapes = tf32_shapes,
                               .count = count,
                               .usual = 2,
                               .has_room = has_room,
                               .speed = {.products_per_cycle = 500, .elements_per_cycle = 9}};
}

bool tensor_cores_take_product(const struct subject *subject) {
    struct repertoire repertoire = repertoire_of(subject);
    return tensor_cores_suit(subject) && repertoire_suits(subject, &repertoire);
}

static void turn_to(struct code *code, struct tile_ring *ring, const char *stage) {
    ring->left.offset = stage;
    ring->right.offset = PRINT(code, "%s + %d", stage, tile_bytes(&ring->left));
}

static void fill_next_stage(struct code *code, struct tile_ring *ring) {
    turn_to(code, ring, "filling");
    emit(code, "if (next < end) {");
    tile_fill(code, &ring->left);
    tile_fill(code, &ring->right);
    emit(code, "}");
    tiles_end_round(code);
    emit(code, "next += TILE_K;\n"
               "filling = filling == (STAGES - 1) * STAGE_BYTES ? 0 : filling + STAGE_BYTES;");
}

/* A wgmma is left running while the next starts, so its stage cannot be filled yet. */
static void multiply_tiles(struct code *code, struct tile_ring *ring, const struct sums *sums) {
    bool hopper = uses_wgmma(code->target, code->group);
    int running = hopper && code->schedule.stages > 2;
    int ahead = code->schedule.stages - 1 - running;
    emit(code,
         "index next = begin;\n"
         "uint filling = 0, reading = 0;\n"
         "#pragma unroll 1\n"
         "for (int i = 0; i < %d; i++) {",
         ahead);
    fill_next_stage(code, ring);
    emit(code, "}\nindex at = begin;\n#pragma unroll 1\ndo {");
    tiles_await(code, ahead - 1);
    if (!hopper)
        fill_next_stage(code, ring);
    turn_to(code, ring, "reading");
    matrix_step(code, sums, &ring->left, &ring->right, true);
    if (hopper)
        fill_next_stage(code, ring);
    matrix_await(code, sums, running);
    emit(code, "reading = reading == (STAGES - 1) * STAGE_BYTES ? 0 : reading + STAGE_BYTES;\n"
               "} while ((at += TILE_K) < end);");
    matrix_await(code, sums, 0);
}

static void finish_tile(struct code *code, const struct product *product, const struct sums *sums) {
    int lanes = product_lanes(code, 8);
    enum gpufuse_dtype dtype = code->group->anchor->dtype;
    const char *type = type_name(code, dtype, 1);
    code_define(code, "PITCH", code->schedule.tile_n + SUM_PADDING);
    code_define(code, "LANES", lanes);
    emit(code,
         "barrier(CLK_LOCAL_MEM_FENCE);\n"
         "local %s *results = (local %s *)tiles;\n"
         "local %s *own = results + (%s + lane / 4) * PITCH + %s + lane %% 4 * 2;\n"
         "#pragma unroll\n"
         "for (int i = 0; i < %d; i++) {\n"
         "const int band = i / %d, eight = i / 2 %% %d, lower = i %% 2;\n"
         "*(local %s2 *)(own + (band * %d + lower * 8) * PITCH + eight * 8) =\n"
         "    (%s2)(sums[band][eight][2 * lower], sums[band][eight][2 * lower + 1]);\n"
         "}\n"
         "barrier(CLK_LOCAL_MEM_FENCE);",
         type, type, type, sums->top, sums->edge, sums->bands * sums->columns / 4,
         sums->columns / 4, sums->columns / 8, type, sums->band_stride, type);
    const struct schedule *schedule = &code->schedule;
    int passes = schedule->tile_m * schedule->tile_n / lanes / schedule->work_group;
    int count = product_vectors_at_once(code, lanes, passes);
    const char *place =
        product_is_turned(code)
            ? "down${i} = slot${i} % TILE_M, across${i} = slot${i} / TILE_M * LANES"
            : "down${i} = slot${i} * LANES / TILE_N, across${i} = slot${i} * LANES % TILE_N";
    struct tile_vector vectors[MAX_TILE_VECTORS];
    emit(code, "#pragma unroll 1\nfor (int pass = 0; pass < %d; pass += %d) {", passes, count);
    for (int i = 0; i < count; i++) {
        emit(code, "const uint slot%d = (pass + %d) * GROUP + item;\nconst int %s;", i, i,
             FILL(code, place, "i", NUMBER(code, i)));
        vectors[i] = (struct tile_vector){
            PRINT(code, "down%d", i), PRINT(code, "across%d", i),
            value_define(code, dtype, lanes, "*(local %s *)(results + down%d * PITCH + across%d)",
                         type_name(code, dtype, lanes), i, i)};
    }
    product_finish(code, product, vectors, count);
    emit(code, "}");
}

static struct outline write_product(struct code *code, int phase) {
    if (phase > 0)
        return product_add_parts(code);
    const struct schedule *schedule = &code->schedule;
    if (schedule->repeat)
        return persistent_product_write(code);
    struct product product = product_declare(code, 1);
    struct tile_ring ring = ring_of(code->group, schedule);
    tile_aim(&ring.left, product.left.batch, "first_m", "next");
    tile_aim(&ring.right, product.left.batch, "first_n", "next");
    code_define(code, "STAGES", schedule->stages);
    code_define(code, "STAGE_BYTES", ring.stage_bytes);
    tiles_declare(code, ring.bytes);

    struct sums sums = sums_share(code, "sums", schedule->tile_m, schedule->tile_n, schedule->team);
    sums_declare(code, &sums);
    body_await_turn(code);
    multiply_tiles(code, &ring, &sums);
    finish_tile(code, &product, &sums);
    return product.outline;
}

static bool fits_product(const struct subject *subject, const struct schedule *schedule) {
    struct repertoire repertoire = repertoire_of(subject);
    return schedule->repeat ? persistent_product_fits(subject, schedule)
                            : product_fits(subject, &repertoire, schedule);
}

static struct schedule guess_product(const struct subject *subject) {
    struct repertoire repertoire = repertoire_of(subject);
    struct schedule schedule = product_guess(subject, &repertoire);
    persistent_product_prefer(subject, &schedule);
    return schedule;
}

static struct schedule guess_leg(const struct subject *subject, int items) {
    struct repertoire repertoire = repertoire_of(subject);
    return product_guess_leg(subject, &repertoire, items);
}

static void propose_product(struct candidates *candidates) {
    struct repertoire repertoire = repertoire_of(candidates->subject);
    persistent_product_propose(candidates);
    product_propose(candidates, &repertoire);
}

const struct kind tensor_core_product_kind = {.guess = guess_product,
                                              .guess_leg = guess_leg,
                                              .has_tiles = true,
                                              .fits = fits_product,
                                              .propose = propose_product,
                                              .write = write_product};
