#include "daemon/kernels/writer/value.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

struct value value_define(struct code *code, enum gpufuse_dtype dtype, int lanes,
                          const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    const char *text = arena_print_list(code->arena, format, arguments);
    va_end(arguments);
    struct value value = {.text = code_name(code, "v"), .dtype = dtype, .lanes = lanes};
    emit(code, "const %s %s = %s;", type_name(code, dtype, lanes), value.text, text);
    return value;
}

struct value value_variable(struct code *code, const char *stem, struct value first, int lanes) {
    struct value variable = {.text = code_name(code, stem), .dtype = first.dtype, .lanes = lanes};
    emit(code, "%s %s = %s;", type_name(code, first.dtype, lanes), variable.text, first.text);
    return variable;
}

void value_assign(struct code *code, struct value variable, struct value value) {
    emit(code, "%s = %s;", variable.text, value.text);
}

/* The fewest digits that give the number back, with a point whatever the locale. */
static const char *real_text(struct code *code, double number, bool single) {
    const char *digits = NULL;
    for (int precision = 6; precision <= 17; precision++) {
        digits = PRINT(code, "%.*g", precision, number);
        if ((single ? strtof(digits, NULL) : strtod(digits, NULL)) == number)
            break;
    }
    int whole = (int)strspn(digits, "-0123456789");
    const char *rest = digits + whole + strcspn(digits + whole, "0123456789e");
    return PRINT(code, "%.*s.%s%s%s", whole, digits, *rest && *rest != 'e' ? "" : "0", rest,
                 single ? "f" : "");
}

static const char *literal_text(struct code *code, enum gpufuse_dtype dtype,
                                union element element) {
    enum gpufuse_dtype computed = dtype_computed(dtype);
    const char *type = type_name(code, dtype, 1), *suffix = dtype_size(computed) == 8 ? "L" : "";
    if (dtype == GPUFUSE_BOOL)
        return element.integer ? "-1" : "0";
    if (dtype_is_float(dtype) && !isfinite(element.real))
        return PRINT(code, "(%s)%s", type,
                     isnan(element.real) ? "NAN"
                     : element.real > 0  ? "INFINITY"
                                         : "-INFINITY");
    if (dtype_is_float(dtype))
        return real_text(code, element.real, computed == GPUFUSE_F32);
    if (!dtype_is_signed(computed))
        return PRINT(code, "%" PRIu64 "U%s", (uint64_t)element.integer, suffix);
    if (element.integer == element_of(computed, -INFINITY).integer)
        return *suffix ? "LONG_MIN" : "INT_MIN";
    return PRINT(code, "%" PRId64 "%s", element.integer, suffix);
}

struct value value_literal(struct code *code, enum gpufuse_dtype dtype, union element element) {
    const char *text = literal_text(code, dtype, element_fit(dtype_widened(dtype), element));
    return (struct value){
        .text = strchr("-(", *text) ? PRINT(code, "(%s)", text) : text, .dtype = dtype, .lanes = 1};
}

struct value value_number(struct code *code, enum gpufuse_dtype dtype, double number) {
    return value_literal(code, dtype, element_of(dtype_widened(dtype), number));
}

struct value value_parameter(struct code *code, enum gpufuse_dtype dtype, union element element) {
    enum gpufuse_dtype computed = dtype_computed(dtype);
    union {
        uint32_t narrow;
        int64_t wide;
    } bits;
    element_store(computed, &bits, 0,
                  dtype == GPUFUSE_BOOL ? (union element){.integer = -element.integer} : element);
    const char *name = code_argument(code, type_name(code, dtype, 1), "scalar",
                                     SIZE(dtype_size(computed) == 4 ? bits.narrow : bits.wide),
                                     dtype_size(computed));
    return name ? (struct value){.text = name, .dtype = dtype, .lanes = 1}
                : value_literal(code, dtype, element);
}

static int64_t bits_of_real(int64_t number, int64_t bytes) {
    union {
        float f32;
        double f64;
        uint32_t narrow;
        int64_t wide;
    } narrow = {.f32 = (float)number}, wide = {.f64 = (double)number};
    return bytes == 4 ? narrow.narrow : wide.wide;
}

struct value value_size(struct code *code, enum gpufuse_dtype dtype, struct size size) {
    size_t bytes = dtype_size(dtype_computed(dtype));
    const char *type = type_name(code, dtype, 1);
    struct size bits = dtype_is_float(dtype) ? size_apply(bits_of_real, size, SIZE(bytes)) : size;
    const char *name = code_argument(code, type, "scalar", bits, bytes);
    return (struct value){.text =
                              name ? name : PRINT(code, "((%s)%s)", type, code_formula(code, size)),
                          .dtype = dtype,
                          .lanes = 1};
}

struct value value_spread(struct code *code, struct value value, int lanes) {
    if (value.lanes >= lanes)
        return value;
    const char *text = PRINT(code, "((%s)%s)", type_name(code, value.dtype, lanes), value.text);
    return (struct value){.text = text, .dtype = value.dtype, .lanes = lanes};
}

struct value value_part(struct code *code, struct value value, int first, int count) {
    if (value.lanes <= count)
        return value;
    const char *text = PRINT(code, "%s.s%.*s", value.text, count, &"0123456789abcdef"[first]);
    return (struct value){.text = text, .dtype = value.dtype, .lanes = count};
}

const char *vector_text(struct code *code, const char *type, const char *const *parts, int count) {
    struct text list = {0};
    for (int i = 0; i < count; i++)
        text_print(code->arena, &list, "%s%s", i ? ", " : "", parts[i]);
    return count == 1 ? parts[0] : PRINT(code, "(%s)(%s)", type, text_string(&list));
}

static const char *template_word(struct code *code, char letter, const struct value *operands,
                                 int count) {
    struct value last = operands[count - 1];
    bool is_long = dtype_size(last.dtype) == 8;
    switch (letter) {
    case 'T':
        return type_name(code, last.dtype, last.lanes);
    case 'U':
        return type_name(code, is_long ? GPUFUSE_U64 : GPUFUSE_U32, last.lanes);
    case 'N':
        return last.lanes > 1 ? PRINT(code, "%d", last.lanes) : "";
    default:
        return operands[letter - 'a'].text;
    }
}

const char *template_fill(struct code *code, const char *template, const struct value *operands,
                          int count) {
    struct text text = {0};
    for (const char *mark; (mark = strchr(template, '$')); template = mark + 2)
        text_print(code->arena, &text, "%.*s%s", (int)(mark - template), template,
                   template_word(code, mark[1], operands, count));
    text_print(code->arena, &text, "%s", template);
    return text_string(&text);
}
