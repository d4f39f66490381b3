/* The low halves of a row's words ascend already, so four stable passes sort it: one for each byte
 * of the high half. A pass is three kernels, and no work-group waits for another. The first counts
 * the bytes of each tile, the second sums those counts along the row, and the third puts each tile
 * in order in local memory, and moves its runs to their places.
 *
 * A work-group has a work-item for each value of a byte. A *warp* is 32 of them. */
#include "daemon/kernels/kinds/sort/radix.h"

#define DIGITS 256
#define PASSES 4
#define MAX_REPEAT 32
#define TABLE_BYTES (12 << 10) /* of local memory, beside the tile */
#define FIRST_REGION 16        /* not 0, so that reading any region is the same text */

enum { COUNT, SUM, MOVE, STEPS };

struct radix {
    struct code *code;
    const struct node *node;
    int pass;
    struct size tiles, word_bytes, count_bytes;
};

static struct size region_of(const struct radix *radix, int number) {
    return PLUS(FIRST_REGION, TIMES(radix->word_bytes, number));
}

/* `counts` is [row, digit, tile], and `totals` [row, digit]. */
static void declare_counts(const struct radix *radix) {
    struct code *code = radix->code;
    code_declare_size(code, "tiles", radix->tiles);
    emit(code, "global int *counts = (global int *)(%s + %s);", code_scratch(code),
         code_size(code, "region", region_of(radix, 2)));
    emit(code, "global int *totals = counts + %s;",
         code_size(code, "offset", OVER(radix->count_bytes, 4)));
}

static const struct index *position_of(struct code *code, struct size length, const char *column) {
    const struct index *row = index_variable(code, "row", code->group->anchor->ordering->rows, 1);
    return index_scale_add(code, row, length, index_declare(code, "column", length, column));
}

/* Each warp has a stretch of the tile. Words past the row's end are the greatest. */
static void load_tile(const struct radix *radix) {
    struct code *code = radix->code;
    struct size length = radix->node->ordering->length;
    code_declare_size(code, "length", length);
    code_declare_size(code, "shift", 32 + 8 * radix->pass);
    emit(code, "const index row = group / tiles, tile = group %% tiles;\n"
               "const int count = min(length - tile * TILE, (index)TILE);\n"
               "const int warp = item / 32, lane = item %% 32, first = warp * 32 * REPEAT + lane;\n"
               "ulong own[REPEAT];\n"
               "#pragma unroll\n"
               "for (int i = 0; i < REPEAT; i++) {");
    const struct index *position =
        position_of(code, length, "tile * TILE + min(first + 32 * i, count - 1)");
    struct value word =
        radix->pass == 0
            ? evaluate(code, radix->node->operands[0], position)
            : scratch_load(code, region_of(radix, (radix->pass - 1) % 2), GPUFUSE_U64, position);
    emit(code, "own[i] = first + 32 * i < count ? %s : ULONG_MAX;\n}", word.text);
}

static void count_digits(const struct radix *radix) {
    emit_first(radix->code, "local int found[GROUP];");
    load_tile(radix);
    emit(radix->code, "found[item] = 0;\n"
                      "barrier(CLK_LOCAL_MEM_FENCE);\n"
                      "#pragma unroll\n"
                      "for (int i = 0; i < REPEAT; i++)\n"
                      "    atomic_inc(&found[own[i] >> shift & 255]);\n"
                      "barrier(CLK_LOCAL_MEM_FENCE);\n"
                      "counts[(row * GROUP + item) * tiles + tile] = found[item];");
}

/* Declares `before`, the sum of the earlier work-items' `total`. */
static void sum_earlier_items(struct code *code, const char *type) {
    emit_first(code, "local %s singles[GROUP], blocks[GROUP / 16];", type);
    emit(code,
         "singles[item] = total;\n"
         "barrier(CLK_LOCAL_MEM_FENCE);\n"
         "%s before = 0;\n"
         "for (int i = 0; i < 15; i++)\n"
         "    before += i < item %% 16 ? singles[item / 16 * 16 + i] : 0;\n"
         "if (item %% 16 == 15)\n"
         "    blocks[item / 16] = before + total;\n"
         "barrier(CLK_LOCAL_MEM_FENCE);\n"
         "for (int i = 0; i < 15; i++)\n"
         "    before += i < item / 16 ? blocks[i] : 0;",
         type);
}

static void sum_counts(struct code *code) {
    emit(code,
         "const index each = (tiles + GROUP - 1) / GROUP, end = min((item + 1) * each, tiles);\n"
         "counts += group * tiles;\n"
         "int total = 0;\n"
         "for (index tile = item * each; tile < end; tile++)\n"
         "    total += counts[tile];");
    sum_earlier_items(code, "int");
    emit(code, "for (index tile = item * each; tile < end; tile++) {\n"
               "const int count = counts[tile];\n"
               "counts[tile] = before;\n"
               "before += count;\n"
               "}\n"
               "if (item == GROUP - 1)\n"
               "    totals[group] = before;");
}

/* `peers` has a bit for each lane with the same digit. Portable code gathers those in the memory
 * that will hold the tile. */
