/* Reductions of short rows on a CPU. Lanes take a row each, in runs (writer/run.h), so that none is
 * idle and none need be combined with another. A work-group has `tile_n` rows. */
#include "daemon/kernels/targets/cpu/kinds.h"
#include "daemon/kernels/writer/run.h"

#define LONGEST_ROW 8
#define LEAST_ROWS 1024 /* fewer may as well share the kernel of longer rows */
#define SPAN 1024

/* Opens a loop over the elements of the rows. */
static const struct index *open_row(struct code *code, const struct index *start) {
    const struct reduction *reduction = code->group->anchor->reduction;
    emit(code, "#pragma nounroll\nfor (index column = 0; column < length; column++) {");
    const struct index *column = index_variable(code, "column", reduction->length, 1);
    return index_scale_add(code, index_locate(code, &reduction->columns, column), 1, start);
}

static void write_rows(struct code *code, const struct index *row) {
    const struct group *group = code->group;
    const struct node *anchor = group->anchor;
    const struct index *start = index_locate(code, &anchor->reduction->rows, row);
    code->row = row;
    for (size_t i = group->node_count; i-- > 0;) {
        const struct node *node = group->nodes[i];
        if (node->primitive != NODE_REDUCE)
            continue;
        struct value identity =
            value_literal(code, node->dtype, scalar_identity(node->scalar, node->dtype));
        struct value sum = value_variable(code, "sum", identity, (int)row->lanes);
        const struct index *position = open_row(code, start);
        value_assign(code, sum, accumulate(code, node->scalar, sum, node->operands[0], position));
        emit(code, "}");
        supply(code, node, row, sum);
    }
    sinks_store(code, anchor->operands[0]->count, open_row(code, start));
    emit(code, "}");
    sinks_store(code, anchor->count, row);
}

static struct outline write_reduce(struct code *code, int phase) {
    (void)phase;
    const struct reduction *reduction = code->group->anchor->reduction;
    code_declare_size(code, "length", reduction->length);
    code_rely_on(code, reduction->length, 32 * LONGEST_ROW); /* it is summed in one stretch */
    return (struct outline){.work_groups = runs_write(code, reduction->row_count, write_rows)};
}

bool cpu_short_rows_suit(const struct subject *subject) {
    const struct reduction *reduction = subject->group->anchor->reduction;
    return size_estimate(reduction->length) <= LONGEST_ROW &&
           size_estimate(reduction->row_count) >= LEAST_ROWS && !subject->group->in_place &&
           !subject->target->cuts_loops;
}

static struct schedule guess_reduce(const struct subject *subject) {
    return (struct schedule){.work_group = 1, .lanes = subject_lanes(subject), .tile_n = SPAN};
}

static bool fits_reduce(const struct subject *subject, const struct schedule *schedule) {
    (void)subject;
    return schedule->work_group == 1 && schedule->lanes > 1 && schedule->tile_n == SPAN;
}

static void propose_reduce(struct candidates *candidates) {
    struct schedule wider = candidates->first;
    wider.lanes *= 2;
    offer(candidates, wider);
}

const struct kind cpu_short_rows_kind = {
    .guess = guess_reduce, .fits = fits_reduce, .propose = propose_reduce, .write = write_reduce};
