#include "daemon/graph/sizes/polynomial.h"

#include <stdlib.h>
#include <string.h>

int64_t number_add(int64_t a, int64_t b) {
    return (int64_t)((uint64_t)a + (uint64_t)b);
}

int64_t number_multiply(int64_t a, int64_t b) {
    return (int64_t)((uint64_t)a * (uint64_t)b);
}

int64_t number_divide(int64_t a, int64_t b) {
    return b > 0 ? a / b - (a % b < 0) : 0;
}

int64_t number_min(int64_t a, int64_t b) {
    return MIN(a, b);
}

int64_t number_max(int64_t a, int64_t b) {
    return MAX(a, b);
}

static int compare_monomials(const struct monomial *a, const struct monomial *b) {
    for (int i = 0; i < MAX_DEGREE && (a->unknowns[i] || b->unknowns[i]); i++)
        if (a->unknowns[i] != b->unknowns[i])
            return a->unknowns[i] > b->unknowns[i] ? 1 : -1;
    return 0;
}

static void sum_insert(struct sum *sum, struct monomial monomial) {
    struct monomial *at = sum->monomials, *end = at + sum->count;
    if (sum->overflowed)
        return;
    while (at < end && compare_monomials(at, &monomial) > 0)
        at++;
    if (at < end && compare_monomials(at, &monomial) == 0) {
        at->coefficient += monomial.coefficient;
        sum->overflowed |= llabs(at->coefficient) > MAX_COEFFICIENT;
        if (at->coefficient == 0) {
            memmove(at, at + 1, (size_t)(end - at - 1) * sizeof *at);
            sum->count--;
        }
    } else if (sum->count == MAX_MONOMIALS) {
        sum->overflowed = true;
    } else if (monomial.coefficient != 0) {
        memmove(at + 1, at, (size_t)(end - at) * sizeof *at);
        *at = monomial;
        sum->count++;
    }
}

static void sum_insert_product(struct sum *sum, const struct monomial *a,
                               const struct monomial *b) {
    struct monomial product = {0};
    int i = 0, j = 0;
    for (uint32_t *next = product.unknowns; next < product.unknowns + MAX_DEGREE; next++)
        *next = a->unknowns[i] >= b->unknowns[j] ? a->unknowns[i++] : b->unknowns[j++];
    sum->overflowed |= (i < MAX_DEGREE && a->unknowns[i]) || (j < MAX_DEGREE && b->unknowns[j]);
    sum->overflowed |=
        __builtin_mul_overflow(a->coefficient, b->coefficient, &product.coefficient) ||
        product.coefficient > MAX_COEFFICIENT || product.coefficient < -MAX_COEFFICIENT;
    sum_insert(sum, product);
}

void sum_add_product(struct sum *sum, struct monomial a, struct size b) {
    if (!b.formula)
        sum_insert_product(sum, &a, &(struct monomial){.coefficient = b.at_hand});
    for (int i = 0; b.formula && i < b.formula->count; i++)
        sum_insert_product(sum, &a, &b.formula->monomials[i]);
}

void sum_add(struct sum *sum, int64_t times, struct size a) {
    sum_add_product(sum, (struct monomial){.coefficient = times}, a);
}

static int64_t sum_value(const struct algebra *algebra, const struct sum *sum, bool estimated) {
    int64_t value = 0;
    for (const struct monomial *each = sum->monomials; each < sum->monomials + sum->count; each++) {
        int64_t product = each->coefficient;
        for (int i = 0; i < MAX_DEGREE && each->unknowns[i]; i++) {
            const struct unknown *unknown = unknown_numbered(algebra, each->unknowns[i]);
            product = number_multiply(product, estimated ? unknown->estimate : unknown->at_hand);
        }
        value = number_add(value, product);
    }
    return value;
}

struct interning {
    struct algebra *algebra;
    const struct sum *sum;
    struct polynomial *polynomial;
};

static void intern_sum(void *context) {
    struct interning *interning = context;
    struct algebra *algebra = interning->algebra;
    const struct sum *sum = interning->sum;
    size_t bytes = (size_t)sum->count * sizeof *sum->monomials;
    void **slot = map_slot(algebra->arena, &algebra->polynomials, sum->monomials, bytes);
    if (!*slot) {
        struct polynomial *new = arena_allocate(algebra->arena, 1, sizeof *new + bytes);
        *new = (struct polynomial){.algebra = algebra,
                                   .estimate = sum_value(algebra, sum, true),
                                   .place = NO_PLACE,
                                   .count = sum->count};
        memcpy(new->monomials, sum->monomials, bytes);
        *slot = new;
    }
    interning->polynomial = *slot;
}

