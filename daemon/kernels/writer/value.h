/* Values in a kernel, and the scalar operations on them. A value with one lane mixes with vectors
 * of any width, so work that is the same for all lanes is done once. */
#pragma once

#include "daemon/kernels/writer/code.h"

/* Making values (value.c) */

/* Declares a constant, or a variable that may be assigned to. */
struct value value_define(struct code *code, enum gpufuse_dtype dtype, int lanes,
                          const char *format, ...) __attribute__((format(printf, 4, 5)));
struct value value_variable(struct code *code, const char *stem, struct value first, int lanes);
void value_assign(struct code *code, struct value variable, struct value value);

struct value value_literal(struct code *code, enum gpufuse_dtype dtype, union element element);
struct value value_number(struct code *code, enum gpufuse_dtype dtype, double number);
/* An argument of a general kernel, and a literal of a specialised one. */
struct value value_parameter(struct code *code, enum gpufuse_dtype dtype, union element element);
struct value value_size(struct code *code, enum gpufuse_dtype dtype, struct size size);

struct value value_spread(struct code *code, struct value value, int lanes);
/* `count` lanes from `first` on, which is a multiple of it. */
struct value value_part(struct code *code, struct value value, int first, int count);
/* The text of a vector of `type` made of `count` parts. */
const char *vector_text(struct code *code, const char *type, const char *const *parts, int count);

/* Computing (arithmetic.c) */

/* As scalar_evaluate, for all but casts. */
struct value value_apply(struct code *code, enum scalar scalar, const struct value *operands);
#define COMPUTE(code, scalar, ...) value_apply(code, SCALAR_##scalar, (struct value[]){__VA_ARGS__})
/* a * b + c */
struct value value_multiply_add(struct code *code, struct value a, struct value b, struct value c);
/* Brings a narrow integer back into its range. */
struct value value_wrap(struct code *code, struct value value);

/* Converting (conversion.c) */

struct value value_cast(struct code *code, struct value value, enum gpufuse_dtype dtype);
/* Between a value and the text of its bits in memory. */
const char *value_encode(struct code *code, struct value value, enum gpufuse_dtype dtype);
struct value value_decode(struct code *code, const char *bits, enum gpufuse_dtype dtype, int lanes);

/* Templates (value.c). In one, $T is the type of the last operand, $U the unsigned type of the same
 * size, $N the number of lanes or nothing, and $a, $b and $c are the operands. */
const char *template_fill(struct code *code, const char *template, const struct value *operands,
                          int count);
