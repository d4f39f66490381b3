/* The portable matrix step for GPUs. Blocks of both factors pass through local memory, the next
 * ones waiting in registers meanwhile. Each work-item keeps `repeat` rows by `lanes` columns of
 * sums, in squares of four, so that it reads local memory in whole vectors. */
#include "daemon/kernels/kinds/product/product.h"

#define SQUARE 4

static const struct schedule shapes[] = {
#define TILES(m, n, k, rows, columns)                                                              \
    {                                                                                              \
        .work_group = (m) * (n) / (rows) / (columns), .lanes = (columns), .repeat = (rows),        \
        .tile_m = (m), .tile_n = (n), .tile_k = (k)                                                \
    }
    TILES(128, 128, 8, 8, 8),  TILES(64, 64, 16, 4, 4),    TILES(32, 32, 16, 4, 4),
    TILES(128, 128, 16, 8, 8), TILES(128, 128, 8, 16, 8),  TILES(128, 256, 8, 8, 16),
    TILES(256, 128, 8, 16, 8), TILES(128, 128, 16, 8, 16), TILES(128, 64, 16, 8, 8),
    TILES(64, 128, 16, 8, 8),  TILES(64, 64, 16, 8, 4),    TILES(128, 32, 16, 4, 4),
    TILES(32, 128, 16, 4, 4),  TILES(32, 64, 16, 4, 4),    TILES(32, 32, 32, 4, 4),
    TILES(16, 32, 8, 4, 4),    TILES(16, 16, 8, 4, 4),     TILES(8, 16, 4, 4, 4),
    TILES(8, 8, 4, 4, 4),      TILES(4, 8, 4, 4, 4),       TILES(4, 4, 4, 4, 4),
#undef TILES
};

static bool has_room(const struct subject *subject, const struct schedule *shape) {
    size_t element = dtype_size(dtype_computed(subject->group->anchor->dtype));
    size_t bytes = 2 * element * shape->tile_k * (shape->tile_m + shape->tile_n + 8);
    return bytes <= subject->target->local_bytes && element * shape->repeat * shape->lanes <= 512;
}

static const struct repertoire repertoire = {
    .shapes = shapes,
    .count = sizeof shapes / sizeof *shapes,
    .usual = 3,
    .spare = 5,
    .has_room = has_room,
    .speed = {.products_per_cycle = 100, .elements_per_cycle = 1.5, .awaits_loads = true}};

static void fetch_block(struct code *code, const struct factor_block *block, const char *name) {
    block_open(code, block, "unroll");
    struct value value = block_value(code, block, block_fetch(code, block));
    emit(code, "next_%s[pass] = %s;\n}", name, value.text);
}

static void fetch_blocks(struct code *code, struct product *product, const char *first_depth) {
    product->left.first_depth = product->right.first_depth = first_depth;
    fetch_block(code, &product->left, "left");
    fetch_block(code, &product->right, "right");
}

static void put_block(struct code *code, const struct factor_block *block, const char *name) {
    struct value next = {.text = PRINT(code, "next_%s[pass]", name),
                         .dtype = code->group->anchor->dtype,
                         .lanes = block->lanes};
    block_open(code, block, "unroll");
    if (block->factor.depth_is_fast)
        block_put(code, block, PRINT(code, "%s[side][$b][$a]", name), next);
    else
        emit(code, "*(local %s *)&%s[side][depth][outer] = %s;",
             type_name(code, next.dtype, next.lanes), name, next.text);
    emit(code, "}");
}

static void multiply_blocks(struct code *code, struct value sum) {
    struct value square = {.dtype = sum.dtype, .lanes = SQUARE};
    emit(code, "%s",
         template_fill(code,
                       "#pragma unroll\n"
                       "for (int depth = 0; depth < TILE_K; depth++) {\n"
                       "$T a[ROWS / 4], b[COLUMNS / 4];\n"
                       "#pragma unroll\n"
                       "for (int i = 0; i < ROWS / 4; i++)\n"
                       "    a[i] = *(local $T *)&left[side][depth][top + i * ROW_STEP];\n"
                       "#pragma unroll\n"
                       "for (int j = 0; j < COLUMNS / 4; j++)\n"
                       "    b[j] = *(local $T *)&right[side][depth][edge + j * COLUMN_STEP];\n"
                       "#pragma unroll\n"
                       "for (int square = 0; square < ROWS * COLUMNS / 16; square++) {\n"
                       "const int i = square / (COLUMNS / 4), j = square % (COLUMNS / 4);",
                       &square, 1));
    struct value a = {.text = "a[i]", .dtype = sum.dtype, .lanes = SQUARE},
                 b = {"b[j]", sum.dtype, SQUARE};
    for (int row = 0; row < SQUARE; row++) {
        square.text = PRINT(code, "sums[4 * i + %d][j]", row);
        value_assign(code, square,
                     value_multiply_add(code, value_part(code, a, row, 1), b, square));
    }
    emit(code, "}\n}");
}

