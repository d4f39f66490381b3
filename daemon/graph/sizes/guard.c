/* The questions that leave guards, and what the algebra learns from the answers. */
#include "daemon/graph/sizes/polynomial.h"

#include <stdlib.h>

/* The unknown that is all of a monomial, and is in no other; else NULL. */
static struct unknown *lone_unknown(const struct polynomial *polynomial, int which) {
    const uint32_t *unknowns = polynomial->monomials[which].unknowns;
    bool is_lone = unknowns[0] && !unknowns[1];
    for (int i = 0; i < polynomial->count; i++)
        for (int j = 0; j < MAX_DEGREE; j++)
            is_lone &= i == which || polynomial->monomials[i].unknowns[j] != unknowns[0];
    return is_lone ? unknown_numbered(polynomial->algebra, unknowns[0]) : NULL;
}

/* Takes what is known of a * x + b >= 0 as a bound on x. */
static void learn_bound(const struct polynomial *polynomial) {
    const struct monomial *monomials = polynomial->monomials;
    struct unknown *x = lone_unknown(polynomial, 0);
    if (!x || monomials[0].coefficient < 0 || (polynomial->count > 1 && monomials[1].unknowns[0]))
        return;
    int64_t b = polynomial->count > 1 ? monomials[1].coefficient : 0;
    x->least = MAX(x->least, -number_divide(b, monomials[0].coefficient));
}

/* Solves `zero` = 0 for an unknown: if there is a choice, for one that is a sum of the others. */
static void learn_equation(struct size zero) {
    zero = size_simplify(zero);
    if (!zero.formula)
        return;
    zero = OVER(zero, size_content(zero).coefficient);
    struct unknown *best = NULL;
    struct size solution = {0};
    for (int i = 0; zero.formula && i < zero.formula->count; i++) {
        struct unknown *x = lone_unknown(zero.formula, i);
        struct monomial monomial = zero.formula->monomials[i];
        if (!x || llabs(monomial.coefficient) != 1 || (best && size_least(solution) >= 0))
            continue;
        int64_t sign = monomial.coefficient;
        monomial.coefficient = 1;
        struct sum others = {.count = 1, .monomials = {monomial}};
        sum_add(&others, -sign, zero);
        best = x;
        solution = sum_size(zero.formula->algebra, &others);
    }
    if (!best)
        return;
    best->is_solved = true;
    best->solution = solution;
    zero.formula->algebra->has_learnt = true;
}

static void guard(struct size size, enum relation relation, bool is_required) {
    struct polynomial *polynomial = size.formula;
    if (!polynomial || polynomial->required & 1U << relation)
        return;
    polynomial_keep(polynomial);
    if (!is_required) {
        polynomial->preferred |= 1U << relation;
        return;
    }
    polynomial->required |= 1U << relation;
    if (relation == RELATION_ZERO && !polynomial->algebra->is_settled)
        learn_equation(size);
    else if (relation == RELATION_NOT_NEGATIVE)
        learn_bound(polynomial);
}

/* Of a and b that are in this order at hand. A constant near the end of its type, as in a slice
 * "to the end", is brought nearer, so that the difference has room. */
static void guard_at_most(struct size a, struct size b, bool is_required) {
    if (!b.formula && a.at_hand <= MAX_COEFFICIENT / 2)
        b.at_hand = MIN(b.at_hand, MAX_COEFFICIENT / 2);
    if (!a.formula && b.at_hand >= -MAX_COEFFICIENT / 2)
        a.at_hand = MAX(a.at_hand, -MAX_COEFFICIENT / 2);
    if (!SURELY_AT_MOST(a, b))
        guard(MINUS(b, a), RELATION_NOT_NEGATIVE, is_required);
}

static bool test_at_most(struct size a, struct size b, bool requires_yes, bool requires_no) {
    if (a.at_hand <= b.at_hand)
        guard_at_most(a, b, requires_yes);
    else
        guard_at_most(PLUS(b, 1), a, requires_no);
    return a.at_hand <= b.at_hand;
}

bool size_is_less(struct size a, struct size b) {
    return !test_at_most(b, a, true, true);
}

bool size_can_assume_at_most(struct size a, struct size b) {
    return test_at_most(a, b, true, false);
}

bool size_at_most_at_hand(struct size a, struct size b) {
    return test_at_most(a, b, false, false);
}

bool size_is_equal(struct size a, struct size b) {
    if (a.at_hand == b.at_hand)
        guard(MINUS(a, b), RELATION_ZERO, true);
    else if (a.at_hand < b.at_hand ? !SURELY_AT_MOST(PLUS(a, 1), b)
                                   : !SURELY_AT_MOST(PLUS(b, 1), a))
        guard(MINUS(a, b), RELATION_NOT_ZERO, true);
    return a.at_hand == b.at_hand;
}

struct size size_magnitude(struct size a) {
    return IS_LESS(a, 0) ? MINUS(0, a) : a;
}

int64_t size_pin(struct size a) {
    IS_EQUAL(a, a.at_hand);
    return a.at_hand;
}
