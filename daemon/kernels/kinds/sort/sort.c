/* Sorts rows of 64-bit words, and keeps the first of each.
 *
 * A work-group sorts a tile in local memory: runs of eight in registers, and then by merging. Short
 * rows share a tile. A long row is left in scratch memory as a run for each tile, and later kernels
 * merge pairs of runs, a tile of the result for each work-group. No run is ever longer than what is
 * kept. If that is little, the runs are sorted again as a shorter row, which takes fewer kernels.
 * If it is much of a very long row, a GPU goes by radix.h.
 */
#include "daemon/kernels/kinds/sort/radix.h"

#define RUN 8
#define MOST_TILE 2048
#define BYTES_PER_WORD 18 /* two copies, with their gaps */
#define RADIX_LENGTH (1 << 17)
#define WAYS 16         /* probes in each round of a search */
#define FIRST_REGION 16 /* not 0, so that reading either region is the same text */

static const char sort_run[] = //
    "void sort_run(local ulong *words, int first) {\n"
    "ulong w[RUN], least;\n"
    "#pragma unroll\n"
    "for (int i = 0; i < RUN; i++)\n"
    "    w[i] = words[spaced(first) + i];\n"
    "#define ORDER(a, b) least = min(w[a], w[b]), w[b] = max(w[a], w[b]), w[a] = least\n"
    "ORDER(0, 1), ORDER(2, 3), ORDER(0, 2), ORDER(1, 3), ORDER(1, 2);\n"
    "ORDER(4, 5), ORDER(6, 7), ORDER(4, 6), ORDER(5, 7), ORDER(5, 6);\n"
    "ORDER(0, 4), ORDER(1, 5), ORDER(2, 6), ORDER(3, 7), ORDER(2, 4), ORDER(3, 5);\n"
    "ORDER(1, 2), ORDER(3, 4), ORDER(5, 6);\n"
    "#pragma unroll\n"
    "for (int i = 0; i < RUN; i++)\n"
    "    words[spaced(first) + i] = w[i];\n"
    "}";

/* Of the runs [a, middle) and [middle, end) merged, writes RUN words from number `skip` on. */
static const char merge_runs[] = //
    "void merge_runs(local const ulong *from, int a, int middle, int end, int skip,\n"
    "                local ulong *to) {\n"
    "int low = max(skip - (end - middle), 0), high = min(skip, middle - a);\n"
    "while (low < high) {\n"
    "const int guess = (low + high) >> 1;\n"
    "const bool more = from[spaced(a + guess)] <= from[spaced(middle + skip - 1 - guess)];\n"
    "low = more ? guess + 1 : low;\n"
    "high = more ? high : guess;\n"
    "}\n"
    "int b = middle + skip - low;\n"
    "a += low;\n"
    "ulong left = a < middle ? from[spaced(a)] : ULONG_MAX;\n"
    "ulong right = b < end ? from[spaced(b)] : ULONG_MAX;\n"
    "#pragma unroll\n"
    "for (int i = 0; i < RUN; i++) {\n"
    "const bool is_left = left <= right;\n"
    "to[i] = is_left ? left : right;\n"
    "a += is_left;\n"
    "b += !is_left;\n"
    "const int at = is_left ? a : b;\n"
    "const ulong next = at < (is_left ? middle : end) ? from[spaced(at)] : ULONG_MAX;\n"
    "left = is_left ? next : left;\n"
    "right = is_left ? right : next;\n"
    "}\n"
    "}";

/* What one kernel does to each row: it cuts `length` words into pieces, and makes a run of each. */
struct pass {
    int number;
    bool merges, is_last;
    struct size length, piece, run, result_length;
};

struct sort {
    struct code *code;
    const struct node *node;
    struct pass pass;
    struct size region_bytes;
};

