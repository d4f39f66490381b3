#include "daemon/kernels/writer/functions.h"

/* The polynomials are near-minimax fits. docs/performance.md states their errors. */

/* x = n ln 2 + r. The power of two is applied in two halves, to reach both ends of the range.
 * The first part of ln 2 has so few bits that its product with n is exact, with or without fma. */
static const char exp_f32[] = //
    "$T exp_$T($T x) {\n"
    "x = x < -105.0f ? ($T)-105.0f : x > 89.0f ? ($T)89.0f : x;\n"
    "const $T shifted = fma(x, ($T)1.44269504f, ($T)12582912.0f), n = shifted - 12582912.0f;\n"
    "const $T r = fma(n, ($T)-1.42860677e-6f, fma(n, ($T)-0.693145752f, x));\n"
    "$T p = fma(r, ($T)0.00138146116f, ($T)0.00836871844f);\n"
    "p = fma(p, r, ($T)0.041668389f);\n"
    "p = fma(p, r, ($T)0.166665211f);\n"
    "p = fma(p, r, ($T)0.49999994f);\n"
    "p = fma(p, r * r, r) + 1.0f;\n"
    "const $U both = as_$U(shifted) - (0x4b400000u - 254u), first = both >> 1;\n"
    "return p * as_$T(first << 23) * as_$T((both - first) << 23);\n"
    "}";

static const char exp2_by_builtin[] = //
    "$T exp2_$T($T x) {\n"
    "return exp2(x);\n"
    "}";

static const char normal_cdf_f32[] = //
    "$T normal_cdf_$T($T x) {\n"
    "const $T t = fabs(x);\n"
    "$T p = fma(t, ($T)-7.96049164e-7f, ($T)1.47313576e-5f);\n"
    "p = fma(p, t, ($T)-7.16543873e-5f);\n"
    "p = fma(p, t, ($T)-0.000399087818f);\n"
    "p = fma(p, t, ($T)0.00737690181f);\n"
    "p = fma(p, t, ($T)-0.0526865721f);\n"
    "p = fma(p, t, ($T)-0.459156215f);\n"
    "p = fma(p, t, ($T)-1.1511097f);\n"
    "const $T tail = exp2_$T(fma(p, t, ($T)-1.0f));\n"
    "return x < 0.0f ? tail : 1.0f - tail;\n"
    "}";

static const char normal_cdf_f64[] = //
    "$T normal_cdf_$T($T x) {\n"
    "return 0.5 * erfc(x * -M_SQRT1_2);\n"
    "}";

static const char erf_f32[] = //
    "$T erf_$T($T x) {\n"
    "const $T s = x * x, t = fmin(fabs(x), 4.0f);\n"
    "$T p = fma(s, ($T)7.85381126e-5f, ($T)-0.000801017974f);\n"
    "p = fma(p, s, ($T)0.00518832635f);\n"
    "p = fma(p, s, ($T)-0.026853811f);\n"
    "p = fma(p, s, ($T)0.112835854f);\n"
    "p = fma(p, s, ($T)-0.37612626f);\n"
    "p = fma(p, s, ($T)0.128379166f);\n"
    "$T q = fma(t, ($T)0.000267728484f, ($T)-0.00424098267f);\n"
    "q = fma(q, t, ($T)0.0314585318f);\n"
    "q = fma(q, t, ($T)-0.148651732f);\n"
    "q = fma(q, t, ($T)-0.920764758f);\n"
    "q = fma(q, t, ($T)-1.62597524f);\n"
    "q = fma(q, t, ($T)-0.000510264589f);\n"
    "return s > 1.0f ? copysign(1.0f - exp2_$T(q), x) : fma(p, x, x);\n"
    "}";

static const char tanh_f32[] = //
    "$T tanh_$T($T x) {\n"
    "const $T s = x * x, e = exp2_$T(fabs(x) * -2.88539008f);\n"
    "$T p = fma(s, ($T)-0.00570493331f, ($T)0.0206390414f);\n"
    "p = fma(p, s, ($T)-0.0537397005f);\n"
    "p = fma(p, s, ($T)0.133314416f);\n"
    "p = fma(p, s, ($T)-0.333332807f);\n"
    "return copysign(s >= 0.390625f ? quotient_$T(1.0f - e, 1.0f + e) : fma(p * s, x, x), x);\n"
    "}";

static const char quotient_exact[] = //
    "$T quotient_$T($T a, $T b) {\n"
    "return a / b;\n"
    "}";

static const char divide_unsigned[] = //
    "$T divide_$T($T a, $T b) {\n"
    "return b == ($T)0 ? ($T)0 : a / max(b, ($T)1);\n"
    "}";

static const char divide_signed[] = //
    "$T divide_$T($T a, $T b) {\n"
    "const $T quotient = a / (b == ($T)0 || b == ($T)-1 ? ($T)1 : b);\n"
    "return b == ($T)0 || b == ($T)-1 ? as_$T(as_$U(a) * as_$U(b)) : quotient;\n"
    "}";

static const char remainder_integer[] = //
    "$T fmod_$T($T a, $T b) {\n"
    "return b == ($T)0 ? ($T)0 : as_$T(as_$U(a) - as_$U(divide_$T(a, b)) * as_$U(b));\n"
    "}";

