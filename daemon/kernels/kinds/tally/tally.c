/* Combines integers in bins, by atomics. Their order cannot change a sum or an extreme.
 *
 * Three kernels clear the bins in scratch memory, fill them, and do the work on the result. Where
 * the bins fit in local memory, each work-group fills its own first; and if one work-group can take
 * all the values, that is the only kernel. Otherwise it has a few slots, each for the first bin to
 * ask for it, so that a bin which most values go to holds nobody up. Bins that would not stay in
 * the cache are cut into `parts`, and the values are read for each in turn.
 *
 * OpenCL promises atomics of 32 bits only. A longer sum can be kept in halves, and whoever makes
 * the low one overflow carries into the high one.
 *
 * Reals are added exactly, as integers. Their exponents are cut into *bands* of `SPAN`, and a bin
 * has a long word for each band. The halves of one more count the infinities of either sign. If
 * the range of the exponents is given, the words of other bands are never touched. */
#include "daemon/kernels/kinds/kind.h"

#define MAX_REPEAT 16384
#define MOST_LOCAL_BYTES (32 << 10)
#define MOST_CACHED_BYTES (256 << 10)
#define MAX_PARTS 8
#define CACHE_BYTES_EACH (192 << 10) /* compute unit of a GPU */
#define MOST_SLOTS 2048
#define BINS_EACH 4   /* for a work-item that clears or finishes them */
#define EXPONENTS 254 /* of finite numbers, if the subnormal ones share the least */
#define WIDEST_SPAN 16
#define SPARE_BITS 40 /* of a long word, beside a significand */

static const char put_word[] = //
    "void put_${space}(${space} ${type} *bin, ${type} value) {\n"
    "atomic_${operation}(bin, value);\n"
    "}";

static const char put_halves[] = //
    "void put_${space}(${space} ${type} *bin, ${type} value) {\n"
    "${space} uint *halves = (${space} uint *)bin;\n"
    "const uint low = (uint)value;\n"
    "const uint high = (uint)((ulong)value >> 32) + (atomic_add(halves, low) > ~low);\n"
    "if (high != 0)\n"
    "    atomic_add(halves + 1, high);\n"
    "}";

static const char put_long[] = //
    "#pragma OPENCL EXTENSION cl_khr_int64_base_atomics : enable\n"
    "void put_global(global ${type} *bin, ${type} value) {\n"
    "atom_add(bin, value);\n"
    "}";

static const char band_of[] = //
    "int band_of(uint exponent) {\n"
    "return exponent == 255 ? BANDS : (max(exponent, 1u) - 1) / SPAN;\n"
    "}";

static const char split_real[] = //
    "long word_of(float x) {\n"
    "const uint size = as_uint(x) & 0x7fffffff, exponent = max(size >> 23, 1u) - 1;\n"
    "const long word = (long)(size - (exponent << 23)) << exponent % SPAN;\n"
    "if (exponent == 254)\n"
    "    return (x != -INFINITY) + ((long)(x != INFINITY) << 32);\n"
    "return as_int(x) < 0 ? -word : word;\n"
    "}";

static const char join_real[] = //
    "float real_of(long word, int band) {\n"
    "if (band == BANDS)\n"
    "    return ((uint)word ? INFINITY : 0) - (word >> 32 ? INFINITY : 0);\n"
    "return (float)word * 0x1p-23f * as_float((band * SPAN + 1) << 23);\n"
    "}";

struct tally {
    struct code *code;
    const struct node *node;
    struct value identity; /* of a word */
    const char *type;
    struct size words;
};

static enum gpufuse_dtype word_dtype(const struct node *node) {
    return dtype_is_float(node->dtype) ? GPUFUSE_I64 : node->dtype;
}

static bool takes_few(const struct node *node) {
    return node->operand_count > 2 && !dtype_is_float(node->dtype);
}

static int64_t local_words(const struct target *target, const struct node *node) {
    size_t most = target->family->lone_teams ? MOST_CACHED_BYTES : MOST_LOCAL_BYTES;
    return (int64_t)(MIN(target->local_bytes, most) / dtype_size(word_dtype(node)));
}

/* As wide as leaves a word room for all the terms. */
static int span_of(const struct node *node) {
    int span = WIDEST_SPAN;
    while (IS_LESS(INT64_C(1) << (SPARE_BITS - span), node->ordering->length))
        span--;
    return span;
}

static int64_t words_each(const struct node *node) {
    return dtype_is_float(node->dtype) ? divide_up(EXPONENTS, span_of(node)) + 1 : 1;
}