static struct pass pass_after(const struct code *code, const struct pass *earlier) {
    const struct ordering *ordering = code->group->anchor->ordering;
    int tile = code->schedule.tile_n;
    struct pass pass = {.length = ordering->length, .piece = SIZE(tile)};
    bool keeps_all = SAME(ordering->kept, ordering->length);
    if (earlier) {
        pass.number = earlier->number + 1;
        pass.length = earlier->result_length;
        pass.merges = IS_LESS(tile / 4, ordering->kept);
        pass.piece = pass.merges ? TIMES(earlier->run, 2) : pass.piece;
    }
    pass.is_last = !IS_LESS(pass.piece, pass.length);
    if (pass.is_last) {
        pass.run = pass.result_length = ordering->kept;
    } else if (keeps_all || !IS_LESS(ordering->kept, pass.piece)) {
        pass.run = pass.piece;
        pass.result_length = pass.length;
    } else {
        pass.run = ordering->kept;
        pass.result_length = PLUS(TIMES(OVER(pass.length, pass.piece), pass.run),
                                  LESSER(MODULO(pass.length, pass.piece), pass.run));
    }
    return pass;
}

static struct size region_of(const struct sort *sort, int pass) {
    return PLUS(FIRST_REGION, TIMES(sort->region_bytes, pass % 2));
}

static const struct index *position_of(const struct sort *sort, struct size length,
                                       const char *column) {
    struct code *code = sort->code;
    const struct index *row = index_variable(code, "row", sort->node->ordering->rows, 1);
    return index_scale_add(code, row, length, index_declare(code, "column", length, column));
}

static const char *load_word(const struct sort *sort, const char *column) {
    const struct index *position = position_of(sort, sort->pass.length, column);
    if (sort->pass.number == 0)
        return evaluate(sort->code, sort->node->operands[0], position).text;
    return scratch_load(sort->code, region_of(sort, sort->pass.number - 1), GPUFUSE_U64, position)
        .text;
}

static void store_word(const struct sort *sort, const char *column, const char *text) {
    struct code *code = sort->code;
    const struct index *position = position_of(sort, sort->pass.result_length, column);
    struct value word = value_define(code, GPUFUSE_U64, 1, "%s", text);
    if (!sort->pass.is_last) {
        scratch_store(code, region_of(sort, sort->pass.number), position, word);
        return;
    }
    supply(code, sort->node, position, word);
    sinks_store(code, sort->node->count, position);
}

static int64_t room_for(int64_t words, int64_t most) {
    return power_of_two_from(CLAMP(words, RUN, most));
}

/* Each piece has `span` words of the tile, and at the end `stride` of them. */
static struct size write_tile_sort(const struct sort *sort) {
    struct code *code = sort->code;
    const struct pass *pass = &sort->pass;
    struct size tile = SIZE(code->schedule.tile_n), rows = sort->node->ordering->rows;
    struct size span = pass->is_last ? size_apply(room_for, pass->length, tile) : tile;
    struct size pieces = pass->is_last ? SIZE(1) : OVER_UP(pass->length, tile);
    code_add_function(code, sort_run);
    code_declare_size(code, "rows", rows);
    code_declare_size(code, "span", span);
    code_declare_size(code, "stride", size_apply(room_for, pass->run, tile));
    if (pass->is_last) {
        emit(code, "const index first_row = group * (TILE / span), piece = 0;");
    } else {
        code_declare_size(code, "pieces", pieces);
        emit(code, "const index first_row = group / pieces, piece = group %% pieces;");
    }
    emit(code, "for (int at = item; at < TILE; at += GROUP) {\n"
               "const index row = first_row + (at >> (31 - clz((int)span)));\n"
               "const index place = piece * TILE + (at & (span - 1));\n"
               "ulong word = ULONG_MAX;\n"
               "if (row < rows && place < length) {");
    emit(code, "word = %s;", load_word(sort, "place"));
    emit(code, "}\n"
               "words[0][spaced(at)] = word;\n"
               "}\n"
               "barrier(CLK_LOCAL_MEM_FENCE);\n"
               "for (int at = item * RUN; at < TILE; at += GROUP * RUN)\n"
               "    sort_run(words[0], at);\n"
               "barrier(CLK_LOCAL_MEM_FENCE);\n"
               "int side = 0, live = TILE;\n"
               "for (int width = RUN; width < span; width *= 2) {\n"
               "const int given = min(width, (int)stride), halves = given == stride;\n"
               "live >>= halves;\n"
               "for (int at = item * RUN; at < live; at += GROUP * RUN) {\n"
               "const int skip = at & ((2 * given >> halves) - 1), a = (at - skip) << halves;\n"
               "merge_runs(words[side], a, a + given, a + 2 * given, skip,\n"
               "           words[1 - side] + spaced(at));\n"
               "}\n"
               "side = 1 - side;\n"
               "barrier(CLK_LOCAL_MEM_FENCE);\n"
               "}\n"
               "for (int at = item; at < live; at += GROUP) {\n"
               "const index row = first_row + (at >> (31 - clz((int)stride)));\n"
               "const index rank = at & (stride - 1), place = piece * run + rank;\n"
               "if (row < rows && rank < run && place < result_length) {");
    store_word(sort, "place", "words[side][spaced(at)]");
    emit(code, "}\n}");
    return pass->is_last ? OVER_UP(rows, OVER(tile, span)) : TIMES(rows, pieces);
}

