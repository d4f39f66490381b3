/* In the loops here, `row` counts a work-item's rows: two for each of its bands. */
#include "daemon/kernels/targets/tensor_cores/softmax.h"

#include "daemon/graph/primitives/match.h"
#include "daemon/kernels/writer/functions.h"

#include <math.h>

#define LEAST_GAIN 0x1p-20
#define GREATEST_GAIN 1 /* so that a finite product gives a finite score */

static void find_gain(struct softmax *softmax, struct node *scores) {
    while (is_number(operand_of(scores, SCALAR_WHERE, 2), -INFINITY) &&
           !operand_of(scores, SCALAR_WHERE, 0)->anchored)
        scores = operand_of(scores, SCALAR_WHERE, 1);
    const struct node *products = operand_of(scores, SCALAR_MULTIPLY, 0);
    const struct node *gain = operand_of(scores, SCALAR_MULTIPLY, 1);
    if (products && products->primitive == NODE_PRODUCTS && node_is_number(gain) &&
        gain->value.real >= LEAST_GAIN && gain->value.real <= GREATEST_GAIN) {
        softmax->gain = gain;
        softmax->scaling = unkept(scores);
    }
}

struct softmax softmax_declare(struct code *code, const struct attention *attention, int width) {
    const struct schedule *schedule = &code->schedule;
    struct softmax softmax = {.attention = attention,
                              .scores =
                                  sums_share(code, "scores", schedule->tile_m, schedule->tile_k, 1),
                              .sums = sums_share(code, "sums", schedule->tile_m, width, 1)};
    find_gain(&softmax, code->group->anchor->operands[3]);
    code_define(code, "ROWS", 2 * softmax.sums.bands);
    code_define(code, "WIDTH", width);
    sums_declare(code, &softmax.sums);
    sums_declare(code, &softmax.scores);
    emit(code,
         "const float gain = %s, slope = gain * M_LOG2E_F;\n"
         "uint4 weights[ROWS / 2][KEYS / 16];\n"
         "float tops[ROWS], fades[ROWS], totals[ROWS] = {0};\n"
         "#pragma unroll\n"
         "for (int row = 0; row < ROWS; row++)\n"
         "    tops[row] = -INFINITY;",
         softmax.gain ? evaluate(code, softmax.gain, index_constant(code, 0)).text : "1.0f");
    return softmax;
}

static struct value own_vector(int lanes) {
    return (struct value){.text = lanes == 2 ? "((float2)(own[0], own[1]))" : "own[0]",
                          .dtype = GPUFUSE_F32,
                          .lanes = lanes};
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
    return own_vector(lanes);
}

/* A block pays for masks only if they change it, and for bounds only if it reaches past the keys.
 */
enum key_block { BLOCK_CLEAR, BLOCK_WHOLE, BLOCK_LAST };

static void make_scores(struct code *code, const struct softmax *softmax, enum key_block block) {
    bool is_whole = block != BLOCK_LAST;
    const struct attention *attention = softmax->attention;
    int lanes = size_alignment(attention->sizes->k, 2);
    struct value products = open_sums(code, &softmax->scores, lanes);
    const struct index *query =
        index_declare(code, "row", attention->sizes->m, "min(query, queries - 1)");
    const char *place = is_whole
                            ? PRINT(code, "first_key / %d + column / %d", lanes, lanes)
                            : PRINT(code, "min(first_key + column, keys - 1) >> %d", lanes - 1);
    const struct index *key = index_declare(code, "key", OVER(attention->sizes->k, lanes), place);
    products = value_define(code, GPUFUSE_F32, lanes, "%s", products.text);
    key = index_lanes(code, key, lanes);
    if (softmax->scaling)
        supply(code, softmax->scaling, attention_score_position(code, attention, query, key),
               products);
    struct value score =
        attention_score(code, attention, query, key, products, block == BLOCK_CLEAR);
    for (int lane = 0; lane < lanes; lane++)
        emit(code,
             is_whole ? "own[%d] = %s;" : "own[%d] = first_key + column < keys ? %s : -INFINITY;",
             lane, value_part(code, score, lane, 1).text);
    emit(code, "}");
    sums_settle(code, &softmax->scores); /* or all blocks would be given the work of the dearest */
}

static void choose_scores(struct code *code, const struct softmax *softmax) {
    if (attention_has_margins(code->group)) {
        emit(code, "if (first_key >= clear_begin && first_key + KEYS <= clear_end) {");
        make_scores(code, softmax, BLOCK_CLEAR);
    }
    const char *otherwise = attention_has_margins(code->group) ? "} else " : "";
    if (code->tier == TIER_GENERAL ||
        !SURELY_DIVIDES(code->schedule.tile_k, softmax->attention->sizes->k)) {
        emit(code, "%sif (first_key + KEYS > keys) {", otherwise);
        make_scores(code, softmax, BLOCK_LAST);
        otherwise = "} else ";
    }
    emit(code, "%s{", otherwise);
    make_scores(code, softmax, BLOCK_WHOLE);
    emit(code, "}");
}

