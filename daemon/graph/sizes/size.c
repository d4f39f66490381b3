/* Arithmetic on sizes, and what their formulas prove. */
#include "daemon/graph/sizes/polynomial.h"

static struct algebra *algebra_of(struct size a, struct size b) {
    return (a.formula ? a : b).formula->algebra;
}

static int64_t raw_estimate(struct size a) {
    return a.formula ? a.formula->estimate : a.at_hand;
}

int64_t size_estimate(struct size a) {
    return a.at_hand > 0 ? MAX(raw_estimate(a), 1) : raw_estimate(a);
}

static struct size apply_with_bound(size_function *function, struct size a, struct size b,
                                    int64_t least) {
    int64_t at_hand = function(a.at_hand, b.at_hand);
    if (!a.formula && !b.formula)
        return SIZE(at_hand);
    return algebra_unknown(algebra_of(a, b),
                           (struct unknown){.function = function,
                                            .operands = {a, b},
                                            .at_hand = at_hand,
                                            .estimate = function(raw_estimate(a), raw_estimate(b)),
                                            .least = least});
}

struct size size_apply(size_function *function, struct size a, struct size b) {
    return apply_with_bound(function, a, b, UNBOUNDED);
}

/* For a sum or a product that no polynomial can hold. */
static struct size apply_opaquely(size_function *function, struct size a, struct size b) {
    int64_t a_least = MIN(size_least(a), 1), b_least = MIN(size_least(b), 1);
    return apply_with_bound(function, a, b,
                            a_least >= 0 && b_least >= 0 ? function(a_least, b_least) : UNBOUNDED);
}

struct size size_add(struct size a, int64_t times, struct size b) {
    if (!a.formula && !b.formula)
        return SIZE(number_add(a.at_hand, number_multiply(times, b.at_hand)));
    if (SAME(b, 0))
        return a;
    struct sum sum = {0};
    sum_add(&sum, 1, a);
    sum_add(&sum, times, b);
    return sum.overflowed ? apply_opaquely(number_add, a, TIMES(b, times))
                          : sum_size(algebra_of(a, b), &sum);
}

struct size size_multiply(struct size a, struct size b) {
    if (!a.formula && !b.formula)
        return SIZE(number_multiply(a.at_hand, b.at_hand));
    if (!a.formula)
        return size_multiply(b, a);
    if (SAME(b, 1))
        return a;
    struct sum sum = {0};
    for (int i = 0; i < a.formula->count; i++)
        sum_add_product(&sum, a.formula->monomials[i], b);
    return sum.overflowed ? apply_opaquely(number_multiply, a, b)
                          : sum_size(a.formula->algebra, &sum);
}

bool size_surely_at_most(struct size a, struct size b) {
    if (a.at_hand > b.at_hand || (!a.formula && !b.formula))
        return a.at_hand <= b.at_hand;
    return size_least(MINUS(b, a)) >= 0;
}

bool size_surely_divides(struct size divisor, struct size a) {
    if (divisor.at_hand <= 0 || a.at_hand % divisor.at_hand != 0)
        return false;
    if (!a.formula && !divisor.formula)
        return true;
    struct sum quotient = {0}, remainder = {0};
    size_split(a, divisor, &quotient, &remainder);
    return remainder.count == 0 && !remainder.overflowed;
}

int size_alignment(struct size a, int limit) {
    uint64_t bits = (uint64_t)limit | (uint64_t)a.at_hand;
    for (int i = 0; a.formula && i < a.formula->count; i++)
        bits |= (uint64_t)a.formula->monomials[i].coefficient;
    return (int)(bits & -bits);
}

static struct size content_of(struct size a) {
    struct sum content = {.count = 1, .monomials = {size_content(a)}};
    return a.formula ? sum_size(a.formula->algebra, &content) : a;
}

/* Monomials are their own content. Beyond that, one of the two must divide the other. */
struct size size_common_divisor(struct size a, struct size b) {
    struct size a_content = content_of(a), b_content = content_of(b);
    struct size a_rest = OVER(a, a_content), b_rest = OVER(b, b_content);
    struct size rest = SURELY_DIVIDES(a_rest, b_rest)   ? a_rest
                       : SURELY_DIVIDES(b_rest, a_rest) ? b_rest
                                                        : SIZE(1);
    struct sum shared = {.count = 1,
                         .monomials = {monomial_common_divisor(size_content(a), size_content(b))}};
    return TIMES(rest, a.formula || b.formula ? sum_size(algebra_of(a, b), &shared)
                                              : SIZE(shared.monomials[0].coefficient));
}

/* So that equal quotients have one form, the dividend's constant is from 0 to divisor - 1, and
 * what divides all the rest is cancelled. */
static struct size divide_by_constant(struct size a, int64_t divisor) {
    const struct monomial *last = &a.formula->monomials[a.formula->count - 1];
    int64_t constant = last->unknowns[0] ? 0 : last->coefficient;
    struct size rest = MINUS(a, constant);
    struct monomial shared =
        monomial_common_divisor(size_content(rest), (struct monomial){.coefficient = divisor});
    rest = OVER(rest, shared.coefficient);
    constant = number_divide(constant, shared.coefficient);
    divisor /= shared.coefficient;

    int64_t whole = number_divide(constant, divisor);
    rest = PLUS(rest, constant - whole * divisor);
    int64_t least = size_least(rest);
    if (divisor > 1)
        rest = apply_with_bound(number_divide, rest, SIZE(divisor),
                                least == UNBOUNDED ? least : number_divide(least, divisor));
    return PLUS(rest, whole);
}

/* Of a dividend that has nothing left that the divisor goes into exactly. */
static struct size divide_remainder(struct size a, struct size b) {
    if (!b.formula)
        return a.formula ? divide_by_constant(a, b.at_hand) : OVER(a, b);
    int64_t quotient = number_divide(a.at_hand, b.at_hand);
    struct size left = MINUS(a, TIMES(b, quotient));
    if (SURELY_AT_MOST(0, left) && SURELY_AT_MOST(PLUS(left, 1), b))
        return SIZE(quotient);
    return apply_with_bound(number_divide, a, b, size_least(a) >= 0 ? 0 : UNBOUNDED);
}

struct size size_divide(struct size a, struct size b) {
    if ((!a.formula && !b.formula) || !IS_LESS(0, b))
        return size_apply(number_divide, a, b);
    struct algebra *algebra = algebra_of(a, b);
    struct sum quotient = {0}, remainder = {0};
    size_split(a, b, &quotient, &remainder);
    if (remainder.overflowed)
        return size_apply(number_divide, a, b);
    struct size whole = sum_size(algebra, &quotient);
    return remainder.count ? PLUS(whole, divide_remainder(sum_size(algebra, &remainder), b))
                           : whole;
}

struct size size_divide_up(struct size a, struct size b) {
    return PLUS(OVER(MINUS(a, 1), b), 1);
}

struct size size_remainder(struct size a, struct size b) {
    return MINUS(a, TIMES(OVER(a, b), b));
}

struct size size_min(struct size a, struct size b) {
    if (SURELY_AT_MOST(a, b))
        return a;
    if (SURELY_AT_MOST(b, a))
        return b;
    return apply_with_bound(number_min, a, b, number_min(size_least(a), size_least(b)));
}

struct size size_max(struct size a, struct size b) {
    if (SURELY_AT_MOST(a, b))
        return b;
    if (SURELY_AT_MOST(b, a))
        return a;
    return apply_with_bound(number_max, a, b, number_max(size_least(a), size_least(b)));
}