static const char power_integer[] = //
    "$T pow_$T($T a, $T b) {\n"
    "$U result = 1, base = as_$U(a), bits = as_$U(b);\n"
    "for (int i = 0; i < 8 * sizeof($T) / vec_step($T); i++, bits >>= 1, base *= base)\n"
    "    result *= (bits & ($U)1) != ($U)0 ? base : ($U)1;\n"
    "return b < ($T)0 && a != ($T)1 && a != ($T)-1 ? ($T)0 : as_$T(result);\n"
    "}";

const char *function_add(struct code *code, const char *name, const char *template,
                         enum gpufuse_dtype dtype, int lanes) {
    struct value type = {.dtype = dtype, .lanes = lanes};
    code_add_function(code, template_fill(code, template, &type, 1));
    return PRINT(code, "%s_%s", name, type_name(code, dtype, lanes));
}

const char *function_of_builtin(struct code *code, const char *name, enum gpufuse_dtype dtype,
                                int lanes) {
    const char *own =
        code->family->builtin ? code->family->builtin(code, name, dtype, lanes) : NULL;
    return own ? own : name;
}

const char *function_of_polynomial_exp(struct code *code, int lanes) {
    return function_add(code, "exp", exp_f32, GPUFUSE_F32, lanes);
}

const char *function_of_exp2(struct code *code, int lanes) {
    if (code->family->exp2)
        return code->family->exp2(code, lanes);
    return function_add(code, "exp2", exp2_by_builtin, GPUFUSE_F32, lanes);
}

static const char *integer_template(struct code *code, enum scalar scalar, enum gpufuse_dtype dtype,
                                    int lanes) {
    if (scalar == SCALAR_DIVIDE)
        return dtype_is_signed(dtype) ? divide_signed : divide_unsigned;
    if (scalar == SCALAR_POWER)
        return power_integer;
    function_of(code, SCALAR_DIVIDE, dtype, lanes);
    return remainder_integer;
}

static const char *real_template(struct code *code, enum scalar scalar, enum gpufuse_dtype dtype,
                                 int lanes) {
    if (scalar == SCALAR_QUOTIENT)
        return quotient_exact;
    if (dtype == GPUFUSE_F64)
        return scalar == SCALAR_NORMAL_CDF ? normal_cdf_f64 : NULL;
    if (scalar == SCALAR_TANH)
        function_of(code, SCALAR_QUOTIENT, dtype, lanes);
    const char *template = scalar == SCALAR_NORMAL_CDF ? normal_cdf_f32
                           : scalar == SCALAR_ERF      ? erf_f32
                           : scalar == SCALAR_TANH     ? tanh_f32
                                                       : NULL;
    if (template)
        function_of_exp2(code, lanes);
    return template;
}

const char *function_of(struct code *code, enum scalar scalar, enum gpufuse_dtype dtype,
                        int lanes) {
    const char *own = dtype == GPUFUSE_F32 && code->family->function
                          ? code->family->function(code, scalar, lanes)
                          : NULL;
    if (own)
        return own;
    if (scalar == SCALAR_ROUGH_EXP)
        return function_of(code, SCALAR_EXP, dtype, lanes);
    const char *name = scalar_rules[scalar].name;
    const char *template = dtype_is_float(dtype) ? real_template(code, scalar, dtype, lanes)
                                                 : integer_template(code, scalar, dtype, lanes);
    return template ? function_add(code, name, template, dtype, lanes)
                    : function_of_builtin(code, name, dtype, lanes);
}

/* The first two words of Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011). */
const char *function_of_random(struct code *code, int lanes) {
    return function_add(
        code, "random",
        "$T random_$T($T counter, $T stream, $T seed) {\n"
        "uint$N a = convert_uint$N(counter), b = convert_uint$N(counter >> 32);\n"
        "uint$N c = convert_uint$N(stream), d = convert_uint$N(stream >> 32);\n"
        "#pragma unroll\n"
        "for (uint turn = 0; turn < 10; turn++) {\n"
        "const $T p = convert_$T(a) * 0xD2511F53UL, q = convert_$T(c) * 0xCD9E8D57UL;\n"
        "a = convert_uint$N(q >> 32) ^ b ^ (convert_uint$N(seed) + turn * 0x9E3779B9u);\n"
        "c = convert_uint$N(p >> 32) ^ d ^ (convert_uint$N(seed >> 32) + turn * 0xBB67AE85u);\n"
        "b = convert_uint$N(q);\n"
        "d = convert_uint$N(p);\n"
        "}\n"
        "return convert_$T(b) << 32 | convert_$T(a);\n"
        "}",
        GPUFUSE_U64, lanes);
}

/* OpenCL C cannot end a kernel with an error, so this wait is left to the watchdog. */
static const char portable_signals[] = //
    "void await_count(global uint *signal, uint count) {\n"
    "while (atomic_or(signal, 0) < count)\n"
    "    continue;\n"
    "mem_fence(CLK_GLOBAL_MEM_FENCE);\n"
    "}\n\n"
    "void raise_count(global uint *signal, uint by) {\n"
    "mem_fence(CLK_GLOBAL_MEM_FENCE);\n"
    "atomic_add(signal, by);\n"
    "}\n\n"
    "#define draw_number atomic_inc";

static const char portable_prefetch[] = //
    "void prefetch_line(global const void *address) {\n"
    "prefetch((global const uchar *)address, 1);\n"
    "}";

void function_add_signals(struct code *code) {
    const char *own = code->family->signal_functions;
    code_add_function(code, own ? own : portable_signals);
}

const char *function_of_prefetch(struct code *code) {
    const char *own = code->family->prefetch_function;
    code_add_function(code, own ? own : portable_prefetch);
    return "prefetch_line";
}