static void put(const struct tally *tally, bool is_local, const char *word, const char *value) {
    struct code *code = tally->code;
    const char *space = is_local ? "local" : "global";
    const char *function = dtype_size(tally->identity.dtype) < 8         ? put_word
                           : code->target->has_long_atomics && !is_local ? put_long
                                                                         : put_halves;
    code_add_function(code, FILL(code, function, "space", space, "type", tally->type, "operation",
                                 scalar_rules[tally->node->scalar].name));
    emit(code, "if (%s != %s)\n    put_%s(&%s, %s);", value, tally->identity.text, space, word,
         value);
}

static const char *shared_words(const struct tally *tally) {
    return PRINT(tally->code, "((global %s *)%s)", tally->type, code_scratch(tally->code));
}

static void put_shared(const struct tally *tally, const char *place, const char *value) {
    put(tally, false, PRINT(tally->code, "%s[%s]", shared_words(tally), place), value);
}

static struct size count_blocks(const struct code *code) {
    return OVER_UP(code->group->anchor->ordering->length,
                   (int64_t)code->schedule.work_group * code->schedule.repeat);
}

/* Opens a loop over a vector's lanes, and gives the texts of one's bin and value. The last vector
 * overlaps its neighbour, and leaves out the lanes that they share. */
static void open_lanes(struct code *code, const struct node *node, const char *texts[2]) {
    int lanes = code->schedule.lanes;
    code_rely_on(code, lanes, node->ordering->length);
    const struct index *first =
        index_declare(code, "first", MINUS(node->ordering->length, lanes - 1),
                      PRINT(code, "min(at, length - %d)", lanes));
    const struct index *at =
        index_scale_add(code, first, 1, index_lanes(code, index_constant(code, 0), lanes));
    for (int i = 0; i < 2; i++) {
        struct value value = value_spread(code, evaluate(code, node->operands[i], at), lanes);
        emit(code, "const union { %s vector; %s lanes[%d]; } operand%d = {%s};",
             type_name(code, value.dtype, lanes), type_name(code, value.dtype, 1), lanes, i,
             value.text);
        texts[i] = PRINT(code, "operand%d.lanes[lane]", i);
    }
    emit(code, "for (int lane = at - %s; lane < %d; lane++) {", index_text(code, first), lanes);
}

static void close_values(struct code *code) {
    emit(code, code->schedule.lanes > 1 ? "}\n}" : "}");
}

/* Opens a loop over the work-group's share, in which `value` is to go to the word at `place`. */
static void open_values(const struct tally *tally) {
    struct code *code = tally->code;
    const struct node *node = tally->node;
    code_declare_size(code, "length", node->ordering->length);
    code_declare_size(code, "share", (int64_t)code->schedule.work_group * code->schedule.repeat);
    int parts = MAX(code->schedule.parts, 1), lanes = code->schedule.lanes;
    if (parts > 1) {
        code_declare_size(code, "blocks", count_blocks(code));
        code_declare_size(code, "range", OVER_UP(node->count, parts));
    }
    emit(code,
         "const index block = %s, end = min((block + 1) * share, length);\n"
         "for (index at = block * share + item; at < end; at += %s) {",
         parts > 1 ? "group % blocks, least = group / blocks * range" : "group",
         lanes > 1 ? NUMBER(code, lanes) : "GROUP");
    const struct index *at = index_variable(code, "at", node->ordering->length, 1);
    if (takes_few(node))
        emit(code, "if (!%s)\n    continue;", evaluate(code, node->operands[2], at).text);
    const char *texts[2] = {0};
    if (lanes > 1)
        open_lanes(code, node, texts);
    const char *place = lanes > 1 ? texts[0] : evaluate(code, node->operands[0], at).text;
    if (parts > 1)
        emit(code, "if (%s < least || %s >= least + range)\n    continue;", place, place);
    const char *value = lanes > 1 ? texts[1] : evaluate(code, node->operands[1], at).text;
    if (dtype_is_float(node->dtype)) {
        code_add_function(code, split_real);
        place = PRINT(code, "%s + band_of(as_uint(%s) >> 23 & 255) * bins", place, value);
        value = PRINT(code, "word_of(%s)", value);
    }
    emit(code, "const index place = %s;\nconst %s value = %s;", place, tally->type, value);
}

static bool has_range(const struct node *node) {
    return node->operand_count > 2 && dtype_is_float(node->dtype);
}

/* The head of a loop over the bands that may hold something. */
static const char *bands_loop(const struct tally *tally) {
    struct code *code = tally->code;
    if (!has_range(tally->node))
        return "#pragma unroll\nfor (int band = 0; band <= BANDS; band++)";
    const char *range = evaluate(code, tally->node->operands[2], index_constant(code, 0)).text;
    return PRINT(code, "for (int band = band_of(%s & 255); band <= band_of(%s >> 8 & 255); band++)",
                 range, range);
}

