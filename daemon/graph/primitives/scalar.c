#include "daemon/graph/primitives/scalar.h"

#include <math.h>

static double normal_cdf(double x) {
    return erfc(-x * M_SQRT1_2) / 2;
}

const struct scalar_rule scalar_rules[SCALAR_COUNT] = {
#define SCALAR(constant, name, ...) {#name, __VA_ARGS__},
    SCALARS(SCALAR)
#undef SCALAR
};

bool scalar_is_test(enum scalar scalar) {
    return scalar >= SCALAR_LESS && scalar <= SCALAR_IS_INFINITE;
}

enum gpufuse_dtype dtype_widened(enum gpufuse_dtype dtype) {
    return dtype_is_half(dtype) ? GPUFUSE_F32 : dtype;
}

enum gpufuse_dtype dtype_of_bits(enum gpufuse_dtype dtype) {
    if (dtype_is_float(dtype))
        return dtype == GPUFUSE_F64 ? GPUFUSE_U64 : GPUFUSE_U32;
    return dtype == GPUFUSE_U64 ? GPUFUSE_F64 : GPUFUSE_F32;
}

static union element integer(uint64_t bits) {
    return (union element){.integer = (int64_t)bits};
}

static union element real(double number) {
    return (union element){.real = number};
}

union element element_fit(enum gpufuse_dtype dtype, union element value) {
    uint64_t stored;
    element_store(dtype, &stored, 0, value);
    return element_load(dtype, &stored, 0);
}

double element_real(enum gpufuse_dtype dtype, union element value) {
    if (dtype_is_float(dtype))
        return value.real;
    return dtype == GPUFUSE_U64 ? (double)(uint64_t)value.integer : (double)value.integer;
}

/* Integers truncate and saturate, and NaN gives 0. */
union element element_of(enum gpufuse_dtype dtype, double number) {
    if (dtype_is_float(dtype))
        return element_fit(dtype, real(number));
    if (dtype == GPUFUSE_BOOL)
        return integer(number != 0);
    int bits = 8 * (int)dtype_size(dtype) - dtype_is_signed(dtype);
    uint64_t highest = UINT64_MAX >> (64 - bits);
    if (number >= ldexp(1, bits))
        return integer(highest);
    if (number >= 0)
        return integer((uint64_t)number);
    if (isnan(number) || !dtype_is_signed(dtype))
        return integer(0);
    return integer(number <= -ldexp(1, bits) ? ~highest : (uint64_t)(int64_t)number);
}

union element scalar_identity(enum scalar scalar, enum gpufuse_dtype dtype) {
    if (scalar == SCALAR_MIN)
        return element_of(dtype, INFINITY);
    if (scalar == SCALAR_MAX && dtype != GPUFUSE_BOOL)
        return element_of(dtype, -INFINITY);
    return element_of(dtype, scalar == SCALAR_MULTIPLY);
}

/* A double has too few digits for a 64-bit integer. Folding the lowest ones into a sticky bit keeps
 * the later rounding to f32 or less from being a second one. */
static double real_rounded_to_odd(enum gpufuse_dtype from, int64_t value) {
    bool negative = from != GPUFUSE_U64 && value < 0;
    uint64_t size = negative ? -(uint64_t)value : (uint64_t)value;
    if (size >> 53 && size & 0x7ff)
        size = (size & ~UINT64_C(0x7ff)) | 0x800;
    return negative ? -(double)size : (double)size;
}

static union element cast(enum gpufuse_dtype from, enum gpufuse_dtype to, union element value) {
    if (dtype_is_float(from) || to == GPUFUSE_F64)
        return element_of(to, element_real(from, value));
    if (dtype_is_float(to))
        return element_of(to, real_rounded_to_odd(from, value.integer));
    return element_fit(to, value);
}