/* `taken` is how many words the first run gives to all before this tile, and to all up to its end.
 * It is at most `left` more than is known so far. A round's probes wait for memory together. */
static void search_runs(const struct sort *sort) {
    struct code *code = sort->code;
    code_define(code, "WAYS", code->family->lone_teams ? 2 : WAYS);
    emit_first(code, "local int taken[2], known[2];");
    emit(code, "for (int end = item; end < 2; end += GROUP)\n"
               "    taken[end] = max(first + end * count - (a + both - b), (index)0);\n"
               "for (index left = given; left > 0; left /= WAYS) {\n"
               "for (int end = item; end < 2; end += GROUP)\n"
               "    known[end] = taken[end];\n"
               "barrier(CLK_LOCAL_MEM_FENCE);\n"
               "for (int probe = item; probe < 2 * (WAYS - 1); probe += GROUP) {\n"
               "const int end = probe & 1;\n"
               "const index skip = first + end * count;\n"
               "const index guess = known[end] + (probe / 2 + 1) * (left / WAYS + 1) - 1;\n"
               "if (guess < min(skip, b - a)) {");
    const char *left = load_word(sort, "a + guess");
    emit(code, "if (%s <= %s)", left, load_word(sort, "b + skip - 1 - guess"));
    emit(code, "    atomic_max(&taken[end], (int)guess + 1);\n"
               "}\n}\n"
               "barrier(CLK_LOCAL_MEM_FENCE);\n"
               "}");
}

static struct size write_merge(const struct sort *sort) {
    struct code *code = sort->code;
    const struct pass *pass = &sort->pass;
    struct size tiles = OVER_UP(pass->run, code->schedule.tile_n);
    struct size pieces = OVER_UP(pass->length, pass->piece);
    code_declare_size(code, "given", OVER(pass->piece, 2));
    code_declare_size(code, "tiles", tiles);
    code_declare_size(code, "pieces", pieces);
    emit(code, "const index row = group / tiles / pieces, piece = group / tiles %% pieces;\n"
               "const index a = piece * 2 * given, b = min(a + given, length);\n"
               "const index both = min(2 * given, length - a), wanted = min(both, run);\n"
               "const index first = min(group %% tiles * TILE, wanted);\n"
               "const int count = min(wanted - first, (index)TILE);");
    search_runs(sort);
    emit(code, "const int middle = taken[1] - taken[0];\n"
               "const index from_a = a + taken[0], from_b = b + first - taken[1];\n"
               "for (int at = item; at < count; at += GROUP) {");
    emit(code, "words[0][spaced(at)] = %s;",
         load_word(sort, "(at < middle ? from_a : from_b) + at"));
    emit(code, "}\n"
               "barrier(CLK_LOCAL_MEM_FENCE);\n"
               "for (int at = item * RUN; at < count; at += GROUP * RUN)\n"
               "    merge_runs(words[0], 0, middle, count, at, words[1] + spaced(at));\n"
               "barrier(CLK_LOCAL_MEM_FENCE);\n"
               "for (int at = item; at < count; at += GROUP) {");
    store_word(sort, "piece * run + first + at", "words[1][spaced(at)]");
    emit(code, "}");
    return TIMES(TIMES(sort->node->ordering->rows, pieces), tiles);
}

