/* Formulas let a lowering read like the operator's definition:
 *
 *     FORMULA(axes, "d = a - mean(a); d / sqrt(mean(d * d) + epsilon)", x)
 *
 * They have + - * / < > and parentheses; the scalar operations of scalar.h by name; the reductions
 * sum, product, greatest, least and mean, over the given axes; and one-letter variables, which
 * statements ending in ';' may set. The operands are a, b, c and so on. A longer name is a real
 * attribute of the operation being lowered. Numbers and attributes take the type of a. Unless that
 * is a half type, rough_exp is exp.
 *
 * Formulas are ours alone; none comes from a client. */
#pragma once

#include "daemon/graph/primitives/tensor.h"

struct tensor formula_apply(axis_set axes, const char *formula, const struct tensor *operands,
                            size_t count);

#define FORMULA(axes, formula, ...)                                                                \
    formula_apply(axes, formula, (struct tensor[]){__VA_ARGS__},                                   \
                  sizeof((struct tensor[]){__VA_ARGS__}) / sizeof(struct tensor))
#define POINTWISE(formula, ...) FORMULA(0, formula, __VA_ARGS__)

#define LOG_SOFTMAX "d = a - greatest(a); d - log(sum(exp(d)))"
#define SOFTMAX "e = exp(a - greatest(a)); e * (1 / sum(e))"
