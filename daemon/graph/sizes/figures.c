/* Works out the sizes of a job. The calculations are a list, each after those that it needs, and
 * figure n is the result of calculation n. */
#include "daemon/graph/sizes/polynomial.h"

static size_t add_calculation(struct algebra *algebra, struct calculation calculation) {
    return APPEND(algebra->arena, algebra->calculations, algebra->calculation_count, calculation);
}

static void keep(void *context) {
    struct polynomial *polynomial = context;
    if (!polynomial || polynomial->place != NO_PLACE)
        return;
    struct algebra *algebra = polynomial->algebra;
    for (int i = 0; i < polynomial->count; i++) {
        for (int j = 0; j < MAX_DEGREE && polynomial->monomials[i].unknowns[j]; j++) {
            struct unknown *unknown =
                unknown_numbered(algebra, polynomial->monomials[i].unknowns[j]);
            if (unknown->place != NO_PLACE)
                continue;
            keep(unknown->operands[0].formula);
            keep(unknown->operands[1].formula);
            unknown->place = add_calculation(algebra, (struct calculation){.unknown = unknown});
        }
    }
    polynomial->place = add_calculation(algebra, (struct calculation){.polynomial = polynomial});
}

void polynomial_keep(struct polynomial *polynomial) {
    if (polynomial->place == NO_PLACE)
        algebra_grow(polynomial->algebra, keep, polynomial);
}

struct size size_keep(struct size size) {
    if (size.formula)
        polynomial_keep(size.formula);
    return size;
}

size_t size_place(struct size kept) {
    return kept.formula->place;
}

size_t algebra_figure_count(const struct algebra *algebra) {
    return algebra ? algebra->calculation_count : 0;
}

/* False if it overflows. */
static bool work_out(const struct polynomial *polynomial, const int64_t *figures, int64_t *sum) {
    bool overflowed = false;
    *sum = 0;
    for (int i = 0; i < polynomial->count; i++) {
        const struct monomial *monomial = &polynomial->monomials[i];
        int64_t product = monomial->coefficient;
        for (int j = 0; j < MAX_DEGREE && monomial->unknowns[j]; j++) {
            size_t place = unknown_numbered(polynomial->algebra, monomial->unknowns[j])->place;
            overflowed |= __builtin_mul_overflow(product, figures[place], &product);
        }
        overflowed |= __builtin_add_overflow(*sum, product, sum);
    }
    return !overflowed;
}

static unsigned relations_denied(int64_t value) {
    return (unsigned)(value != 0) << RELATION_ZERO | (unsigned)(value == 0) << RELATION_NOT_ZERO |
           (unsigned)(value < 0) << RELATION_NOT_NEGATIVE;
}

enum fit algebra_work_out(const struct algebra *algebra, const int64_t *variables, enum fit least,
                          int64_t *figures) {
    enum fit fit = FIT_SUITS;
    for (size_t i = 0; i < algebra_figure_count(algebra); i++) {
        const struct unknown *unknown = algebra->calculations[i].unknown;
        const struct polynomial *polynomial = algebra->calculations[i].polynomial;
        if (unknown && unknown->function)
            figures[i] = unknown->function(size_in(unknown->operands[0], figures),
                                           size_in(unknown->operands[1], figures));
        else if (unknown)
            figures[i] = variables[unknown->variable];
        else if (!work_out(polynomial, figures, &figures[i]) ||
                 polynomial->required & relations_denied(figures[i]))
            return FIT_NONE;
        else if (polynomial->preferred & relations_denied(figures[i]))
            fit = FIT_SERVES;
        if (fit < least)
            return FIT_NONE;
    }
    return fit;
}