/* A row that vectors do not divide is finished an element at a time. */
static void finish_squares(struct code *code, const struct product *product, struct value sum) {
    int lanes = product_lanes(code, SQUARE);
    emit(code, "#pragma unroll\n"
               "for (int spot = 0; spot < ROWS * COLUMNS / 4; spot++) {\n"
               "const int i = spot / (COLUMNS / 4), j = spot %% (COLUMNS / 4);\n"
               "const int down = top + i / 4 * ROW_STEP + i %% 4;");
    struct value sums = value_define(code, sum.dtype, SQUARE, "sums[i][j]");
    if (lanes < SQUARE) {
        emit(code, "#pragma unroll 1\nfor (int lane = 0; lane < 4; lane += %d) {", lanes);
        sums = value_define(
            code, sum.dtype, lanes, "%s",
            template_fill(code,
                          lanes == 2 ? "lane ? $a.hi : $a.lo"
                                     : "lane < 2 ? (lane ? $a.y : $a.x) : (lane < 3 ? $a.z : $a.w)",
                          &sums, 1));
    }
    const char *column =
        lanes < SQUARE ? "edge + j * COLUMN_STEP + lane" : "edge + j * COLUMN_STEP";
    product_finish(code, product, &(struct tile_vector){"down", column, sums}, 1);
    emit(code, lanes < SQUARE ? "}\n}" : "}");
}

static struct outline write_product(struct code *code, int phase) {
    if (phase > 0)
        return product_add_parts(code);
    const struct schedule *schedule = &code->schedule;
    struct product product = product_declare(code, SQUARE);
    struct value sum = {.dtype = code->group->anchor->dtype, .lanes = 1};
    const char *type = type_name(code, sum.dtype, 1);
    code_define(code, "ROWS", schedule->repeat);
    code_define(code, "COLUMNS", schedule->lanes);
    code_define(code, "ROW_STEP", SQUARE * schedule->tile_m / schedule->repeat);
    code_define(code, "COLUMN_STEP", SQUARE * schedule->tile_n / schedule->lanes);
    emit_first(code, "local %s left[2][TILE_K][TILE_M + 4] __attribute__((aligned(32)));", type);
    emit_first(code, "local %s right[2][TILE_K][TILE_N + 4] __attribute__((aligned(32)));", type);

    /* 32 neighbours cover 4 by 8 squares, which asks the least of local memory. */
    if (schedule->work_group >= 32)
        emit(code, "const int top = item / COLUMN_STEP * 16 + item %% 32 / 8 * 4;\n"
                   "const int edge = item %% COLUMN_STEP / 32 * 32 + item %% 8 * 4;");
    else
        emit(code, "const int top = item * 4 / COLUMN_STEP * 4, edge = item * 4 %% COLUMN_STEP;");
    emit(code,
         "%s4 sums[ROWS][COLUMNS / 4] = {{(%s4)0}};\n"
         "%s next_left[%d];\n"
         "%s next_right[%d];",
         type, type, type_name(code, sum.dtype, product.left.lanes),
         block_passes(code, &product.left), type_name(code, sum.dtype, product.right.lanes),
         block_passes(code, &product.right));
    fetch_blocks(code, &product, "begin");
    emit(code, "for (index at = begin, side = 0; at < end; at += TILE_K, side ^= 1) {");
    put_block(code, &product.left, "left");
    put_block(code, &product.right, "right");
    emit(code, "barrier(CLK_LOCAL_MEM_FENCE);\n"
               "const index next = at + TILE_K < end ? at + TILE_K : at;");
    fetch_blocks(code, &product, "next");
    multiply_blocks(code, sum);
    emit(code, "}");
    finish_squares(code, &product, sum);
    return product.outline;
}

static bool fits_product(const struct subject *subject, const struct schedule *schedule) {
    return product_fits(subject, &repertoire, schedule);
}

static struct schedule guess_product(const struct subject *subject) {
    return product_guess(subject, &repertoire);
}

static struct schedule guess_leg(const struct subject *subject, int items) {
    return product_guess_leg(subject, &repertoire, items);
}

static void propose_product(struct candidates *candidates) {
    product_propose(candidates, &repertoire);
}

const struct kind product_kind = {.guess = guess_product,
                                  .guess_leg = guess_leg,
                                  .has_tiles = true,
                                  .fits = fits_product,
                                  .propose = propose_product,
                                  .write = write_product};
