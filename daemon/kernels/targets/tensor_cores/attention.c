/* Attention on tensor cores. The scores of a block come out of one matrix step in just the
 * registers where the next wants its weights. A row of them is spread over four neighbouring
 * work-items.
 *
 * In the loops here, `row` counts a work-item's rows: two for each of its bands. */
#include "daemon/kernels/kinds/attention/attention.h"
#include "daemon/kernels/targets/tensor_cores/tensor_cores.h"
#include "daemon/kernels/writer/functions.h"

#include <string.h>

#define STEP_DEPTH 16

static const struct schedule shapes[] = {
#define TILES(queries, keys, items)                                                                \
    { .work_group = (items), .lanes = 2, .tile_m = (queries), .tile_k = (keys), .stages = 2 }
    TILES(64, 64, 128),  TILES(128, 64, 128),  TILES(128, 128, 256), TILES(128, 64, 256),
    TILES(64, 128, 128), TILES(192, 128, 384), TILES(64, 32, 128),   TILES(64, 16, 128),
#undef TILES
};

#define SHAPE_COUNT (sizeof shapes / sizeof *shapes)
#define SPARE_SHAPES 2 /* the last, for a device that has room for no other */

struct tiles {
    struct local_tile queries, keys, values;
    int stage_bytes, bytes;
};

static struct tiles tiles_of(const struct group *group, const struct schedule *schedule) {
    const struct contraction *sizes = group->anchor->contraction;
    int depth = STEP_DEPTH * (int)size_pin(OVER_UP(sizes->depth, STEP_DEPTH));
    int width = STEP_DEPTH * (int)size_pin(OVER_UP(sizes->n, STEP_DEPTH));
    struct tiles tiles = {.queries = tile_of(group, 0, schedule->tile_m, depth),
                          .keys = tile_of(group, 1, schedule->tile_k, depth),
                          .values = tile_of(group, 2, width, schedule->tile_k)};
    tiles.stage_bytes = tile_bytes(&tiles.keys) + tile_bytes(&tiles.values);
    tiles.bytes = 2 * tiles.stage_bytes + tile_bytes(&tiles.queries);
    return tiles;
}

static void turn_to(struct code *code, struct tiles *tiles, const char *stage) {
    tiles->keys.offset = stage;
    tiles->values.offset = PRINT(code, "%s + %d", stage, tile_bytes(&tiles->keys));
}

static void fill_stage(struct code *code, const struct attention *attention, struct tiles *tiles,
                       const char *stage, const char *first_key) {
    turn_to(code, tiles, stage);
    tile_aim(&tiles->keys, attention->batch, first_key, "0");
    tile_aim(&tiles->values, attention->batch, "0", first_key);
    tile_fill(code, &tiles->keys);
    tile_fill(code, &tiles->values);
    tiles_end_round(code);
}

/* Opens a loop over a work-item's sums, in vectors. `column` is the first one's place in the tile.
 */
static struct value open_sums(struct code *code, const struct sums *sums, int lanes) {
    emit(
        code,
        "#pragma unroll\n"
        "for (int i = 0; i < ROWS * %d; i += %d) {\n"
        "const int row = i / %d, eight = i / 2 %% %d, column = eight * 8 + lane %% 4 * 2 + i %% 2;\n"
        "const index query = first_query + %s + row / 2 * %d + row %% 2 * 8 + lane / 4;\n"
        "float *own = &%s[row / 2][eight][row %% 2 * 2 + i %% 2];",
        sums->columns / 4, lanes, sums->columns / 4, sums->columns / 8, sums->top,
        sums->band_stride, sums->name);
    return (struct value){.text = lanes == 2 ? "((float2)(own[0], own[1]))" : "own[0]",
                          .dtype = GPUFUSE_F32,
                          .lanes = lanes};
}

