#include "daemon/graph/match.h"

#include <string.h>

static bool is_scalar(const struct node *node, enum scalar scalar) {
    return node && node->primitive == NODE_SCALAR && node->scalar == scalar;
}

struct node *unkept(struct node *node) {
    while (is_scalar(node, SCALAR_KEEP))
        node = node->operands[0];
    return node;
}

struct node *operand_of(struct node *node, enum scalar scalar, int which) {
    node = unkept(node);
    return is_scalar(node, scalar) ? unkept(node->operands[which]) : NULL;
}

bool is_number(const struct node *node, double number) {
    return node && node->primitive == NODE_LITERAL && node->value.real == number;
}

static bool is_reduction(const struct node *node, enum scalar scalar) {
    return node && node->primitive == NODE_REDUCE && node->scalar == scalar;
}

/* What `node` repeats along the reduced axes, or NULL. */
static struct node *spread_over(struct node *node, const struct reduction *reduction) {
    bool spreads = node && node->primitive == NODE_VIEW &&
                   memcmp(node->layout, &reduction->broadcast, sizeof *node->layout) == 0;
    return spreads ? unkept(node->operands[0]) : NULL;
}

struct node *softmax_exponents(struct node *sums) {
    if (!is_reduction(sums, SCALAR_ADD))
        return NULL;
    struct node *exponents = operand_of(sums->operands[0], SCALAR_EXP, 0);
    struct node *tops = spread_over(operand_of(exponents, SCALAR_SUBTRACT, 1), sums->reduction);
    bool matches = is_reduction(tops, SCALAR_MAX) && tops->reduction == sums->reduction &&
                   unkept(tops->operands[0]) == operand_of(exponents, SCALAR_SUBTRACT, 0);
    return matches ? exponents : NULL;
}
