#include "daemon/graph/primitives/match.h"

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
    return node && node_is_number(node) && node->value.real == number;
}

/* What `node` repeats along the axes that `sums` reduces, or NULL. */
static struct node *spread_over(const struct node *node, const struct node *sums) {
    bool spreads = node && node->primitive == NODE_VIEW &&
                   memcmp(node->layout, &sums->reduction->broadcast, sizeof *node->layout) == 0;
    return spreads ? node->operands[0] : NULL;
}

static bool is_reduction(const struct node *node, enum scalar scalar) {
    return node && node->primitive == NODE_REDUCE && node->scalar == scalar;
}

/* Whether `node` reduces `x` over the same axes as `sums`. */
static bool reduces(struct node *node, enum scalar scalar, struct node *x,
                    const struct node *sums) {
    node = unkept(node);
    return is_reduction(node, scalar) && node->reduction == sums->reduction &&
           unkept(node->operands[0]) == x;
}

struct node *softmax_exponents(struct node *sums) {
    if (!is_reduction(sums, SCALAR_ADD))
        return NULL;
    struct node *d = operand_of(sums->operands[0], SCALAR_EXP, 0);
    struct node *tops = spread_over(operand_of(d, SCALAR_SUBTRACT, 1), sums);
    return reduces(tops, SCALAR_MAX, operand_of(d, SCALAR_SUBTRACT, 0), sums) ? d : NULL;
}

/* Which summand `node` is, and of what. */
static enum summand read_summand(struct node *node, struct node **d) {
    if ((*d = operand_of(node, SCALAR_MULTIPLY, 0)))
        return *d == operand_of(node, SCALAR_MULTIPLY, 1) ? SUMMAND_SQUARE : SUMMAND_OTHER;
    if ((*d = operand_of(node, SCALAR_EXP, 0)))
        return SUMMAND_POWER;
    struct node *test = operand_of(node, SCALAR_WHERE, 0);
    struct node *at_zero = operand_of(node, SCALAR_WHERE, 1);
    struct node *elsewhere = operand_of(node, SCALAR_WHERE, 2);
    *d = operand_of(test, SCALAR_EQUAL, 0);
    if (!is_number(operand_of(test, SCALAR_EQUAL, 1), 0))
        return SUMMAND_OTHER;
    if (is_number(at_zero, 1) && is_number(elsewhere, 0))
        return SUMMAND_PEAK;
    bool slopes = is_number(at_zero, 0) && operand_of(elsewhere, SCALAR_EXP, 0) == *d;
    return slopes ? SUMMAND_SLOPE : SUMMAND_OTHER;
}

/* ReduceLogSumExp takes 0 in place of a greatest that is infinite. */
static struct node *unguarded(struct node *node) {
    struct node *kept = operand_of(node, SCALAR_WHERE, 2);
    struct node *tested = operand_of(operand_of(node, SCALAR_WHERE, 0), SCALAR_IS_INFINITE, 0);
    return kept == tested && is_number(operand_of(node, SCALAR_WHERE, 1), 0) ? kept : node;
}

static bool is_centre(struct node *centre, enum summand summand, struct node *x,
                      const struct node *sums) {
    if (summand != SUMMAND_SQUARE)
        return reduces(summand == SUMMAND_POWER ? unguarded(centre) : centre, SCALAR_MAX, x, sums);
    const struct node *count = operand_of(centre, SCALAR_DIVIDE, 1);
    return count && count->primitive == NODE_LITERAL &&
           (count->sizes ? SURELY_AT_MOST(1, *count->sizes) : count->value.real >= 1) &&
           reduces(operand_of(centre, SCALAR_DIVIDE, 0), SCALAR_ADD, x, sums);
}

struct deviations deviations_of(const struct node *sums) {
    if (!is_reduction(sums, SCALAR_ADD) || !dtype_is_float(sums->dtype))
        return (struct deviations){.summand = SUMMAND_OTHER};
    struct node *d;
    enum summand summand = read_summand(sums->operands[0], &d);
    struct node *x = operand_of(d, SCALAR_SUBTRACT, 0);
    struct node *centre = spread_over(operand_of(d, SCALAR_SUBTRACT, 1), sums);
    if (!centre || dtype_widened(x->dtype) != sums->dtype || !is_centre(centre, summand, x, sums))
        return (struct deviations){.summand = SUMMAND_OTHER};
    return (struct deviations){summand, d->operands[0], centre};
}