static void make_scores(struct code *code, const struct attention *attention,
                        const struct sums *scores) {
    int lanes = size_alignment(attention->sizes->k, 2);
    struct value products = open_sums(code, scores, lanes);
    const struct index *query =
        index_declare(code, "row", attention->sizes->m, "min(query, queries - 1)");
    const struct index *key =
        index_declare(code, "key", OVER(attention->sizes->k, lanes),
                      PRINT(code, "min(first_key + column, keys - 1) >> %d", lanes - 1));
    struct value score =
        attention_score(code, attention, query, index_lanes(code, key, lanes),
                        value_define(code, GPUFUSE_F32, lanes, "%s", products.text));
    for (int lane = 0; lane < lanes; lane++)
        emit(code, "own[%d] = %s;", lane, value_part(code, score, lane, 1).text);
    emit(code, "}");
    if (code->tier == TIER_GENERAL || !SURELY_DIVIDES(code->schedule.tile_k, attention->sizes->k)) {
        emit(code, "if (first_key + KEYS > keys) {");
        open_sums(code, scores, 1);
        emit(code, "*own = first_key + column < keys ? *own : -INFINITY;\n}\n}");
    }
}

/* Until a row has a score above -inf, its level is 0, which gives every weight 0 and no NaN. */
static void make_weights(struct code *code, const struct sums *scores) {
    const char *swap = function_of_swap(code), *exp2 = function_of_exp2(code, 1);
    const char *pack = code->family->pack_pair(code, code->group->anchor->operands[2]->dtype);
    emit(code,
         "uint4 weights[ROWS / 2][KEYS / 16];\n"
         "#pragma unroll\n"
         "for (int row = 0; row < ROWS; row++) {\n"
         "const int band = row / 2, at = row %% 2 * 2;\n"
         "float next_top = tops[row];\n"
         "#pragma unroll\n"
         "for (int i = 0; i < KEYS / 4; i++)\n"
         "    next_top = fmax(next_top, scores[band][i / 2][at + i %% 2]);\n"
         "next_top = fmax(next_top, as_float(%s(as_uint(next_top), 1)));\n"
         "next_top = fmax(next_top, as_float(%s(as_uint(next_top), 2)));\n"
         "const float level = next_top == -INFINITY ? 0.0f : next_top;\n"
         "const float fade = %s((tops[row] - level) * M_LOG2E_F);\n"
         "tops[row] = next_top;\n"
         "totals[row] *= fade;\n"
         "#pragma unroll\n"
         "for (int i = 0; i < WIDTH / 4; i++)\n"
         "    sums[band][i / 2][at + i %% 2] *= fade;\n"
         "#pragma unroll\n"
         "for (int i = 0; i < KEYS / 4; i++) {\n"
         "float *own = &scores[band][i / 2][at + i %% 2];\n"
         "totals[row] += *own = %s((*own - level) * M_LOG2E_F);\n"
         "}\n}",
         swap, swap, exp2, exp2);
    emit(code,
         "#pragma unroll\n"
         "for (int i = 0; i < %d * KEYS / 16; i++) {\n"
         "const int band = i / (KEYS / 16), step = i %% (KEYS / 16);\n"
         "const float *a = scores[band][2 * step], *b = scores[band][2 * step + 1];\n"
         "weights[band][step] = (uint4)(%s(a[0], a[1]), %s(a[2], a[3]),\n"
         "                              %s(b[0], b[1]), %s(b[2], b[3]));\n"
         "}",
         scores->bands, pack, pack, pack, pack);
}

static void finish_rows(struct code *code, const struct attention *attention,
                        const struct sums *sums) {
    const struct contraction *sizes = attention->sizes;
    int lanes = size_alignment(sizes->n, 2);
    emit(code,
         "#pragma unroll\n"
         "for (int i = 0; i < 2 * ROWS; i++)\n"
         "    totals[i / 2] += as_float(%s(as_uint(totals[i / 2]), 1 + i %% 2));",
         function_of_swap(code));
    struct value own = open_sums(code, sums, lanes);
    emit(code, "if (query < queries && column < width) {");
    const struct index *column = index_declare(code, "column", OVER(sizes->n, lanes),
                                               PRINT(code, "column >> %d", lanes - 1));
    attention_finish(code, attention, index_variable(code, "query", sizes->m, 1),
                     index_lanes(code, column, lanes), own,
                     (struct value){.text = "tops[row]", .dtype = GPUFUSE_F32, .lanes = 1},
                     (struct value){.text = "totals[row]", .dtype = GPUFUSE_F32, .lanes = 1});
    emit(code, "}\n}");
}