static union element evaluate_reals(enum scalar scalar, double a, double b) {
    switch (scalar) {
    case SCALAR_ADD:
        return real(a + b);
    case SCALAR_SUBTRACT:
        return real(a - b);
    case SCALAR_MULTIPLY:
        return real(a * b);
    case SCALAR_DIVIDE:
    case SCALAR_QUOTIENT:
        return real(a / b);
    case SCALAR_REMAINDER:
        return real(fmod(a, b));
    case SCALAR_POWER:
        return real(pow(a, b));
    case SCALAR_MIN:
        return real(a < b || isnan(a) ? a : b);
    case SCALAR_MAX:
        return real(a > b || isnan(a) ? a : b);
    case SCALAR_NEGATE:
        return real(-a);
    case SCALAR_LESS:
        return integer(a < b);
    case SCALAR_AT_MOST:
        return integer(a <= b);
    case SCALAR_EQUAL:
        return integer(a == b);
    case SCALAR_IS_NAN:
        return integer(isnan(a) != 0);
    case SCALAR_IS_INFINITE:
        return integer(isinf(a) != 0);
    default:
        return real(scalar_rules[scalar].function(a));
    }
}

static uint64_t integer_power(uint64_t base, uint64_t exponent, bool is_signed) {
    if (is_signed && (int64_t)exponent < 0 && base != 1 && base != UINT64_MAX)
        return 0;
    uint64_t result = 1;
    for (; exponent; exponent >>= 1, base *= base)
        result *= exponent & 1 ? base : 1;
    return result;
}

static uint64_t integer_quotient(uint64_t a, uint64_t b, bool is_signed) {
    if (b == 0)
        return 0;
    if (!is_signed)
        return a / b;
    return b == UINT64_MAX ? -a : (uint64_t)((int64_t)a / (int64_t)b);
}

static uint64_t evaluate_integers(enum scalar scalar, enum gpufuse_dtype dtype, uint64_t a,
                                  uint64_t b) {
    bool is_signed = dtype_is_signed(dtype);
    bool less = is_signed ? (int64_t)a < (int64_t)b : a < b;
    switch (scalar) {
    case SCALAR_ADD:
        return a + b;
    case SCALAR_SUBTRACT:
        return a - b;
    case SCALAR_MULTIPLY:
        return a * b;
    case SCALAR_DIVIDE:
        return integer_quotient(a, b, is_signed);
    case SCALAR_REMAINDER:
        return b == 0 ? 0 : a - integer_quotient(a, b, is_signed) * b;
    case SCALAR_POWER:
        return integer_power(a, b, is_signed);
    case SCALAR_MIN:
        return less ? a : b;
    case SCALAR_MAX:
        return less ? b : a;
    case SCALAR_NEGATE:
        return -a;
    case SCALAR_ABS:
        return is_signed && (int64_t)a < 0 ? -a : a;
    case SCALAR_AND:
        return a & b;
    case SCALAR_OR:
        return a | b;
    case SCALAR_XOR:
        return a ^ b;
    case SCALAR_NOT:
        return dtype == GPUFUSE_BOOL ? !a : ~a;
    case SCALAR_SHIFT_LEFT:
        return b < 64 ? a << b : 0;
    case SCALAR_SHIFT_RIGHT:
        return b < 64 ? a >> b : 0;
    case SCALAR_COUNT_BITS:
        return (uint64_t)__builtin_popcountll(a);
    case SCALAR_LESS:
        return less;
    case SCALAR_AT_MOST:
        return less || a == b;
    case SCALAR_EQUAL:
        return a == b;
    default: /* no integer is NaN or infinite */
        return 0;
    }
}

union element scalar_evaluate(enum scalar scalar, enum gpufuse_dtype from, enum gpufuse_dtype to,
                              const union element *operands) {
    union element a = operands[0], b = operands[scalar_rules[scalar].arity > 1];
    if (scalar == SCALAR_KEEP)
        return a;
    if (scalar == SCALAR_CAST)
        return cast(from, to, a);
    if (scalar == SCALAR_BITS) {
        uint64_t stored;
        element_store(dtype_widened(from), &stored, 0, a);
        return element_load(to, &stored, 0);
    }
    if (scalar == SCALAR_WHERE)
        return operands[a.integer ? 1 : 2];
    if (dtype_is_float(from))
        return element_fit(dtype_widened(to), evaluate_reals(scalar, a.real, b.real));
    return element_fit(
        to, integer(evaluate_integers(scalar, from, (uint64_t)a.integer, (uint64_t)b.integer)));
}
