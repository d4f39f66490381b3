#include "daemon/graph/primitives/node.h"

#include <string.h>

#define IDENTITY_BYTES offsetof(struct node, builder)
#define MAX_UNPACKING 24
#define MAX_SPELT_ELEMENTS 16
#define MAX_TABLE_ELEMENTS (1 << 25)
#define LEAST_SPREAD 32
#define LEAST_SPREAD_COUNT (1 << 16)

bool node_is_leaf(const struct node *node) {
    return node->operand_count == 0;
}

static bool shape_is_constant(struct shape shape) {
    return layout_is_constant(&(struct layout){.shape = shape});
}

static bool details_are_constant(const struct node *node) {
    switch (node->primitive) {
    case NODE_VIEW:
        return layout_is_constant(node->layout);
    case NODE_PAD:
        return shape_is_constant(node->padding->source) && shape_is_constant(node->padding->before);
    case NODE_CONCAT:
        return !node->concatenation->left.formula && !node->concatenation->right.formula;
    case NODE_GATHER:
    case NODE_SEARCH:
    case NODE_STRETCH:
        return layout_is_constant(&node->gathering->layout) && !node->gathering->length.formula &&
               !node->gathering->stride.formula;
    case NODE_REDUCE:
        return layout_is_constant(&node->reduction->columns);
    case NODE_SORT:
    case NODE_TALLY:
        return !node->ordering->length.formula;
    case NODE_CONTRACTION:
        return !node->contraction->k.formula;
    default:
        return true;
    }
}

bool node_is_constant(const struct node *node) {
    return !node->count.formula && !node->sizes && details_are_constant(node);
}

bool node_is_carried(const struct node *node) {
    const struct node *source = node->primitive == NODE_PAD ? node->operands[0] : node;
    return source->primitive == NODE_INPUT && node->builder->inputs[source->port].is_carried;
}

bool node_is_fixed(const struct node *node) {
    return node->weights > 0 && !node->varying;
}

bool node_is_spread(const struct node *node) {
    int64_t count = size_estimate(node->count);
    return count >= LEAST_SPREAD_COUNT && count / LEAST_SPREAD > node->footprint;
}

static int64_t footprint_of(const struct node *node) {
    int64_t count = size_estimate(node->count), most = 0;
    for (int i = 0; i < node->operand_count; i++)
        most = MAX(most, node->operands[i]->footprint);
    return node_is_leaf(node) || node->primitive > NODE_WINDOW || node->primitive == NODE_STORE
               ? count
               : MIN(count, most);
}

static int count_unpacking(const struct node *node) {
    const struct node *source = node->operands[0];
    bool is_scalar = node->primitive == NODE_SCALAR;
    if (!node_is_fixed(node) ||
        !(is_scalar || node->primitive == NODE_VIEW || node->primitive == NODE_UNPACK))
        return 0;
    bool widens =
        node->primitive == NODE_UNPACK || (is_scalar && node->scalar == SCALAR_CAST &&
                                           node_is_bytes(source) && dtype_size(node->dtype) > 1);
    int steps = 0;
    for (int i = 0; i < node->operand_count; i++)
        steps += node->operands[i]->unpacking;
    if (!widens && steps == 0)
        return 0;
    steps += is_scalar ? MAX(scalar_rules[node->scalar].cost, 1) : 1;
    return steps <= MAX_UNPACKING ? steps : 0;
}

/* What is computed from constants alone is prepared once, unless it is much larger than they are
 * (a broadcast would fill memory) or can fail (a fault belongs to a job). */
static void derive_stage(struct node *node) {
    node->weights = node->primitive == NODE_CONSTANT ? node->count.at_hand : 0;
    node->varying = !node_is_constant(node) || node->primitive == NODE_INPUT ||
                    node->primitive == NODE_PRODUCTS || node->primitive == NODE_SEED ||
                    (node->primitive == NODE_GATHER && node->gathering->checked) ||
                    (node->primitive >= NODE_REDUCE && node->builder->loops_can_fail);
    for (int i = 0; i < node->operand_count; i++) {
        node->weights += node->operands[i]->weights;
        node->varying |= node->operands[i]->varying;
    }
    node->unpacking = count_unpacking(node);
    if (node->primitive == NODE_UNPACK)
        node->weights *= 8 / node->bits;
    if (node->primitive != NODE_VIEW && !node->unpacking && node->weights > 0 &&
        node->count.at_hand > 4 * node->weights)
        node->varying = true;
    node->weights = MIN(node->weights, size_estimate(node->count));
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
    node->footprint = footprint_of(node);
    derive_stage(node);
    APPEND(builder->arena, builder->nodes, builder->node_count, node);
    return node;
}

struct node *node_literal(struct builder *builder, enum gpufuse_dtype dtype, union element value,
                          bool parameter) {
    return intern(builder, &(struct node){.primitive = NODE_LITERAL,
                                          .dtype = dtype,
                                          .count = SIZE(1),
                                          .value = value,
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
    return intern(builder, &(struct node){.primitive = NODE_TABLE,
                                          .dtype = dtype,
                                          .count = SIZE(count),
                                          .elements = elements,
                                          .secret = secret});
}

struct node *node_of_known(struct builder *builder, enum gpufuse_dtype dtype, int64_t count,
                           const struct known *elements, bool secret) {
    union element *values = builder_table(builder, count);
    bool has_formulas = false;
    for (int64_t i = 0; i < count; i++) {
        values[i] = elements[i].value;
        has_formulas |= elements[i].size.formula != NULL;
    }
    if (!has_formulas)
        return node_table(builder, dtype, count, values, secret);

    struct node draft = {.dtype = dtype, .count = SIZE(count)};
    if (count == 1) {
        draft.primitive = NODE_LITERAL;
        draft.value = values[0];
        draft.sizes = INTERN(builder, elements->size);
        draft.parameter = true;
        return intern(builder, &draft);
    }
    struct size *sizes = NEW_ARRAY(builder->arena, struct size, count);
    for (int64_t i = 0; i < count; i++)
        sizes[i] = elements[i].size;
    draft.primitive = NODE_TABLE;
    draft.elements = values;
    draft.sizes = sizes;
    draft.secret = secret;
    return intern(builder, &draft);
}

struct node *node_for_device(struct node *node) {
    if (node->primitive != NODE_TABLE || !node->sizes || node->count.at_hand > MAX_SPELT_ELEMENTS)
        return node;
    struct builder *builder = node->builder;
    struct node *list = NULL;
    for (int64_t i = 0; i < node->count.at_hand; i++) {
        struct known known = node_element(node, SIZE(i));
        struct node *element = node_of_known(builder, node->dtype, 1, &known, node->secret);
        struct concatenation lengths = {.left = SIZE(i), .right = SIZE(1)};
        list = !list ? element
                     : intern(builder, &(struct node){.primitive = NODE_CONCAT,
                                                      .dtype = node->dtype,
                                                      .operand_count = 2,
                                                      .count = SIZE(i + 1),
                                                      .operands = {list, element},
                                                      .concatenation = INTERN(builder, lengths)});
    }
    return list;
}

struct node *node_make(struct builder *builder, struct node draft) {
    if (IS_EQUAL(draft.count, 0))
        return node_literal(builder, draft.dtype, (union element){0}, false);
    while (draft.operand_count < MAX_OPERANDS && draft.operands[draft.operand_count])
        draft.operand_count++;
    struct node *folded = node_fold(builder, &draft);
    if (folded)
        return folded;
    for (int i = 0; i < draft.operand_count; i++)
        draft.operands[i] = node_for_device(draft.operands[i]);
    return intern(builder, &draft);
}
