/* The norm or the map that rides in a thin product (fusion/riders.c). Each row of the tile has a
 * team, which takes a pass along it for each reduction, and one more for the results. */
#include "daemon/kernels/kinds/thin/thin.h"

#define MAX_HELD 8 /* vectors that a member keeps in registers */
#define ROW_GAP 4  /* vectors, which put neighbouring rows in other banks */

struct prologue {
    const struct node *factor;
    struct size length, vectors; /* of a row */
    struct team team;
    int held; /* 0 if each pass is a loop */
    struct chunk chunks[MAX_HELD];
    const struct index *columns[MAX_HELD];
};

/* Codes are so small that reading the rows would take as many loads. */
bool prologue_is_wanted(const struct plan *plan, const struct group *product) {
    return product->prologue ||
           (product->anchor->operands[1]->unpacking && thin_can_keep_rows(plan, product));
}

size_t prologue_local_bytes(const struct group *product, const struct schedule *schedule) {
    const struct node *anchor = product->anchor;
    size_t elements = (size_t)anchor->contraction->k.at_hand + ROW_GAP * (size_t)schedule->lanes;
    return schedule->tile_m * elements * dtype_size(anchor->operands[0]->dtype) +
           schedule->work_group * sizeof(uint64_t);
}

const char *prologue_read(struct code *code, const char *row, const struct index *depth) {
    const struct index *first = index_first_lane(code, depth);
    const struct index *vector = index_divide(code, first, SIZE(depth->lanes)).quotient;
    return PRINT(code, "left[%s][%s]", row, index_text(code, vector));
}

static void declare_chunk(struct code *code, struct prologue *prologue, int i, const char *vector) {
    const struct index *column = prologue->columns[i] = index_declare(
        code, "column", prologue->vectors, PRINT(code, "min(%s, VECTORS - 1)", vector));
    prologue->chunks[i] =
        (struct chunk){.position = index_scale_add(code, prologue->team.row, prologue->length,
                                                   index_lanes(code, column, code->schedule.lanes)),
                       .inside = value_define(code, GPUFUSE_BOOL, 1, "-(%s < VECTORS)", vector)};
}

/* All that it loads is asked for at once, since a wait for memory costs more than the rest. */
static void load_ahead(struct code *code, const struct node *factor, const struct index *position) {
    const struct group *group = code->group;
    if (!group_owns(group, factor)) {
        evaluate(code, factor, position);
        return;
    }
    for (size_t i = group->node_count; i-- > 0;) {
        const struct node *node = group->nodes[i];
        bool is_along = group_owns(group, node) && node->primitive == NODE_SCALAR &&
                        SAME(node->count, factor->count);
        for (int j = 0; is_along && j < node->operand_count; j++)
            if (!group_owns(group, node->operands[j]) &&
                node->operands[j]->primitive != NODE_LITERAL)
                evaluate(code, node->operands[j], position);
    }
}

/* Opens a scope, and returns how many chunks it has. */
static int open_pass(struct code *code, struct prologue *prologue) {
    emit(code, "%s{", prologue->held ? "" : "for (int at = member; at < VECTORS; at += team) ");
    if (!prologue->held)
        declare_chunk(code, prologue, 0, "at");
    return MAX(prologue->held, 1);
}

static void reduce_row(struct code *code, struct prologue *prologue, const struct node *node) {
    struct accumulator sum =
        accumulator_start(code, (struct accumulator){.node = node}, "sum", code->schedule.lanes);
    int count = open_pass(code, prologue);
    accumulator_add_chunks(code, &prologue->team, &sum, prologue->chunks, count);
    emit(code, "}");
    supply(code, node, prologue->team.row, accumulator_finish(code, &prologue->team, sum));
}

static void store_if(struct code *code, const char *condition, struct size count,
                     const struct index *position) {
    emit(code, "if (%s) {", condition);
    sinks_store(code, count, position);
    emit(code, "}");
}

static void keep_row(struct code *code, struct prologue *prologue, const char *words) {
    const struct node *factor = prologue->factor;
    for (int i = 0, count = open_pass(code, prologue); i < count; i++) {
        struct chunk chunk = prologue->chunks[i];
        emit(code, "if (%s) {", chunk.inside.text);
        struct value value =
            value_spread(code, evaluate(code, factor, chunk.position), code->schedule.lanes);
        const char *bits = value_encode(code, value, factor->dtype);
        emit(code, "left[item / team][%s] = as_%s(%s);", index_text(code, prologue->columns[i]),
             words, bits);
        if (group_owns(code->group, factor))
            store_if(code, "stores", factor->count, chunk.position);
        emit(code, "}");
    }
    emit(code, "}");
}

void prologue_write(struct code *code, const struct thin *thin) {
    const struct group *product = code->group, *group = product->prologue;
    int lanes = code->schedule.lanes;
    struct prologue prologue = {.factor = product->anchor->operands[0],
                                .length = thin->sizes->k,
                                .vectors = OVER(thin->sizes->k, lanes)};
    int64_t turns = divide_up(prologue.vectors.at_hand, code->schedule.team);
    prologue.held = turns <= (group ? MAX_HELD / 2 : MAX_HELD) ? (int)turns : 0;
    const char *words =
        storage_name(code, GPUFUSE_U32, lanes * (int)dtype_size(prologue.factor->dtype) / 4);
    code_define(code, "VECTORS", prologue.vectors.at_hand);
    emit_first(code, "local %s left[ROWS][VECTORS + %d];", words, ROW_GAP);
    emit(code, "const int team = GROUP / ROWS, member = item %% team, apart = 1;\n"
               "const bool stores = group < high && first_row + item / team < rows;");

    code->group = group ? group : product;
    code->row = prologue.team.row = thin_open_row(code, thin, "item / team");
    for (int i = 0; i < prologue.held; i++)
        declare_chunk(code, &prologue, i, PRINT(code, "member + %d * team", i));
    for (int i = 0; i < prologue.held; i++)
        load_ahead(code, prologue.factor, prologue.chunks[i].position);
    for (size_t i = group ? group->node_count : 0; i-- > 0;)
        if (group->nodes[i]->primitive == NODE_REDUCE)
            reduce_row(code, &prologue, group->nodes[i]);
    keep_row(code, &prologue, words);
    if (group && group->anchor)
        store_if(code, "stores && member == 0", group->anchor->count, code->row);
    emit(code, "}\nbarrier(CLK_LOCAL_MEM_FENCE);");
    code->group = product;
}