static void finish_bin(const struct tally *tally, const char *words) {
    struct code *code = tally->code;
    const struct node *node = tally->node;
    const char *total = PRINT(code, "%s[bin]", words);
    if (dtype_is_float(node->dtype)) {
        code_add_function(code, join_real);
        emit(code,
             "float sum = 0;\n"
             "%s\n"
             "    sum += real_of(%s[bin + band * bins], band);",
             bands_loop(tally), words);
        total = "sum";
    }
    const struct index *bin = index_variable(code, "bin", node->count, 1);
    supply(code, node, bin, value_define(code, node->dtype, 1, "%s", total));
    sinks_store(code, node->count, bin);
}

static void fill_own_bins(const struct tally *tally, bool is_alone) {
    struct code *code = tally->code;
    emit_first(code, "local %s own[%d];", tally->type, (int)local_words(code->target, tally->node));
    emit(code,
         "for (index place = item; place < words; place += GROUP)\n"
         "    own[place] = %s;\n"
         "barrier(CLK_LOCAL_MEM_FENCE);",
         tally->identity.text);
    open_values(tally);
    if (code->schedule.work_group > 1) {
        put(tally, true, "own[place]", "value");
    } else {
        struct value pair[] = {tally->identity, tally->identity};
        pair[0].text = "own[place]";
        pair[1].text = "value";
        emit(code, "own[place] = %s;", value_apply(code, tally->node->scalar, pair).text);
    }
    close_values(code);
    emit(code, "barrier(CLK_LOCAL_MEM_FENCE);");
    if (is_alone) {
        emit(code, "for (index bin = item; bin < bins; bin += GROUP) {");
        finish_bin(tally, "own");
    } else {
        emit(code, "for (index place = item; place < words; place += GROUP) {");
        put_shared(tally, "place", "own[place]");
    }
    emit(code, "}");
}

static void fill_through_slots(const struct tally *tally) {
    struct code *code = tally->code;
    int64_t slots = MIN(
        power_of_two_from((int64_t)code->schedule.work_group * code->schedule.repeat), MOST_SLOTS);
    while (slots > local_words(code->target, tally->node) / 2)
        slots /= 2;
    code_define(code, "SLOTS", slots);
    emit_first(code, "local %s own[SLOTS];", tally->type);
    emit_first(code, "local int owners[SLOTS];");
    emit(code,
         "for (int slot = item; slot < SLOTS; slot += GROUP)\n"
         "    own[slot] = %s, owners[slot] = -1;\n"
         "barrier(CLK_LOCAL_MEM_FENCE);",
         tally->identity.text);
    open_values(tally);
    emit(code,
         "const uint key = place, slot = (key ^ key / SLOTS ^ key / SLOTS / SLOTS) %% SLOTS;\n"
         "const int owner = atomic_cmpxchg(&owners[slot], -1, (int)place);\n"
         "if (owner < 0 || owner == place) {");
    put(tally, true, "own[slot]", "value");
    emit(code, "} else {");
    put_shared(tally, "place", "value");
    emit(code, "}\n}\n"
               "barrier(CLK_LOCAL_MEM_FENCE);\n"
               "for (int slot = item; slot < SLOTS; slot += GROUP) {");
    put_shared(tally, "owners[slot]", "own[slot]");
    emit(code, "}");
}

static void fill_directly(const struct tally *tally) {
    open_values(tally);
    put_shared(tally, "place", "value");
    close_values(tally->code);
}

static struct size sweep_bins(const struct tally *tally, bool clears) {
    struct code *code = tally->code;
    bool by_words = clears && !has_range(tally->node);
    int64_t words_read = clears || has_range(tally->node) ? 1 : words_each(tally->node);
    int each = code->family->lone_teams ? 4096 : (int)divide_up(BINS_EACH, words_read);
    code_define(code, "SHARE", (int64_t)code->schedule.work_group * each);
    emit(code,
         "const index end = min((group + 1) * SHARE, %s);\n"
         "for (index bin = group * SHARE + item; bin < end; bin += GROUP) {",
         by_words ? "words" : "bins");
    if (by_words)
        emit(code, "%s[bin] = %s;", shared_words(tally), tally->identity.text);
    else if (clears)
        emit(code, "%s\n    %s[bin + band * bins] = 0;", bands_loop(tally), shared_words(tally));
    else
        finish_bin(tally, shared_words(tally));
    emit(code, "}");
    return OVER_UP(by_words ? tally->words : tally->node->count,
                   (int64_t)code->schedule.work_group * each);
}