static struct outline write_attention(struct code *code, int phase) {
    if (phase > 0)
        return attention_join_parts(code);
    const struct schedule *schedule = &code->schedule;
    struct attention attention = attention_declare(code);
    struct tiles tiles = tiles_of(code->group, schedule);
    struct sums scores = sums_share(code, "scores", schedule->tile_m, schedule->tile_k, 1);
    struct sums sums = sums_share(code, "sums", schedule->tile_m, tiles.values.block.outer, 1);
    code_define(code, "ROWS", 2 * sums.bands);
    code_define(code, "WIDTH", sums.columns);
    code_define(code, "STAGE_BYTES", tiles.stage_bytes);
    tiles_declare(code, tiles.bytes);

    tiles.queries.offset = "2 * STAGE_BYTES";
    tile_aim(&tiles.queries, attention.batch, "first_query", "0");
    tile_fill(code, &tiles.queries);
    fill_stage(code, &attention, &tiles, "0", attention.begin);
    sums_declare(code, &sums);
    emit(code,
         "float tops[ROWS], totals[ROWS] = {0};\n"
         "#pragma unroll\n"
         "for (int row = 0; row < ROWS; row++)\n"
         "    tops[row] = -INFINITY;\n"
         "uint reading = 0;\n"
         "#pragma unroll 1\n"
         "for (index first_key = %s; first_key < %s; first_key += KEYS) {",
         attention.begin, attention.end);
    tiles_await(code, 0);
    emit(code, "if (first_key + KEYS < %s) {", attention.end);
    fill_stage(code, &attention, &tiles, "(reading ^ STAGE_BYTES)", "first_key + KEYS");
    emit(code, "}");

    turn_to(code, &tiles, "reading");
    sums_declare(code, &scores);
    matrix_step(code, &scores, &tiles.queries, &tiles.keys, false);
    matrix_await(code, &scores, 0);
    make_scores(code, &attention, &scores);
    make_weights(code, &scores);
    matrix_step(code, &sums, NULL, &tiles.values, true);
    matrix_await(code, &sums, 0);
    emit(code, "reading ^= STAGE_BYTES;\n}");
    finish_rows(code, &attention, &sums);
    return attention.outline;
}

static bool has_room(const struct subject *subject, const struct schedule *shape) {
    return shape->work_group <= subject->target->max_work_group &&
           tiles_fit(subject->target, tiles_of(subject->group, shape).bytes);
}

bool tensor_cores_take_attention(const struct subject *subject) {
    return tensor_cores_suit(subject) && has_room(subject, &shapes[SHAPE_COUNT - 1]);
}

static bool attention_fits(const struct subject *subject, const struct schedule *schedule) {
    struct schedule shape = *schedule;
    shape.parts = 0;
    for (size_t i = 0; i < SHAPE_COUNT; i++)
        if (memcmp(&shape, &shapes[i], sizeof shape) == 0)
            return has_room(subject, &shape);
    return false;
}

static struct schedule guess_attention(const struct subject *subject) {
    size_t first = 0;
    while (first + 1 < SHAPE_COUNT && !has_room(subject, &shapes[first]))
        first++;
    return shapes[first];
}

static void propose_attention(struct candidates *candidates) {
    for (size_t i = 0; i < SHAPE_COUNT - SPARE_SHAPES; i++)
        offer(candidates, shapes[i]);
}

const struct kind tensor_core_attention_kind = {.guess = guess_attention,
                                                .fits = attention_fits,
                                                .propose = propose_attention,
                                                .bound = attention_bound,
                                                .write = write_attention};
