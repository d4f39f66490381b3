/* Casts, and the way between values and their bits in memory. Half types are stored as ushort, so
 * no device needs cl_khr_fp16. */
#include "daemon/kernels/writer/value.h"

#include <math.h>

static const char from_f16[] = //
    "$T from_f16_$T(ushort$N bits) {\n"
    "return vload_half$N(0, (const half *)&bits);\n"
    "}";

static const char to_f16[] = //
    "ushort$N to_f16_$T($T x) {\n"
    "ushort$N bits;\n"
    "vstore_half$N_rte(x, 0, (half *)&bits);\n"
    "return bits;\n"
    "}";

static const char to_bf16[] = //
    "ushort$N to_bf16_$T($T x) {\n"
    "const $U bits = as_$U(x), rounded = bits + 0x7fffu + (bits >> 16 & 1u);\n"
    "return convert_ushort$N(x != x ? ($U)0x7fc0u : rounded >> 16);\n"
    "}";

static const char *encode_pairs(struct code *code, struct value value, enum gpufuse_dtype dtype) {
    const char *pairs[MAX_LANES / 2];
    for (int lane = 0; lane < value.lanes; lane += 2)
        pairs[lane / 2] =
            PRINT(code, "%s(%s, %s)", code->family->pack_pair(code, dtype),
                  value_part(code, value, lane, 1).text, value_part(code, value, lane + 1, 1).text);
    int count = value.lanes / 2;
    return PRINT(code, "as_ushort%d(%s)", value.lanes,
                 vector_text(code, type_name(code, GPUFUSE_U32, count), pairs, count));
}

const char *value_encode(struct code *code, struct value value, enum gpufuse_dtype dtype) {
    if (dtype_is_half(dtype) && value.lanes > 1 && code->family->pack_pair)
        return encode_pairs(code, value, dtype);
    if (dtype_is_half(dtype)) {
        const char *function = dtype == GPUFUSE_F16 ? to_f16 : to_bf16;
        code_add_function(code, template_fill(code, function, &value, 1));
        return PRINT(code, "to_%s_%s(%s)", dtype_name(dtype), type_name(code, dtype, value.lanes),
                     value.text);
    }
    if (dtype_computed(dtype) == dtype)
        return value.text;
    return PRINT(code, "convert_%s(%s%s)", storage_name(code, dtype, value.lanes), value.text,
                 dtype == GPUFUSE_BOOL ? " & 1" : "");
}

struct value value_decode(struct code *code, const char *bits, enum gpufuse_dtype dtype,
                          int lanes) {
    struct value stored = {.text = bits, .dtype = dtype, .lanes = lanes};
    const char *form = dtype_computed(dtype) == dtype ? "$a"
                       : dtype == GPUFUSE_F16         ? "from_f16_$T($a)"
                       : dtype == GPUFUSE_BF16        ? "as_$T(convert_$U($a) << 16)"
                       : dtype == GPUFUSE_BOOL        ? "-convert_$T($a) >> 31"
                                                      : "convert_$T($a)";
    bool has_own = dtype == GPUFUSE_F16 && code->family->builtin &&
                   code->family->builtin(code, "from_f16", dtype, lanes);
    if (dtype == GPUFUSE_F16 && !has_own)
        code_add_function(code, template_fill(code, from_f16, &stored, 1));
    return value_define(code, dtype, lanes, "%s", template_fill(code, form, &stored, 1));
}

static struct value convert(struct code *code, struct value value, enum gpufuse_dtype dtype,
                            const char *rounding) {
    if (dtype_computed(value.dtype) == dtype_computed(dtype))
        return (struct value){.text = value.text, .dtype = dtype, .lanes = value.lanes};
    return value_define(code, dtype, value.lanes, "convert_%s%s(%s)",
                        type_name(code, dtype, value.lanes), rounding, value.text);
}

/* Drivers differ on NaN and the ends of the range, so the conversion itself meets neither. */
static struct value saturate(struct code *code, struct value real, enum gpufuse_dtype dtype) {
    enum gpufuse_dtype from = dtype_widened(real.dtype);
    int bits = 8 * (int)dtype_size(dtype) - dtype_is_signed(dtype);
    struct value limit = value_number(code, from, ldexp(1, bits));
    struct value lowest = value_number(code, from, dtype_is_signed(dtype) ? -ldexp(1, bits) : 0);
    struct value zero = value_number(code, from, 0);
    struct value raised = COMPUTE(code, MAX, real, lowest);
    struct value inside = COMPUTE(code, WHERE, COMPUTE(code, LESS, real, limit), raised, zero);
    struct value whole = convert(code, inside, dtype, "");
    return COMPUTE(code, WHERE, COMPUTE(code, AT_MOST, limit, real),
                   value_number(code, dtype, INFINITY), whole);
}

/* An f32 that keeps a sticky last bit, so that rounding it to a half type rounds only once. */
static struct value round_to_odd(struct code *code, struct value value) {
    struct value cut = convert(code, value, GPUFUSE_F32, "_rtz");
    struct value exact = COMPUTE(code, EQUAL, convert(code, cut, value.dtype, ""), value);
    struct value operands[] = {exact, cut};
    return value_define(code, GPUFUSE_F32, value.lanes, "%s",
                        template_fill(code, "as_$T(as_int$N($b) | (~$a & 1))", operands, 2));
}

static struct value round_to_half(struct code *code, struct value value, enum gpufuse_dtype dtype) {
    bool exact = dtype_size(value.dtype) < 4 || value.dtype == GPUFUSE_F32;
    value = exact ? convert(code, value, GPUFUSE_F32, "") : round_to_odd(code, value);
    return value_decode(code, value_encode(code, value, dtype), dtype, value.lanes);
}

struct value value_cast(struct code *code, struct value value, enum gpufuse_dtype dtype) {
    if (value.dtype == dtype && !dtype_is_half(dtype))
        return value;
    if (dtype == GPUFUSE_BOOL)
        return COMPUTE(code, NOT, COMPUTE(code, EQUAL, value, value_number(code, value.dtype, 0)));
    if (value.dtype == GPUFUSE_BOOL)
        value = value_define(code, GPUFUSE_I8, value.lanes, "%s & 1", value.text);
    if (dtype_is_half(dtype))
        return round_to_half(code, value, dtype);
    if (dtype_is_float(value.dtype) && !dtype_is_float(dtype))
        return saturate(code, value, dtype);
    return value_wrap(code, convert(code, value, dtype, ""));
}
