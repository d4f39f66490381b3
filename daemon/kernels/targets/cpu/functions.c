/* Functions on whole vectors, which a CPU's driver tends to compute lane by lane.
 *
 * One of f32 is a near-minimax polynomial for the usual arguments, and leaves a lane with any other
 * to the driver. No lane's result depends on its neighbours. docs/performance.md states the errors.
 */
#include "daemon/kernels/targets/cpu/functions.h"

#include "daemon/kernels/writer/functions.h"

#include <string.h>

static const char high_product[] = //
    "$T mul_hi_$T($T a, $T b) {\n"
    "return convert_$T(convert_ulong$N(a) * convert_ulong$N(b) >> 32);\n"
    "}";

static const char nearest_whole[] = //
    "$T rint_$T($T x) {\n"
    "const $T size = fabs(x), whole = (size + ${shift}) - ${shift};\n"
    "return size < ${shift} ? copysign(whole, x) : x;\n"
    "}";

/* The bits that it clears are zero anyway. Without that LLVM compares the halves themselves, which
 * takes a branch for each lane. */
static const char opaque_half[] = //
    "$T from_f16_$T(ushort$N bits) {\n"
    "return as_$T(as_$U(vload_half$N(0, (const half *)&bits)) & 0xffffe000u);\n"
    "}";

static const char *any_lane(struct code *code, int lanes) {
    struct text text = {0};
    text_print(code->arena, &text, "int any_$T($T x%d) {\n", lanes);
    for (int half = lanes / 2; half > 0; half /= 2)
        text_print(code->arena, &text, "const %s x%d = x%d.lo | x%d.hi;\n",
                   type_name(code, GPUFUSE_I32, half), half, 2 * half, 2 * half);
    return PRINT(code, "%sreturn x1 < 0;\n}", text_string(&text));
}

/* A lane is rare if its sign is set. */
static const char mend[] = //
    "__attribute__((noinline)) $T mend_${name}_$T($T result, ${whole}$N rare, $T x, $T y) {\n"
    "union { $T vector; ${real} lanes[vec_step($T)]; } out = {result}, a = {x}, b = {y};\n"
    "union { ${whole}$N vector; ${whole} lanes[vec_step($T)]; } asked = {rare};\n"
    "for (int i = 0; i < vec_step($T); i++)\n"
    "    if (asked.lanes[i] < 0)\n"
    "        out.lanes[i] = ${name}(a.lanes[i]${second});\n"
    "return out.vector;\n"
    "}";

/* x = 2^e (1 + f), where 1 + f is within a factor of the root of 2 from 1; log(1 + f) = f + rest.
 */
#define SPLIT_LOGARITHM                                                                            \
    "const $U moved = as_$U(x) - 0x3f3504f3u;\n"                                                   \
    "const $T e = convert_$T(as_int$N(moved) >> 23);\n"                                            \
    "const $T f = as_$T((moved & 0x7fffffu) + 0x3f3504f3u) - 1.0f;\n"                              \
    "const $T s = f * f;\n"                                                                        \
    "const $T p01 = fma(f, ($T)0.333333164f, ($T)-0.5f);\n"                                        \
    "const $T p23 = fma(f, ($T)0.200022861f, ($T)-0.250008106f);\n"                                \
    "const $T p45 = fma(f, ($T)0.141811967f, ($T)-0.166245535f);\n"                                \
    "const $T p68 = fma(s, ($T)-0.0785954595f, fma(f, ($T)0.128816217f, ($T)-0.131287679f));\n"    \
    "const $T rest = fma(fma(fma(p68, s, p45), s, p23), s, p01) * s;\n"                            \
    "const int$N abnormal = as_int$N(as_$U(x) - 0x800000u | as_$U(x) + 0x800000u);\n"

static const char logarithm[] = //
    "__attribute__((always_inline)) $T log_$T($T x) {\n" SPLIT_LOGARITHM
    "const $T result = fma(e, ($T)0.693145752f, fma(e, ($T)1.42860677e-6f, rest) + f);\n"
    "return any_int$N(abnormal) ? mend_log_$T(result, abnormal, x, x) : result;\n"
    "}";

/* 2^(y e + y l). The first product is kept exactly, and the error of the second grows with y. */
static const char power[] = //
    "__attribute__((always_inline)) $T pow_$T($T x, $T y) {\n" SPLIT_LOGARITHM
    "const $T l = fma(f, ($T)1.44269502f, fma(f, ($T)1.92596299e-8f, rest * 1.44269502f));\n"
    "const $T high = y * e, shifted = fma(y, l, high) + 12582912.0f, n = shifted - 12582912.0f;\n"
    "const $T r = fma(y, l, high - n) + fma(y, e, -high), q = r * r;\n"
    "const $T q12 = fma(r, ($T)0.240226477f, ($T)0.693147182f);\n"
    "const $T q34 = fma(r, ($T)0.00961843878f, ($T)0.0555033237f);\n"
    "const $T q56 = fma(r, ($T)0.000153528337f, ($T)0.0013398882f);\n"
    "const $T p = fma(fma(fma(q56, q, q34), q, q12), r, ($T)1.0f);\n"
    "const $T result = as_$U(x) == 0 ? ($T)0.0f : as_$T(as_$U(p) + (as_$U(shifted) << 23));\n"
    "const int$N steep = as_int(8.0f) - as_int$N(fabs(y)), far = as_int(125.0f) - as_int$N(fabs(n));\n"
    "const int$N rare = steep | (as_$U(x) == 0 ? as_int$N(as_$U(y) | as_$U(y) - 1) : abnormal | far);\n"
    "return any_int$N(rare) ? mend_pow_$T(result, rare, x, y) : result;\n"
    "}";

