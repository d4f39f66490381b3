/* The scalar operations that every pointwise operator is made of, and their meaning on the host.
 * kernels/writer/arithmetic.c gives them the same meaning on the device. */
#pragma once

#include "proto/dtype.h"

/* SCALAR(NAME, name in formulas and in OpenCL C, operands, cost, function on reals) */
#define SCALARS(SCALAR)                                                                            \
    SCALAR(KEEP, keep, 1, 0, NULL) /* changes the storage type only; rounds if it is stored */     \
    SCALAR(CAST, cast, 1, 1, NULL)                                                                 \
    SCALAR(BITS, bits, 1, 0, NULL) /* see dtype_of_bits */                                         \
    SCALAR(ADD, add, 2, 1, NULL)                                                                   \
    SCALAR(SUBTRACT, subtract, 2, 1, NULL)                                                         \
    SCALAR(MULTIPLY, multiply, 2, 1, NULL)                                                         \
    SCALAR(DIVIDE, divide, 2, 6, NULL)                                                             \
    SCALAR(QUOTIENT, quotient, 2, 4, NULL) /* within 2 units; a divisor over 2^126 may give 0 */   \
    SCALAR(REMAINDER, fmod, 2, 20, NULL)   /* has the sign of the dividend */                      \
    SCALAR(POWER, pow, 2, 40, NULL)                                                                \
    SCALAR(MIN, min, 2, 1, NULL)                                                                   \
    SCALAR(MAX, max, 2, 1, NULL)                                                                   \
    SCALAR(NEGATE, negate, 1, 1, NULL)                                                             \
    SCALAR(ABS, abs, 1, 1, fabs)                                                                   \
    SCALAR(AND, and, 2, 1, NULL)                                                                   \
    SCALAR(OR, or, 2, 1, NULL)                                                                     \
    SCALAR(XOR, xor, 2, 1, NULL)                                                                   \
    SCALAR(NOT, not, 1, 1, NULL)                                                                   \
    SCALAR(SHIFT_LEFT, shift_left, 2, 2, NULL)                                                     \
    SCALAR(SHIFT_RIGHT, shift_right, 2, 2, NULL)                                                   \
    SCALAR(COUNT_BITS, popcount, 1, 2, NULL) /* of u32 */                                          \
    SCALAR(WHERE, where, 3, 1, NULL)                                                               \
    SCALAR(RANDOM, random, 3, 60, NULL) /* of a counter, a stream and a seed; never folded */      \
    SCALAR(LESS, less, 2, 1, NULL)                                                                 \
    SCALAR(AT_MOST, at_most, 2, 1, NULL)                                                           \
    SCALAR(EQUAL, equal, 2, 1, NULL)                                                               \
    SCALAR(IS_NAN, isnan, 1, 1, NULL)                                                              \
    SCALAR(IS_INFINITE, isinf, 1, 1, NULL)                                                         \
    SCALAR(FLOOR, floor, 1, 1, floor)                                                              \
    SCALAR(CEIL, ceil, 1, 1, ceil)                                                                 \
    SCALAR(ROUND, rint, 1, 1, rint)                                                                \
    SCALAR(SQRT, sqrt, 1, 6, sqrt)                                                                 \
    SCALAR(EXP, exp, 1, 10, exp)                                                                   \
    SCALAR(ROUGH_EXP, rough_exp, 1, 10, exp) /* within 2^-16 of it; or 0, below 2^-126 */          \
    SCALAR(EXPM1, expm1, 1, 20, expm1)                                                             \
    SCALAR(LOG, log, 1, 20, log)                                                                   \
    SCALAR(LOG1P, log1p, 1, 20, log1p)                                                             \
    SCALAR(ERF, erf, 1, 20, erf)                                                                   \
    SCALAR(NORMAL_CDF, normal_cdf, 1, 12, normal_cdf)                                              \
    SCALAR(SIN, sin, 1, 30, sin)                                                                   \
    SCALAR(COS, cos, 1, 30, cos)                                                                   \
    SCALAR(TAN, tan, 1, 30, tan)                                                                   \
    SCALAR(ASIN, asin, 1, 30, asin)                                                                \
    SCALAR(ACOS, acos, 1, 30, acos)                                                                \
    SCALAR(ATAN, atan, 1, 30, atan)                                                                \
    SCALAR(SINH, sinh, 1, 30, sinh)                                                                \
    SCALAR(COSH, cosh, 1, 30, cosh)                                                                \
    SCALAR(TANH, tanh, 1, 20, tanh)                                                                \
    SCALAR(ASINH, asinh, 1, 40, asinh)                                                             \
    SCALAR(ACOSH, acosh, 1, 40, acosh)                                                             \
    SCALAR(ATANH, atanh, 1, 40, atanh)

enum scalar {
#define SCALAR(constant, ...) SCALAR_##constant,
    SCALARS(SCALAR)
#undef SCALAR
        SCALAR_COUNT
};

struct scalar_rule {
    const char *name;
    int arity;
    int cost; /* in additions, roughly */
    double (*function)(double);
};

extern const struct scalar_rule scalar_rules[SCALAR_COUNT];

bool scalar_is_test(enum scalar scalar); /* its result is a bool */

/* The type that arithmetic on `dtype` is done in: f32 for the half types. */
enum gpufuse_dtype dtype_widened(enum gpufuse_dtype dtype);
/* The other reading of the same bits: u32 for f32 and u64 for f64, and the other way round. */
enum gpufuse_dtype dtype_of_bits(enum gpufuse_dtype dtype);

/* The value that `dtype` holds in place of `value`: rounded, or wrapped. */
union element element_fit(enum gpufuse_dtype dtype, union element value);
union element element_of(enum gpufuse_dtype dtype, double number);
double element_real(enum gpufuse_dtype dtype, union element value);

/* The value that a reduction by ADD, MULTIPLY, MIN or MAX starts from. */
union element scalar_identity(enum scalar scalar, enum gpufuse_dtype dtype);

/* `from` is the type of the last operand, and `to` that of the result. */
union element scalar_evaluate(enum scalar scalar, enum gpufuse_dtype from, enum gpufuse_dtype to,
                              const union element *operands);