static void rank_in_warps(struct code *code) {
    bool has_warps = code->family->warp_functions != NULL;
    const char *gather = has_warps ? "gather_warp();" : "barrier(CLK_LOCAL_MEM_FENCE);";
    if (has_warps)
        code_add_function(code, code->family->warp_functions);
    else
        emit(code, "local uint *lanes = (local uint *)words + warp * GROUP;");
    emit(code,
         "for (int digit = lane; digit < GROUP; digit += 32)\n"
         "    seen[warp][digit] = %s0;\n%s\n"
         "int ranks[REPEAT];\n"
         "#pragma unroll\n"
         "for (int i = 0; i < REPEAT; i++) {\n"
         "const uint digit = own[i] >> shift & 255;",
         has_warps ? "" : "lanes[digit] = ", gather);
    if (!has_warps)
        emit(code, "atomic_or(&lanes[digit], 1u << lane);\n%s", gather);
    emit(code,
         "const uint peers = %s, lower = peers & ((1u << lane) - 1);\n"
         "ranks[i] = seen[warp][digit] + popcount(lower);\n%s\n"
         "if (lower == 0)\n"
         "    seen[warp][digit] = ranks[i] + popcount(peers)%s;\n%s\n"
         "}\n"
         "barrier(CLK_LOCAL_MEM_FENCE);",
         has_warps ? "match_byte(digit)" : "lanes[digit]", gather,
         has_warps ? "" : ", lanes[digit] = 0", gather);
}

static void store_tile(const struct radix *radix) {
    struct code *code = radix->code;
    const struct node *node = radix->node;
    struct size kept = radix->pass == PASSES - 1 ? node->ordering->kept : node->ordering->length;
    code_declare_size(code, "kept", kept);
    emit(code, "#pragma unroll 4\nfor (int at = item; at < count; at += GROUP) {");
    struct value word = value_define(code, GPUFUSE_U64, 1, "words[at]");
    emit(code, "const int place = offsets[%s >> shift & 255] + at;\nif (place < kept) {",
         word.text);
    const struct index *position = position_of(code, kept, "place");
    if (radix->pass < PASSES - 1) {
        scratch_store(code, region_of(radix, radix->pass % 2), position, word);
    } else {
        supply(code, node, position, word);
        sinks_store(code, node->count, position);
    }
    emit(code, "}\n}");
}

/* A digit's `total` is that in the tile, and that in the row. */
static void move_words(const struct radix *radix) {
    struct code *code = radix->code;
    emit_first(code, "local ulong words[TILE];");
    emit_first(code, "local int seen[GROUP / 32][GROUP], offsets[GROUP];");
    load_tile(radix);
    emit(code, "const int in_earlier_tiles = counts[(row * GROUP + item) * tiles + tile];\n"
               "int2 total = (int2)(0, totals[row * GROUP + item]);");
    rank_in_warps(code);
    emit(code, "for (int other = 0; other < GROUP / 32; other++)\n"
               "    total.x += seen[other][item];");
    sum_earlier_items(code, "int2");
    emit(code, "offsets[item] = before.y + in_earlier_tiles - before.x;\n"
               "for (int other = 0, start = before.x; other < GROUP / 32; other++) {\n"
               "const int more = seen[other][item];\n"
               "seen[other][item] = start;\n"
               "start += more;\n"
               "}\n"
               "barrier(CLK_LOCAL_MEM_FENCE);\n"
               "#pragma unroll\n"
               "for (int i = 0; i < REPEAT; i++)\n"
               "    words[seen[warp][own[i] >> shift & 255] + ranks[i]] = own[i];\n"
               "barrier(CLK_LOCAL_MEM_FENCE);");
    store_tile(radix);
}

struct outline write_radix(struct code *code, int phase) {
    const struct ordering *ordering = code->group->anchor->ordering;
    struct radix radix = {.code = code,
                          .node = code->group->anchor,
                          .pass = phase / STEPS,
                          .tiles = OVER_UP(ordering->length, code->schedule.tile_n),
                          .word_bytes = TIMES(TIMES(ordering->rows, ordering->length), 8)};
    struct size digits = TIMES(ordering->rows, DIGITS);
    radix.count_bytes = TIMES(TIMES(digits, radix.tiles), 4);
    code_define(code, "TILE", code->schedule.tile_n);
    code_define(code, "REPEAT", code->schedule.repeat);
    emit_work_item(code);
    declare_counts(&radix);
    if (phase % STEPS == COUNT)
        count_digits(&radix);
    else if (phase % STEPS == SUM)
        sum_counts(code);
    else
        move_words(&radix);
    return (struct outline){
        .work_groups = phase % STEPS == SUM ? digits : TIMES(ordering->rows, radix.tiles),
        .more = phase + 1 < PASSES * STEPS,
        .scratch_bytes = PLUS(region_of(&radix, 2), PLUS(radix.count_bytes, TIMES(digits, 4)))};
}

struct schedule radix_schedule(int repeat) {
    return (struct schedule){
        .work_group = DIGITS, .lanes = 1, .repeat = repeat, .tile_n = DIGITS * repeat};
}

bool radix_fits(const struct subject *subject, const struct schedule *schedule) {
    return !subject->family->lone_teams && subject->target->max_work_group >= DIGITS &&
           schedule->work_group == DIGITS && schedule->lanes == 1 && schedule->repeat >= 4 &&
           schedule->repeat <= MAX_REPEAT && schedule->tile_n == DIGITS * schedule->repeat &&
           (size_t)schedule->tile_n * 8 + TABLE_BYTES <= target_tile_bytes(subject->target);
}
