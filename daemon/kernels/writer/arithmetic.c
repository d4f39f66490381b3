/* The scalar operations in OpenCL C. Each means what graph/primitives/scalar.c computes on the
 * host.
 *
 * Signed overflow is undefined in OpenCL C, so signed integers add and multiply as unsigned. */
#include "daemon/kernels/writer/functions.h"

struct form {
    const char *real, *integer;
};

/* An operation with no form here is the OpenCL function of its name, or one of functions.c. */
static const struct form forms[SCALAR_COUNT] = {
    [SCALAR_ADD] = {"$a + $b", "as_$T(as_$U($a) + as_$U($b))"},
    [SCALAR_SUBTRACT] = {"$a - $b", "as_$T(as_$U($a) - as_$U($b))"},
    [SCALAR_MULTIPLY] = {"$a * $b", "as_$T(as_$U($a) * as_$U($b))"},
    [SCALAR_DIVIDE] = {"$a / $b", NULL},
    [SCALAR_MIN] = {"$a < $b || $a != $a ? $a : $b", "min($a, $b)"},
    [SCALAR_MAX] = {"$a > $b || $a != $a ? $a : $b", "max($a, $b)"},
    [SCALAR_NEGATE] = {"-$a", "as_$T(-as_$U($a))"},
    [SCALAR_ABS] = {"fabs($a)", "$a < ($T)0 ? as_$T(-as_$U($a)) : $a"},
    [SCALAR_AND] = {NULL, "$a & $b"},
    [SCALAR_OR] = {NULL, "$a | $b"},
    [SCALAR_XOR] = {NULL, "$a ^ $b"},
    [SCALAR_NOT] = {NULL, "~$a"},
    [SCALAR_SHIFT_LEFT] = {NULL, "$b < ($T)(8 * sizeof($T) / vec_step($T)) ? $a << $b : ($T)0"},
    [SCALAR_SHIFT_RIGHT] = {NULL, "$b < ($T)(8 * sizeof($T) / vec_step($T)) ? $a >> $b : ($T)0"},
    [SCALAR_COUNT_BITS] = {NULL, "popcount($a)"},
    [SCALAR_WHERE] = {"$a ? $b : $c", "$a ? $b : $c"},
    [SCALAR_LESS] = {"$a < $b", "$a < $b"},
    [SCALAR_AT_MOST] = {"$a <= $b", "$a <= $b"},
    [SCALAR_EQUAL] = {"$a == $b", "$a == $b"},
    [SCALAR_IS_NAN] = {"$a != $a", "$a != $a"},
    [SCALAR_IS_INFINITE] = {"fabs($a) == ($T)INFINITY", "$a != $a"},
};

struct value value_wrap(struct code *code, struct value value) {
    int bits = 8 * (int)dtype_size(value.dtype);
    if (bits >= 32 || dtype_is_float(value.dtype) || value.dtype == GPUFUSE_BOOL)
        return value;
    const char *form = dtype_is_signed(value.dtype)
                           ? PRINT(code, "as_$T(as_$U($a) << %d) >> %d", 32 - bits, 32 - bits)
                           : PRINT(code, "$a & %#xu", (1U << bits) - 1);
    return value_define(code, value.dtype, value.lanes, "%s", template_fill(code, form, &value, 1));
}

static bool may_overflow(enum scalar scalar) {
    return (scalar >= SCALAR_ADD && scalar <= SCALAR_POWER) || scalar == SCALAR_NEGATE ||
           scalar == SCALAR_ABS || scalar == SCALAR_NOT || scalar == SCALAR_SHIFT_LEFT;
}

/* A comparison gives 1 for scalars, and for vectors -1 in lanes as wide as its operands'. */
static struct value define_truth(struct code *code, const char *test, struct value operand) {
    if (operand.lanes == 1)
        return value_define(code, GPUFUSE_BOOL, 1, "-(%s)", test);
    if (dtype_size(operand.dtype) == 8)
        test = PRINT(code, "convert_int%d(%s)", operand.lanes, test);
    return value_define(code, GPUFUSE_BOOL, operand.lanes, "%s", test);
}

static const char *call_text(struct code *code, const char *function, const struct value *operands,
                             int count) {
    return count == 1 ? PRINT(code, "%s(%s)", function, operands[0].text)
                      : PRINT(code, "%s(%s, %s)", function, operands[0].text, operands[1].text);
}