/* |x| = n pi + r, where n is whole for a sine, and a half less for a cosine. */
static const char wave[] = //
    "__attribute__((always_inline)) $T ${name}_$T($T x) {\n"
    "const $T size = fabs(x), shifted = fma(size, ($T)0.318309886f, ($T)${lead}) + 12582912.0f;\n"
    "const $T n = (shifted - 12582912.0f) - ${lead};\n"
    "const $T first = fma(n, ($T)-3.14159274f, size);\n"
    "const $T r = fma(n, ($T)3.43019883e-15f, fma(n, ($T)8.74227766e-8f, first)), s = r * r;\n"
    "$T p = fma(s, ($T)-2.38821247e-8f, ($T)2.75251341e-6f);\n"
    "p = fma(p, s, ($T)-0.00019840867f);\n"
    "p = fma(p, s, ($T)0.00833333097f);\n"
    "p = fma(p, s, ($T)-0.166666672f);\n"
    "const $T result = as_$T(as_$U(fma(p * s, r, r)) ^ as_$U(shifted) << 31 ^ (as_$U(x) & ${sign}));\n"
    "const int$N rare = as_int(5e4f) - as_int$N(size);\n"
    "return any_int$N(rare) ? mend_${name}_$T(result, rare, x, x) : result;\n"
    "}";

static const char tangent[] = //
    "$T tan_$T($T x) {\n"
    "return sin_$T(x) / cos_$T(x);\n"
    "}";

/* The same way as for f32, but over the driver's logarithm and exponential of small numbers. */
static const char wide_power[] = //
    "$T pow_$T($T x, $T y) {\n"
    "const $U moved = as_$U(x) - 0x3fe6a09e667f3bcdUL;\n"
    "const $T e = convert_$T(as_int$N(convert_uint$N(moved >> 32)) >> 20);\n"
    "const $T l = log(as_$T((moved & 0xfffffffffffffUL) + 0x3fe6a09e667f3bcdUL));\n"
    "const $T high = y * e, t = y * l;\n"
    "const $T shifted = fma(t, ($T)M_LOG2E, high) + 0x1.8p52, n = shifted - 0x1.8p52;\n"
    "const $T low = fma(fma(y, e, -high), ($T)M_LN2, fma(y, l, -t));\n"
    "const $T r = fma(high - n, ($T)M_LN2, t) + fma(high - n, ($T)2.3190468138462996e-17, low);\n"
    "const $T result = x == 0.0 ? ($T)0.0 : as_$T(as_$U(exp(r)) + (as_$U(shifted) << 52));\n"
    "const long$N rare = ((x >= DBL_MIN && x <= DBL_MAX && fabs(n) <= 1021.0) ||\n"
    "    (as_$U(x) == 0 && y > 0.0)) && fabs(y) <= 8.0 ? (long$N)0 : (long$N)-1;\n"
    "return any_int$N(convert_int$N(rare)) ? mend_pow_$T(result, rare, x, y) : result;\n"
    "}";

static const char *any_of(struct code *code, int lanes) {
    return function_add(code, "any", any_lane(code, lanes), GPUFUSE_I32, lanes);
}

/* Adds a function that leaves its rare lanes to the driver. */
static const char *add_mended(struct code *code, const char *name, const char *template,
                              enum gpufuse_dtype dtype, int lanes) {
    any_of(code, lanes);
    function_add(code, name,
                 FILL(code, mend, "name", name, "real", type_name(code, dtype, 1), "whole",
                      dtype == GPUFUSE_F64 ? "long" : "int", "second",
                      strcmp(name, "pow") == 0 ? ", b.lanes[i]" : ""),
                 dtype, lanes);
    return function_add(code, name, template, dtype, lanes);
}

const char *cpu_builtin(struct code *code, const char *name, enum gpufuse_dtype dtype, int lanes) {
    const char *shift = dtype == GPUFUSE_F64 ? "0x1p52" : "0x1p23f";
    if (strcmp(name, "any") == 0)
        return any_of(code, lanes);
    if (strcmp(name, "from_f16") == 0)
        return function_add(code, name, opaque_half, dtype, lanes);
    if (strcmp(name, "mul_hi") == 0)
        return function_add(code, name, high_product, dtype, lanes);
    if (strcmp(name, "rint") == 0)
        return function_add(code, name, FILL(code, nearest_whole, "shift", shift), dtype, lanes);
    if (strcmp(name, "pow") == 0 && dtype == GPUFUSE_F64 && !code->target->emulates_fma)
        return add_mended(code, name, wide_power, dtype, lanes);
    return NULL;
}

const char *cpu_function(struct code *code, enum scalar scalar, int lanes) {
    const char *name = scalar_rules[scalar].name;
    bool is_sine = scalar == SCALAR_SIN;
    if (scalar == SCALAR_EXP)
        return function_of_polynomial_exp(code, lanes);
    if (code->target->emulates_fma)
        return NULL;
    switch (scalar) {
    case SCALAR_LOG:
        return add_mended(code, name, logarithm, GPUFUSE_F32, lanes);
    case SCALAR_POWER:
        return add_mended(code, name, power, GPUFUSE_F32, lanes);
    case SCALAR_SIN:
    case SCALAR_COS:
        return add_mended(code, name,
                          FILL(code, wave, "name", name, "lead", is_sine ? "0.0f" : "0.5f", "sign",
                               is_sine ? "0x80000000u" : "0u"),
                          GPUFUSE_F32, lanes);
    case SCALAR_TAN:
        cpu_function(code, SCALAR_SIN, lanes);
        cpu_function(code, SCALAR_COS, lanes);
        return function_add(code, name, tangent, GPUFUSE_F32, lanes);
    default:
        return NULL;
    }
}
