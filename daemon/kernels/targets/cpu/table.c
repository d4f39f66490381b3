#include "daemon/kernels/targets/cpu/table.h"

#define LEVELS 256
#define MOST_CHANNELS 4
#define LEAST_COST 24 /* additions, that a look-up saves */
#define MOST_VISITS 256

/* `top` depends on its position only by `byte` there, and by the remainder of `channels`. */
struct byte_table {
    const struct node *top, *byte;
    int64_t channels;
};

/* After how many positions a view repeats itself; 0 if it takes more than a few. */
static int64_t period_of(const struct layout *layout) {
    int64_t last = layout->shape.rank - 1;
    for (int64_t axis = 0; axis < last; axis++)
        if (!SAME(layout->strides[axis], 0))
            return 0;
    if (last < 0 || SAME(layout->strides[last], 0))
        return 1;
    struct size length = layout->shape.dims[last];
    return !length.formula && length.at_hand <= MOST_CHANNELS ? length.at_hand : 0;
}

/* False if the node depends on anything else, or if the visits run out. */
static bool trace(const struct group *group, const struct node *node, struct byte_table *table,
                  int *visits) {
    bool is_inline = !group_loads(group, node);
    if (node->primitive == NODE_LITERAL)
        return true;
    if (is_inline && node->primitive == NODE_VIEW && period_of(node->layout) > 0) {
        int64_t period = period_of(node->layout), before = table->channels;
        table->channels = MAX(before, period);
        return before == 1 || period == 1 || period == before;
    }
    if (is_inline && node->primitive == NODE_SCALAR) {
        struct byte_table deeper = *table;
        bool holds = --*visits > 0;
        for (int i = 0; holds && i < node->operand_count; i++)
            holds = trace(group, node->operands[i], &deeper, visits);
        if (holds) {
            *table = deeper;
            return true;
        }
    }
    if (node->dtype != GPUFUSE_U8 && node->dtype != GPUFUSE_I8)
        return false;
    table->byte = table->byte ? table->byte : node;
    return table->byte == node;
}

/* The one that saves most; it has no top if none saves enough. A cast to a half type may be left to
 * a store, which would pass the table by. */
static struct byte_table find_table(const struct group *group) {
    struct byte_table best = {0};
    int most_saved = LEAST_COST - 1;
    for (size_t i = 0; i < group->node_count; i++) {
        const struct node *node = group->nodes[i];
        struct byte_table table = {.top = node, .channels = 1};
        int visits = MOST_VISITS, cost = group->placements[node->id].cost;
        if (cost <= most_saved || node->primitive != NODE_SCALAR ||
            (node->scalar == SCALAR_CAST && dtype_is_half(node->dtype)) ||
            !trace(group, node, &table, &visits) || !table.byte ||
            size_estimate(node->count) < size_estimate(group->sinks[0].node->count))
            continue;
        if (cost - group->placements[table.byte->id].cost > most_saved) {
            most_saved = cost - group->placements[table.byte->id].cost;
            best = table;
        }
    }
    return best;
}

bool table_pays(const struct group *group) {
    return find_table(group).top;
}

static struct value look_up(struct code *code, const struct node *node,
                            const struct index *position) {
    const struct byte_table *table = *code_slot(code, &code->tabled);
    struct value byte = evaluate(code, table->byte, position);
    struct value channel =
        index_value(code, index_divide(code, position, SIZE(table->channels)).remainder);
    int lanes = MAX(byte.lanes, channel.lanes);
    struct value entry =
        value_define(code, GPUFUSE_U32, lanes, "(as_%s(%s) & 255) + (convert_%s(%s) << 8)",
                     type_name(code, GPUFUSE_U32, byte.lanes), byte.text,
                     type_name(code, GPUFUSE_U32, channel.lanes), channel.text);
    const char *parts[MAX_LANES];
    for (int lane = 0; lane < lanes; lane++)
        parts[lane] = PRINT(code, "table[%s]", value_part(code, entry, lane, 1).text);
    return value_define(code, node->dtype, lanes, "%s",
                        vector_text(code, type_name(code, node->dtype, lanes), parts, lanes));
}

void table_fill(struct code *code) {
    struct byte_table table = find_table(code->group);
    if (!table.byte)
        return;
    enum gpufuse_dtype dtype = table.byte->dtype;
    emit(code,
         "%s table[%d] __attribute__((aligned(128)));\n"
         "#pragma nounroll\n"
         "for (index vector = 0; vector < %d; vector++) {\n"
         "const index channel = vector / %d;",
         type_name(code, table.top->dtype, 1), LEVELS * (int)table.channels,
         LEVELS * (int)table.channels / MAX_LANES, LEVELS / MAX_LANES);
    const struct index *channel = index_variable(code, "channel", table.channels, 1);
    const struct index *vector =
        index_variable(code, "vector", LEVELS * MOST_CHANNELS / MAX_LANES, 1);
    struct value entry = index_value(code, index_lanes(code, vector, MAX_LANES));
    supply(code, table.byte, channel, value_cast(code, entry, dtype));
    struct value results = value_spread(code, evaluate(code, table.top, channel), MAX_LANES);
    emit(code, "((%s *)table)[vector] = %s;\n}", type_name(code, table.top->dtype, MAX_LANES),
         results.text);
    *code_slot(code, &code->tabled) = arena_copy(code->arena, &table, sizeof table);
    code->tabled = table.top;
    code->look_up = look_up;
}
