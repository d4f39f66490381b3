#include "daemon/graph/sizes/polynomial.h"
#include "proto/error.h"

#include <inttypes.h>
#include <stdlib.h>

struct algebra *algebra_new(struct gpufuse_error *error) {
    struct algebra *algebra = calloc(1, sizeof *algebra);
    if (algebra && (algebra->arena = arena_new(error)))
        return algebra;
    free(algebra);
    error_out_of_memory(error);
    return NULL;
}

void algebra_free(struct algebra *algebra) {
    if (algebra)
        arena_free(algebra->arena);
    free(algebra);
}

size_t algebra_bytes(const struct algebra *algebra) {
    return algebra ? arena_bytes(algebra->arena) : 0;
}

bool algebra_grow(struct algebra *algebra, void (*body)(void *context), void *context) {
    return algebra->error.code == GPUFUSE_OK &&
           arena_run(algebra->arena, body, context, &algebra->error);
}

bool algebra_check(const struct algebra *algebra, struct gpufuse_error *error) {
    return !algebra || algebra->error.code == GPUFUSE_OK || error_out_of_memory(error);
}

bool algebra_has_learnt(struct algebra *algebra) {
    if (!algebra || !algebra->has_learnt)
        return false;
    algebra->has_learnt = false;
    return true;
}

void algebra_settle(struct algebra *algebra) {
    if (algebra)
        algebra->is_settled = true;
}

static struct size unknown_itself(struct algebra *algebra, uint32_t number) {
    struct sum sum = {.count = 1, .monomials = {{.coefficient = 1, .unknowns = {number}}}};
    return sum_size(algebra, &sum);
}

static struct size unknown_size(struct algebra *algebra, uint32_t number) {
    const struct unknown *unknown = unknown_numbered(algebra, number);
    return unknown->is_solved ? size_simplify(unknown->solution) : unknown_itself(algebra, number);
}

struct size size_simplify(struct size size) {
    if (!size.formula)
        return size;
    struct size sum = {0};
    for (int i = 0; i < size.formula->count; i++) {
        const struct monomial *monomial = &size.formula->monomials[i];
        struct size product = SIZE(monomial->coefficient);
        for (int j = 0; j < MAX_DEGREE && monomial->unknowns[j]; j++)
            product = TIMES(product, unknown_size(size.formula->algebra, monomial->unknowns[j]));
        sum = PLUS(sum, product);
    }
    return sum;
}

struct naming {
    struct algebra *algebra;
    const struct unknown *draft;
    const uint32_t *number;
};

static void name_unknown(void *context) {
    struct naming *naming = context;
    struct algebra *algebra = naming->algebra;
    void **slot = map_slot(algebra->arena, &algebra->known_unknowns, naming->draft,
                           offsetof(struct unknown, at_hand));
    if (!*slot) {
        struct unknown *unknown = arena_copy(algebra->arena, naming->draft, sizeof *unknown);
        unknown->place = NO_PLACE;
        uint32_t number =
            APPEND(algebra->arena, algebra->unknowns, algebra->unknown_count, unknown);
        number++;
        *slot = arena_copy(algebra->arena, &number, sizeof number);
    }
    naming->number = *slot;
}

struct size algebra_unknown(struct algebra *algebra, struct unknown draft) {
    struct naming naming = {.algebra = algebra, .draft = &draft};
    return algebra_grow(algebra, name_unknown, &naming) ? unknown_size(algebra, *naming.number)
                                                        : SIZE(draft.at_hand);
}

struct size algebra_variable(struct algebra *algebra, size_t number, int64_t at_hand,
                             int64_t estimate) {
    return algebra_unknown(algebra, (struct unknown){.variable = number,
                                                     .at_hand = at_hand,
                                                     .estimate = estimate,
                                                     .least = UNBOUNDED});
}

const char *size_text(struct arena *arena, struct size size, unknown_namer *name, void *context) {
    if (!size.formula)
        return arena_print(arena, "%" PRId64, size.at_hand);
    struct text text = {0};
    for (int i = 0; i < size.formula->count; i++) {
        const struct monomial *monomial = &size.formula->monomials[i];
        int64_t magnitude = llabs(monomial->coefficient);
        bool has_number = magnitude != 1 || !monomial->unknowns[0];
        text_print(arena, &text, "%s",
                   monomial->coefficient < 0 ? i ? " - " : "-"
                   : i                       ? " + "
                                             : "");
        if (has_number)
            text_print(arena, &text, "%" PRId64, magnitude);
        for (int j = 0; j < MAX_DEGREE && monomial->unknowns[j]; j++)
            text_print(arena, &text, "%s%s", has_number || j ? " * " : "",
                       name(context, unknown_itself(size.formula->algebra, monomial->unknowns[j])));
    }
    return text_string(&text);
}
