/* Functions of f32 on whole vectors, which a CPU's driver tends to compute lane by lane.
 *
 * Each is a near-minimax polynomial for the usual arguments, and leaves a lane with any other to
 * the driver. No lane's result depends on its neighbours. docs/performance.md states the errors. */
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

static const char *any_lane(struct code *code, int lanes) {
    struct text text = {0};
    text_print(code->arena, &text, "int any_$T($T x%d) {\n", lanes);
    for (int half = lanes / 2; half > 0; half /= 2)
        text_print(code->arena, &text, "const %s x%d = x%d.lo | x%d.hi;\n",
                   type_name(code, GPUFUSE_I32, half), half, 2 * half, 2 * half);
    return PRINT(code, "%sreturn x1 < 0;\n}", text_string(&text));
}

const char *cpu_builtin(struct code *code, const char *name, enum gpufuse_dtype dtype, int lanes) {
    const char *shift = dtype == GPUFUSE_F64 ? "0x1p52" : "0x1p23f";
    const char *template = strcmp(name, "any") == 0      ? any_lane(code, lanes)
                           : strcmp(name, "mul_hi") == 0 ? high_product
                           : strcmp(name, "rint") == 0   ? FILL(code, nearest_whole, "shift", shift)
                                                         : NULL;
    return template ? function_add(code, name, template, dtype, lanes) : NULL;
}

/* A lane is rare if its sign is set. */
static const char mend[] = //
    "__attribute__((noinline)) $T mend_${name}_$T($T result, int$N rare, $T x, $T y) {\n"
    "union { $T vector; float lanes[vec_step($T)]; } out = {result}, a = {x}, b = {y};\n"
    "union { int$N vector; int lanes[vec_step($T)]; } asked = {rare};\n"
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

const char *cpu_function(struct code *code, enum scalar scalar, int lanes) {
    if (scalar == SCALAR_EXP)
        return function_of_polynomial_exp(code, lanes);
    bool is_sine = scalar == SCALAR_SIN;
    const char *name = scalar_rules[scalar].name, *template = scalar == SCALAR_LOG     ? logarithm
                                                              : scalar == SCALAR_POWER ? power
                                                              : is_sine || scalar == SCALAR_COS
                                                                  ? wave
                                                                  : NULL;
    if (!template || code->target->emulates_fma)
        return NULL;
    cpu_builtin(code, "any", GPUFUSE_I32, lanes);
    const char *second = scalar == SCALAR_POWER ? ", b.lanes[i]" : "";
    function_add(code, name, FILL(code, mend, "name", name, "second", second), GPUFUSE_F32, lanes);
    template = FILL(code, template, "name", name, "lead", is_sine ? "0.0f" : "0.5f", "sign",
                    is_sine ? "0x80000000u" : "0u");
    return function_add(code, name, template, GPUFUSE_F32, lanes);
}
