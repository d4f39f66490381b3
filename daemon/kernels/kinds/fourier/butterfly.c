#include "daemon/kernels/kinds/fourier/butterfly.h"

#include "daemon/graph/primitives/fourier.h"
#include "daemon/kernels/writer/functions.h"

#include <math.h>

static const char times_function[] = //
    "$T times_$T($T a, $T b) {\n"
    "return fma(a.xx, b, a.yy * ($T)(-b.y, b.x));\n"
    "}";

/* The first is a times -i. */
static const char bundle_functions[] = //
    "$T turned_$T($T a) {\n"
    "return a.s${swap} * ${signs};\n"
    "}\n\n"
    "$T times_$T($T a, ${pair} b) {\n"
    "return fma(a, ($T)b.x, turned_$T(a) * -b.y);\n"
    "}";

/* Returns the name of `times`. */
static const char *add_functions(struct code *code, struct value a) {
    if (a.lanes == 2)
        return function_add(code, "times", times_function, a.dtype, 2);
    const char *signs[MAX_LANES];
    for (int lane = 0; lane < a.lanes; lane++)
        signs[lane] = lane % 2 ? "-1" : "1";
    const char *text = FILL(code, bundle_functions, "pair", type_name(code, a.dtype, 2), "swap",
                            PRINT(code, "%.*s", a.lanes, "1032547698badcfe"), "signs",
                            vector_text(code, type_name(code, a.dtype, a.lanes), signs, a.lanes));
    return function_add(code, "times", text, a.dtype, a.lanes);
}

struct value complex_times(struct code *code, struct value a, const char *b) {
    return value_define(code, a.dtype, a.lanes, "%s(%s, %s)", add_functions(code, a), a.text, b);
}

static struct value turned(struct code *code, struct value a) {
    const char *type = type_name(code, a.dtype, a.lanes);
    if (a.lanes == 2)
        return value_define(code, a.dtype, 2, "(%s)(%s.y, -%s.x)", type, a.text, a.text);
    add_functions(code, a);
    return value_define(code, a.dtype, a.lanes, "turned_%s(%s)", type, a.text);
}

/* `a` times exp(-2 pi i turns / period). */
static struct value rotate(struct code *code, struct value a, int turns, int period) {
    const char *type = type_name(code, a.dtype, 2);
    double angle = -2 * M_PI * turns / period;
    if (turns == 0)
        return a;
    if (4 * turns == period)
        return turned(code, a);
    return complex_times(code, a,
                         PRINT(code, "(%s)(%s, %s)", type,
                               value_number(code, a.dtype, cos(angle)).text,
                               value_number(code, a.dtype, sin(angle)).text));
}

/* Of an odd length. Opposite inputs share their cosines and sines, as do opposite results. */
static void transform_odd(struct code *code, const struct value *in, int stride, int radix,
                          struct value *out) {
    struct value sums[MAX_RADIX / 2], differences[MAX_RADIX / 2];
    enum gpufuse_dtype dtype = in->dtype;
    out[0] = in[0];
    for (int i = 1; 2 * i < radix; i++) {
        struct value near = in[(ptrdiff_t)i * stride], far = in[(ptrdiff_t)(radix - i) * stride];
        sums[i] = COMPUTE(code, ADD, near, far);
        differences[i] = rotate(code, COMPUTE(code, SUBTRACT, near, far), 1, 4);
        out[0] = COMPUTE(code, ADD, out[0], sums[i]);
    }
    for (int k = 1; 2 * k < radix; k++) {
        struct value even = in[0], odd = value_number(code, dtype, 0);
        for (int i = 1; 2 * i < radix; i++) {
            double angle = 2 * M_PI * (i * k % radix) / radix;
            even = value_multiply_add(code, sums[i], value_number(code, dtype, cos(angle)), even);
            odd = value_multiply_add(code, differences[i], value_number(code, dtype, sin(angle)),
                                     odd);
        }
        out[k] = COMPUTE(code, ADD, even, odd);
        out[radix - k] = COMPUTE(code, SUBTRACT, even, odd);
    }
}

static void transform_registers(struct code *code, const struct value *in, int stride, int radix,
                                struct value *out) {
    if (radix % 2 != 0) {
        transform_odd(code, in, stride, radix, out);
        return;
    }
    int half = radix / 2;
    transform_registers(code, in, 2 * stride, half, out);
    transform_registers(code, in + stride, 2 * stride, half, out + half);
    for (int k = 0; k < half; k++) {
        struct value odd = rotate(code, out[half + k], k, radix);
        out[half + k] = COMPUTE(code, SUBTRACT, out[k], odd);
        out[k] = COMPUTE(code, ADD, out[k], odd);
    }
}

void butterfly_write(struct code *code, int radix) {
    struct value in[MAX_RADIX] = {0}, out[MAX_RADIX] = {0};
    for (int i = 0; i < radix; i++)
        in[i] = value_define(code, code->group->anchor->dtype, code->schedule.lanes, "x[%d]", i);
    transform_registers(code, in, 1, radix, out);
    for (int i = 0; i < radix; i++)
        emit(code, "x[%d] = %s;", i, out[i].text);
}

void butterfly_add_gaps(struct code *code, int gap_after) {
    code_add_function(code,
                      PRINT(code, "int gapped(uint at) {\nreturn at + at / %d;\n}", gap_after));
}
