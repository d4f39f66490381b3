/* The first few words of long rows, on a CPU. A heap holds the least so far, and most vectors have
 * no word below its top. Few rows are split into `parts`, and a second kernel selects among theirs.
 */
#include "daemon/kernels/targets/cpu/kinds.h"
#include "daemon/kernels/writer/functions.h"

#define MOST_KEPT 1024
#define LEAST_RATIO 16 /* of a row, or of a part, to what is kept */
#define LEAST_LENGTH 128
#define LEAST_SPAN 8192
#define MOST_SPAN (1 << 22)

static const char replace_top[] = //
    "void replace_top(local ulong *heap, int count, ulong word) {\n"
    "int at = 0;\n"
    "for (int child = 1; child < count; at = child, child = 2 * child + 1) {\n"
    "child += child + 1 < count && heap[child + 1] > heap[child];\n"
    "if (heap[child] <= word)\n"
    "    break;\n"
    "heap[at] = heap[child];\n"
    "}\n"
    "heap[at] = word;\n"
    "}";

/* Of so many lanes from the variable `at` on, in the row of this length. */
static const struct index *position_of(struct code *code, struct size length, int lanes) {
    const struct index *row = index_variable(code, "row", code->group->anchor->ordering->rows, 1);
    const struct index *at = index_variable(code, "at", GREATER(MINUS(length, lanes - 1), 1), 1);
    const struct index *spread = index_lanes(code, index_constant(code, 0), lanes);
    return index_scale_add(code, row, length, index_scale_add(code, at, 1, spread));
}

static void offer_word(struct code *code, const char *word) {
    emit(code, "if (%s < heap[0])\n    replace_top(heap, kept, %s);", word, word);
}

static void offer_elements(struct code *code) {
    const struct node *node = code->group->anchor;
    struct size length = node->ordering->length;
    int lanes = code->schedule.lanes;
    code_declare_size(code, "length", length);
    code_declare_size(code, "span", OVER_UP(length, code->schedule.parts));
    code_bound_size(code, length, INT32_MAX / 2);
    emit(code,
         "const index end = min((part + 1) * span, length);\n"
         "index at = part * span;\n"
         "for (; at + %d <= end; at += %d) {",
         lanes, lanes);
    struct value words = value_spread(
        code, evaluate(code, node->operands[0], position_of(code, length, lanes)), lanes);
    struct value top = value_define(code, GPUFUSE_U64, 1, "heap[0]");
    emit(code,
         "if (%s(%s)) {\n"
         "const union { ulong%d vector; ulong lanes[%d]; } words = {%s};\n"
         "for (int lane = 0; lane < %d; lane++) {",
         function_of_builtin(code, "any", GPUFUSE_I32, lanes), COMPUTE(code, LESS, words, top).text,
         lanes, lanes, words.text, lanes);
    offer_word(code, "words.lanes[lane]");
    emit(code, "}\n}\n}\nfor (; at < end; at++) {");
    offer_word(code, evaluate(code, node->operands[0], position_of(code, length, 1)).text);
    emit(code, "}");
}

static struct outline write_select(struct code *code, int phase) {
    const struct node *node = code->group->anchor;
    struct size rows = node->ordering->rows, kept = node->ordering->kept;
    struct size finalists = TIMES(kept, code->schedule.parts);
    bool is_last = phase > 0 || code->schedule.parts == 1;
    code_rely_on(code, kept, MOST_KEPT);
    code_add_function(code, replace_top);
    code_declare_size(code, "kept", kept);
    code_declare_size(code, "parts", code->schedule.parts);
    cpu_declare_array(code, "ulong", "heap", PRINT(code, "[%d]", MOST_KEPT));
    emit_work_item(code);
    emit(code,
         "const index %s;\n"
         "for (int at = 0; at < kept; at++)\n"
         "    heap[at] = ULONG_MAX;",
         is_last ? "row = group, part = 0" : "row = group / parts, part = group % parts");
    if (phase == 0) {
        offer_elements(code);
    } else {
        emit(code, "for (index at = 0; at < parts * kept; at++) {");
        offer_word(code,
                   scratch_load(code, SIZE(0), GPUFUSE_U64, position_of(code, finalists, 1)).text);
        emit(code, "}");
    }

    emit(code, "for (int left = kept - 1; left >= 0; left--) {\n"
               "const index at = part * kept + left;");
    struct value word = value_define(code, GPUFUSE_U64, 1, "heap[0]");
    const struct index *position = position_of(code, is_last ? kept : finalists, 1);
    if (is_last) {
        supply(code, node, position, word);
        sinks_store(code, node->count, position);
    } else {
        scratch_store(code, SIZE(0), position, word);
    }
    emit(code, "replace_top(heap, left, heap[left]);\n}");
    return (struct outline){.work_groups = TIMES(rows, is_last ? 1 : code->schedule.parts),
                            .more = !is_last,
                            .scratch_bytes = TIMES(TIMES(rows, finalists), is_last ? 0 : 8)};
}

bool cpu_select_suits(const struct subject *subject) {
    const struct ordering *ordering = subject->group->anchor->ordering;
    int64_t length = size_estimate(ordering->length);
    return AT_MOST_AT_HAND(ordering->kept, MOST_KEPT) && length >= LEAST_LENGTH &&
           length >= LEAST_RATIO * size_estimate(ordering->kept) &&
           subject->target->local_bytes >= MOST_KEPT * sizeof(uint64_t) &&
           !subject->target->cuts_loops;
}

static struct schedule guess_select(const struct subject *subject) {
    const struct ordering *ordering = subject->group->anchor->ordering;
    int64_t length = size_estimate(ordering->length);
    int64_t least = MAX(LEAST_SPAN, LEAST_RATIO * size_estimate(ordering->kept));
    int64_t parts = MIN(divide_up(subject->target->compute_units, size_estimate(ordering->rows)),
                        length / least);
    return (struct schedule){.work_group = 1,
                             .lanes = subject_lanes(subject),
                             .parts = (int)MAX(parts, divide_up(length, MOST_SPAN))};
}

/* There is nothing to tune. */
static bool fits_select(const struct subject *subject, const struct schedule *schedule) {
    (void)subject, (void)schedule;
    return false;
}

static void propose_select(struct candidates *candidates) {
    (void)candidates;
}

const struct kind cpu_select_kind = {
    .guess = guess_select, .fits = fits_select, .propose = propose_select, .write = write_select};
