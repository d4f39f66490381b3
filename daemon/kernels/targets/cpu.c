/* The matrix step for CPUs. One work-item has a whole tile. It packs blocks of both factors so that
 * they stay in its cache, and sweeps them with six rows by two vectors of sums in registers. */
#include "daemon/kernels/kinds/product/product.h"

#define ROWS 6
#define LANES 8

static const struct schedule shapes[] = {
#define TILES(m, n, k)                                                                             \
    { 1, LANES, ROWS, .tile_m = (m), .tile_n = (n), .tile_k = (k) }
    TILES(96, 128, 128), TILES(192, 256, 128), TILES(48, 64, 128), TILES(96, 256, 128),
    TILES(192, 64, 128), TILES(96, 128, 256),  TILES(12, 32, 32),
#undef TILES
};

static const struct repertoire repertoire = {shapes, sizeof shapes / sizeof *shapes, 1, {14, 1}};

static void pack_block(struct code *code, struct block *block, const char *extent,
                       const char *element) {
    block->first_depth = "at";
    block_open(code, block, NULL);
    emit(code, "if (outer < %s && depth < deep) {", extent);
    struct fetch fetch = block_fetch(code, block);
    fetch.inside.text = NULL;
    block_put(code, block, element, block_value(code, block, fetch));
    emit(code, "}\n}");
}

static void sweep_blocks(struct code *code, enum gpufuse_dtype dtype) {
    struct value sums[ROWS][2], halves[2];
    emit(code, "for (int column = 0; column < columns; column += 16) {\n"
               "for (int row = 0; row < rows; row += 6) {");
    for (int i = 0; i < 2 * ROWS; i++)
        sums[i / 2][i % 2] = value_variable(code, "sum", value_number(code, dtype, 0), LANES);
    emit(code, "for (int depth = 0; depth < deep; depth++) {");
    for (int half = 0; half < 2; half++)
        halves[half] =
            value_define(code, dtype, LANES, "vload8(%d, right[column / 16][depth])", half);
    for (int row = 0; row < ROWS; row++) {
        struct value a = value_define(code, dtype, 1, "left[row + %d][depth]", row);
        for (int half = 0; half < 2; half++)
            value_assign(code, sums[row][half],
                         value_multiply_add(code, a, halves[half], sums[row][half]));
    }
    emit(code, "}");
    for (int i = 0; i < 2 * ROWS; i++) {
        const char *place = PRINT(code, "%d, &sums[row + %d][column]", i % 2, i / 2);
        struct value before =
            value_define(code, dtype, LANES, "at > begin ? vload8(%s) : 0", place);
        emit(code, "vstore8(%s, %s);", COMPUTE(code, ADD, before, sums[i / 2][i % 2]).text, place);
    }
    emit(code, "}\n}");
}

static struct launch write_product(struct code *code, int step) {
    if (step > 0)
        return product_add_parts(code);
    struct product product = product_declare(code, LANES);
    enum gpufuse_dtype dtype = code->group->anchor->dtype;
    const char *type = type_name(code, dtype, 1);
    emit_first(code, "local %s left[TILE_M][TILE_K], right[TILE_N / 16][TILE_K][16];", type);
    emit_first(code, "local %s sums[TILE_M][TILE_N];", type);
    emit(code, "const int rows = min((m - first_m + 5) / 6 * 6, (index)TILE_M);\n"
               "const int columns = min((n - first_n + 15) / 16 * 16, (index)TILE_N);\n"
               "for (index at = begin; at < end; at += TILE_K) {\n"
               "const int deep = min(end - at, (index)TILE_K);");
    if (!product.left.factor.depth_is_fast)
        product.left.lanes = MIN(product.left.lanes, 4);
    pack_block(code, &product.left, "rows", "left[$a][$b]");
    pack_block(code, &product.right, "columns", "right[outer / 16][$b][($a) - outer / 16 * 16]");
    sweep_blocks(code, dtype);
    emit(code, "}");

    int lanes = product_lanes(code, LANES);
    emit(code,
         "for (int row = 0; row < rows; row++) {\n"
         "for (int column = 0; column < columns; column += %d) {",
         lanes);
    const char *sums =
        lanes > 1 ? PRINT(code, "vload%d(0, &sums[row][column])", lanes) : "sums[row][column]";
    product_finish(code, &product, "row", "column", value_define(code, dtype, lanes, "%s", sums));
    emit(code, "}\n}");
    return product.launch;
}

static bool product_fits(const struct subject *subject, const struct schedule *schedule) {
    size_t elements = (size_t)schedule->tile_k * (schedule->tile_m + schedule->tile_n) +
                      (size_t)schedule->tile_m * schedule->tile_n;
    return repertoire_has(&repertoire, schedule) && product_parts_fit(subject, schedule) &&
           elements * dtype_size(dtype_computed(subject->group->anchor->dtype)) <=
               subject->target->local_bytes;
}

static struct schedule guess_product(const struct subject *subject) {
    return product_guess(subject, &repertoire);
}

static void propose_product(struct candidates *candidates) {
    product_propose(candidates, &repertoire);
}

const struct kind product_cpu_kind = {guess_product, product_fits, propose_product, write_product};