static struct outline write_tally(struct code *code, int phase) {
    const struct node *node = code->group->anchor;
    enum gpufuse_dtype dtype = word_dtype(node);
    struct tally tally = {.code = code,
                          .node = node,
                          .identity =
                              value_literal(code, dtype, scalar_identity(node->scalar, dtype)),
                          .type = type_name(code, dtype, 1),
                          .words = TIMES(node->count, words_each(node))};
    struct size work_groups = TIMES(count_blocks(code), MAX(code->schedule.parts, 1));
    bool has_own_bins = CAN_ASSUME_AT_MOST(tally.words, local_words(code->target, node));
    if (dtype_is_float(node->dtype)) {
        code_define(code, "SPAN", span_of(node));
        code_define(code, "BANDS", words_each(node) - 1);
        code_add_function(code, band_of);
    }
    code_declare_size(code, "bins", node->count);
    code_declare_size(code, "words", tally.words);
    emit_work_item(code);
    if (has_own_bins && CAN_ASSUME_AT_MOST(work_groups, 1)) {
        fill_own_bins(&tally, true);
        return (struct outline){.work_groups = SIZE(1)};
    }
    struct outline outline = {.work_groups = work_groups,
                              .more = phase < 2,
                              .scratch_bytes = TIMES(tally.words, dtype_size(dtype))};
    if (phase != 1)
        outline.work_groups = sweep_bins(&tally, phase == 0);
    else if (has_own_bins)
        fill_own_bins(&tally, false);
    else if (!code->family->lone_teams && CAN_ASSUME_AT_MOST(tally.words, INT32_MAX))
        fill_through_slots(&tally);
    else
        fill_directly(&tally);
    return outline;
}

/* A work-item that is alone works out many values in vectors, and then puts them one by one. */
static int lone_lanes(const struct subject *subject) {
    const struct node *node = subject->group->anchor;
    int lanes = subject_lanes(subject);
    bool is_long = size_estimate(node->ordering->length) > MAX_REPEAT && !takes_few(node);
    return subject->family->lone_teams && is_long && AT_MOST_AT_HAND(lanes, node->ordering->length)
               ? lanes
               : 1;
}

static bool tally_fits(const struct subject *subject, const struct schedule *schedule) {
    bool has_lanes = schedule->work_group == 1 && schedule->lanes == lone_lanes(subject) &&
                     schedule->repeat % schedule->lanes == 0;
    return (schedule->lanes == 1 || has_lanes) && schedule->repeat > 0 &&
           schedule->repeat <= MAX_REPEAT && schedule->work_group <= 1024 &&
           schedule->parts <= MAX_PARTS;
}

/* Most reals fall in one band. Long integers mostly come with a scale for each bin. */
static int guess_parts(const struct subject *subject) {
    const struct node *node = subject->group->anchor;
    int64_t bins = size_estimate(node->count);
    int64_t each = dtype_is_float(node->dtype) ? 8 : dtype_size(node->dtype) == 8 ? 12 : 4;
    int64_t parts = divide_up(bins, subject->target->compute_units * (CACHE_BYTES_EACH / each));
    return parts > 1 && parts <= MAX_PARTS && !takes_few(node) &&
                   size_estimate(node->ordering->length) >= bins
               ? (int)parts
               : 0;
}

/* A work-group with bins of its own takes many values, to pay for handing them over. */
static struct schedule guess_tally(const struct subject *subject) {
    const struct node *node = subject->group->anchor;
    if (subject->family->lone_teams)
        return (struct schedule){
            .work_group = 1, .lanes = lone_lanes(subject), .repeat = MAX_REPEAT};
    int items = subject_work_group(subject, 256);
    int64_t even = size_estimate(node->ordering->length) / items /
                   (8 * (int64_t)subject->target->compute_units);
    bool has_own_bins =
        size_estimate(node->count) * words_each(node) <= local_words(subject->target, node);
    int repeat = (int)power_of_two_from(CLAMP(even, has_own_bins ? 16 : 4, has_own_bins ? 256 : 8));
    return (struct schedule){
        .work_group = items, .lanes = 1, .repeat = repeat, .parts = guess_parts(subject)};
}

static void propose_tally(struct candidates *candidates) {
    struct schedule other = candidates->first;
    for (other.repeat *= 4; other.repeat >= MAX(candidates->first.repeat / 4, 1); other.repeat /= 2)
        offer(candidates, other);
}

const struct kind tally_kind = {
    .guess = guess_tally, .fits = tally_fits, .propose = propose_tally, .write = write_tally};
