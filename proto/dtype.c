#include "proto/dtype.h"

#include <string.h>

static const struct {
    const char *name;
    size_t size;
} dtypes[DTYPE_COUNT_WITH_PACKED] = {
    [GPUFUSE_BOOL] = {"bool", 1}, [GPUFUSE_U8] = {"u8", 1},     [GPUFUSE_I8] = {"i8", 1},
    [GPUFUSE_U16] = {"u16", 2},   [GPUFUSE_I16] = {"i16", 2},   [GPUFUSE_U32] = {"u32", 4},
    [GPUFUSE_I32] = {"i32", 4},   [GPUFUSE_U64] = {"u64", 8},   [GPUFUSE_I64] = {"i64", 8},
    [GPUFUSE_F16] = {"f16", 2},   [GPUFUSE_BF16] = {"bf16", 2}, [GPUFUSE_F32] = {"f32", 4},
    [GPUFUSE_F64] = {"f64", 8},   [GPUFUSE_U4] = {"u4", 1},     [GPUFUSE_I4] = {"i4", 1},
};

const char *dtype_name(enum gpufuse_dtype dtype) {
    return dtypes[dtype].name;
}

static bool dtype_find(const char *name, size_t length, int count, enum gpufuse_dtype *dtype) {
    for (int i = 0; i < count; i++) {
        if (strlen(dtypes[i].name) == length && memcmp(dtypes[i].name, name, length) == 0) {
            *dtype = (enum gpufuse_dtype)i;
            return true;
        }
    }
    return false;
}

bool dtype_parse(const char *name, size_t length, enum gpufuse_dtype *dtype) {
    return dtype_find(name, length, DTYPE_COUNT, dtype);
}

bool dtype_parse_with_packed(const char *name, size_t length, enum gpufuse_dtype *dtype) {
    return dtype_find(name, length, DTYPE_COUNT_WITH_PACKED, dtype);
}

size_t dtype_size(enum gpufuse_dtype dtype) {
    return dtypes[dtype].size;
}

size_t dtype_bytes(enum gpufuse_dtype dtype, size_t count) {
    return dtype_is_packed(dtype) ? count - count / 2 : count * dtype_size(dtype);
}

bool dtype_is_packed(enum gpufuse_dtype dtype) {
    return dtype == GPUFUSE_U4 || dtype == GPUFUSE_I4;
}

enum gpufuse_dtype dtype_unpacked(enum gpufuse_dtype dtype) {
    return dtype == GPUFUSE_U4 ? GPUFUSE_U8 : dtype == GPUFUSE_I4 ? GPUFUSE_I8 : dtype;
}

bool dtype_is_float(enum gpufuse_dtype dtype) {
    return dtype_is_half(dtype) || dtype == GPUFUSE_F32 || dtype == GPUFUSE_F64;
}

bool dtype_is_half(enum gpufuse_dtype dtype) {
    return dtype == GPUFUSE_F16 || dtype == GPUFUSE_BF16;
}

bool dtype_is_signed(enum gpufuse_dtype dtype) {
    return dtype == GPUFUSE_I8 || dtype == GPUFUSE_I16 || dtype == GPUFUSE_I32 ||
           dtype == GPUFUSE_I64 || dtype == GPUFUSE_I4;
}

/* f16 and bf16 differ only in how they share 15 bits between exponent and fraction. The code works
 * on the bits of a double, so that it rounds once and the client library needs no libm. */
union bits {
    double real;
    float single;
    uint64_t word;
};

static int fraction_bits(enum gpufuse_dtype dtype) {
    return dtype == GPUFUSE_F16 ? 10 : 7;
}

static double power_of_two(int exponent) {
    return (union bits){.word = (uint64_t)(exponent + 1023) << 52}.real;
}

static double half_widen(uint64_t half, int fraction) {
    int top = 0x7fff >> fraction;
    int exponent = (int)(half >> fraction) & top;
    uint64_t digits = half & ((1U << fraction) - 1);
    double size;
    if (exponent == top)
        size = (union bits){.word = 0x7ffULL << 52 | (uint64_t)(digits != 0) << 51}.real;
    else if (exponent == 0)
        size = (double)digits * power_of_two(1 - top / 2 - fraction);
    else
        size = (double)(digits | 1U << fraction) * power_of_two(exponent - top / 2 - fraction);
    return half & 0x8000 ? -size : size;
}

static uint64_t half_narrow(double value, int fraction) {
    uint64_t word = (union bits){.real = value}.word;
    uint64_t sign = word >> 63 << 15;
    int top = 0x7fff >> fraction;
    uint64_t infinity = (uint64_t)top << fraction;
    if (word << 1 > 0x7ffULL << 53)
        return sign | infinity | 1U << (fraction - 1);

    int exponent = (int)(word >> 52 & 0x7ff) - 1023 + top / 2;
    int dropped = 52 - fraction + (exponent < 1 ? 1 - exponent : 0);
    if (exponent >= top)
        return sign | infinity;
    if (dropped > 53)
        return sign;
    uint64_t digits = (word & ((1ULL << 52) - 1)) | 1ULL << 52;
    uint64_t rounded = (digits + (1ULL << (dropped - 1)) - 1 + (digits >> dropped & 1)) >> dropped;
    return sign | (((uint64_t)(exponent < 1 ? 0 : exponent - 1) << fraction) + rounded);
}

union element element_load(enum gpufuse_dtype dtype, const void *data, size_t index) {
    if (dtype_is_packed(dtype)) {
        int code = ((const uint8_t *)data)[index / 2] >> index % 2 * 4 & 15;
        return (union element){.integer = dtype_is_signed(dtype) ? (code ^ 8) - 8 : code};
    }
    size_t size = dtype_size(dtype);
    union bits bits = {.word = 0};
    memcpy(&bits, (const char *)data + index * size, size);
    if (dtype_is_half(dtype))
        return (union element){.real = half_widen(bits.word, fraction_bits(dtype))};
    if (dtype_is_float(dtype))
        return (union element){.real = dtype == GPUFUSE_F32 ? bits.single : bits.real};
    if (dtype == GPUFUSE_BOOL)
        return (union element){.integer = bits.word != 0};
    uint64_t sign = dtype_is_signed(dtype) ? 1ULL << (8 * size - 1) : 0;
    return (union element){.integer = (int64_t)((bits.word ^ sign) - sign)};
}

void element_store(enum gpufuse_dtype dtype, void *data, size_t index, union element value) {
    union bits bits = {.word = (uint64_t)value.integer};
    if (dtype_is_packed(dtype)) {
        uint8_t *byte = (uint8_t *)data + index / 2;
        *byte = (uint8_t)(index % 2 ? (*byte & 15) | bits.word << 4 : bits.word & 15);
        return;
    }
    if (dtype_is_half(dtype))
        bits.word = half_narrow(value.real, fraction_bits(dtype));
    else if (dtype == GPUFUSE_F32)
        bits.single = (float)value.real;
    else if (dtype == GPUFUSE_BOOL)
        bits.word = value.integer != 0;
    memcpy((char *)data + index * dtype_size(dtype), &bits, dtype_size(dtype));
}