struct size sum_size(struct algebra *algebra, const struct sum *sum) {
    struct interning interning = {.algebra = algebra, .sum = sum};
    if (sum->count > 0 && sum->monomials[0].unknowns[0])
        algebra_grow(algebra, intern_sum, &interning);
    return (struct size){.at_hand = sum_value(algebra, sum, false),
                         .formula = interning.polynomial};
}

/* Takes one factor `unknown` out of a monomial, if it has one. */
static bool monomial_remove(struct monomial *monomial, uint32_t unknown) {
    for (uint32_t *at = monomial->unknowns, *last = at + MAX_DEGREE - 1; at <= last; at++) {
        if (*at == unknown) {
            memmove(at, at + 1, (size_t)(last - at) * sizeof *at);
            *last = 0;
            return true;
        }
    }
    return false;
}

static bool monomial_divide(struct monomial *a, const struct monomial *divisor) {
    if (a->coefficient % divisor->coefficient != 0)
        return false;
    a->coefficient /= divisor->coefficient;
    for (int i = 0; i < MAX_DEGREE && divisor->unknowns[i]; i++)
        if (!monomial_remove(a, divisor->unknowns[i]))
            return false;
    return true;
}

/* Long division. Each round removes a monomial and changes only later ones. */
void size_split(struct size a, struct size divisor, struct sum *quotient, struct sum *remainder) {
    struct monomial leader = {.coefficient = divisor.at_hand};
    if (divisor.formula)
        leader = divisor.formula->monomials[0];
    sum_add(remainder, 1, a);
    for (int i = 0; i < remainder->count && !remainder->overflowed && !quotient->overflowed;) {
        struct monomial part = remainder->monomials[i];
        if (!monomial_divide(&part, &leader)) {
            i++;
            continue;
        }
        sum_insert(quotient, part);
        part.coefficient = -part.coefficient;
        sum_add_product(remainder, part, divisor);
    }
    remainder->overflowed |= quotient->overflowed;
}

static int64_t common_divisor(int64_t a, int64_t b) {
    return b == 0 ? llabs(a) : common_divisor(b, a % b);
}

struct monomial monomial_common_divisor(struct monomial a, struct monomial b) {
    struct monomial shared = {.coefficient = common_divisor(a.coefficient, b.coefficient)};
    for (int i = 0, kept = 0; i < MAX_DEGREE && a.unknowns[i]; i++)
        if (monomial_remove(&b, a.unknowns[i]))
            shared.unknowns[kept++] = a.unknowns[i];
    return shared;
}

struct monomial size_content(struct size a) {
    if (!a.formula)
        return (struct monomial){.coefficient = llabs(a.at_hand)};
    struct monomial content = a.formula->monomials[0];
    for (int i = 0; i < a.formula->count; i++)
        content = monomial_common_divisor(content, a.formula->monomials[i]);
    for (int i = MAX_DEGREE; i-- > 0;)
        if (content.unknowns[i] &&
            unknown_numbered(a.formula->algebra, content.unknowns[i])->least < 0)
            monomial_remove(&content, content.unknowns[i]);
    return content;
}

/* If a sum is x * slope + rest, and the slope is never negative, it is least where x is. */
static int64_t sum_least(const struct algebra *algebra, struct sum sum) {
    while (!sum.overflowed && sum.count > 0 && sum.monomials[0].unknowns[0]) {
        uint32_t x = sum.monomials[0].unknowns[0];
        struct monomial least = {.coefficient = unknown_numbered(algebra, x)->least};
        struct sum slope = {0}, lowest = {0};
        for (int i = 0; i < sum.count; i++) {
            struct monomial monomial = sum.monomials[i];
            if (monomial_remove(&monomial, x)) {
                sum_insert(&slope, monomial);
                sum_insert_product(&lowest, &monomial, &least);
            } else {
                sum_insert(&lowest, monomial);
            }
        }
        if (least.coefficient == UNBOUNDED || sum_least(algebra, slope) < 0)
            return UNBOUNDED;
        sum = lowest;
    }
    return sum.overflowed ? UNBOUNDED : sum.count > 0 ? sum.monomials[0].coefficient : 0;
}

int64_t size_least(struct size a) {
    if (!a.formula)
        return a.at_hand;
    struct sum sum = {0};
    sum_add(&sum, 1, a);
    int64_t least = sum_least(a.formula->algebra, sum);
    return a.formula->required & 1U << RELATION_NOT_NEGATIVE ? MAX(least, 0) : least;
}