/* Until a row has a score above -inf, its level is 0, which gives every weight 0 and no NaN. One
 * fma takes the level off and applies the slope, unless the level is so large that this loses
 * digits. */
void softmax_weigh(struct code *code, const struct softmax *softmax) {
    const char *swap = function_of_swap(code), *exp2 = function_of_exp2(code, 1);
    choose_scores(code, softmax);
    emit(code,
         "float levels[ROWS];\n"
         "bool is_large = false;\n"
         "#pragma unroll\n"
         "for (int row = 0; row < ROWS; row++) {\n"
         "float next_top = tops[row];\n"
         "#pragma unroll\n"
         "for (int i = 0; i < KEYS / 4; i++)\n"
         "    next_top = fmax(next_top, scores[row / 2][i / 2][row %% 2 * 2 + i %% 2]);\n"
         "next_top = fmax(next_top, as_float(%s(as_uint(next_top), 1)));\n"
         "next_top = fmax(next_top, as_float(%s(as_uint(next_top), 2)));\n"
         "levels[row] = next_top == -INFINITY ? 0.0f : next_top;\n"
         "fades[row] = %s((tops[row] - levels[row]) * slope);\n"
         "tops[row] = next_top;\n"
         "totals[row] *= fades[row];\n"
         "is_large |= fabs(levels[row] * slope) > 256;\n"
         "}\n"
         "if (is_large) {",
         swap, swap, exp2);
    open_sums(code, &softmax->scores, 1);
    emit(code, "*own -= levels[row];\n"
               "}\n"
               "#pragma unroll\n"
               "for (int row = 0; row < ROWS; row++)\n"
               "    levels[row] = 0;");
    sums_settle(code, &softmax->scores);
    emit(code, "}");
    open_sums(code, &softmax->scores, 1);
    emit(code, "totals[row] += *own = %s(fma(*own, slope, -(levels[row] * slope)));\n}", exp2);
}

void softmax_hand_over(struct code *code, const struct softmax *softmax) {
    const char *pack = code->family->pack_pair(code, code->group->anchor->operands[2]->dtype);
    open_sums(code, &softmax->sums, 1);
    emit(code,
         "*own *= fades[row];\n"
         "}\n"
         "#pragma unroll\n"
         "for (int i = 0; i < ROWS / 2 * KEYS / 16; i++) {\n"
         "const int band = i / (KEYS / 16), step = i %% (KEYS / 16);\n"
         "const float *a = scores[band][2 * step], *b = scores[band][2 * step + 1];\n"
         "weights[band][step] = (uint4)(%s(a[0], a[1]), %s(a[2], a[3]),\n"
         "                              %s(b[0], b[1]), %s(b[2], b[3]));\n"
         "}",
         pack, pack, pack, pack);
}

void softmax_finish(struct code *code, const struct softmax *softmax) {
    const struct contraction *sizes = softmax->attention->sizes;
    const struct sums *sums = &softmax->sums;
    int lanes = size_alignment(sizes->n, 2);
    const char *swap = function_of_swap(code);
    emit(code,
         "#pragma unroll\n"
         "for (int row = 0; row < ROWS; row++) {\n"
         "totals[row] += as_float(%s(as_uint(totals[row]), 1));\n"
         "totals[row] += as_float(%s(as_uint(totals[row]), 2));\n"
         "const index query = first_query + %s + row / 2 * %d + row %% 2 * 8 + lane / 4;\n"
         "if (query < queries) {",
         swap, swap, sums->top, sums->band_stride);
    struct value top = value_define(code, GPUFUSE_F32, 1, "tops[row] * gain");
    struct attention_row row =
        attention_row_of(code, top, value_define(code, GPUFUSE_F32, 1, "totals[row]"));
    bool is_exact = !code->schedule.tile_n && SURELY_DIVIDES(16, sizes->n);
    emit(code,
         "#pragma unroll\n"
         "for (int i = 0; i < WIDTH / 4; i += %d) {\n"
         "const float *own = &sums[row / 2][i / 2][row %% 2 * 2 + i %% 2];\n"
         "const index vector = (first_column + i / 2 * 8 + i %% 2) / %d + lane %% 4 * %d;\n"
         "if (%s) {",
         lanes, lanes, 2 / lanes, is_exact ? "true" : PRINT(code, "vector * %d < width", lanes));
    const struct index *column = index_variable(code, "vector", OVER(sizes->n, lanes), 1);
    attention_finish(code, softmax->attention, index_variable(code, "query", sizes->m, 1),
                     index_lanes(code, column, lanes), own_vector(lanes), row);
    emit(code, "}\n}\n}\n}");
}
