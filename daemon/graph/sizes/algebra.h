/* The algebra of one plan: the variables that its sizes are formulas of, and its guards.
 *
 * A guard is a *requirement*, without which the plan would be wrong, or a *preference*, without
 * which another plan would be faster. The algebra grows while the plan and its kernels are made, on
 * one thread. From then on, any number of threads may work out the sizes of other jobs with it. */
#pragma once

#include "daemon/graph/sizes/size.h"
#include "daemon/graph/support/arena.h"

struct algebra *algebra_new(struct gpufuse_error *error);
void algebra_free(struct algebra *algebra);
size_t algebra_bytes(const struct algebra *algebra);

/* False if memory has run out. Sizes do not report that themselves: they become constants. */
bool algebra_check(const struct algebra *algebra, struct gpufuse_error *error);

/* Variable `number`, with its value at hand and in the job that stands for the class. */
struct size algebra_variable(struct algebra *algebra, size_t number, int64_t at_hand,
                             int64_t estimate);

/* A required equation may show that one unknown is a formula of others. Sizes made before that have
 * the old form, which hides that they equal later ones. True if it happened since the last call. */
bool algebra_has_learnt(struct algebra *algebra);
/* From here on it learns no more, so forms stay as they are. */
void algebra_settle(struct algebra *algebra);
/* A size in its new form. */
struct size size_simplify(struct size size);

/* The formula as an expression of C, in the names that `name` gives to its unknowns. */
typedef const char *unknown_namer(void *context, struct size unknown);
const char *size_text(struct arena *arena, struct size size, unknown_namer *name, void *context);

/* Other jobs (figures.c). A job's *figures* are the values that it gives to the kept sizes. */

/* Returns `size`, which has a place among the figures from now on. */
struct size size_keep(struct size size);
size_t size_place(struct size kept);
/* Accepts NULL. */
size_t algebra_figure_count(const struct algebra *algebra);

enum fit {
    FIT_NONE,   /* a requirement fails */
    FIT_SERVES, /* only preferences do */
    FIT_SUITS,
};

/* Works out the figures of the job that has these variables. It gives up, with FIT_NONE, as soon as
 * the fit is worse than `least`. */
enum fit algebra_work_out(const struct algebra *algebra, const int64_t *variables, enum fit least,
                          int64_t *figures);

/* With no figures, its value at hand. */
static inline int64_t size_in(struct size kept, const int64_t *figures) {
    return kept.formula && figures ? figures[size_place(kept)] : kept.at_hand;
}
