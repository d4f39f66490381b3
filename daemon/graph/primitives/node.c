#include "daemon/graph/primitives/node.h"

#include <string.h>

#define IDENTITY_BYTES offsetof(struct node, builder)
#define MAX_TABLE_ELEMENTS (1 << 25)

bool node_is_leaf(const struct node *node) {
    return node->operand_count == 0;
}

bool node_is_fixed(const struct node *node) {
    return node->weights > 0 && !node->varying;
}

/* What is computed from constants alone is prepared once, unless it is much larger than they are
 * (a broadcast would fill memory) or can fail (a fault belongs to a job). */
static void derive_stage(struct node *node) {
    node->weights = node->primitive == NODE_CONSTANT ? node->count : 0;
    node->varying = node->primitive == NODE_INPUT || node->primitive == NODE_PRODUCTS ||
                    (node->primitive == NODE_GATHER && node->gathering->checked) ||
                    (node->primitive >= NODE_REDUCE && node->builder->loops_can_fail);
    for (int i = 0; i < node->operand_count; i++) {
        node->weights += node->operands[i]->weights;
        node->varying |= node->operands[i]->varying;
    }
    if (node->primitive != NODE_VIEW && node->weights > 0 && node->count > 4 * node->weights)
        node->varying = true;
    node->weights = MIN(node->weights, node->count);
}

static struct node *intern(struct builder *builder, const struct node *draft) {
    void **slot = map_slot(builder->arena, &builder->interned_nodes, draft, IDENTITY_BYTES);
    if (*slot)
        return *slot;
    struct node *node = *slot = NEW(builder->arena, struct node);
    memcpy(node, draft, IDENTITY_BYTES);
    node->builder = builder;
    node->id = builder->node_count;
    node->origin = builder->operation;
    node->anchored = node->primitive >= NODE_WINDOW;
    for (int i = 0; i < node->operand_count; i++)
        node->anchored |= node->operands[i]->anchored;
    derive_stage(node);
    APPEND(builder->arena, builder->nodes, builder->node_count, node);
    return node;
}

struct node *node_literal(struct builder *builder, enum gpufuse_dtype dtype, union element value,
                          bool parameter) {
    return intern(builder, &(struct node){NODE_LITERAL, dtype, .count = 1, .value = value,
                                          .parameter = parameter});
}

union element *builder_table(struct builder *builder, int64_t count) {
    builder->table_elements += count;
    if (builder->table_elements > MAX_TABLE_ELEMENTS)
        arena_fail(builder->arena, GPUFUSE_ERROR_LIMIT,
                   "planning needs tables of more than 2^25 indices, weights and sizes");
    return NEW_ARRAY(builder->arena, union element, count);
}

struct node *node_table(struct builder *builder, enum gpufuse_dtype dtype, int64_t count,
                        const union element *elements, bool secret) {
    if (count == 0)
        return node_literal(builder, dtype, (union element){0}, false);
    if (count == 1 && !secret)
        return node_literal(builder, dtype, elements[0], true);
    return intern(builder, &(struct node){NODE_TABLE, dtype, .count = count, .elements = elements,
                                          .secret = secret});
}

struct node *node_make(struct builder *builder, struct node draft) {
    if (draft.count == 0)
        return node_literal(builder, draft.dtype, (union element){0}, false);
    while (draft.operand_count < MAX_OPERANDS && draft.operands[draft.operand_count])
        draft.operand_count++;
    struct node *folded = node_fold(builder, &draft);
    return folded ? folded : intern(builder, &draft);
}