static const char *call_each_lane(struct code *code, const char *function,
                                  const struct value *operands, int count, int lanes) {
    const char *calls[MAX_LANES];
    for (int lane = 0; lane < lanes; lane++) {
        struct value pair[] = {value_part(code, operands[0], lane, 1),
                               value_part(code, operands[count - 1], lane, 1)};
        calls[lane] = call_text(code, function, pair, count);
    }
    return vector_text(code, type_name(code, operands[0].dtype, lanes), calls, lanes);
}

/* PoCL 3.1 has faults in its functions of vectors. With f64, pow can be wrong and fmod may never
 * end. With f32, one huge angle spoils the small ones beside it. NULL for other functions. */
static const char *guarded_text(struct code *code, enum scalar scalar, const struct value *given,
                                int lanes) {
    const char *name = scalar_rules[scalar].name;
    if ((scalar == SCALAR_POWER || scalar == SCALAR_REMAINDER) && given->dtype == GPUFUSE_F64 &&
        function_of(code, scalar, GPUFUSE_F64, lanes) == name)
        return call_each_lane(code, name, given, 2, lanes);
    if ((scalar != SCALAR_SIN && scalar != SCALAR_COS && scalar != SCALAR_TAN) || lanes == 1 ||
        given->dtype == GPUFUSE_F64 || function_of(code, scalar, GPUFUSE_F32, lanes) != name)
        return NULL;
    return call_each_lane(code, name, given, 1, lanes);
}

static const char *operation_text(struct code *code, enum scalar scalar, const struct value *given,
                                  int lanes) {
    int arity = scalar_rules[scalar].arity;
    enum gpufuse_dtype dtype = dtype_widened(given[arity - 1].dtype);
    if ((scalar == SCALAR_MIN || scalar == SCALAR_MAX) && dtype == GPUFUSE_F32 &&
        code->family->extreme)
        return call_each_lane(code, code->family->extreme(code, scalar), given, 2, lanes);
    const char *guarded = guarded_text(code, scalar, given, lanes);
    if (guarded)
        return guarded;

    struct value operands[MAX_OPERANDS] = {0};
    for (int i = 0; i < arity; i++)
        operands[i] =
            scalar == SCALAR_WHERE && i == 0 ? given[i] : value_spread(code, given[i], lanes);
    if (scalar == SCALAR_WHERE && given[0].lanes > 1 && dtype_size(dtype) == 8)
        operands[0].text = PRINT(code, "convert_long%d(%s)", lanes, given[0].text);

    if (scalar == SCALAR_RANDOM)
        return PRINT(code, "%s(%s, %s, %s)", function_of_random(code, lanes), operands[0].text,
                     operands[1].text, operands[2].text);
    const char *form = dtype_is_float(dtype) ? forms[scalar].real : forms[scalar].integer;
    if (form)
        return template_fill(code, form, operands, arity);
    return call_text(code, function_of(code, scalar, dtype, lanes), operands, arity);
}

struct value value_apply(struct code *code, enum scalar scalar, const struct value *operands) {
    int arity = scalar_rules[scalar].arity, lanes = 1;
    for (int i = 0; i < arity; i++)
        lanes = MAX(lanes, operands[i].lanes);
    struct value result = {.dtype = dtype_widened(operands[arity - 1].dtype), .lanes = lanes};
    if (result.dtype == GPUFUSE_BOOL && (scalar == SCALAR_MIN || scalar == SCALAR_MAX))
        scalar = scalar == SCALAR_MIN ? SCALAR_AND : SCALAR_OR;

    const char *text = operation_text(code, scalar, operands, lanes);
    if (scalar_is_test(scalar))
        return define_truth(code, text, result);
    result = value_define(code, result.dtype, lanes, "%s", text);
    return may_overflow(scalar) ? value_wrap(code, result) : result;
}

struct value value_multiply_add(struct code *code, struct value a, struct value b, struct value c) {
    if (!dtype_is_float(c.dtype))
        return COMPUTE(code, ADD, COMPUTE(code, MULTIPLY, a, b), c);
    int lanes = MAX(MAX(a.lanes, b.lanes), c.lanes);
    return value_define(code, dtype_widened(c.dtype), lanes, "fma(%s, %s, %s)",
                        value_spread(code, a, lanes).text, value_spread(code, b, lanes).text,
                        value_spread(code, c, lanes).text);
}
