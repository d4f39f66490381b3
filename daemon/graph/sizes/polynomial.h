/* The form of a formula, private to this folder: a sum of products of *unknowns*. An unknown is a
 * variable, or a function of two sizes that no polynomial can express, such as a quotient. */
#pragma once

#include "daemon/graph/sizes/algebra.h"
#include "daemon/graph/support/dictionary.h"

/* Past these, a sum or a product becomes an unknown of its own. */
#define MAX_DEGREE 8
#define MAX_MONOMIALS 24
#define MAX_COEFFICIENT (INT64_C(1) << 61)

#define UNBOUNDED INT64_MIN
#define NO_PLACE SIZE_MAX

struct unknown {
    size_function *function; /* NULL: a variable */
    size_t variable;
    struct size operands[2];

    int64_t at_hand, estimate;
    int64_t least; /* in any job that the plan serves; may be UNBOUNDED */
    bool is_solved;
    struct size solution;
    size_t place; /* among the figures */
};

struct monomial {
    int64_t coefficient;
    uint32_t unknowns[MAX_DEGREE]; /* counted from 1, the latest first, and then zeros */
};

/* Monomials are in falling order of their unknowns, so the constant one is last. */
struct sum {
    int count;
    bool overflowed;
    struct monomial monomials[MAX_MONOMIALS];
};

/* What a guard says of a polynomial. */
enum relation { RELATION_ZERO, RELATION_NOT_ZERO, RELATION_NOT_NEGATIVE };

struct polynomial {
    struct algebra *algebra;
    int64_t estimate;
    unsigned required, preferred; /* a bit for each relation */
    size_t place;                 /* among the figures */
    int count;
    struct monomial monomials[];
};

/* One thing to do for each job: work out an unknown or a polynomial, or check the latter. */
struct calculation {
    const struct unknown *unknown;
    const struct polynomial *polynomial;
};

struct algebra {
    struct arena *arena;
    struct gpufuse_error error;
    struct map polynomials, known_unknowns;
    struct unknown **unknowns;
    struct calculation *calculations;
    size_t unknown_count, calculation_count;
    bool has_learnt, is_settled;
};

/* Runs `body`, which may allocate. False if this or an earlier one has failed. */
bool algebra_grow(struct algebra *algebra, void (*body)(void *context), void *context);
/* The unknown with the first three fields of `draft`; its solution, if it has one. */
struct size algebra_unknown(struct algebra *algebra, struct unknown draft);

static inline struct unknown *unknown_numbered(const struct algebra *algebra, uint32_t number) {
    return algebra->unknowns[number - 1];
}

/* sum += a * b */
void sum_add_product(struct sum *sum, struct monomial a, struct size b);
void sum_add(struct sum *sum, int64_t times, struct size a);
struct size sum_size(struct algebra *algebra, const struct sum *sum);

/* a = quotient * divisor + remainder, with as much in the quotient as divides exactly. */
void size_split(struct size a, struct size divisor, struct sum *quotient, struct sum *remainder);
/* The greatest monomial of unknowns that are never negative that divides each of a size's. */
struct monomial size_content(struct size a);
struct monomial monomial_common_divisor(struct monomial a, struct monomial b);
/* A bound from below, or UNBOUNDED. */
int64_t size_least(struct size a);

/* Has each job work the polynomial out, and check what guards say of it (figures.c). */
void polynomial_keep(struct polynomial *polynomial);

/* Arithmetic that wraps, and a quotient that is 0 where the divisor is not positive. */
size_function number_add, number_multiply, number_divide, number_min, number_max;