static struct outline write_sort(struct code *code, int phase) {
    if (code->schedule.repeat)
        return write_radix(code, phase);
    struct sort sort = {.code = code, .node = code->group->anchor, .pass = pass_after(code, NULL)};
    sort.region_bytes = TIMES(TIMES(sort.node->ordering->rows, sort.pass.result_length), 8);
    while (sort.pass.number < phase)
        sort.pass = pass_after(code, &sort.pass);
    code_define(code, "TILE", code->schedule.tile_n);
    code_define(code, "RUN", RUN);
    code_add_function(code, spaced_function);
    code_add_function(code, merge_runs);
    code_declare_size(code, "length", sort.pass.length);
    code_declare_size(code, "run", sort.pass.run);
    code_declare_size(code, "result_length", sort.pass.result_length);
    emit_first(code, "local ulong words[2][TILE + TILE / 16];");
    emit_work_item(code);
    struct outline outline = {.more = !sort.pass.is_last};
    outline.work_groups = sort.pass.merges ? write_merge(&sort) : write_tile_sort(&sort);
    if (outline.more)
        outline.scratch_bytes = PLUS(region_of(&sort, phase), sort.region_bytes);
    return outline;
}

static bool sort_fits(const struct subject *subject, const struct schedule *schedule) {
    if (schedule->repeat)
        return radix_fits(subject, schedule);
    return schedule->lanes == 1 && is_power_of_two(schedule->tile_n) &&
           schedule->tile_n >= 2 * RUN && schedule->tile_n <= MOST_TILE &&
           (size_t)schedule->tile_n * BYTES_PER_WORD <= subject->target->local_bytes;
}

static struct schedule schedule_for(const struct subject *subject, int tile) {
    int items = subject->family->lone_teams ? 1 : subject_work_group(subject, tile / RUN);
    return (struct schedule){.work_group = items, .lanes = 1, .tile_n = tile};
}

/* Its twelve kernels then take less time than all the merges. */
static bool suits_radix(const struct subject *subject, int64_t least_length) {
    const struct ordering *ordering = subject->group->anchor->ordering;
    int64_t length = size_estimate(ordering->length);
    return length >= least_length && size_estimate(ordering->kept) > length / 32 &&
           size_estimate(ordering->rows) * length >= 8 * least_length;
}

/* Short rows take small tiles, of which there are more to fill the device. */
static struct schedule guess_sort(const struct subject *subject) {
    for (int repeat = 16; repeat >= 8 && suits_radix(subject, RADIX_LENGTH); repeat /= 2) {
        struct schedule radix = radix_schedule(repeat);
        if (radix_fits(subject, &radix))
            return radix;
    }
    int64_t length = size_estimate(subject->group->anchor->ordering->length);
    int tile = length <= MOST_TILE / 4 ? MOST_TILE / 4 : MOST_TILE;
    while ((size_t)tile * BYTES_PER_WORD > subject->target->local_bytes)
        tile /= 2;
    return schedule_for(subject, tile);
}

static void propose_sort(struct candidates *candidates) {
    for (int repeat = 16; repeat >= 8 && suits_radix(candidates->subject, RADIX_LENGTH / 8);
         repeat -= 4)
        offer(candidates, radix_schedule(repeat));
    for (int tile = MOST_TILE; tile >= MOST_TILE / 8; tile /= 2)
        offer(candidates, schedule_for(candidates->subject, tile));
}

const struct kind sort_kind = {
    .guess = guess_sort, .fits = sort_fits, .propose = propose_sort, .write = write_sort};
