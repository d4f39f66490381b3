/* Combines integers in bins, by atomics. Their order cannot change a sum or an extreme.
 *
 * Three kernels clear the bins in scratch memory, fill them, and do the work on the result. Where
 * the bins fit in local memory, each work-group fills its own first; and if one work-group can take
 * all the values, that is the only kernel. OpenCL promises atomics of 32 bits only, so a longer sum
 * is kept in halves, and whoever makes the low one overflow carries into the high one. */
#include "daemon/kernels/kinds/kind.h"

#define MAX_REPEAT 16384
#define MOST_LOCAL_BYTES (32 << 10)
#define MOST_CACHED_BYTES (256 << 10)
#define BINS_EACH 4 /* for a work-item that clears or finishes them */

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

struct tally {
    struct code *code;
    const struct node *node;
    const char *type;
    struct value identity;
};

static int64_t local_bins(const struct target *target, const struct node *node) {
    size_t most = target->family->lone_teams ? MOST_CACHED_BYTES : MOST_LOCAL_BYTES;
    return (int64_t)(MIN(target->local_bytes, most) / dtype_size(node->dtype));
}

static void put(const struct tally *tally, const char *space, const char *bin, struct value value) {
    struct code *code = tally->code;
    code_add_function(code, FILL(code, dtype_size(tally->node->dtype) == 8 ? put_halves : put_word,
                                 "space", space, "type", tally->type, "operation",
                                 scalar_rules[tally->node->scalar].name));
    emit(code, "if (%s != %s)\n    put_%s(&%s, %s);", value.text, tally->identity.text, space, bin,
         value.text);
}

static const char *shared_bin(const struct tally *tally, const char *bin) {
    return PRINT(tally->code, "((global %s *)%s)[%s]", tally->type, code_scratch(tally->code), bin);
}

static void put_values(const struct tally *tally, bool has_own_bins) {
    struct code *code = tally->code;
    const struct node *node = tally->node;
    code_declare_size(code, "length", node->ordering->length);
    code_declare_size(code, "share", (int64_t)code->schedule.work_group * code->schedule.repeat);
    emit(code, "const index end = min((group + 1) * share, length);\n"
               "for (index at = group * share + item; at < end; at += GROUP) {");
    const struct index *at = index_variable(code, "at", node->ordering->length, 1);
    const char *bin = evaluate(code, node->operands[0], at).text;
    struct value value = evaluate(code, node->operands[1], at);
    if (!has_own_bins) {
        put(tally, "global", shared_bin(tally, bin), value);
    } else if (code->schedule.work_group > 1) {
        put(tally, "local", PRINT(code, "own[%s]", bin), value);
    } else {
        struct value pair[] = {value_define(code, node->dtype, 1, "own[%s]", bin), value};
        emit(code, "own[%s] = %s;", bin, value_apply(code, node->scalar, pair).text);
    }
    emit(code, "}");
}

static void finish_bin(const struct tally *tally, const char *text) {
    struct code *code = tally->code;
    const struct index *bin = index_variable(code, "bin", tally->node->count, 1);
    supply(code, tally->node, bin, value_define(code, tally->node->dtype, 1, "%s", text));
    sinks_store(code, tally->node->count, bin);
}

static void fill_own_bins(const struct tally *tally, bool is_alone) {
    struct code *code = tally->code;
    emit_first(code, "local %s own[%d];", tally->type, (int)local_bins(code->target, tally->node));
    emit(code,
         "for (index bin = item; bin < bins; bin += GROUP)\n"
         "    own[bin] = %s;\n"
         "barrier(CLK_LOCAL_MEM_FENCE);",
         tally->identity.text);
    put_values(tally, true);
    emit(code, "barrier(CLK_LOCAL_MEM_FENCE);\n"
               "for (index bin = item; bin < bins; bin += GROUP) {");
    if (is_alone)
        finish_bin(tally, "own[bin]");
    else
        put(tally, "global", shared_bin(tally, "bin"),
            value_define(code, tally->node->dtype, 1, "own[bin]"));
    emit(code, "}");
}

static struct size sweep_bins(const struct tally *tally, bool clears) {
    struct code *code = tally->code;
    int share = code->schedule.work_group * (code->family->lone_teams ? 4096 : BINS_EACH);
    code_define(code, "SHARE", share);
    emit(code, "const index end = min((group + 1) * SHARE, bins);\n"
               "for (index bin = group * SHARE + item; bin < end; bin += GROUP) {");
    if (clears)
        emit(code, "%s = %s;", shared_bin(tally, "bin"), tally->identity.text);
    else
        finish_bin(tally, shared_bin(tally, "bin"));
    emit(code, "}");
    return OVER_UP(tally->node->count, share);
}

static struct outline write_tally(struct code *code, int phase) {
    const struct node *node = code->group->anchor;
    struct tally tally = {
        .code = code,
        .node = node,
        .type = type_name(code, node->dtype, 1),
        .identity = value_literal(code, node->dtype, scalar_identity(node->scalar, node->dtype))};
    struct size length = node->ordering->length;
    int64_t share = (int64_t)code->schedule.work_group * code->schedule.repeat;
    bool has_own_bins = CAN_ASSUME_AT_MOST(node->count, local_bins(code->target, node));
    code_declare_size(code, "bins", node->count);
    emit_work_item(code);
    if (has_own_bins && CAN_ASSUME_AT_MOST(length, share)) {
        fill_own_bins(&tally, true);
        return (struct outline){.work_groups = SIZE(1)};
    }
    struct outline outline = {.work_groups = OVER_UP(length, share),
                              .more = phase < 2,
                              .scratch_bytes = TIMES(node->count, dtype_size(node->dtype))};
    if (phase != 1)
        outline.work_groups = sweep_bins(&tally, phase == 0);
    else if (has_own_bins)
        fill_own_bins(&tally, false);
    else
        put_values(&tally, false);
    return outline;
}

static bool tally_fits(const struct subject *subject, const struct schedule *schedule) {
    (void)subject;
    return schedule->lanes == 1 && schedule->repeat > 0 && schedule->repeat <= MAX_REPEAT &&
           schedule->work_group <= 1024;
}

/* A work-group with bins of its own takes many values, to pay for handing them over. */
static struct schedule guess_tally(const struct subject *subject) {
    const struct node *node = subject->group->anchor;
    if (subject->family->lone_teams)
        return (struct schedule){.work_group = 1, .lanes = 1, .repeat = MAX_REPEAT};
    int items = subject_work_group(subject, 256);
    int64_t even = size_estimate(node->ordering->length) / items /
                   (8 * (int64_t)subject->target->compute_units);
    bool has_own_bins = size_estimate(node->count) <= local_bins(subject->target, node);
    return (struct schedule){.work_group = items,
                             .lanes = 1,
                             .repeat =
                                 has_own_bins ? (int)power_of_two_from(CLAMP(even, 16, 256)) : 4};
}

static void propose_tally(struct candidates *candidates) {
    struct schedule other = candidates->first;
    for (other.repeat *= 4; other.repeat >= MAX(candidates->first.repeat / 4, 1); other.repeat /= 2)
        offer(candidates, other);
}

const struct kind tally_kind = {
    .guess = guess_tally, .fits = tally_fits, .propose = propose_tally, .write = write_tally};
